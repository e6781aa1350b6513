//! The QR route: a triangle that takes rows in any number of pieces, and loses no accuracy.

use std::sync::Arc;

use ferrolane_kernels::least_squares::{Mat, Samples, Tall, Triangle, add, copy_of};
use ferrolane_kernels::{HostMatrix, Precision};

use super::problem::{Fitted, Problem, check_shapes, near_mean, weighted_rows};
use crate::error::{Error, Result, require_finite};
use crate::runtime::Runtime;
use crate::team::Team;
use crate::watch::Watch;
use crate::weights::{check_not_negative, check_weights};

/// Products of numbers in this range, and their rounding errors, neither overflow nor vanish.
const SAFE_TO_MULTIPLY: std::ops::Range<f64> = 1e-80..1e80;

/// Refining more targets than this would take many times longer than the factorisation.
const MAX_REFINED_TARGETS: usize = 8;

/// Columns this many times longer than the shortest would make it look like rounding.
const GIANT: f64 = 1e7;

/// Gives `Xᵀ (y - X coef)` for the centred and weighted data, whose mean is a shift plus a rest.
pub type Residual<'a> = &'a dyn Fn(&Mat<f64>, [&[f64]; 2]) -> Result<Mat<f64>>;

/// The triangle of `sqrt(weight) * ([1, x, y] - shift)`. With the ones first, its first row has the
/// means and the rest is the triangle of the centred data.
#[derive(Clone, Debug)]
pub struct Factored {
    triangle: Triangle,
    shift: Vec<f64>,
    rows: usize,
    weighted_rows: usize,
}

/// The weighted mean of `[0, x, y]`, or zeros if it is not `wanted`, and the total weight. Either
/// way this checks that the samples are finite.
pub fn mean_of(samples: Samples<'_>, wanted: bool, team: Team<'_>) -> Result<(Vec<f64>, f64)> {
    let Samples { x, y, weights } = samples;
    let mut shift = vec![0.0; 1 + x.cols() + y.cols()];
    let has_mean = wanted && weighted_rows(x.rows(), weights) > 0;
    if has_mean {
        shift = near_mean(x.rows(), weights, |rows| Ok([x.rows_at(rows)?, y.rows_at(rows)?]))?;
    }
    let sums = team.sums(&Tall { samples, shift: &shift, dual: false })?;
    if !sums.is_all_finite() {
        require_finite("X", x.not_finite())?;
        require_finite("y", y.not_finite())?;
        return Err(Error::overflow());
    }
    (1..shift.len()).filter(|_| has_mean).for_each(|j| shift[j] += sums[(j, 0)] / sums[(0, 0)]);
    Ok((shift, sums[(0, 0)]))
}

impl Factored {
    pub(super) fn new(features: usize, targets: usize) -> Result<Self> {
        let columns = features.saturating_add(targets).saturating_add(1);
        let triangle = Triangle::new(1 + features, columns)?;
        Ok(Self { triangle, shift: vec![0.0; columns], rows: 0, weighted_rows: 0 })
    }

    /// That of one batch, which is checked.
    pub fn of(
        runtime: &Runtime,
        x: HostMatrix<'_>,
        y: HostMatrix<'_>,
        weights: Option<&[f64]>,
        intercept: bool,
        watch: &Watch<'_>,
    ) -> Result<Self> {
        check_shapes((x.rows(), x.cols()), (y.rows(), y.cols()))?;
        check_weights(x.rows(), weights).and_then(|()| check_not_negative(weights))?;
        let (mut factored, team) =
            (Self::new(x.cols(), y.cols())?, Team { threads: runtime.threads, watch });
        factored.push(Samples { x, y, weights }, intercept, team).map(|()| factored)
    }

    /// The fit of its rows, which cannot be read again.
    pub fn finish(
        &self,
        runtime: &Runtime,
        problem: &Problem,
        watch: &Watch<'_>,
    ) -> Result<Fitted> {
        let problem = problem.checked((0, self.shape().0), (0, self.shape().1))?;
        match self.rows {
            0 => Err(Error::NoRows),
            _ => self.solve(&problem, Team { threads: runtime.threads, watch }, None),
        }
    }

    /// Its shape, counts, shift and triangle, to send to another process of the same version.
    pub fn to_numbers(&self) -> Vec<f64> {
        let counts = [self.shape().0, self.shape().1, self.rows, self.weighted_rows]
            .map(|count| count as f64);
        counts
            .iter()
            .chain(&self.shift)
            .chain(self.triangle.0.col_iter().flat_map(|column| column.iter()))
            .copied()
            .collect()
    }

    /// The reverse of [`to_numbers`](Self::to_numbers).
    pub fn from_numbers(numbers: &[f64]) -> Result<Self> {
        let invalid = || Error::Invalid("these are not the statistics of a linear fit".into());
        let (counts, rest) = numbers.split_first_chunk().ok_or_else(invalid)?;
        let [features, targets, rows, weighted_rows] = counts.map(|count| count as usize);
        let (height, width) =
            (features.saturating_add(1), features.saturating_add(targets).saturating_add(1));
        if width.checked_mul(height.saturating_add(1)) != Some(rest.len()) {
            return Err(invalid());
        }
        let (shift, upper) = rest.split_at(width);
        let triangle = Triangle(Mat::from_fn(height, width, |i, j| upper[j * height + i]));
        Ok(Self { triangle, shift: shift.to_vec(), rows, weighted_rows })
    }

