//! Forks and exit.
//!
//! A forked child inherits locks that no thread will release, and a CUDA context that it must not
//! use. State that holds either is stamped with a [`Generation`], or lives in a [`ForkLocal`].

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

static FORKS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static EXIT_GUARDS: AtomicUsize = AtomicUsize::new(0);

/// How long exit waits for background work that is inside the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Identifies this process among its forked ancestors, without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// This process's generation.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
            EXIT_GUARDS.store(0, Relaxed);
        }
        // Not a `Once`, which a fork could leave running for ever. Registering twice is harmless.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Acquire) {
            // SAFETY: the handler only touches atomics, which is async-signal-safe.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            WATCHING.store(true, Release);
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether this stamp was taken in an ancestor.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// A lazily made value that a forked child makes afresh, leaking the one that it inherited.
#[derive(Debug)]
pub struct ForkLocal<T> {
    slot: AtomicPtr<(Generation, T)>,
    shared_between_threads: PhantomData<std::sync::RwLock<T>>,
}

impl<T> ForkLocal<T> {
    /// An empty cell.
    pub const fn new() -> Self {
        Self { slot: AtomicPtr::new(null_mut()), shared_between_threads: PhantomData }
    }

    /// This process's value. Threads that race may each call `make`; one result is kept.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try_init(|| Ok::<_, std::convert::Infallible>(make()));
        value
    }

    /// Whether the value was made in an ancestor, and not yet made afresh.
    pub fn is_inherited(&self) -> bool {
        // SAFETY: a published pointer came from a `Box`, and is freed only through `&mut self`.
        unsafe { self.slot.load(Acquire).as_ref() }
            .is_some_and(|(generation, _)| generation.is_inherited())
    }

    /// This process's value, if it has been made.
    pub fn peek(&self) -> Option<&T> {
        self.get_or_try_init(|| Err(())).ok()
    }

    /// As [`get_or_init`](Self::get_or_init). A failure is not kept.
    pub fn get_or_try_init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let seen = self.slot.load(Acquire);
        // SAFETY: a published pointer came from a `Box`, and is freed only through `&mut self`.
        if let Some((generation, value)) = unsafe { seen.as_ref() }
            && !generation.is_inherited()
        {
            return Ok(value);
        }
        let fresh = Box::into_raw(Box::new((Generation::current(), make()?)));
        let kept = match self.slot.compare_exchange(seen, fresh, AcqRel, Acquire) {
            Ok(_) => fresh,
            Err(winner) => {
                // SAFETY: `fresh` was never published.
                drop(unsafe { Box::from_raw(fresh) });
                winner
            }
        };
        // SAFETY: `kept` is published and not null.
        Ok(unsafe { &(*kept).1 })
    }
}

impl<T: Default> ForkLocal<T> {
    /// This process's value, starting from the default.
    pub fn get(&self) -> &T {
        self.get_or_init(T::default)
    }
}

impl<T> Default for ForkLocal<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for ForkLocal<T> {
    fn drop(&mut self) {
        let slot = *self.slot.get_mut();
        // SAFETY: the pointer came from a `Box`, and `&mut self` rules out any borrow of it.
        unsafe {
            if slot.as_ref().is_some_and(|(generation, _)| !generation.is_inherited()) {
                drop(Box::from_raw(slot));
            }
        }
    }
}

/// Held by a background thread while it calls the driver, so that exit waits for it.
#[derive(Debug)]
pub struct ExitGuard(());

impl ExitGuard {
    /// `None` once the process is exiting.
    pub fn acquire() -> Option<Self> {
        EXIT_GUARDS.fetch_add(1, SeqCst);
        let guard = Self(());
        (!EXITING.load(SeqCst)).then_some(guard)
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        EXIT_GUARDS.fetch_sub(1, SeqCst);
    }
}

#[inline]
pub(crate) fn is_exiting() -> bool {
    EXITING.load(Relaxed)
}

/// Call after `cuInit`: handlers run in reverse, so ours then precedes the driver's teardown.
pub(crate) fn stop_calling_at_exit() {
    extern "C" fn at_exit() {
        EXITING.store(true, SeqCst);
        let start = Instant::now();
        while EXIT_GUARDS.load(SeqCst) > 0 && start.elapsed() < EXIT_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(at_exit) };
}
