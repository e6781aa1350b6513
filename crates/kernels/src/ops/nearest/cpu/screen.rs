//! The steps that every search on the CPU shares: which rows of a batch have a block of centres in
//! reach, and bounds on their distances to those centres.

use std::ops::Range;

use super::super::bound::{Bound, Ruler};
use super::super::groups::BLOCK;
use super::CpuSearch;
use super::batch::{Batch, Factors, WORD};
use crate::Simd;
use crate::cpu::simd::integer::Products;
use crate::cpu::simd::{Real, Vector, lanes_of};

/// A reach that covers every centre. Its square is finite, so that the infinite bound of padding is
/// never in reach.
pub const EVERYWHERE: f32 = 1e19;

/// How far from a row's point, which has this `norm`, a centre within its `limit` can be. It is NaN for a
/// negative limit.
#[inline(always)]
pub fn reach(ruler: &Ruler, limit: f64, norm: f32) -> f32 {
    let reach = ruler.reach(limit, norm);
    if reach > EVERYWHERE { EVERYWHERE } else { reach }
}

/// Turns a row's `products` with a block into lower bounds on the squared distances of their points, and
/// returns the least in each lane. `to_anchor` is the row's squared distance to the block's anchor.
#[inline(always)]
pub fn lower_bounds<V: Vector<T = f32>>(
    bound: &Bound,
    &Factors { product, margin, .. }: &Factors,
    to_anchor: f32,
    (lengths, biases): &([f32; BLOCK], [f32; BLOCK]),
    products: &mut [f32; BLOCK],
) -> V {
    let mut least = V::splat(f32::INFINITY);
    let anchor = V::splat(to_anchor * (1.0 - bound.relative));
    for lane in (0..BLOCK).step_by(V::LANES) {
        let per_length = V::read(&products[lane..]).mul_add(V::splat(product), V::splat(-margin));
        let lower =
            per_length.mul_add(V::read(&lengths[lane..]), V::read(&biases[lane..])).add(anchor);
        lower.write(&mut products[lane..]);
        least = if lane == 0 { lower } else { least.min(lower) };
    }
    least
}

/// The upper bound that goes with one of the [`lower_bounds`], for a centre whose offset has this `length`.
#[inline(always)]
pub fn upper_bound(bound: &Bound, row: &Factors, to_anchor: f32, length: f32, lower: f32) -> f32 {
    let error = (length * bound.relative + row.margin) * length + bound.relative * to_anchor;
    2.0 * error + lower
}

/// The working memory for one batch. Each method takes the rows' `reaches`, padded to whole vectors. A
/// row whose reach is NaN is in reach of nothing.
pub struct Screen<'a, T> {
    search: &'a CpuSearch<'a, T>,
    simd: Simd,
    pub batch: Batch,
    /// The rows that may be in reach of the current group, as a bit for each.
    eligible: Vec<u64>,
    /// The rows that are in reach of the current block, and their products with it.
    chosen: Vec<u32>,
    products: Vec<[f32; BLOCK]>,
    /// The places in `chosen` of the rows that have a centre of the block in reach.
    hits: Vec<u32>,
}

impl<'a, T: Real> Screen<'a, T> {
    /// Room for `height` rows.
    pub fn new(search: &'a CpuSearch<'a, T>, simd: Simd, height: usize) -> Self {
        Self {
            search,
            simd,
            batch: Batch::new(search, height),
            eligible: Vec::new(),
            chosen: Vec::with_capacity(height),
            products: vec![[0.0; BLOCK]; height],
            hits: vec![0; height],
        }
    }

    /// Each group, first for the rows that are at home in it, and then for the others.
    #[inline(always)]
    pub fn turns(&self) -> impl Iterator<Item = (usize, bool)> + use<T> {
        let groups = self.search.groups.blocks.len();
        // With one group, every row is at home in it.
        (0..groups * groups.min(2)).map(move |turn| (turn % groups, turn < groups))
    }

