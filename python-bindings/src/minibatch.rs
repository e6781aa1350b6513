//! The native parts of a MiniBatchKMeans fit, whose loop is in `_estimators/minibatch.py`.

use ferrolane::internal::{self, Clustering, MiniBatchSteps};
use ferrolane::{Float, Runtime};
use ferrolane_kernels::Order;
use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray1, PyReadwriteArray2};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::fit::{checked_weights, input, optional_slice, precision};
use crate::host::{self, Array};
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;
use crate::sparse::Csr;
use crate::variants::extract_variants;

/// A batch, the centres and their counts, all gapless and of one type.
type Arrays<'py, F> =
    (PyReadonlyArray2<'py, F>, PyReadwriteArray2<'py, F>, PyReadwriteArray1<'py, F>);

enum OfEitherType<'py> {
    Single(Arrays<'py, f32>),
    Double(Arrays<'py, f64>),
}
extract_variants!(OfEitherType: Single, Double);

/// The steps of one fit.
#[pyclass(module = "ferrolane._ferrolane")]
#[derive(Default)]
pub struct MiniBatches(MiniBatchSteps);

#[pymethods]
impl MiniBatches {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Updates the centres and the counts in place, and returns the batch's inertia before that.
    fn step(
        &mut self,
        py: Python<'_>,
        arrays: OfEitherType<'_>,
        weights: Option<PyReadonlyArray1<'_, f64>>,
        context: Option<&Settings>,
    ) -> PyResult<f64> {
        let runtime = settings::runtime(context).or_raise()?;
        let weights = optional_slice(&weights)?;
        match arrays {
            OfEitherType::Single(arrays) => self.take(py, &runtime, arrays, weights),
            OfEitherType::Double(arrays) => self.take(py, &runtime, arrays, weights),
        }
    }
}

impl MiniBatches {
    fn take<F: Float + numpy::Element>(
        &mut self,
        py: Python<'_>,
        runtime: &Runtime,
        (batch, mut centres, mut counts): Arrays<'_, F>,
        weights: Option<&[f64]>,
    ) -> PyResult<f64> {
        let (batch, centres, counts) =
            (batch.as_slice()?, centres.as_slice_mut()?, counts.as_slice_mut()?);
        run_interruptible(py, |cancellation| {
            self.0.take(runtime, (batch, weights), centres, counts, cancellation)
        })
    }
}

/// Copies these `rows` of `x` to the row-major array `out`.
#[pyfunction]
pub fn take_rows<'py>(
    x: &Bound<'py, PyAny>,
    rows: PyReadonlyArray1<'py, usize>,
    out: Array<'py>,
    double: bool,
    context: Option<&Settings>,
) -> PyResult<()> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (x, rows, precision) = (input(x, &mut blocks)?, rows.as_slice()?, precision(double));
    let bytes = rows.len().saturating_mul(x.shape().1).saturating_mul(precision.size());
    let out = host::output(&out, Order::RowMajor, bytes)?;
    run_interruptible(py, |_| internal::take_rows(&runtime, &x, rows, precision, out))
}

/// The label of each row of `x`, which is finite, and the inertia.
#[pyfunction]
pub fn label_rows<'py>(
    x: &Bound<'py, PyAny>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    centers: Array<'py>,
    context: Option<&Settings>,
) -> PyResult<(Bound<'py, PyArray1<i32>>, f64)> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (x, centres) =
        (input(x, &mut blocks)?, internal::centres(&host::matrix(&centers)?).or_raise()?);
    let weights = checked_weights(&weights, x.shape().0)?;
    let Clustering { labels, inertia, .. } = run_interruptible(py, |cancellation| {
        internal::finish(&runtime, &x, weights, &centres, cancellation)
    })?;
    Ok((PyArray1::from_vec(py, labels), inertia))
}

/// As [`label_rows`], for sparse rows.
#[pyfunction]
pub fn label_rows_sparse<'py>(
    x: Csr<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    centers: Array<'py>,
    context: Option<&Settings>,
) -> PyResult<(Bound<'py, PyArray1<i32>>, f64)> {
    let (py, runtime) = (centers.py(), settings::runtime(context).or_raise()?);
    let centres = internal::centres(&host::matrix(&centers)?).or_raise()?;
    let (weights, x) = (x.checked(&weights)?, x.view()?);
    let Clustering { labels, inertia, .. } = run_interruptible(py, |cancellation| {
        internal::finish_sparse(&runtime, &x, weights, centres, cancellation)
    })?;
    Ok((PyArray1::from_vec(py, labels), inertia))
}

/// The centres and their counts, gapless and of one type.
pub enum Model<'py> {
    Double((PyReadwriteArray2<'py, f64>, PyReadwriteArray1<'py, f64>)),
    Single((PyReadwriteArray2<'py, f32>, PyReadwriteArray1<'py, f32>)),
}
extract_variants!(Model: Double, Single);

/// As `MiniBatches.step`, for a sparse batch.
#[pyfunction]
pub fn minibatch_step_sparse<'py>(
    py: Python<'py>,
    batch: Csr<'py>,
    model: Model<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    context: Option<&Settings>,
) -> PyResult<f64> {
    let runtime = &settings::runtime(context).or_raise()?;
    let batch = (&batch.view()?, batch.checked(&weights)?);
    match model {
        Model::Double((mut centres, mut counts)) => {
            let (centres, counts) = (centres.as_slice_mut()?, counts.as_slice_mut()?);
            run_interruptible(py, |stop| {
                internal::minibatch_step_sparse(runtime, batch, centres, counts, stop)
            })
        }
        Model::Single((mut centres, mut counts)) => {
            let (centres, counts) = (centres.as_slice_mut()?, counts.as_slice_mut()?);
            run_interruptible(py, |stop| {
                internal::minibatch_step_sparse(runtime, batch, centres, counts, stop)
            })
        }
    }
}
