//! The passes of a fit over rows on the GPU: launches of `sums.cu` and `potential.cu`.

use ferrolane_driver::{DevicePtr, DriverError, Grid, Stream};

use crate::Precision;
use crate::cuda::{DeviceMatrix, Matrix, Pair, kernels, total};

static SUMS: Pair = kernels!("sums");
static POTENTIAL: Pair = kernels!("potential");

// These match the kernels.
const THREADS: u32 = 256;
const WARP: usize = 32;
const FEATURES_PER_THREAD: usize = 4;

/// The rows that [`Potential`] totals together.
pub const BLOCK_ROWS: usize = 4096;

/// More parts fill the GPU better; each has sums of its own to write and add up.
const MAX_PARTS: usize = 2048;
const MAX_PARTIAL_SUMS: usize = 2 << 20;
const PART_ROWS: usize = 1024;

/// Sums by label. A pointer that is 0 stands for labels of 0, no earlier labels, or weights of 1.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Sums {
    pub(crate) x: Matrix,
    /// An `i32` for each row.
    pub labels: DevicePtr,
    /// The labels to count changes from.
    pub previous: DevicePtr,
    /// An `f64` for each row.
    pub weights: DevicePtr,
    /// An `f64` for each feature, which is taken from each row.
    pub origin: DevicePtr,
    pub(crate) out: DevicePtr,
    pub(crate) clusters: i64,
    pub(crate) parts: i64,
    pub(crate) part_rows: i64,
    team: i64,
}

impl Sums {
    /// For `x` in `f32` or `f64`. The order of the sums depends only on these shapes.
    pub fn new(x: DeviceMatrix, clusters: usize) -> Self {
        let team = x.cols.div_ceil(FEATURES_PER_THREAD).min(WARP).next_power_of_two();
        let (clusters, team) = (clusters as i64, team as i64);
        let sums = Self { x: x.into(), clusters, team, ..bytemuck::Zeroable::zeroed() };
        let parts = (MAX_PARTIAL_SUMS / sums.results()).min(x.rows / PART_ROWS).clamp(1, MAX_PARTS);
        let part_rows = x.rows.div_ceil(parts).min(u32::MAX as usize);
        Self { parts: x.rows.div_ceil(part_rows) as i64, part_rows: part_rows as i64, ..sums }
    }

    /// The number of results: each cluster's sums and weight, and then the count of changed labels.
    pub fn results(&self) -> usize {
        (self.clusters * (self.x.cols + 1) + 1) as usize
    }

    /// The `f64`s of working memory that it needs.
    pub fn scratch(&self) -> usize {
        self.parts as usize * self.results()
    }

    /// Queues the sums.
    ///
    /// # Safety
    ///
    /// The input has `precision`, and all memory is as described and valid until they have run.
    pub unsafe fn launch(
        &self,
        precision: Precision,
        scratch: DevicePtr,
        results: DevicePtr,
        stream: &Stream,
    ) -> Result<(), DriverError> {
        let params = Self { out: scratch, ..*self };
        let chunks = (self.x.cols as usize).div_ceil(self.team as usize * FEATURES_PER_THREAD);
        let warps = (self.parts * self.clusters) as usize * chunks;
        let grid = Grid::new(warps.div_ceil(THREADS as usize / WARP), THREADS);
        // SAFETY: the caller's promise; the grid has a warp for each part, cluster and chunk.
        unsafe {
            stream.device().launch(SUMS[precision as usize], grid, &params, stream)?;
            total(scratch, self.parts as usize, self.results(), results, stream)
        }
    }
}

/// A step of k-means++. `potential.cu` describes the fields.
#[repr(C)]
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Potential {
    pub distances: DevicePtr,
    pub known: DevicePtr,
    pub weights: DevicePtr,
    pub out: DevicePtr,
    pub rows: i64,
    pub candidates: i64,
    pub keep: i64,
}

impl Potential {
    /// Queues the step.
    ///
    /// # Safety
    ///
    /// The distances have `precision`, and all memory is as described and valid until it has run.
    pub unsafe fn launch(&self, precision: Precision, stream: &Stream) -> Result<(), DriverError> {
        let blocks = (self.rows as usize).div_ceil(BLOCK_ROWS);
        let grid = Grid::new(blocks, THREADS);
        // SAFETY: the caller's promise; the grid covers each row once.
        unsafe { stream.device().launch(POTENTIAL[precision as usize], grid, self, stream) }
    }
}
