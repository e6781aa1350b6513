//! Long calls without the GIL, which Ctrl-C can still end.

use std::ops::ControlFlow;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ferrolane::alloc::lock;
use ferrolane::internal::{Cancellation, Meter};
use ferrolane::{Error, Progress};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::logging::detached;

/// Taking the GIL more often than this would wait on other threads for no gain.
const SIGNAL_CHECKS: Duration = Duration::from_millis(100);

/// Runs `work` without the GIL. An exception from a signal handler stops it, and is raised.
pub fn run_interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(&Cancellation<'_>) -> ferrolane::Result<T> + Send,
) -> PyResult<T> {
    run_verbose(py, None, work)
}

/// The same, and `say` gets the events that `verbose` prints. Both keep any progress bar up to date.
pub fn run_verbose<T: Send>(
    py: Python<'_>,
    say: Option<&Py<PyAny>>,
    work: impl FnOnce(&Cancellation<'_>) -> ferrolane::Result<T> + Send,
) -> PyResult<T> {
    let (state, meter) = (Mutex::new((None, Instant::now())), Mutex::default());
    let progress = |progress| {
        let ((raised, checked), event) = (&mut *lock(&state), say.zip(describe(progress)));
        if event.is_some() || checked.elapsed() > SIGNAL_CHECKS {
            let attend = |py: Python<'_>| {
                event.map_or(Ok(()), |(say, event)| say.call1(py, event).map(drop))?;
                let reading = *lock(&meter);
                show(py, reading)?;
                py.check_signals()
            };
            // `None` while the interpreter shuts down, when there is nobody left to tell.
            (*raised, *checked) =
                (Python::try_attach(attend).and_then(Result::err), Instant::now());
        }
        if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let outcome = detached(py, || work(&Cancellation::new(&progress).with_meter(&meter)))?;
    lock(&state).0.take().map_or_else(|| outcome.or_raise(), Err)
}

/// Passes the meter on to the progress bar of this thread's fit, if it has one.
fn show(py: Python<'_>, Meter { stage, done, total }: Meter) -> PyResult<()> {
    if total > 0 {
        py.import("ferrolane._progress")?
            .call_method1("update", (stage.unwrap_or("parts"), done, total))?;
    }
    Ok(())
}

/// Lets work that has released the GIL call Python. An exception ends the work, and is kept.
#[derive(Default)]
pub struct Callbacks(OnceLock<PyErr>);

impl Callbacks {
    pub fn call<T>(&self, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> ferrolane::Result<T> {
        Python::try_attach(call).ok_or(Error::Interrupted)?.map_err(|error| {
            _ = self.0.set(error);
            Error::Interrupted
        })
    }

    /// The exception that ended the work, or else its `outcome`.
    pub fn raised_or<T>(&self, py: Python<'_>, outcome: PyResult<T>) -> PyResult<T> {
        self.0.get().map_or(outcome, |error| Err(error.clone_ref(py)))
    }
}

/// The name of an event, its iteration or count, and its other numbers.
fn describe(progress: Progress) -> Option<(&'static str, usize, Vec<f64>)> {
    Some(match progress {
        Progress::Seeded { centers, .. } => ("seeded", centers, Vec::new()),
        Progress::Started { .. } => ("started", 0, Vec::new()),
        Progress::Iteration { iteration, inertia, .. } => ("iteration", iteration, vec![inertia?]),
        Progress::Converged { iteration, shift: None, .. } => ("settled", iteration, Vec::new()),
        Progress::Converged { iteration, shift: Some((shift, limit)), .. } => {
            ("within", iteration, vec![shift, limit])
        }
        _ => return None,
    })
}
