//! The path of every call: validate the shape, plan, execute, fall back if need be, record.

use std::time::Instant;

use ferrolane_alloc::DeviceBuffer;
use ferrolane_kernels::{CpuOp, HostMatrix, NonFinite, RowOp};
use ndarray::{Array2, Ix2};

use crate::call::{self, Call, Reason, Route};
use crate::cancellation::Cancellation;
use crate::config::Device;
use crate::error::{Error, Result, require_finite};
use crate::exec::gpu::{self, Destination};
use crate::exec::queue::{Queue, ResultSink, collect};
use crate::exec::route::{Choice, choose};
use crate::input::DeviceView;
use crate::planner::{Options, Shape, Work};
use crate::runtime::Runtime;

/// An op that takes up to this many multiply-adds for each element is bound by memory.
const LIGHT_MULTIPLY_ADDS: usize = 16;

/// Runs `op` over host data. A GPU writes only rows, so a column-major result is made on the CPU.
pub fn on_host(
    runtime: &Runtime,
    method: &'static str,
    op: &dyn RowOp,
    x: &HostMatrix<'_>,
    sink: ResultSink<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<()> {
    if let ResultSink::Columns(_) = sink {
        return on_cpu(runtime, method, op, x, sink, cancellation);
    }
    let (start, rows, threads) = (Instant::now(), x.rows(), runtime.threads);
    check_shape(op, rows, x.cols())?;
    let (queue, work, simd) =
        (Queue::new(op, rows, sink, cancellation), Work::of(op, rows), runtime.config().simd);
    let cpu = work.on_cpu(threads, simd);
    let Choice { engine, mut route, mut reason, options } = choose(runtime, cpu, |engine| {
        if is_little_more_than_a_copy(op) {
            return None;
        }
        let (pinned, lanes) = gpu::staging(op, rows, threads);
        let (gpu, spare) = (work.on_gpu(threads, engine), 1.0 - lanes as f64 / threads as f64);
        Some((Options { cpu, gpu, spare, shape: Some(Shape::of(op, x, threads)) }, pinned))
    })?;

    // Before the clock starts, since the planner should learn the time of later calls.
    if route != Route::Gpu {
        op.prepare_for_cpu()?;
    }
    if let Some(engine) = &engine {
        engine.prepare(op)?;
    }
    let (began, mut is_typical) = (Instant::now(), true);
    if let Some(engine) = &engine {
        let spare_job = (route == Route::CpuAndGpu)
            .then(|| crate::exec::cpu::job(&queue, x, threads, simd))
            .transpose()?;
        match gpu::run_streamed(
            engine,
            &queue,
            x,
            threads,
            spare_job.as_ref().map(|(_, job)| job as _),
        ) {
            Ok(was_warm) => is_typical = was_warm,
            Err(error) if runtime.device == Device::Auto => {
                tracing::info!("{method} falls back to the CPU: {error}");
                route = if queue.rows_left() < rows { Route::CpuAndGpu } else { Route::Cpu };
                (reason, is_typical) = (Reason::GpuFailed(error), false);
                crate::exec::cpu::run(&queue, x, threads, simd)?;
            }
            Err(error) => return Err(error.into()),
        }
    } else {
        crate::exec::cpu::run(&queue, x, threads, simd)?;
    }
    cancellation.check()?;
    let end = Instant::now();
    if let Some(options) = options.filter(|_| is_typical) {
        runtime.planner().learn(&options, route, end - began);
    }
    finish(runtime, Call { method, rows, route, reason, elapsed: end - start }, queue.found())
}

/// Staging such an op's rows and results takes the host longer than computing them does. Most of its
/// time goes to touching fresh memory, which the planner would mistake for a slow CPU.
fn is_little_more_than_a_copy(op: &dyn RowOp) -> bool {
    op.output_bytes() >= op.features() * op.precision().size()
        && op.multiply_adds() <= LIGHT_MULTIPLY_ADDS * op.features()
}

/// Runs `op` over host data, whatever the device setting is.
fn on_cpu(
    runtime: &Runtime,
    method: &'static str,
    op: &dyn CpuOp,
    x: &HostMatrix<'_>,
    sink: ResultSink<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<()> {
    let (start, rows) = (Instant::now(), x.rows());
    check_shape(op, rows, x.cols())?;
    let queue = Queue::new(op, rows, sink, cancellation);
    crate::exec::cpu::run(&queue, x, runtime.threads, runtime.config().simd)?;
    cancellation.check()?;
    let (route, reason) = (Route::Cpu, Reason::CpuOnly);
    finish(runtime, Call { method, rows, route, reason, elapsed: start.elapsed() }, queue.found())
}

/// Runs `op` over data that is on a GPU, unless the settings name another GPU. There is no fallback.
pub fn on_device<X>(
    runtime: &Runtime,
    method: &'static str,
    op: &dyn RowOp,
    x: &DeviceView<'_, X>,
    to: Destination<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<()> {
    let (start, rows) = (Instant::now(), x.matrix.rows);
    check_shape(op, rows, x.matrix.cols)?;
    let engine = runtime.engine_beside(x.stream.device())?;
    engine.prepare(op)?;
    let found = gpu::run_resident(&engine, op, x.checked()?, &x.stream, to, cancellation)?;
    cancellation.check()?;
    finish(
        runtime,
        Call {
            method,
            rows,
            route: Route::Gpu,
            reason: Reason::InputOnGpu,
            elapsed: start.elapsed(),
        },
        found,
    )
}

/// Runs `op` into a new array, whose type `T` is that of the op's outputs.
pub(crate) fn map_on_host<T: bytemuck::Pod>(
    runtime: &Runtime,
    method: &'static str,
    op: &dyn RowOp,
    x: &HostMatrix<'_>,
) -> Result<Array2<T>> {
    let shape = Ix2(x.rows(), op.output_bytes() / size_of::<T>());
    collect(shape, |sink| on_host(runtime, method, op, x, sink, &Cancellation::default()))
}

/// Runs `op` into a new buffer on the view's stream.
pub(crate) fn map_on_device<X, T: bytemuck::Pod>(
    x: &DeviceView<'_, X>,
    runtime: &Runtime,
    method: &'static str,
    op: &dyn RowOp,
) -> Result<DeviceBuffer<T>> {
    check_shape(op, x.matrix.rows, x.matrix.cols)?;
    let len = x.matrix.rows.saturating_mul(op.output_bytes() / size_of::<T>());
    let out = runtime.engine_beside(x.stream.device())?.allocator.buffer(len, &x.stream)?;
    // SAFETY: the buffer has every row's output, and was made on the view's stream.
    let to = unsafe { Destination::device(out.ptr()) };
    on_device(runtime, method, op, x, to, &Cancellation::default())?;
    Ok(out)
}

fn check_shape(op: &dyn CpuOp, rows: usize, cols: usize) -> Result<()> {
    match op.features() {
        expected if cols != expected => Err(Error::FeatureMismatch { found: cols, expected }),
        _ if rows == 0 => Err(Error::NoRows),
        _ => Ok(()),
    }
}

fn finish(runtime: &Runtime, call: Call, found: NonFinite) -> Result<()> {
    call::record(call);
    if runtime.assume_finite { Ok(()) } else { require_finite("X", found) }
}
