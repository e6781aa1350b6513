//! A k-d tree of narrow rows. A leaf's rows lie side by side, and are measured by the definition.
//!
//! The tree is implicit: a node covers a range of leaves, and its children the two halves of that.

use std::ops::Range;

use super::{Answer, NARROW, NO_ROW, Queries, Search, Vectors};
use crate::NoMemory;
use crate::cpu::panel::Scratch;
use crate::cpu::simd::{Vector, Vectorised, lanes_of};

/// The rows in a leaf. More use the vectors better, and fewer are pruned more closely.
const LEAF: usize = 32;

/// The feature to split by is the one that varies most among this many rows.
const SAMPLED_ROWS: usize = 48;

/// A box has whole vectors of features.
const UNIT: usize = 8;

/// The squared distance to a box is summed in another order than the definition's. This covers that.
const LOWERED: f64 = 1.0 - 4.0 * NARROW as f64 * f64::EPSILON;

/// A tree of at least one row, for the Euclidean distance.
#[derive(Debug)]
pub struct KdTree {
    features: usize,
    /// `[leaf][feature][slot]`. A slot that has no row is NaN.
    values: Scratch<f64>,
    /// Each slot's row, or [`NO_ROW`].
    rows: Vec<u32>,
    /// The least and the greatest values in each child of a node, as `[node][child][2][feature]`. A node's
    /// number is the first leaf of its second child.
    boxes: Scratch<f64>,
}

/// A part of a tree that has yet to be built.
#[derive(Debug)]
pub struct Subtree<'a> {
    train: Vectors<'a>,
    values: &'a mut [f64],
    rows: &'a mut [u32],
}

impl<'a> Subtree<'a> {
    /// The number of its rows.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Divides its rows between its children. It has more than one leaf.
    pub fn split(self) -> Result<[Self; 2], NoMemory> {
        let mut keys = NoMemory::zeroed(self.rows.len(), 1)?;
        Ok(self.split_with(&mut keys))
    }

    /// Builds all of it.
    pub fn build(self) -> Result<(), NoMemory> {
        let (mut keys, mut stack) = (NoMemory::zeroed(self.rows.len(), 1)?, vec![self]);
        let mut row = [0.0; NARROW];
        while let Some(node) = stack.pop() {
            if node.rows.len() > LEAF {
                stack.extend(node.split_with(&mut keys));
                continue;
            }
            node.values.fill(f64::NAN);
            for (slot, &index) in node.rows.iter().enumerate() {
                node.train.read(index as usize, &mut row);
                node.values[slot..].iter_mut().step_by(LEAF).zip(row).for_each(|(to, x)| *to = x);
            }
        }
        Ok(())
    }

    fn split_with(self, keys: &mut [(f64, u32)]) -> [Self; 2] {
        let Self { train, values, rows } = self;
        let (feature, keys) = (widest_feature(&train, rows), &mut keys[..rows.len()]);
        for (key, &row) in keys.iter_mut().zip(&*rows) {
            *key = (train.value(row as usize, feature), row);
        }
        let first_rows = rows.len().div_ceil(LEAF) / 2 * LEAF;
        keys.select_nth_unstable_by(first_rows, |a, b| a.0.total_cmp(&b.0));
        rows.iter_mut().zip(keys).for_each(|(row, key)| *row = key.1);
        let (values, rows) =
            (values.split_at_mut(first_rows * train.features), rows.split_at_mut(first_rows));
        [
            Self { train, values: values.0, rows: rows.0 },
            Self { train, values: values.1, rows: rows.1 },
        ]
    }
}

fn widest_feature(train: &Vectors<'_>, rows: &[u32]) -> usize {
    let [mut origin, mut row, mut sums, mut squares] = [[0.0; NARROW]; 4];
    let sample = rows.iter().step_by(rows.len().div_ceil(SAMPLED_ROWS).max(3));
    train.read(rows[0] as usize, &mut origin);
    for &index in sample.clone() {
        train.read(index as usize, &mut row);
        for feature in 0..NARROW {
            sums[feature] += row[feature] - origin[feature];
            squares[feature] += (row[feature] - origin[feature]).powi(2);
        }
    }
    let spread = |feature: &usize| squares[*feature] - sums[*feature].powi(2) / sample.len() as f64;
    (0..train.features).max_by(|a, b| spread(a).total_cmp(&spread(b))).unwrap_or(0)
}

