//! The one place that routes a fit, moves it to the GPU, falls back to the CPU, and records the call.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrolane_driver::{DeviceInfo, Kernel};

use super::Dataset;
use crate::call::{self, Call, Reason, Route};
use crate::cancellation::Cancellation;
use crate::config::Device;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::exec::gpu::{GpuSession, Rows, staged_for_upload};
use crate::exec::route::{Candidate, choose};
use crate::exec::workers::Workers;
use crate::input::Input;
use crate::planner::{self, Estimate, Fit, Kind, Options};
use crate::runtime::Runtime;

/// A fit on the CPU is planned again after this long, and then each time that its age has doubled.
const FIRST_REVIEW: Duration = Duration::from_millis(100);

/// Measures a fit for a GPU, or with `None` for one that has yet to be started.
pub type Size<'a> = &'a dyn Fn(Option<&DeviceInfo>) -> Fit;

/// A fit that has yet to be given a device.
#[derive(Clone, Copy)]
pub struct Unplaced<'a> {
    pub runtime: &'a Runtime,
    /// The name under which it is recorded.
    pub method: &'static str,
    pub weights: Option<&'a [f64]>,
    pub workers: Workers<'a>,
}

/// The device that a fit has been given, and the record of what it does there.
pub struct Placement<'a> {
    pub gpu: Option<&'a GpuSession<'a>>,
    record: RefCell<Record>,
    /// Present if the fit may move to a GPU.
    reviews: Option<&'a Reviews<'a>>,
}

/// What the passes so far have done.
struct Record {
    route: Option<Route>,
    reason: Reason,
    /// Their size, if that was not known beforehand.
    size: Option<Fit>,
}

impl Placement<'_> {
    /// Notes that a pass has taken `route`.
    pub fn ran_on(&self, route: Route) {
        let so_far = &mut self.record.borrow_mut().route;
        *so_far =
            Some(if so_far.is_none_or(|all| all == route) { route } else { Route::CpuAndGpu });
    }

    /// Replaces the reason that is recorded.
    pub fn because(&self, reason: Reason) {
        self.record.borrow_mut().reason = reason;
    }

    /// Notes the size that the fit has turned out to have, which the planner learns from.
    pub fn took(&self, size: Size<'_>) {
        self.record.borrow_mut().size = Some(size(self.gpu.map(|gpu| gpu.engine().gpu())));
    }

    /// An iterative fit calls this between its steps, with the size of those that it has `done` here
    /// and expects to be `left`. It fails if the rest should move to the GPU.
    pub fn review(&self, done: Size<'_>, left: Size<'_>) -> Result<()> {
        self.reviews.map_or(Ok(()), |reviews| reviews.review(self, done, left))
    }
}

