//! The dual form, for no more rows than features: the coefficients as a sum of the rows.
//!
//! Centred rows are dependent, since they sum to zero. One made-up feature along that dependence,
//! the *pad*, restores full rank and changes no coefficient. It adds a singular value, its length.

use ferrolane_kernels::least_squares::{Mat, Samples, Tall, Triangle, add_product};

use super::factored::mean_of;
use super::problem::{Fitted, Problem, weighted_rows};
use crate::error::Result;
use crate::team::Team;

pub fn fit(samples: Samples<'_>, problem: &Problem, team: Team<'_>) -> Result<Fitted> {
    let (rows, features, targets) = (samples.x.rows(), samples.x.cols(), samples.y.cols());
    let (shift, total) = mean_of(samples, problem.intercept, team)?;
    let (tall, y) = (Tall { samples, shift: &shift, dual: true }, samples.y.to_f64()?);
    let root = |row: usize| samples.weights.map_or(1.0, |weights| weights[row].sqrt());
    let y = Mat::from_fn(rows, targets, |i, t| {
        root(i) * (y[i * targets + t] - shift[1 + features + t])
    });
    // As long as the other singular values are on average, so that it costs no accuracy.
    let pad_for = |norm: f64| {
        let length = if problem.intercept { norm / (rows as f64).sqrt() } else { 0.0 };
        Mat::from_fn(1, rows, |_, i| length * (root(i) / total.sqrt()))
    };
    let weighted = weighted_rows(rows, samples.weights);

    let mut gram = team.gram(&tall, rows)?;
    let (mut pad, mut scale) = (pad_for((0..rows).map(|i| gram[(i, i)]).sum::<f64>().sqrt()), 1.0);
    add_product(gram.as_mut(), pad.transpose(), pad.as_ref(), 1.0);
    let squares = (0..rows).map(|i| gram[(i, i)]).collect();
    let by_gram = problem.by_gram((gram, squares), y.clone(), team.watch, |shares| {
        let (mut left, mut along) =
            (&y - team.gradient(&tall, shares.as_ref())?, Mat::zeros(1, targets));
        add_product(along.as_mut(), pad.as_ref(), shares.as_ref(), 1.0);
        add_product(left.as_mut(), pad.transpose(), along.as_ref(), -1.0);
        Ok(left)
    })?;
    let (shares, mut singular) = match by_gram {
        Some(solved) => solved,
        None => {
            let mut triangle = Triangle::new(rows, rows)?;
            team.absorb(&mut triangle, &tall)?;
            let norm = triangle.0.norm_l2();
            (pad, scale) = (pad_for(norm), if norm > 0.0 { norm } else { 1.0 });
            triangle.merge(pad.clone().as_mut(), &|| true);
            let (ours, with_pad) = (problem.clone(), weighted + usize::from(problem.intercept));
            team.watch.apart(
                16.0 * (rows as f64).powi(2) * (rows + targets) as f64,
                move || {
                    triangle.solve_squared(
                        y.as_ref(),
                        scale,
                        &ours.alphas,
                        Some(&|values| ours.rank(values, with_pad)),
                    )
                },
            )??
        }
    };
    if let Some(values) = singular.as_mut().filter(|_| problem.intercept) {
        let length = pad.norm_l2();
        let off = |index: &usize| (values[*index] - length).abs();
        values.remove((0..rows).min_by(|a, b| off(a).total_cmp(&off(b))).unwrap_or(0));
        values.push(0.0);
    }
    let coef = team.product(&tall, shares.as_ref())? / scale;
    problem.finish((coef, singular), [&shift, &vec![0.0; shift.len()]], weighted)
}
