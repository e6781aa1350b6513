//! The dual form, for no more rows than features: the coefficients as a sum of the rows.
//!
//! Centred rows are dependent, since they sum to zero. One made-up feature along that dependence,
//! the *pad*, restores full rank and changes no coefficient. It adds a singular value, its length.

use ferrolane_kernels::cpu::threads;
use ferrolane_kernels::ops::least_squares::{DesignMatrix, Samples};
use ferrolane_kernels::{NoMemory, Precision};
use ferrolane_linalg::normal::Gram;
use ferrolane_linalg::pivoting::Orthogonalised;
use ferrolane_linalg::{
    Mat, MatRef, Parallelism, Reflections, Solution, StreamingQr, add_product, copy_of, from_fn,
    least_norm, product, zeros,
};

use super::normal::{self, Equations};
use super::passes::runs;
use super::problem::{Fitted, Problem, weighted_rows};
use super::qr_state::mean_of;
use crate::error::Result;
use crate::exec::dataset::SAMPLED_ROWS;
use crate::exec::workers::Workers;

/// The sum of rows cancels however well its shares are refined, and predictions magnify that. Up to
/// this magnification they keep 12 digits.
const MAX_UNPENALISED_MAGNIFICATION: f64 = 4e3;

/// A feature that is this many times the size of a typical one dwarfs the others in every row.
const DWARFING: f64 = 1e6;

struct Dual<'a> {
    design: DesignMatrix<'a>,
    /// The targets, centred and weighted.
    y: Mat<f64>,
    /// The pad, as a row. It is zero if there is no intercept.
    pad: Mat<f64>,
    /// The norm of each row, centred, weighted and with the pad.
    norms: Vec<f64>,
    total_weight: f64,
    problem: &'a Problem,
    workers: Workers<'a>,
}

/// The fit, or `None` if the problem's effort declines it.
pub fn fit(
    samples: Samples<'_>,
    problem: &Problem,
    workers: Workers<'_>,
) -> Result<Option<Fitted>> {
    let (rows, features, targets) = (samples.x.rows(), samples.x.cols(), samples.y.cols());
    let (shift, total_weight) = mean_of(samples, problem.intercept, workers)?;
    let (y, y_mean) = (samples.y.to_f64()?, &shift[1 + features..]);
    let roots: Vec<_> = (0..rows).map(|row| root_weight(&samples, row)).collect();
    let y = from_fn(rows, targets, move |i, t| roots[i] * (y[i * targets + t] - y_mean[t]))?;
    let design = DesignMatrix { samples, shift: &shift, dual: true };
    let pad = zeros(1, rows)?;
    let mut dual = Dual { design, y, pad, norms: Vec::new(), total_weight, problem, workers };

    let mut solution = match dual.by_gram()? {
        Some(solution) => solution,
        None if problem.effort.declines_qr => return Ok(None),
        None => dual.by_reflections()?,
    };
    if let Some(values) = solution.singular.as_mut().filter(|_| problem.intercept) {
        let pad = dual.pad.norm_l2();
        values.resize(rows, 0.0);
        let off = |index: &usize| (values[*index] - pad).abs();
        values.remove((0..rows).min_by(|a, b| off(a).total_cmp(&off(b))).unwrap_or(0));
    }
    let counts = (rows, weighted_rows(rows, samples.weights));
    let rest = NoMemory::zeroed(shift.len(), 1)?;
    problem.finish(solution, [&shift, &rest], counts, workers.cancellation).map(Some)
}

fn root_weight(samples: &Samples<'_>, row: usize) -> f64 {
    samples.weights.map_or(1.0, |weights| weights[row].sqrt())
}

