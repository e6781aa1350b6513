//! Guessing from a small sample whether a fit will need more than its Gram matrix.
//!
//! The guess only chooses between Ferrolane and scikit-learn, so a wrong one costs only time.

use ferrolane_kernels::ops::least_squares::{DesignMatrix, Samples};
use ferrolane_linalg::normal::Gram;
use ferrolane_linalg::{from_fn, product};

use super::problem::Problem;
use crate::error::Result;
use crate::exec::dataset::near_mean;

/// The sample has one in this many of the columns, and this many rows for each of all the columns.
const COLUMN_STEP: usize = 3;
const ROWS_PER_COLUMN: usize = 2;

/// A sample of uncorrelated columns magnifies rounding by under 6. If singular values fall off
/// evenly, the magnification of all columns is at least the cube of the sample's.
const MAX_MAGNIFICATION: f64 = 16.0;

/// A column that is within this factor of the cut-off is likely to be cut off.
const NEAR_CUTOFF: f64 = 3.0;

/// Whether the columns look ill-conditioned. For no more rows than features, the rows are judged.
pub fn looks_hard(samples: Samples<'_>, problem: &Problem) -> Result<bool> {
    let Samples { x, weights, .. } = samples;
    let shift = match problem.intercept {
        true => near_mean(x.rows(), weights, |rows| Ok([x.rows_at(rows)?, Vec::new()]))?,
        false => vec![0.0; 1 + x.cols()],
    };
    let (side, dual) = (x.rows().min(x.cols()), x.rows() <= x.cols());
    let design = DesignMatrix { samples, shift: &shift, dual };
    let rows = design.rows(0..design.shape().0.min(ROWS_PER_COLUMN * side))?;
    // The primal form starts with a column of ones.
    let columns = rows.get(.., usize::from(!dual)..);

    let norms: Vec<_> = columns.col_iter().map(|column| column.norm_l2()).collect();
    let longest = norms.iter().copied().fold(0.0, f64::max);
    let too_short = NEAR_CUTOFF * problem.cutoff.unwrap_or(0.0) * longest;
    if norms.iter().any(|&norm| norm > 0.0 && norm < too_short) {
        return Ok(true);
    }
    let count = side.div_ceil(COLUMN_STEP);
    let some = from_fn(columns.nrows(), count, |i, j| columns[(i, j * COLUMN_STEP)])?;
    let matrix = product(some.transpose(), some.as_ref())?;
    let gram = Gram { squares: (0..count).map(|j| matrix[(j, j)]).collect(), matrix };
    Ok(gram.low_rank(MAX_MAGNIFICATION)?.is_none())
}
