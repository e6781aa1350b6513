//! The logistic loss and its gradient, as a callable for an optimiser that runs in Python.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use ferrolane::Error;
use ferrolane::alloc::lock;
use ferrolane::internal::{Classification, Features, LossAt, USUAL_PASSES};
use ferrolane_kernels::ops::logistic::Targets;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::fit::{Floats, input, optional_slice, precision};
use crate::logging::detached;
use crate::settings::{self, Settings};
use crate::signals::{Callbacks, run_interruptible};
use crate::sparse::Csr;

/// A pointer to the loss function of a fit, which lives on the stack of the thread that made this.
struct BorrowedLoss(*mut LossAt<'static>);

// SAFETY: only that thread follows the pointer, which `LogisticLoss` checks.
unsafe impl Send for BorrowedLoss {}

/// Gives the summed loss and its gradient, for as long as the optimiser that it was given to runs.
#[pyclass(frozen, module = "ferrolane._ferrolane")]
pub struct LogisticLoss {
    /// It is absent during a pass, after one has failed, and once the optimiser has returned.
    borrowed: Mutex<Option<BorrowedLoss>>,
    owner: ThreadId,
    /// The error of a pass, which the fit must see in order to change device.
    failure: Mutex<Option<Error>>,
}

#[pymethods]
impl LogisticLoss {
    fn __call__<'py>(
        &self,
        parameters: PyReadonlyArray1<'py, f64>,
    ) -> PyResult<(f64, Floats<'py>)> {
        let over = || {
            PyRuntimeError::new_err("the passes of this fit have ended, or are another thread's")
        };
        let (py, parameters) = (parameters.py(), parameters.as_slice()?);
        let borrowed = lock(&self.borrowed)
            .take_if(|_| thread::current().id() == self.owner)
            .ok_or_else(over)?;
        // SAFETY: `run_optimiser` takes the pointer back before its borrow ends, and this call has the only copy.
        let (loss, borrowed) =
            detached(py, move || (unsafe { (*borrowed.0)(parameters) }, borrowed))?;
        let loss = loss.map_err(|error| {
            *lock(&self.failure) = Some(error);
            over()
        })?;
        *lock(&self.borrowed) = Some(borrowed);
        Ok((loss.value, PyArray1::from_vec(py, loss.gradient)))
    }
}

/// Calls `optimise` with a [`LogisticLoss`]. The inner error is that of a pass.
fn run_optimiser(
    optimise: &Bound<'_, PyAny>,
    loss_at: &mut LossAt<'_>,
) -> PyResult<ferrolane::Result<Py<PyAny>>> {
    // SAFETY: only the lifetime changes, and the pointer is taken back below.
    let borrowed = BorrowedLoss(unsafe {
        std::mem::transmute::<*mut LossAt<'_>, *mut LossAt<'static>>(loss_at)
    });
    let loss = LogisticLoss {
        borrowed: Some(borrowed).into(),
        owner: thread::current().id(),
        failure: None.into(),
    };
    let loss = Bound::new(optimise.py(), loss)?;
    let outcome = optimise.call1((&loss,));
    *lock(&loss.get().borrowed) = None;
    let failure = lock(&loss.get().failure).take();
    failure.map_or_else(|| outcome.map(|result| Ok(result.unbind())), |error| Ok(Err(error)))
}

/// The attributes of `Problem` in `_estimators/logistic.py`.
#[derive(FromPyObject)]
pub struct Problem<'py> {
    x: Bound<'py, PyAny>,
    labels: PyReadonlyArray1<'py, u32>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    classes: usize,
    double: bool,
}

/// The result of `optimise(loss)`, which is called again if the fit changes device. It makes many
/// passes, or with `once` only one.
#[pyfunction]
pub fn with_logistic_loss(
    problem: Problem<'_>,
    optimise: Py<PyAny>,
    once: bool,
    context: Option<&Settings>,
) -> PyResult<Py<PyAny>> {
    let Problem { x, labels, weights, classes, double } = &problem;
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (csr, sparse, dense);
    let x = if x.hasattr("indptr")? {
        csr = x.extract::<Csr<'_>>()?;
        sparse = csr.view()?;
        Features::Sparse(&sparse)
    } else {
        dense = input(x, &mut blocks)?;
        Features::Dense(&dense)
    };
    let weights = optional_slice(weights)?;
    let (targets, passes) =
        (Targets { labels: labels.as_slice()?, weights }, if once { 1 } else { USUAL_PASSES });
    let problem =
        Classification { x, targets, classes: *classes, precision: precision(*double), passes };
    let callbacks = &Callbacks::default();
    let outcome = run_interruptible(py, |cancellation| {
        problem.with_passes(&runtime, cancellation, |loss_at| {
            callbacks.call(|py| run_optimiser(optimise.bind(py), loss_at))?
        })
    });
    callbacks.raised_or(py, outcome)
}
