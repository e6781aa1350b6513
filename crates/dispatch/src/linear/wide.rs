//! The dual form, for no more rows than features: the coefficients as a sum of the rows.
//!
//! Centred rows are dependent, since they sum to zero. One made-up feature along that dependence,
//! the *pad*, restores full rank and changes no coefficient. It adds a singular value, its length.

use std::sync::{Arc, OnceLock};

use ferrolane_kernels::NoMemory;
use ferrolane_kernels::least_squares::{
    Mat, Reflections, Samples, Solution, Tall, add_product, by_penalty, zeros,
};

use super::factored::mean_of;
use super::passes::runs;
use super::problem::{Fitted, Problem, weighted_rows};
use crate::error::Result;
use crate::team::Team;

struct Dual<'a> {
    tall: Tall<'a>,
    /// Centred and weighted.
    y: Mat<f64>,
    /// The pad at unit length, as a row. It is zero if there is no intercept.
    direction: Mat<f64>,
    weighted_rows: usize,
    problem: &'a Problem,
    team: Team<'a>,
}

pub fn fit(samples: Samples<'_>, problem: &Problem, team: Team<'_>) -> Result<Fitted> {
    let (rows, features, targets) = (samples.x.rows(), samples.x.cols(), samples.y.cols());
    let ((shift, total), y) = (mean_of(samples, problem.intercept, team)?, samples.y.to_f64()?);
    let root = |row: usize| samples.weights.map_or(1.0, |weights| weights[row].sqrt());
    let dual = Dual {
        tall: Tall { samples, shift: &shift, dual: true },
        y: Mat::from_fn(rows, targets, |i, t| {
            root(i) * (y[i * targets + t] - shift[1 + features + t])
        }),
        direction: Mat::from_fn(1, rows, |_, i| {
            f64::from(problem.intercept) * root(i) / total.sqrt()
        }),
        weighted_rows: weighted_rows(rows, samples.weights),
        problem,
        team,
    };
    let ((coef, mut singular), pad) = dual.by_gram()?.map_or_else(|| dual.by_reflections(), Ok)?;
    if let Some(values) = singular.as_mut().filter(|_| problem.intercept) {
        let off = |index: &usize| (values[*index] - pad).abs();
        values.remove((0..rows).min_by(|a, b| off(a).total_cmp(&off(b))).unwrap_or(0));
        values.push(0.0);
    }
    problem.finish((coef, singular), [&shift, &vec![0.0; shift.len()]], dual.weighted_rows)
}

impl Dual<'_> {
    /// The pad and its length, for data of this norm. It is as long as the other singular values are
    /// on average, so that it costs no accuracy.
    fn pad(&self, norm: f64) -> (Mat<f64>, f64) {
        let length = norm / (self.y.nrows() as f64).sqrt();
        (&self.direction * length, length)
    }

    fn by_gram(&self) -> Result<Option<(Solution, f64)>> {
        let (Self { tall, y, team, .. }, rows) = (self, self.y.nrows());
        let mut gram = team.gram(tall, rows)?;
        let (pad, length) = self.pad((0..rows).map(|i| gram[(i, i)]).sum::<f64>().sqrt());
        add_product(gram.as_mut(), pad.transpose(), pad.as_ref(), 1.0);
        let squares = (0..rows).map(|i| gram[(i, i)]).collect();
        let residual = |shares: &Mat<f64>| {
            let (mut left, mut along) =
                (y - team.gradient(tall, shares.as_ref())?, Mat::zeros(1, y.ncols()));
            add_product(along.as_mut(), pad.as_ref(), shares.as_ref(), 1.0);
            add_product(left.as_mut(), pad.transpose(), along.as_ref(), -1.0);
            Ok(left)
        };
        // The sum of rows cancels however well its shares are refined, and predictions magnify that.
        // A ridge fit is no worse for it than scikit-learn's, which takes the same sum.
        let may_refine = self.problem.alphas.iter().all(|&alpha| alpha > 0.0);
        let solved = self.problem.by_gram(
            (gram, squares),
            y.clone(),
            *team,
            may_refine.then_some(residual),
        )?;
        solved
            .map(|(shares, singular)| {
                Ok(((team.product(tall, shares.as_ref())?, singular), length))
            })
            .transpose()
    }

    /// Factors groups of features, and then their triangles. The groups' reflections are made again
    /// when they are applied, since together they are as large as `X`.
    fn by_reflections(&self) -> Result<(Solution, f64)> {
        let (Self { tall, team, .. }, (features, rows)) = (self, self.tall.shape());
        let (groups, go_on) =
            (runs(features, (4 * features * rows).isqrt()), || team.watch.check().is_ok());
        let factor = |group: usize| Reflections::of(tall.rows(groups[group].clone())?, &go_on);
        let (mut stack, failure) =
            (zeros((groups.len() + 1) * rows + 1, rows)?, OnceLock::<NoMemory>::new());
        let keep = |target: &mut Mat<f64>, first: usize, part: Result<Mat<f64>, _>| match part {
            Ok(part) => target.subrows_mut(first, part.nrows()).copy_from(part),
            Err(error) => _ = failure.set(error),
        };
        team.in_order(
            groups.len(),
            |group| Ok(factor(group)?.triangle.0),
            |group, upper| keep(&mut stack, group * rows, upper),
        )?;
        let ((pad, length), used) = (self.pad(stack.norm_l2()), groups.len() * rows);
        stack.subrows_mut(used, 1).copy_from(pad);

        let (mut spread, mut singular) = (zeros(used, self.y.ncols())?, None);
        for (alpha, targets) in by_penalty(&self.problem.alphas) {
            (0..rows).for_each(|i| stack[(used + 1 + i, i)] = alpha.sqrt());
            let height = used + 1 + if alpha > 0.0 { rows } else { 0 };
            let all = Arc::new(Reflections::of(stack.get(..height, ..).to_owned(), &go_on)?);
            let y = Mat::from_fn(rows, targets.len(), |i, j| self.y[(i, targets[j])]);
            let (theirs, problem, threads) = (all.clone(), self.problem.clone(), team.threads);
            let with_pad = self.weighted_rows + usize::from(problem.intercept);
            let (middle, values) =
                team.watch.apart(16.0 * (rows as f64).powi(3), move || {
                    let rank = |values: &[f64]| problem.rank(values, with_pad);
                    theirs.triangle.solve_transposed(
                        y.clone(),
                        (alpha == 0.0).then_some(&rank),
                        threads,
                    )
                })??;
            for (&target, column) in targets.iter().zip(all.expand(middle.as_ref()).col_iter()) {
                spread.col_mut(target).copy_from(column.get(..used));
            }
            singular = singular.or(values);
        }

        let mut coef = zeros(features, self.y.ncols())?;
        let expand = |group: usize| Ok(factor(group)?.expand(spread.subrows(group * rows, rows)));
        team.in_order(groups.len(), expand, |group, part| {
            keep(&mut coef, groups[group].start, part)
        })?;
        failure.into_inner().map_or(Ok(((coef, singular), length)), |error| Err(error.into()))
    }
}
