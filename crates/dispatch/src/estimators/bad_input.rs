//! Telling bad input from overflow, after a reduction has given sums that are not finite.

use bytemuck::cast_slice;
use ferrolane_kernels::NonFinite;
use ferrolane_kernels::ops::scaling::{ColumnExtremes, ColumnMoments, Moments};

use crate::cancellation::Cancellation;
use crate::error::Result;
use crate::exec::dataset::reduce;
use crate::input::Input;
use crate::runtime::Runtime;

/// What is not finite in `x`, on the host or on a GPU.
pub fn not_finite(runtime: &Runtime, x: &Input<'_>) -> Result<NonFinite> {
    if let Input::Host(x) = x {
        return Ok(x.not_finite());
    }
    let state = |of| reduce(runtime, "the check of X", of, x, None, &Cancellation::default());
    // Both reductions skip NaN, so a column that has one comes out with less weight.
    let lacks_rows = |column: &Moments| column.mean.weight < x.shape().0 as f64;
    Ok(NonFinite {
        nan: cast_slice(&state(&ColumnMoments)?).iter().any(lacks_rows),
        infinity: NonFinite::among(&state(&ColumnExtremes)?).infinity,
    })
}
