//! The definition of the distance between two rows. `gpu/confirm.cu` has the same arithmetic.

use crate::cpu::simd::{Vector, Vectorised, prefetch};
use crate::ops::nearest::exact::{PARTS, PartialSums};
use crate::ops::nearest::points::{Frame, Points};
use crate::{NoMemory, Simd, Values};

/// Up to this many features, squared differences are added from first to last, as in scikit-learn's
/// trees. So rounded data gets the same verdicts on pairs that lie exactly on a radius.
pub const NARROW: usize = 15;

/// The squared distance between unit vectors at a right angle, which a row of zeros is from any row.
const RIGHT_ANGLE: f64 = 2.0;

/// The frame of all the rows is that of this many.
const SAMPLED_ROWS: usize = 31;

/// Gapless rows of floats.
#[derive(Clone, Copy, Debug)]
pub struct Vectors<'a> {
    /// `[row][feature]`
    pub values: Values<'a>,
    /// The number of features, which is at least 1.
    pub features: usize,
    /// For the cosine distance, each row's [`unit_scale`](Self::unit_scale). That distance is half
    /// the squared distance between the scaled rows.
    pub scales: Option<&'a [f64]>,
}

impl<'a> Vectors<'a> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.bytes().len() / self.row_bytes()
    }

    /// All the values.
    pub fn bytes(&self) -> &'a [u8] {
        self.values.bytes()
    }

    /// Whether the values are `f64`.
    pub fn is_double(&self) -> bool {
        matches!(self.values, Values::Double(_))
    }

    /// The size of one row.
    pub fn row_bytes(&self) -> usize {
        self.features * self.values.precision().size()
    }

    /// What gives a row the length 1, or else 0: for zeros, and if the length or its reciprocal overflows.
    pub fn unit_scale(&self, row: usize) -> f64 {
        match self.values {
            Values::Single(all) => unit_scale(&all[row * self.features..][..self.features]),
            Values::Double(all) => unit_scale(&all[row * self.features..][..self.features]),
        }
    }

    /// The factor of a row, which is 1 for the Euclidean distance.
    #[inline(always)]
    pub fn scale(&self, row: usize) -> f64 {
        self.scales.map_or(1.0, |scales| scales[row])
    }

    /// One value, before scaling.
    #[inline(always)]
    pub fn value(&self, row: usize, feature: usize) -> f64 {
        match self.values {
            Values::Single(all) => all[row * self.features + feature].into(),
            Values::Double(all) => all[row * self.features + feature],
        }
    }

    /// Writes a scaled row to `out`.
    #[inline(always)]
    pub fn read(&self, row: usize, out: &mut [f64]) {
        let (first, scale) = (row * self.features, self.scale(row));
        match self.values {
            Values::Single(all) => scale_into(&all[first..][..self.features], scale, out),
            Values::Double(all) => scale_into(&all[first..][..self.features], scale, out),
        }
    }

    /// These `rows`, scaled, one after another.
    pub fn gather(&self, rows: &[u32]) -> Result<Vec<f64>, NoMemory> {
        let mut values = NoMemory::zeroed(rows.len(), self.features)?;
        for (index, out) in values.chunks_exact_mut(self.features).enumerate() {
            rows.get(index + 8).inspect(|&&ahead| self.prefetch(ahead));
            self.read(rows[index] as usize, out);
        }
        Ok(values)
    }

    /// A frame for the scaled rows, and the sample that it is from. It is `None` if no scale brings that
    /// within the range of `f32`.
    pub(super) fn frame(&self) -> Result<Option<(Frame<f64>, Points)>, NoMemory> {
        let sampled = (0..self.rows() as u32).step_by(self.rows().div_ceil(SAMPLED_ROWS));
        Points::new(&self.gather(&Vec::from_iter(sampled))?, self.features)
    }

    /// Asks for the start of a row that is about to be read.
    #[inline(always)]
    pub fn prefetch(&self, row: u32) {
        let start = self.bytes().as_ptr().wrapping_add(row as usize * self.row_bytes());
        (0..self.row_bytes().min(512)).step_by(64).for_each(|at| prefetch(start.wrapping_add(at)));
    }

    /// The squared distance from a scaled `query` to one row. It is never NaN.
    pub fn squared_distance(&self, simd: Simd, query: &[f64], is_zero: bool, row: usize) -> f64 {
        let (first, scale) = (row * self.features, self.scale(row));
        if is_zero || scale == 0.0 {
            return RIGHT_ANGLE;
        }
        let squared = match self.values {
            Values::Single(all) => simd.run(Distance { query, row: &all[first..], scale }),
            Values::Double(all) => simd.run(Distance { query, row: &all[first..], scale }),
        };
        // Scaled rows have the length 1 only up to rounding, but those that share no feature must tie.
        let rounding = (self.features + 64) as f64 * (f64::EPSILON / 2.0);
        if self.scales.is_some() && (squared - RIGHT_ANGLE).abs() <= rounding {
            return RIGHT_ANGLE;
        }
        if squared.is_nan() { f64::INFINITY } else { squared }
    }
}

