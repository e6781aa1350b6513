//! Least squares over sparse rows, which are centred implicitly.
//!
//! With few columns, the Gram matrix is summed from the entries and solved as that of dense rows is.
//! With many, or where that would be inaccurate, [`conjugate_gradients`] iterates over the products.

use ferrolane_kernels::cpu::sparse::{ByFeature, dot};
use ferrolane_kernels::ops::least_squares::sparse::{add_gram, add_transposed_product};
use ferrolane_kernels::{CsrMatrix, HostMatrix, NoMemory, NonFinite};
use ferrolane_linalg::normal::Gram;
use ferrolane_linalg::{Mat, Solution, from_fn, zeros};

use super::conjugate_gradients::{self, Operator, Tolerance};
use super::effort::{Effort, MAYBE_SINGULAR};
use super::normal;
use super::problem::{Fitted, Problem, weighted_rows};
use crate::cancellation::Cancellation;
use crate::error::{Error, Result, require_finite};
use crate::exec::sparse::{Part, RawMoments, SparseDataset};
use crate::exec::workers::Workers;
use crate::runtime::Runtime;

/// The iterations that a target is expected to take, with a penalty and without.
const USUAL_ITERATIONS: (f64, f64) = (30.0, 100.0);

/// A Gram matrix is solved in the time of this many sparse multiply-adds for the cube of its side,
/// with a penalty and without. Without one, dependent columns must be set aside.
const SOLVING_COST: (f64, f64) = (0.02, 0.2);

/// A direct solution is the more accurate, so it may take this many multiply-adds longer.
const DIRECT_ALLOWANCE: f64 = 5e5;

/// Fits `problem`. If that takes iterations, they end no sooner than scikit-learn's would with this `tol`.
pub fn fit(
    runtime: &Runtime,
    (x, y): (&CsrMatrix<'_>, HostMatrix<'_>),
    weights: Option<&[f64]>,
    (problem, tol): (&Problem, f64),
    cancellation: &Cancellation<'_>,
) -> Result<Fitted> {
    let (problem, rows) = (&problem.checked(x.shape(), (y.rows(), y.cols()))?, x.shape().0);
    NoMemory::check(y.cols(), x.shape().1)?;
    let mut targets = y.to_f64()?;
    require_finite("y", NonFinite::among(&targets))?;
    Workers::for_linear_algebra(runtime.threads, cancellation, |workers| {
        SparseDataset::run((runtime, workers), "LinearRegression.fit", (x, weights), 1, |data| {
            let (total_weight, mut shift) =
                (weights.map_or(rows as f64, |all| all.iter().sum()), vec![0.0]);
            let mut moments = data.moments(true)?;
            let shift_of = |each: &RawMoments| match problem.intercept {
                true => each.shift(rows, total_weight),
                false => 0.0,
            };
            shift.extend(moments.iter().map(shift_of));
            let shifted = data.shifted(&shift[1..])?;
            if let Some(shifted) = &shifted {
                moments = shifted.moments(true)?;
            }
            let mean = |sum: f64| if problem.intercept { sum / total_weight } else { 0.0 };
            let mut rest: Vec<_> =
                [0.0].into_iter().chain(moments.iter().map(|each| mean(each.sum))).collect();
            // The second mean is what the rounding of the first has left.
            for means in [&mut shift, &mut rest] {
                means.extend(centre(&mut targets, y.cols(), weights, mean));
            }
            let squares: Vec<_> = moments.iter().map(|each| each.squares).collect();
            if NonFinite::among(&squares).any() {
                return Err(Error::overflow());
            }

            let design = Design {
                data: shifted.as_ref().unwrap_or(data),
                mean: &rest[1..=data.features],
                targets: &targets,
                squares: &squares,
            };
            let direct = match design.suits_gram(problem) {
                true => design.solve_directly(problem, &shift[1..], total_weight)?,
                false => None,
            };
            let solution = direct.map_or_else(|| design.iterate(problem, tol), Ok)?;
            let rows = (rows, weighted_rows(rows, weights));
            let fitted = problem.finish(solution, [&shift, &rest], rows, cancellation)?;
            Ok(Fitted { spectrum: None, ..fitted })
        })
    })
}

