//! Parallel passes over a tall matrix in host memory. Tasks depend only on its shape, and their
//! results are combined in a fixed order.

use std::ops::Range;

use ferrolane_kernels::NoMemory;
use ferrolane_kernels::cpu::threads;
use ferrolane_kernels::ops::least_squares::{DesignMatrix, DoubleDouble, product_rows};
use ferrolane_linalg::{Mat, MatRef, Parallelism, StreamingQr, add, column_blocks, zeros};

use super::problem::WRITTEN_BETWEEN_CHECKS;
use crate::error::Result;
use crate::exec::dataset::Parts;
use crate::exec::workers::Workers;

/// The most columns on a side of a task's share of a Gram matrix. Wider shares convert each
/// element less often; narrower ones stay in cache.
const SIDE: usize = 640;

/// Up to this many targets are multiplied with each other too, which is cheaper than a block apart.
const FEW_TARGETS: usize = 16;

/// The most multiply-adds in a task whose rows are made many to suit a matrix product.
const MAX_TASK_WORK: usize = 1 << 32;

/// A triangle of its own is repaid from this many multiply-adds.
const TRIANGLE_WORK: usize = 1 << 21;

/// A task of the Gram matrix has at least this many rows, which repays adding its sums to the total.
const TASK_ROWS: usize = 1024;

/// A task has at least this many rows, however long they take.
const FEWEST_ROWS: usize = 16;

/// The most triangles that are grown side by side, and the most elements in all of them.
const MAX_TRIANGLES: (usize, usize) = (32, 32 << 20);

/// `0..len` in runs that are nearly equal, and at most `most` long.
pub fn runs(len: usize, most: usize) -> Vec<Range<usize>> {
    let count = len.div_ceil(most);
    let end = |index: usize| (len as u128 * index as u128 / count as u128) as usize;
    (0..count).map(|index| end(index)..end(index + 1)).collect()
}

/// The parts of a pass in which each row is multiplied by a matrix of this `shape`.
fn product_parts(rows: usize, shape: (usize, usize)) -> Parts {
    // Converting an element costs about as much as 16 multiply-adds.
    let work = shape.0 * (shape.1 + 16);
    Parts::new(rows, work, product_rows(shape.1).min(MAX_TASK_WORK / work).max(FEWEST_ROWS))
}

