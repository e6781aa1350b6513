//! The samples of a fit as a tall `f64` matrix, converted a tile at a time.

use std::ops::Range;

use ferrolane_linalg::{
    Mat, MatMut, MatRef, Parallelism, StreamingQr, add_lower_product, add_product, product, tiles,
    zeros,
};

use crate::{HostMatrix, NoMemory, Order};

/// A tile has about this many elements, so that it stays in the second-level cache.
const TILE_ELEMENTS: usize = 32 << 10;

/// The fewest rows in a tile of a matrix product. Fewer would not repay loading the sums.
const PRODUCT_ROWS: usize = 192;

/// A tile for a QR factorisation has about this many elements, within these rows. Taller tiles repay
/// each column's calls.
const QR_TILE_ELEMENTS: usize = 96 << 10;
const QR_TILE_ROWS: (usize, usize) = (256, 2048);

/// Rows of features, targets and weights.
#[derive(Clone, Copy, Debug)]
pub struct Samples<'a> {
    /// The features.
    pub x: HostMatrix<'a>,
    /// The targets, with the same rows.
    pub y: HostMatrix<'a>,
    /// Not negative. All are 1 if absent.
    pub weights: Option<&'a [f64]>,
}

/// Sample `i` is the row `sqrt(weight) * ([1, x, y] - shift)`. The dual form is the transpose of
/// the columns that come from `x`.
#[derive(Clone, Copy, Debug)]
pub struct DesignMatrix<'a> {
    /// The samples.
    pub samples: Samples<'a>,
    /// One number for each column. The first is 0. It may end before the targets, to leave them out.
    pub shift: &'a [f64],
    /// Whether this is the dual form.
    pub dual: bool,
}