#[inline(always)]
fn scale_into<T: Copy + Into<f64>>(row: &[T], scale: f64, out: &mut [f64]) {
    out.iter_mut().zip(row).for_each(|(out, &x)| *out = x.into() * scale);
}

fn unit_scale<T: Copy + Into<f64>>(row: &[T]) -> f64 {
    let squares = |factor: f64| {
        let (mut sums, (whole, rest)) = (PartialSums::default(), row.as_chunks::<PARTS>());
        whole.iter().for_each(|part| sums.add(&part.map(|x| x.into() * factor), &[0.0; PARTS]));
        rest.iter().for_each(|&x| sums.add(&[x.into() * factor], &[0.0]));
        sums.total()
    };
    // A power of two brings squares that would overflow or underflow into range.
    let scale = match squares(1.0) {
        sum if (1e-280..1e280).contains(&sum) => sum.sqrt().recip(),
        sum => {
            let factor = 2_f64.powi(if sum < 1.0 { 600 } else { -600 });
            factor / squares(factor).sqrt()
        }
    };
    if scale.is_finite() { scale } else { 0.0 }
}

struct Distance<'a, T> {
    query: &'a [f64],
    row: &'a [T],
    scale: f64,
}

impl<T: Copy + Into<f64>> Vectorised<f64> for Distance<'_, T> {
    type Output = f64;

    #[inline(always)]
    fn run<V: Vector<T = f64>>(self) -> f64 {
        let (query, row, scale) = (self.query, &self.row[..self.query.len()], self.scale);
        let square = |(q, &x): (&f64, &T)| (q - x.into() * scale) * (q - x.into() * scale);
        if query.len() <= NARROW {
            return query.iter().zip(row).map(square).fold(0.0, |sum, term| sum + term);
        }
        let ((queries, query_rest), (rows, row_rest)) =
            (query.as_chunks::<PARTS>(), row.as_chunks::<PARTS>());
        // Each lane is one of the partial sums. The narrowest vectors have two lanes.
        let (mut vectors, factor) = ([V::of(0.0); PARTS / 2], V::splat(scale));
        let vectors = &mut vectors[..PARTS / V::LANES];
        for (query, row) in queries.iter().zip(rows) {
            let row = row.map(T::into);
            for (index, sum) in vectors.iter_mut().enumerate() {
                let scaled = V::read(&row[index * V::LANES..]).mul(factor);
                let difference = V::read(&query[index * V::LANES..]).sub(scaled);
                *sum = sum.add(difference.mul(difference));
            }
        }
        let mut sums = [0.0; PARTS];
        for (index, vector) in vectors.iter().enumerate() {
            vector.write(&mut sums[index * V::LANES..]);
        }
        for (sum, pair) in sums.iter_mut().zip(query_rest.iter().zip(row_rest)) {
            *sum += square(pair);
        }
        PartialSums(sums).total()
    }
}
