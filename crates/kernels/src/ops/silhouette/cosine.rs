//! The mean cosine distances that silhouettes are made of.
//!
//! The cosine distance is half the squared distance between unit rows. A row's squared distances to a
//! cluster add up to their number times its squared distance to the cluster's mean, plus the cluster's
//! own sum of squares. So no pair of rows is measured.

use std::ops::Range;

use super::Means;
use crate::cpu::simd::{MAX_LANES, Vector, Vectorised};
use crate::ops::neighbours::Vectors;
use crate::{NoMemory, Simd};

/// The rows that are measured against a cluster together, so that they share the reading of its mean.
const TOGETHER: usize = 4;

/// The mean and the sum of squares of one cluster's unit rows.
#[derive(Debug)]
pub struct Summary {
    /// The cluster's places in the sorted rows.
    members: Range<usize>,
    /// The number of its rows that are not zero. The fields below cover only those.
    count: f64,
    /// The mean is the first row plus an offset, so a cluster of equal rows has no rounding error.
    first: Vec<f64>,
    offset: Vec<f64>,
    /// The sum of squared distances to the mean.
    squares: f64,
}

impl Summary {
    /// Summarises the cluster whose rows of `x` are `order[members]`.
    pub fn new(
        simd: Simd,
        x: &Vectors<'_>,
        order: &[u32],
        members: Range<usize>,
    ) -> Result<Self, NoMemory> {
        let rows = order[members.clone()].iter().map(|&row| row as usize);
        let rows = rows.filter(|&row| x.scale(row) != 0.0);
        let count = rows.clone().count() as f64;
        let (mut first, mut offset, mut values) = (padded_row(x)?, padded_row(x)?, padded_row(x)?);
        rows.clone().take(1).for_each(|row| x.read(row, &mut first));
        for row in rows.clone().skip(1) {
            x.read(row, &mut values);
            for ((offset, value), first) in offset.iter_mut().zip(&values).zip(&first) {
                *offset += value - first;
            }
        }
        offset.iter_mut().for_each(|offset| *offset /= count.max(1.0));
        let mut summary = Self { members, count, first, offset, squares: 0.0 };
        for row in rows {
            x.read(row, &mut values);
            summary.squares += simd.run(ToMean { summary: &summary, rows: [&values] })[0];
        }
        Ok(summary)
    }

    /// Takes this cluster into the `means` of the row at `place`, which is `squared` from its mean.
    fn update(&self, means: &mut Means, place: usize, is_zero: bool, squared: f64) {
        let (size, is_own) = (self.members.len() as f64, self.members.contains(&place));
        // A row of zeros is at the distance 1 from every other row.
        let sum = match is_zero {
            true => size - f64::from(is_own),
            false => (self.count * squared + self.squares) / 2.0 + (size - self.count),
        };
        match is_own {
            true => means.own = sum / (size - 1.0),
            false => means.nearest = means.nearest.min(sum / size),
        }
    }
}

/// Writes the mean distances of the rows of `x` that `order` names, from the place `first` on.
pub fn means(
    simd: Simd,
    (x, order): (&Vectors<'_>, &[u32]),
    clusters: &[Summary],
    first: usize,
    out: &mut [Means],
) -> Result<(), NoMemory> {
    let mut values: [Vec<f64>; TOGETHER] = Default::default();
    for values in &mut values {
        *values = padded_row(x)?;
    }
    out.fill(Means { own: f64::NAN, nearest: f64::INFINITY });
    for (first, out) in (first..).step_by(TOGETHER).zip(out.chunks_mut(TOGETHER)) {
        let mut is_zero = [false; TOGETHER];
        for (slot, &row) in order[first..][..out.len()].iter().enumerate() {
            x.read(row as usize, &mut values[slot]);
            is_zero[slot] = x.scale(row as usize) == 0.0;
        }
        for summary in clusters {
            let squared = simd.run(ToMean { summary, rows: values.each_ref().map(Vec::as_slice) });
            for (slot, means) in out.iter_mut().enumerate() {
                summary.update(means, first + slot, is_zero[slot], squared[slot]);
            }
        }
    }
    Ok(())
}

/// Zeros for a row of `x` that fill whole vectors.
fn padded_row(x: &Vectors<'_>) -> Result<Vec<f64>, NoMemory> {
    NoMemory::zeroed(x.features.next_multiple_of(MAX_LANES / 2), 1)
}

/// The squared distances from some padded rows to a cluster's mean.
struct ToMean<'a, const N: usize> {
    summary: &'a Summary,
    rows: [&'a [f64]; N],
}

impl<const N: usize> Vectorised<f64> for ToMean<'_, N> {
    type Output = [f64; N];

    #[inline(always)]
    fn run<V: Vector<T = f64>>(self) -> [f64; N] {
        let Summary { first, offset, .. } = self.summary;
        let mut sums = [V::of(0.0); N];
        let each_vector = first.chunks_exact(V::LANES).zip(offset.chunks_exact(V::LANES));
        for (index, (first, offset)) in each_vector.enumerate() {
            let (first, offset) = (V::read(first), V::read(offset));
            for (sum, row) in sums.iter_mut().zip(self.rows) {
                let difference = V::read(&row[index * V::LANES..]).sub(first).sub(offset);
                *sum = difference.mul_add(difference, *sum);
            }
        }
        let mut totals = [0.0; N];
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = sum.sum();
        }
        totals
    }
}
