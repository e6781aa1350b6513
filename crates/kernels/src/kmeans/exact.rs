//! The definition of a label. `exact.cuh` has the same arithmetic in the same order.

/// The squared distance in `f64`: feature `j` is added to partial sum `j % 8`, with no fused
/// multiply-add, and the eight are then added as a butterfly.
#[inline(always)]
pub fn squared_distance<T: Copy + Into<f64>>(row: &[T], centre: &[f64]) -> f64 {
    let mut sums = [0.0; 8];
    let mut add = |row: &[T], centre: &[f64]| {
        for ((sum, &x), c) in sums.iter_mut().zip(row).zip(centre) {
            let difference = x.into() - c;
            *sum += difference * difference;
        }
    };
    let ((rows, row_rest), (centres, centre_rest)) =
        (row.as_chunks::<8>(), centre.as_chunks::<8>());
    for (row, centre) in rows.iter().zip(centres) {
        add(row, centre);
    }
    add(row_rest, centre_rest);
    ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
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
