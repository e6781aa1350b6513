//! Copying chosen rows of a matrix.

use std::mem::MaybeUninit;

use super::simd::{Real, prefetch};
use crate::data::{HostMatrix, Order, Output, Precision};

/// Rows are asked for this many ahead, up to this many bytes of each. The hardware fetches the rest.
const AHEAD: (usize, usize) = (8, 1024);

/// Column-major input is copied for this many rows at a time, so that their copies stay in cache.
const TILE_ROWS: usize = 64;

impl HostMatrix<'_> {
    /// Converts these `rows` to a gapless row-major array of `precision`, which is the size of `out`.
    pub fn take_rows(&self, rows: &[usize], precision: Precision, out: Output<'_>) {
        assert!(rows.iter().all(|&row| row < self.rows()));
        let len = rows.len() * self.cols();
        match precision {
            Precision::Single => self.take::<f32>(rows, out.typed(len)),
            Precision::Double => self.take::<f64>(rows, out.typed(len)),
        }
    }

    /// Asks for these rows, which will soon be taken, if they are row-major.
    #[inline(always)]
    pub(crate) fn prefetch_rows(&self, rows: &[usize]) {
        if let Some(block) = self.blocks().next().filter(|_| self.order() == Order::RowMajor) {
            let bytes = (block.cols * block.col_stride.max(0) as usize).min(AHEAD.1);
            for &row in rows.iter().take(AHEAD.0) {
                let start = block.ptr.wrapping_offset(row as isize * block.row_stride);
                (0..bytes).step_by(64).for_each(|offset| prefetch(start.wrapping_add(offset)));
            }
        }
    }

    fn take<T: Real>(&self, rows: &[usize], out: &mut [MaybeUninit<T>]) {
        let cols = self.cols();
        let is_native = self.blocks().all(|block| block.is_native(T::PRECISION.dtype()));
        if let Some((first, stride)) = self.native_rows::<T>() {
            let start = |row: usize| first.wrapping_offset(row as isize * stride);
            for (index, out) in out.chunks_exact_mut(cols).enumerate() {
                if let Some(&ahead) = rows.get(index + AHEAD.0) {
                    let offsets = (0..size_of_val(out).min(AHEAD.1)).step_by(64);
                    offsets.for_each(|offset| prefetch(start(ahead).wrapping_byte_add(offset)));
                }
                // SAFETY: the row exists, and is a plain `[T]` of this length.
                unsafe { start(rows[index]).copy_to_nonoverlapping(out.as_mut_ptr().cast(), cols) };
            }
        } else if is_native && self.order() == Order::ColumnMajor {
            for (rows, out) in rows.chunks(TILE_ROWS).zip(out.chunks_mut(TILE_ROWS * cols)) {
                let columns = self.blocks().flat_map(|block| {
                    let start = move |j| block.ptr.wrapping_offset(j as isize * block.col_stride);
                    (0..block.cols).map(move |j| (start(j), block.row_stride))
                });
                for (j, (start, stride)) in columns.enumerate() {
                    for (slot, &row) in out[j..].iter_mut().step_by(cols).zip(rows) {
                        // SAFETY: the element exists, and is an aligned `T`.
                        slot.write(unsafe {
                            start.offset(row as isize * stride).cast::<T>().read()
                        });
                    }
                }
            }
        } else {
            for (&row, out) in rows.iter().zip(out.chunks_exact_mut(cols)) {
                self.slice(row..row + 1).gather(out, (cols, 1));
            }
        }
    }
}