/// Takes from each of the `width` columns of `values` the `mean` of its weighted sum, and returns those.
fn centre(
    values: &mut [f64],
    width: usize,
    weights: Option<&[f64]>,
    mean: impl Fn(f64) -> f64,
) -> Vec<f64> {
    let mut means = vec![0.0; width];
    for (target, slot) in means.iter_mut().enumerate() {
        let column = values[target..].iter().step_by(width).enumerate();
        *slot = mean(column.map(|(row, y)| weights.map_or(1.0, |all| all[row]) * y).sum());
        values[target..].iter_mut().step_by(width).for_each(|y| *y -= *slot);
    }
    means
}

/// The rows less their mean, and the centred targets.
struct Design<'a> {
    data: &'a SparseDataset<'a>,
    /// It is zero without an intercept.
    mean: &'a [f64],
    /// `[row][target]`
    targets: &'a [f64],
    /// Each column's weighted sum of squares, before centring.
    squares: &'a [f64],
}

impl Design<'_> {
    /// The multiply-adds of summing the Gram matrix.
    fn gram_work(&self) -> usize {
        let rows = self.data.parts.iter().flat_map(|part| part.x.iter());
        rows.map(|row| (row.columns.len() + 1).pow(2) / 2).fold(0, usize::saturating_add)
    }

    /// Whether the Gram matrix is expected to be the faster method.
    fn suits_gram(&self, problem: &Problem) -> bool {
        let ((rows, features), targets) = (self.data.shape(), problem.alphas.len() as f64);
        let choose = |(with, without)| if problem.least_alpha() > 0.0 { with } else { without };
        let (side, iterations) = (features as f64, choose(USUAL_ITERATIONS).min(features as f64));
        let solving = side.powi(3) * choose(SOLVING_COST) * problem.distinct_alphas() as f64;
        let iteration = 2.0 * (self.data.entries() + 2 * (rows + features)) as f64;
        self.gram_work() as f64 + solving
            <= DIRECT_ALLOWANCE + targets * (iterations + 4.0) * iteration
    }

    /// The solution of the normal equations, unless it would be inaccurate. `shift` has been taken
    /// from the columns.
    fn solve_directly(
        &self,
        problem: &Problem,
        shift: &[f64],
        total_weight: f64,
    ) -> Result<Option<Solution>> {
        let ((rows, features), width) = (self.data.shape(), 1 + self.data.features);
        let multiply_adds = self.gram_work().div_ceil(self.data.entries() + rows);
        let sums = self.data.sum((width * width, multiply_adds), |part, sums| {
            add_gram(&part.x, part.weights, width, sums);
            Ok(())
        })?;
        let centred = |i: usize, j: usize| {
            sums[(1 + i) * width + 1 + j] - self.mean[i] * sums[(1 + j) * width]
        };
        let matrix = from_fn(features, features, |i, j| if i >= j { centred(i, j) } else { 0.0 })?;
        drop(sums);
        let rounding = |(squares, shift): (&f64, &f64)| {
            problem.rounding(rows, squares.sqrt(), total_weight.sqrt() * shift.abs())
        };
        let equations = Equations {
            design: self,
            rounding: self.squares.iter().zip(shift).map(rounding).collect(),
        };
        let targets = problem.alphas.len();
        let right = self.centred_transposed_product(targets, |part| {
            NoMemory::copied(&self.targets[part.rows.start * targets..part.rows.end * targets])
        })?;
        let gram = Gram { matrix, squares: self.squares.to_vec() };
        // There is no QR factorisation to turn to, and a rough Gram matrix still beats iterating.
        let effort = Effort { max_magnification: MAYBE_SINGULAR, refinements: 3, ..Effort::FULL };
        // For sparse input `tol` is the precision of the solution, and cuts off no singular value.
        let problem = Problem { effort, cutoff: None, ..problem.clone() };
        normal::solve(&problem, gram, right, &equations, self.data.workers)
    }

    fn iterate(&self, problem: &Problem, tol: f64) -> Result<Solution> {
        let (features, targets) = (self.data.features, problem.alphas.len());
        let tolerance =
            if problem.cutoff.is_some() { Tolerance::Lsqr(tol) } else { Tolerance::Cg(tol) };
        let mut coef = zeros(features, targets)?;
        for (target, &alpha) in problem.alphas.iter().enumerate() {
            let mut y = NoMemory::zeroed(self.data.shape().0, 1)?;
            let column = self.targets[target..].iter().step_by(targets);
            y.iter_mut().zip(column).for_each(|(y, &value)| *y = value);
            let solution = conjugate_gradients::solve(self, y, alpha, tolerance)?;
            coef.col_as_slice_mut(target).copy_from_slice(&solution);
        }
        Ok(Solution { coef, rank: features, singular: None })
    }

    /// `Xᵀ W F` for the centred `X`, where `factors` gives a part's rows of `F`, each of this `width`.
    fn centred_transposed_product(
        &self,
        width: usize,
        factors: impl Fn(&Part<'_>) -> Result<Vec<f64>, NoMemory> + Sync,
    ) -> Result<Mat<f64>> {
        let features = self.data.features;
        let sums = self.data.sum(((1 + features) * width, width), |part, sums| {
            let mut factors = factors(part)?;
            for (row, weight) in
                factors.chunks_exact_mut(width).zip(part.weights.unwrap_or_default())
            {
                row.iter_mut().for_each(|factor| *factor *= weight);
            }
            add_transposed_product(&part.x, &factors, width, sums);
            Ok(())
        })?;
        Ok(from_fn(features, width, |j, t| sums[(1 + j) * width + t] - self.mean[j] * sums[t])?)
    }

    /// `Xᵀ W (y - X coef)` for the centred `X`. Without `targets`, `y` counts as zero.
    fn residual(&self, coef: &Mat<f64>, targets: Option<&[f64]>) -> Result<Mat<f64>> {
        let (features, width) = coef.shape();
        let by_feature = ByFeature::from_fn(features, width, |j, t| coef[(j, t)])?;
        let at_mean: Vec<_> = (0..width).map(|t| self.at_mean(coef.col_as_slice(t))).collect();
        self.centred_transposed_product(width, |part| {
            let mut errors = NoMemory::zeroed(part.rows.len(), width)?;
            by_feature.multiply(self.data.simd, &part.x, &mut errors);
            let first = part.rows.start * width;
            for ((index, error), at_mean) in
                errors.iter_mut().enumerate().zip(at_mean.iter().cycle())
            {
                *error = targets.map_or(0.0, |y| y[first + index]) - (*error - at_mean);
            }
            Ok(errors)
        })
    }

    fn at_mean(&self, coef: &[f64]) -> f64 {
        conjugate_gradients::dot(coef, self.mean)
    }
}

