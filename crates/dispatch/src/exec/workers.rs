//! Sharing the tasks of a fit among threads, so that no bit of a result depends on how many.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ferrolane_alloc::lock;
use ferrolane_kernels::NoMemory;
use ferrolane_kernels::cpu::threads;
use ferrolane_linalg::{Failure, Parallelism, reserve_workspace, with_workspace};

use crate::cancellation::Cancellation;
use crate::error::Result;

/// A thread that waits for others yields for this long, and then sleeps in steps of it.
const PATIENCE: Duration = Duration::from_millis(2);

/// The threads that a fit may use, and the caller that may stop them.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    pub threads: usize,
    pub cancellation: &'a Cancellation<'a>,
    /// Whether the tasks call faer, which needs a workspace on each thread.
    uses_faer: bool,
}

impl<'a> Workers<'a> {
    pub fn new(threads: usize, cancellation: &'a Cancellation<'a>) -> Self {
        Self { threads, cancellation, uses_faer: false }
    }

    /// Runs `work` with workers whose tasks may call faer. A thread that cannot allocate faer's buffer
    /// takes no task.
    pub fn for_linear_algebra<T>(
        threads: usize,
        cancellation: &'a Cancellation<'a>,
        work: impl FnOnce(Self) -> Result<T>,
    ) -> Result<T> {
        with_workspace(|| work(Self { threads, cancellation, uses_faer: true }))
    }

    /// Calls `job` with each item.
    pub fn each<I: ExactSizeIterator + Send>(
        &self,
        items: I,
        job: impl Fn(I::Item) + Sync,
    ) -> Result<()> {
        let total = items.len();
        let (workers, left) = (self.threads.min(total), AtomicUsize::new(total));
        let items = Mutex::new(items);
        let next = || self.cancellation.check().ok().and_then(|()| lock(&items).next());
        threads::run(workers, &|worker| {
            if self.uses_faer && reserve_workspace().is_err() {
                return;
            }
            while let Some(item) = next() {
                let _counted = Finished(&left, self.cancellation);
                job(item);
                self.cancellation.count(None, total + 1 - left.load(Relaxed), total);
            }
            // The caller's thread keeps watch while the others finish.
            self.wait_while(|| worker == 0 && left.load(Relaxed) > 0);
        });
        self.cancellation.check()
    }

    /// Makes a result for each of `count` tasks, and gives them to `take` in the tasks' order.
    pub fn in_order<T: Send>(
        &self,
        count: usize,
        make: impl Fn(usize) -> T + Sync,
        take: impl FnMut(usize, T) + Send,
    ) -> Result<()> {
        let (state, taken) = (Mutex::new((BTreeMap::new(), take)), AtomicUsize::new(0));
        self.each(0..count, |task| {
            // One slow thread must not let the others' results pile up.
            self.wait_while(|| task >= taken.load(Relaxed) + 4 * self.threads);
            let result = make(task);
            let (waiting, take) = &mut *lock(&state);
            waiting.insert(task, result);
            while let Some(result) = waiting.remove(&taken.load(Relaxed)) {
                take(taken.fetch_add(1, Relaxed), result);
            }
        })
    }

    /// [`each`](Self::each) for jobs that allocate. After one has failed, the rest are skipped.
    pub fn try_each<I: ExactSizeIterator + Send>(
        &self,
        items: I,
        job: impl Fn(I::Item) -> Result<(), NoMemory> + Sync,
    ) -> Result<()> {
        let failure = OnceLock::new();
        self.each(items, |item| _ = unless_failed(&failure, || job(item)))?;
        failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
    }

    /// [`in_order`](Self::in_order) for tasks that allocate.
    pub fn try_in_order<T: Send>(
        &self,
        count: usize,
        make: impl Fn(usize) -> Result<T, NoMemory> + Sync,
        mut take: impl FnMut(usize, T) + Send,
    ) -> Result<()> {
        let failure = OnceLock::new();
        self.in_order(
            count,
            |task| unless_failed(&failure, || make(task)),
            |task, made| made.into_iter().for_each(|made| take(task, made)),
        )?;
        failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Runs a step on matrices that it owns, so that a stopped fit need not wait for it.
    pub fn dense<T: Send + 'static>(
        &self,
        multiply_adds: f64,
        step: impl FnOnce(Parallelism<'_>) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T> {
        let threads = self.threads;
        let work = move |should_continue: &(dyn Fn() -> bool + Sync)| {
            with_workspace(|| step(Parallelism { threads, run: threads::run, should_continue }))
        };
        Ok(self.cancellation.run_detachable(multiply_adds, work)??)
    }

    fn wait_while(&self, is_busy: impl Fn() -> bool) {
        let start = Instant::now();
        while is_busy() && self.cancellation.check().is_ok() {
            if start.elapsed() < PATIENCE {
                std::thread::yield_now()
            } else {
                std::thread::sleep(PATIENCE)
            }
        }
    }
}

/// Runs `task` if none has failed yet, and keeps its error.
fn unless_failed<T>(
    failure: &OnceLock<NoMemory>,
    task: impl FnOnce() -> Result<T, NoMemory>,
) -> Option<T> {
    failure.get().is_none().then(task)?.map_err(|error| failure.set(error)).ok()
}

/// Counts a task as over however it ends. A panic stops the others, which might wait for it.
struct Finished<'a>(&'a AtomicUsize, &'a Cancellation<'a>);

impl Drop for Finished<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.1.stop();
        }
        self.0.fetch_sub(1, Relaxed);
    }
}
