//! The search on the CPU, a batch of rows at a time.
//!
//! Each block of centres is multiplied with just those rows of the batch that the triangle
//! inequality leaves in reach of it. A row meets the group of its nearest anchor first, so that its
//! reach is short by the time that it meets the others.

mod batch;
mod confirm;
mod operands;
mod planes;
mod shortlist;
mod sparse;

use std::mem::MaybeUninit;

use self::batch::{Batch, Factors, WORD};
use self::confirm::Confirm;
pub use self::operands::Operands;
use self::shortlist::Shortlists;
pub use self::sparse::SparseCentres;
use super::groups::{BLOCK, Groups, PADDING};
use super::{DistanceBounds, Index};
use crate::cpu::panel::{RowTile, RowTiles};
use crate::cpu::simd::integer::Products;
use crate::cpu::simd::{Real, Vector, Vectorised, lanes_of};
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

impl<T> Rows<T> {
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
            simd,
            batch: Batch::new(search, height),
            shortlists: Shortlists::new(height, if bounds.is_empty() { 1.0 } else { STRETCH }),
            confirm: Confirm::new(search),
            nearest: vec![PADDING; height],
            eligible: Vec::new(),
            chosen: Vec::with_capacity(height),
            products: vec![[0.0; BLOCK]; height],
            hits: vec![0; height],
        };
        let (mut tiles, mut found) = (RowTiles::<T>::new(x, height), NonFinite::default());
        while let Some(tile) = tiles.next() {
            for first in (0..tile.rows).step_by(height) {
                let rows = height.min(tile.rows - first);
                let rows = Rows { tile: RowTile { ptr: tile.row(first), rows, ..tile }, features };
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
    simd: Simd,
    batch: Batch,
    shortlists: Shortlists,
    confirm: Confirm<'a, T>,
    /// Each row's nearest centre among those that have left its shortlist, or [`PADDING`].
    nearest: Vec<u32>,
    /// The rows that may be in reach of the current group, as a bit for each.
    eligible: Vec<u64>,
    /// The rows that are in reach of the current block, and their products with it.
    chosen: Vec<u32>,
    products: Vec<[f32; BLOCK]>,
    /// The places in `chosen` of the rows that have a centre of the block in reach.
    hits: Vec<u32>,
}

impl<T: Real> Sweep<'_, T> {
    #[inline(always)]
    fn search<V: Vector<T = f32>>(&mut self, rows: &Rows<T>) {
        self.batch.load::<V, T>(self.search, rows);
        self.shortlists.start(self.batch.trusted());
        self.nearest.fill(PADDING);
        let groups = &self.search.groups.blocks;
        // With one group, every row is at home in it.
        for &is_home in &[true, false][..groups.len().min(2)] {
            for (group, blocks) in groups.iter().enumerate() {
                self.eligible.clear();
                if is_home {
                    self.eligible.extend(self.batch.residents(group));
                } else {
                    self.find_visitors(group, rows.len());
                }
                for block in blocks.clone() {
                    self.choose_rows::<V>(group, block);
                    if !self.chosen.is_empty() {
                        self.screen::<V>(group, block);
                    }
                    if self.shortlists.is_full() {
                        self.settle::<V>(rows);
                    }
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
                let lower = bound.least_distance(lower, self.batch.factors[row].norm);
                *bounds = DistanceBounds::new(f64::from(upper) * unit, f64::from(lower) * unit);
            }
        }
    }

    /// Makes those rows eligible that are not at home in `group`, unless its plane rules it out.
    #[inline(always)]
    fn find_visitors(&mut self, group: usize, rows: usize) {
        let (operands, anchors) = (self.search.operands, self.search.groups.blocks.len());
        let planes = &operands.planes[group * anchors..][..anchors];
        let (to_anchor, lowered) =
            (self.batch.squared_distances(group), 1.0 - operands.bound.relative);
        let reaches = self.shortlists.reaches();
        for (first, residents) in (0..rows).step_by(WORD).zip(self.batch.residents(group)) {
            let (some, mut visitors) = (first..rows.min(first + WORD), 0);
            let facts = self.batch.homes[some.clone()]
                .iter()
                .zip(&to_anchor[some.clone()])
                .zip(&reaches[some]);
            for ((&(home, to_home), to_anchor), &reach) in facts.rev() {
                let is_out = planes[home as usize].rules_out(to_anchor * lowered - to_home, reach);
                visitors = 2 * visitors + u64::from(!is_out);
            }
            self.eligible.push(visitors & !residents);
        }
    }

    /// Chooses the eligible rows that have the shell of `block` in reach.
    #[inline(always)]
    fn choose_rows<V: Vector<T = f32>>(&mut self, group: usize, block: usize) {
        let [inner, outer] = self.search.groups.shells[block];
        let relative = self.search.operands.bound.relative;
        let (longer, shorter) = (V::splat(-1.0 - relative), V::splat(1.0 - relative));
        let (inner, outer) = (V::splat(inner), V::splat(-outer));
        let (distances, reaches) = (self.batch.distances(group), self.shortlists.reaches());
        self.chosen.clear();
        for (first, &eligible) in
            (0..).step_by(WORD).zip(&self.eligible).filter(|&(_, &rows)| rows != 0)
        {
            let (some, mut in_reach) = (first..reaches.len().min(first + WORD), 0);
            let vectors = distances[some.clone()]
                .chunks_exact(V::LANES)
                .zip(reaches[some].chunks_exact(V::LANES));
            for (distances, reaches) in vectors.rev() {
                let distance = V::read(distances);
                let gap = distance.mul_add(shorter, outer).max(distance.mul_add(longer, inner));
                in_reach = in_reach << V::LANES | u64::from(gap.at_most(V::read(reaches)));
            }
            match in_reach & eligible {
                // This is the usual case on data without clusters.
                rows if rows & rows.wrapping_add(1) == 0 => {
                    self.chosen.extend(first as u32..first as u32 + rows.count_ones());
                }
                rows => lanes_of(rows).for_each(|lane| self.chosen.push((first + lane) as u32)),
            }
        }
    }

    /// Bounds the distances from the chosen rows to the centres of `block`, and shortlists them.
    #[inline(always)]
    fn screen<V: Vector<T = f32>>(&mut self, group: usize, block: usize) {
        let (operands, batch) = (self.search.operands, &self.batch);
        let products = &mut self.products[..self.chosen.len()];
        self.simd.multiply::<2>(Products {
            rows: batch.integers.as_slice(),
            stride: self.search.index.points.stride,
            chosen: &self.chosen,
            block: operands.block(block),
            out: products,
        });
        let (lengths, biases, bound) =
            (operands.lengths[block], operands.biases[block], operands.bound);
        let factors = &batch.factors[..];
        let to_anchor = &batch.squared_distances(group)[..factors.len()];
        let reaches = &self.shortlists.reaches()[..factors.len()];

        // Each product gives way to a lower bound. The rows that have one in reach are listed with no
        // branch, since nothing predicts which they are.
        let (hits, mut hit_count) = (&mut self.hits[..], 0);
        for (index, (&row, products)) in (0..).zip(self.chosen.iter().zip(&mut *products)) {
            let Factors { product, margin, .. } = factors[row as usize];
            let mut least = V::splat(f32::INFINITY);
            let anchor = V::splat(to_anchor[row as usize] * (1.0 - bound.relative));
            for lane in (0..BLOCK).step_by(V::LANES) {
                let per_length =
                    V::read(&products[lane..]).mul_add(V::splat(product), V::splat(-margin));
                let lower = per_length
                    .mul_add(V::read(&lengths[lane..]), V::read(&biases[lane..]))
                    .add(anchor);
                lower.write(&mut products[lane..]);
                least = if lane == 0 { lower } else { least.min(lower) };
            }
            hits[hit_count] = index;
            hit_count += usize::from(least.at_most(V::splat(reaches[row as usize].powi(2))) != 0);
        }

        for &index in &hits[..hit_count] {
            let (row, lower) = (self.chosen[index as usize] as usize, products[index as usize]);
            let Factors { margin, norm, .. } = factors[row];
            let mut upper = V::splat(f32::INFINITY);
            for lane in (0..BLOCK).step_by(V::LANES) {
                let length = V::read(&lengths[lane..]);
                let error = length
                    .mul_add(V::splat(bound.relative), V::splat(margin))
                    .mul_add(length, V::splat(bound.relative * to_anchor[row]));
                upper = upper.min(error.mul_add(V::splat(2.0), V::read(&lower[lane..])));
            }
            self.shortlists.add(row, block, lower, bound.reach(upper.least(), norm));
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
                _ => {
                    self.confirm.among_candidates::<V>(rows.get(row), self.batch.factors[row].norm)
                }
            };
        }
        self.shortlists.clear();
    }
}
