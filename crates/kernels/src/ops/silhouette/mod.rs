//! The mean Euclidean distances that silhouettes are made of, from differences.
//!
//! The rows are sorted by cluster. Each lane of a vector, or each thread of a GPU, takes one row and walks
//! over all the others. It needs only a running sum, so memory does not grow with the clusters.

pub mod cosine;
#[allow(unsafe_code)]
pub mod gpu;

use crate::cpu::simd::{MAX_LANES, Real, Vector, Vectorised};
use crate::{Precision, Simd, Values};

/// The rows in a block.
pub const BLOCK_ROWS: usize = 64;

/// The other rows that are measured together.
const OTHERS: usize = 4;

/// A row's mean distances.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Means {
    /// To the other rows of its cluster. It is NaN if there are none.
    pub own: f64,
    /// To the rows of the nearest other cluster.
    pub nearest: f64,
}

impl Means {
    /// The silhouette, which is 0 for a lone row and where both distances are 0.
    pub fn silhouette(self) -> f64 {
        let value = (self.nearest - self.own) / self.own.max(self.nearest);
        if value.is_nan() { 0.0 } else { value }
    }
}

/// Rows that are sorted by cluster, and scaled so that their squares do not overflow.
#[derive(Clone, Copy, Debug)]
pub struct Clusters<'a> {
    /// `[block][feature][row]`, with the last block filled up.
    pub values: Values<'a>,
    /// The number of features.
    pub features: usize,
    /// The row after each cluster's last. No cluster is empty.
    pub ends: &'a [u32],
}

impl Clusters<'_> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.ends.last().map_or(0, |&end| end as usize)
    }

    /// The type that distances are computed in.
    pub fn precision(&self) -> Precision {
        self.values.precision()
    }

    /// The mean distances of each row of one block. They are meaningless once `should_continue` has
    /// returned false.
    pub fn means(
        &self,
        simd: Simd,
        block: usize,
        should_continue: &dyn Fn() -> bool,
    ) -> [Means; BLOCK_ROWS] {
        match self.values {
            Values::Single(all) => {
                simd.run(Walk { clusters: self, values: all.as_chunks().0, block, should_continue })
            }
            Values::Double(all) => {
                simd.run(Walk { clusters: self, values: all.as_chunks().0, block, should_continue })
            }
        }
    }
}

struct Walk<'a, T> {
    clusters: &'a Clusters<'a>,
    values: &'a [[T; BLOCK_ROWS]],
    block: usize,
    should_continue: &'a dyn Fn() -> bool,
}

impl<T: Real> Vectorised<T> for Walk<'_, T> {
    type Output = [Means; BLOCK_ROWS];

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> Self::Output {
        let Self { clusters, values, block, should_continue } = self;
        let mut means = [Means { own: f64::NAN, nearest: f64::INFINITY }; BLOCK_ROWS];
        let mut first = 0;
        for &end in clusters.ends {
            let (members, mut sums) = (first..end as usize, [0.0; BLOCK_ROWS]);
            // Sums in `T` cover at most one block of other rows, and then move to `f64`.
            while first < members.end && should_continue() {
                let others = first % BLOCK_ROWS
                    ..(members.end - first / BLOCK_ROWS * BLOCK_ROWS).min(BLOCK_ROWS);
                let blocks = [block, first / BLOCK_ROWS]
                    .map(|block| &values[block * clusters.features..][..clusters.features]);
                first += others.len();
                match V::COLUMNS {
                    8 => add_distances::<V, 4>(blocks, others, &mut sums),
                    _ => add_distances::<V, 2>(blocks, others, &mut sums),
                }
            }
            for ((row, means), sum) in (block * BLOCK_ROWS..).zip(&mut means).zip(sums) {
                if members.contains(&row) {
                    means.own = sum / (members.len() - 1) as f64;
                } else {
                    means.nearest = means.nearest.min(sum / members.len() as f64);
                }
            }
        }
        means
    }
}

/// Adds the distances from each of `ours` to these `others` of `theirs`, `N` vectors of ours at a time.
#[inline(always)]
fn add_distances<V: Vector, const N: usize>(
    [ours, theirs]: [&[[V::T; BLOCK_ROWS]]; 2],
    others: std::ops::Range<usize>,
    sums: &mut [f64; BLOCK_ROWS],
) {
    for lane in (0..BLOCK_ROWS).step_by(N * V::LANES) {
        let mut totals = [V::of(0.0); N];
        for first in (others.start / OTHERS * OTHERS..others.end).step_by(OTHERS) {
            let mut squares = [[V::of(0.0); N]; OTHERS];
            for (ours, theirs) in ours.iter().zip(theirs) {
                let (ours, theirs) = (&ours[lane..][..N * V::LANES], &theirs[first..][..OTHERS]);
                for (squares, &other) in squares.iter_mut().zip(theirs) {
                    for (index, square) in squares.iter_mut().enumerate() {
                        let difference = V::read(&ours[index * V::LANES..]).sub(V::splat(other));
                        *square = difference.mul_add(difference, *square);
                    }
                }
            }
            for (other, squares) in squares.into_iter().enumerate() {
                if others.contains(&(first + other)) {
                    for (total, square) in totals.iter_mut().zip(squares) {
                        *total = total.add(square.sqrt());
                    }
                }
            }
        }
        for (index, total) in totals.into_iter().enumerate() {
            let total: [V::T; MAX_LANES] = total.to_array();
            for (sum, total) in sums[lane + index * V::LANES..][..V::LANES].iter_mut().zip(total) {
                *sum += total.into();
            }
        }
    }
}
