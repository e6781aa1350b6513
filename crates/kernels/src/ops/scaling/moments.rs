//! The mean and variance of each column.
//!
//! A tile is summed twice, for its mean and then about that mean, so nothing cancels. Tiles are
//! joined by the pairwise update of Chan, Golub and LeVeque.

use bytemuck::{cast_slice, cast_slice_mut};

use super::gpu::{ColumnKernel, MOMENTS};
use super::tiles::{LANES, Tile, VisitTile, each_tile};
use crate::cpu::simd::{Vector, Vectorised};
use crate::{HostMatrix, NoMemory, Reduction, Simd, SlabSize, SumKernel};

/// A weighted mean, as a sum of two numbers. Far from zero, one number would round away the small
/// differences between means that a variance depends on.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Mean {
    /// The total weight of the values.
    pub weight: f64,
    /// A number near the mean.
    pub origin: f64,
    /// The mean less the origin.
    pub offset: f64,
}

impl Mean {
    /// The mean, rounded.
    pub fn value(&self) -> f64 {
        self.origin + self.offset
    }

    /// Takes in the values of `other`. The square of the result is what the gap between the two
    /// means adds to a sum of squared deviations.
    #[inline(always)]
    pub(crate) fn merge(&mut self, other: &Self) -> f64 {
        if self.weight == 0.0 || other.weight == 0.0 {
            *self = if self.weight == 0.0 { *other } else { *self };
            return 0.0;
        }
        let gap = (other.origin - self.origin) + (other.offset - self.offset);
        let (total, before) = (self.weight + other.weight, self.weight);
        // The heavier side's origin is nearer to the new mean.
        *self = match before >= other.weight {
            true => Self { offset: self.offset + gap * (other.weight / total), ..*self },
            false => Self { offset: other.offset - gap * (before / total), ..*other },
        };
        self.weight = total;
        gap * (before * (other.weight / total)).sqrt()
    }
}

/// One column's row of the state of [`ColumnMoments`].
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Moments {
    /// The mean of the values that are not NaN.
    pub mean: Mean,
    /// Their weighted sum of squared deviations from it.
    pub squares: f64,
}

impl Moments {
    /// From the sums of the deviations from `origin`, and of their squares.
    #[inline(always)]
    fn about(origin: f64, weight: f64, deviations: f64, squares: f64) -> Self {
        let offset = deviations / weight;
        let squares = squares - deviations * offset;
        // This keeps a NaN, which tells of infinity in the input.
        Self {
            mean: Mean { weight, origin, offset },
            squares: if squares < 0.0 { 0.0 } else { squares },
        }
    }

    #[inline(always)]
    fn merge(&mut self, other: &Self) {
        self.squares += other.squares + self.mean.merge(&other.mean).powi(2);
    }
}

/// The [`Moments`] of each column. NaN is skipped, and infinity makes `squares` not finite.
#[derive(Clone, Copy, Debug)]
pub struct ColumnMoments;

impl Reduction for ColumnMoments {
    fn state_width(&self, _: usize) -> usize {
        size_of::<Moments>() / size_of::<f64>()
    }

    fn multiply_adds(&self, _: usize) -> usize {
        8
    }

    fn update(
        &self,
        simd: Simd,
        state: &mut [f64],
        x: &HostMatrix<'_>,
        weights: Option<&[f64]>,
    ) -> Result<(), NoMemory> {
        simd.run(Update { columns: cast_slice_mut(state), x, weights, scratch: Vec::new() });
        Ok(())
    }

    fn kernel(&self, slabs: SlabSize) -> Box<dyn SumKernel> {
        Box::new(ColumnKernel::new(&MOMENTS, self, slabs))
    }

    fn merge(&self, _: usize, state: &mut [f64], other: &[f64]) {
        let columns = cast_slice_mut::<_, Moments>(state).iter_mut();
        columns.zip(cast_slice(other)).for_each(|(ours, theirs)| ours.merge(theirs));
    }
}