impl KdTree {
    /// The tree of `train`, which has at most [`NARROW`] features. `build` builds the whole [`Subtree`].
    pub fn new<E: From<NoMemory>>(
        train: &Vectors<'_>,
        build: impl FnOnce(Subtree<'_>) -> Result<(), E>,
    ) -> Result<Self, E> {
        let (features, leaves) = (train.features, train.rows().div_ceil(LEAF));
        assert!(features <= NARROW && train.scales.is_none());
        let mut tree = Self {
            features,
            values: Scratch::try_new(leaves, features * LEAF)?,
            rows: NoMemory::zeroed(leaves, LEAF)?,
            boxes: Scratch::try_new(leaves, 4 * features.next_multiple_of(UNIT))?,
        };
        let (rows, padding) = tree.rows.split_at_mut(train.rows());
        rows.iter_mut().zip(0..).for_each(|(row, index)| *row = index);
        padding.fill(NO_ROW);
        build(Subtree { train: *train, values: tree.values.as_mut_slice(), rows })?;
        tree.fill_boxes(0..leaves);
        Ok(tree)
    }

    /// The training rows, in an order in which neighbours tend to be near each other.
    pub fn order(&self) -> &[u32] {
        &self.rows[..self.rows.partition_point(|&row| row != NO_ROW)]
    }

    /// Offers the queries the rows in reach, while `should_continue` holds. Returns how many rows it has measured.
    pub fn search(
        &self,
        search: &Search<'_>,
        queries: &mut Queries,
        should_continue: &dyn Fn() -> bool,
    ) -> usize {
        search.simd.run(Walk { tree: self, search, queries, should_continue })
    }

    /// Fills in the boxes under the node of these `leaves`, and returns its own.
    fn fill_boxes(&mut self, leaves: Range<usize>) -> [[f64; 2 * UNIT]; 2] {
        let (features, width) = (self.features, self.features.next_multiple_of(UNIT));
        let mut extremes = [[0.0; 2 * UNIT]; 2];
        if leaves.len() == 1 {
            let leaf = &self.values.as_slice()[leaves.start * features * LEAF..][..features * LEAF];
            for (feature, values) in leaf.chunks_exact(LEAF).enumerate() {
                extremes[0][feature] = values.iter().copied().fold(f64::INFINITY, f64::min);
                extremes[1][feature] = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            }
            return extremes;
        }
        let node = leaves.start + leaves.len() / 2;
        let children = [self.fill_boxes(leaves.start..node), self.fill_boxes(node..leaves.end)];
        let sides = self.boxes.as_mut_slice()[node * 4 * width..].chunks_exact_mut(width);
        sides
            .zip(children.as_flattened())
            .for_each(|(side, values)| side.copy_from_slice(&values[..width]));
        for feature in 0..features {
            extremes[0][feature] = children[0][0][feature].min(children[1][0][feature]);
            extremes[1][feature] = children[0][1][feature].max(children[1][1][feature]);
        }
        extremes
    }

    /// A lower bound on the squared distance from a padded `query` to each child of `node`.
    #[inline(always)]
    fn gaps<V: Vector<T = f64>>(&self, node: usize, query: &[f64]) -> [f64; 2] {
        let (width, mut gaps) = (query.len(), [0.0; 2]);
        let children = self.boxes.as_slice()[node * 4 * width..].chunks_exact(2 * width);
        for (gap, sides) in gaps.iter_mut().zip(children) {
            let mut sum = V::of(0.0);
            for first in (0..width).step_by(V::LANES) {
                let (low, high) = (V::read(&sides[first..]), V::read(&sides[width + first..]));
                let x = V::read(&query[first..]);
                let outside = low.sub(x).max(x.sub(high)).max(V::of(0.0));
                sum = sum.add(outside.mul(outside));
            }
            *gap = sum.sum() * LOWERED;
        }
        gaps
    }

    #[inline(always)]
    fn measure<V: Vector<T = f64>>(
        &self,
        leaf: usize,
        search: &Search<'_>,
        query: &[f64],
        answer: &mut Answer,
    ) {
        const TOGETHER: usize = 4;
        let values = &self.values.as_slice()[leaf * self.features * LEAF..][..self.features * LEAF];
        let (mut squared, mut in_reach) = ([0.0; LEAF], 0_u32);
        for first in (0..LEAF).step_by(TOGETHER * V::LANES) {
            let mut sums = [V::of(0.0); TOGETHER];
            for (slots, &x) in values.chunks_exact(LEAF).zip(query) {
                for (index, sum) in sums.iter_mut().enumerate() {
                    let difference = V::splat(x).sub(V::read(&slots[first + index * V::LANES..]));
                    *sum = sum.add(difference.mul(difference));
                }
            }
            for (index, sum) in sums.into_iter().enumerate() {
                sum.write(&mut squared[first + index * V::LANES..]);
                in_reach |= sum.at_most(V::splat(answer.limit)) << (first + index * V::LANES);
            }
        }
        for slot in lanes_of(in_reach) {
            let row = self.rows[leaf * LEAF + slot];
            if search.wants(answer, row) {
                search.offer(answer, query, row, (squared[slot], squared[slot]));
            }
        }
    }
}

struct Walk<'a> {
    tree: &'a KdTree,
    search: &'a Search<'a>,
    queries: &'a mut Queries,
    should_continue: &'a dyn Fn() -> bool,
}

impl Vectorised<f64> for Walk<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<V: Vector<T = f64>>(self) -> usize {
        let Self { tree, search, queries, should_continue } = self;
        let (features, mut padded, mut measured) = (tree.features, [0.0; 2 * UNIT], 0);
        // The farther children that are still to be visited, each with its gap.
        let mut waiting = Vec::new();
        for (query, answer) in queries.each(features).take_while(|_| should_continue()) {
            padded[..features].copy_from_slice(query);
            waiting.push((0.0, 0..tree.rows.len() / LEAF));
            while let Some((mut gap, mut leaves)) = waiting.pop() {
                while gap <= answer.limit && leaves.len() > 1 {
                    let node = leaves.start + leaves.len() / 2;
                    let gaps = tree.gaps::<V>(node, &padded[..features.next_multiple_of(UNIT)]);
                    let (first, second) =
                        ((gaps[0], leaves.start..node), (gaps[1], node..leaves.end));
                    let (nearer, farther) =
                        if gaps[1] < gaps[0] { (second, first) } else { (first, second) };
                    waiting.push(farther);
                    (gap, leaves) = nearer;
                }
                if gap <= answer.limit {
                    tree.measure::<V>(leaves.start, search, query, answer);
                    measured += LEAF;
                }
            }
        }
        measured
    }
}
