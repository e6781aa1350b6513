//! The least and the greatest value of each column.

use bytemuck::{cast_slice, cast_slice_mut};

use super::gpu::{ColumnKernel, EXTREMES};
use super::tiles::{Tile, VisitTile, each_tile, is_read_by_column};
use crate::cpu::panel::RowTiles;
use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::{HostMatrix, NoMemory, Precision, Reduction, Simd, SlabSize, SumKernel};

/// Rows are read in bands of this many columns, whose bounds stay in the nearest cache.
const BAND_COLUMNS: usize = 1024;

/// One column's row of the state of [`ColumnExtremes`].
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Extremes {
    /// 1 once the column has had a value that is not NaN. Until then the others are 0.
    pub has_values: f64,
    /// The least value.
    pub min: f64,
    /// The greatest value.
    pub max: f64,
}

impl Extremes {
    /// Takes in values from `min` to `max`, or none if that range is empty.
    #[inline(always)]
    fn cover(&mut self, min: f64, max: f64) {
        if min <= max {
            *self = match self.has_values == 0.0 {
                true => Self { has_values: 1.0, min, max },
                false => Self { min: lesser(min, self.min), max: greater(max, self.max), ..*self },
            };
        }
    }
}

/// The [`Extremes`] of each column. NaN is skipped, and weights are ignored.
#[derive(Clone, Copy, Debug)]
pub struct ColumnExtremes;

impl Reduction for ColumnExtremes {
    fn state_width(&self, _: usize) -> usize {
        size_of::<Extremes>() / size_of::<f64>()
    }

    fn multiply_adds(&self, _: usize) -> usize {
        8
    }

    fn update(
        &self,
        simd: Simd,
        state: &mut [f64],
        x: &HostMatrix<'_>,
        _: Option<&[f64]>,
    ) -> Result<(), NoMemory> {
        let columns = cast_slice_mut(state);
        match x.precision() {
            _ if is_read_by_column(x) => simd.run(ByColumn { columns, x }),
            Precision::Single => simd.run::<f32, _>(ByRow { columns, x }),
            Precision::Double => simd.run::<f64, _>(ByRow { columns, x }),
        }
        Ok(())
    }

    fn kernel(&self, slabs: SlabSize) -> Box<dyn SumKernel> {
        Box::new(ColumnKernel::new(&EXTREMES, self, slabs))
    }

    fn merge(&self, _: usize, state: &mut [f64], other: &[f64]) {
        let columns = cast_slice_mut::<_, Extremes>(state).iter_mut();
        for (ours, theirs) in columns.zip(cast_slice::<_, Extremes>(other)) {
            if theirs.has_values != 0.0 {
                ours.cover(theirs.min, theirs.max);
            }
        }
    }
}

/// Comparisons are exact in any type, so rows are compared in their own precision.
struct ByRow<'a> {
    columns: &'a mut [Extremes],
    x: &'a HostMatrix<'a>,
}

impl<T: Real> Vectorised<T> for ByRow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) {
        for (index, columns) in self.columns.chunks_mut(BAND_COLUMNS).enumerate() {
            let first = index * BAND_COLUMNS;
            let band = self.x.narrow(first..first + columns.len());
            let mut mins = vec![T::from_f64(f64::INFINITY); columns.len()];
            let mut maxes = vec![T::from_f64(f64::NEG_INFINITY); columns.len()];
            let mut tiles = RowTiles::<T>::new(&band, 1);
            while let Some(rows) = tiles.next_rows() {
                for row in rows {
                    for ((min, max), &x) in mins.iter_mut().zip(&mut maxes).zip(row) {
                        (*min, *max) = (lesser(x, *min), greater(x, *max));
                    }
                }
            }
            for ((extremes, min), max) in columns.iter_mut().zip(mins).zip(maxes) {
                extremes.cover(min.into(), max.into());
            }
        }
    }
}

struct ByColumn<'a> {
    columns: &'a mut [Extremes],
    x: &'a HostMatrix<'a>,
}

impl Vectorised<f64> for ByColumn<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = f64>>(mut self) {
        each_tile::<V>(self.x, true, &mut self);
    }
}

impl VisitTile for ByColumn<'_> {
    #[inline(always)]
    fn visit<V: Vector<T = f64>>(&mut self, tile: Tile<'_>) {
        let (min, max) = of_column::<V>(tile.values);
        self.columns[tile.first_column].cover(min, max);
    }
}

/// The least and the greatest of the values that are not NaN.
#[inline(always)]
fn of_column<V: Vector<T = f64>>(values: &[f64]) -> (f64, f64) {
    /// The vectors that are compared side by side, so that no comparison waits for the one before.
    const TOGETHER: usize = 4;
    let mut mins = [V::of(f64::INFINITY); TOGETHER];
    let mut maxes = [V::of(f64::NEG_INFINITY); TOGETHER];
    let runs = values.chunks_exact(TOGETHER * V::LANES);
    let (mut min, mut max) = (f64::INFINITY, f64::NEG_INFINITY);
    for &x in runs.remainder() {
        (min, max) = (lesser(x, min), greater(x, max));
    }
    for run in runs {
        for i in 0..TOGETHER {
            let x = V::read(&run[i * V::LANES..]);
            mins[i] = x.if_less(mins[i], x, mins[i]);
            maxes[i] = maxes[i].if_less(x, x, maxes[i]);
        }
    }
    let least = mins[0].min(mins[1]).min(mins[2].min(mins[3])).least();
    let greatest = maxes[0].max(maxes[1]).max(maxes[2].max(maxes[3])).fold_halves(greater);
    (lesser(least, min), greater(greatest, max))
}

/// Unlike `f64::min`, this is one instruction. It gives `bound` if `x` is NaN.
#[inline(always)]
fn lesser<T: Real>(x: T, bound: T) -> T {
    if x < bound { x } else { bound }
}

#[inline(always)]
fn greater<T: Real>(x: T, bound: T) -> T {
    if x > bound { x } else { bound }
}