struct Update<'a> {
    columns: &'a mut [Moments],
    x: &'a HostMatrix<'a>,
    weights: Option<&'a [f64]>,
    scratch: Vec<f64>,
}

impl Vectorised<f64> for Update<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = f64>>(mut self) {
        each_tile::<V>(self.x, self.weights.is_some(), &mut self);
    }
}

impl VisitTile for Update<'_> {
    #[inline(always)]
    fn visit<V: Vector<T = f64>>(
        &mut self,
        Tile { values, first_row, first_column, columns }: Tile<'_>,
    ) {
        let (state, rows) = (&mut self.columns[first_column..][..columns], values.len() / columns);
        if columns == 1 {
            let weights = self.weights.map(|weights| &weights[first_row..][..rows]);
            return state[0].merge(&of_column(values, weights));
        }
        self.scratch.clear();
        self.scratch.resize(3 * columns, 0.0);
        let (origins, rest) = self.scratch.split_at_mut(columns);
        let (deviations, squares) = rest.split_at_mut(columns);
        for row in values.chunks_exact(columns) {
            origins.iter_mut().zip(row).for_each(|(sum, x)| *sum += x);
        }
        origins.iter_mut().for_each(|sum| *sum /= rows as f64);
        for row in values.chunks_exact(columns) {
            let sums = deviations.iter_mut().zip(squares.iter_mut());
            for ((deviations, squares), (x, origin)) in sums.zip(row.iter().zip(&*origins)) {
                *deviations += x - origin;
                *squares += (x - origin) * (x - origin);
            }
        }
        let mut column = Vec::new();
        for (j, moments) in state.iter_mut().enumerate() {
            if origins[j].is_nan() {
                column.clear();
                column.extend(values[j..].iter().step_by(columns));
                moments.merge(&of_column(&column, None));
            } else {
                moments.merge(&Moments::about(origins[j], rows as f64, deviations[j], squares[j]));
            }
        }
    }
}

#[inline(always)]
fn of_column(values: &[f64], weights: Option<&[f64]>) -> Moments {
    // Without weights, the values stand in for them and are not read.
    let (given, is_weighted) = (weights.unwrap_or(values), weights.is_some());
    let term = |x: f64, weight: f64, origin: f64| match (x.is_nan(), is_weighted) {
        (true, _) => (0.0, 0.0),
        (false, true) => (weight, x - origin),
        (false, false) => (1.0, x - origin),
    };
    let [weight, sum] = sums(values, given, |x, weight| {
        let (weight, x) = term(x, weight, 0.0);
        [weight, weight * x]
    });
    if weight == 0.0 {
        // The sum is NaN if a value of no weight is infinite.
        return Moments { squares: sum.abs(), ..Moments::default() };
    }
    let origin = sum / weight;
    let [deviations, squares] = sums(values, given, |x, weight| {
        let (weight, deviation) = term(x, weight, origin);
        [weight * deviation, weight * deviation * deviation]
    });
    Moments::about(origin, weight, deviations, squares)
}

/// The sums of both `terms` of each value and its weight.
#[inline(always)]
fn sums(values: &[f64], weights: &[f64], terms: impl Fn(f64, f64) -> [f64; 2]) -> [f64; 2] {
    let (mut first, mut second) = ([0.0; LANES], [0.0; LANES]);
    let ((runs, rest), (weight_runs, weight_rest)) =
        (values.as_chunks::<LANES>(), weights.as_chunks::<LANES>());
    for (values, weights) in runs.iter().zip(weight_runs) {
        for lane in 0..LANES {
            let [a, b] = terms(values[lane], weights[lane]);
            first[lane] += a;
            second[lane] += b;
        }
    }
    let last = rest.iter().zip(weight_rest).map(|(&x, &weight)| terms(x, weight));
    last.fold([first.iter().sum(), second.iter().sum()], |[a, b], [c, d]| [a + c, b + d])
}
