//! Worker threads that survive a fork.
//!
//! Rayon's global pool hangs in a forked child, whose workers are gone. This one is made afresh there.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use ferrolane_driver::process::ForkLocal;
use rayon::{Scope, ThreadPool, ThreadPoolBuilder};

/// How long the caller spins for the last helper. Sleeping instead adds a wake-up to the call.
const SPIN: Duration = Duration::from_micros(200);

type Job<'a> = dyn Fn(usize) + Sync + 'a;

/// Calls `job(0)` on this thread, and `job(1..workers)` on helpers, and waits for all.
///
/// If no thread can be started only `job(0)` runs, so jobs should claim work from a shared counter.
pub fn run(workers: usize, job: &Job<'_>) {
    let Some(pool) = (workers > 1).then(|| helpers(workers - 1)).flatten() else { return job(0) };
    let team = Team { workers, job, running: AtomicUsize::new(workers) };
    pool.in_place_scope(|scope| {
        team.work(scope, 0);
        let start = Instant::now();
        while team.running.load(Relaxed) > 0 && start.elapsed() < SPIN {
            std::hint::spin_loop();
        }
    });
}

struct Team<'a> {
    workers: usize,
    job: &'a Job<'a>,
    running: AtomicUsize,
}

impl Team<'_> {
    /// Each worker wakes two more, since waking a thread costs the waker microseconds.
    fn work<'s>(&'s self, scope: &Scope<'s>, index: usize) {
        for child in (2 * index + 1..self.workers).take(2) {
            scope.spawn(move |scope| self.work(scope, child));
        }
        (self.job)(index);
        self.running.fetch_sub(1, Relaxed);
    }
}

/// A pool of at least `count` threads. A smaller one is replaced, and ends when its calls have.
fn helpers(count: usize) -> Option<Arc<ThreadPool>> {
    static POOL: ForkLocal<RwLock<Option<Arc<ThreadPool>>>> = ForkLocal::new();
    let is_enough = |pool: &Arc<ThreadPool>| pool.current_num_threads() >= count;
    let current = POOL.get().read().unwrap_or_else(PoisonError::into_inner).clone();
    current.filter(is_enough).or_else(|| {
        let mut pool = POOL.get().write().unwrap_or_else(PoisonError::into_inner);
        if !pool.as_ref().is_some_and(is_enough) {
            let builder = ThreadPoolBuilder::new()
                .num_threads(count)
                .thread_name(|i| format!("ferrolane-{i}"));
            *pool = builder.build().ok().map(Arc::new).or(pool.take());
        }
        pool.clone()
    })
}
