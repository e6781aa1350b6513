//! Which of the kernels in `linear.cu` and `product.cu` serves which input.

use ferrolane_driver::{DriverError, Grid};

use crate::cuda::{Launch, Pair, Tiles, kernels, tiles};

static WIDE_LOADS: Pair = kernels!("linear_vector");
static ROWS: Pair = kernels!("linear_rows");
static ANY_STRIDES: Pair = kernels!("linear_strided");
static MANY_TARGETS: Tiles = tiles!("product");

// These match `linear.cu`.
const THREADS: u32 = 256;
const ROWS_PER_TEAM: usize = 4;
const WARP: usize = 32;
const LOAD_BYTES: usize = 16;

/// The features that a thread takes of an unaligned row, and of a strided one. With more, fewer
/// sums are exchanged; with fewer, more threads are at work.
const NARROW: usize = 8;
const STRIDED_SHARE: usize = 32;

/// Returns how many threads share an aligned row that takes this many 16-byte `loads` to read.
///
/// With one load each, they would spend longer exchanging sums than reading. So each takes several,
/// as long as the team still reads a whole cache line at once.
fn team_for(loads: usize) -> usize {
    const LOADS_PER_THREAD: usize = 4;
    const LINE_BYTES: usize = 128;
    (loads / LOADS_PER_THREAD).clamp(LINE_BYTES / LOAD_BYTES, WARP).min(loads)
}

/// `(x + shift) @ values.T + bias`, for the tables `[values, bias, shift]` of `count` packed vectors.
///
/// # Safety
///
/// As for [`RowOp::launch`](crate::RowOp::launch).
pub unsafe fn product(launch: &Launch<'_>, count: usize) -> Result<(), DriverError> {
    let mut params = launch.params(count);
    params.constants[0] = 1.0;
    // SAFETY: the caller's promise.
    unsafe { MANY_TARGETS.launch(launch, &params) }
}

/// # Safety
///
/// As for [`RowOp::launch`](crate::RowOp::launch).
pub unsafe fn predict(launch: &Launch<'_>, targets: usize) -> Result<(), DriverError> {
    if targets > 1 {
        // SAFETY: the caller's promise.
        return unsafe { product(launch, targets) };
    }
    let (x, mut params) = (&launch.x, launch.params(targets));
    let width = LOAD_BYTES / x.dtype.size();
    let is_aligned = x.ptr.is_multiple_of(LOAD_BYTES as u64)
        && x.cols.is_multiple_of(width)
        && x.row_stride % width as isize == 0;
    // The last chunk of column-major input may be one row, and must sum as the others do.
    let is_by_rows = x.col_stride == 1 && x.row_stride != 1;
    let (kernel, team) = match (is_by_rows, is_aligned) {
        (true, true) => (&WIDE_LOADS, team_for(x.cols / width)),
        (true, false) if x.cols > NARROW => (&ROWS, (x.cols / NARROW).clamp(2, WARP)),
        _ => (&ANY_STRIDES, (x.cols / STRIDED_SHARE).min(THREADS as usize / WARP)),
    };
    let team = team.next_power_of_two();
    params.team = team as i64;
    let grid = Grid::new(x.rows.div_ceil(THREADS as usize / team * ROWS_PER_TEAM), THREADS);
    // SAFETY: the caller's promise; the grid covers each row once.
    unsafe { launch.queue(kernel, grid, &params) }
}
