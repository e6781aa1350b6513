//! Launches of `assign.cu`, `nearest.cu`, `distance.cu` and `transform.cu`.

use ferrolane_driver::{DeviceInfo, DriverError, Grid, Kernel};

use super::Query;
use crate::Precision;
use crate::cpu::simd::Real;
use crate::cuda::{Launch, Pair, Params, Tiles, kernels, tiles};
use crate::ops::nearest::gpu::{self as search, GpuSearch};

static ASSIGN: Tiles = tiles!("assign");
static TRANSFORM: Tiles = tiles!("transform");
static NEAREST: Pair = kernels!("nearest");
static DISTANCE: Pair = kernels!("distance");

/// Up to this many rows are labelled by the definition, with no screen.
const FEW_ROWS: usize = 16;

/// From this many centres, the tensor cores are quicker even for those.
const MANY_CENTRES: i64 = 1024;

// These match `distance.cu` and `nearest.cu`.
const MAX_UNSCREENED_FEATURES: usize = 4096;
const THREADS: u32 = 256;
const ROWS_PER_BLOCK: usize = 32;

/// The kernels that answer `query` for many rows, given the number of centres and of features.
pub fn kernels_for(
    query: Query,
    (centres, features): (usize, usize),
    precision: Precision,
    gpu: &DeviceInfo,
) -> Vec<Kernel> {
    let mut kernels = match query {
        Query::Distances => vec![TRANSFORM.choose(centres, features, precision).0],
        _ if search::suits(centres, features, Some(gpu)) => {
            search::kernels_for(centres, features, precision, gpu)
        }
        _ => vec![ASSIGN.choose(centres, features, precision).0],
    };
    kernels.extend((query == Query::SquaredDistance).then_some(DISTANCE[precision as usize]));
    kernels
}

/// # Safety
///
/// As for [`RowOp::launch`](crate::RowOp::launch).
pub unsafe fn answer<T: Real>(
    query: Query,
    launch: &Launch<'_>,
    params: &Params,
    search: Option<GpuSearch<'_, T>>,
) -> Result<(), DriverError> {
    let x = launch.x;
    let skips_screen = x.rows <= FEW_ROWS
        && x.cols <= MAX_UNSCREENED_FEATURES
        && x.dtype == T::PRECISION.dtype()
        && (search.is_none() || params.count < MANY_CENTRES);
    // SAFETY: the caller's promise; each grid covers each row once.
    unsafe {
        let assign = || match search {
            _ if skips_screen => launch.queue(&NEAREST, Grid::new(x.rows, THREADS), params),
            Some(search) => search.launch(launch, params.out_words as usize),
            None => ASSIGN.launch(launch, params),
        };
        match query {
            Query::Label => assign(),
            Query::Distances => TRANSFORM.launch(launch, params),
            Query::SquaredDistance => {
                // Each label is left in its row's output, where its distance then replaces it.
                assign()?;
                let grid = Grid::new(launch.x.rows.div_ceil(ROWS_PER_BLOCK), THREADS);
                launch.queue(&DISTANCE, grid, params)
            }
        }
    }
}
