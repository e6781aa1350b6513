//! SciPy's CSR matrices as the kernels' views, and the calls that only they have.

use ferrolane::internal::{self, Problem, Sampling};
use ferrolane_kernels::cpu::sparse::ByFeature;
use ferrolane_kernels::ops::scaling::ScaleEntries;
use ferrolane_kernels::{CsrMatrix, Indices, Values};
use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::errors::{OrRaise, invalid};
use crate::fit::{Floats, LinearFitResult, checked_weights, precision, regressed};
use crate::host::{self, Array};
use crate::model::named_norm;
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;
use crate::variants::extract_variants;

enum IndexArray<'py> {
    Narrow(PyReadonlyArray1<'py, i32>),
    Wide(PyReadonlyArray1<'py, i64>),
}
extract_variants!(IndexArray: Narrow, Wide);

impl IndexArray<'_> {
    fn view(&self) -> PyResult<Indices<'_>> {
        Ok(match self {
            Self::Narrow(array) => Indices::Narrow(array.as_slice()?),
            Self::Wide(array) => Indices::Wide(array.as_slice()?),
        })
    }
}

enum ValueArray<'py> {
    Double(PyReadonlyArray1<'py, f64>),
    Single(PyReadonlyArray1<'py, f32>),
}
extract_variants!(ValueArray: Double, Single);

/// The attributes of `Csr` in `_arrays/csr.py`.
#[derive(FromPyObject)]
pub struct Csr<'py> {
    shape: (usize, usize),
    indptr: IndexArray<'py>,
    indices: IndexArray<'py>,
    data: ValueArray<'py>,
}

impl Csr<'_> {
    pub fn view(&self) -> PyResult<CsrMatrix<'_>> {
        let values = match &self.data {
            ValueArray::Double(array) => Values::Double(array.as_slice()?),
            ValueArray::Single(array) => Values::Single(array.as_slice()?),
        };
        CsrMatrix::new(self.shape, self.indptr.view()?, self.indices.view()?, values).or_raise()
    }

    /// The weights, if there is a finite one for each row.
    pub fn checked<'a>(
        &self,
        weights: &'a Option<PyReadonlyArray1<'_, f64>>,
    ) -> PyResult<Option<&'a [f64]>> {
        checked_weights(weights, self.shape.0)
    }
}

/// As `fit_linear`. `tol` is that of the iterative solver that scikit-learn would use.
#[pyfunction]
pub fn fit_linear_sparse<'py>(
    x: Csr<'py>,
    y: Array<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    tol: f64,
    settings: (bool, Vec<f64>, Option<f64>),
    double: bool,
    context: Option<&Settings>,
) -> PyResult<LinearFitResult<'py>> {
    let (py, runtime) = (y.py(), settings::runtime(context).or_raise()?);
    let (weights, x, y) = (x.checked(&weights)?, x.view()?, host::matrix(&y)?);
    let (intercept, alphas, cutoff) = settings;
    let problem = Problem::new(intercept, alphas, cutoff, precision(double));
    let fitted = run_interruptible(py, |cancellation| {
        internal::fit_linear_sparse(&runtime, (&x, y), weights, (&problem, tol), cancellation)
    })?;
    Ok(regressed(py, fitted))
}

/// Raises if `x` is malformed, or has values that are not finite.
#[pyfunction]
pub fn check_sparse(py: Python<'_>, x: Csr<'_>, context: Option<&Settings>) -> PyResult<()> {
    let (runtime, x) = (settings::runtime(context).or_raise()?, x.view()?);
    run_interruptible(py, |cancellation| internal::check_sparse(&runtime, &x, cancellation))
}

