//! The search on the CPU, a batch of rows at a time.
//!
//! Each block of centres is multiplied with just those rows of the batch that the triangle
//! inequality leaves in reach of it. A row meets the group of its nearest anchor first, so that its
//! reach is short by the time that it meets the others.

mod batch;
mod confirm;
mod in_reach;
mod operands;
mod pairs;
mod planes;
mod screen;
mod shortlist;
mod sparse;

use std::mem::MaybeUninit;
use std::ops::Range;

use self::confirm::Confirm;
pub use self::in_reach::Visitor;
pub use self::operands::Operands;
pub use self::pairs::{Panel, Tile};
use self::screen::Screen;
use self::shortlist::Shortlists;
pub use self::sparse::SparseCentres;
use super::groups::{BLOCK, Groups, PADDING};
use super::{DistanceBounds, Index};
use crate::cpu::panel::{RowTile, RowTiles};
use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::{HostMatrix, NonFinite, Simd};

/// A batch's rows take about this much as integers. More rows share each block that is fetched, and
/// fill the registers better; fewer stay in a nearer cache.
const BATCH_BYTES: usize = 192 << 10;

/// The fewest and the most rows in a batch.
const BATCH_ROWS: (usize, usize) = (12, 384);

/// To bound the second nearest centre, the search looks this many times as far as the nearest. More
/// lets a fit skip a row for longer; less rules out more centres.
const STRETCH: f32 = 1.25;

/// The rows that the search takes at a time. It is slower on fewer.
pub fn batch_rows(features: usize) -> usize {
    (BATCH_BYTES / (features * size_of::<i16>())).clamp(BATCH_ROWS.0, BATCH_ROWS.1)
}

/// An [`Index`] that is ready for the CPU.
pub struct CpuSearch<'a, T> {
    pub(super) index: &'a Index<T>,
    pub(super) centres: &'a [f64],
    pub(super) groups: &'a Groups,
    pub(super) operands: &'a Operands,
}

impl<T: Real> CpuSearch<'_, T> {
    /// Writes the nearest centre of each row of `x`, on this thread. Unless `bounds` is empty, it also
    /// sets those that it can for each row.
    pub fn label(
        &self,
        simd: Simd,
        x: &HostMatrix<'_>,
        labels: &mut [MaybeUninit<i32>],
        bounds: &mut [DistanceBounds],
    ) -> NonFinite {
        assert!(x.cols() == self.index.points.features && labels.len() == x.rows());
        simd.run(Label { search: self, simd, x, labels, bounds })
    }
}

/// The rows of one batch, as they were given.
struct Rows<T> {
    tile: RowTile<T>,
    features: usize,
}

impl<T: Copy> Rows<T> {
    /// These `rows` of a `tile`.
    #[inline(always)]
    fn of(tile: RowTile<T>, rows: Range<usize>, features: usize) -> Self {
        assert!(rows.end <= tile.rows);
        Self { tile: RowTile { ptr: tile.row(rows.start), rows: rows.len(), ..tile }, features }
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.tile.rows
    }

    #[inline(always)]
    fn get(&self, row: usize) -> &[T] {
        assert!(row < self.len());
        // SAFETY: this is one of the tile's rows, and the tile outlives the batch.
        unsafe { std::slice::from_raw_parts(self.tile.row(row), self.features) }
    }
}

struct Label<'a, T> {
    search: &'a CpuSearch<'a, T>,
    simd: Simd,
    x: &'a HostMatrix<'a>,
    labels: &'a mut [MaybeUninit<i32>],
    bounds: &'a mut [DistanceBounds],
}

