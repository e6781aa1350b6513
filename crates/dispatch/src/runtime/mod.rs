//! A set of settings, and the GPUs and measurements that go with it.

mod warm_up;

use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use ferrolane_alloc::{AllocError, Allocator, PointerError, Unavailable, lock};
use ferrolane_driver::process::ForkLocal;
use rustc_hash::FxHashMap;

use self::warm_up::WarmUp;
use crate::config::{Config, Device, MAX_THREADS, init_logging};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::planner::Planner;

/// A failed start is tried again after this long, since a full GPU may have emptied.
const RETRY_START: Duration = Duration::from_secs(5);

/// Runs models. Making one starts nothing. Clones share their GPU memory and measurements.
#[derive(Clone, Debug)]
pub struct Runtime {
    shared: Arc<Shared>,
    pub(crate) device: Device,
    pub(crate) threads: usize,
    pub(crate) assume_finite: bool,
    #[cfg(feature = "simulator")]
    pub(crate) prefers_gpu: Option<Preference>,
}

/// When a test has `auto` take the GPU, whatever the planner would say.
#[cfg(feature = "simulator")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Preference {
    AtOnce,
    OnceWarm,
}

#[derive(Debug)]
struct Shared {
    config: Config,
    allocator: Option<Allocator>,
    state: ForkLocal<State>,
}

#[derive(Debug, Default)]
struct State {
    planner: Planner,
    /// By ordinal.
    gpus: RwLock<FxHashMap<u32, Started>>,
    starting: Mutex<()>,
    warm_up: Arc<WarmUp>,
}

type Started = std::result::Result<Arc<Engine>, (Error, Instant)>;

impl Runtime {
    /// A runtime with these settings.
    pub fn new(config: Config) -> Self {
        Self::assemble(config, None)
    }

    /// A runtime that takes all its GPU memory from `allocator`, and runs on that GPU.
    pub fn with_allocator(config: Config, allocator: Allocator) -> Self {
        Self::assemble(config, Some(allocator))
    }

    fn assemble(config: Config, allocator: Option<Allocator>) -> Self {
        Self {
            device: config.device,
            threads: config.threads.clamp(1, MAX_THREADS),
            assume_finite: false,
            #[cfg(feature = "simulator")]
            prefers_gpu: None,
            shared: Arc::new(Shared { config, allocator, state: ForkLocal::new() }),
        }
    }

