//! Singular values, and solving with the small ones left out.

use faer::diag::Diag;
use faer::dyn_stack::MemStack;
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::linalg::svd::{ComputeSvdVectors, svd, svd_scratch};

use crate::NoMemory;
use crate::matrices::{copy_of, from_fn, product, solve_squared, zeros};
use crate::workspace::scratch;
use crate::{Failure, Mat, MatMut, MatRef, Parallelism};

/// The size from which a decomposition repays starting threads.
const WORTH_THREADS: usize = 512;

/// Steps of inverse iteration. After these, an estimate is rarely low by a factor of 2.
const ESTIMATE_STEPS: usize = 5;

/// Which singular values count.
#[derive(Clone, Copy, Debug)]
pub struct Cutoff {
    /// Values up to this share of the largest count as zero.
    pub share: f64,
    /// No more than this many count.
    pub max_rank: usize,
}

impl Cutoff {
    /// How many of the falling values `singular` count.
    pub fn rank(&self, singular: &[f64]) -> usize {
        let counts = |value: &&f64| **value > singular[0] * self.share;
        singular.iter().filter(counts).count().min(self.max_rank)
    }

    /// The falling singular values of the triangle `upper`, unless one of them does not count.
    pub(crate) fn values_if_all_count(
        &self,
        upper: MatRef<'_, f64>,
        parallelism: Parallelism<'_>,
    ) -> Result<Option<Vec<f64>>, Failure> {
        // An estimate often shows that at once, and saves a decomposition that has no vectors.
        let least = vec![self.share * upper.norm_max(); upper.nrows()];
        if self.share > 0.0 && magnification(upper, &least)? >= 1.0 {
            return Ok(None);
        }
        let values = decompose(upper, None, parallelism)?;
        Ok((self.rank(&values) == values.len()).then_some(values))
    }
}

/// The squared norm of the inverse of `upper`, after its columns are divided by `lengths`. Inverse
/// iteration estimates it from below. It is infinite for a singular triangle.
pub(crate) fn magnification(upper: MatRef<'_, f64>, lengths: &[f64]) -> Result<f64, NoMemory> {
    let scale = |v: &mut Mat<f64>| (0..lengths.len()).for_each(|j| v[(j, 0)] *= lengths[j]);
    // This start has no pattern that real columns would be orthogonal to.
    let mut vector = from_fn(lengths.len(), 1, |j, _| ((j * j + 1) as f64).sin())?;
    for _ in 0..ESTIMATE_STEPS {
        vector *= faer::Scale(vector.norm_l2().recip());
        scale(&mut vector);
        solve_squared(upper, vector.as_mut());
        scale(&mut vector);
    }
    Ok(if vector.is_all_finite() { vector.norm_l2() } else { f64::INFINITY })
}

/// The falling singular values of a matrix, from the lower triangle of its Gram matrix. This takes
/// a third of the time of an SVD, and the small ones have fewer digits.
pub(crate) fn roots_of_eigenvalues(
    gram: MatRef<'_, f64>,
    parallelism: Parallelism<'_>,
) -> Result<Vec<f64>, Failure> {
    let values = eigenvalues(gram, None, parallelism)?;
    Ok(values.into_iter().map(|value| value.max(0.0).sqrt()).collect())
}

/// The falling eigenvalues of the symmetric matrix with this `lower` triangle, and a column for the
/// eigenvector of each.
pub fn eigenpairs(
    lower: MatRef<'_, f64>,
    parallelism: Parallelism<'_>,
) -> Result<(Vec<f64>, Mat<f64>), Failure> {
    let mut vectors = zeros(lower.nrows(), lower.nrows())?;
    let values = eigenvalues(lower, Some(vectors.as_mut()), parallelism)?;
    Ok((values, copy_of(vectors.as_ref().reverse_cols())?))
}

