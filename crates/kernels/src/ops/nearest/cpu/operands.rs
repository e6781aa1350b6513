//! Rows and offsets as 16-bit integers, for the screen on the CPU.

use super::super::bound::{Bound, Rounding};
use super::super::distances;
use super::super::groups::{BLOCK, Groups, Visit};
use super::super::points::Points;
use super::planes::{self, Plane};
use crate::cpu::panel::Scratch;
use crate::cpu::simd::integer::{FEATURE_TILE, FEATURE_UNIT};
use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::{NoMemory, Simd};

/// A vector is scaled so that its longest tile has this norm. Each element then fits in an `i16`,
/// and by Cauchy-Schwarz each product of two tiles fits in an `i32`.
const TILE_NORM: f32 = 32_000.0;

/// An element is off by at most this many steps: half of one, and the rounding of the division.
const ELEMENT_ERROR: f32 = 0.51;

/// Adding this leaves the nearest integer in the low bits of an `f32`.
const ROUNDER: f32 = (3 << 22) as f32;

/// What [`quantise`] found.
pub struct Quantised {
    /// The value of one integer step.
    pub step: f32,
    pub squared_norm: f32,
}

/// Rounds `values` to whole multiples of a step, and writes those multiples to `out`.
#[inline(always)]
pub fn quantise<V: Vector<T = f32>>(values: &[f32], underflow: f32, out: &mut [i16]) -> Quantised {
    let (mut squared_norm, mut longest) = (0.0, 0.0);
    for tile in values.chunks(FEATURE_TILE) {
        let squares = distances::sum_of_squares::<V>(tile);
        squared_norm += squares;
        longest = if squares > longest { squares } else { longest };
    }
    let step = (longest.sqrt() + underflow) / TILE_NORM;
    let steps_per_unit = 1.0 / step;
    for (out, &values) in
        out.as_chunks_mut::<BLOCK>().0.iter_mut().zip(values.as_chunks::<BLOCK>().0)
    {
        *out = values.map(|value| (value * steps_per_unit + ROUNDER).to_bits() as i16);
    }
    Quantised { step, squared_norm }
}

/// The centres' offsets from their anchors.
#[derive(Debug)]
pub struct Operands {
    /// `[block][pair of features][slot][2]`
    directions: Scratch<i16>,
    /// The elements in one block of `directions`.
    block_len: usize,
    /// `[block][slot]`. The bias of padding is infinite.
    pub lengths: Vec<[f32; BLOCK]>,
    pub biases: Vec<[f32; BLOCK]>,
    /// `[group][anchor]`
    pub planes: Vec<Plane>,
    /// The steps in a direction of norm 1.
    pub unit: f32,
    /// The norm of what rounding can take from a vector, in steps.
    pub error: f32,
    pub bound: Bound,
}

impl Operands {
    pub fn new(points: &Points, groups: &Groups) -> Result<Self, NoMemory> {
        let operands = Self::blank(points, groups.shells.len())?;
        Simd::best().run(Fill { points, groups, operands, integers: vec![0; points.stride] })
    }

    /// Room for this many `blocks` in the frame of `points`, with padding in every slot.
    pub fn blank(points: &Points, blocks: usize) -> Result<Self, NoMemory> {
        let features = points.features;
        let tiles = features.div_ceil(FEATURE_TILE);
        let unit = TILE_NORM * (tiles as f32).sqrt();
        let error = ELEMENT_ERROR * (features as f32).sqrt();
        let rounding = Rounding {
            anchor_depth: distances::depth(features),
            candidate_depth: distances::depth(features),
            direction: f64::from(error / unit),
            accumulation: tiles as f64 * <f32 as Real>::ROUNDOFF,
            norm_increase: 0.0,
        };
        let block_len = features.next_multiple_of(FEATURE_UNIT) * BLOCK;
        Ok(Self {
            directions: Scratch::try_new(blocks, block_len)?,
            block_len,
            lengths: vec![[0.0; BLOCK]; blocks],
            biases: vec![[f32::INFINITY; BLOCK]; blocks],
            planes: Vec::new(),
            unit,
            error,
            bound: Bound::new(points, &rounding),
        })
    }

    /// Puts a centre in a slot. Its offset is `integers` times `step`.
    #[inline(always)]
    pub fn set(&mut self, slot: usize, integers: &[i16], step: f32, bias: f64) {
        let (block, lane, length) = (slot / BLOCK, slot % BLOCK, step * self.unit);
        self.lengths[block][lane] = length;
        self.biases[block][lane] = self.bound.lowered_bias(bias, length);
        let directions = &mut self.directions.as_mut_slice()[block * self.block_len..];
        let pairs = directions[..self.block_len].as_chunks_mut().0;
        for (slots, &pair) in pairs.chunks_exact_mut(BLOCK).zip(integers.as_chunks::<2>().0) {
            slots[lane] = pair;
        }
    }

    #[inline(always)]
    pub fn block(&self, block: usize) -> &[i16] {
        &self.directions.as_slice()[block * self.block_len..][..self.block_len]
    }
}

struct Fill<'a> {
    points: &'a Points,
    groups: &'a Groups,
    operands: Operands,
    integers: Vec<i16>,
}

impl Vectorised<f32> for Fill<'_> {
    type Output = Result<Operands, NoMemory>;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(mut self) -> Self::Output {
        self.groups.each_offset::<V>(self.points, &mut self);
        Ok(Operands { planes: planes::between::<V>(self.points, self.groups)?, ..self.operands })
    }
}

impl Visit for Fill<'_> {
    #[inline(always)]
    fn centre<V: Vector<T = f32>>(&mut self, slot: usize, offset: &[f32], bias: f64) {
        let step = quantise::<V>(offset, self.operands.bound.underflow, &mut self.integers).step;
        self.operands.set(slot, &self.integers, step, bias);
    }
}
