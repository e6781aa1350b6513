//! Many rows against the compact trees: each tree takes a whole block of rows, which is held by column.
//!
//! In a large tree the rows take a few steps at a time with no branch, and those that have reached a
//! leaf then drop out. A small tree is not walked: from the leaves up, every split chooses between its
//! children's values for whole vectors of rows.

use std::array::from_fn;
use std::mem::MaybeUninit;

use bytemuck::cast;

use super::Ensemble;
use super::compact::{AMONG, Compact, FEATURE_MASK, HASHED, Header, MISSING_RIGHT, Node};
use super::stored::Test;
use crate::cpu::panel::Scratch;
use crate::cpu::simd::{Vector, Vectorised};
use crate::{HostMatrix, NonFinite};

/// A block has about this many bytes, which stay in the second-level cache, within these rows.
const BLOCK_BYTES: usize = 384 << 10;
pub const FEWEST_ROWS: usize = 32;
const MOST_ROWS: usize = 2048;

/// The steps between two later checks for rows that have reached a leaf.
const STEPS: usize = 4;

/// The rows that take their steps together, so that their loads wait for memory at once.
const INTERLEAVED: usize = 16;

/// A tree is small if it has up to this many splits for each lane of a vector.
const SPLITS_PER_LANE: usize = 8;

/// The vectors of rows that a small tree takes at a time. They divide [`FEWEST_ROWS`].
const TOGETHER: usize = 4;

/// The rows in a block.
pub fn height(model: &Ensemble<'_>) -> usize {
    let fitting = BLOCK_BYTES / size_of::<f64>() / (model.features + model.start.len());
    fitting.clamp(1, MOST_ROWS).next_multiple_of(FEWEST_ROWS)
}

pub struct Block<'a> {
    pub model: &'a Ensemble<'a>,
    pub trees: &'a Compact,
    pub x: &'a HostMatrix<'a>,
    pub out: &'a mut [MaybeUninit<f64>],
}

/// The values of a block.
#[derive(Clone, Copy)]
struct Columns<'a> {
    /// Each of the model's features has `stride` numbers, of which the first are the rows'.
    values: &'a [f64],
    stride: usize,
    rows: usize,
}

impl Vectorised<f64> for Block<'_> {
    type Output = NonFinite;

    #[inline(always)]
    fn run<V: Vector<T = f64>>(self) -> NonFinite {
        let (Self { model, trees, x, out }, mut all_found) = (self, NonFinite::default());
        let (outputs, width) = (model.start.len(), model.width());
        let height = height(model).min(x.rows().max(1).next_multiple_of(FEWEST_ROWS));
        // The padding keeps the columns from all falling in the same cache sets.
        let stride = height + 8;
        let (mut values, mut sums) =
            (Scratch::new(x.cols() * stride), Scratch::new(outputs * height));
        let (values, sums) = (values.as_mut_slice(), sums.as_mut_slice());
        let (mut walks, mut choices) = (Walks::new(height), Choices::<V>::default());
        // The sums are `[turn][row][width]`, where a turn is the sums that one tree adds to.
        let place =
            |row: usize, output: usize| (output / width * height + row) * width + output % width;
        for (first, out) in (0..).step_by(height).zip(out.chunks_mut(height * outputs)) {
            let rows = out.len() / outputs;
            let found = model.read(&x.slice(first..first + rows), values, (1, stride));
            let columns = Columns { values, stride, rows };
            for (sums, start) in
                sums.chunks_exact_mut(height * width).zip(model.start.chunks_exact(width))
            {
                if start.iter().all(|value| value.to_bits() == start[0].to_bits()) {
                    sums.fill(start[0]);
                } else {
                    sums.chunks_exact_mut(width).for_each(|sums| sums.copy_from_slice(start));
                }
            }
            for (number, header) in trees.headers.iter().enumerate() {
                let (nodes, leaves) =
                    (trees.nodes_of(header), &trees.values[header.first_value as usize..]);
                let sums = &mut sums[model.first_sum(number) * height..][..width * height];
                let is_small =
                    nodes.len() <= 2 * SPLITS_PER_LANE * V::LANES && header.has_categories == 0;
                if is_small && width == 1 && !found.infinity {
                    choices.add(nodes, leaves, columns, sums);
                } else {
                    add_leaves(
                        walks.descend(header, nodes, columns, found.nan),
                        leaves,
                        width,
                        sums,
                    );
                }
            }
            let write =
                |(out, sum): (&mut MaybeUninit<f64>, &f64)| _ = out.write(sum / model.divisor);
            if width == outputs {
                // With one turn, the sums are already in the order of the output.
                out.iter_mut().zip(&*sums).for_each(write);
            } else {
                for output in 0..outputs {
                    let sums = sums[place(0, output)..].iter().step_by(width);
                    out[output..].iter_mut().step_by(outputs).zip(sums).for_each(write);
                }
            }
            all_found |= found;
        }
        all_found
    }
}

