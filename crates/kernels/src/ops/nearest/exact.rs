//! The definition of a label. `exact.cuh` has the same arithmetic in the same order.

/// The partial sums of a squared distance. Feature `j` is added to sum `j % PARTS`.
pub const PARTS: usize = 8;

/// A squared distance in `f64`, to which features are added in rising order.
#[derive(Clone, Copy, Default)]
pub struct PartialSums(pub(crate) [f64; PARTS]);

impl PartialSums {
    /// Adds up to [`PARTS`] features that start at a multiple of that, with no fused multiply-add.
    #[inline(always)]
    pub fn add<T: Copy + Into<f64>>(&mut self, row: &[T], centre: &[f64]) {
        for ((sum, &x), c) in self.0.iter_mut().zip(row).zip(centre) {
            let difference = x.into() - c;
            *sum += difference * difference;
        }
    }

    /// Adds the partial sums as a butterfly.
    #[inline(always)]
    pub fn total(self) -> f64 {
        let Self(sums) = self;
        ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
    }
}

/// The squared distance that defines a label.
#[inline(always)]
pub fn squared_distance<T: Copy + Into<f64>>(row: &[T], centre: &[f64]) -> f64 {
    let mut sums = PartialSums::default();
    let ((rows, row_rest), (centres, centre_rest)) =
        (row.as_chunks::<PARTS>(), centre.as_chunks::<PARTS>());
    for (row, centre) in rows.iter().zip(centres) {
        sums.add(row, centre);
    }
    sums.add(row_rest, centre_rest);
    sums.total()
}

/// The first of the nearest among `centres`, which come with their indices in rising order, and
/// its squared distance. It is the very first if no distance is finite.
#[inline(always)]
pub fn nearest<'a>(row: &[f64], centres: impl Iterator<Item = (usize, &'a [f64])>) -> (usize, f64) {
    let mut best = None;
    for (index, centre) in centres {
        let distance = squared_distance(row, centre);
        if best.is_none_or(|(_, least)| distance < least) {
            best = Some((index, distance));
        }
    }
    best.unwrap_or((0, f64::INFINITY))
}

/// [`nearest`] among all `centres`, for `N` rows side by side that are given as `[feature][row]`. A
/// row's distance is infinite if none is finite.
#[inline(always)]
pub fn nearest_to_each<'a, const N: usize>(
    columns: &[[f64; N]],
    centres: impl Iterator<Item = &'a [f64]>,
) -> ([u64; N], [f64; N]) {
    let (mut labels, mut least) = ([0; N], [f64::INFINITY; N]);
    for (index, centre) in centres.enumerate() {
        let mut sums = [[0.0; N]; PARTS];
        for (part, stored) in sums.iter_mut().enumerate() {
            let mut sums = [0.0; N];
            for feature in (part..columns.len().min(centre.len())).step_by(PARTS) {
                for (sum, x) in sums.iter_mut().zip(columns[feature]) {
                    let difference = x - centre[feature];
                    *sum += difference * difference;
                }
            }
            *stored = sums;
        }
        for row in 0..N {
            let distance = PartialSums(std::array::from_fn(|part| sums[part][row])).total();
            let is_nearer = distance < least[row];
            labels[row] = if is_nearer { index as u64 } else { labels[row] };
            least[row] = if is_nearer { distance } else { least[row] };
        }
    }
    (labels, least)
}
