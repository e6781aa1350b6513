//! Finding the columns that depend on others, by Cholesky's method or by modified Gram-Schmidt,
//! with column pivoting.
//!
//! The column with the longest remainder is the next pivot. A column is *dependent* as soon as its
//! remainder is no longer than the rounding error of the columns that were subtracted from it, and
//! that remainder is dropped. So the test does not depend on the columns' scales, and the rounding
//! of huge columns, such as timestamps, never reaches the small ones that are pivots later.

use crate::NoMemory;
use crate::matrices::{
    add_lower_product, add_product, back_substitute, copy_of, dot, forward_substitute, from_fn,
    product, rows_of, zeros,
};
use crate::spectrum::magnification;
use crate::{Mat, MatRef, Parallelism};

/// Pivots between two updates of the Gram matrix. More do a larger share in matrix-vector products.
const PANEL: usize = 64;

/// The random samples of rounding error that each column carries. More estimate its size better.
const ERROR_SAMPLES: usize = 8;

/// A triangle is searched for dependence if a singular value is within this factor of its rounding.
const SUSPECT: f64 = 16.0;

/// A matrix `A` of low rank as `Q * factorᵀ`, where `Q` has orthonormal columns.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// A row for each column of `A`, and a column for each pivot.
    pub factor: Mat<f64>,
    /// The independent columns of `A`, in order. Their rows of `factor` make a lower triangle.
    pivots: Vec<usize>,
    dependent: Vec<Dependent>,
}

#[derive(Clone, Copy, Debug)]
struct Dependent {
    column: usize,
    /// It is a combination of this many of the first pivots.
    depth: usize,
}

/// The state of a search for pivots.
struct Search<'a> {
    found: LowRank,
    /// The columns that are neither pivots nor dependent yet.
    open: Vec<usize>,
    rounding: &'a [f64],
    /// Made-up rounding errors, which are subtracted from each other as their columns are.
    errors: Vec<[f64; ERROR_SAMPLES]>,
}

impl<'a> Search<'a> {
    /// `rounding` is the norm of each column's own error.
    fn new(rounding: &'a [f64]) -> Result<Self, NoMemory> {
        let size = rounding.len();
        let samples =
            |j: usize| std::array::from_fn(|i| rounding[j] * pseudo_random(j * ERROR_SAMPLES + i));
        let factor = zeros(size, size)?;
        Ok(Self {
            found: LowRank { factor, pivots: Vec::new(), dependent: Vec::new() },
            open: (0..size).collect(),
            rounding,
            errors: (0..size).map(samples).collect(),
        })
    }

    /// Sets the dependent columns aside, and takes the longest other one out of the open ones.
    fn next_pivot(&mut self, remainders: &[f64]) -> Option<usize> {
        let depth = self.found.pivots.len();
        let is_rounding = |&mut j: &mut usize| {
            let shares = self.errors[j].iter().map(|error| (error / remainders[j]).powi(2));
            remainders[j] <= self.rounding[j] || shares.sum::<f64>() >= ERROR_SAMPLES as f64
        };
        let dependent = self.open.extract_if(.., is_rounding);
        self.found.dependent.extend(dependent.map(|column| Dependent { column, depth }));
        let length = |&index: &usize| remainders[self.open[index]];
        let longest = (0..self.open.len()).max_by(|a, b| length(a).total_cmp(&length(b)))?;
        Some(self.open.remove(longest))
    }

    /// Records a pivot, given the component of each open column along its remainder.
    fn record(&mut self, pivot: usize, length: f64, mut component: impl FnMut(usize) -> f64) {
        let (step, pivot_errors) = (self.found.pivots.len(), self.errors[pivot]);
        self.found.pivots.push(pivot);
        self.found.factor[(pivot, step)] = length;
        for &j in &self.open {
            let along = component(j);
            self.found.factor[(j, step)] = along;
            let (errors, multiple) = (self.errors[j].iter_mut(), along / length);
            errors.zip(pivot_errors).for_each(|(error, theirs)| *error -= multiple * theirs);
        }
    }

    fn finish(mut self) -> LowRank {
        self.found.factor.truncate(self.rounding.len(), self.found.pivots.len());
        self.found
    }
}

/// A fixed sequence of numbers with mean 0 and variance 1, which real columns do not follow.
fn pseudo_random(index: usize) -> f64 {
    std::f64::consts::SQRT_2 * ((index as f64).powi(2) + 1.0).sin()
}

