//! Solving through the Gram matrix, of which only the lower triangle is read.

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_upper_triangular_in_place,
};
use faer::{Mat, MatMut, MatRef, Par};

use super::{
    Failure, WORTH_THREADS, by_penalty, change_columns, copy_of, decompose, shared_out, zeros,
};
use crate::NoMemory;

/// Sums of squares outside this range may have lost digits to underflow, or overflow later.
const SAFE_SQUARES: std::ops::Range<f64> = 1e-140..1e140;

/// Steps of inverse iteration. After these, an estimate is rarely low by a factor of 2.
const ESTIMATE_STEPS: usize = 5;

/// Eigenvalues give the singular values if they spread less than about this, and so keep ten digits.
const EIGENVALUE_SPREAD: f64 = 1e5;

/// The equations `(gram + alpha) coef = right`, with an alpha for each column of `right`.
#[derive(Debug)]
pub struct Equations {
    /// The Gram matrix.
    pub gram: Mat<f64>,
    /// Each column's sum of squares before it was centred, which sets the size of its rounding.
    pub squares: Vec<f64>,
    /// The penalties.
    pub alphas: Vec<f64>,
    /// The most threads to use.
    pub threads: usize,
}

impl Equations {
    /// The solution, and the factor by which it has magnified the Gram matrix's rounding: about the
    /// squared condition number of the columns at unit length. `None` if they are dependent.
    pub fn solve(&self, right: MatRef<'_, f64>) -> Result<Option<(Mat<f64>, f64)>, NoMemory> {
        let (mut coef, mut magnification) = (copy_of(right)?, 0.0_f64);
        for (alpha, targets) in by_penalty(&self.alphas) {
            let Some(lower) = self.factor(alpha)? else { return Ok(None) };
            change_columns(&mut coef, &targets, |part| substitute(&lower, part.as_mut()));
            magnification = magnification.max(self.magnification(&lower, alpha));
        }
        Ok(coef.is_all_finite().then_some((coef, magnification)))
    }

    /// The singular values of the matrix that this is the Gram matrix of, falling.
    pub fn singular_values(&self, magnification: f64) -> Result<Vec<f64>, Failure> {
        let size = self.gram.nrows();
        let (least, most) =
            self.squares.iter().fold((f64::MAX, 0.0), |(low, high), s| (s.min(low), s.max(high)));
        if most / least * magnification > EIGENVALUE_SPREAD {
            return decompose(
                self.factor(0.0)?.ok_or(Failure::Numeric)?.as_ref(),
                None,
                self.threads,
            );
        }
        shared_out(size >= WORTH_THREADS, self.threads, |par| {
            let (no_vectors, tuning) = (ComputeEigenvectors::No, Default::default());
            let scratch = self_adjoint_evd_scratch::<f64>(size, no_vectors, par, tuning);
            let mut scratch =
                MemBuffer::try_new(scratch).map_err(|_| NoMemory { rows: size, columns: size })?;
            let (mut values, stack) = (Diag::zeros(size), MemStack::new(&mut scratch));
            self_adjoint_evd(self.gram.as_ref(), values.as_mut(), None, par, stack, tuning)
                .map_err(|_| Failure::Numeric)?;
            Ok(values.column_vector().iter().rev().map(|value| value.max(0.0).sqrt()).collect())
        })
    }

    fn factor(&self, alpha: f64) -> Result<Option<Mat<f64>>, NoMemory> {
        if !self.squares.iter().all(|square| SAFE_SQUARES.contains(&(square + alpha))) {
            return Ok(None);
        }
        let size = self.gram.nrows();
        let mut lower = zeros(size, size)?;
        lower.copy_from_triangular_lower(&self.gram);
        (0..size).for_each(|j| lower[(j, j)] += alpha);
        // This is several times less work than a decomposition of its size.
        let outcome = shared_out(size >= 2 * WORTH_THREADS, self.threads, |par| {
            let tuning = Default::default();
            let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f64>(size, par, tuning));
            cholesky_in_place(
                lower.as_mut(),
                Default::default(),
                par,
                MemStack::new(&mut scratch),
                tuning,
            )
        });
        // faer leaves scratch values above the diagonal.
        (1..size).for_each(|j| lower.get_mut(..j, j).fill(0.0));
        Ok(outcome.is_ok().then_some(lower))
    }

    /// The norm of the inverse of the matrix scaled by `squares`, by inverse iteration.
    fn magnification(&self, lower: &Mat<f64>, alpha: f64) -> f64 {
        let lengths: Vec<_> = self.squares.iter().map(|square| (square + alpha).sqrt()).collect();
        let scale = |v: &mut Mat<f64>| (0..lengths.len()).for_each(|j| v[(j, 0)] *= lengths[j]);
        // A start with no pattern that real columns would be orthogonal to.
        let mut vector = Mat::from_fn(lengths.len(), 1, |j, _| ((j * j + 1) as f64).sin());
        for _ in 0..ESTIMATE_STEPS {
            vector *= faer::Scale(vector.norm_l2().recip());
            scale(&mut vector);
            substitute(lower, vector.as_mut());
            scale(&mut vector);
        }
        Some(vector.norm_l2()).filter(|norm| norm.is_finite()).unwrap_or(f64::INFINITY)
    }
}

fn substitute(lower: &Mat<f64>, mut right: MatMut<'_, f64>) {
    solve_lower_triangular_in_place(lower.as_ref(), right.as_mut(), Par::Seq);
    solve_upper_triangular_in_place(lower.transpose(), right, Par::Seq);
}
