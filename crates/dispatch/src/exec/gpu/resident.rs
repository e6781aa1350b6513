//! Data that is on the GPU already, read in place on the caller's stream.

use ferrolane_alloc::{DeviceBuffer, DevicePtr, Stream};
use ferrolane_driver::release;
use ferrolane_kernels::cuda::{
    self, DeviceMatrix, Launch, MAX_ROWS, NON_FINITE_BYTES, ScratchMemory, read_non_finite,
};
use ferrolane_kernels::{NonFinite, RowOp, TABLES};

use super::Result;
use crate::cancellation::Cancellation;
use crate::engine::Engine;
use crate::exec::queue::{Queue, ResultSink};

/// Input of another element type is converted, and results for the host are fetched, this many
/// bytes at a time. More fills the GPU better; less bounds the working memory more tightly.
const SCRATCH_BYTES: usize = 16 << 20;

/// The host waits for the GPU after this many multiply-adds, so that a call can be stopped.
const WORK_BETWEEN_WAITS: usize = 1 << 38;

/// Tensor cores get through about this many times more in the same time.
const TENSOR_CORE_SPEED: usize = 8;

/// Where the results of a call on device data go.
#[derive(Debug)]
pub struct Destination<'a>(Place<'a>);

#[derive(Debug)]
enum Place<'a> {
    Device(DevicePtr),
    Host(ResultSink<'a>),
}

impl<'a> Destination<'a> {
    /// A row-major array on the GPU.
    ///
    /// # Safety
    ///
    /// It is aligned, holds every row's output, and may be written on the input's stream.
    pub unsafe fn device(ptr: DevicePtr) -> Self {
        Self(Place::Device(ptr))
    }

    /// The host.
    pub fn host(sink: ResultSink<'a>) -> Self {
        Self(Place::Host(sink))
    }
}

/// Runs `op` over `x`, which has been checked to be readable, and waits for it or for `cancellation` to stop it.
pub fn run(
    engine: &Engine,
    op: &dyn RowOp,
    x: DeviceMatrix,
    stream: &Stream,
    to: Destination<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<NonFinite> {
    let tables = engine.tables(op)?;
    // After a failure, kernels that did start must end before the tables and the input may go.
    queue_all(engine, op, x, tables.pointers, stream, to.0, cancellation)
        .inspect_err(|_| _ = release("a model's tables", || stream.synchronize()))
}

/// The op's scratch memory and the rows that it is for, which are fewer if the GPU is short of memory.
fn scratch_memory(
    engine: &Engine,
    op: &dyn RowOp,
    mut rows: usize,
    stream: &Stream,
) -> Result<(DeviceBuffer<u8>, usize)> {
    loop {
        match engine.allocator.buffer(op.scratch_bytes(rows, engine.gpu()), stream) {
            Err(error) if error.is_out_of_memory() && rows > 1 => rows = rows.div_ceil(4),
            outcome => return outcome.map(|buffer| (buffer, rows)),
        }
    }
}

fn queue_all(
    engine: &Engine,
    op: &dyn RowOp,
    x: DeviceMatrix,
    tables: [DevicePtr; TABLES],
    stream: &Stream,
    to: Place<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<NonFinite> {
    let (precision, allocator) = (op.precision(), &engine.allocator);
    let converted_row = if op.reads(&x, engine.gpu()) { 0 } else { x.cols * precision.size() };
    let fetched_row = if let Place::Host(_) = to { op.output_bytes() } else { 0 };
    let rows = SCRATCH_BYTES.checked_div(converted_row + fetched_row).unwrap_or(MAX_ROWS);
    let speed = if op.uses_tensor_cores(Some(engine.gpu())) { TENSOR_CORE_SPEED } else { 1 };
    let between_waits = (speed * WORK_BETWEEN_WAITS / op.multiply_adds()).max(1);
    let rows = rows.min(between_waits).clamp(1, x.rows);
    let (scratch_buffer, rows) = scratch_memory(engine, op, rows, stream)?;
    let scratch = ScratchMemory { ptr: scratch_buffer.ptr(), rows };
    let converted = allocator.buffer::<u8>(rows * converted_row, stream)?;
    let mut report = allocator.pinned().buffer::<u8>(NON_FINITE_BYTES)?;
    report.host()?.fill(0);
    let found = report.use_on(stream);

    let launch = |mut x: DeviceMatrix, out| -> Result<()> {
        // SAFETY: every buffer here holds `rows` rows, and is released behind `stream`.
        unsafe {
            if converted_row > 0 {
                x = cuda::convert(x, precision, converted.ptr(), stream)?;
            }
            Ok(ferrolane_kernels::launch(op, &Launch { stream, x, tables, out, found, scratch })?)
        }
    };
    match to {
        Place::Device(out) => {
            for first in (0..x.rows).step_by(rows).take_while(|_| cancellation.check().is_ok()) {
                if first > 0 && first % between_waits < rows {
                    stream.synchronize()?;
                }
                launch(
                    x.slice(first..x.rows.min(first + rows)),
                    out + (first * op.output_bytes()) as u64,
                )?;
            }
        }
        Place::Host(sink) => {
            let queue = Queue::new(op, x.rows, sink, cancellation);
            let results = allocator.buffer::<u8>(rows * fetched_row, stream)?;
            let mut fetched = allocator.pinned().buffer::<u8>(results.len())?;
            while let Some(claim) = queue.claim(rows) {
                launch(x.slice(claim.rows()), results.ptr())?;
                fetched.copy_from_device(results.as_slice())?;
                let bytes = claim.rows().len() * fetched_row;
                queue.deliver(claim, &fetched.host()?[..bytes], NonFinite::default());
            }
        }
    }
    Ok(read_non_finite(report.host()?))
}
