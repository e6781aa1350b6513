//! Launches of `assign.cu`, `distance.cu` and `transform.cu`.

use ferrolane_driver::{DriverError, Grid};

use super::Query;
use crate::gpu::{Launch, Pair, Params, Tiles, kernels};

static ASSIGN: Tiles = Tiles([
    kernels!("assign_thin"),
    kernels!("assign_few"),
    kernels!("assign_some"),
    kernels!("assign_many"),
]);
static TRANSFORM: Tiles = Tiles([
    kernels!("transform_thin"),
    kernels!("transform_few"),
    kernels!("transform_some"),
    kernels!("transform_many"),
]);
static DISTANCE: Pair = kernels!("distance");

// These match `distance.cu`.
const THREADS: u32 = 256;
const ROWS_PER_BLOCK: usize = 32;

/// # Safety
///
/// As for [`RowOp::launch`](crate::RowOp::launch).
pub unsafe fn answer(
    query: Query,
    launch: &Launch<'_>,
    params: &Params,
) -> Result<(), DriverError> {
    // SAFETY: the caller's promise; each grid covers each row once.
    unsafe {
        match query {
            Query::Label => ASSIGN.launch(launch, params),
            Query::Distances => TRANSFORM.launch(launch, params),
            Query::SquaredDistance => {
                // Each label is left in its row's output, where its distance then replaces it.
                ASSIGN.launch(launch, params)?;
                let grid = Grid {
                    blocks: launch.x.rows.div_ceil(ROWS_PER_BLOCK) as u32,
                    threads: THREADS,
                };
                launch.queue(&DISTANCE, grid, params)
            }
        }
    }
}