impl LowRank {
    /// Factors the matrix whose Gram matrix has this lower triangle. `rounding` is the root of the
    /// error on its diagonal. The result is `None` if a pivot's remainder is below `least_share` of
    /// its length.
    pub(crate) fn of_gram(
        gram: MatRef<'_, f64>,
        rounding: &[f64],
        least_share: f64,
    ) -> Result<Option<Self>, NoMemory> {
        let (size, mut search, mut left) = (gram.nrows(), Search::new(rounding)?, copy_of(gram)?);
        let mut remainders: Vec<_> = (0..size).map(|j| gram[(j, j)].max(0.0).sqrt()).collect();
        // `left` is the Gram matrix of the remainders after this many pivots.
        let mut updated = 0;
        while let Some(pivot) = search.next_pivot(&remainders) {
            let (step, length) = (search.found.pivots.len(), remainders[pivot]);
            if length < least_share * gram[(pivot, pivot)].sqrt() {
                return Ok(None);
            }
            let recent = search.found.factor.get(.., updated..step);
            let mut column = from_fn(size, 1, |j, _| left[(j.max(pivot), j.min(pivot))])?;
            add_product(column.as_mut(), recent, recent.subrows(pivot, 1).transpose(), -1.0);
            search.record(pivot, length, |j| {
                let along = column[(j, 0)] / length;
                remainders[j] = ((remainders[j] - along) * (remainders[j] + along)).max(0.0).sqrt();
                along
            });
            if step + 1 - updated == PANEL {
                let panel = search.found.factor.subcols(updated, PANEL);
                add_lower_product(left.as_mut(), panel, panel.transpose(), -1.0);
                updated = step + 1;
            }
        }
        Ok(Some(search.finish()))
    }

    /// The number of independent columns.
    pub fn rank(&self) -> usize {
        self.pivots.len()
    }

    /// The number of dependent columns.
    pub fn nullity(&self) -> usize {
        self.dependent.len()
    }

    /// The triangular factor of the independent columns, transposed.
    fn lower(&self) -> Result<Mat<f64>, NoMemory> {
        rows_of(self.factor.as_ref(), &self.pivots)
    }

    /// The squared condition number of the independent columns, after division by `lengths`.
    pub(crate) fn magnification(&self, lengths: &[f64]) -> Result<f64, NoMemory> {
        let lengths: Vec<_> = self.pivots.iter().map(|&j| lengths[j]).collect();
        magnification(self.lower()?.transpose(), &lengths)
    }

    /// For each dependent column, a vector that `A` should map to zero.
    pub fn null_vectors(&self) -> Result<Mat<f64>, NoMemory> {
        let dependent = |index: usize| self.dependent[index].column;
        self.completed(from_fn(self.factor.nrows(), self.nullity(), |j, index| {
            f64::from(j == dependent(index))
        })?)
    }

    /// One mixture of all the null vectors, as a column. Each counts in proportion to its entry in
    /// `scales`, which has one for each column of `A`.
    pub fn mixed_null_vector(&self, scales: &[f64]) -> Result<Mat<f64>, NoMemory> {
        let mut mixture = zeros(self.factor.nrows(), 1)?;
        for &Dependent { column, .. } in &self.dependent {
            mixture[(column, 0)] = pseudo_random(column) * scales[column];
        }
        self.completed(mixture)
    }

    /// Fills in the pivots' rows of `vectors`, so that they cancel the dependent columns' rows.
    fn completed(&self, mut vectors: Mat<f64>) -> Result<Mat<f64>, NoMemory> {
        let mut cancelled = product(self.factor.transpose(), vectors.as_ref())?;
        back_substitute(self.lower()?.transpose(), cancelled.as_mut());
        for (&pivot, row) in self.pivots.iter().zip(cancelled.row_iter()) {
            vectors.row_mut(pivot).iter_mut().zip(row.iter()).for_each(|(to, from)| *to = -from);
        }
        Ok(vectors)
    }

    /// `Qᵀ A v` for each column `Aᵀ A v` of `products`. It is zero for a true null vector `v`.
    pub fn components(&self, products: MatRef<'_, f64>) -> Result<Mat<f64>, NoMemory> {
        let mut components = rows_of(products, &self.pivots)?;
        forward_substitute(self.lower()?.transpose(), components.as_mut());
        Ok(components)
    }