/// The flat product of a CSC matrix, given as its transpose, with the flat `[feature][target]` `coef`.
#[pyfunction]
pub fn multiply_by_column<'py>(
    transposed: Csr<'py>,
    coef: PyReadonlyArray1<'py, f64>,
    context: Option<&Settings>,
) -> PyResult<Floats<'py>> {
    let (py, runtime) = (coef.py(), settings::runtime(context).or_raise()?);
    let (x, coef) = (transposed.view()?, coef.as_slice()?);
    let product =
        run_interruptible(py, |stop| internal::multiply_by_column(&runtime, &x, coef, stop))?;
    Ok(PyArray1::from_vec(py, product))
}

/// The flat components, the singular values, the flat coordinates of the rows and their variances; and
/// the total variance. `start` has the random columns.
#[pyfunction]
pub fn randomized_svd<'py>(
    py: Python<'py>,
    x: Csr<'py>,
    components: usize,
    iterations: usize,
    start: PyReadonlyArray2<'py, f64>,
    context: Option<&Settings>,
) -> PyResult<([Floats<'py>; 4], f64)> {
    let (runtime, x, start) = (settings::runtime(context).or_raise()?, x.view()?, start.as_array());
    if start.is_empty() {
        return Err(invalid("there are no random columns"));
    }
    let start =
        ByFeature::from_fn(start.nrows(), start.ncols(), |i, j| start[(i, j)]).or_raise()?;
    let sampling = Sampling { components, iterations, start };
    let found = run_interruptible(py, |cancellation| {
        internal::randomized_svd(&runtime, &x, sampling, cancellation)
    })?;
    let arrays = [found.components, found.singular_values, found.transformed, found.variances];
    Ok((arrays.map(|values| PyArray1::from_vec(py, values)), found.total_variance))
}

/// The weighted mean of each column, and its variance.
#[pyfunction]
pub fn column_spreads<'py>(
    py: Python<'py>,
    x: Csr<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    context: Option<&Settings>,
) -> PyResult<(Floats<'py>, Floats<'py>)> {
    let (runtime, weights, x) =
        (settings::runtime(context).or_raise()?, x.checked(&weights)?, x.view()?);
    let spreads = run_interruptible(py, |cancellation| {
        internal::column_spreads(&runtime, &x, weights, cancellation)
    })?;
    let (means, variances) = spreads.into_iter().unzip();
    Ok((PyArray1::from_vec(py, means), PyArray1::from_vec(py, variances)))
}

/// The greatest absolute value in each column.
#[pyfunction]
pub fn column_magnitudes<'py>(
    py: Python<'py>,
    x: Csr<'py>,
    context: Option<&Settings>,
) -> PyResult<Floats<'py>> {
    let (runtime, x) = (settings::runtime(context).or_raise()?, x.view()?);
    let magnitudes = run_interruptible(py, |cancellation| {
        internal::column_magnitudes(&runtime, &x, cancellation)
    })?;
    Ok(PyArray1::from_vec(py, magnitudes))
}

/// A factor for each column, or the name of the norm that divides each row.
pub enum Scaling<'py> {
    Columns(PyReadonlyArray1<'py, f64>),
    Rows(String),
}
extract_variants!(Scaling: Columns, Rows);

/// The scaled values of the entries, in their own type.
#[pyfunction]
pub fn scale_entries<'py>(
    py: Python<'py>,
    x: Csr<'py>,
    scaling: Scaling<'py>,
    context: Option<&Settings>,
) -> PyResult<Bound<'py, PyAny>> {
    let (runtime, view) = (&settings::runtime(context).or_raise()?, &x.view()?);
    let op = match &scaling {
        Scaling::Columns(factors) => ScaleEntries::Columns(factors.as_slice()?),
        Scaling::Rows(name) => ScaleEntries::Rows(named_norm(name)?),
    };
    match x.data {
        ValueArray::Double(_) => {
            run_interruptible(py, |stop| internal::scale_entries::<f64>(runtime, op, view, stop))
                .map(|values| PyArray1::from_vec(py, values).into_any())
        }
        ValueArray::Single(_) => {
            run_interruptible(py, |stop| internal::scale_entries::<f32>(runtime, op, view, stop))
                .map(|values| PyArray1::from_vec(py, values).into_any())
        }
    }
}
