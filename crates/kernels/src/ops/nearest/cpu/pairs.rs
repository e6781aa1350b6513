//! The screen for rows against each other, in which one product serves both rows of a pair.
//!
//! All points share one frame, and its origin is their only anchor. So nothing is pruned.

use super::super::bound::Ruler;
use super::super::groups::{BLOCK, bias};
use super::super::points::{Frame, Points};
use super::batch::Factors;
use super::operands::{Operands, quantise};
use super::screen::{lower_bounds, reach, upper_bound};
use super::{Visitor, batch_rows};
use crate::cpu::panel::Scratch;
use crate::cpu::simd::integer::Products;
use crate::cpu::simd::{Vector, Vectorised, lanes_of};
use crate::{NoMemory, Simd};

/// Some rows, rounded for both sides of the screen. It keeps four bytes for each value.
pub struct Panel {
    /// `[row][stride]`
    integers: Scratch<i16>,
    stride: usize,
    factors: Vec<Factors>,
    squared_norms: Vec<f32>,
    /// The same rows as centres.
    operands: Operands,
    ruler: Ruler,
}

impl Panel {
    /// Rounds `rows`, which is `[row][feature]`, in the `frame` that was made for `points`. Gives `None` if
    /// the bounds do not hold for one of them.
    pub fn new(
        simd: Simd,
        (frame, points): (&Frame<f64>, &Points),
        rows: &[f64],
    ) -> Result<Option<Self>, NoMemory> {
        let count = rows.len() / points.features;
        let operands = Operands::blank(points, count.div_ceil(BLOCK))?;
        let panel = Self {
            integers: Scratch::try_new(count, points.stride)?,
            stride: points.stride,
            factors: Vec::with_capacity(count),
            squared_norms: Vec::with_capacity(count),
            ruler: Ruler { bound: operands.bound, scale: frame.scale },
            operands,
        };
        Ok(simd.run(Round { panel, frame, rows, features: points.features }))
    }

    fn len(&self) -> usize {
        self.factors.len()
    }
}

struct Round<'a> {
    panel: Panel,
    frame: &'a Frame<f64>,
    rows: &'a [f64],
    features: usize,
}

impl Vectorised<f32> for Round<'_> {
    type Output = Option<Panel>;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(mut self) -> Option<Panel> {
        let Panel { integers, stride, factors, squared_norms, operands, .. } = &mut self.panel;
        let (origin, mut point) = (vec![0.0; *stride], vec![0.0; *stride]);
        let each_row = self.rows.chunks_exact(self.features).enumerate();
        for ((slot, row), integers) in
            each_row.zip(integers.as_mut_slice().chunks_exact_mut(*stride))
        {
            self.frame.apply(row, &mut point);
            let quantised = quantise::<V>(&point, operands.bound.underflow, integers);
            operands.set(slot, integers, quantised.step, bias(&point, &origin));
            factors.push(Factors::new(operands, &quantised));
            squared_norms.push(quantised.squared_norm);
        }
        factors.iter().all(|factors| !factors.norm.is_nan()).then_some(self.panel)
    }
}

/// A lower bound on the squared distance between each point of one panel and each of another.
pub struct Tile<'a> {
    simd: Simd,
    rows: &'a Panel,
    columns: &'a Panel,
    /// `[block of columns][row][lane]`
    lower: Vec<[f32; BLOCK]>,
}

impl<'a> Tile<'a> {
    /// Multiplies two panels of one frame.
    pub fn new(simd: Simd, rows: &'a Panel, columns: &'a Panel) -> Result<Self, NoMemory> {
        let lower = NoMemory::zeroed(columns.len().div_ceil(BLOCK), rows.len())?;
        Ok(simd.run(Multiply(Self { simd, rows, columns, lower })))
    }

    /// Shows `visitor` at least the columns within the limit of each row, one row after another.
    pub fn visit_by_row(&self, visitor: &mut impl Visitor) {
        self.simd.run(ByRow(self, visitor));
    }

    /// Shows `visitor` at least the rows within the limit of each column, one column after another. It is
    /// asked about the columns as its rows.
    pub fn visit_by_column(&self, visitor: &mut impl Visitor) {
        self.simd.run(ByColumn(self, visitor));
    }

