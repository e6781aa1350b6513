//! Where a call on host data runs: by the device setting, or under `auto` by the planner.

use std::sync::Arc;

use ferrolane_driver::{DeviceInfo, Kernel};

use crate::call::{Reason, Route};
use crate::cancellation::Cancellation;
use crate::config::Device;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::planner::{self, Options};
use crate::runtime::Runtime;

/// A call that cannot move waits for the GPU to warm up if that would save it this many seconds.
const WORTH_WAITING: f64 = 1.5;

/// Where a call on host data runs, and why.
pub struct Choice {
    /// Present unless the route is the CPU.
    pub engine: Option<Arc<Engine>>,
    pub route: Route,
    pub reason: Reason,
    /// What the planner chose among, if it was asked.
    pub options: Option<Options>,
}

/// What the planner needs to know of a call.
pub trait Candidate {
    /// Whether the CPU is done before a GPU could begin.
    fn is_small(&self) -> bool;

    /// Its time on each route, and the pinned memory that the GPU would need. `engine` is absent
    /// until the GPU has been started. `None` if no GPU can win.
    fn options(&self, engine: Option<&Engine>) -> Option<(Options, usize)>;

    /// The kernels that are worth compiling ahead.
    fn kernels(&self, gpu: &DeviceInfo) -> Vec<Kernel>;

    /// Whether it can begin on the CPU, and move to the GPU later.
    fn can_move(&self) -> bool;
}

pub fn choose(
    runtime: &Runtime,
    call: &impl Candidate,
    cancellation: &Cancellation<'_>,
) -> Result<Choice> {
    let mut options = None;
    let on_gpu = match runtime.device {
        Device::Cpu => Err(Reason::Requested),
        Device::Gpu(_) => Ok((runtime.engine(runtime.ordinal())?, Route::Gpu, Reason::Requested)),
        Device::Auto => plan(runtime, call, cancellation, &mut options)
            .map(|(engine, route)| (engine, route, Reason::Faster)),
    };
    Ok(match on_gpu {
        Ok((engine, route, reason)) => Choice { engine: Some(engine), route, reason, options },
        Err(reason) => Choice { engine: None, route: Route::Cpu, reason, options },
    })
}

/// A route that uses a warm GPU, or why not. A cold GPU is warmed up in two stages, since only
/// starting it shows which kind it is. The planner decides afresh after each.
fn plan(
    runtime: &Runtime,
    call: &impl Candidate,
    cancellation: &Cancellation<'_>,
    chosen_among: &mut Option<Options>,
) -> std::result::Result<(Arc<Engine>, Route), Reason> {
    #[cfg(feature = "simulator")]
    let preference = runtime.prefers_gpu.map(|when| when == crate::runtime::Preference::AtOnce);
    #[cfg(not(feature = "simulator"))]
    let preference: Option<bool> = None;
    match preference {
        Some(true) => return Ok((runtime.engine(runtime.ordinal()).map_err(why_not)?, Route::Gpu)),
        None if call.is_small() => return Err(Reason::Small),
        _ => {}
    }
    // One round may find another call's warm-up running, two start the stages, and the last is warm.
    for _ in 0..4 {
        let is_warming_up = runtime.is_warming_up();
        let engine = runtime.started(runtime.ordinal()).transpose().map_err(why_not)?;
        let (options, pinned) = call.options(engine.as_deref()).ok_or(Reason::Faster)?;
        let options = &*chosen_among.insert(options);
        let decide = || {
            let stays_warm =
                engine.as_ref().and_then(|engine| engine.allocator.config().idle_release);
            let warming = planner::warming_cost(engine.as_deref(), pinned);
            let route = runtime.planner().choose(options, warming, stays_warm);
            route.map_err(|reason| runtime.absence().map_or(reason, Reason::NoGpu))
        };
        match &engine {
            None if is_warming_up && runtime.planner().saving(options) <= 0.0 => {
                return Err(Reason::Faster);
            }
            None if is_warming_up => {}
            None => preference
                .map_or_else(decide, |_| Ok(Route::Gpu))
                .map(|_| runtime.start_in_background())?,
            Some(engine) => {
                let route = preference.map_or_else(decide, |_| Ok(Route::Gpu))?;
                match engine.missing(call.kernels(engine.gpu())) {
                    missing if missing.is_empty() => return Ok((engine.clone(), route)),
                    missing => runtime.load_in_background(engine, missing),
                }
            }
        }
        let waits = !call.can_move() && runtime.planner().saving(options) >= WORTH_WAITING;
        runtime.await_warm_up(|| waits && cancellation.check().is_ok());
        if runtime.is_warming_up() {
            break;
        }
    }
    // A driver is tried even where none shows, but that is no reason to promise a GPU.
    let has_started = matches!(runtime.started(runtime.ordinal()), Some(Ok(_)));
    Err(runtime.absence().filter(|_| !has_started).map_or(Reason::GpuStarting, Reason::NoGpu))
}

fn why_not(error: Error) -> Reason {
    match error {
        Error::NoGpu(why) => Reason::NoGpu(why),
        Error::Gpu(error) => Reason::GpuFailed(error),
        other => unreachable!("starting a GPU does not fail with {other:?}"),
    }
}
