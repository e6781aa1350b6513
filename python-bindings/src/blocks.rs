//! Statistics of one block of rows, for fits whose rows are in many processes.

use ferrolane::internal::{self, Problem, QrState};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::fit::{Floats, LinearFitResult, optional_slice, precision, regressed};
use crate::host::{self, Array};
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;
use crate::sparse::Csr;

type Given<'py> = PyReadonlyArray1<'py, f64>;

/// What a linear fit needs to know of these rows, which may be none.
#[pyfunction]
pub fn linear_statistics<'py>(
    x: &Bound<'py, PyAny>,
    y: Array<'py>,
    weights: Option<Given<'py>>,
    intercept: bool,
    context: Option<&Settings>,
) -> PyResult<Floats<'py>> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (x, y) = (host::input(x, &mut blocks)?, host::matrix(&y)?);
    let weights = optional_slice(&weights)?;
    let state = run_interruptible(py, |cancellation| {
        internal::linear_statistics(&runtime, (x, y), weights, intercept, cancellation)
    })?;
    Ok(PyArray1::from_vec(py, state.to_numbers().or_raise()?))
}

/// The statistics of both sets of rows.
#[pyfunction]
pub fn merge_statistics<'py>(
    py: Python<'py>,
    first: Given<'py>,
    second: Given<'py>,
) -> PyResult<Floats<'py>> {
    let (mut first, second) = (read(&first)?, read(&second)?);
    py.detach(|| first.merge(&second)).or_raise()?;
    Ok(PyArray1::from_vec(py, first.to_numbers().or_raise()?))
}

/// What `fit_linear` would give for the rows.
#[pyfunction]
pub fn solve_statistics<'py>(
    py: Python<'py>,
    statistics: Given<'py>,
    settings: (bool, Vec<f64>, Option<f64>),
    double: bool,
    context: Option<&Settings>,
) -> PyResult<LinearFitResult<'py>> {
    let (state, runtime) = (read(&statistics)?, settings::runtime(context).or_raise()?);
    let problem = Problem::new(settings.0, settings.1, settings.2, precision(double));
    run_interruptible(py, |cancellation| state.finish(&runtime, &problem, cancellation))
        .map(|fitted| regressed(py, fitted))
}

fn read(numbers: &Given<'_>) -> PyResult<QrState> {
    QrState::from_numbers(numbers.as_slice()?).or_raise()
}

/// For each cluster, its rows' weighted offsets from `origin`, and then their weight.
#[pyfunction]
pub fn sum_by_label<'py>(
    x: &Bound<'py, PyAny>,
    labels: PyReadonlyArray1<'py, i32>,
    weights: Option<Given<'py>>,
    clusters: usize,
    origin: Given<'py>,
    context: Option<&Settings>,
) -> PyResult<Floats<'py>> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (x, labels, origin) =
        (host::input(x, &mut blocks)?, labels.as_slice()?, origin.as_slice()?);
    let weights = optional_slice(&weights)?;
    let sums = run_interruptible(py, |cancellation| {
        internal::sum_by_label(&runtime, x, weights, (labels, clusters), origin, cancellation)
    })?;
    Ok(PyArray1::from_vec(py, sums))
}

/// As `sum_by_label`, for at least one sparse row.
#[pyfunction]
pub fn sum_by_label_sparse<'py>(
    x: Csr<'py>,
    labels: PyReadonlyArray1<'py, i32>,
    weights: Option<Given<'py>>,
    clusters: usize,
    origin: Given<'py>,
    context: Option<&Settings>,
) -> PyResult<Floats<'py>> {
    let (py, runtime) = (labels.py(), settings::runtime(context).or_raise()?);
    let (weights, x) = (x.checked(&weights)?, x.view()?);
    let (labels, origin) = ((labels.as_slice()?, clusters), origin.as_slice()?);
    let sums = run_interruptible(py, |cancellation| {
        internal::sum_by_label_sparse(&runtime, &x, weights, labels, origin, cancellation)
    })?;
    Ok(PyArray1::from_vec(py, sums))
}