    /// Bounds on a pair's squared distance by the definition.
    #[inline(always)]
    fn bounds(&self, row: usize, column: usize) -> (f64, f64) {
        let (block, lane) = (column / BLOCK, column % BLOCK);
        let lower = self.lower[block * self.rows.len() + row][lane];
        let (factors, operands) = (&self.rows.factors[row], &self.columns.operands);
        let (to_origin, length) = (self.rows.squared_norms[row], operands.lengths[block][lane]);
        let upper = upper_bound(&operands.bound, factors, to_origin, length, lower);
        self.rows.ruler.bounds(lower, upper, factors.norm)
    }
}

struct Multiply<'a>(Tile<'a>);

impl<'a> Vectorised<f32> for Multiply<'a> {
    type Output = Tile<'a>;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(mut self) -> Tile<'a> {
        let Tile { simd, rows, columns, lower } = &mut self.0;
        let (operands, all) = (&columns.operands, Vec::from_iter(0..rows.len() as u32));
        for batch in all.chunks(batch_rows(rows.stride)) {
            for (block, lower) in lower.chunks_exact_mut(rows.len()).enumerate() {
                let lower = &mut lower[batch[0] as usize..][..batch.len()];
                simd.multiply::<2>(Products {
                    rows: rows.integers.as_slice(),
                    stride: rows.stride,
                    chosen: batch,
                    block: operands.block(block),
                    out: lower,
                });
                let slots = (operands.lengths[block], operands.biases[block]);
                for (&row, products) in batch.iter().zip(lower) {
                    let (factors, to_origin) =
                        (&rows.factors[row as usize], rows.squared_norms[row as usize]);
                    lower_bounds::<V>(&operands.bound, factors, to_origin, &slots, products);
                }
            }
        }
        self.0
    }
}

struct ByRow<'a, S>(&'a Tile<'a>, &'a mut S);

impl<S: Visitor> Vectorised<f32> for ByRow<'_, S> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) {
        let Self(tile, visitor) = self;
        let Panel { factors, ruler, .. } = tile.rows;
        for (row, Factors { norm, .. }) in factors.iter().enumerate() {
            let mut limit = reach(ruler, visitor.limit(row), *norm).powi(2);
            for (block, lower) in tile.lower[row..].iter().step_by(factors.len()).enumerate() {
                for lane in lanes_of(at_most::<V>(lower, &[limit; BLOCK])) {
                    let column = block * BLOCK + lane;
                    if visitor.wants(row, column as u32)
                        && visitor.visit(row, column as u32, tile.bounds(row, column))
                    {
                        limit = reach(ruler, visitor.limit(row), *norm).powi(2);
                    }
                }
            }
        }
    }
}

struct ByColumn<'a, S>(&'a Tile<'a>, &'a mut S);

impl<S: Visitor> Vectorised<f32> for ByColumn<'_, S> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) {
        let Self(tile, visitor) = self;
        let Panel { factors, ruler, .. } = tile.columns;
        // The rows that are in reach of any column of a block.
        let mut hits = vec![0; tile.rows.len()];
        let blocks = tile.lower.chunks_exact(tile.rows.len()).zip(factors.chunks(BLOCK));
        for (first, (lower, factors)) in (0..).step_by(BLOCK).zip(blocks) {
            let mut limits = [f32::NAN; BLOCK];
            for (lane, Factors { norm, .. }) in factors.iter().enumerate() {
                limits[lane] = reach(ruler, visitor.limit(first + lane), *norm).powi(2);
            }
            let (mut hit_count, mut lanes) = (0, 0);
            for (row, lower) in lower.iter().enumerate() {
                let in_reach = at_most::<V>(lower, &limits);
                hits[hit_count] = row;
                hit_count += usize::from(in_reach != 0);
                lanes |= in_reach;
            }
            for lane in lanes_of(lanes) {
                let (column, mut limit) = (first + lane, limits[lane]);
                for &row in &hits[..hit_count] {
                    if lower[row][lane] <= limit
                        && visitor.wants(column, row as u32)
                        && visitor.visit(column, row as u32, tile.bounds(row, column))
                    {
                        limit = reach(ruler, visitor.limit(column), factors[lane].norm).powi(2);
                    }
                }
            }
        }
    }
}

/// A bit for each lane whose value is at most its limit.
#[inline(always)]
fn at_most<V: Vector<T = f32>>(values: &[f32; BLOCK], limits: &[f32; BLOCK]) -> u32 {
    let mut lanes = 0;
    for lane in (0..BLOCK).step_by(V::LANES) {
        lanes |= V::read(&values[lane..]).at_most(V::read(&limits[lane..])) << lane;
    }
    lanes
}