impl Unplaced<'_> {
    /// Runs `fit` on the device that suits `x`. It has no `size` if only the CPU has its method.
    ///
    /// Under `auto`, `fit` is called again if it moves to the GPU, and again if the GPU fails. It may
    /// carry on from where it was.
    pub fn run<T>(
        &self,
        x: &Input<'_>,
        size: Option<Size<'_>>,
        mut fit: impl FnMut(&Dataset<'_>) -> Result<T>,
    ) -> Result<T> {
        let began = Instant::now();
        match (x, size) {
            (Input::Device(x), _) => {
                let (gpu, x) = GpuSession::beside(self.runtime, x, self.workers)?;
                size.inspect(|size| self.compile(&gpu, size));
                self.run_at(Rows::Gpu(x), Some(&gpu), Reason::InputOnGpu, began, fit)
            }
            (Input::Host(x), None) => {
                self.run_at(Rows::Host(*x), None, Reason::CpuOnly, began, fit)
            }
            (Input::Host(x), Some(size)) => {
                let fit = |placement: &Placement<'_>| fit(&self.dataset(Rows::Host(*x), placement));
                self.run_from_host(x.rows(), size, began, fit)
            }
        }
    }

    /// The same for any `rows` in host memory, which `fit` itself sends to a GPU that it is given.
    pub fn run_from_host<T>(
        &self,
        rows: usize,
        size: Size<'_>,
        began: Instant,
        mut fit: impl FnMut(&Placement<'_>) -> Result<T>,
    ) -> Result<T> {
        let Self { runtime, workers, .. } = *self;
        let planned = PlannedFit::new(runtime, size, None);
        let choice = choose(runtime, &planned, workers.cancellation)?;
        let (mut reason, mut learns_from) = (choice.reason, choice.options.map(|_| size));

        let engine = match choice.engine {
            Some(engine) => engine,
            None => {
                let may_move =
                    planned.can_move() && runtime.device == Device::Auto && runtime.may_use_gpu();
                let reviews = Reviews::new(runtime, workers.cancellation, &reason);
                let outcome =
                    self.attempt(None, may_move.then_some(&reviews), reason, learns_from, &mut fit);
                let Some(engine) = reviews.moves_to.take() else {
                    return self.finish(rows, began, outcome?);
                };
                tracing::info!("{} moves to the GPU", self.method);
                (reason, learns_from) = (Reason::Faster, None);
                engine
            }
        };
        let outcome = GpuSession::new(engine, workers).and_then(|gpu| {
            self.compile(&gpu, size);
            self.attempt(Some(&gpu), None, reason, learns_from, &mut fit)
        });
        match outcome {
            Err(Error::Gpu(error)) if runtime.device == Device::Auto => {
                tracing::info!("{} falls back to the CPU: {error}", self.method);
                let outcome = self.attempt(None, None, Reason::GpuFailed(error), None, fit);
                self.finish(rows, began, outcome?)
            }
            outcome => self.finish(rows, began, outcome?),
        }
    }

    /// Runs `fit` on rows that have been placed, and records the call.
    pub fn run_at<T>(
        &self,
        x: Rows<'_>,
        gpu: Option<&GpuSession<'_>>,
        reason: Reason,
        began: Instant,
        fit: impl FnOnce(&Dataset<'_>) -> Result<T>,
    ) -> Result<T> {
        let fit = |placement: &Placement<'_>| fit(&self.dataset(x, placement));
        self.finish(x.shape().0, began, self.attempt(gpu, None, reason, None, fit)?)
    }

    fn dataset<'a>(&'a self, x: Rows<'a>, placement: &'a Placement<'a>) -> Dataset<'a> {
        let (Self { weights, workers, .. }, simd) = (*self, self.runtime.config().simd);
        Dataset { x, weights, gpu: placement.gpu, workers, simd, placement }
    }

    fn compile(&self, gpu: &GpuSession<'_>, size: Size<'_>) {
        gpu.engine().load(size(Some(gpu.engine().gpu())).kernels, self.runtime.threads);
    }

    /// Runs `fit` on one device. The planner learns from its time, if it has a `planned` size.
    fn attempt<T>(
        &self,
        gpu: Option<&GpuSession<'_>>,
        reviews: Option<&Reviews<'_>>,
        reason: Reason,
        planned: Option<Size<'_>>,
        fit: impl FnOnce(&Placement<'_>) -> Result<T>,
    ) -> Result<(T, Record)> {
        let (runtime, engine) = (self.runtime, gpu.map(GpuSession::engine));
        let (began, setups) = (Instant::now(), engine.map(Engine::setups));
        let record = RefCell::new(Record { route: None, reason, size: None });
        let placement = Placement { gpu, record, reviews };
        let (result, mut record) = (fit(&placement)?, placement.record.into_inner());
        let is_typical = setups == engine.map(Engine::setups) && !runtime.is_warming_up();
        if let (Some(planned), Some(route), true) = (planned, record.route, is_typical) {
            let size = record.size.take().unwrap_or_else(|| planned(engine.map(Engine::gpu)));
            let cpu = size.on_cpu(runtime.threads, runtime.config().simd);
            runtime.planner().learn(&options(runtime, cpu, &size, engine), route, began.elapsed());
        }
        Ok((result, record))
    }

    fn finish<T>(&self, rows: usize, began: Instant, (result, record): (T, Record)) -> Result<T> {
        let (method, route) = (self.method, record.route.unwrap_or(Route::Cpu));
        call::record(Call { method, rows, route, reason: record.reason, elapsed: began.elapsed() });
        Ok(result)
    }
}

fn options(runtime: &Runtime, cpu: Estimate, size: &Fit, engine: Option<&Engine>) -> Options {
    Options { cpu, gpu: size.on_gpu(runtime.threads, engine), spare: 0.0, shape: None }
}

/// A fit, or the rest of one, as the planner sees it.
struct PlannedFit<'a> {
    runtime: &'a Runtime,
    size: Size<'a>,
    cpu: Estimate,
    kind: Kind,
}

impl<'a> PlannedFit<'a> {
    /// `pace` is the share of its estimated time that the CPU has taken so far.
    fn new(runtime: &'a Runtime, size: Size<'a>, pace: Option<f64>) -> Self {
        let fit = size(None);
        let cpu = fit.on_cpu(runtime.threads, runtime.config().simd);
        Self { runtime, size, cpu: pace.map_or(cpu, |pace| cpu.at_pace(pace)), kind: fit.kind }
    }
}

impl Candidate for PlannedFit<'_> {
    fn is_small(&self) -> bool {
        planner::is_small(self.cpu)
    }

    fn options(&self, engine: Option<&Engine>) -> Option<(Options, usize)> {
        let size = (self.size)(engine.map(Engine::gpu));
        let staged = self.kind.is_staged().then_some(size.uploaded as usize);
        let pinned = staged.map_or(0, |bytes| staged_for_upload(bytes, self.runtime.threads));
        Some((options(self.runtime, self.cpu, &size, engine), pinned))
    }

    fn kernels(&self, gpu: &DeviceInfo) -> Vec<Kernel> {
        (self.size)(Some(gpu)).kernels
    }

    fn can_move(&self) -> bool {
        matches!(self.kind, Kind::IterativeFit | Kind::GradientFit | Kind::SparseFit)
    }
}

/// When a fit on the CPU is to be planned again, and the outcome.
struct Reviews<'a> {
    runtime: &'a Runtime,
    cancellation: &'a Cancellation<'a>,
    began: Instant,
    /// The fit's age at the next review, or `None` if that is at the end of the warm-up.
    due: Cell<Option<Duration>>,
    moves_to: Cell<Option<Arc<Engine>>>,
}

