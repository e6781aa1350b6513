//! Linear fits of arrays on the host or on a GPU, and the reading of any fit's input.

use ferrolane::internal::{self, Fitted, Input, Problem, StockSolver};
use ferrolane_kernels::{Block, Precision};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::device::DeviceArray;
use crate::errors::OrRaise;
use crate::host::{self, Array};
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;

pub type Floats<'py> = Bound<'py, PyArray1<f64>>;

pub fn input<'a>(x: &'a Bound<'_, PyAny>, blocks: &'a mut Vec<Block>) -> PyResult<Input<'a>> {
    match x.cast::<DeviceArray>() {
        Ok(x) => x.get().view().map(Input::Device),
        Err(_) => host::input(x, blocks).map(Input::Host),
    }
}

pub fn optional_slice<'a>(
    array: &'a Option<PyReadonlyArray1<'_, f64>>,
) -> PyResult<Option<&'a [f64]>> {
    Ok(array.as_ref().map(|array| array.as_slice()).transpose()?)
}

/// The weights, if there is a finite one for each of the `rows`.
pub fn checked_weights<'a>(
    weights: &'a Option<PyReadonlyArray1<'_, f64>>,
    rows: usize,
) -> PyResult<Option<&'a [f64]>> {
    let weights = optional_slice(weights)?;
    internal::check_weights(rows, weights).or_raise().map(|()| weights)
}

pub fn precision(double: bool) -> Precision {
    if double { Precision::Double } else { Precision::Single }
}

/// The flat coefficients, the intercepts, and the rank and singular values if they were computed.
pub type LinearFitResult<'py> = (Floats<'py>, Floats<'py>, Option<(usize, Floats<'py>)>);

/// `settings` is `fit_intercept`, the penalties, and the singular values' cut-off. `solver` names
/// the method that scikit-learn would use, and the result is `None` if that would be faster.
#[pyfunction]
pub fn fit_linear<'py>(
    x: &Bound<'py, PyAny>,
    y: Array<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    solver: &str,
    settings: (bool, Vec<f64>, Option<f64>),
    double: bool,
    context: Option<&Settings>,
) -> PyResult<Option<LinearFitResult<'py>>> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (x, y, (intercept, alphas, cutoff)) = (input(x, &mut blocks)?, host::matrix(&y)?, settings);
    let weights = checked_weights(&weights, x.shape().0)?;
    let problem = Problem::new(intercept, alphas, cutoff, precision(double));
    let solver = Some(stock_solver(solver));
    let fitted = run_interruptible(py, |cancellation| {
        internal::fit_linear(&runtime, x, y, weights, &problem, solver, cancellation)
    })?;
    Ok(fitted.map(|fitted| regressed(py, fitted)))
}

/// Whether [`fit_linear`] would give `None` for any host data of these rows, features and targets.
#[pyfunction]
pub fn declines_linear_fit(
    shape: (usize, usize),
    targets: usize,
    solver: &str,
    settings: (bool, Vec<f64>, Option<f64>),
    double: bool,
    context: Option<&Settings>,
) -> PyResult<bool> {
    let (runtime, (intercept, alphas, cutoff)) = (settings::runtime(context).or_raise()?, settings);
    let problem = Problem::new(intercept, alphas, cutoff, precision(double));
    Ok(internal::is_declined(&runtime, shape, targets, &problem, stock_solver(solver)))
}

fn stock_solver(name: &str) -> StockSolver {
    match name {
        "lstsq" => StockSolver::LeastSquares,
        "svd" => StockSolver::Svd,
        _ => StockSolver::Cholesky,
    }
}

pub fn regressed(py: Python<'_>, fitted: Fitted) -> LinearFitResult<'_> {
    let spectrum = fitted.spectrum.map(|(rank, values)| (rank, PyArray1::from_vec(py, values)));
    (PyArray1::from_vec(py, fitted.coef), PyArray1::from_vec(py, fitted.intercept), spectrum)
}
