//! The path of every call: validate the shape, plan, execute, fall back if need be, record.

use std::sync::Arc;
use std::time::Instant;

use ferrolane_kernels::{Found, HostMatrix, RowOp};

use crate::call::{self, Call, Reason, Route};
use crate::config::Device;
use crate::error::{Error, Result, require_finite};
use crate::gpu::{self, Destination, Engine};
use crate::input::DeviceView;
use crate::planner::{self, Estimate, Fit, Options, Shape, Work};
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
    let cpu = work.on_cpu(threads, simd);
    let Choice { engine, mut route, mut reason, options } = choose(runtime, cpu, |engine| {
        let (pinned, lanes) = gpu::staging(op, rows, threads);
        let (gpu, spare) = (work.on_gpu(threads, engine), 1.0 - lanes as f64 / threads as f64);
        (Options { cpu, gpu, spare, shape: Some(Shape::of(op, x, threads)) }, pinned)
    })?;

    let (began, mut is_typical) = (Instant::now(), true);
    if let Some(engine) = &engine {
        let spare_job = (route == Route::CpuAndGpu).then(|| crate::cpu::job(&queue, x, simd).1);
        match gpu::run_streamed(engine, &queue, x, threads, spare_job.as_ref().map(|job| job as _))
        {
            Ok(was_warm) => is_typical = was_warm,
            Err(error) if runtime.device == Device::Auto => {
                tracing::info!("{method} falls back to the CPU: {error}");
                route = if queue.rows_left() < rows { Route::CpuAndGpu } else { Route::Cpu };
                (reason, is_typical) = (Reason::GpuFailed(error), false);
                crate::cpu::run(&queue, x, threads, simd);
            }
            Err(error) => return Err(error.into()),
        }
    } else {
        crate::cpu::run(&queue, x, threads, simd);
    }
    watch.check()?;
    let end = Instant::now();
    if let Some(options) = options.filter(|_| is_typical) {
        runtime.planner().learn(&options, route, end - began);
    }
    finish(runtime, Call { method, rows, route, reason, elapsed: end - start }, queue.found())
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

/// Where a call on host data runs, and why.
struct Choice {
    /// Present unless the route is the CPU.
    engine: Option<Arc<Engine>>,
    route: Route,
    reason: Reason,
    /// What the planner chose among, if it was asked.
    options: Option<Options>,
}

/// The engine that a fit of host data runs on, if any, and why.
pub(crate) fn choose_for_fit(runtime: &Runtime, fit: Fit) -> Result<(Option<Arc<Engine>>, Reason)> {
    let (threads, cpu) = (runtime.threads, fit.on_cpu(runtime.threads, runtime.config().simd));
    let choice = choose(runtime, cpu, |engine| {
        let options = Options { cpu, gpu: fit.on_gpu(threads, engine), spare: 0.0, shape: None };
        (options, gpu::staged_for_upload(fit.uploaded as usize, threads))
    })?;
    Ok((choice.engine, choice.reason))
}

/// `describe` gives the options, and the pinned memory that the GPU would need.
fn choose(
    runtime: &Runtime,
    cpu: Estimate,
    describe: impl FnOnce(Option<&Engine>) -> (Options, usize),
) -> Result<Choice> {
    let (ordinal, mut options) = (runtime.ordinal(), None);
    let plan = || {
        #[cfg(feature = "simulator")]
        if runtime.prefers_gpu {
            return Ok((runtime.engine(ordinal).map_err(why_not)?, Route::Gpu, Reason::Faster));
        }
        if planner::is_small(cpu) {
            return Err(Reason::Small);
        }
        let started = runtime.started(ordinal).transpose().map_err(why_not)?;
        let (engine, (described, pinned)) = (started.as_deref(), describe(started.as_deref()));
        let stays_warm = engine.and_then(|engine| engine.allocator.config().idle_release);
        let warming = planner::warming_cost(engine, pinned);
        let route = runtime.planner().choose(options.insert(described), warming, stays_warm)?;
        Ok((runtime.engine(ordinal).map_err(why_not)?, route, Reason::Faster))
    };
    let on_gpu = match runtime.device {
        Device::Cpu => Err(Reason::Requested),
        Device::Gpu(_) => Ok((runtime.engine(ordinal)?, Route::Gpu, Reason::Requested)),
        Device::Auto => plan(),
    };
    Ok(match on_gpu {
        Ok((engine, route, reason)) => Choice { engine: Some(engine), route, reason, options },
        Err(reason) => Choice { engine: None, route: Route::Cpu, reason, options },
    })
}

fn why_not(error: Error) -> Reason {
    match error {
        Error::NoGpu(why) => Reason::NoGpu(why),
        Error::Gpu(error) => Reason::GpuFailed(error),
        other => unreachable!("starting a GPU does not fail with {other:?}"),
    }
}