#[inline(always)]
fn add_leaves(reached: &[u32], leaves: &[f64], width: usize, sums: &mut [f64]) {
    let mut add = |width: usize| {
        for (sums, &leaf) in sums.chunks_exact_mut(width).zip(reached) {
            let values = &leaves[leaf as usize * width..][..width];
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
    };
    // The usual widths get loops of their own.
    match width {
        1 => add(1),
        2 => add(2),
        _ => add(width),
    }
}

/// Working memory for walking a large tree.
struct Walks {
    /// The row and the node of each walk that goes on, before a round of steps and after it.
    active: [Vec<[u32; 2]>; 2],
    reached: Vec<u32>,
}

impl Walks {
    fn new(rows: usize) -> Self {
        Self { active: [vec![[0; 2]; rows], vec![[0; 2]; rows]], reached: vec![0; rows] }
    }

    /// The number of each row's leaf.
    #[inline(always)]
    fn descend(
        &mut self,
        header: &Header,
        nodes: &[Node],
        x: Columns<'_>,
        has_nan: bool,
    ) -> &[u32] {
        match (header.has_categories != 0, has_nan) {
            (false, false) => self.rounds::<false, false>(nodes, x),
            (false, true) => self.rounds::<false, true>(nodes, x),
            (true, _) => self.rounds::<true, true>(nodes, x),
        }
        &self.reached[..x.rows]
    }

    #[inline(never)]
    fn rounds<const CATEGORIES: bool, const NAN: bool>(&mut self, nodes: &[Node], x: Columns<'_>) {
        let ([before, after], reached) = (&mut self.active, &mut self.reached[..x.rows]);
        (0..).zip(&mut before[..x.rows]).for_each(|(row, walk)| *walk = [row, 0]);
        let (mut before, mut after, mut count) = (&mut before[..], &mut after[..], x.rows);
        // Few rows end above the depth that a balanced tree of this size would have.
        let mut steps = nodes.len().ilog2() as usize;
        while count > 0 {
            let mut kept = 0;
            for walks in before[..count].chunks(INTERLEAVED) {
                // Spare lanes repeat the last walk.
                let mut lanes: [_; INTERLEAVED] = from_fn(|lane| walks[lane.min(walks.len() - 1)]);
                for _ in 0..steps {
                    for [row, place] in &mut lanes {
                        // SAFETY: each walk is of one of the block's rows, and at one of the tree's nodes.
                        *place = unsafe { step::<CATEGORIES, NAN>(nodes, x, *row, *place) };
                    }
                }
                // Some processors hold a load back until every earlier store has its address.
                let ends = lanes.map(|[_, place]| nodes[place as usize]);
                for ([row, place], node) in lanes.into_iter().zip(ends).take(walks.len()) {
                    reached[row as usize] = node.leaf_number() as u32;
                    after[kept] = [row, place];
                    kept += usize::from(node.left != place);
                }
            }
            (before, after, count, steps) = (after, before, kept, STEPS);
        }
    }
}

/// The place that a row goes to next.
///
/// # Safety
///
/// `place` is one of the `nodes`, which are a compact tree of the model, and `row` is one of the block's.
#[inline(always)]
unsafe fn step<const CATEGORIES: bool, const NAN: bool>(
    nodes: &[Node],
    x: Columns<'_>,
    row: u32,
    place: u32,
) -> u32 {
    // SAFETY: the caller's promise, and a compact tree has only the model's features.
    let (node, value) = unsafe {
        let node = nodes.get_unchecked(place as usize);
        (
            node,
            *x.values
                .get_unchecked((node.feature & FEATURE_MASK) as usize * x.stride + row as usize),
        )
    };
    let mut is_right = value > node.threshold;
    if CATEGORIES && node.feature & (AMONG | HASHED) != 0 {
        is_right = !value.is_nan() && !category_test(nodes, node).goes_left(value);
    }
    node.left + u32::from(is_right | NAN & value.is_nan() & (node.feature & MISSING_RIGHT != 0))
}

#[inline(always)]
fn category_test(nodes: &[Node], node: &Node) -> Test {
    match node.feature & AMONG {
        0 => Test::Hashed(node.threshold as u32),
        _ => Test::Among(cast([2, 3].map(|after| nodes[node.left as usize + after]))),
    }
}

/// A split of a small tree, as a choice between the values at two places.
struct Choice {
    place: usize,
    column: usize,
    /// A row takes the first value if `sign * x < bound`, and otherwise, or if it is NaN, the second.
    sign: f64,
    bound: f64,
    from: [usize; 2],
}

/// Working memory for a small tree.
struct Choices<V> {
    /// Children come before their parents.
    splits: Vec<Choice>,
    /// For each node, the value of the leaf that each row would reach from it.
    values: Vec<[V; TOGETHER]>,
}

impl<V> Default for Choices<V> {
    fn default() -> Self {
        Self { splits: Vec::new(), values: Vec::new() }
    }
}

impl<V: Vector<T = f64>> Choices<V> {
    /// Adds each row's leaf to its sum. No value of `x` is infinite.
    #[inline(always)]
    fn add(&mut self, nodes: &[Node], leaves: &[f64], x: Columns<'_>, sums: &mut [f64]) {
        let Self { splits, values } = self;
        splits.clear();
        values.resize(values.len().max(nodes.len()), [V::of(0.0); TOGETHER]);
        for (place, node) in nodes.iter().enumerate().rev() {
            let (left, column) =
                (node.left as usize, (node.feature & FEATURE_MASK) as usize * x.stride);
            if left == place {
                values[place] = [V::splat(leaves[node.leaf_number()]); TOGETHER];
            } else if node.feature & MISSING_RIGHT == 0 {
                splits.push(Choice {
                    place,
                    column,
                    sign: -1.0,
                    bound: -node.threshold,
                    from: [left + 1, left],
                });
            } else {
                splits.push(Choice {
                    place,
                    column,
                    sign: 1.0,
                    bound: node.threshold.next_up(),
                    from: [left, left + 1],
                });
            }
        }
        for first in (0..x.rows).step_by(TOGETHER * V::LANES) {
            for split in &*splits {
                let column = &x.values[split.column + first..][..TOGETHER * V::LANES];
                let (sign, bound) = (V::splat(split.sign), V::splat(split.bound));
                let (mut chosen, otherwise) = (values[split.from[0]], &values[split.from[1]]);
                for part in 0..TOGETHER {
                    let signed = V::read(&column[part * V::LANES..]).mul(sign);
                    chosen[part] = signed.if_less(bound, chosen[part], otherwise[part]);
                }
                values[split.place] = chosen;
            }
            for (part, value) in values[0].iter().enumerate() {
                let sums = &mut sums[first + part * V::LANES..];
                V::read(sums).add(*value).write(sums);
            }
        }
    }
}
