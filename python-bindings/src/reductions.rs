//! The kernels' reductions, by name. A state is an array with a row for each feature.

use ferrolane::internal;
use ferrolane_kernels::ops::pca::Covariance;
use ferrolane_kernels::ops::scaling::{ColumnExtremes, ColumnMoments};
use ferrolane_kernels::{NoMemory, Precision, Reduction};
use numpy::{
    PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods,
};
use pyo3::prelude::*;

use crate::errors::{OrRaise, invalid};
use crate::fit::{input, optional_slice};
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;

type State<'py> = Bound<'py, PyArray2<f64>>;

fn named(name: &str) -> PyResult<&'static dyn Reduction> {
    Ok(match name {
        "moments" => &ColumnMoments,
        "extremes" => &ColumnExtremes,
        "covariance" => &Covariance { precision: Precision::Double },
        "covariance32" => &Covariance { precision: Precision::Single },
        _ => return Err(invalid(format!("there is no reduction called {name}"))),
    })
}

/// The state after the rows of `x`.
#[pyfunction]
pub fn reduce_rows<'py>(
    name: &str,
    x: &Bound<'py, PyAny>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    context: Option<&Settings>,
) -> PyResult<State<'py>> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (reduction, x) = (named(name)?, input(x, &mut blocks)?);
    let weights = optional_slice(&weights)?;
    let state = run_interruptible(py, |cancellation| {
        internal::reduce(&runtime, "the fit", reduction, &x, weights, cancellation)
    })?;
    let features = x.shape().1;
    PyArray1::from_vec(py, state).reshape([features, reduction.state_width(features)])
}

/// Whether `x` has NaN, and whether it has infinity.
#[pyfunction]
pub fn find_not_finite(x: &Bound<'_, PyAny>, context: Option<&Settings>) -> PyResult<(bool, bool)> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let x = input(x, &mut blocks)?;
    run_interruptible(py, |_| internal::not_finite(&runtime, &x))
        .map(|found| (found.nan, found.infinity))
}

/// The state after the rows of both.
#[pyfunction]
pub fn merge_states<'py>(
    name: &str,
    first: PyReadonlyArray2<'py, f64>,
    second: PyReadonlyArray2<'py, f64>,
) -> PyResult<State<'py>> {
    let (reduction, features) = (named(name)?, first.shape()[0]);
    let shape = [features, reduction.state_width(features)];
    if [&first, &second].iter().any(|state| state.shape() != shape || !state.is_c_contiguous()) {
        return Err(invalid(format!("these are not two states of {name}")));
    }
    let mut state = NoMemory::copied(first.as_slice()?).or_raise()?;
    reduction.merge(features, &mut state, second.as_slice()?);
    PyArray1::from_vec(first.py(), state).reshape(shape)
}

/// The falling eigenvalues of the symmetric matrix with this `lower` triangle, and a row for the
/// eigenvector of each.
#[pyfunction]
pub fn eigenpairs<'py>(
    lower: PyReadonlyArray2<'py, f64>,
    context: Option<&Settings>,
) -> PyResult<(crate::fit::Floats<'py>, Bound<'py, PyArray2<f64>>)> {
    let (py, runtime) = (lower.py(), settings::runtime(context).or_raise()?);
    let lower = Some(lower.as_array()).filter(|lower| lower.is_square());
    let lower = lower.ok_or_else(|| invalid("the matrix is not square"))?.to_owned();
    let (values, vectors) =
        run_interruptible(py, |cancellation| internal::decompose(&runtime, lower, cancellation))?;
    Ok((PyArray1::from_vec(py, values), PyArray2::from_owned_array(py, vectors)))
}
