//! k-means++ on the GPU. A step launches `draw.cu`, `screen.cu`, `measure.cu` and `potentials.cu`, and
//! the host waits for none of them.

use std::ops::Range;

use ferrolane_driver::{DevicePtr, DriverError, Grid, Stream};

use super::distance_slack;
use super::sketch::{PADDED, Rounded};
use crate::Precision;
use crate::cuda::{DeviceMatrix, Matrix, Pair, kernels};

pub(crate) static KERNELS: [Pair; 5] = [
    kernels!("seed_sketch"),
    kernels!("seed_draw"),
    kernels!("seed_screen"),
    kernels!("seed_measure"),
    kernels!("seed_potentials"),
];
const SKETCH: usize = 0;
const DRAW: usize = 1;
const SCREEN: usize = 2;
const MEASURE: usize = 3;
const POTENTIALS: usize = 4;

/// The blocks of `measure.cu` for each multiprocessor, which are as many as it holds.
const MEASURING_BLOCKS: usize = 2;

// These match `seeding.cuh`.
const THREADS: u32 = 256;
const WARP: usize = 32;
pub(crate) const BLOCK_ROWS: usize = 1024;
const TOGETHER: usize = 12;
/// The most candidates in a step.
pub const MAX_TRIALS: usize = 32;

/// The parameter of all the kernels. `seeding.cuh` describes the fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Seeding {
    pub(crate) x: Matrix,
    pub(crate) weights: DevicePtr,
    pub(crate) uniform: DevicePtr,
    pub(crate) pieces: DevicePtr,
    pub(crate) rounded: DevicePtr,
    mean: DevicePtr,
    pub(crate) closest: DevicePtr,
    improved: DevicePtr,
    distances: DevicePtr,
    pub(crate) totals: DevicePtr,
    list: DevicePtr,
    listed: DevicePtr,
    pub(crate) drawn: DevicePtr,
    pub(crate) winners: DevicePtr,
    candidates: DevicePtr,
    candidate_pieces: DevicePtr,
    candidate_rounded: DevicePtr,
    scale: f64,
    slack: f64,
    pub(crate) trials: i64,
    pub(crate) clusters: i64,
    pub(crate) step: i64,
    pub(crate) first_row: i64,
}

/// A sketch in GPU memory.
#[derive(Clone, Copy, Debug)]
pub struct GpuSketch {
    /// [`bytes`](Self::bytes) that are aligned to 256.
    pub memory: DevicePtr,
    /// The frame's scale.
    pub scale: f64,
}

impl GpuSketch {
    /// The memory that the sketch of `x` takes.
    pub fn bytes(x: &DeviceMatrix) -> usize {
        Self::piece_bytes(x) + x.rows * size_of::<Rounded>()
    }

    fn piece_bytes(x: &DeviceMatrix) -> usize {
        x.rows.next_multiple_of(WARP) * x.cols.next_multiple_of(PADDED)
    }

    /// Queues the rounding of `x`, given the frame's `mean` in `f64`.
    ///
    /// # Safety
    ///
    /// `x` is in `f32` or `f64`, and all memory is as described and valid until the kernel has run.
    pub unsafe fn fill(
        self,
        x: DeviceMatrix,
        mean: DevicePtr,
        stream: &Stream,
    ) -> Result<(), DriverError> {
        let grid = Grid::new(x.rows.div_ceil(THREADS as usize / WARP), THREADS);
        let params = Seeding { mean, ..Seeding::of(x, Some(self)) };
        // SAFETY: the caller's promise; the grid has a warp for each row.
        unsafe {
            stream.device().launch(
                KERNELS[SKETCH][x.dtype.precision() as usize],
                grid,
                &params,
                stream,
            )
        }
    }
}

/// One run of k-means++.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The rows, in `f32` or `f64`.
    pub x: DeviceMatrix,
    /// The number of centres.
    pub clusters: usize,
    /// The candidates in each step, up to [`MAX_TRIALS`].
    pub trials: usize,
    /// The first centre.
    pub first_row: usize,
    /// An `f64` for each row, or 0.
    pub weights: DevicePtr,
    /// An `f64` for each candidate of each step but the first.
    pub uniform: DevicePtr,
    /// The rows' sketch, if they have one.
    pub sketch: Option<GpuSketch>,
}

