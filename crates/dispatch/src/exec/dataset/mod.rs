//! The rows of a fit, wherever they are. [`placement`] chooses where that is.

mod host;
mod parts;
mod placement;
mod shift;

use std::ops::Range;

use ferrolane_kernels::{HostMatrix, NoMemory, Output, Precision, Reduction, Simd};

pub use self::host::{HostRows, Pass, RUN_BYTES};
pub use self::parts::Parts;
pub use self::placement::{Placement, Size, Unplaced};
pub use self::shift::{SAMPLED_ROWS, near_mean};
use super::gpu::{GpuSession, Rows};
use super::workers::Workers;
use crate::call::Route;
use crate::cancellation::Cancellation;
use crate::error::{Error, Result, check_not_empty};
use crate::input::Input;
use crate::planner::Fit;
use crate::runtime::Runtime;
use crate::weights::{check_not_negative, check_weights};

/// Input on the GPU comes to the host this many bytes at a time, when the CPU needs it.
const FETCHED_BYTES: usize = 32 << 20;

/// At least one row of at least one feature, and the devices that may read them.
pub struct Dataset<'a> {
    pub x: Rows<'a>,
    pub weights: Option<&'a [f64]>,
    /// Present if `x` is on a GPU, or is to be sent there.
    pub gpu: Option<&'a GpuSession<'a>>,
    pub workers: Workers<'a>,
    simd: Simd,
    pub placement: &'a Placement<'a>,
}

impl<'a> Dataset<'a> {
    /// The state of `reduction` after all the rows.
    pub fn reduce(&self, reduction: &dyn Reduction) -> Result<Vec<f64>> {
        let rows = self.x.shape().0;
        let Some(gpu) = self.gpu else {
            return self.on_host(0..rows, |rows| rows.reduce(reduction));
        };
        let shift = match reduction.needs_shift() {
            true => near_mean(rows, self.weights, |rows| Ok([self.rows_at(rows)?, Vec::new()]))?,
            false => Vec::new(),
        };
        self.placement.ran_on(Route::Gpu);
        gpu.reduce(reduction, self.x, self.weights, &shift)
    }

    /// The same devices, for some of the rows. The weights must be those of just these.
    pub fn with_rows(&self, x: Rows<'a>) -> Self {
        Self { x, ..*self }
    }

    /// The values of these rows, one row after another.
    pub fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>> {
        match self.x {
            Rows::Host(x) => Ok(x.rows_at(rows)?),
            Rows::Gpu(x) => self.owner().rows_at(x, rows),
        }
    }

    /// Runs of rows that can each be had in host memory: one if they are there already.
    pub fn host_slabs(&self) -> impl Iterator<Item = Range<usize>> {
        let (rows, features) = self.x.shape();
        let height = match self.x {
            Rows::Host(_) => rows,
            Rows::Gpu(x) => (FETCHED_BYTES / (features * x.precision().size())).max(1),
        };
        (0..rows).step_by(height).map(move |first| first..rows.min(first + height))
    }

    /// Shows `visit` these rows in host memory, fetching them if they are on the GPU.
    pub fn on_host<T>(
        &self,
        rows: Range<usize>,
        visit: impl FnOnce(HostRows<'_>) -> Result<T>,
    ) -> Result<T> {
        self.placement.ran_on(Route::Cpu);
        if self.gpu.is_some() {
            self.placement.ran_on(Route::Gpu);
        }
        let weights = self.weights.map(|weights| &weights[rows.clone()]);
        let mut words;
        let x = match self.x.slice(rows) {
            Rows::Host(x) => x,
            Rows::Gpu(x) => {
                let ((rows, features), precision) = (x.shape(), x.precision());
                let row_bytes = features * precision.size();
                words = NoMemory::zeroed::<u64>(rows, row_bytes.div_ceil(8))?;
                let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..rows * row_bytes];
                self.owner().fetch(x, precision, Output::new::<u8>(bytes))?;
                HostMatrix::of_bytes(bytes, precision, features)
            }
        };
        visit(HostRows { x, weights, workers: self.workers, simd: self.simd })
    }

    fn owner(&self) -> &'a GpuSession<'a> {
        self.gpu.expect("rows on a GPU come with its session")
    }
}

/// Checks the input, makes the state of `reduction` for it, and records the call.
pub fn reduce(
    runtime: &Runtime,
    method: &'static str,
    reduction: &dyn Reduction,
    x: &Input<'_>,
    weights: Option<&[f64]>,
    cancellation: &Cancellation<'_>,
) -> Result<Vec<f64>> {
    let (rows, features) = x.shape();
    check_not_empty((rows, features))?;
    check_weights(rows, weights)?;
    check_not_negative(weights)?;
    NoMemory::check(features, reduction.state_width(features))?;
    let (values, each) = (rows as f64 * features as f64, reduction.multiply_adds(features) as f64);
    let size = |_: Option<&_>| Fit::of_one_pass(values, x.precision(), each);
    let run = |workers: Workers<'_>| {
        let unplaced = Unplaced { runtime, method, weights, workers };
        unplaced.run(x, Some(&size), |data| data.reduce(reduction))
    };
    match reduction.uses_linear_algebra() {
        true => Workers::for_linear_algebra(runtime.threads, cancellation, run),
        false => run(Workers::new(runtime.threads, cancellation)),
    }
}

/// Copies these `rows` of `x` to `out`, as gapless rows of `precision`.
pub fn take_rows(
    runtime: &Runtime,
    x: &Input<'_>,
    rows: &[usize],
    precision: Precision,
    out: Output<'_>,
) -> Result<()> {
    if let Some(row) = rows.iter().find(|&&row| row >= x.shape().0) {
        return Err(Error::Invalid(format!(
            "row {row} is asked for, but X has {} rows",
            x.shape().0
        )));
    }
    match x {
        _ if rows.is_empty() || x.shape().1 == 0 => {}
        Input::Host(x) => x.take_rows(rows, precision, out),
        Input::Device(x) => {
            let cancellation = Cancellation::default();
            let (gpu, x) = GpuSession::beside(runtime, x, Workers::new(1, &cancellation))?;
            out.copy_from(&gpu.take_rows::<u8>(x, rows, precision)?);
        }
    }
    Ok(())
}