impl DesignMatrix<'_> {
    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        let x = &self.samples.x;
        if self.dual { (x.cols(), x.rows()) } else { (x.rows(), self.shift.len()) }
    }

    /// The product of columns `left`, transposed, with columns `right`, over `rows`. If those are
    /// the same columns, only the lower triangle is made.
    pub fn gram(
        &self,
        rows: Range<usize>,
        left: Range<usize>,
        right: Range<usize>,
    ) -> Result<Mat<f64>, NoMemory> {
        let (mut sums, [mut first, mut second]) =
            (zeros(left.len(), right.len())?, [Vec::new(), Vec::new()]);
        for rows in tiles(rows, (TILE_ELEMENTS / left.len()).max(PRODUCT_ROWS)) {
            let a = self.load(rows.clone(), left.clone(), false, &mut first)?;
            let a = a.as_ref();
            if left == right {
                add_lower_product(sums.as_mut(), a.transpose(), a, 1.0);
            } else {
                let b = self.load(rows, right.clone(), false, &mut second)?;
                add_product(sums.as_mut(), a.transpose(), b.as_ref(), 1.0);
            }
        }
        Ok(sums)
    }

    /// Adds `rows` to a QR factorisation.
    pub fn absorb_into(
        &self,
        qr: &mut StreamingQr,
        rows: Range<usize>,
        parallelism: Parallelism<'_>,
    ) -> Result<(), NoMemory> {
        let (columns, mut buffer) = (qr.0.ncols(), Vec::new());
        let height = (QR_TILE_ELEMENTS / columns).clamp(QR_TILE_ROWS.0, QR_TILE_ROWS.1);
        for rows in tiles(rows, height).take_while(|_| (parallelism.should_continue)()) {
            qr.absorb(self.load(rows, 0..columns, true, &mut buffer)?, parallelism)?;
        }
        Ok(())
    }

    /// A copy of `rows`.
    pub fn rows(&self, rows: Range<usize>) -> Result<Mat<f64>, NoMemory> {
        let mut copy = zeros(rows.len(), self.shape().1)?;
        self.each_tile(rows.clone(), 1, |first, tile| {
            copy.subrows_mut(first - rows.start, tile.nrows()).copy_from(tile);
            Ok(())
        })?;
        Ok(copy)
    }

    /// Adds some rows times `right` to `total`. They start at `first_row`, and are as many as it has.
    pub fn add_product(
        &self,
        first_row: usize,
        right: MatRef<'_, f64>,
        mut total: MatMut<'_, f64>,
    ) -> Result<(), NoMemory> {
        self.each_tile(first_row..first_row + total.nrows(), right.ncols(), |first, tile| {
            add_product(
                total.as_mut().subrows_mut(first - first_row, tile.nrows()),
                tile,
                right,
                1.0,
            );
            Ok(())
        })
    }

    /// Each column's product with the first, over `rows`.
    pub fn sums(&self, rows: Range<usize>) -> Result<Mat<f64>, NoMemory> {
        let mut sums = zeros(self.shape().1, 1)?;
        self.each_tile(rows, 1, |_, tile| {
            add_product(sums.as_mut(), tile.transpose(), tile.get(.., ..1), 1.0);
            Ok(())
        })?;
        Ok(sums)
    }

    /// `Aᵀ (A coef + B)` over `rows`, where `A` is the first columns and `B` the rest, if there are
    /// any. Unlike a product with the Gram matrix, it rounds relative to the sum in brackets.
    pub fn gradient(
        &self,
        rows: Range<usize>,
        coef: MatRef<'_, f64>,
    ) -> Result<Mat<f64>, NoMemory> {
        let mut sums = zeros(coef.nrows(), coef.ncols())?;
        self.each_tile(rows, coef.ncols(), |_, tile| {
            let (first, rest) = tile.split_at_col(coef.nrows());
            let mut residual = product(first, coef)?;
            if rest.ncols() > 0 {
                residual += rest;
            }
            add_product(sums.as_mut(), first.transpose(), residual.as_ref(), 1.0);
            Ok(())
        })?;
        Ok(sums)
    }

    /// Shows `visit` each tile of `rows` and its first row. The tiles are to be multiplied by a
    /// matrix of `other_columns`, and the more of those there are, the taller a tile.
    fn each_tile(
        &self,
        rows: Range<usize>,
        other_columns: usize,
        mut visit: impl FnMut(usize, MatRef<'_, f64>) -> Result<(), NoMemory>,
    ) -> Result<(), NoMemory> {
        let (columns, mut buffer) = (self.shape().1, Vec::new());
        tiles(rows, (TILE_ELEMENTS / columns).max(product_rows(other_columns))).try_for_each(
            |rows| visit(rows.start, self.load(rows, 0..columns, false, &mut buffer)?.as_ref()),
        )
    }

    /// A tile in `buffer`: in the input's own order, unless it must be `column_major`.
    pub(super) fn load<'b>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        column_major: bool,
        buffer: &'b mut Vec<f64>,
    ) -> Result<MatMut<'b, f64>, NoMemory> {
        let by_sample =
            if column_major { self.dual } else { self.samples.x.order() == Order::RowMajor };
        if self.dual {
            self.samples(columns, rows.start + 1..rows.end + 1, by_sample, buffer)
                .map(MatMut::transpose_mut)
        } else {
            self.samples(rows, columns, by_sample, buffer)
        }
    }

    fn samples<'b>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        by_sample: bool,
        buffer: &'b mut Vec<f64>,
    ) -> Result<MatMut<'b, f64>, NoMemory> {
        let (Samples { x, y, weights }, height, width) = (self.samples, rows.len(), columns.len());
        let (lines, len) = if by_sample { (height, width) } else { (width, height) };
        // An odd number of cache lines keeps the lines from all falling in the same cache sets.
        let pitch = (len.div_ceil(8) | 1) * 8;
        let strides = if by_sample { (pitch, 1) } else { (1, pitch) };
        if buffer.len() < lines * pitch {
            *buffer = NoMemory::zeroed(lines, pitch)?;
        }
        let buffer = &mut buffer[..lines * pitch];
        if columns.start == 0 {
            buffer.iter_mut().step_by(strides.0).take(height).for_each(|one| *one = 1.0);
        }
        let mut first = 1;
        for block in [x, y].iter().flat_map(|matrix| matrix.slice(rows.clone()).split()) {
            let (start, end) = (first.max(columns.start), (first + block.cols()).min(columns.end));
            if start < end {
                let out = &mut buffer[(start - columns.start) * strides.1..];
                block.narrow(start - first..end - first).gather_f64(out, strides);
            }
            first += block.cols();
        }

        let shift = &self.shift[columns];
        let roots: Option<Vec<_>> =
            weights.map(|weights| weights[rows].iter().map(|weight| weight.sqrt()).collect());
        for (index, line) in buffer.chunks_exact_mut(pitch).enumerate() {
            let line = line[..len].iter_mut();
            match (by_sample, &roots) {
                (true, None) => line.zip(shift).for_each(|(x, shift)| *x -= shift),
                (false, None) => line.for_each(|x| *x -= shift[index]),
                (true, Some(roots)) => {
                    line.zip(shift).for_each(|(x, s)| *x = (*x - s) * roots[index])
                }
                (false, Some(roots)) => {
                    line.zip(roots).for_each(|(x, r)| *x = (*x - shift[index]) * r)
                }
            }
        }
        let tile = MatMut::from_column_major_slice_with_stride_mut(buffer, len, lines, pitch);
        Ok(if by_sample { tile.transpose_mut() } else { tile })
    }
}

/// The fewest rows that repay reading a matrix of this many `columns` to multiply them by.
pub fn product_rows(columns: usize) -> usize {
    columns.saturating_mul(8).min(PRODUCT_ROWS)
}
