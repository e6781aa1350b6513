//! Helper threads for the calls that are worth sharing out.
//!
//! A call never waits for another. Calls that overlap get pools of their own, up to a limit, and a
//! call that finishes before one of its helpers has started leaves that helper behind. Rayon's
//! global pool hangs in a forked child, whose workers are gone, so these pools are made afresh there.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use ferrolane_driver::process::{ForkLocal, lock};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::NoMemory;

/// How long the caller spins for the last helper. Sleeping instead adds a wake-up to the call.
const SPIN: Duration = Duration::from_micros(200);

/// More pools let more calls have helpers at once, but past a few they only fight over the cores.
const MAX_POOLS: usize = 4;

type Job<'a> = dyn Fn(usize) + Sync + 'a;

/// Calls `job(0)` on this thread, and `job(1..workers)` on the helpers that start before that
/// returns. It waits for all the calls that have started.
///
/// Only `job(0)` is sure to run, so jobs should claim their work from a shared counter.
pub fn run(workers: usize, job: &Job<'_>) {
    let Some(pool) = (workers > 1).then(|| least_busy_pool(workers - 1)).flatten() else {
        return job(0);
    };
    // SAFETY: helpers use the job only while they hold the read lock. `Withdraw` takes the write
    // lock and removes the job before this function returns or unwinds.
    let erased = unsafe { std::mem::transmute::<&Job<'_>, &'static Job<'static>>(job) };
    let offer =
        Arc::new(Offer { workers, job: RwLock::new(Some(erased)), panic: Mutex::new(None) });
    {
        let _withdraw = Withdraw(&offer);
        offer.helpers_woken_by(0).for_each(|help| pool.spawn(help));
        job(0);
    }
    if let Some(payload) = lock(&offer.panic).take() {
        resume_unwind(payload);
    }
}

/// A job that helpers may join until its caller withdraws it.
struct Offer {
    workers: usize,
    job: RwLock<Option<&'static Job<'static>>>,
    /// The panic of a helper, which the caller raises again.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Offer {
    /// Each worker wakes two more, since waking a thread costs the waker microseconds.
    fn helpers_woken_by(
        self: &Arc<Self>,
        worker: usize,
    ) -> impl Iterator<Item = impl FnOnce() + Send + 'static> {
        (2 * worker + 1..self.workers).take(2).map(|helper| {
            let offer = self.clone();
            move || offer.help(helper)
        })
    }

    fn help(self: Arc<Self>, helper: usize) {
        let Ok(offered) = self.job.try_read() else { return };
        let Some(job) = *offered else { return };
        // From a pool's thread, `spawn` stays in that pool.
        self.helpers_woken_by(helper).for_each(rayon::spawn);
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(helper))) {
            *lock(&self.panic) = Some(payload);
        }
    }
}

/// When it is dropped, it waits for the helpers that have joined a job, and turns later ones away.
struct Withdraw<'a>(&'a Offer);

impl Drop for Withdraw<'_> {
    fn drop(&mut self) {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            if let Ok(mut job) = self.0.job.try_write() {
                *job = None;
                return;
            }
            std::hint::spin_loop();
        }
        *self.0.job.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// A pool of at least `threads` threads, or `None` if there is none and none can be started.
fn least_busy_pool(threads: usize) -> Option<Arc<ThreadPool>> {
    static POOLS: ForkLocal<Mutex<Vec<Arc<ThreadPool>>>> = ForkLocal::new();
    let mut pools = lock(POOLS.get());
    // A pool that is too small ends when its calls have.
    pools.retain(|pool| pool.current_num_threads() >= threads);
    // Each call in a pool holds one reference to it, and the list holds another.
    let is_busy = |pool: &Arc<ThreadPool>| Arc::strong_count(pool) > 1;
    if pools.len() < MAX_POOLS
        && pools.iter().all(is_busy)
        && NoMemory::check_for_threads(threads).is_ok()
    {
        let builder =
            ThreadPoolBuilder::new().num_threads(threads).thread_name(|i| format!("ferrolane-{i}"));
        pools.extend(builder.build().map(Arc::new));
    }
    pools.iter().min_by_key(|pool| Arc::strong_count(pool)).cloned()
}

/// Calls `job` with each item, on up to `workers` threads.
pub fn each<I: Iterator + Send>(workers: usize, items: I, job: impl Fn(I::Item) + Sync) {
    let items = Mutex::new(items);
    let next = || lock(&items).next();
    run(workers, &|_| std::iter::from_fn(next).for_each(&job));
}
