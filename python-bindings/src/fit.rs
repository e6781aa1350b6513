//! Fitting KMeans, with Ctrl-C and `verbose`.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use ferrolane::internal::{self, Plan, Start};
use ferrolane::{Error, Progress};
use ferrolane_kernels::Precision;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::host::{self, Array};
use crate::logging::detached;
use crate::settings::{self, Settings};

/// Taking the GIL more often than this would wait on other threads for no gain.
const SIGNAL_CHECKS: Duration = Duration::from_millis(100);

#[derive(FromPyObject)]
pub enum Given<'py> {
    PlusPlus(usize, PyReadonlyArray1<'py, f64>),
    Centres(Array<'py>),
    Rows(Vec<usize>),
}

/// The centres as flat `f64`, the labels, the inertia, the iterations and the absolute tolerance.
type Fitted<'py> = (Bound<'py, PyArray1<f64>>, Bound<'py, PyArray1<i32>>, f64, usize, f64);

/// `limits` is `n_clusters`, `max_iter` and `tol`. `say` gets the events that `verbose` prints.
#[pyfunction]
pub fn fit_kmeans<'py>(
    x: &Bound<'py, PyAny>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    starts: Vec<Given<'py>>,
    limits: (usize, usize, f64),
    double: bool,
    say: Option<Py<PyAny>>,
    context: Option<&Settings>,
) -> PyResult<Fitted<'py>> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let x = host::input(x, &mut blocks)?;
    let weights = weights.as_ref().map(|weights| weights.as_slice()).transpose()?;
    internal::check_weights(x.rows(), weights).or_raise()?;
    let start = |given| match given {
        Given::PlusPlus(first, draws) => {
            Ok(Start::PlusPlus { first, draws: draws.as_array().to_vec() })
        }
        Given::Centres(centres) => {
            internal::centres(&host::matrix(&centres)?).map(Start::Centres).or_raise()
        }
        Given::Rows(rows) => Ok(Start::Rows(rows)),
    };
    let mut starts = starts.into_iter().map(start).collect::<PyResult<Vec<_>>>()?.into_iter();
    let ((clusters, max_iter, tol), precision) =
        (limits, if double { Precision::Double } else { Precision::Single });
    let plan = Plan {
        clusters,
        runs: starts.len(),
        max_iter,
        tol,
        precision,
        reports_inertia: say.is_some(),
    };

    let (mut raised, mut checked) = (None, Instant::now());
    let mut progress = |progress| {
        let event = say.as_ref().and_then(|say| Some((say, describe(progress)?)));
        if event.is_some() || checked.elapsed() > SIGNAL_CHECKS {
            // `None` while the interpreter shuts down, when there is nobody left to tell.
            let attend = |py: Python<'_>| {
                event
                    .map_or(Ok(()), |(say, event)| say.call1(py, event).map(drop))
                    .and_then(|()| py.check_signals())
            };
            (raised, checked) = (Python::try_attach(attend).and_then(Result::err), Instant::now());
        }
        if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let next_start = |_| starts.next().ok_or(Error::Interrupted);
    let outcome =
        detached(py, || internal::fit(&runtime, &x, weights, &plan, next_start, &mut progress))?;
    let run = raised.map_or_else(|| outcome.or_raise(), Err)?;
    Ok((
        PyArray1::from_slice(py, run.centres.values()),
        PyArray1::from_vec(py, run.labels),
        run.inertia,
        run.iterations,
        run.tolerance,
    ))
}

/// The name of an event, its iteration, and its numbers.
fn describe(progress: Progress) -> Option<(&'static str, usize, Vec<f64>)> {
    Some(match progress {
        Progress::Started { .. } => ("started", 0, Vec::new()),
        Progress::Iteration { iteration, inertia, .. } => ("iteration", iteration, vec![inertia?]),
        Progress::Converged { iteration, shift: None, .. } => ("settled", iteration, Vec::new()),
        Progress::Converged { iteration, shift: Some((shift, limit)), .. } => {
            ("within", iteration, vec![shift, limit])
        }
        _ => return None,
    })
}
