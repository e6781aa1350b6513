//! Launches of `assign.cu`, `tensor.cu`, `nearest.cu`, `distance.cu` and `transform.cu`.

use ferrolane_driver::{DriverError, Grid};

use super::{Query, tensor};
use crate::gpu::{Launch, Pair, Params, Tiles, kernels, tiles};

static ASSIGN: Tiles = tiles!("assign");
static TRANSFORM: Tiles = tiles!("transform");
static TENSOR: [Pair; 2] = [kernels!("tensor"), kernels!("tensor_wide")];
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

/// # Safety
///
/// As for [`RowOp::launch`](crate::RowOp::launch).
pub unsafe fn answer(
    query: Query,
    launch: &Launch<'_>,
    params: Params,
    on_tensor_cores: bool,
) -> Result<(), DriverError> {
    let mut redo = params;
    redo.redoes = 1;
    let (params, is_crowded) = (&params, on_tensor_cores && params.count >= MANY_CENTRES);
    // SAFETY: the caller's promise; each grid covers each row once.
    unsafe {
        let assign = || match launch.x {
            x if x.rows <= FEW_ROWS && x.cols <= MAX_UNSCREENED_FEATURES && !is_crowded => {
                launch.queue(&NEAREST, Grid::new(x.rows, THREADS), params)
            }
            x if on_tensor_cores => {
                let grid = Grid::new(x.rows.div_ceil(tensor::ROWS), tensor::THREADS);
                launch.queue(
                    &TENSOR[usize::from(x.cols > tensor::NARROW)],
                    Grid { shared_bytes: tensor::shared_bytes(x.cols) as u32, ..grid },
                    params,
                )?;
                ASSIGN.launch(launch, &redo)
            }
            _ => ASSIGN.launch(launch, params),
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