    /// Fails unless more rows of these features and targets may be added.
    pub fn check_shape(&self, (features, targets): (usize, usize)) -> Result<()> {
        match self.shape() {
            (expected, _) if features != expected => {
                Err(Error::FeatureMismatch { found: features, expected })
            }
            (_, before) if targets != before => Err(Error::Invalid(format!(
                "y has {targets} target(s), but earlier batches had {before}"
            ))),
            _ => Ok(()),
        }
    }

    /// Features and targets.
    pub fn shape(&self) -> (usize, usize) {
        let (height, width) = self.triangle.0.shape();
        (height - 1, width - height)
    }

    /// Takes in `samples`. Bad ones change nothing.
    pub(super) fn push(
        &mut self,
        samples: Samples<'_>,
        intercept: bool,
        team: Team<'_>,
    ) -> Result<()> {
        let (mean, weight) = mean_of(samples, intercept, team)?;
        self.shift_to(self.shift_beside(&mean, weight));
        team.absorb(&mut self.triangle, &Tall { samples, shift: &self.shift, dual: false })?;
        self.rows += samples.x.rows();
        self.weighted_rows += weighted_rows(samples.x.rows(), samples.weights);
        Ok(())
    }

    /// Takes in the rows of `other`, which has the same shape.
    pub fn merge(&mut self, mut other: Self) {
        self.shift_to(self.shift_beside(&other.shift, other.weight()));
        other.shift_to(self.shift.clone());
        self.triangle.merge(other.triangle.0.as_mut(), &|| true);
        self.rows += other.rows;
        self.weighted_rows += other.weighted_rows;
    }

    fn weight(&self) -> f64 {
        self.triangle.0[(0, 0)].powi(2)
    }

    /// The mean of its rows and of others, from whichever side weighs more.
    fn shift_beside(&self, mean: &[f64], weight: f64) -> Vec<f64> {
        let mut sides = [(&self.shift[..], self.weight()), (mean, weight)];
        sides.sort_by(|a, b| a.1.total_cmp(&b.1));
        let [(light, little), (heavy, much)] = sides;
        let share = if little > 0.0 { little / (little + much) } else { 0.0 };
        heavy.iter().zip(light).map(|(heavy, light)| heavy + share * (light - heavy)).collect()
    }

    fn shift_to(&mut self, shift: Vec<f64>) {
        let root = self.triangle.0[(0, 0)];
        (1..shift.len()).for_each(|j| self.triangle.0[(0, j)] += root * (self.shift[j] - shift[j]));
        self.shift = shift;
    }

    /// If the rows can be read again, `residual` lets one step of refinement square the error.
    pub(super) fn solve(
        &self,
        problem: &Problem,
        Team { threads, watch }: Team<'_>,
        residual: Option<Residual<'_>>,
    ) -> Result<Fitted> {
        let (all, rows) = (&self.triangle.0, self.weighted_rows);
        if rows == 0 {
            return Err(Error::no_weight());
        }
        let (mut triangle, mut rest) =
            (Triangle(copy_of(all.get(1.., 1..))?), vec![0.0; all.ncols()]);
        if problem.intercept {
            (1..rest.len()).for_each(|j| rest[j] = all[(0, j)] / all[(0, 0)]);
        } else {
            triangle.merge(copy_of(all.get(..1, 1..))?.as_mut(), &|| true);
        }
        let (work, ours) =
            (16.0 * (all.nrows() as f64).powi(2) * all.ncols() as f64, problem.clone());
        let is_scale_free =
            problem.cutoff.is_none() && problem.alphas.iter().all(|&alpha| alpha == 0.0);
        let shrunk = if is_scale_free { shrink_giants(&mut triangle) } else { Vec::new() };
        let triangle = Arc::new(triangle);
        let (theirs, alphas) = (triangle.clone(), problem.alphas.clone());
        let solve =
            move || theirs.solve(&ours.alphas, &|singular| ours.rank(singular, rows), threads);
        let (mut coef, mut singular) = watch.apart(work, solve)??;

        for &(j, factor) in &shrunk {
            coef.row_mut(j).iter_mut().for_each(|coef| *coef *= factor);
        }
        let (x, y) = triangle.0.split_at_col(coef.nrows());
        let is_worthwhile = problem.precision == Precision::Double
            && shrunk.is_empty()
            && y.ncols() <= MAX_REFINED_TARGETS
            && singular.as_ref().is_none_or(|values| problem.rank(values, rows) == values.len())
            && [x, y].iter().all(|part| SAFE_TO_MULTIPLY.contains(&part.norm_max()));
        if let Some(residual) = residual.filter(|_| is_worthwhile) {
            let left = problem.less_penalty(residual(&coef, [&self.shift, &rest])?, &coef);
            let solve = move || triangle.solve_squared(left.as_ref(), &alphas);
            add(coef.as_mut(), watch.apart(work, solve)??.as_ref());
        }
        singular.iter_mut().for_each(|values| values.truncate(self.rows));
        problem.finish((coef, singular), [&self.shift, &rest], rows)
    }
}

/// Scales down the features that would hide others from the rank, and lists them with their factors.
fn shrink_giants(Triangle(upper): &mut Triangle) -> Vec<(usize, f64)> {
    let lengths: Vec<_> =
        upper.col_iter().take(upper.nrows()).map(|column| column.norm_l2()).collect();
    let most = GIANT
        * lengths.iter().filter(|&&length| length > 0.0).fold(f64::INFINITY, |a, &b| a.min(b));
    let giants: Vec<_> = (0..)
        .zip(lengths)
        .filter(|&(_, length)| length > most)
        .map(|(j, length)| (j, most / length))
        .collect();
    giants.iter().for_each(|&(j, factor)| upper.col_mut(j).iter_mut().for_each(|x| *x *= factor));
    giants
}
