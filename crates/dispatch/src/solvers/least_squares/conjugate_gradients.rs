//! Conjugate gradients for least squares (CGLS), with a ridge penalty.
//!
//! The iterates are those of scikit-learn's solver: LSQR, or conjugate gradients on the normal
//! equations or, for wide input, on their dual. Each is nearer to the solution of least norm than the
//! last, so stopping later is enough to be the nearer. There is no preconditioner, since one would lead
//! to another solution where columns are dependent.

use ferrolane_kernels::NoMemory;
use ferrolane_linalg::Mat;

use crate::error::{Error, Result};

/// scikit-learn's tolerance is multiplied by this, so that rounding cannot make a fit end sooner.
const MARGIN: f64 = 0.5;

/// Below this share of its terms, a gradient or a residual is only rounding. Further steps would diverge.
const ROUNDING: f64 = 16.0 * f64::EPSILON;

/// The most iterations for each unknown, as in SciPy's conjugate gradients.
const ITERATIONS_PER_UNKNOWN: usize = 10;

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
pub fn solve(
    x: &dyn Operator,
    mut y: Vec<f64>,
    alpha: f64,
    tolerance: Tolerance,
) -> Result<Vec<f64>> {
    // The steps take the fourth power of `X`, so both it and the targets are brought near 1.
    let power_of_two = |size: f64| 2_f64.powi(size.log2().clamp(-500.0, 500.0) as i32);
    let y_scale = power_of_two(y.iter().fold(0.0, |largest: f64, y| largest.max(y.abs())));
    let x_scale = power_of_two(x.uncentred_norm().max(alpha.sqrt()));
    y.iter_mut().for_each(|value| *value /= y_scale);
    let (x, alpha) = (&Scaled { x, factor: x_scale.recip() }, alpha / (x_scale * x_scale));
    let mut coef = match tolerance {
        Tolerance::Cg(tol) if x.features() > y.len() => wide(x, y, alpha, tol),
        _ => primal(x, y, alpha, tolerance),
    }?;
    coef.iter_mut().for_each(|value| *value *= y_scale / x_scale);
    Ok(coef)
}

/// An operator times a number.
struct Scaled<'a> {
    x: &'a dyn Operator,
    factor: f64,
}

impl Operator for Scaled<'_> {
    fn features(&self) -> usize {
        self.x.features()
    }

    fn weights(&self) -> Option<&[f64]> {
        self.x.weights()
    }

    fn uncentred_norm(&self) -> f64 {
        self.x.uncentred_norm() * self.factor
    }

    fn times(&self, vector: &[f64], out: &mut [f64]) -> Result<()> {
        let mut scaled = NoMemory::copied(vector)?;
        scaled.iter_mut().for_each(|value| *value *= self.factor);
        self.x.times(&scaled, out)
    }

    fn transposed_times(&self, vector: &[f64]) -> Result<Mat<f64>> {
        let mut product = self.x.transposed_times(vector)?;
        product *= self.factor;
        Ok(product)
    }
}

/// The dual solution. Under a penalty that is lost in rounding, that diverges if no coefficients fit the
/// targets exactly. So it is then kept only if it fits about as well as the primal solution.
fn wide(x: &dyn Operator, y: Vec<f64>, alpha: f64, tol: f64) -> Result<Vec<f64>> {
    if alpha > ROUNDING * x.uncentred_norm().powi(2) {
        return dual(x, y, alpha, tol);
    }
    let loss = |coef: &[f64]| -> Result<f64> {
        let mut errors = NoMemory::zeroed(y.len(), 1)?;
        x.times(coef, &mut errors)?;
        add_multiple(&mut errors, -1.0, &y);
        Ok(weighted_squares(x, &errors) + alpha * dot(coef, coef))
    };
    let safe = primal(x, NoMemory::copied(&y)?, alpha, Tolerance::Cg(tol))?;
    let limit = loss(&safe)? + tol.max(ROUNDING).powi(2) * weighted_squares(x, &y);
    match dual(x, NoMemory::copied(&y)?, alpha, tol) {
        Ok(coef) if loss(&coef)? <= limit => Ok(coef),
        Err(error) if error != Error::overflow() => Err(error),
        _ => Ok(safe),
    }
}

/// Solves `(X Xᵀ W + alpha) z = y`, and returns `Xᵀ W z`.
fn dual(x: &dyn Operator, mut residual: Vec<f64>, alpha: f64, tol: f64) -> Result<Vec<f64>> {
    let (mut coef, mut direction) =
        (NoMemory::zeroed(x.features(), 1)?, NoMemory::copied(&residual)?);
    let (mut product, mut squares) =
        (NoMemory::zeroed(residual.len(), 1)?, weighted_squares(x, &residual));
    let enough = squares * (MARGIN * tol.min(1.0)).max(ROUNDING).powi(2);
    for _ in 0..ITERATIONS_PER_UNKNOWN * residual.len() {
        if squares <= enough {
            break;
        }
        let change = x.transposed_times(&direction)?;
        let change = change.col_as_slice(0);
        let step = squares / (dot(change, change) + alpha * weighted_squares(x, &direction));
        if !step.is_normal() {
            return Err(Error::overflow());
        }
        x.times(change, &mut product)?;
        add_multiple(&mut coef, step, change);
        add_multiple(&mut residual, -step, &product);
        add_multiple(&mut residual, -step * alpha, &direction);
        let last_squares = std::mem::replace(&mut squares, weighted_squares(x, &residual));
        direction.iter_mut().zip(&residual).for_each(|(p, r)| *p = r + squares / last_squares * *p);
    }
    Ok(coef)
}

/// Solves `(Xᵀ W X + alpha) coef = Xᵀ W y`, keeping the residual of `y` and not that of those equations.
fn primal(
    x: &dyn Operator,
    mut residual: Vec<f64>,
    alpha: f64,
    tolerance: Tolerance,
) -> Result<Vec<f64>> {
    let (features, weighted_squares) = (x.features(), |values: &[f64]| weighted_squares(x, values));
    let (mut coef, mut direction) =
        (NoMemory::zeroed(features, 1)?, NoMemory::zeroed(features, 1)?);
    let (mut product, uncentred_norm) = (NoMemory::zeroed(residual.len(), 1)?, x.uncentred_norm());
    let y_norm = f64::sqrt(weighted_squares(&residual));
    // `trace` is the square of LSQR's estimate of the norm of `X`: the trace of the Lanczos matrix.
    let (mut first_norm, mut last, mut trace) = (None, None::<(f64, f64)>, 0.0);
    for _ in 0..ITERATIONS_PER_UNKNOWN * features {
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
                is_within(MARGIN * tol.min(1.0), f64::sqrt(trace + from_last_step))
            }
            Tolerance::Cg(tol) => norm <= MARGIN * tol.min(1.0) * *first_norm.get_or_insert(norm),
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
    Ok(coef)
}

fn weighted_squares(x: &dyn Operator, values: &[f64]) -> f64 {
    match x.weights() {
        Some(weights) => values.iter().zip(weights).map(|(value, w)| w * value * value).sum(),
        None => dot(values, values),
    }
}

fn add_multiple(total: &mut [f64], factor: f64, values: &[f64]) {
    total.iter_mut().zip(values).for_each(|(total, value)| *total += factor * value);
}
