//! A batch of rows, rounded for the screen and measured against the anchors.

use std::ops::Range;

use super::super::distances;
use super::operands::{Operands, Quantised, quantise};
use super::{CpuSearch, Rows};
use crate::cpu::panel::Scratch;
use crate::cpu::simd::{MAX_LANES, Real, Vector, prefetch};

/// The rows in one word of a set of rows.
pub const WORD: usize = u64::BITS as usize;

/// The rows and the anchors that are measured together, which share their loads.
const TOGETHER: (usize, usize) = (2, 4);

/// Short rows become points this many bytes at a time, so that each is stored well before it is read.
const POINT_BYTES: usize = 4096;

/// At most this much of the next rows is asked for early. The hardware fetches the rest of a long row.
const PREFETCH_BYTES: usize = 2048;

/// What the screen needs to know of a row.
#[derive(Clone, Copy, Default)]
pub struct Factors {
    /// Turns an integer product into `-2` times the row's product with a direction.
    pub product: f32,
    pub margin: f32,
    /// It is NaN for a row that no bound holds for.
    pub norm: f32,
}

impl Factors {
    #[inline(always)]
    pub fn new(operands: &Operands, &Quantised { step, squared_norm }: &Quantised) -> Self {
        let is_trusted = squared_norm <= operands.bound.max_squared_norm;
        let norm = if is_trusted { squared_norm.sqrt() } else { f32::NAN };
        Self {
            product: -2.0 * step / operands.unit,
            margin: operands.bound.margin(norm, step * operands.error),
            norm,
        }
    }
}

pub struct Batch {
    /// `[row][stride]`
    pub integers: Scratch<i16>,
    pub factors: Vec<Factors>,
    /// The points of the rows that are being measured.
    points: Scratch<f32>,
    /// `[group][padded_rows]`, to each anchor.
    squared_distances: Vec<f32>,
    distances: Vec<f32>,
    /// Each row's nearest anchor, and at least its squared distance to that.
    pub homes: Vec<(u32, f32)>,
    /// `[group][word]`: the rows whose nearest anchor is this group's.
    residents: Vec<u64>,
    rows: usize,
    padded_rows: usize,
}

impl Batch {
    /// Room for `height` rows.
    pub fn new<T>(search: &CpuSearch<'_, T>, height: usize) -> Self {
        let (stride, groups) = (search.index.points.stride, search.groups.blocks.len());
        let padded_rows = height.next_multiple_of(MAX_LANES);
        let at_once = (POINT_BYTES / (stride * size_of::<f32>())).clamp(1, height);
        Self {
            integers: Scratch::new(height * stride),
            factors: vec![Factors::default(); height],
            points: Scratch::new(at_once.next_multiple_of(TOGETHER.0) * stride),
            squared_distances: vec![0.0; groups * padded_rows],
            distances: vec![0.0; groups * padded_rows],
            homes: vec![(0, 0.0); height],
            residents: vec![0; groups * padded_rows.div_ceil(WORD)],
            rows: 0,
            padded_rows,
        }
    }

    #[inline(always)]
    pub fn load<V: Vector<T = f32>, T: Real>(&mut self, search: &CpuSearch<'_, T>, rows: &Rows<T>) {
        self.rows = rows.len();
        let stride = search.index.points.stride;
        let at_once = self.points.as_slice().len() / stride;
        for first in (0..rows.len()).step_by(at_once) {
            let some = first..rows.len().min(first + at_once);
            for (row, point) in
                some.clone().zip(self.points.as_mut_slice().chunks_exact_mut(stride))
            {
                let ahead = rows.tile.row(row + at_once);
                for offset in (0..size_of_val(rows.get(row)).min(PREFETCH_BYTES)).step_by(64) {
                    prefetch(ahead.wrapping_byte_add(offset));
                }
                search.index.frame.apply(rows.get(row), point);
            }
            for row in some.clone() {
                self.round::<V>(
                    search.operands,
                    row,
                    (row - first) * stride..(row - first + 1) * stride,
                );
            }
            for row in some.step_by(TOGETHER.0) {
                let points = (row - first) * stride..(row - first + TOGETHER.0) * stride;
                self.measure::<V>(search.groups.anchors.as_slice(), row, points);
            }
        }
        self.find_homes::<V>(search.operands.bound.relative);
    }