    /// Corrects the dependent columns by the [`components`](Self::components) of their
    /// [`null_vectors`](Self::null_vectors). Returns the norm of each correction.
    pub fn correct(&mut self, components: MatRef<'_, f64>) -> Vec<f64> {
        let corrections = self.dependent.iter().zip(components.col_iter());
        let correct = |(&Dependent { column, depth }, components): (_, faer::ColRef<'_, f64>)| {
            let mut row = self.factor.get_mut(column, ..depth);
            row += components.get(..depth).transpose();
            components.get(..depth).norm_l2()
        };
        corrections.map(correct).collect()
    }
}

/// A [`LowRank`] form with its `Q`.
#[derive(Debug)]
pub struct Orthogonalised {
    /// The factor.
    pub low_rank: LowRank,
    /// Its columns at the pivots are those of `Q`. They lose orthogonality as Gram-Schmidt's do,
    /// which does no harm if they are applied one after another.
    columns: Mat<f64>,
}

impl Orthogonalised {
    /// Factors the triangle `upper`, or returns `None` if no column of it is dependent.
    /// `rounding` is the norm of each column's error.
    pub fn if_dependent(
        upper: MatRef<'_, f64>,
        rounding: &[f64],
    ) -> Result<Option<Self>, NoMemory> {
        if magnification(upper, rounding)? < SUSPECT.powi(-2) {
            return Ok(None);
        }
        let (mut search, mut columns) = (Search::new(rounding)?, copy_of(upper)?);
        let mut remainders: Vec<_> = columns.col_iter().map(|column| column.norm_l2()).collect();
        while let Some(pivot) = search.next_pivot(&remainders) {
            let length = remainders[pivot];
            columns.col_mut(pivot).iter_mut().for_each(|x| *x /= length);
            let direction = copy_of(columns.subcols(pivot, 1))?;
            search.record(pivot, length, |j| {
                let along = dot(direction.col(0), columns.col(j));
                let multiple = MatRef::from_ref(&along);
                add_product(columns.subcols_mut(j, 1), direction.as_ref(), multiple, -1.0);
                remainders[j] = columns.col(j).norm_l2();
                along
            });
        }
        let low_rank = search.finish();
        Ok((low_rank.nullity() > 0).then_some(Self { low_rank, columns }))
    }

    fn directions(&self) -> impl DoubleEndedIterator<Item = (usize, MatRef<'_, f64>)> {
        self.low_rank.pivots.iter().map(|&pivot| self.columns.subcols(pivot, 1)).enumerate()
    }

    /// `Qᵀ * right`.
    pub fn project(
        &self,
        right: MatRef<'_, f64>,
        parallelism: Parallelism<'_>,
    ) -> Result<Mat<f64>, NoMemory> {
        let mut result = zeros(self.low_rank.rank(), right.ncols())?;
        parallelism.each_block(result.as_mut(), self.work_per_column(), |first, mut block| {
            let mut rest = copy_of(right.subcols(first, block.ncols()))?;
            for (step, direction) in self.directions() {
                let mut along = block.as_mut().subrows_mut(step, 1);
                add_product(along.as_mut(), direction.transpose(), rest.as_ref(), 1.0);
                add_product(rest.as_mut(), direction, along.as_ref(), -1.0);
            }
            Ok(())
        })?;
        Ok(result)
    }

    /// `Q * right`.
    pub fn expand(
        &self,
        right: MatRef<'_, f64>,
        parallelism: Parallelism<'_>,
    ) -> Result<Mat<f64>, NoMemory> {
        let mut result = zeros(self.columns.nrows(), right.ncols())?;
        parallelism.each_block(result.as_mut(), self.work_per_column(), |first, mut block| {
            for (step, direction) in self.directions().rev() {
                let mut missing = copy_of(right.submatrix(step, first, 1, block.ncols()))?;
                add_product(missing.as_mut(), direction.transpose(), block.as_ref(), -1.0);
                add_product(block.as_mut(), direction, missing.as_ref(), 1.0);
            }
            Ok(())
        })?;
        Ok(result)
    }

    fn work_per_column(&self) -> usize {
        2 * self.columns.nrows() * self.low_rank.rank()
    }
}
