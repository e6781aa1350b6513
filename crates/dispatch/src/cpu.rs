//! The CPU route: chunks of rows, shared among as many threads as they repay.

use ferrolane_kernels::{HostMatrix, Order, Simd, threads};

use crate::planner::Work;
use crate::sink::Queue;

/// Chunks are whole panels of every instruction set.
const ROW_UNIT: usize = 48;

/// Seconds of work that repay waking one more thread.
pub const WORK_PER_THREAD: f64 = 60e-6;

/// A chunk takes between these many seconds. Short ones balance better; long ones start up less.
const CHUNK_SECONDS: (f64, f64) = (30e-6, 500e-6);
const CHUNKS_WANTED: f64 = 256.0;

/// A column-major chunk reads this many rows of each column, if that takes no longer than this.
const COLUMN_RUN: (usize, f64) = (4096, 2e-3);

/// Finishes every row that is left in `queue`.
pub fn run(queue: &Queue<'_>, x: &HostMatrix<'_>, threads: usize, simd: Simd) {
    let (workers, job) = job(queue, x, simd);
    threads::run(threads.min(workers), &|_| job());
}

/// The most threads that the rows repay, and what each of them does.
pub fn job<'a>(
    queue: &'a Queue<'_>,
    x: &'a HostMatrix<'_>,
    simd: Simd,
) -> (usize, impl Fn() + Sync + 'a) {
    let seconds = Work::of(queue.op, x.rows()).on_cpu(1, simd).seconds;
    // The chunks do not depend on the thread count, so neither does any bit of the result.
    let rows_in = |time: f64| (x.rows() as f64 * time / seconds) as usize;
    let mut rows = rows_in((seconds / CHUNKS_WANTED).clamp(CHUNK_SECONDS.0, CHUNK_SECONDS.1));
    if x.order() == Order::ColumnMajor {
        rows = rows.max(COLUMN_RUN.0.min(rows_in(COLUMN_RUN.1)).min(x.rows() / 16));
    }
    let rows = if seconds < 2.0 * WORK_PER_THREAD {
        x.rows()
    } else {
        rows.max(1).next_multiple_of(ROW_UNIT)
    };
    let job = move || {
        while let Some(claim) = queue.claim(rows).or_else(|| queue.claim_returned()) {
            queue.compute(claim, x, simd);
        }
    };
    (((seconds / WORK_PER_THREAD) as usize).min(x.rows().div_ceil(rows)), job)
}