impl Run {
    /// The bytes of each array of the working memory, in the order of [`Seeding`].
    fn array_bytes(&self) -> [usize; 9] {
        let (DeviceMatrix { rows, cols, dtype, .. }, trials) = (self.x, self.trials);
        let places = trials.next_multiple_of(TOGETHER);
        let bytes = [
            rows * size_of::<f64>(),
            rows * size_of::<u32>(),
            rows * trials * dtype.size(),
            rows.div_ceil(BLOCK_ROWS) * trials * size_of::<f64>(),
            rows * size_of::<i64>(),
            size_of::<u64>(),
            places * cols * dtype.size(),
            places * cols.next_multiple_of(PADDED),
            trials * size_of::<Rounded>(),
        ];
        bytes.map(|bytes| bytes.next_multiple_of(256))
    }

    /// The working memory that it needs.
    pub fn scratch_bytes(&self) -> usize {
        self.array_bytes().iter().sum()
    }

    /// The 64-bit integers in which it records its choices.
    pub fn record_len(&self) -> usize {
        self.clusters * (self.trials + 1)
    }

    /// The rows that were chosen, given the record after the last step.
    pub fn seeds(&self, record: &[i64]) -> Vec<usize> {
        let (drawn, winners) = record.split_at(self.clusters * self.trials);
        let seed = |(drawn, &winner): (&[i64], &i64)| drawn[winner as usize] as usize;
        drawn.chunks_exact(self.trials).zip(winners).map(seed).collect()
    }

    /// Queues the choice of these centres, which follow those that were queued before.
    ///
    /// # Safety
    ///
    /// All memory is as described, is the same for the whole run, and is valid until it has ended.
    pub unsafe fn queue(
        &self,
        centres: Range<usize>,
        scratch: DevicePtr,
        record: DevicePtr,
        stream: &Stream,
    ) -> Result<(), DriverError> {
        assert!((1..=MAX_TRIALS).contains(&self.trials) && self.first_row < self.x.rows);
        let bytes = self.array_bytes();
        let at = |array: usize| scratch + bytes[..array].iter().sum::<usize>() as u64;
        let params = Seeding {
            weights: self.weights,
            uniform: self.uniform,
            closest: at(0),
            improved: at(1),
            distances: at(2),
            totals: at(3),
            drawn: record,
            winners: record + (self.clusters * self.trials * size_of::<i64>()) as u64,
            list: at(4),
            listed: at(5),
            candidates: at(6),
            candidate_pieces: at(7),
            candidate_rounded: at(8),
            trials: self.trials as i64,
            clusters: self.clusters as i64,
            first_row: self.first_row as i64,
            ..Seeding::of(self.x, self.sketch)
        };
        let launch = |kernel: usize, step: usize, blocks: usize| {
            let kernel = KERNELS[kernel][self.x.dtype.precision() as usize];
            let (grid, params) =
                (Grid::new(blocks, THREADS), Seeding { step: step as i64, ..params });
            // SAFETY: the caller's promise; each grid below is the one that its kernel describes.
            unsafe { stream.device().launch(kernel, grid, &params, stream) }
        };
        if centres.start == 0 {
            launch(DRAW, 0, 1)?;
        }
        let blocks = self.x.rows.div_ceil(THREADS as usize);
        let resident = MEASURING_BLOCKS * stream.device().info().multiprocessors as usize;
        centres.into_iter().try_for_each(|step| {
            launch(SCREEN, step, blocks)?;
            launch(MEASURE, step, resident.clamp(1, self.x.rows.div_ceil(WARP)))?;
            launch(POTENTIALS, step, self.x.rows.div_ceil(BLOCK_ROWS))?;
            launch(DRAW, step + 1, self.trials)
        })
    }
}

impl Seeding {
    fn of(x: DeviceMatrix, sketch: Option<GpuSketch>) -> Self {
        let slack = match x.dtype.precision() {
            Precision::Single => distance_slack::<f32>(x.cols),
            Precision::Double => distance_slack::<f64>(x.cols),
        };
        let GpuSketch { memory: pieces, scale } =
            sketch.unwrap_or(GpuSketch { memory: 0, scale: 0.0 });
        let rounded = pieces + GpuSketch::piece_bytes(&x) as u64;
        Self { x: x.into(), pieces, rounded, scale, slack, ..bytemuck::Zeroable::zeroed() }
    }
}
