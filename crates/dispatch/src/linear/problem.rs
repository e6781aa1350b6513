//! What a linear fit is asked for and gives, and the steps that all its methods share.

use std::sync::Arc;

use ferrolane_kernels::least_squares::normal::Equations;
use ferrolane_kernels::least_squares::{Mat, Solution, add};
use ferrolane_kernels::{Found, Precision};

use crate::error::{Error, Result};
use crate::team::Team;

/// The Gram matrix serves while it magnifies its rounding by at most this, which leaves 7 digits:
/// all of an `f32`, and enough for one step of refinement to give all that an `f64` can have.
const MAX_MAGNIFICATION: f64 = 1e8;

/// Up to this magnification, an `f64` result is right to 1e-12 without refinement.
const HARMLESS_MAGNIFICATION: f64 = 32.0;

/// Where no cut-off is asked for, singular values below this share of the largest are rounding.
const NOISE: f64 = 1e-13;

/// The rows of `X` whose mean is taken as the shift, before the true mean is known.
pub const SAMPLED_ROWS: usize = 16;

/// The settings of a linear fit.
#[derive(Clone, Debug)]
pub struct Problem {
    /// Whether there is an intercept.
    pub intercept: bool,
    /// The ridge penalty: one for all targets, or one for each.
    pub alphas: Vec<f64>,
    /// Singular values up to this share of the largest count as zero. With `None`, they and the
    /// rank are not wanted.
    pub cutoff: Option<f64>,
    /// What the result will be rounded to.
    pub precision: Precision,
}

/// A finished linear fit.
#[derive(Debug)]
pub struct Fitted {
    /// `[target][feature]`
    pub coef: Vec<f64>,
    /// One for each target.
    pub intercept: Vec<f64>,
    /// The rank and the singular values of the centred and weighted input, if they were computed.
    pub spectrum: Option<(usize, Vec<f64>)>,
}

impl Problem {
    /// Checks it against the shapes of `X` and `y`, and gives it an alpha for each target.
    pub(super) fn checked(&self, x: (usize, usize), y: (usize, usize)) -> Result<Self> {
        check_shapes(x, y)?;
        let (penalties, targets) = (self.alphas.len(), y.1);
        let bad_alpha = self.alphas.iter().find(|alpha| !(0.0..f64::INFINITY).contains(alpha));
        Err(Error::Invalid(match (bad_alpha, self.cutoff) {
            _ if penalties != 1 && penalties != targets => {
                format!("there are {penalties} alphas, but y has {targets} target(s)")
            }
            (Some(alpha), _) => format!("alpha is {alpha}, but must be finite and not negative"),
            (_, Some(tol)) if !(0.0..1.0).contains(&tol) => {
                format!("tol is {tol}, but must be at least 0 and below 1")
            }
            _ => {
                let alphas = self.alphas.iter().copied().cycle().take(targets).collect();
                return Ok(Self { alphas, ..*self });
            }
        }))
    }

    /// How many of `singular` count, given that only `rows` rows have weight.
    pub(super) fn rank(&self, singular: &[f64], rows: usize) -> usize {
        let rounding = 2.0 * f64::EPSILON * (singular.len() as f64).sqrt();
        let least = singular[0] * self.cutoff.unwrap_or(NOISE).max(rounding);
        singular
            .iter()
            .filter(|&&value| value > least)
            .count()
            .min(rows - usize::from(self.intercept))
    }

    /// Solves through the Gram matrix, unless that would be inaccurate or it lacks full rank.
    /// `residual` gives what some coefficients leave of `right`, from the data itself, for refinement.
    pub(super) fn by_gram(
        &self,
        (gram, squares): (Mat<f64>, Vec<f64>),
        right: Mat<f64>,
        Team { threads, watch }: Team<'_>,
        residual: Option<impl FnOnce(&Mat<f64>) -> Result<Mat<f64>>>,
    ) -> Result<Option<Solution>> {
        let work = (gram.nrows() as f64).powi(3);
        let equations = Arc::new(Equations { gram, squares, alphas: self.alphas.clone(), threads });
        let solve = |right: Mat<f64>| -> Result<_> {
            let (equations, work) = (equations.clone(), work * right.ncols() as f64 / 6.0);
            Ok(watch.apart(work, move || equations.solve(right.as_ref()))??)
        };
        let Some((mut coef, magnification)) =
            solve(right)?.filter(|(_, by)| *by <= MAX_MAGNIFICATION)
        else {
            return Ok(None);
        };
        let needs_refining =
            self.precision == Precision::Double && magnification > HARMLESS_MAGNIFICATION;
        if needs_refining && residual.is_none() {
            return Ok(None);
        }
        let mut singular = None;
        if self.cutoff.is_some() {
            let equations = equations.clone();
            let values =
                watch.apart(4.0 * work, move || equations.singular_values(magnification))??;
            if self.rank(&values, usize::MAX) < values.len() {
                return Ok(None);
            }
            singular = Some(values);
        }
        if let Some(residual) = residual.filter(|_| needs_refining) {
            let left = self.less_penalty(residual(&coef)?, &coef);
            let Some((step, _)) = solve(left)? else { return Ok(None) };
            add(coef.as_mut(), step.as_ref());
        }
        Ok(Some((coef, singular)))
    }