impl Dual<'_> {
    /// Sets the pad and the rows' norms, given those without the pad. The pad is as long as the other
    /// singular values are on average, so that it costs no accuracy.
    fn set_pad(&mut self, norms: Mat<f64>) {
        let length = norms.norm_l2() / (norms.nrows() as f64).sqrt();
        let scale = f64::from(self.problem.intercept) * length / self.total_weight.sqrt();
        for row in 0..norms.nrows() {
            self.pad[(0, row)] = scale * root_weight(&self.design.samples, row);
        }
        self.norms =
            (0..norms.nrows()).map(|row| norms[(row, 0)].hypot(self.pad[(0, row)])).collect();
    }

    fn by_gram(&mut self) -> Result<Option<Solution>> {
        let rows = self.y.nrows();
        let mut matrix = self.workers.gram(&self.design, rows)?;
        self.set_pad(from_fn(rows, 1, |row, _| matrix[(row, row)].sqrt())?);
        add_product(matrix.as_mut(), self.pad.transpose(), self.pad.as_ref(), 1.0);
        let gram = Gram { squares: (0..rows).map(|row| matrix[(row, row)]).collect(), matrix };
        let shares =
            normal::solve(self.problem, gram, copy_of(self.y.as_ref())?, self, self.workers)?;
        let Some(shares) = shares else { return Ok(None) };
        Ok(Some(Solution {
            coef: self.workers.product(&self.design, shares.coef.as_ref())?,
            ..shares
        }))
    }

    /// Factors groups of features, and then their triangles. The groups' reflections are made again
    /// when they are applied, since together they are as large as `X`.
    fn by_reflections(&mut self) -> Result<Solution> {
        let (design, workers, (features, rows)) = (self.design, self.workers, self.design.shape());
        let groups = runs(features, (4 * features * rows).isqrt());
        let should_continue = || workers.cancellation.check().is_ok();
        let parallelism = Parallelism {
            threads: (workers.threads / groups.len()).max(1),
            run: threads::run,
            should_continue: &should_continue,
        };
        let factor =
            |group: usize| Reflections::of(design.rows(groups[group].clone())?, 0.0, parallelism);
        let mut stack = zeros(groups.len() * rows + 1, rows)?;
        workers.try_in_order(
            groups.len(),
            |group| Ok(factor(group)?.qr.0),
            |group, upper| stack.subrows_mut(group * rows, rows).copy_from(upper),
        )?;
        self.set_pad(from_fn(rows, 1, |row, _| stack.col(row).norm_l2())?);
        stack.subrows_mut(groups.len() * rows, 1).copy_from(&self.pad);
        let stacked = self.solve_stack(stack)?;

        let mut coef = zeros(features, self.y.ncols())?;
        workers.try_in_order(
            groups.len(),
            |group| factor(group)?.expand(stacked.coef.subrows(group * rows, rows), parallelism),
            |group, part| coef.get_mut(groups[group].clone(), ..).copy_from(part),
        )?;
        Ok(Solution { coef, ..stacked })
    }

    /// The fit in which each row of `stack` is a feature.
    fn solve_stack(&self, stack: Mat<f64>) -> Result<Solution> {
        let (problem, samples) = (self.problem, &self.design.samples);
        let rounding = if problem.needs_pivoting(&self.norms) { self.rounding()? } else { None };
        let cutoff = problem.cutoff_within(weighted_rows(self.y.nrows(), samples.weights));
        let (y, alphas) = (copy_of(self.y.as_ref())?, problem.alphas.clone());
        let (height, rows) = (stack.nrows() as f64, stack.ncols() as f64);
        let factorisations = (1 + problem.distinct_alphas()) as f64;
        let work = rows * height * (8.0 * rows * factorisations + 4.0 * y.ncols() as f64);
        self.workers.dense(work, move |parallelism| {
            let all = Reflections::of(stack, 0.0, parallelism)?;
            let upper = all.qr.square();
            let search = |rounding: Vec<_>| Orthogonalised::if_dependent(upper, &rounding);
            let middle = match rounding.map(search).transpose()?.flatten() {
                Some(found) => {
                    let reduced =
                        StreamingQr::of(found.low_rank.factor.as_ref(), y.as_ref(), parallelism)?;
                    let solution = reduced.solve(&alphas, cutoff, parallelism)?;
                    Solution {
                        coef: found.expand(solution.coef.as_ref(), parallelism)?,
                        ..solution
                    }
                }
                None if alphas.iter().all(|&alpha| alpha == 0.0) => {
                    all.qr.solve_transposed(y, cutoff, parallelism)?
                }
                None => least_norm(upper, y, &alphas, None, parallelism)?,
            };
            Ok(Solution { coef: all.expand(middle.coef.as_ref(), parallelism)?, ..middle })
        })
    }

    /// Whether a few features dwarf the typical one, judged by some of the rows.
    fn has_dwarfing_features(&self) -> Result<bool> {
        let x = &self.design.samples.x;
        let sampled: Vec<_> = (0..x.rows()).step_by(x.rows().div_ceil(SAMPLED_ROWS)).collect();
        let (values, means) = (x.rows_at(&sampled)?, &self.design.shift[1..]);
        let size = |j: usize| {
            let column = values[j..].iter().step_by(x.cols());
            column.map(|value| (value - means[j]).abs()).fold(0.0, f64::max)
        };
        let mut sizes = NoMemory::zeroed(x.cols(), 1)?;
        sizes.iter_mut().enumerate().for_each(|(j, slot)| *slot = size(j));
        sizes.retain(|&size| size > 0.0);
        sizes.sort_unstable_by(f64::total_cmp);
        Ok(sizes.last().is_some_and(|largest| *largest > DWARFING * sizes[sizes.len() / 2]))
    }
}

impl Equations for Dual<'_> {
    fn gram_times(&self, shares: &Mat<f64>) -> Result<Mat<f64>> {
        let mut total = self.workers.gradient(&self.design, shares.as_ref())?;
        let along_pad = product(self.pad.as_ref(), shares.as_ref())?;
        add_product(total.as_mut(), self.pad.transpose(), along_pad.as_ref(), 1.0);
        Ok(total)
    }

    fn residual(&self, shares: &Mat<f64>) -> Result<Mat<f64>> {
        let mut residual = self.gram_times(shares)?;
        residual *= -1.0;
        residual += &self.y;
        Ok(residual)
    }

    fn rounding(&self) -> Result<Option<Vec<f64>>> {
        // The small features of such rows look like the rounding of the large ones. Reflections
        // keep each feature's rounding to itself, so with a penalty they still fit the small ones.
        if self.problem.least_alpha() > 0.0 && self.has_dwarfing_features()? {
            return Ok(None);
        }
        let features = self.design.shape().0;
        let mean = MatRef::from_column_major_slice(&self.design.shift[1..=features], features, 1);
        let mean_norm = mean.norm_l2();
        let rounding = |(row, &norm)| {
            self.problem.rounding(
                features,
                norm,
                root_weight(&self.design.samples, row) * mean_norm,
            )
        };
        Ok(Some(self.norms.iter().enumerate().map(rounding).collect()))
    }

    fn max_magnification(&self) -> f64 {
        // A ridge fit is no worse for the cancelling than scikit-learn's, which takes the same sum.
        let is_exposed = self.problem.precision == Precision::Double
            && self.problem.least_alpha() == 0.0
            && self.problem.effort.is_full();
        if is_exposed { MAX_UNPENALISED_MAGNIFICATION } else { f64::INFINITY }
    }
}
