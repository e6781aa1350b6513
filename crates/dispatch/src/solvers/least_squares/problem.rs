//! What a linear fit is asked for and gives, and the steps that all its methods share.

use std::collections::BTreeSet;

use ferrolane_kernels::{NoMemory, Precision};
use ferrolane_linalg::{Cutoff, Mat, Solution};

use super::effort::Effort;
use crate::cancellation::Cancellation;
use crate::error::{Error, Result};

/// A fit can be stopped after writing about this many numbers of a large result.
pub const WRITTEN_BETWEEN_CHECKS: usize = 1 << 20;

/// A cut-off of at least this drops every direction that is only rounding.
const ABOVE_ROUNDING: f64 = 1e-12;

/// A penalty whose root is below this share of a column's norm lets the column's rounding move the
/// coefficients by more than about 1e-10 of their norm.
const FAINT_PENALTY: f64 = 1e-3;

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
    /// How much time goes into the last digits.
    pub effort: Effort,
}

/// A finished linear fit.
#[derive(Debug)]
pub struct Fitted {
    /// `[target][feature]`
    pub coef: Vec<f64>,
    /// One for each target.
    pub intercept: Vec<f64>,
    /// The rank of the centred and weighted input, if some target has no penalty, and its singular
    /// values, if there is a cut-off.
    pub spectrum: Option<(usize, Vec<f64>)>,
}

impl Problem {
    /// A fit with the full effort.
    pub fn new(
        intercept: bool,
        alphas: Vec<f64>,
        cutoff: Option<f64>,
        precision: Precision,
    ) -> Self {
        Self { intercept, alphas, cutoff, precision, effort: Effort::FULL }
    }

    /// Checks it against the shapes of `X` and `y`, and gives it an alpha for each target.
    pub(crate) fn checked(&self, x: (usize, usize), y: (usize, usize)) -> Result<Self> {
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

    /// Which singular values count, given that the matrix has at most `max_rank` of them.
    pub(crate) fn cutoff_within(&self, max_rank: usize) -> Option<Cutoff> {
        self.cutoff.map(|share| Cutoff { share, max_rank })
    }

    /// Whether dependent columns must be found before solving, among columns of these `norms`.
    /// Otherwise the cut-off or the penalty keeps their rounding out of the result.
    pub(crate) fn needs_pivoting(&self, norms: &[f64]) -> bool {
        let longest = norms.iter().copied().fold(0.0, f64::max);
        !self.cuts_off_rounding() && self.least_alpha().sqrt() <= FAINT_PENALTY * longest
    }

    fn cuts_off_rounding(&self) -> bool {
        self.cutoff.is_some_and(|share| share >= ABOVE_ROUNDING)
    }

    /// The number of factorisations that the penalties take.
    pub(crate) fn distinct_alphas(&self) -> usize {
        self.alphas.iter().map(|alpha| alpha.to_bits()).collect::<BTreeSet<_>>().len()
    }

    pub(crate) fn least_alpha(&self) -> f64 {
        self.alphas.iter().copied().fold(f64::INFINITY, f64::min)
    }

    /// The norm of the rounding error in a column of `len` elements, after it has been factored.
    /// `norm` is that of the centred column, and `offset` that of what centring took from it.
    pub(crate) fn rounding(&self, len: usize, norm: f64, offset: f64) -> f64 {
        // The error of a factorisation grows slowly with the number of terms in its sums.
        let of_arithmetic = 16.0 * f64::EPSILON * (len as f64).powf(0.25) * norm;
        // A sum of timestamps differs from its parts by half a unit in the last place, which is
        // only rounding. The cap keeps a column whose whole spread is that small from counting as such.
        let of_input = (0.5 * f64::EPSILON * offset).min(1e-3 * norm);
        let drops_input =
            self.cutoff.map_or(self.effort.drops_input_rounding, |_| self.cuts_off_rounding());
        of_arithmetic + if drops_input { of_input } else { 0.0 }
    }

    pub(crate) fn less_penalty(&self, mut gradient: Mat<f64>, coef: &Mat<f64>) -> Mat<f64> {
        for (target, alpha) in self.alphas.iter().enumerate() {
            (0..coef.nrows()).for_each(|j| gradient[(j, target)] -= alpha * coef[(j, target)]);
        }
        gradient
    }

    /// The result, given the mean of `[1, x, y]` as a shift and a small rest. There are `rows` rows,
    /// of which `weighted_rows` have weight.
    pub(crate) fn finish(
        &self,
        Solution { coef, rank, singular }: Solution,
        [shift, rest]: [&[f64]; 2],
        (rows, weighted_rows): (usize, usize),
        cancellation: &Cancellation<'_>,
    ) -> Result<Fitted> {
        let (features, targets) = coef.shape();
        let offset = |mean: &[f64], target: usize| {
            let fitted: f64 =
                coef.col_as_slice(target).iter().zip(&mean[1..]).map(|(coef, x)| coef * x).sum();
            mean[1 + features + target] - fitted
        };
        let largest = match self.precision {
            Precision::Single => f32::MAX.into(),
            Precision::Double => f64::MAX,
        };
        let (mut flat, mut intercept) = (NoMemory::zeroed(targets, features)?, vec![0.0; targets]);
        for (target, row) in flat.chunks_exact_mut(features).enumerate() {
            if target.is_multiple_of(WRITTEN_BETWEEN_CHECKS.div_ceil(features)) {
                cancellation.check()?;
            }
            row.copy_from_slice(coef.col_as_slice(target));
            intercept[target] = offset(shift, target) + offset(rest, target);
            let is_in_range = |all: bool, x: &f64| all & (x.abs() <= largest);
            if !row.iter().chain([&intercept[target]]).fold(true, is_in_range) {
                return Err(Error::overflow());
            }
        }
        let spectrum =
            match self.cutoff_within(weighted_rows - usize::from(self.intercept)).zip(singular) {
                Some((cutoff, mut values)) => {
                    values.resize(rows.min(features), 0.0);
                    Some((cutoff.rank(&values), values))
                }
                None => (self.least_alpha() == 0.0).then_some((rank, Vec::new())),
            };
        Ok(Fitted { coef: flat, intercept, spectrum })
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
