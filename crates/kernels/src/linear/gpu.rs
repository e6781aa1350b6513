//! Which of the kernels in `linear.cu` and `product.cu` serves which input.

use ferrolane_driver::{DriverError, Grid};

use crate::gpu::{Launch, Pair, Tiles, kernels};

static WIDE_LOADS: Pair = kernels!("linear_vector");
static ROWS: Pair = kernels!("linear_rows");
static ANY_STRIDES: Pair = kernels!("linear_strided");
static MANY_TARGETS: Tiles = Tiles([
    kernels!("product_thin"),
    kernels!("product_few"),
    kernels!("product_some"),
    kernels!("product_many"),
]);

// These match `linear.cu`.
const THREADS: u32 = 256;
const ROWS_PER_TEAM: usize = 4;
const WARP: usize = 32;
const LOAD_BYTES: usize = 16;

/// # Safety
///
/// As for [`RowOp::launch`](crate::RowOp::launch).
pub unsafe fn predict(launch: &Launch<'_>, targets: usize) -> Result<(), DriverError> {
    let (x, mut params) = (&launch.x, launch.params(targets));
    if targets > 1 {
        // SAFETY: the caller's promise.
        return unsafe { MANY_TARGETS.launch(launch, &params) };
    }
    // The last chunk of column-major input may be one row, and must sum as the others do.
    let (kernel, rows_per_block) = if x.col_stride == 1 && x.row_stride != 1 && x.cols > 1 {
        let width = LOAD_BYTES / x.dtype.size();
        let aligned = x.ptr.is_multiple_of(LOAD_BYTES as u64)
            && x.cols.is_multiple_of(width)
            && x.row_stride % width as isize == 0;
        let team = if aligned { x.cols / width } else { x.cols }.min(WARP).next_power_of_two();
        params.team = team as i64;
        (if aligned { &WIDE_LOADS } else { &ROWS }, THREADS as usize / team * ROWS_PER_TEAM)
    } else {
        (&ANY_STRIDES, THREADS as usize)
    };
    let grid = Grid::new(x.rows.div_ceil(rows_per_block), THREADS);
    // SAFETY: the caller's promise; the grid covers each row once.
    unsafe { launch.queue(kernel, grid, &params) }
}
