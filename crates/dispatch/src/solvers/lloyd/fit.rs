//! The calls that cluster or seed the rows of this process.

use std::time::Instant;

use ferrolane_kernels::ops::kmeans::Centres;
use ferrolane_kernels::{HostMatrix, NoMemory, Precision};

use super::host::OnHost;
use super::iteration::{Run, Runs, seed_reporter};
use super::passes::{Clustering, Passes};
use super::placement::{Shape, is_gpu_full, with_passes};
use super::plan::{Plan, Steps, check_shape};
use super::seeding::Start;
use crate::call::{Reason, Route};
use crate::cancellation::Cancellation;
use crate::config::Device;
use crate::error::{Error, Result, check_features};
use crate::exec::dataset::{Dataset, HostRows, Unplaced};
use crate::exec::gpu::{GpuSession, Growing, Rows};
use crate::exec::workers::Workers;
use crate::input::Input;
use crate::runtime::Runtime;
use crate::weights::check_weights;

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

/// The rows that k-means++ chooses from this `start`.
pub fn seeds(
    runtime: &Runtime,
    x: &Input<'_>,
    weights: Option<&[f64]>,
    (start, clusters): (&Start, usize),
    cancellation: &Cancellation<'_>,
) -> Result<Vec<usize>> {
    let ((rows, features), precision) = (x.shape(), x.precision());
    check_shape(rows, features, clusters)?;
    let (shape, report) =
        (Shape { rows, features, precision, clusters }, seed_reporter(cancellation, clusters));
    let size = |seeds| move |gpu: Option<&_>| shape.size(Steps { passes: 0, seeds }, gpu);
    let seed = |data: &Dataset<'_>| {
        let on_seed = |seeds| {
            report(seeds)
                .and_then(|()| data.placement.review(&size(seeds), &size(clusters - seeds)))
        };
        with_passes(runtime, data, |passes| {
            let features = passes.spread()?;
            start.clone().rows(passes, clusters, &features, &on_seed)
        })
    };
    let workers = Workers::new(runtime.threads, cancellation);
    Unplaced { runtime, method: "kmeans_plusplus", weights, workers }.run(
        x,
        Some(&size(clusters)),
        seed,
    )
}

/// Labels finite rows by `centres` that a fit on the CPU has ended at, and measures their inertia.
pub fn finish(
    runtime: &Runtime,
    x: &Input<'_>,
    weights: Option<&[f64]>,
    centres: &Centres,
    cancellation: &Cancellation<'_>,
) -> Result<Clustering> {
    let ((rows, features), precision) = (x.shape(), x.precision());
    check_shape(rows, features, 1)?;
    check_features(features, centres.features())?;
    let shape = Shape { rows, features, precision, clusters: centres.count() };
    let size = |gpu: Option<&_>| shape.size(Steps { passes: 1, seeds: 0 }, gpu);
    let label = |data: &Dataset<'_>| {
        data.placement.ran_on(Route::Cpu);
        let copy = || Ok::<_, Error>(Centres::new(NoMemory::copied(centres.values())?, features));
        with_passes(runtime, data, |passes| passes.finish(copy()?))
    };
    let workers = Workers::new(runtime.threads, cancellation);
    Unplaced { runtime, method: "MiniBatchKMeans.fit", weights, workers }.run(x, Some(&size), label)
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
        check_features(batch.cols(), expected)?;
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
    check_for_sums((x.rows(), x.cols()), weights, (labels, clusters), origin)?;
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

pub(super) fn check_for_sums(
    shape: (usize, usize),
    weights: Option<&[f64]>,
    (labels, clusters): (&[i32], usize),
    origin: &[f64],
) -> Result<()> {
    let is_label = |&label: &i32| usize::try_from(label).is_ok_and(|label| label < clusters);
    if (labels.len(), origin.len()) != shape || origin.is_empty() || !labels.iter().all(is_label) {
        return Err(Error::Invalid("the labels or the origin do not suit X".into()));
    }
    check_weights(shape.0, weights)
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
        let ((rows, features), plan) = (x.shape(), runs.plan);
        let shape = Shape { rows, features, precision: x.precision(), clusters: plan.clusters };
        let size = |gpu: Option<&_>| shape.size(plan.usual_steps(plan.runs), gpu);
        unplaced.run(x, Some(&size), |data| take_runs(unplaced.runtime, data, &mut runs))?;
        runs.best()
    }
}

/// Takes the runs that are left.
fn take_runs(runtime: &Runtime, data: &Dataset<'_>, runs: &mut Runs<'_>) -> Result<()> {
    let (rows, features) = data.x.shape();
    let shape =
        Shape { rows, features, precision: data.x.precision(), clusters: runs.plan.clusters };
    let size = |steps| move |gpu: Option<&_>| shape.size(steps, gpu);
    with_passes(runtime, data, |passes: &mut dyn Passes| {
        if runs.has_begun() {
            data.placement.ran_on(Route::CpuAndGpu);
        }
        runs.take_rest(passes, &|done, left| data.placement.review(&size(done), &size(left)))
    })?;
    data.placement.took(&size(runs.steps));
    Ok(())
}
