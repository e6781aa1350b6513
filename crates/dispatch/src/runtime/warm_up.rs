//! Starting CUDA and compiling kernels on a thread of their own, while the CPU gets on with the work.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use ferrolane_driver::Kernel;
use ferrolane_driver::process::{ExitGuard, Generation};

use super::Runtime;
use crate::engine::{Engine, load_kernels};

/// How often a thread that waits for a warm-up looks at it.
const POLL: Duration = Duration::from_millis(1);

/// A runtime has at most one warm-up at a time.
#[derive(Debug, Default)]
pub struct WarmUp {
    is_running: AtomicBool,
    is_abandoned: AtomicBool,
}

/// Marks a warm-up as over, however its thread ends, and even if that never starts.
struct Running(Arc<WarmUp>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.is_running.store(false, SeqCst);
    }
}

/// Ends a warm-up when the thread that asked for it ends. For the main thread that is before the
/// handlers with which the driver tears itself down, which no call may overlap.
struct Owned(Arc<WarmUp>, Generation);

impl Drop for Owned {
    fn drop(&mut self) {
        let Self(warm_up, generation) = self;
        warm_up.is_abandoned.store(true, SeqCst);
        while warm_up.is_running.load(SeqCst) && !generation.is_inherited() {
            std::thread::sleep(POLL);
        }
    }
}

thread_local!(static OWNED: RefCell<Vec<Owned>> = const { RefCell::new(Vec::new()) });

impl Runtime {
    /// Whether a warm-up has yet to end.
    #[doc(hidden)]
    pub fn is_warming_up(&self) -> bool {
        self.shared.state.get().warm_up.is_running.load(SeqCst)
    }

    /// Waits for that, unless `should_continue` says not to.
    pub(crate) fn await_warm_up(&self, should_continue: impl Fn() -> bool) {
        while self.is_warming_up() && should_continue() {
            std::thread::sleep(POLL);
        }
    }

    /// Starts the GPU in the background. With an allocator that was given, there is nothing to wait for.
    pub(crate) fn start_in_background(&self) {
        let runtime = self.clone();
        match self.shared.allocator {
            Some(_) => _ = self.engine(self.ordinal()),
            None => self.in_background(move |_| _ = runtime.engine(runtime.ordinal())),
        }
    }

    /// Compiles `kernels` in the background.
    pub(crate) fn load_in_background(&self, engine: &Engine, kernels: Vec<Kernel>) {
        let (gpu, threads) = (engine.allocator.device().clone(), self.threads);
        self.in_background(move |is_wanted| load_kernels(&gpu, &kernels, threads, is_wanted));
    }

    fn in_background(&self, work: impl FnOnce(&(dyn Fn() -> bool + Sync)) + Send + 'static) {
        let warm_up = &self.shared.state.get().warm_up;
        let own = |owned: &RefCell<Vec<Owned>>| {
            let mut owned = owned.borrow_mut();
            if !owned.iter().any(|each| Arc::ptr_eq(&each.0, warm_up)) {
                // Those of runtimes that are gone are over.
                owned.retain(|each| Arc::strong_count(&each.0) > 1);
                owned.push(Owned(warm_up.clone(), Generation::current()));
            }
        };
        if OWNED.try_with(own).is_err() || warm_up.is_running.swap(true, SeqCst) {
            return;
        }
        warm_up.is_abandoned.store(false, SeqCst);
        let running = Running(warm_up.clone());
        _ = std::thread::Builder::new().name("ferrolane-start".into()).spawn(move || {
            if let Some(_guard) = ExitGuard::acquire() {
                work(&|| !running.0.is_abandoned.load(SeqCst));
            }
            drop(running);
        });
    }
}