impl Workers<'_> {
    /// At least the first `width` columns of the lower triangle of the Gram matrix.
    pub fn gram(&self, design: &DesignMatrix<'_>, width: usize) -> Result<Mat<f64>> {
        let (rows, columns) = design.shape();
        let width = if columns - width <= FEW_TARGETS { columns } else { width };
        let across = runs(width, SIDE);
        let targets =
            runs(columns - width, SIDE).into_iter().map(|run| width + run.start..width + run.end);
        let down: Vec<_> = across.iter().cloned().chain(targets).collect();
        let blocks: Vec<_> = down
            .iter()
            .flat_map(|left| {
                across
                    .iter()
                    .filter(|right| right.start <= left.start)
                    .map(move |right| (left, right))
            })
            .collect();

        let parts = Parts::new(rows, columns.min(SIDE) * (across[0].len() / 2 + 24), TASK_ROWS);
        let (mut gram, block) = (zeros(columns, width)?, |task: usize| blocks[task % blocks.len()]);
        self.try_in_order(
            parts.count().saturating_mul(blocks.len()),
            |task| {
                design.gram(
                    parts.rows_of(task / blocks.len()),
                    block(task).0.clone(),
                    block(task).1.clone(),
                )
            },
            |task, sums| {
                add(gram.get_mut(block(task).0.clone(), block(task).1.clone()), sums.as_ref())
            },
        )?;
        Ok(gram)
    }

    /// Each column's product with the first: the total weight, and the weighted sums.
    pub fn sums(&self, design: &DesignMatrix<'_>) -> Result<Mat<f64>> {
        self.total(design, (design.shape().1, 1), |rows| design.sums(rows))
    }

    /// [`DesignMatrix::gradient`] over all rows.
    pub fn gradient(&self, design: &DesignMatrix<'_>, coef: MatRef<'_, f64>) -> Result<Mat<f64>> {
        self.total(design, coef.shape(), |rows| design.gradient(rows, coef))
    }

    /// Adds [`DesignMatrix::exact_gradient`] over all rows to `total`.
    pub fn add_exact_gradient(
        &self,
        design: &DesignMatrix<'_>,
        coef: MatRef<'_, f64>,
        total: &mut [DoubleDouble],
    ) -> Result<()> {
        let parts = Parts::new(design.shape().0, 256 * total.len(), FEWEST_ROWS);
        self.try_in_order(
            parts.count(),
            |task| design.exact_gradient(parts.rows_of(task), coef),
            |_, part| {
                total.iter_mut().zip(part).for_each(|(total, part)| *total = *total + part);
            },
        )
    }

    fn total(
        &self,
        design: &DesignMatrix<'_>,
        shape: (usize, usize),
        part: impl Fn(Range<usize>) -> Result<Mat<f64>, NoMemory> + Sync,
    ) -> Result<Mat<f64>> {
        let parts = product_parts(design.shape().0, (shape.0, 2 * shape.1));
        let mut total = zeros(shape.0, shape.1)?;
        self.try_in_order(
            parts.count(),
            |task| part(parts.rows_of(task)),
            |_, part| add(total.as_mut(), part.as_ref()),
        )?;
        Ok(total)
    }

    /// `design` times `right`.
    pub fn product(&self, design: &DesignMatrix<'_>, right: MatRef<'_, f64>) -> Result<Mat<f64>> {
        let height = product_parts(design.shape().0, right.shape()).height;
        let mut product = self.zeros(design.shape().0, right.ncols())?;
        self.try_each(column_blocks(product.as_mut().transpose_mut(), height), |(first, rows)| {
            design.add_product(first, right, rows.transpose_mut())
        })?;
        Ok(product)
    }

    /// A matrix of zeros, made a few columns at a time, since touching fresh memory can take seconds.
    fn zeros(&self, rows: usize, columns: usize) -> Result<Mat<f64>> {
        let mut matrix = Mat::new();
        matrix.try_reserve(rows, columns).map_err(|_| NoMemory { rows, columns })?;
        for some in runs(columns, WRITTEN_BETWEEN_CHECKS.div_ceil(rows)) {
            self.cancellation.check()?;
            matrix.resize_with(rows, some.end, |_, _| 0.0);
        }
        Ok(matrix)
    }

    /// Takes all of `design` into `qr`, which is meaningless after an error.
    pub fn absorb(&self, qr: &mut StreamingQr, design: &DesignMatrix<'_>) -> Result<()> {
        let ((height, width), rows) = (qr.0.shape(), design.shape().0);
        let should_continue = || self.cancellation.check().is_ok();
        // Threads that have no triangle of their own share the updates of another's.
        let sharing = |parts: usize| Parallelism {
            threads: (self.threads / parts).max(1),
            run: threads::run,
            should_continue: &should_continue,
        };
        // A merge costs as much as absorbing a third of the triangle's height in rows.
        let worthwhile = rows / (4 * height).max(TRIANGLE_WORK / (height * width));
        let count = worthwhile.min(MAX_TRIANGLES.0).min(MAX_TRIANGLES.1 / (height * width)).max(1);
        let runs = runs(rows, rows.div_ceil(count).max(1));
        let others = (1..runs.len()).map(|_| StreamingQr::new(height, width));
        let mut others = others.collect::<Result<Vec<_>, _>>()?;
        let mut parts: Vec<_> = std::iter::once(qr).chain(&mut others).collect();
        let parallelism = sharing(parts.len());
        self.try_each(parts.iter_mut().zip(runs), |(part, rows)| {
            design.absorb_into(part, rows, parallelism)
        })?;
        while parts.len() > 1 {
            let merged = parts.split_off(parts.len().div_ceil(2));
            let parallelism = sharing(merged.len());
            self.try_each(parts.iter_mut().zip(merged), |(part, other)| {
                part.merge(other.0.as_mut(), parallelism)
            })?;
        }
        Ok(())
    }
}
