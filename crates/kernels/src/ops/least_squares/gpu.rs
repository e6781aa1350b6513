//! The launch of `gram.cu`, and the layout of its sums.

use std::ops::Range;

use ferrolane_driver::{DevicePtr, DriverError, Grid, Stream};
use ferrolane_linalg::{Mat, zeros};

use crate::cuda::{Matrix, Pair, kernels, total};
use crate::{NoMemory, Slab, SlabSize, SumKernel};

static GRAM: Pair = kernels!("gram");

// These match `gram.cu`.
pub(crate) const SIDE: usize = 64;
const THREADS: u32 = 256;

/// Enough blocks for two rounds on the largest GPUs. Each has a square of sums of its own.
const BLOCKS: usize = 512;

/// A part has at least this many rows, which repays adding up its sums.
const PART_ROWS: usize = 256;

/// The Gram matrix of `sqrt(weight) * ([1, x, y] - shift)`. Each part of the rows has the squares that
/// cover its lower triangle as far as the last feature. The results are the total of those.
#[derive(Clone, Copy, Debug)]
pub struct GramKernel {
    features: usize,
    targets: usize,
    /// The parts that rows are shared among.
    parts: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Gram {
    pub x: Matrix,
    pub y: DevicePtr,
    pub weights: DevicePtr,
    pub shift: DevicePtr,
    pub sums: DevicePtr,
    pub targets: i64,
    pub squares: i64,
    pub part_rows: i64,
    pub wide: i64,
}

impl GramKernel {
    /// For slabs that also have this many `targets`.
    pub fn new(SlabSize { rows, features, sum_bytes }: SlabSize, targets: usize) -> Self {
        let one = Self::of_one_part(features, targets);
        let most = (sum_bytes / size_of::<f64>() / one.per_part()).min(rows / PART_ROWS);
        Self { parts: (BLOCKS / one.count()).min(most).max(1), ..one }
    }

    /// One that is enough to read results with.
    pub fn of_one_part(features: usize, targets: usize) -> Self {
        Self { features, targets, parts: 1 }
    }

    fn wide(&self) -> usize {
        (1 + self.features).div_ceil(SIDE)
    }

    /// The squares above row `down` of squares.
    fn above(&self, down: usize) -> usize {
        let sloping = down.min(self.wide());
        sloping * (sloping + 1) / 2 + (down - sloping) * self.wide()
    }

    fn count(&self) -> usize {
        self.above((1 + self.features + self.targets).div_ceil(SIDE))
    }

    /// The sums that one part has.
    fn per_part(&self) -> usize {
        self.count() * SIDE * SIDE
    }

    /// Where one part keeps entry `(i, j)`.
    pub(crate) fn position(&self, i: usize, j: usize) -> usize {
        ((self.above(i / SIDE) + j / SIDE) * SIDE + i % SIDE) * SIDE + j % SIDE
    }

    /// The entries that the results stand for.
    pub fn unpack(&self, sums: &[f64]) -> Result<Mat<f64>, NoMemory> {
        let mut gram = zeros(1 + self.features + self.targets, 1 + self.features)?;
        for j in 0..gram.ncols() {
            (j..gram.nrows()).for_each(|i| gram[(i, j)] = sums[self.position(i, j)]);
        }
        Ok(gram)
    }
}

impl SumKernel for GramKernel {
    /// The parts' sums are followed by their total.
    fn sums(&self) -> usize {
        (self.parts + 1) * self.per_part()
    }

    unsafe fn add(&self, slab: &Slab, stream: &Stream) -> Result<(), DriverError> {
        let Slab { x, y, weights, shift, sums } = *slab;
        let part_rows = x.rows.div_ceil(self.parts);
        let params = Gram {
            x: x.into(),
            y,
            weights,
            shift,
            sums,
            targets: self.targets as i64,
            squares: self.count() as i64,
            part_rows: part_rows as i64,
            wide: self.wide() as i64,
        };
        let blocks = x.rows.div_ceil(part_rows) * self.count();
        let (kernel, grid) = (GRAM[x.dtype.precision() as usize], Grid::new(blocks, THREADS));
        // SAFETY: the caller's promise; the grid has each square of each part that has rows.
        unsafe { stream.device().launch(kernel, grid, &params, stream) }
    }

    unsafe fn finish(&self, sums: DevicePtr, stream: &Stream) -> Result<Range<usize>, DriverError> {
        let results = self.parts * self.per_part()..self.sums();
        let out = sums + (results.start * size_of::<f64>()) as u64;
        // SAFETY: the caller's promise.
        unsafe { total(sums, self.parts, self.per_part(), out, stream) }.map(|()| results)
    }
}
