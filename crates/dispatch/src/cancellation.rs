//! Telling the caller how a long call is going, and stopping it if they say so.

use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ferrolane_alloc::lock;

use ferrolane_kernels::NoMemory;

use crate::error::{Error, Result};

/// The time between reports of [`Progress::Working`].
const PULSE: Duration = Duration::from_millis(50);

/// Work that cannot be stopped goes to a thread of its own from this many multiply-adds.
const LONG_WORK: f64 = 2e9;

/// What a fit has just done.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress {
    /// Part of a step.
    Working,
    /// A run of KMeans has its starting centres.
    #[non_exhaustive]
    Started {
        /// The run, from 0.
        run: usize,
    },
    /// An iteration of KMeans has labelled the rows.
    #[non_exhaustive]
    Iteration {
        /// The iteration within its run, from 0.
        iteration: usize,
        /// Measured only for Python's `verbose`, since it costs a pass.
        #[doc(hidden)]
        inertia: Option<f64>,
    },
    /// A run of KMeans has ended before `max_iter`.
    #[non_exhaustive]
    Converged {
        /// Its last iteration.
        iteration: usize,
        /// The centres' total squared move and its limit, or `None` if no label changed.
        shift: Option<(f64, f64)>,
    },
    /// k-means++ has chosen another tenth or more of a run's starting centres.
    #[non_exhaustive]
    Seeded {
        /// The centres so far.
        centers: usize,
        /// The centres that it will choose.
        total: usize,
    },
}

/// How far a fit is through its current stage, for a progress bar.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// What is counted. `None` is the parts of a pass over the rows.
    pub stage: Option<&'static str>,
    /// The count so far.
    pub done: usize,
    /// The most that it will reach, or 0 before the first stage.
    pub total: usize,
}

type Callback<'a> = &'a (dyn Fn(Progress) -> ControlFlow<()> + Sync);

/// A call's link to its caller. Any thread may look at it, but only the caller's own runs the
/// callback. The default has none, and never stops.
#[derive(Default)]
pub struct Cancellation<'a> {
    caller: Option<(ThreadId, Callback<'a>, Mutex<Instant>)>,
    stopped: AtomicBool,
    meter: Option<&'a Mutex<Meter>>,
}

impl<'a> Cancellation<'a> {
    /// For a call on this thread.
    pub fn new(callback: Callback<'a>) -> Self {
        let caller = (thread::current().id(), callback, Mutex::new(Instant::now()));
        Self { caller: Some(caller), stopped: AtomicBool::new(false), meter: None }
    }

    /// Keeps `meter` up to date too.
    pub fn with_meter(self, meter: &'a Mutex<Meter>) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// Sets the meter. Once a solver has named a stage, its passes no longer count.
    pub(crate) fn count(&self, stage: Option<&'static str>, done: usize, total: usize) {
        if let Some(mut meter) =
            self.meter.map(lock).filter(|meter| stage.is_some() || meter.stage.is_none())
        {
            *meter = Meter { stage, done, total };
        }
    }

    pub(crate) fn report(&self, progress: Progress) -> Result<()> {
        if let Some((_, callback, last)) =
            self.caller.as_ref().filter(|(id, ..)| *id == thread::current().id())
        {
            let mut last = lock(last);
            let is_due = progress != Progress::Working || last.elapsed() >= PULSE;
            if is_due && !self.stopped.load(Relaxed) {
                self.stopped.fetch_or(callback(progress).is_break(), Relaxed);
                *last = Instant::now();
            }
        }
        if self.stopped.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    /// Fails from the moment that the caller has asked to stop.
    pub(crate) fn check(&self) -> Result<()> {
        self.report(Progress::Working)
    }

    /// Runs `work`, parts of which cannot be stopped. If it is long it gets a thread of its own, which
    /// a stopped call leaves behind. Its argument returns false from then on.
    pub(crate) fn run_detachable<T: Send + 'static>(
        &self,
        multiply_adds: f64,
        work: impl FnOnce(&(dyn Fn() -> bool + Sync)) -> T + Send + 'static,
    ) -> Result<T> {
        self.check()?;
        if self.caller.is_none()
            || multiply_adds < LONG_WORK
            || NoMemory::check_for_threads(1).is_err()
        {
            return Ok(work(&|| true));
        }
        let (work, is_wanted) = (Arc::new(Mutex::new(Some(work))), Arc::new(AtomicBool::new(true)));
        let (sender, receiver) = mpsc::channel();
        let (their_work, their_flag) = (work.clone(), is_wanted.clone());
        let spawned = thread::Builder::new().name("ferrolane-solve".into()).spawn(move || {
            let work = lock(&their_work).take();
            _ = sender.send(work.map(|work| work(&|| their_flag.load(Relaxed))));
        });
        let Ok(thread) = spawned else {
            let work = lock(&work).take().expect("a thread that did not start took nothing");
            return Ok(work(&|| true));
        };
        loop {
            match receiver.recv_timeout(PULSE) {
                Ok(Some(result)) => return Ok(result),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    self.check().inspect_err(|_| is_wanted.store(false, Relaxed))?;
                }
                _ => resume_unwind(thread.join().expect_err("only a panic sends no result")),
            }
        }
    }
}
