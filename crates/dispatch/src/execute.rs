//! The path of every call: validate the shape, plan, execute, fall back if need be, record.

use std::sync::Arc;
use std::time::Instant;

use ferrolane_kernels::{Found, HostMatrix, RowOp};

use crate::call::{self, Call, Reason, Route};
use crate::config::Device;
use crate::error::{Error, Result, require_finite};
use crate::gpu::{self, Destination, Engine};
use crate::input::DeviceView;
use crate::planner::{self, Estimate, Fit, Work};
use crate::runtime::Runtime;
use crate::sink::{Queue, Sink};
use crate::watch::Watch;

/// Runs `op` over host data.
pub fn on_host(
    runtime: &Runtime,
    method: &'static str,
    op: &dyn RowOp,
    x: &HostMatrix<'_>,
    sink: Sink<'_>,
    watch: &Watch<'_>,
) -> Result<()> {
    let (start, rows, threads) = (Instant::now(), x.rows(), runtime.threads);
    check_shape(op, rows, x.cols())?;
    let (queue, work, simd) =
        (Queue::new(op, rows, sink, watch), Work::of(op, rows), runtime.config().simd);
    let (engine, mut reason) = choose(
        runtime,
        |engine| (work.on_cpu(threads, simd), work.on_gpu(threads, engine)),
        || gpu::staged_bytes(op, rows, threads),
    )?;

    let mut route = Route::Cpu;
    if let Some(engine) = engine {
        let began = Instant::now();
        match gpu::run_streamed(&engine, &queue, x, threads) {
            Ok(was_warm) => {
                route = Route::Gpu;
                if was_warm && queue.rows_left() == 0 {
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
    watch.check()?;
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
    watch: &Watch<'_>,
) -> Result<()> {
    let (start, rows) = (Instant::now(), x.matrix.rows);
    check_shape(op, rows, x.matrix.cols)?;
    let engine = runtime.engine_beside(x.stream.device())?;
    let found = gpu::run_resident(&engine, op, x.checked()?, &x.stream, to, watch)?;
    watch.check()?;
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

/// The input of a fit.
#[derive(Clone, Debug)]
pub enum Input<'a> {
    /// In host memory.
    Host(HostMatrix<'a>),
    /// On a GPU, with any element type.
    Device(DeviceView<'a, u8>),
}

impl Input<'_> {
    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Host(x) => (x.rows(), x.cols()),
            Self::Device(x) => x.shape(),
        }
    }
}

pub(crate) fn record_fit(
    method: &'static str,
    rows: usize,
    (route, reason): (Route, Reason),
    began: Instant,
) {
    call::record(Call { method, rows, route, reason, elapsed: began.elapsed() });
}

/// The engine that a call on host data runs on, if any, and why.
type Choice = (Option<Arc<Engine>>, Reason);

pub(crate) fn choose_for_fit(runtime: &Runtime, fit: Fit) -> Result<Choice> {
    let (threads, simd) = (runtime.threads, runtime.config().simd);
    let estimates =
        |engine: Option<&Engine>| (fit.on_cpu(threads, simd), fit.on_gpu(threads, engine));
    choose(runtime, estimates, || gpu::staged_for_upload(fit.uploaded as usize, threads))
}

/// `estimates` gives the CPU's and the GPU's time.
fn choose(
    runtime: &Runtime,
    estimates: impl Fn(Option<&Engine>) -> (Estimate, Estimate),
    staged_bytes: impl FnOnce() -> usize,
) -> Result<Choice> {
    let ordinal = runtime.ordinal();
    let plan = || {
        #[cfg(feature = "simulator")]
        if runtime.prefers_gpu {
            return runtime.engine(ordinal).map_err(why_not);
        }
        if planner::is_small(estimates(None).0) {
            return Err(Reason::Small);
        }
        let started = runtime.started(ordinal).transpose().map_err(why_not)?;
        let (engine, (cpu, gpu)) = (started.as_deref(), estimates(started.as_deref()));
        let stays_warm = engine.and_then(|engine| engine.allocator.config().idle_release);
        runtime.planner().choose(
            cpu,
            gpu,
            planner::warming_cost(engine, staged_bytes()),
            stays_warm,
        )?;
        runtime.engine(ordinal).map_err(why_not)
    };
    Ok(match runtime.device {
        Device::Cpu => (None, Reason::Requested),
        Device::Gpu(_) => (Some(runtime.engine(ordinal)?), Reason::Requested),
        Device::Auto => {
            plan().map_or_else(|why| (None, why), |engine| (Some(engine), Reason::Faster))
        }
    })
}

fn why_not(error: Error) -> Reason {
    match error {
        Error::NoGpu(why) => Reason::NoGpu(why),
        Error::Gpu(error) => Reason::GpuFailed(error),
        other => unreachable!("starting a GPU does not fail with {other:?}"),
    }
}