impl<T: Real> Vectorised<f32> for Label<'_, T> {
    type Output = NonFinite;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) -> NonFinite {
        let Self { search, simd, x, labels, bounds } = self;
        let features = x.cols();
        let height = x.rows().div_ceil(x.rows().div_ceil(batch_rows(features)).max(1)).max(1);
        let mut sweep = Sweep {
            search,
            screen: Screen::new(search, simd, height),
            shortlists: Shortlists::new(height, if bounds.is_empty() { 1.0 } else { STRETCH }),
            confirm: Confirm::new(search),
            nearest: vec![PADDING; height],
        };
        let (mut tiles, mut found) = (RowTiles::<T>::new(x, height), NonFinite::default());
        while let Some(tile) = tiles.next() {
            for first in (0..tile.rows).step_by(height) {
                let rows = Rows::of(tile, first..tile.rows.min(first + height), features);
                let labels = &mut labels[tile.first_row + first..][..rows.len()];
                let mut done = 0;
                while done < rows.len()
                    && let Some(nearest) =
                        sweep.confirm.sparse.nearest_if_very_sparse(rows.get(done))
                {
                    labels[done].write(nearest as i32);
                    done += 1;
                }
                if done == rows.len() {
                    continue;
                }
                sweep.search::<V>(&rows);
                for (row, (label, &nearest)) in labels.iter_mut().zip(&sweep.nearest).enumerate() {
                    label.write(match nearest {
                        // No bound holds for this row, so it was never screened.
                        PADDING => sweep.confirm.among_all(rows.get(row), &mut found),
                        centre => centre,
                    } as i32);
                }
                if !bounds.is_empty() {
                    sweep.write_bounds(&mut bounds[tile.first_row + first..][..rows.len()]);
                }
            }
        }
        found
    }
}

/// The working memory of a search.
struct Sweep<'a, T> {
    search: &'a CpuSearch<'a, T>,
    screen: Screen<'a, T>,
    shortlists: Shortlists,
    confirm: Confirm<'a, T>,
    /// Each row's nearest centre among those that have left its shortlist, or [`PADDING`].
    nearest: Vec<u32>,
}

impl<T: Real> Sweep<'_, T> {
    #[inline(always)]
    fn search<V: Vector<T = f32>>(&mut self, rows: &Rows<T>) {
        self.screen.batch.load::<V, T>(self.search, rows);
        self.shortlists.start(self.screen.batch.trusted());
        self.nearest.fill(PADDING);
        for turn @ (group, _) in self.screen.turns() {
            for block in self.screen.enter(turn, rows.len(), self.shortlists.reaches()) {
                for hit in 0..self.screen.count_hits::<V>(group, block, self.shortlists.reaches()) {
                    let (row, lower, upper) = self.screen.hit(group, block, hit);
                    let mut least = V::read(&upper);
                    for lane in (V::LANES..BLOCK).step_by(V::LANES) {
                        least = least.min(V::read(&upper[lane..]));
                    }
                    let norm = self.screen.batch.factors[row].norm;
                    let reach = self.search.operands.bound.reach(least.least(), norm);
                    self.shortlists.add(row, block, lower, reach);
                }
                if self.shortlists.is_full() {
                    self.settle::<V>(rows);
                }
            }
        }
        self.settle::<V>(rows);
    }

    #[inline(always)]
    fn write_bounds(&self, bounds: &mut [DistanceBounds]) {
        let (bound, unit) = (&self.search.operands.bound, self.search.index.frame.scale.recip());
        for (row, (bounds, &nearest)) in bounds.iter_mut().zip(&self.nearest).enumerate() {
            if nearest != PADDING {
                let (upper, lower) = self.shortlists.bounds(row, nearest);
                let lower = bound.least_distance(lower, self.screen.batch.factors[row].norm);
                *bounds = DistanceBounds::new(f64::from(upper) * unit, f64::from(lower) * unit);
            }
        }
    }

    /// Empties the shortlists into `nearest`.
    #[inline(always)]
    fn settle<V: Vector<T = f32>>(&mut self, rows: &Rows<T>) {
        for (row, nearest) in self.nearest[..rows.len()].iter_mut().enumerate() {
            let candidates = &mut self.confirm.candidates;
            candidates.clear();
            candidates.extend(Some(*nearest).filter(|&centre| centre != PADDING));
            self.shortlists.collect::<V>(row, &self.search.groups.members, candidates);
            *nearest = match candidates[..] {
                [] => PADDING,
                [only] => only,
                _ => self
                    .confirm
                    .among_candidates::<V>(rows.get(row), self.screen.batch.factors[row].norm),
            };
        }
        self.shortlists.clear();
    }
}
