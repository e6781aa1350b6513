//! What the scalers and Normalizer need of sparse rows.

use ferrolane_kernels::ops::scaling::ScaleEntries;
use ferrolane_kernels::{CsrMatrix, Form};

use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::exec::sparse::{SparseDataset, map_entries};
use crate::exec::workers::Workers;
use crate::input::Float;
use crate::runtime::Runtime;
use crate::weights::check_for_fit;

/// The weighted mean and variance of each column. `weights` has one for each row.
pub fn column_spreads(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    weights: Option<&[f64]>,
    cancellation: &Cancellation<'_>,
) -> Result<Vec<(f64, f64)>> {
    check_for_fit(weights)?;
    let executor = (runtime, Workers::new(runtime.threads, cancellation));
    SparseDataset::run_in(Form::Distinct, executor, "StandardScaler.fit", (x, weights), 1, |data| {
        data.spread(true)
    })
}

/// The greatest absolute value in each column.
pub fn column_magnitudes(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<Vec<f64>> {
    let executor = (runtime, Workers::new(runtime.threads, cancellation));
    SparseDataset::run_in(Form::Distinct, executor, "MaxAbsScaler.fit", (x, None), 1, |data| {
        data.magnitudes()
    })
}

/// The values of the entries after `op`.
pub fn scale_entries<F: Float>(
    runtime: &Runtime,
    op: ScaleEntries<'_>,
    x: &CsrMatrix<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<Vec<F>> {
    match (op, x.shape().1) {
        (ScaleEntries::Columns(factors), found) if factors.len() != found => {
            Err(Error::FeatureMismatch { found, expected: factors.len() })
        }
        _ => {
            map_entries(runtime, "transform", |x, out| op.run(x, out, F::from_f64), x, cancellation)
        }
    }
}

pub(super) fn shifts_zeros() -> Error {
    let problem = "this scaler shifts the values, so it needs dense input: use MaxAbsScaler, or \
                   StandardScaler without the mean";
    Error::Invalid(problem.into())
}
