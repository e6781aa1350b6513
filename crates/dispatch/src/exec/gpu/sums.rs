//! Summing up rows on the GPU, a slab at a time.

use ferrolane_alloc::ALIGNMENT;
use ferrolane_kernels::cuda::DeviceMatrix;
use ferrolane_kernels::{HostMatrix, Precision, Reduction, Slab, SlabSize, SumKernel};

use super::{GpuSession, Rows};
use crate::error::Result;

/// A slab takes at most this many bytes, which the pool still serves.
const SLAB_BYTES: usize = 63 << 20;

/// A slab takes at most this many multiply-adds, so that a fit can be stopped between two.
const SLAB_WORK: usize = 1 << 35;

/// Each slab and the sums take at most one part in this many of a hard limit.
const SHARE_OF_LIMIT: usize = 8;

impl GpuSession<'_> {
    /// The state of `reduction` after all the rows. There is a `shift` if it needs one.
    pub fn reduce(
        &self,
        reduction: &dyn Reduction,
        x: Rows<'_>,
        weights: Option<&[f64]>,
        shift: &[f64],
    ) -> Result<Vec<f64>> {
        let features = x.shape().1;
        let row_work = features * reduction.multiply_adds(features);
        let results =
            self.sum(|slabs| reduction.kernel(slabs), row_work, (x, None, weights), shift)?;
        Ok(reduction.state_from_gpu(features, &results, shift)?)
    }

    /// The results of a kernel after all the rows, each of which takes `row_work` multiply-adds.
    /// There are targets `y` and a `shift` if the kernel reads them.
    pub fn sum(
        &self,
        kernel: impl FnOnce(SlabSize) -> Box<dyn SumKernel>,
        row_work: usize,
        (x, y, weights): (Rows<'_>, Option<HostMatrix<'_>>, Option<&[f64]>),
        shift: &[f64],
    ) -> Result<Vec<f64>> {
        let ((rows, features), precision) = (x.shape(), x.precision());
        let targets = y.map_or(0, |y| y.cols());
        assert!(shift.is_empty() || shift.len() == 1 + features + targets);
        let limit = self.engine().allocator.config().limit;
        let bytes = limit.map_or(SLAB_BYTES, |limit| SLAB_BYTES.min(limit / SHARE_OF_LIMIT));
        let in_place = matches!(x, Rows::Gpu(x) if x.is_float());
        let x_row = if in_place { 0 } else { features * precision.size() };
        let (y_row, weights_row) = (targets * 8, if weights.is_some() { 8 } else { 0 });
        let fitting = bytes.checked_div(x_row + y_row + weights_row).unwrap_or(rows);
        let height = fitting.min(SLAB_WORK / row_work).clamp(1, rows);

        let kernel = kernel(SlabSize { rows: height, features, sum_bytes: bytes });
        let (mut sums, shift) = (self.buffer::<f64>(kernel.sums())?, self.copy_of(Some(shift))?);
        sums.fill_bytes(0)?;
        // With two slabs, one is uploaded while the kernel reads the other.
        let offsets =
            [0, height * y_row, (height * (y_row + weights_row)).next_multiple_of(ALIGNMENT)];
        let make = |_| Ok((self.buffer::<u8>(offsets[2] + height * x_row)?, self.stream.record()?));
        let slabs = (0..rows.div_ceil(height).min(2)).map(make).collect::<Result<Vec<_>>>()?;
        for (first, (buffer, last_use)) in (0..rows).step_by(height).zip(slabs.iter().cycle()) {
            let (range, [at_y, at_weights, at_x]) = (
                first..rows.min(first + height),
                offsets.map(|offset| buffer.ptr() + offset as u64),
            );
            let weights = weights.map(|weights| HostMatrix::of_rows(&weights[range.clone()], 1));
            last_use.synchronize()?;
            self.workers.cancellation.count(None, first / height, rows.div_ceil(height));
            self.workers.cancellation.check()?;
            // SAFETY: the buffer has room at these offsets, is idle, and is freed on this stream.
            unsafe {
                for (columns, to) in
                    [(weights, at_weights), (y.map(|y| y.slice(range.clone())), at_y)]
                {
                    if let Some(columns) = columns {
                        self.place_at(Rows::Host(columns), Precision::Double, to)?;
                    }
                }
                let x = match x.slice(range.clone()) {
                    Rows::Gpu(x) if in_place => x.matrix,
                    x => self
                        .place_at(x, precision, at_x)
                        .map(|()| DeviceMatrix::packed(at_x, precision, range.len(), features))?,
                };
                let weights = weights.map_or(0, |_| at_weights);
                kernel.add(
                    &Slab { x, y: at_y, weights, shift: shift.ptr(), sums: sums.ptr() },
                    &self.stream,
                )?;
            }
            last_use.record(&self.stream)?;
        }
        // SAFETY: these are the slabs' sums, which are freed on this stream.
        let results = unsafe { kernel.finish(sums.ptr(), &self.stream) }?;
        Ok(sums.as_slice().get(results).expect("the results are among the sums").to_vec()?)
    }
}