    pub(super) fn less_penalty(&self, mut gradient: Mat<f64>, coef: &Mat<f64>) -> Mat<f64> {
        for (target, alpha) in self.alphas.iter().enumerate() {
            (0..coef.nrows()).for_each(|j| gradient[(j, target)] -= alpha * coef[(j, target)]);
        }
        gradient
    }

    /// The result, given the mean of `[1, x, y]` as a shift and a small rest.
    pub(super) fn finish(
        &self,
        (coef, singular): Solution,
        [shift, rest]: [&[f64]; 2],
        rows: usize,
    ) -> Result<Fitted> {
        let (features, targets) = coef.shape();
        let offset = |mean: &[f64], target: usize| {
            let fitted: f64 =
                coef.col(target).iter().zip(&mean[1..]).map(|(coef, x)| coef * x).sum();
            mean[1 + features + target] - fitted
        };
        let intercept: Vec<_> = (0..targets).map(|t| offset(shift, t) + offset(rest, t)).collect();
        let coef: Vec<_> = coef.col_iter().flat_map(|column| column.iter().copied()).collect();
        if (Found::among(&coef) | Found::among(&intercept)).any() {
            return Err(Error::overflow());
        }
        Ok(Fitted {
            coef,
            intercept,
            spectrum: singular.map(|values| (self.rank(&values, rows), values)),
        })
    }
}

pub fn check_shapes((rows, features): (usize, usize), y: (usize, usize)) -> Result<()> {
    Err(Error::Invalid(match y {
        _ if features == 0 => "X has no features, but at least 1 is needed".into(),
        (found, _) if found != rows => format!("y has {found} rows, but X has {rows}"),
        (_, 0) => "y has no targets, but at least 1 is needed".into(),
        _ => return Ok(()),
    }))
}

/// How many rows have any weight.
pub fn weighted_rows(rows: usize, weights: Option<&[f64]>) -> usize {
    weights.map_or(rows, |weights| weights.iter().filter(|&&weight| weight > 0.0).count())
}

/// A row near the weighted mean of `[0, x, y]`, and equal to any column that is constant: the mean
/// of the heaviest row in each of a few stretches. `fetch` gives such rows of `x` and of `y`.
pub fn near_mean(
    rows: usize,
    weights: Option<&[f64]>,
    fetch: impl FnOnce(&[usize]) -> Result<[Vec<f64>; 2]>,
) -> Result<Vec<f64>> {
    let (weight, stretch) =
        (|row: usize| weights.map_or(1.0, |all| all[row]), rows.div_ceil(SAMPLED_ROWS));
    let heaviest = |first: usize| {
        let among = first..rows.min(first + if weights.is_some() { stretch } else { 1 });
        among.max_by(|&a, &b| weight(a).total_cmp(&weight(b)))
    };
    let mut sampled: Vec<_> = (0..rows).step_by(stretch).filter_map(heaviest).collect();
    sampled.sort_by(|&a, &b| weight(b).total_cmp(&weight(a)));
    let total: f64 = sampled.iter().map(|&row| weight(row)).sum();
    let mut mean = vec![0.0];
    for values in fetch(&sampled)? {
        let width = values.len() / sampled.len();
        mean.extend((0..width).map(|j| {
            let offsets = values[j..].iter().step_by(width).map(|value| value - values[j]);
            values[j]
                + offsets
                    .zip(&sampled)
                    .map(|(offset, &row)| weight(row) / total * offset)
                    .sum::<f64>()
        }));
    }
    Ok(mean)
}
