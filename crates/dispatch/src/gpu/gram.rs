//! The Gram matrix of a linear fit on the GPU, a slab of rows at a time.

use ferrolane_kernels::gpu::total;
use ferrolane_kernels::least_squares::Mat;
use ferrolane_kernels::least_squares::gpu::{Slab, Squares};
use ferrolane_kernels::{HostMatrix, Precision};

use super::card::{Card, Rows};
use crate::error::Result;

/// A slab takes at most this many bytes, which the pool still serves.
const SLAB_BYTES: usize = 64 << 20;

/// A slab takes at most this many multiply-adds, so that a fit can be stopped between two.
const SLAB_WORK: usize = 1 << 35;

/// The slab and the sums each take at most one part in this many of a hard limit.
const SHARE_OF_LIMIT: usize = 8;

impl Card<'_> {
    /// The lower triangle of the Gram matrix of `sqrt(weight) * ([1, x, y] - shift)`, without the
    /// columns of `y`.
    pub fn gram(
        &self,
        x: Rows<'_>,
        y: &HostMatrix<'_>,
        weights: Option<&[f64]>,
        shift: &[f64],
    ) -> Result<Mat<f64>> {
        let ((rows, features), precision, columns) = (x.shape(), x.precision(), shift.len());
        assert!(y.rows() == rows && columns == 1 + features + y.cols());
        let limit = self.engine().allocator.config().limit;
        let bytes = limit.map_or(SLAB_BYTES, |limit| SLAB_BYTES.min(limit / SHARE_OF_LIMIT));
        let in_place = matches!(x, Rows::Card(x) if x.is_float());
        let x_row = if in_place { 0 } else { features * precision.size() };
        let (y_row, weights_row) = (y.cols() * 8, if weights.is_some() { 8 } else { 0 });
        let height = (bytes / (x_row + y_row + weights_row))
            .min(SLAB_WORK / columns / (1 + features))
            .clamp(1, rows);

        let squares = Squares::new(height, features, y.cols(), bytes);
        let mut sums = self.buffer::<f64>(squares.parts * squares.per_part())?;
        sums.fill_bytes(0)?;
        let (result, shift) = (self.buffer::<f64>(squares.per_part())?, self.copy_of(Some(shift))?);
        let [x_slab, y_slab, weights_slab] =
            [x_row, y_row, weights_row].map(|row| self.buffer(height * row));
        let (mut x_slab, mut y_slab, mut weights_slab) = (x_slab?, y_slab?, weights_slab?);
        for first in (0..rows).step_by(height) {
            let range = first..rows.min(first + height);
            if let Some(weights) = weights {
                let weights = HostMatrix::of_rows(&weights[range.clone()], 1);
                self.place(Rows::Host(weights), Precision::Double, &mut weights_slab)?;
            }
            let y =
                self.place(Rows::Host(y.slice(range.clone())), Precision::Double, &mut y_slab)?;
            let x = match x.slice(range) {
                Rows::Card(x) if in_place => x,
                x => self.place(x, precision, &mut x_slab)?,
            };
            let (weights, shift, sums) = (weights_slab.ptr(), shift.ptr(), sums.ptr());
            let slab = Slab { x: x.matrix, y: y.matrix.ptr, weights, shift, sums };
            // SAFETY: each buffer was sized above, and is freed on this stream.
            unsafe { squares.add(&slab, &self.stream) }?;
        }
        // SAFETY: as above.
        unsafe {
            total(sums.ptr(), squares.parts, squares.per_part(), result.ptr(), &self.stream)
        }?;
        Ok(squares.unpack(&result.to_vec()?)?)
    }
}
