//! Householder reflections of rows into the triangle that they are stacked under.
//!
//! They are our own: faer's QR drops a column that is independent only beyond 16 n roundings, and
//! cannot use the triangle's zeros.

use crate::NoMemory;
use crate::matrices::{add_product, column_blocks, copy_of, from_fn, product, zeros};
use crate::tiles;
use crate::{Mat, MatMut, MatRef, Parallelism, StreamingQr};

/// Columns that are reflected together. More do a larger share in matrix products, and more work.
const PANEL: usize = 32;

/// The columns that one thread updates at a time. They should stay in its second-level cache.
const UPDATE_COLUMNS: usize = 128;

/// A whole QR factorisation.
#[derive(Debug)]
pub struct Reflections {
    /// The `R`.
    pub qr: StreamingQr,
    vectors: Mat<f64>,
    factors: Mat<f64>,
}

impl Reflections {
    /// Factors `rows`, under `sqrt(alpha)` times the identity. `Q` leaves out the identity's rows.
    pub fn of(
        mut rows: Mat<f64>,
        alpha: f64,
        parallelism: Parallelism<'_>,
    ) -> Result<Self, NoMemory> {
        let (size, root) = (rows.ncols(), alpha.sqrt());
        let mut qr = StreamingQr(from_fn(size, size, |i, j| if i == j { root } else { 0.0 })?);
        let factors = absorb(qr.0.as_mut(), rows.as_mut(), parallelism)?;
        Ok(Self { qr, vectors: rows, factors })
    }

    /// `Q * right`.
    pub fn expand(
        &self,
        right: MatRef<'_, f64>,
        parallelism: Parallelism<'_>,
    ) -> Result<Mat<f64>, NoMemory> {
        let mut result = zeros(self.vectors.nrows(), right.ncols())?;
        parallelism.each_block(result.as_mut(), self.work_per_column(), |first, mut block| {
            for (top, vectors, factor) in self.panels().rev() {
                let mut sums = copy_of(right.submatrix(top, first, factor.nrows(), block.ncols()))?;
                add_product(sums.as_mut(), vectors.transpose(), block.as_ref(), 1.0);
                let steps = product(factor, sums.as_ref())?;
                add_product(block.as_mut(), vectors, steps.as_ref(), -1.0);
            }
            Ok(())
        })?;
        Ok(result)
    }

    /// `Qᵀ * right`.
    pub fn project(
        &self,
        right: MatRef<'_, f64>,
        parallelism: Parallelism<'_>,
    ) -> Result<Mat<f64>, NoMemory> {
        let mut result = zeros(self.vectors.ncols(), right.ncols())?;
        parallelism.each_block(result.as_mut(), self.work_per_column(), |first, mut block| {
            let mut rest = copy_of(right.subcols(first, block.ncols()))?;
            self.panels().try_for_each(|(top, vectors, factor)| {
                let beside = block.as_mut().subrows_mut(top, factor.nrows());
                apply(vectors, factor, beside, rest.as_mut())
            })
        })?;
        Ok(result)
    }

    /// Each panel's first column, its vectors and its factor.
    fn panels(&self) -> impl DoubleEndedIterator<Item = (usize, MatRef<'_, f64>, MatRef<'_, f64>)> {
        let size = self.vectors.ncols();
        (0..size).step_by(PANEL).map(move |first| {
            let width = PANEL.min(size - first);
            (
                first,
                self.vectors.subcols(first, width),
                self.factors.submatrix(0, first, width, width),
            )
        })
    }

    fn work_per_column(&self) -> usize {
        2 * self.vectors.nrows() * self.vectors.ncols()
    }
}

/// Reflects `rows` into `upper`. Each reflection touches one row of `upper` and all of `rows`,
/// where its vector is left. Returns each panel's factor, side by side.
pub fn absorb(
    mut upper: MatMut<'_, f64>,
    mut rows: MatMut<'_, f64>,
    parallelism: Parallelism<'_>,
) -> Result<Mat<f64>, NoMemory> {
    let mut factors = zeros(PANEL, upper.nrows())?;
    for panel in tiles(0..upper.nrows(), PANEL).take_while(|_| (parallelism.should_continue)()) {
        let (first, width) = (panel.start, panel.len());
        let mut factor = factors.get_mut(..width, panel.clone());
        let (square, beside) = upper.as_mut().get_mut(panel, first..).split_at_col_mut(width);
        let (mut vectors, rest) = rows.as_mut().get_mut(.., first..).split_at_col_mut(width);
        reflect(square, vectors.as_mut(), factor.as_mut())?;

        let work = 2 * width * rest.nrows() * rest.ncols();
        let blocks = column_blocks(beside, UPDATE_COLUMNS).zip(column_blocks(rest, UPDATE_COLUMNS));
        parallelism.each(blocks, work, |((_, beside), (_, rest))| {
            apply(vectors.as_ref(), factor.as_ref(), beside, rest)
        })?;
    }
    Ok(factors)
}

/// Applies the transpose of a panel's reflections to the columns that `beside` and `rest` stack into.
fn apply(
    vectors: MatRef<'_, f64>,
    factor: MatRef<'_, f64>,
    mut beside: MatMut<'_, f64>,
    rest: MatMut<'_, f64>,
) -> Result<(), NoMemory> {
    let mut sums = copy_of(beside.as_ref())?;
    add_product(sums.as_mut(), vectors.transpose(), rest.as_ref(), 1.0);
    let steps = product(factor.transpose(), sums.as_ref())?;
    beside -= &steps;
    add_product(rest, vectors, steps.as_ref(), -1.0);
    Ok(())
}

/// Eliminates all of `rows`, and makes `factor` the `T` for which the reflections are `I - V T Vᵀ`.
fn reflect(
    mut upper: MatMut<'_, f64>,
    mut rows: MatMut<'_, f64>,
    factor: MatMut<'_, f64>,
) -> Result<(), NoMemory> {
    let half = upper.ncols() / 2;
    let (mut first, mut corner, _, mut second) = factor.split_at_mut(half, half);
    if half == 0 {
        let (head, tail) = (upper[(0, 0)], rows.as_ref().col(0).norm_l2());
        second[(0, 0)] = 0.0;
        if tail >= f64::MIN_POSITIVE {
            upper[(0, 0)] = -head.hypot(tail).copysign(head);
            second[(0, 0)] = 1.0 - head / upper[(0, 0)];
            rows *= faer::Scale((head - upper[(0, 0)]).recip());
        }
        return Ok(());
    }
    let (top, beside, _, bottom) = upper.split_at_mut(half, half);
    let (mut left, mut right) = rows.split_at_col_mut(half);
    reflect(top, left.as_mut(), first.as_mut())?;
    apply(left.as_ref(), first.as_ref(), beside, right.as_mut())?;
    reflect(bottom, right.as_mut(), second.as_mut())?;
    let overlap = product(left.as_ref().transpose(), right.as_ref())?;
    corner.fill(0.0);
    add_product(corner, product(first.as_ref(), overlap.as_ref())?.as_ref(), second.as_ref(), -1.0);
    Ok(())
}