    /// Rounds the point of `row`, which is that part of the current points.
    #[inline(always)]
    fn round<V: Vector<T = f32>>(&mut self, operands: &Operands, row: usize, point: Range<usize>) {
        let point = &self.points.as_slice()[point];
        let integers = &mut self.integers.as_mut_slice()[row * point.len()..][..point.len()];
        let quantised = quantise::<V>(point, operands.bound.underflow, integers);
        self.factors[row] = Factors::new(operands, &quantised);
        // This stands if the only anchor is the origin.
        self.squared_distances[row] = quantised.squared_norm;
    }

    /// Measures the points of the rows from `first` on, which are that part of the current points.
    #[inline(always)]
    fn measure<V: Vector<T = f32>>(&mut self, anchors: &[f32], first: usize, points: Range<usize>) {
        const ROWS: usize = TOGETHER.0;
        const ANCHORS: usize = TOGETHER.1;
        let (stride, points) = (points.len() / ROWS, &self.points.as_slice()[points]);
        let points = std::array::from_fn(|row| &points[row * stride..][..stride]);
        let columns = self.squared_distances.chunks_mut(ANCHORS * self.padded_rows);
        for (some, columns) in anchors.chunks(ANCHORS * stride).zip(columns) {
            // The last anchor stands in for any that are missing.
            let some =
                std::array::from_fn(|i| &some[(i * stride).min(some.len() - stride)..][..stride]);
            let squared = distances::squared::<V, ROWS, ANCHORS>(points, some);
            for anchor in 0..ANCHORS {
                let at = anchor * self.padded_rows + first;
                if let Some(column) = columns.get_mut(at..at + ROWS) {
                    column.copy_from_slice(&squared.map(|row| row[anchor]));
                }
            }
        }
    }

    #[inline(always)]
    fn find_homes<V: Vector<T = f32>>(&mut self, relative: f32) {
        let (height, words) = (self.padded_rows, self.padded_rows.div_ceil(WORD));
        let groups = self.residents.len() / words;
        self.residents.fill(0);
        for first in (0..self.rows).step_by(V::LANES) {
            let (mut least, mut home) = (V::splat(f32::INFINITY), V::splat(0.0));
            for group in 0..groups {
                let squared = V::read(&self.squared_distances[group * height + first..]);
                squared.sqrt().write(&mut self.distances[group * height + first..]);
                home = squared.if_less(least, V::splat(group as f32), home);
                least = squared.min(least);
            }
            let (homes, squared) =
                (home.to_array(), least.mul(V::splat(1.0 + relative)).to_array());
            for (lane, row) in (first..self.rows).take(V::LANES).enumerate() {
                let home = homes[lane] as u32;
                self.homes[row] = (home, squared[lane]);
                self.residents[home as usize * words + row / WORD] |= 1 << (row % WORD);
            }
        }
    }

    /// For each row, whether the bounds hold for it.
    #[inline(always)]
    pub fn trusted(&self) -> impl Iterator<Item = bool> {
        self.factors[..self.rows].iter().map(|factors| !factors.norm.is_nan())
    }

    #[inline(always)]
    pub fn squared_distances(&self, group: usize) -> &[f32] {
        &self.squared_distances[group * self.padded_rows..][..self.padded_rows]
    }

    #[inline(always)]
    pub fn distances(&self, group: usize) -> &[f32] {
        &self.distances[group * self.padded_rows..][..self.padded_rows]
    }

    #[inline(always)]
    pub fn residents(&self, group: usize) -> &[u64] {
        let words = self.padded_rows.div_ceil(WORD);
        &self.residents[group * words..][..words]
    }
}
