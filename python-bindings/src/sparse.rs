//! SciPy's CSR matrices as the kernels' views, and the fits that only they have.

use ferrolane::internal::{self, Problem, Sampling};
use ferrolane_kernels::cpu::sparse::ByFeature;
use ferrolane_kernels::{CsrMatrix, Indices, Values};
use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::errors::{OrRaise, invalid};
use crate::fit::{Floats, Regressed, precision, regressed};
use crate::host::{self, Array};
use crate::settings::{self, Settings};
use crate::signals::watched;

#[derive(FromPyObject)]
enum IndexArray<'py> {
    Narrow(PyReadonlyArray1<'py, i32>),
    Wide(PyReadonlyArray1<'py, i64>),
}

impl IndexArray<'_> {
    fn view(&self) -> PyResult<Indices<'_>> {
        Ok(match self {
            Self::Narrow(array) => Indices::Narrow(array.as_slice()?),
            Self::Wide(array) => Indices::Wide(array.as_slice()?),
        })
    }
}

#[derive(FromPyObject)]
enum ValueArray<'py> {
    Double(PyReadonlyArray1<'py, f64>),
    Single(PyReadonlyArray1<'py, f32>),
}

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
        let weights = weights.as_ref().map(|weights| weights.as_slice()).transpose()?;
        internal::check_weights(self.shape.0, weights).or_raise().map(|()| weights)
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
) -> PyResult<Regressed<'py>> {
    let (py, runtime) = (y.py(), settings::runtime(context).or_raise()?);
    let (weights, x, y) = (x.checked(&weights)?, x.view()?, host::matrix(&y)?);
    let (intercept, alphas, cutoff) = settings;
    let problem = Problem::new(intercept, alphas, cutoff, precision(double));
    let fitted = watched(py, |cancellation| {
        internal::fit_linear_sparse(&runtime, (&x, y), weights, (&problem, tol), cancellation)
    })?;
    Ok(regressed(py, fitted))
}

/// Raises if `x` is malformed, or has values that are not finite.
#[pyfunction]
pub fn check_sparse(py: Python<'_>, x: Csr<'_>, context: Option<&Settings>) -> PyResult<()> {
    let (runtime, x) = (settings::runtime(context).or_raise()?, x.view()?);
    watched(py, |cancellation| internal::check_sparse(&runtime, &x, cancellation))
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
    let found =
        watched(py, |cancellation| internal::randomized_svd(&runtime, &x, sampling, cancellation))?;
    let arrays = [found.components, found.singular_values, found.transformed, found.variances];
    Ok((arrays.map(|values| PyArray1::from_vec(py, values)), found.total_variance))
}
