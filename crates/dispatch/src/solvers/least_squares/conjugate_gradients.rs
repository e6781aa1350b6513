//! Conjugate gradients for least squares (CGLS), with a ridge penalty.
//!
//! The iterates are those of LSQR, and each is nearer to the solution of least norm than the last.
//! So stopping later than scikit-learn is enough to be nearer than it is. There is no preconditioner,
//! since one would lead to another solution where columns are dependent.

use ferrolane_kernels::NoMemory;
use ferrolane_linalg::Mat;

use crate::error::{Error, Result};

/// The tests of LSQR are made this much stricter, so that rounding cannot end it sooner.
const LSQR_MARGIN: f64 = 0.5;

/// That of conjugate gradients is made stricter still, since for wide input scikit-learn iterates on
/// the dual problem, whose residual is another.
const CG_MARGIN: f64 = 0.1;

/// Below this share of its terms, a gradient or a residual is only rounding. Further steps would diverge.
const ROUNDING: f64 = 16.0 * f64::EPSILON;

/// The most iterations for each feature, as in SciPy's conjugate gradients.
const ITERATIONS_PER_FEATURE: usize = 10;

/// A matrix `X` with a weight for each row.
pub trait Operator {
    fn features(&self) -> usize;

    fn weights(&self) -> Option<&[f64]>;

    /// The Frobenius norm of the weighted terms that its products add up, which sets their rounding.
    fn uncentred_norm(&self) -> f64;

    /// Writes `X vector` to `out`.
    fn times(&self, vector: &[f64], out: &mut [f64]) -> Result<()>;

    /// The column `Xᵀ W vector`.
    fn transposed_times(&self, vector: &[f64]) -> Result<Mat<f64>>;
}

/// The solver of scikit-learn whose test for convergence must be met, and its `tol`.
#[derive(Clone, Copy, Debug)]
pub enum Tolerance {
    /// The gradient is small beside the residual, or the residual beside the targets.
    Lsqr(f64),
    /// The gradient is small beside the first gradient.
    Cg(f64),
}

/// The inner product.
pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    let column =
        |values| ferrolane_linalg::MatRef::from_column_major_slice(values, left.len(), 1).col(0);
    ferrolane_linalg::dot(column(left), column(right))
}

/// The coefficients that minimise the weighted squared errors plus `alpha` times their squared norm.
pub fn solve(x: &dyn Operator, y: Vec<f64>, alpha: f64, tolerance: Tolerance) -> Result<Vec<f64>> {
    let weighted_squares = |values: &[f64]| match x.weights() {
        Some(weights) => values.iter().zip(weights).map(|(value, w)| w * value * value).sum(),
        None => dot(values, values),
    };
    // The steps square the gradient twice, so they are taken for targets near 1.
    let largest = y.iter().fold(0.0, |largest: f64, y| largest.max(y.abs()));
    let (features, mut residual) = (x.features(), y);
    let scale = 2_f64.powi(largest.log2().clamp(-1000.0, 1000.0) as i32);
    residual.iter_mut().for_each(|value| *value /= scale);

    let (mut coef, mut direction) =
        (NoMemory::zeroed(features, 1)?, NoMemory::zeroed(features, 1)?);
    let (mut product, uncentred_norm) = (NoMemory::zeroed(residual.len(), 1)?, x.uncentred_norm());
    let y_norm = f64::sqrt(weighted_squares(&residual));
    // `trace` is the square of LSQR's estimate of the norm of `X`: the trace of the Lanczos matrix.
    let (mut first_norm, mut last, mut trace) = (None, None::<(f64, f64)>, 0.0);
    for _ in 0..ITERATIONS_PER_FEATURE * features {
        let mut gradient = x.transposed_times(&residual)?;
        let gradient = gradient.col_as_slice_mut(0);
        add_multiple(gradient, -alpha, &coef);
        let squares = dot(gradient, gradient);
        let ratio = last.map_or(0.0, |(last_squares, _)| squares / last_squares);
        let from_last_step = last.map_or(0.0, |(_, step)| ratio / step);

        let (norm, residual_norm) = (squares.sqrt(), f64::sqrt(weighted_squares(&residual)));
        let is_within = |tol: f64, x_norm: f64| {
            norm <= tol * x_norm * residual_norm
                || residual_norm <= tol * (y_norm + x_norm * dot(&coef, &coef).sqrt())
        };
        let has_converged = match tolerance {
            Tolerance::Lsqr(tol) => {
                is_within(LSQR_MARGIN * tol.min(1.0), f64::sqrt(trace + from_last_step))
            }
            Tolerance::Cg(tol) => {
                norm <= CG_MARGIN * tol.min(1.0) * *first_norm.get_or_insert(norm)
            }
        };
        if !squares.is_finite() {
            return Err(Error::overflow());
        } else if has_converged || is_within(ROUNDING, uncentred_norm) {
            break;
        }

        direction.iter_mut().zip(&*gradient).for_each(|(p, g)| *p = g + ratio * *p);
        x.times(&direction, &mut product)?;
        let step = squares / (weighted_squares(&product) + alpha * dot(&direction, &direction));
        if !step.is_normal() {
            return Err(Error::overflow());
        }
        add_multiple(&mut coef, step, &direction);
        add_multiple(&mut residual, -step, &product);
        (last, trace) = (Some((squares, step)), trace + from_last_step + step.recip());
    }
    coef.iter_mut().for_each(|value| *value *= scale);
    Ok(coef)
}

fn add_multiple(total: &mut [f64], factor: f64, values: &[f64]) {
    total.iter_mut().zip(values).for_each(|(total, value)| *total += factor * value);
}
