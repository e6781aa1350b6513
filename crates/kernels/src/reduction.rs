//! What a fit learns from its rows in one pass.

use std::ops::Range;

use ferrolane_driver::{DevicePtr, DriverError, Stream};

use crate::NoMemory;
use crate::cpu::simd::Simd;
use crate::cuda::DeviceMatrix;
use crate::data::HostMatrix;

/// A summary of rows that can be made for any block of them, and merged with that of another block.
///
/// So threads, batches and machines all share one definition. The *state* is a row of numbers for
/// each feature, which needs no other form to be stored or sent. All zeros are the state of no rows.
pub trait Reduction: Sync {
    /// The numbers in the state for each of this many features.
    fn state_width(&self, features: usize) -> usize;

    /// Multiply-adds for each element of input.
    fn multiply_adds(&self, features: usize) -> usize;

    /// Whether [`update`](Self::update) calls `ferrolane-linalg`, which needs a workspace.
    fn uses_linear_algebra(&self) -> bool {
        false
    }

    /// Adds the rows of `x` to `state`. `weights` has one for each, and none is negative.
    fn update(
        &self,
        simd: Simd,
        state: &mut [f64],
        x: &HostMatrix<'_>,
        weights: Option<&[f64]>,
    ) -> Result<(), NoMemory>;

    /// Adds the rows that `other` sums up to `state`. Both are of this many `features`.
    fn merge(&self, features: usize, state: &mut [f64], other: &[f64]);

    /// The kernels that sum up rows on the GPU.
    fn kernel(&self, slabs: SlabSize) -> Box<dyn SumKernel>;

    /// Whether those kernels need a [`Slab::shift`] that is near the mean.
    fn needs_shift(&self) -> bool {
        false
    }

    /// The state, given the kernels' `results` and their `shift`. Unless a reduction says otherwise,
    /// the results are the states of parts of the rows.
    fn state_from_gpu(
        &self,
        features: usize,
        results: &[f64],
        _shift: &[f64],
    ) -> Result<Vec<f64>, NoMemory> {
        let mut state = NoMemory::zeroed(features, self.state_width(features))?;
        results.chunks_exact(state.len()).for_each(|part| self.merge(features, &mut state, part));
        Ok(state)
    }
}

/// GPU kernels that add rows to running sums, a *slab* at a time. The order of the additions
/// depends only on the slabs' shapes.
pub trait SumKernel {
    /// The number of `f64`s in [`Slab::sums`], which are zeroed before the first slab.
    fn sums(&self) -> usize;

    /// Queues the addition of a slab of at least one row.
    ///
    /// # Safety
    ///
    /// The slab has the size that this was made for, or fewer rows. Its memory is as it describes,
    /// and is valid until the kernels have run.
    unsafe fn add(&self, slab: &Slab, stream: &Stream) -> Result<(), DriverError>;

    /// Queues what follows the last slab, and says which of the sums then hold the results.
    ///
    /// # Safety
    ///
    /// `sums` is that of the slabs, and is valid until the kernels have run.
    unsafe fn finish(&self, _sums: DevicePtr, _: &Stream) -> Result<Range<usize>, DriverError> {
        Ok(0..self.sums())
    }
}

/// The largest slab that a [`SumKernel`] will get.
#[derive(Clone, Copy, Debug)]
pub struct SlabSize {
    /// Its rows.
    pub rows: usize,
    /// Its features.
    pub features: usize,
    /// About the most memory that the sums should take.
    pub sum_bytes: usize,
}

/// What one launch of a [`SumKernel`] reads, and adds to.
#[derive(Clone, Copy, Debug)]
pub struct Slab {
    /// The features, in `f32` or `f64`.
    pub x: DeviceMatrix,
    /// The targets as gapless rows of `f64`, if there are any.
    pub y: DevicePtr,
    /// An `f64` for each row, or 0.
    pub weights: DevicePtr,
    /// An `f64` to take from each column of `[1, x, y]`, or 0 if the kernels need none.
    pub shift: DevicePtr,
    /// The running sums.
    pub sums: DevicePtr,
}
