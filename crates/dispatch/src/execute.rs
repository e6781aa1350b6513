//! The path of every call: validate the shape, plan, execute, fall back if need be, record.

use std::sync::Arc;
use std::time::Instant;

use ferrolane_kernels::{Found, HostMatrix, RowOp};

use crate::call::{self, Call, Reason, Route};
use crate::config::Device;
use crate::error::{Error, Result, require_finite};
use crate::gpu::{self, Destination, Engine};
use crate::input::DeviceView;
use crate::planner::{self, Work};
use crate::runtime::Runtime;
use crate::sink::{Queue, Sink};

/// Runs `op` over host data.
pub fn on_host(
    runtime: &Runtime,
    method: &'static str,
    op: &dyn RowOp,
    x: &HostMatrix<'_>,
    sink: Sink<'_>,
) -> Result<()> {
    let (start, rows, threads) = (Instant::now(), x.rows(), runtime.threads);
    check_shape(op, rows, x.cols())?;
    let (queue, work, simd) =
        (Queue::new(op, rows, sink), Work::of(op, rows), runtime.config().simd);
    let (engine, mut reason) = match runtime.device {
        Device::Cpu => (None, Reason::Requested),
        Device::Gpu(_) => (Some(runtime.engine(runtime.ordinal())?), Reason::Requested),
        Device::Auto => plan(runtime, op, rows)
            .map_or_else(|why| (None, why), |engine| (Some(engine), Reason::Faster)),
    };

    let mut route = Route::Cpu;
    if let Some(engine) = engine {
        let began = Instant::now();
        match gpu::run_streamed(&engine, &queue, x, threads) {
            Ok(was_warm) => {
                route = Route::Gpu;
                if was_warm {
                    runtime.planner().learn(work.on_gpu(threads, Some(&engine)), began.elapsed());
                }
            }
            Err(error) if runtime.device == Device::Auto => {
                tracing::info!("{method} falls back to the CPU: {error}");
                route = if queue.rows_left() < rows { Route::CpuAndGpu } else { Route::Cpu };
                reason = Reason::GpuFailed(error);
            }
            Err(error) => return Err(error.into()),
        }
    }
    if route != Route::Gpu {
        crate::cpu::run(&queue, x, threads, simd);
    }
    let elapsed = start.elapsed();
    if route == Route::Cpu
        && matches!(reason, Reason::Requested | Reason::Faster | Reason::NotWorthStarting)
    {
        runtime.planner().learn(work.on_cpu(threads, simd), elapsed);
    }
    finish(runtime, Call { method, rows, route, reason, elapsed }, queue.found())
}

/// Runs `op` over data that is on a GPU, whatever the device setting. There is no fallback.
pub fn on_device<X>(
    runtime: &Runtime,
    method: &'static str,
    op: &dyn RowOp,
    x: &DeviceView<'_, X>,
    to: Destination<'_>,
) -> Result<()> {
    let (start, rows) = (Instant::now(), x.matrix.rows);
    check_shape(op, rows, x.matrix.cols)?;
    let engine = runtime.engine_beside(x.stream.device())?;
    let found = gpu::run_resident(&engine, op, x.checked()?, &x.stream, to)?;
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

pub(crate) fn check_shape(op: &dyn RowOp, rows: usize, cols: usize) -> Result<()> {
    match op.features() {
        expected if cols != expected => Err(Error::FeatureMismatch { found: cols, expected }),
        _ if rows == 0 => Err(Error::NoRows),
        _ => Ok(()),
    }
}

fn finish(runtime: &Runtime, call: Call, found: Found) -> Result<()> {
    call::record(call);
    if runtime.assume_finite { Ok(()) } else { require_finite("X", found) }
}

/// The engine to run on under `auto`, or why the CPU runs instead.
fn plan(runtime: &Runtime, op: &dyn RowOp, rows: usize) -> Result<Arc<Engine>, Reason> {
    let (work, threads, ordinal) = (Work::of(op, rows), runtime.threads, runtime.ordinal());
    #[cfg(feature = "simulator")]
    if runtime.prefers_gpu {
        return runtime.engine(ordinal).map_err(why_not);
    }
    let cpu = work.on_cpu(threads, runtime.config().simd);
    if planner::is_small(cpu) {
        return Err(Reason::Small);
    }
    let started = runtime.started(ordinal).transpose().map_err(why_not)?;
    let engine = started.as_deref();
    let warming = planner::warming_cost(engine, gpu::staged_bytes(op, rows, threads));
    let stays_warm = engine.and_then(|engine| engine.allocator.config().idle_release);
    runtime.planner().choose(cpu, work.on_gpu(threads, engine), warming, stays_warm)?;
    runtime.engine(ordinal).map_err(why_not)
}

fn why_not(error: Error) -> Reason {
    match error {
        Error::NoGpu(why) => Reason::NoGpu(why),
        Error::Gpu(error) => Reason::GpuFailed(error),
        other => unreachable!("starting a GPU does not fail with {other:?}"),
    }
}
