//! `tracing` events for Python's `logging`.
//!
//! Events are queued, and passed on when a call returns. Taking the GIL where they arise could
//! deadlock a worker, or crash a background thread while the interpreter shuts down.

use std::ffi::{c_int, c_void};
use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferrolane::alloc::lock;
use ferrolane_driver::process::ForkLocal;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Events past this many between two calls are dropped.
const CAPACITY: usize = 256;

static QUEUE: ForkLocal<Mutex<Vec<(Level, String)>>> = ForkLocal::new();
static WAITING: AtomicBool = AtomicBool::new(false);

pub fn start() {
    _ = tracing::subscriber::set_global_default(Queue);
}

pub fn python_level(level: Level) -> u32 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        _ => 10,
    }
}

/// Runs `work` without the GIL, and then logs what it had to say.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let result = py.detach(work);
    flush(py).map(|()| result)
}

pub fn flush(py: Python<'_>) -> PyResult<()> {
    if WAITING.load(Relaxed) && WAITING.swap(false, Relaxed) {
        let events = std::mem::take(&mut *lock(QUEUE.get()));
        let logger = py.import("logging")?.call_method1("getLogger", ("ferrolane",))?;
        for (level, message) in events {
            logger.call_method1("log", (python_level(level), "%s", message))?;
        }
    }
    Ok(())
}

/// Has the main thread flush between two Python instructions, for code that returns to no call of ours.
pub fn flush_soon() {
    extern "C" fn flush_now(_: *mut c_void) -> c_int {
        let status = |py: Python<'_>| match flush(py) {
            Ok(()) => 0,
            Err(error) if error.is_instance_of::<PyException>(py) => {
                error.write_unraisable(py, None);
                0
            }
            // Ctrl-C and `sys.exit` are raised in the code that the main thread was running.
            Err(error) => {
                error.restore(py);
                -1
            }
        };
        Python::try_attach(status).unwrap_or(0)
    }
    if !WAITING.load(Relaxed) {
        return;
    }
    // SAFETY: neither function needs the GIL, and the callback reads no argument.
    unsafe {
        if pyo3::ffi::Py_IsInitialized() != 0 {
            pyo3::ffi::Py_AddPendingCall(Some(flush_now), std::ptr::null_mut());
        }
    }
}

struct Queue;

impl Subscriber for Queue {
    /// Python logs each call itself, and only if someone listens.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(message, "{value:?}"));
        let mut queue = lock(QUEUE.get());
        if queue.len() < CAPACITY {
            queue.push((*event.metadata().level(), message));
        }
        WAITING.store(true, Relaxed);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