impl Operator for Design<'_> {
    fn features(&self) -> usize {
        self.data.features
    }

    fn weights(&self) -> Option<&[f64]> {
        self.data.weights
    }

    fn uncentred_norm(&self) -> f64 {
        self.squares.iter().sum::<f64>().sqrt()
    }

    fn times(&self, vector: &[f64], out: &mut [f64]) -> Result<()> {
        let at_mean = self.at_mean(vector);
        self.data.each(out, |part, out| {
            part.x.iter().zip(out).for_each(|(row, out)| *out = dot(row, vector) - at_mean);
            Ok(())
        })
    }

    fn transposed_times(&self, vector: &[f64]) -> Result<Mat<f64>> {
        self.centred_transposed_product(1, |part| NoMemory::copied(&vector[part.rows.clone()]))
    }
}

/// The normal equations of a [`Design`].
struct Equations<'a> {
    design: &'a Design<'a>,
    rounding: Vec<f64>,
}

impl normal::Equations for Equations<'_> {
    fn gram_times(&self, vectors: &Mat<f64>) -> Result<Mat<f64>> {
        let mut product = self.design.residual(vectors, None)?;
        product *= -1.0;
        Ok(product)
    }

    fn residual(&self, solution: &Mat<f64>) -> Result<Mat<f64>> {
        self.design.residual(solution, Some(self.design.targets))
    }

    fn rounding(&self) -> Result<Option<Vec<f64>>> {
        Ok(Some(self.rounding.clone()))
    }
}
