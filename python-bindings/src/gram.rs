//! The centred Gram matrix of dense or sparse rows.

use ferrolane::internal::{CentredGram, Responses};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::fit::{Floats, input, optional_slice};
use crate::host::{self, Array};
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;
use crate::sparse::Csr;

/// The total weight; and the means, the flat products and the targets' squares. Of a dense `x`, only
/// the rows that `y` covers are read, from the `first` on.
#[pyfunction]
pub fn centred_gram<'py>(
    x: &Bound<'py, PyAny>,
    first: usize,
    y: Array<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    context: Option<&Settings>,
) -> PyResult<(f64, [Floats<'py>; 3])> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let weights = optional_slice(&weights)?;
    let responses = Responses { y: host::matrix(&y)?, weights };
    let CentredGram { weight, mean, products, target_squares } = if x.hasattr("indptr")? {
        let csr = x.extract::<Csr<'_>>()?;
        let x = csr.view()?;
        run_interruptible(py, |cancellation| {
            CentredGram::of_sparse(&runtime, &x, responses, cancellation)
        })
    } else {
        let (x, rows) = (input(x, &mut blocks)?, first..first.saturating_add(responses.y.rows()));
        run_interruptible(py, |cancellation| {
            CentredGram::of_dense(&runtime, (&x, rows), responses, cancellation)
        })
    }?;
    Ok((weight, [mean, products, target_squares].map(|values| PyArray1::from_vec(py, values))))
}