    /// The runtime that models use by default, set from the environment on first use.
    pub fn global() -> Result<&'static Self> {
        static GLOBAL: ForkLocal<Result<Runtime>> = ForkLocal::new();
        let make = || init_logging().and_then(|()| Config::from_env()).map(Self::new);
        GLOBAL.get_or_init(make).as_ref().map_err(Error::clone)
    }

    /// A clone that runs on `device`.
    pub fn with_device(&self, device: Device) -> Self {
        Self { device, ..self.clone() }
    }

    /// A clone that uses at most `threads` threads, from 1 to 1,024.
    pub fn with_threads(&self, threads: usize) -> Self {
        Self { threads: threads.clamp(1, MAX_THREADS), ..self.clone() }
    }

    /// The most threads that a call uses.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// A clone under which input that is not finite gives meaningless rows, and no error.
    pub fn assuming_finite(&self) -> Self {
        Self { assume_finite: true, ..self.clone() }
    }

    /// A clone under which `auto` takes the GPU whenever there is one.
    #[cfg(feature = "simulator")]
    #[doc(hidden)]
    pub fn preferring_gpu(&self) -> Self {
        Self { prefers_gpu: Some(Preference::AtOnce), ..self.clone() }
    }

    /// A clone under which `auto` always warms the GPU up, and takes it once it is warm.
    #[cfg(feature = "simulator")]
    #[doc(hidden)]
    pub fn preferring_warm_gpu(&self) -> Self {
        Self { prefers_gpu: Some(Preference::OnceWarm), ..self.clone() }
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    /// Starts the GPU if need be, and returns its allocator, or says why there is none to use.
    pub fn start_gpu(&self) -> Result<Allocator> {
        Ok(self.engine(self.ordinal())?.allocator.clone())
    }

    /// The GPU's allocator, if the GPU has been started.
    pub fn allocator(&self) -> Option<Allocator> {
        Some(self.started(self.ordinal())?.ok()?.allocator.clone())
    }

    /// Drops the models' copies on the GPUs, and gives back all unused device and pinned memory.
    pub fn trim(&self) {
        let gpus =
            self.shared.state.get().gpus.read().unwrap_or_else(PoisonError::into_inner).clone();
        gpus.into_values().flatten().for_each(|engine| engine.trim());
    }

    /// Whether a small call on host data is sure to stay on this thread's CPU.
    #[doc(hidden)]
    pub fn never_blocks(&self) -> bool {
        !matches!(self.device, Device::Gpu(_))
    }

    /// Whether a call on host data could run on a GPU. This starts nothing.
    #[doc(hidden)]
    pub fn may_use_gpu(&self) -> bool {
        match self.device {
            Device::Auto => self.absence().is_none(),
            device => device != Device::Cpu,
        }
    }

    pub(crate) fn or_global(own: &Option<Self>) -> Result<&Self> {
        own.as_ref().map_or_else(|| Self::global(), Ok)
    }

    pub(crate) fn planner(&self) -> &Planner {
        &self.shared.state.get().planner
    }

    /// Why it has no GPU, if that shows without starting CUDA.
    pub(crate) fn absence(&self) -> Option<Unavailable> {
        self.shared.allocator.is_none().then(ferrolane_alloc::Device::known_absence).flatten()
    }

    /// The GPU that host data goes to.
    pub(crate) fn ordinal(&self) -> u32 {
        match (self.device, &self.shared.allocator) {
            (Device::Gpu(ordinal), None) => ordinal,
            (_, Some(allocator)) => allocator.device().info().ordinal,
            _ => 0,
        }
    }

    /// The engine of the GPU that some input is on.
    pub(crate) fn engine_beside(&self, gpu: &ferrolane_alloc::Device) -> Result<Arc<Engine>> {
        let (found, expected) = (gpu.info().ordinal, self.ordinal());
        let is_fixed = matches!(self.device, Device::Gpu(_)) || self.shared.allocator.is_some();
        if is_fixed && found != expected {
            return Err(PointerError::OtherCard { found, expected }.into());
        }
        self.engine(found)
    }

    /// The outcome of starting a GPU, unless that has not been tried or is worth another try.
    pub(crate) fn started(&self, ordinal: u32) -> Option<Result<Arc<Engine>>> {
        let gpus = self.shared.state.get().gpus.read().unwrap_or_else(PoisonError::into_inner);
        match gpus.get(&ordinal)? {
            Ok(engine) => Some(
                engine.allocator.device().usable().map(|()| engine.clone()).map_err(Error::from),
            ),
            Err((error, when)) if is_transient(error) && when.elapsed() > RETRY_START => None,
            Err((error, _)) => Some(Err(error.clone())),
        }
    }

    pub(crate) fn engine(&self, ordinal: u32) -> Result<Arc<Engine>> {
        if let Some(outcome) = self.started(ordinal) {
            return outcome;
        }
        let state = self.shared.state.get();
        let _one_at_a_time = lock(&state.starting);
        self.started(ordinal).unwrap_or_else(|| {
            let outcome = self.start(ordinal);
            let kept = outcome.clone().map_err(|error| (error, Instant::now()));
            state.gpus.write().unwrap_or_else(PoisonError::into_inner).insert(ordinal, kept);
            outcome
        })
    }

    fn start(&self, ordinal: u32) -> Result<Arc<Engine>> {
        let Shared { config, allocator, .. } = &*self.shared;
        let allocator = match allocator {
            Some(allocator) if allocator.device().is_inherited() => {
                return Err(Unavailable::Forked.into());
            }
            Some(allocator) => allocator.clone(),
            None => {
                let gpu = ferrolane_alloc::Device::open(ordinal)
                    .inspect_err(|why| tracing::info!("no GPU: {why}"))?;
                Allocator::new(&gpu, config.allocator, &config.memory)?
            }
        };
        tracing::info!("started {}", allocator.device().info().name);
        Ok(Arc::new(Engine::new(allocator)))
    }
}

fn is_transient(error: &Error) -> bool {
    match error {
        Error::NoGpu(Unavailable::Driver(error)) | Error::Gpu(AllocError::Driver(error)) => {
            !error.is_permanent()
        }
        _ => false,
    }
}
