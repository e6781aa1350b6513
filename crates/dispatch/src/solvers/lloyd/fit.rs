//! Where a fit runs: on rows that stay on the GPU if they fit there, and otherwise from the host.

use std::time::Instant;

use ferrolane_kernels::ops::kmeans::suits_tensor_cores;
use ferrolane_kernels::{HostMatrix, NoMemory, Precision};

use super::gpu::OnGpu;
use super::host::{OnHost, converted_if_small};
use super::iteration::{Plan, Run, Runs};
use crate::call::{Reason, Route};
use crate::cancellation::Cancellation;
use crate::config::Device;
use crate::error::{Error, Result};
use crate::exec::dataset::{Dataset, HostRows, Unplaced};
use crate::exec::gpu::{GpuSession, Growing, ResidentMatrix, Rows};
use crate::exec::workers::Workers;
use crate::input::Input;
use crate::planner::{Fit, Work};
use crate::runtime::Runtime;
use crate::weights::check_weights;

/// The iterations that a run is expected to take, when choosing its route.
const USUAL_ITERATIONS: usize = 30;

/// The best of the runs of `plan`. `weights` has one for each row.
pub fn fit(
    runtime: &Runtime,
    x: Input<'_>,
    weights: Option<&[f64]>,
    plan: &Plan<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<Run> {
    let (rows, features) = x.shape();
    plan.check(rows, features)?;
    // What is too large is refused here, and not after a pass over the rows.
    NoMemory::check(rows, 1).and(NoMemory::check(plan.clusters, features))?;
    Fitter::new(runtime, weights, plan, cancellation).fit(&x)
}

/// Like [`fit`], for batches that `each_batch` gives one at a time. If the GPU is asked for, they are
/// gathered there until it is full. Otherwise they are gathered on the host and routed like any other
/// input, since the CPU could not finish a fit whose only rows were on a GPU that had failed.
pub fn fit_batches(
    runtime: &Runtime,
    precision: Precision,
    plan: &Plan<'_>,
    cancellation: &Cancellation<'_>,
    each_batch: impl FnOnce(&mut dyn FnMut(HostMatrix<'_>) -> Result<()>) -> Result<()>,
) -> Result<Run> {
    let (began, mut fitter) = (Instant::now(), Fitter::new(runtime, None, plan, cancellation));
    let engine = match runtime.device {
        Device::Gpu(_) => Some(runtime.engine(runtime.ordinal())?),
        Device::Cpu | Device::Auto => None,
    };
    let session = engine.and_then(|engine| GpuSession::new(engine, fitter.unplaced.workers).ok());
    let (mut on_gpu, mut on_host) = (None::<Growing>, Vec::new());
    let (mut rows, mut features) = (0, None);
    each_batch(&mut |batch| {
        let expected = *features.get_or_insert(batch.cols());
        if batch.cols() != expected {
            return Err(Error::FeatureMismatch { found: batch.cols(), expected });
        }
        if let Some(session) = session.as_ref().filter(|_| rows == 0 && expected > 0) {
            on_gpu = Growing::new(session, precision, expected).ok();
        }
        rows += batch.rows();
        if let Some((session, gathered)) =
            session.as_ref().zip(on_gpu.as_mut()).filter(|_| batch.rows() > 0)
        {
            match gathered.push(session, batch) {
                Err(error) if is_gpu_full(&error) => on_host = gathered.to_host()?,
                outcome => return outcome,
            }
            on_gpu = None;
        }
        Ok(batch.append_to(precision, &mut on_host)?)
    })?;
    let features = features.unwrap_or(0);
    plan.check(rows, features)?;
    if let Some((session, gathered)) = session.as_ref().zip(on_gpu) {
        let (x, Fitter { unplaced, runs }) = (Rows::Gpu(gathered.rows()), &mut fitter);
        let fit = |data: &Dataset<'_>| take_runs(runtime, data, runs);
        match unplaced.run_at(x, Some(session), Reason::Requested, began, fit) {
            Err(error) if is_gpu_full(&error) => on_host = gathered.to_host()?,
            outcome => return outcome.and_then(|()| fitter.runs.best()),
        }
    }
    fitter.fit(&Input::Host(HostMatrix::of_bytes(&on_host, precision, features)))
}

/// One block's share of an iteration whose rows are in many processes. For each cluster,
/// it has the weighted offsets from `origin`, and then the weight.
pub fn sum_by_label(
    runtime: &Runtime,
    x: HostMatrix<'_>,
    weights: Option<&[f64]>,
    (labels, clusters): (&[i32], usize),
    origin: &[f64],
    cancellation: &Cancellation<'_>,
) -> Result<Vec<f64>> {
    check_weights(x.rows(), weights)?;
    let is_label = |&label: &i32| usize::try_from(label).is_ok_and(|label| label < clusters);
    if (labels.len(), origin.len()) != (x.rows(), x.cols())
        || origin.is_empty()
        || !labels.iter().all(is_label)
    {
        return Err(Error::Invalid("the labels or the origin do not suit X".into()));
    }
    let (zeros, workers) = (
        NoMemory::zeroed(clusters, origin.len() + 1)?,
        Workers::new(runtime.threads, cancellation),
    );
    match x.rows() {
        0 => Ok(zeros),
        _ => OnHost::new(HostRows { x, weights, workers, simd: runtime.config().simd }, None)?
            .sum_by(clusters, labels, origin),
    }
}

/// The planner's measure of the passes of Lloyd's algorithm, and of the steps of k-means++.
fn size_of_fit(x: &HostMatrix<'_>, plan: &Plan<'_>) -> Fit {
    let (clusters, passes) = (plan.clusters, plan.runs * (plan.max_iter.min(USUAL_ITERATIONS) + 2));
    let seeds = if plan.is_plus_plus { plan.runs * clusters } else { 0 };
    let (rows, features, precision) = (x.rows() as f64, x.cols() as f64, x.precision());
    let (uploaded, passes, seeds) =
        (rows * features * precision.size() as f64, passes as f64, seeds as f64);
    // Adding a row to its cluster costs about as much as comparing it with eight more centres.
    let centres = passes * (clusters as f64 + 8.0) + seeds * 24.0;
    let work = Work {
        bytes: uploaded * (passes + seeds),
        multiply_adds: rows * (features + 5.0) * centres,
        suits_tensor_cores: suits_tensor_cores(clusters, x.cols(), None),
        precision,
    };
    Fit { uploaded, work, passes: passes + seeds }
}

fn is_gpu_full(error: &Error) -> bool {
    matches!(error, Error::Gpu(error) if error.is_out_of_memory())
}

struct Fitter<'a> {
    unplaced: Unplaced<'a>,
    runs: Runs<'a>,
}

impl<'a> Fitter<'a> {
    fn new(
        runtime: &'a Runtime,
        weights: Option<&'a [f64]>,
        plan: &'a Plan<'a>,
        cancellation: &'a Cancellation<'a>,
    ) -> Self {
        let workers = Workers::new(runtime.threads, cancellation);
        let unplaced = Unplaced { runtime, method: "KMeans.fit", weights, workers };
        Self { unplaced, runs: Runs::new(plan, cancellation) }
    }

    fn fit(self, x: &Input<'_>) -> Result<Run> {
        let Self { unplaced, mut runs } = self;
        let plan = runs.plan;
        let size = |x: &HostMatrix<'_>| Some(size_of_fit(x, plan));
        unplaced.run(x, size, |data| take_runs(unplaced.runtime, data, &mut runs))?;
        runs.best()
    }
}

/// Takes the runs that are left. Host rows that the GPU has no room for stay on the host, and each
/// labelling of them is then routed like a `predict`.
fn take_runs(runtime: &Runtime, data: &Dataset<'_>, runs: &mut Runs<'_>) -> Result<()> {
    let outcome = data.gpu.map(|gpu| on_gpu(gpu, data, runs));
    if runs.has_any() {
        data.ran_on(Route::Gpu);
    }
    let x = match (outcome, data.x) {
        (None, Rows::Host(x)) => x,
        (Some(Err(error)), Rows::Host(x)) if is_gpu_full(&error) => x,
        (outcome, _) => return outcome.unwrap_or(Ok(())),
    };
    let (weights, workers, mut storage) = (data.weights, data.workers, Vec::new());
    let x = converted_if_small(x, &mut storage, workers)?;
    let rows = HostRows { x, weights, workers, simd: runtime.config().simd };
    let mut passes = OnHost::new(rows, data.gpu.map(|_| runtime))?;
    runs.take_rest(&mut passes)?;
    data.ran_on(Route::Cpu);
    if let Some(call) = passes.routed {
        data.ran_on(call.route);
        data.because(call.reason);
    }
    Ok(())
}

fn on_gpu(gpu: &GpuSession<'_>, data: &Dataset<'_>, runs: &mut Runs<'_>) -> Result<()> {
    let mut copy;
    let x: ResidentMatrix<'_> = match data.x {
        Rows::Gpu(x) if x.is_float() => x,
        x => {
            let (rows, features) = x.shape();
            copy =
                gpu.buffer(rows.saturating_mul(features).saturating_mul(x.precision().size()))?;
            gpu.place(x, x.precision(), &mut copy)?
        }
    };
    runs.take_rest(&mut OnGpu::new(gpu, x, data.weights)?)
}
