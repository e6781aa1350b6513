//! Orthonormal bases of a few long columns, through the eigenvectors of their Gram matrix (SVQB).
//!
//! One round loses digits with the square of the condition number, so it is repeated until it starts
//! from well-conditioned columns. All the work is in matrix products over blocks of rows.

use ferrolane_kernels::cpu::sparse::ByFeature;
use ferrolane_linalg::{
    Mat, MatMut, MatRef, add, add_lower_product, eigenpairs, from_fn, product, zeros,
};

use crate::error::{Error, Result};
use crate::exec::workers::Workers;
use crate::solvers::lloyd::seeding::Random;

/// The rows that one task takes. At usual widths they stay in the second-level cache.
const BLOCK_ROWS: usize = 512;

/// Eigenvalues below this share of the largest are only rounding.
const ROUNDING: f64 = 1e-14;

/// The rounds after which columns that are still dependent count as an overflow. Four are the most
/// that finite columns take.
const MAX_ROUNDS: usize = 8;

/// How near to orthonormal a basis must be.
#[derive(Clone, Copy, Debug)]
pub enum Accuracy {
    /// To about 1e-6, which keeps the span.
    Rough,
    /// To about 1e-13.
    Full,
}

/// Makes the `columns` orthonormal. Their span still holds the old ones, and is filled up with random
/// directions if those were dependent. There are no more columns than rows.
pub fn orthonormalise(
    columns: &mut ByFeature,
    accuracy: Accuracy,
    workers: Workers<'_>,
) -> Result<()> {
    let width = columns.outputs();
    let least_share = match accuracy {
        Accuracy::Rough => 1e-10,
        Accuracy::Full => 1e-3,
    };
    for round in 0..MAX_ROUNDS {
        let gram = sum_over_blocks(columns, workers, |sums, rows| {
            let block = block_of(columns, rows);
            add_lower_product(sums, block.transpose(), block, 1.0);
        })?;
        let (values, vectors) = workers.dense(4.0 * (width as f64).powi(3), move |threads| {
            eigenpairs(gram.as_ref(), threads)
        })?;
        let floor = (ROUNDING * values[0]).max(f64::MIN_POSITIVE);
        let change = from_fn(width, width, |i, j| vectors[(i, j)] / values[j].max(floor).sqrt())?;
        multiply_in_place(columns, change.as_ref(), workers)?;
        if values[width - 1] > floor.max(least_share * values[0]) {
            return Ok(());
        }
        // The first round magnifies what is small. What is still small after it was not there at all.
        if round > 0 {
            let (kept, scale) = (
                values.partition_point(|&value| value > floor),
                (columns.features() as f64).sqrt(),
            );
            let mut random = Random::new(0, round);
            for row in columns.values_mut().chunks_exact_mut(width) {
                row[kept..].fill_with(|| (2.0 * random.uniform() - 1.0) / scale);
            }
        }
    }
    Err(Error::overflow())
}

/// `leftᵀ * right`, for two matrices of one shape.
pub fn inner_products(
    left: &ByFeature,
    right: &ByFeature,
    workers: Workers<'_>,
) -> Result<Mat<f64>> {
    sum_over_blocks(left, workers, |sums, block| {
        let (left, right) = (block_of(left, block), block_of(right, block));
        ferrolane_linalg::add_product(sums, left.transpose(), right, 1.0);
    })
}

/// Replaces `columns` with their product with the square `change`.
pub fn multiply_in_place(
    columns: &mut ByFeature,
    change: MatRef<'_, f64>,
    workers: Workers<'_>,
) -> Result<()> {
    let width = columns.outputs();
    workers.try_each(columns.values_mut().chunks_mut(BLOCK_ROWS * width), |values| {
        // The transpose of a row-major block is column-major, as faer's results are.
        let mut block = MatMut::from_column_major_slice_mut(values, width, values.len() / width);
        let changed = product(change.transpose(), block.as_ref())?;
        block.copy_from(changed);
        Ok(())
    })
}

fn block_of(columns: &ByFeature, block: usize) -> MatRef<'_, f64> {
    let (first, width) = (block * BLOCK_ROWS, columns.outputs());
    let rows = BLOCK_ROWS.min(columns.features() - first);
    MatRef::from_row_major_slice(&columns.values()[first * width..][..rows * width], rows, width)
}

/// The total of the squares that `add_block` adds each block of the rows of `columns` to.
fn sum_over_blocks(
    columns: &ByFeature,
    workers: Workers<'_>,
    add_block: impl Fn(MatMut<'_, f64>, usize) + Sync,
) -> Result<Mat<f64>> {
    let width = columns.outputs();
    let mut total = zeros(width, width)?;
    let make = |block| {
        let mut sums = zeros(width, width)?;
        add_block(sums.as_mut(), block);
        Ok(sums)
    };
    let blocks = columns.features().div_ceil(BLOCK_ROWS);
    workers.try_in_order(blocks, make, |_, sums| add(total.as_mut(), sums.as_ref()))?;
    Ok(total)
}
