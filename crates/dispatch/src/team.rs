//! Sharing the tasks of a fit among threads, so that no bit of a result depends on how many.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferrolane_alloc::lock;
use ferrolane_kernels::threads;

use crate::error::Result;
use crate::watch::Watch;

/// A thread that waits for others yields for this long, and then sleeps in steps of it.
const PATIENCE: Duration = Duration::from_millis(2);

/// The threads that a fit may use, and the caller that may stop them.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    pub threads: usize,
    pub watch: &'a Watch<'a>,
}

impl Team<'_> {
    /// Calls `job` with each item.
    pub fn each<I: ExactSizeIterator + Send>(
        &self,
        items: I,
        job: impl Fn(I::Item) + Sync,
    ) -> Result<()> {
        let (workers, left) = (self.threads.min(items.len()), AtomicUsize::new(items.len()));
        let items = Mutex::new(items);
        let next = || self.watch.check().ok().and_then(|()| lock(&items).next());
        threads::run(workers, &|worker| {
            while let Some(item) = next() {
                let _counted = Finished(&left, self.watch);
                job(item);
            }
            // The caller's thread keeps watch while the others finish.
            self.wait_while(|| worker == 0 && left.load(Relaxed) > 0);
        });
        self.watch.check()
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

    fn wait_while(&self, is_busy: impl Fn() -> bool) {
        let start = Instant::now();
        while is_busy() && self.watch.check().is_ok() {
            if start.elapsed() < PATIENCE {
                std::thread::yield_now()
            } else {
                std::thread::sleep(PATIENCE)
            }
        }
    }
}

/// Counts a task as over however it ends. A panic stops the others, which might wait for it.
struct Finished<'a>(&'a AtomicUsize, &'a Watch<'a>);

impl Drop for Finished<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.1.stop();
        }
        self.0.fetch_sub(1, Relaxed);
    }
}
