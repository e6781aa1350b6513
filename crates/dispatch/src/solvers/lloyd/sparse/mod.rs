//! The calls that cluster or seed sparse rows. The centres are dense.

#[allow(unsafe_code)]
mod gpu;
mod passes;

use std::time::Instant;

use ferrolane_kernels::ops::kmeans::Centres;
use ferrolane_kernels::ops::kmeans::sparse_gpu::kernels_for_fit;
use ferrolane_kernels::{CsrMatrix, Form, NoMemory, Precision};

use self::gpu::OnGpu;
use self::passes::OnSparse;
use super::fit::check_for_sums;
use super::iteration::{Run, Runs, seed_reporter};
use super::passes::{Clustering, Passes};
use super::plan::{Plan, Steps, check_shape};
use super::seeding::Start;
use crate::call::{Reason, Route};
use crate::cancellation::Cancellation;
use crate::error::{Error, Result, check_features};
use crate::exec::dataset::{Placement, Unplaced};
use crate::exec::sparse::SparseDataset;
use crate::exec::workers::Workers;
use crate::planner::{Fit, Kind, Work};
use crate::runtime::Runtime;

/// The best of the runs of `plan`. `weights` has one for each row.
pub fn fit(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    weights: Option<&[f64]>,
    plan: &Plan<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<Run> {
    let (began, (rows, features)) = (Instant::now(), x.shape());
    plan.check(rows, features)?;
    NoMemory::check(plan.clusters, features)?;
    let workers = Workers::new(runtime.threads, cancellation);
    let data =
        &SparseDataset::new(Form::Canonical, (runtime, workers), (x, weights), plan.clusters)?;
    let (whole, mut runs) = (plan.usual_steps(plan.runs), Runs::new(plan, cancellation));
    let size = |_: Option<&_>| size_of_fit(data, plan.clusters, whole);
    let unplaced = Unplaced { runtime, method: "KMeans.fit", weights, workers };
    unplaced
        .run_from_host(rows, &size, began, |placement| take_runs(data, placement, &mut runs))?;
    runs.best()
}

/// Takes the runs that are left. They go on with the CPU if the GPU has no room.
fn take_runs(
    data: &SparseDataset<'_>,
    placement: &Placement<'_>,
    runs: &mut Runs<'_>,
) -> Result<()> {
    let clusters = runs.plan.clusters;
    let size = |steps| move |_: Option<&_>| size_of_fit(data, clusters, steps);
    let mut take_rest = |gpu: Option<OnGpu<'_>>| -> Result<()> {
        let (has_gpu, has_begun) = (gpu.is_some(), runs.has_begun());
        let mut passes = OnSparse::new(data, gpu)?;
        runs.take_rest(&mut passes, &|done, left| placement.review(&size(done), &size(left)))?;
        placement.ran_on(if has_gpu { Route::Gpu } else { Route::Cpu });
        if has_begun {
            placement.ran_on(Route::CpuAndGpu);
        } else if has_gpu && passes.has_summed_on_cpu() {
            placement.ran_on(Route::Cpu);
            placement.because(Reason::SparseInput);
        }
        placement.took(&size(runs.steps));
        Ok(())
    };
    match placement.gpu.map(|gpu| take_rest(Some(OnGpu::new(gpu, data, clusters)?))) {
        Some(Err(Error::Gpu(error))) if error.is_out_of_memory() => {
            placement.because(Reason::GpuFailed(error));
            take_rest(None)
        }
        outcome => outcome.unwrap_or_else(|| take_rest(None)),
    }
}

/// The planner's measure of these `steps`.
fn size_of_fit(data: &SparseDataset<'_>, clusters: usize, steps: Steps) -> Fit {
    let (entries, features) = ((data.entries() + data.shape().0) as f64, data.features as f64);
    let (passes, seeds) = (steps.passes as f64, steps.seeds as f64);
    // A step of k-means++ measures about six candidates.
    let centres = passes * clusters as f64 + seeds * 6.0;
    // About half of what an entry reads of the centres comes from a cache. A step also reads and
    // writes each whole centre several times.
    let bytes = (passes + seeds) * 24.0 * entries + centres * (4.0 * entries + 48.0 * features);
    Fit {
        kind: Kind::SparseFit,
        // These copies are not staged in parallel, so they count several times.
        uploaded: 4.0 * (12.0 * entries + 24.0 * clusters as f64 * features),
        work: Work {
            bytes,
            multiply_adds: 4.0 * centres * entries,
            precision: Precision::Double,
            suits_tensor_cores: false,
        },
        passes: passes + 2.0 * seeds,
        kernels: kernels_for_fit(steps.seeds > 0),
    }
}

/// The rows that k-means++ chooses from this `start`.
pub fn seeds(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    weights: Option<&[f64]>,
    (start, clusters): (Start, usize),
    cancellation: &Cancellation<'_>,
) -> Result<Vec<usize>> {
    let (rows, features) = x.shape();
    check_shape(rows, features, clusters)?;
    let executor = (runtime, Workers::new(runtime.threads, cancellation));
    SparseDataset::run(executor, "kmeans_plusplus", (x, weights), 1, |data| {
        start.rows(
            &mut OnSparse::new(data, None)?,
            clusters,
            &[],
            &seed_reporter(cancellation, clusters),
        )
    })
}

/// Labels the rows by `centres` that a fit has ended at, and measures their inertia.
pub fn finish(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    weights: Option<&[f64]>,
    centres: Centres,
    cancellation: &Cancellation<'_>,
) -> Result<Clustering> {
    check_features(x.shape().1, centres.features())?;
    let executor = (runtime, Workers::new(runtime.threads, cancellation));
    SparseDataset::run(executor, "MiniBatchKMeans.fit", (x, weights), centres.count(), |data| {
        OnSparse::new(data, None)?.finish(centres)
    })
}

/// As [`sum_by_label`](super::fit::sum_by_label), for at least one sparse row.
pub fn sum_by_label(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    weights: Option<&[f64]>,
    (labels, clusters): (&[i32], usize),
    origin: &[f64],
    cancellation: &Cancellation<'_>,
) -> Result<Vec<f64>> {
    check_for_sums(x.shape(), weights, (labels, clusters), origin)?;
    let executor = (runtime, Workers::new(runtime.threads, cancellation));
    let data = SparseDataset::new(Form::Canonical, executor, (x, weights), 1)?;
    Ok(OnSparse::new(&data, None)?.sum_by(clusters, labels, origin)?.into_values())
}
