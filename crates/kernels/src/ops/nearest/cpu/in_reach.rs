//! The search for every centre within a limit of each row, which may shrink as centres are found.

use super::super::bound::Ruler;
use super::super::groups::BLOCK;
use super::screen::{Screen, reach};
use super::{CpuSearch, Rows, batch_rows};
use crate::cpu::panel::RowTiles;
use crate::cpu::simd::{MAX_LANES, Vector, Vectorised, lanes_of};
use crate::{HostMatrix, Simd};

/// Is shown the centres that may be near each row. Distances are squared, and by the definition.
pub trait Visitor {
    /// The distance within which `row` wants centres. It is negative once it wants no more.
    fn limit(&self, row: usize) -> f64;

    /// Whether `row` has any use for this centre.
    fn wants(&self, row: usize, centre: u32) -> bool;

    /// Takes a centre whose distance is within these bounds, and says whether the limit has changed.
    fn visit(&mut self, row: usize, centre: u32, bounds: (f64, f64)) -> bool;
}

impl CpuSearch<'_, f64> {
    /// Shows `visitor` at least the centres within the limit of each row of `x`, each once. Returns
    /// the number of products of a row with a centre that this took.
    pub fn visit_in_reach(
        &self,
        simd: Simd,
        x: &HostMatrix<'_>,
        visitor: &mut impl Visitor,
    ) -> usize {
        assert_eq!(x.cols(), self.index.points.features);
        simd.run(InReach { search: self, simd, x, visitor })
    }
}

struct InReach<'a, S> {
    search: &'a CpuSearch<'a, f64>,
    simd: Simd,
    x: &'a HostMatrix<'a>,
    visitor: &'a mut S,
}

impl<S: Visitor> Vectorised<f32> for InReach<'_, S> {
    type Output = usize;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(mut self) -> usize {
        let (x, features) = (self.x, self.x.cols());
        let height = x.rows().div_ceil(x.rows().div_ceil(batch_rows(features)).max(1)).max(1);
        let mut screen = Screen::new(self.search, self.simd, height);
        let mut tiles = RowTiles::<f64>::new(x, height);
        let mut products = 0;
        while let Some(tile) = tiles.next() {
            for first in (0..tile.rows).step_by(height) {
                let rows = Rows::of(tile, first..tile.rows.min(first + height), features);
                screen.batch.load::<V, f64>(self.search, &rows);
                products +=
                    self.sweep::<V>(&mut screen, tile.first_row + first, rows.len(), height);
            }
        }
        products
    }
}

impl<S: Visitor> InReach<'_, S> {
    /// Searches for the batch that has been loaded, which has `count` rows from `first` on. Returns the
    /// number of products.
    #[inline(always)]
    fn sweep<V: Vector<T = f32>>(
        &mut self,
        screen: &mut Screen<'_, f64>,
        first: usize,
        count: usize,
        height: usize,
    ) -> usize {
        let (search, visitor) = (self.search, &mut *self.visitor);
        let ruler = Ruler { bound: search.operands.bound, scale: search.index.frame.scale };
        let mut products = 0;
        let mut reaches = vec![f32::NAN; height.next_multiple_of(MAX_LANES)];
        for (row, factors) in screen.batch.factors[..count].iter().enumerate() {
            if !factors.norm.is_nan() {
                reaches[row] = reach(&ruler, visitor.limit(first + row), factors.norm);
                continue;
            }
            // No bound holds for this row.
            for &centre in &search.index.points.distinct {
                if visitor.wants(first + row, centre) {
                    visitor.visit(first + row, centre, (0.0, f64::INFINITY));
                }
            }
        }
        for turn @ (group, _) in screen.turns() {
            for block in screen.enter(turn, count, &reaches) {
                for hit in 0..screen.count_hits::<V>(group, block, &reaches) {
                    let (row, lower, upper) = screen.hit(group, block, hit);
                    let (norm, mut in_reach) = (screen.batch.factors[row].norm, 0);
                    for lane in (0..BLOCK).step_by(V::LANES) {
                        let limit = V::splat(reaches[row].powi(2));
                        in_reach |= V::read(&lower[lane..]).at_most(limit) << lane;
                    }
                    let mut has_changed = false;
                    for lane in lanes_of(in_reach) {
                        let centre = search.groups.members[block * BLOCK + lane];
                        if visitor.wants(first + row, centre) {
                            let bounds = ruler.bounds(lower[lane], upper[lane], norm);
                            has_changed |= visitor.visit(first + row, centre, bounds);
                        }
                    }
                    if has_changed {
                        reaches[row] = reach(&ruler, visitor.limit(first + row), norm);
                    }
                }
                products += screen.products_taken();
            }
        }
        products
    }
}
