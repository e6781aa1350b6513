//! The rows of a fit, wherever they are. This is the one place that routes a fit, falls back to the
//! CPU, and records the call.

mod host;
mod parts;
mod shift;

use std::cell::RefCell;
use std::ops::Range;
use std::time::Instant;

use ferrolane_kernels::{HostMatrix, NoMemory, Output, Precision, Reduction, Simd};

pub use self::host::{HostRows, Pass, RUN_BYTES};
pub use self::parts::Parts;
pub use self::shift::{SAMPLED_ROWS, near_mean};
use super::gpu::{GpuSession, Rows};
use super::route::choose_for_fit;
use super::workers::Workers;
use crate::call::{self, Call, Reason, Route};
use crate::cancellation::Cancellation;
use crate::config::Device;
use crate::error::{Error, Result};
use crate::input::Input;
use crate::planner::{Fit, Work};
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
    /// Where the passes so far have run, and why.
    record: RefCell<(Option<Route>, Reason)>,
}

/// A fit that has yet to be given a device.
#[derive(Clone, Copy)]
pub struct Unplaced<'a> {
    pub runtime: &'a Runtime,
    /// The name under which it is recorded.
    pub method: &'static str,
    pub weights: Option<&'a [f64]>,
    pub workers: Workers<'a>,
}

impl Unplaced<'_> {
    /// Runs `fit` on the device that suits `x`. Under `auto` it is run again on the CPU if the GPU
    /// fails. `size` measures a fit of host data for the planner, or gives `None` if only the CPU
    /// has the method.
    pub fn run<T>(
        &self,
        x: &Input<'_>,
        size: impl FnOnce(&HostMatrix<'_>) -> Option<Fit>,
        mut fit: impl FnMut(&Dataset<'_>) -> Result<T>,
    ) -> Result<T> {
        let (began, Self { runtime, workers, .. }) = (Instant::now(), *self);
        let x = match x {
            Input::Host(x) => *x,
            Input::Device(x) => {
                let (gpu, x) = GpuSession::beside(runtime, x, workers)?;
                return self.run_at(Rows::Gpu(x), Some(&gpu), Reason::InputOnGpu, began, fit);
            }
        };
        let choice = size(&x).map(|size| choose_for_fit(runtime, size)).transpose()?;
        let (engine, mut reason) = choice.unwrap_or((None, Reason::CpuOnly));
        if let Some(engine) = engine {
            let outcome = GpuSession::new(engine, workers)
                .and_then(|gpu| self.run_at(Rows::Host(x), Some(&gpu), reason, began, &mut fit));
            match outcome {
                Err(Error::Gpu(error)) if runtime.device == Device::Auto => {
                    tracing::info!("{} falls back to the CPU: {error}", self.method);
                    reason = Reason::GpuFailed(error);
                }
                outcome => return outcome,
            }
        }
        self.run_at(Rows::Host(x), None, reason, began, fit)
    }

    /// Runs `fit` on rows that have been placed, and records the call.
    pub fn run_at<T>(
        &self,
        x: Rows<'_>,
        gpu: Option<&GpuSession<'_>>,
        reason: Reason,
        began: Instant,
        fit: impl FnOnce(&Dataset<'_>) -> Result<T>,
    ) -> Result<T> {
        let Self { runtime, method, weights, workers } = *self;
        let (simd, record) = (runtime.config().simd, RefCell::new((None, reason)));
        let data = Dataset { x, weights, gpu, workers, simd, record };
        let result = fit(&data)?;
        let (route, reason) = data.record.into_inner();
        let (rows, route) = (x.shape().0, route.unwrap_or(Route::Cpu));
        call::record(Call { method, rows, route, reason, elapsed: began.elapsed() });
        Ok(result)
    }
}

impl<'a> Dataset<'a> {
    /// Notes that a pass has taken `route`.
    pub fn ran_on(&self, route: Route) {
        let so_far = &mut self.record.borrow_mut().0;
        *so_far =
            Some(if so_far.is_none_or(|all| all == route) { route } else { Route::CpuAndGpu });
    }

    /// Replaces the reason that is recorded.
    pub fn because(&self, reason: Reason) {
        self.record.borrow_mut().1 = reason;
    }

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
        self.ran_on(Route::Gpu);
        gpu.reduce(reduction, self.x, self.weights, &shift)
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
        self.ran_on(Route::Cpu);
        if self.gpu.is_some() {
            self.ran_on(Route::Gpu);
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
    match (rows, features) {
        (0, _) => Err(Error::NoRows),
        (_, 0) => Err(Error::no_features()),
        _ => check_weights(rows, weights).and_then(|()| check_not_negative(weights)),
    }?;
    NoMemory::check(features, reduction.state_width(features))?;
    let size = |x: &HostMatrix<'_>| {
        let values = rows as f64 * features as f64;
        let work = Work {
            bytes: values * x.precision().size() as f64,
            multiply_adds: values * reduction.multiply_adds(features) as f64,
            precision: Precision::Double,
            suits_tensor_cores: false,
        };
        Some(Fit { uploaded: work.bytes, work, passes: 2.0 })
    };
    let run = |workers: Workers<'_>| {
        Unplaced { runtime, method, weights, workers }.run(x, size, |data| data.reduce(reduction))
    };
    match reduction.uses_linear_algebra() {
        true => Workers::for_linear_algebra(runtime.threads, cancellation, run),
        false => run(Workers::new(runtime.threads, cancellation)),
    }
}
