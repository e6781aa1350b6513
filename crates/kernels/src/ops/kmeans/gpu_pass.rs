//! The passes of a fit over rows on the GPU: the launches of `sort_labels.cu` and `sums.cu`.

use ferrolane_driver::{DeviceInfo, DevicePtr, DriverError, Grid, Kernel, Stream};

use super::{Query, seeding};
use crate::Precision;
use crate::cuda::{CONVERT, DeviceMatrix, Matrix, Pair, TOTAL, kernels, total};
use crate::ops::scaling::gpu::MOMENTS;

static SUMS: Pair = kernels!("sums");
static SORT_LABELS: Kernel = kernels!("sort_labels", "_f32");

// These match the kernels.
const THREADS: u32 = 256;
const WARP: usize = 32;
const FEATURES_PER_THREAD: usize = 4;
const TILE: usize = 2048;

/// From this many clusters, sorting the labels takes less time than a scan of them for each cluster.
const CLUSTERS_TO_SORT: usize = 48;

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
    pub(crate) sorted: DevicePtr,
    pub(crate) clusters: i64,
    pub(crate) parts: i64,
    team: i64,
}

impl Sums {
    /// For `x` in `f32` or `f64`. The order of the sums depends only on these shapes.
    pub fn new(x: DeviceMatrix, clusters: usize) -> Self {
        let team = x.cols.div_ceil(FEATURES_PER_THREAD).min(WARP).next_power_of_two();
        let (clusters, team) = (clusters as i64, team as i64);
        let sums = Self { x: x.into(), clusters, team, ..bytemuck::Zeroable::zeroed() };
        let parts = (MAX_PARTIAL_SUMS / sums.results()).min(x.rows / PART_ROWS).clamp(1, MAX_PARTS);
        // The kernel numbers a part's rows in 32 bits.
        Self { parts: parts.max(x.rows.div_ceil(1 << 31)) as i64, ..sums }
    }

    /// The number of results: each cluster's sums and weight, and then the count of changed labels.
    pub fn results(&self) -> usize {
        (self.clusters * (self.x.cols + 1) + 1) as usize
    }

    /// The `f64`s of working memory that it needs.
    pub fn scratch(&self) -> usize {
        self.parts as usize * self.results() + self.tiles() * (TILE + 1)
    }

    /// The tiles of labels that are sorted.
    fn tiles(&self) -> usize {
        if self.clusters as usize >= CLUSTERS_TO_SORT {
            (self.x.rows as usize).div_ceil(TILE)
        } else {
            0
        }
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
        let mut params = Self { out: scratch, ..*self };
        if self.tiles() > 0 && self.labels != 0 {
            params.sorted =
                scratch + (self.parts as usize * self.results() * size_of::<f64>()) as u64;
            let grid = Grid::new(self.tiles(), THREADS);
            // SAFETY: the caller's promise; the grid has a block for each tile.
            unsafe { stream.device().launch(SORT_LABELS, grid, &params, stream) }?;
        }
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

/// The kernels that a fit is likely to launch, given the number of centres and of features.
pub fn kernels_for_fit(
    shape: (usize, usize),
    precision: Precision,
    is_plus_plus: bool,
    gpu: &DeviceInfo,
) -> Vec<Kernel> {
    let mut kernels = super::gpu::kernels_for(Query::SquaredDistance, shape, precision, gpu);
    let seeding = if is_plus_plus { &seeding::gpu::KERNELS[..] } else { &[] };
    kernels.extend([SUMS, MOMENTS].iter().chain(seeding).map(|pair| pair[precision as usize]));
    // The inertia is a sum in `f64`, and rows are fetched in `f64`.
    kernels.extend([SUMS[1], CONVERT[1], TOTAL]);
    kernels.extend((shape.0 >= CLUSTERS_TO_SORT).then_some(SORT_LABELS));
    kernels
}