    /// Starts a turn, and returns the group's blocks.
    #[inline(always)]
    pub fn enter(
        &mut self,
        (group, is_home): (usize, bool),
        rows: usize,
        reaches: &[f32],
    ) -> Range<usize> {
        self.eligible.clear();
        if is_home {
            self.eligible.extend(self.batch.residents(group));
        } else {
            self.find_visitors(group, rows, reaches);
        }
        let is_empty = self.eligible.iter().all(|&rows| rows == 0);
        if is_empty { 0..0 } else { self.search.groups.blocks[group].clone() }
    }

    /// Screens a block, and returns the number of rows that have one of its centres in reach.
    #[inline(always)]
    pub fn count_hits<V: Vector<T = f32>>(
        &mut self,
        group: usize,
        block: usize,
        reaches: &[f32],
    ) -> usize {
        self.choose_rows::<V>(group, block, reaches);
        if self.chosen.is_empty() { 0 } else { self.bound_below::<V>(group, block, reaches) }
    }

    /// The number of pairs of a row and a centre that were multiplied for the last block.
    #[inline(always)]
    pub fn products_taken(&self) -> usize {
        self.chosen.len() * BLOCK
    }

    /// One of the hit rows, and a lower and an upper bound on its squared distance to each slot's point.
    #[inline(always)]
    pub fn hit(
        &self,
        group: usize,
        block: usize,
        hit: usize,
    ) -> (usize, [f32; BLOCK], [f32; BLOCK]) {
        let (index, operands) = (self.hits[hit] as usize, self.search.operands);
        let (row, lower) = (self.chosen[index] as usize, self.products[index]);
        let (factors, to_anchor) =
            (&self.batch.factors[row], self.batch.squared_distances(group)[row]);
        let mut upper = operands.lengths[block];
        for (upper, lower) in upper.iter_mut().zip(lower) {
            *upper = upper_bound(&operands.bound, factors, to_anchor, *upper, lower);
        }
        (row, lower, upper)
    }

    /// Makes those rows eligible that are not at home in `group`, unless its plane rules it out.
    #[inline(always)]
    fn find_visitors(&mut self, group: usize, rows: usize, reaches: &[f32]) {
        let (operands, anchors) = (self.search.operands, self.search.groups.blocks.len());
        let planes = &operands.planes[group * anchors..][..anchors];
        let (to_anchor, lowered) =
            (self.batch.squared_distances(group), 1.0 - operands.bound.relative);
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
    fn choose_rows<V: Vector<T = f32>>(&mut self, group: usize, block: usize, reaches: &[f32]) {
        let [inner, outer] = self.search.groups.shells[block];
        let relative = self.search.operands.bound.relative;
        let (longer, shorter) = (V::splat(-1.0 - relative), V::splat(1.0 - relative));
        let (inner, outer) = (V::splat(inner), V::splat(-outer));
        let distances = self.batch.distances(group);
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

    /// Bounds the distances from the chosen rows to the centres of `block`, and lists the hits.
    #[inline(always)]
    fn bound_below<V: Vector<T = f32>>(
        &mut self,
        group: usize,
        block: usize,
        reaches: &[f32],
    ) -> usize {
        let (operands, batch) = (self.search.operands, &self.batch);
        let products = &mut self.products[..self.chosen.len()];
        self.simd.multiply::<2>(Products {
            rows: batch.integers.as_slice(),
            stride: self.search.index.points.stride,
            chosen: &self.chosen,
            block: operands.block(block),
            out: products,
        });
        let (slots, bound) = ((operands.lengths[block], operands.biases[block]), operands.bound);
        let factors = &batch.factors[..];
        let to_anchor = &batch.squared_distances(group)[..factors.len()];
        let reaches = &reaches[..factors.len()];

        // Each product gives way to a lower bound. The rows that have one in reach are listed with no
        // branch, since nothing predicts which they are.
        let (hits, mut hit_count) = (&mut self.hits[..], 0);
        for (index, (&row, products)) in (0..).zip(self.chosen.iter().zip(&mut *products)) {
            let (factors, to_anchor) = (&factors[row as usize], to_anchor[row as usize]);
            let least = lower_bounds::<V>(&bound, factors, to_anchor, &slots, products);
            hits[hit_count] = index;
            hit_count += usize::from(least.at_most(V::splat(reaches[row as usize].powi(2))) != 0);
        }
        hit_count
    }
}