/// The falling eigenvalues. The `vectors` are in the opposite order.
fn eigenvalues(
    lower: MatRef<'_, f64>,
    vectors: Option<MatMut<'_, f64>>,
    parallelism: Parallelism<'_>,
) -> Result<Vec<f64>, Failure> {
    let size = lower.nrows();
    let mut scaled = from_fn(size, size, |i, j| if i >= j { lower[(i, j)] } else { 0.0 })?;
    let scale = bring_near_one(&mut scaled)?;
    let wanted = if vectors.is_some() { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No };
    parallelism.factorise(size >= WORTH_THREADS, |par| {
        let layout = self_adjoint_evd_scratch::<f64>(size, wanted, par, Default::default());
        let (mut values, mut scratch) = (Diag::zeros(size), scratch(layout, size)?);
        let stack = MemStack::new(&mut scratch);
        self_adjoint_evd(scaled.as_ref(), values.as_mut(), vectors, par, stack, Default::default())
            .map_err(|_| Failure::Numeric)?;
        Ok(values.column_vector().iter().rev().map(|value| value * scale).collect())
    })
}

/// Divides `matrix` by a power of two near its largest entry, and returns that. faer's iterations square
/// the entries, and its divide-and-conquer step loses digits at any other scale.
fn bring_near_one(matrix: &mut Mat<f64>) -> Result<f64, Failure> {
    if !matrix.is_all_finite() {
        return Err(Failure::Numeric);
    }
    let scale = 2_f64.powi(matrix.norm_max().log2().clamp(-1000.0, 1000.0) as i32);
    *matrix *= scale.recip();
    Ok(scale)
}

/// A singular value decomposition `left * diag(values) * rightᵀ` of a square matrix.
#[derive(Debug)]
pub struct Svd {
    /// A column for each value.
    pub left: Mat<f64>,
    /// The singular values, falling.
    pub values: Vec<f64>,
    /// A column for each value.
    pub right: Mat<f64>,
}

impl Svd {
    /// Decomposes `matrix`.
    pub fn of(matrix: MatRef<'_, f64>, parallelism: Parallelism<'_>) -> Result<Self, Failure> {
        let size = matrix.nrows();
        let mut vectors = [zeros(size, size)?, zeros(size, size)?];
        let values = decompose(matrix, Some(&mut vectors), parallelism)?;
        let [left, right] = vectors;
        Ok(Self { left, values, right })
    }

    /// Multiplies `columns` by the pseudo-inverse of the first `rank` terms.
    pub(crate) fn divide(
        &self,
        rank: usize,
        columns: &mut Mat<f64>,
        parallelism: Parallelism<'_>,
    ) -> Result<(), NoMemory> {
        let (left, right) = (self.left.get(.., ..rank), self.right.get(.., ..rank));
        parallelism.each_block(columns.as_mut(), 2 * rank * left.nrows(), |_, mut block| {
            let mut middle = product(left.transpose(), block.as_ref())?;
            for column in middle.col_iter_mut() {
                column.iter_mut().zip(&self.values).for_each(|(x, value)| *x /= value);
            }
            block.copy_from(product(right, middle.as_ref())?);
            Ok(())
        })
    }
}

/// The falling singular values of a square matrix, and with `vectors` its left and right ones.
fn decompose(
    matrix: MatRef<'_, f64>,
    vectors: Option<&mut [Mat<f64>; 2]>,
    parallelism: Parallelism<'_>,
) -> Result<Vec<f64>, Failure> {
    let size = matrix.nrows();
    if size == 0 {
        return Ok(Vec::new());
    }
    let mut scaled = copy_of(matrix)?;
    let scale = bring_near_one(&mut scaled)?;
    let wanted = if vectors.is_some() { ComputeSvdVectors::Thin } else { ComputeSvdVectors::No };
    parallelism.factorise(size >= WORTH_THREADS, |par| {
        let layout = svd_scratch::<f64>(size, size, wanted, wanted, par, Default::default());
        let (mut values, mut scratch) = (Diag::zeros(size), scratch(layout, size)?);
        let (left, right) = vectors.map(|[u, v]| (u.as_mut(), v.as_mut())).unzip();
        let stack = MemStack::new(&mut scratch);
        svd(scaled.as_ref(), values.as_mut(), left, right, par, stack, Default::default())
            .map_err(|_| Failure::Numeric)?;
        Ok(values.column_vector().iter().map(|value| value * scale).collect())
    })
}
