//! Runs a `RowOp` over dense rows: checks the shape, plans, executes, falls back to the CPU, and
//! records the call.

use std::time::Instant;

use ferrolane_alloc::DeviceBuffer;
use ferrolane_driver::{DeviceInfo, Kernel};
use ferrolane_kernels::{CpuOp, HostMatrix, NonFinite, RowOp};
use ndarray::{Array2, Ix2};

use crate::call::{self, Call, Reason, Route};
use crate::cancellation::Cancellation;
use crate::config::Device;
use crate::engine::Engine;
use crate::error::{Result, check_features, check_not_empty, require_finite};
use crate::exec::gpu::{self, Destination};
use crate::exec::queue::{Queue, ResultSink, collect};
use crate::exec::route::{Candidate, Choice, choose};
use crate::input::DeviceView;
use crate::planner::{self, Estimate, Options, Shape, Work};
use crate::runtime::Runtime;

/// An op that takes up to this many multiply-adds for each element is bound by memory.
const LIGHT_MULTIPLY_ADDS: usize = 16;

/// A call of fewer rows launches only a few of its op's kernels, so they are not compiled ahead.
const MANY_ROWS: usize = 1024;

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
    let (queue, simd) = (Queue::new(op, rows, sink, cancellation), runtime.config().simd);
    let call = HostCall { op, x, threads, cpu: Work::of_cpu_op(op, rows).on_cpu(threads, simd) };
    let Choice { engine, mut route, mut reason, options } = choose(runtime, &call, cancellation)?;

    // Before the clock starts, since the planner should learn the time of later calls.
    if route != Route::Gpu {
        op.prepare_for_cpu()?;
    }
    if let Some(engine) = &engine {
        prepare(engine, op, rows, threads)?;
    }
    let (began, mut is_typical) = (Instant::now(), true);
    if let Some(engine) = &engine {
        let spare_job = (route == Route::CpuAndGpu)
            .then(|| crate::exec::cpu::job(&queue, x, threads, simd))
            .transpose()?;
        let setups = options.map(|_| engine.setups());
        match gpu::run_streamed(
            engine,
            &queue,
            x,
            threads,
            spare_job.as_ref().map(|(_, job)| job as _),
        ) {
            Ok(()) => is_typical = setups.is_some_and(|before| before == engine.setups()),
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

struct HostCall<'a> {
    op: &'a dyn RowOp,
    x: &'a HostMatrix<'a>,
    threads: usize,
    cpu: Estimate,
}

impl Candidate for HostCall<'_> {
    fn is_small(&self) -> bool {
        planner::is_small(self.cpu)
    }

    fn options(&self, engine: Option<&Engine>) -> Option<(Options, usize)> {
        let Self { op, x, threads, cpu } = *self;
        // Staging such an op's rows and results takes the host longer than computing them does. Most
        // of its time goes to touching fresh memory, which the planner would mistake for a slow CPU.
        if op.output_bytes() >= op.features() * op.precision().size()
            && op.multiply_adds() <= LIGHT_MULTIPLY_ADDS * op.features()
        {
            return None;
        }
        let (pinned, lanes) = gpu::staging(op, x.rows(), threads);
        let gpu = Work::of(op, x.rows(), engine.map(Engine::gpu)).on_gpu(threads, engine);
        let gpu = gpu.after_upload(op.fresh_table_bytes());
        let (spare, shape) = (1.0 - lanes as f64 / threads as f64, Some(Shape::of(op, x, threads)));
        Some((Options { cpu, gpu, spare, shape }, pinned))
    }

    fn kernels(&self, gpu: &DeviceInfo) -> Vec<Kernel> {
        self.op.kernels(gpu)
    }

    fn can_move(&self) -> bool {
        false
    }
}

fn prepare(engine: &Engine, op: &dyn RowOp, rows: usize, threads: usize) -> Result<()> {
    if rows >= MANY_ROWS {
        engine.load(op.kernels(engine.gpu()), threads);
    }
    Ok(engine.prepare(op)?)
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
    prepare(&engine, op, rows, runtime.threads)?;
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
    check_features(cols, op.features())?;
    check_not_empty((rows, cols))
}

fn finish(runtime: &Runtime, call: Call, found: NonFinite) -> Result<()> {
    call::record(call);
    if runtime.assume_finite { Ok(()) } else { require_finite("X", found) }
}