impl<'a> Reviews<'a> {
    fn new(runtime: &'a Runtime, cancellation: &'a Cancellation<'a>, reason: &Reason) -> Self {
        let due = Cell::new((*reason != Reason::GpuStarting).then_some(FIRST_REVIEW));
        Self { runtime, cancellation, began: Instant::now(), due, moves_to: Cell::new(None) }
    }

    fn review(&self, placement: &Placement<'_>, done: Size<'_>, left: Size<'_>) -> Result<()> {
        let (runtime, age) = (self.runtime, self.began.elapsed());
        if self.due.get().map_or_else(|| runtime.is_warming_up(), |due| age < due) {
            return Ok(());
        }
        let pace =
            age.as_secs_f64() / done(None).on_cpu(runtime.threads, runtime.config().simd).seconds;
        let choice =
            choose(runtime, &PlannedFit::new(runtime, left, Some(pace)), self.cancellation)?;
        self.due.set((choice.reason != Reason::GpuStarting).then_some(2 * age));
        placement.because(choice.reason);
        let moves = choice.engine.is_some();
        self.moves_to.set(choice.engine);
        // The error only unwinds the solver. `Unplaced::run_from_host` then finds the engine in `moves_to`.
        if moves { Err(Error::Interrupted) } else { Ok(()) }
    }
}
