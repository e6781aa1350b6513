//! Where a call on host data runs: by the device setting, or under `auto` by the planner.

use std::sync::Arc;

use crate::call::{Reason, Route};
use crate::config::Device;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::exec::gpu;
use crate::planner::{self, Estimate, Fit, Options};
use crate::runtime::Runtime;

/// Where a call on host data runs, and why.
pub struct Choice {
    /// Present unless the route is the CPU.
    pub engine: Option<Arc<Engine>>,
    pub route: Route,
    pub reason: Reason,
    /// What the planner chose among, if it was asked.
    pub options: Option<Options>,
}

/// The engine that a fit of host data runs on, if any, and why.
pub fn choose_for_fit(runtime: &Runtime, fit: Fit) -> Result<(Option<Arc<Engine>>, Reason)> {
    let (threads, cpu) = (runtime.threads, fit.on_cpu(runtime.threads, runtime.config().simd));
    let choice = choose(runtime, cpu, |engine| {
        let options = Options { cpu, gpu: fit.on_gpu(threads, engine), spare: 0.0, shape: None };
        Some((options, gpu::staged_for_upload(fit.uploaded as usize, threads)))
    })?;
    Ok((choice.engine, choice.reason))
}

/// `describe` gives the options, and the pinned memory that the GPU would need, or `None` if the GPU
/// cannot win.
pub fn choose(
    runtime: &Runtime,
    cpu: Estimate,
    describe: impl FnOnce(Option<&Engine>) -> Option<(Options, usize)>,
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
        let engine = started.as_deref();
        let (described, pinned) = describe(engine).ok_or(Reason::Faster)?;
        let stays_warm = engine.and_then(|engine| engine.allocator.config().idle_release);
        let warming = planner::warming_cost(engine, pinned);
        let route = runtime.planner().choose(options.insert(described), warming, stays_warm);
        let route = route.map_err(|reason| runtime.absence().map_or(reason, Reason::NoGpu))?;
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
