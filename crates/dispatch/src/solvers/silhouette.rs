//! Silhouettes. Euclidean ones measure every pair. A row's mean cosine distance to a cluster follows from
//! that cluster's mean and variance, so those take one pass for each cluster.

use std::time::Instant;

use ferrolane_kernels::ops::neighbours::Vectors;
use ferrolane_kernels::ops::silhouette::cosine::{self, Summary};
use ferrolane_kernels::ops::silhouette::gpu::{KERNEL, Silhouette};
use ferrolane_kernels::ops::silhouette::{BLOCK_ROWS, Clusters, Means};
use ferrolane_kernels::{NoMemory, Precision, Simd, Values};

use super::neighbours::{Metric, checked};
use crate::call::{self, Call, Reason, Route};
use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::exec::dataset::{Placement, Unplaced};
use crate::exec::gpu::GpuSession;
use crate::exec::workers::Workers;
use crate::input::Float;
use crate::planner::{Fit, Kind, Work};
use crate::runtime::Runtime;

const METHOD: &str = "silhouette_samples";

/// A launch measures about this many features of pairs, so that the host can stop between launches.
const LAUNCH_WORK: usize = 1 << 36;

/// A launch has at least this many blocks of rows, which fill a large GPU.
const FEWEST_BLOCKS: usize = 512;

/// If some rows differ by less than this share of the largest difference, squares could underflow in `f32`.
const LEAST_IN_F32: f64 = 1e-12;

/// The silhouette of each finite row of `x`. `labels` numbers the clusters from 0, with no gaps.
pub fn silhouettes(
    runtime: &Runtime,
    (x, features): (Values<'_>, usize),
    labels: &[usize],
    metric: Metric,
    cancellation: &Cancellation<'_>,
) -> Result<Vec<f64>> {
    let (began, x, workers) =
        (Instant::now(), checked(x, features)?, Workers::new(runtime.threads, cancellation));
    let sorted = Sorted::new(labels, x.rows())?;
    let means = match metric.scales(&x, workers)? {
        Some(scales) => {
            let unit_rows = Vectors { scales: Some(&scales), ..x };
            let means = cosine_means(runtime.config().simd, &unit_rows, &sorted, workers)?;
            let (route, reason) = (Route::Cpu, Reason::CpuOnly);
            call::record(Call {
                method: METHOD,
                rows: x.rows(),
                route,
                reason,
                elapsed: began.elapsed(),
            });
            means
        }
        None => {
            let unplaced = Unplaced { runtime, method: METHOD, weights: None, workers };
            let euclidean = |values: Values<'_>| {
                euclidean_means(&unplaced, Clusters { values, features, ends: &sorted.ends }, began)
            };
            let (least, largest) = range_of_differences(&x);
            match x.values.precision() == Precision::Single && least / largest > LEAST_IN_F32 {
                true => euclidean(Values::Single(&in_blocks(&x, &sorted.order, largest)?)),
                false => euclidean(Values::Double(&in_blocks(&x, &sorted.order, largest)?)),
            }?
        }
    };
    let mut silhouettes = NoMemory::zeroed(x.rows(), 1)?;
    sorted
        .order
        .iter()
        .zip(means)
        .for_each(|(&row, means)| silhouettes[row as usize] = means.silhouette());
    Ok(silhouettes)
}

/// The rows, one cluster after another.
struct Sorted {
    order: Vec<u32>,
    /// The place in `order` after each cluster's last row.
    ends: Vec<u32>,
}

impl Sorted {
    fn new(labels: &[usize], rows: usize) -> Result<Self> {
        let clusters = labels.iter().max().map_or(0, |last| last.saturating_add(1));
        if labels.len() != rows || !(2..rows).contains(&clusters) {
            return Err(Error::Invalid(format!(
                "X has {rows} rows, and there are {} labels of {clusters} clusters, but each row needs a label, \
                 and there must be from 2 clusters to one fewer than the rows",
                labels.len()
            )));
        }
        let (mut order, mut ends) =
            (NoMemory::zeroed(rows, 1)?, NoMemory::zeroed::<u32>(clusters, 1)?);
        labels.iter().for_each(|&label| ends[label] += 1);
        if ends.contains(&0) {
            return Err(Error::Invalid("the labels skip a number".into()));
        }
        // Each entry starts as its cluster's first place, and moves to its end as the cluster is filled.
        ends.iter_mut().fold(0, |first, entry| first + std::mem::replace(entry, first));
        for (row, &label) in (0..).zip(labels) {
            order[ends[label] as usize] = row;
            ends[label] += 1;
        }
        Ok(Self { order, ends })
    }

    fn members(&self, cluster: usize) -> std::ops::Range<usize> {
        cluster.checked_sub(1).map_or(0, |before| self.ends[before] as usize)
            ..self.ends[cluster] as usize
    }
}

fn euclidean_means(
    unplaced: &Unplaced<'_>,
    clusters: Clusters<'_>,
    began: Instant,
) -> Result<Vec<Means>> {
    let (rows, features, precision) =
        (clusters.rows() as f64, clusters.features as f64, clusters.precision());
    let bytes = rows * features * precision.size() as f64;
    // A difference and its square are two operations, and a root costs about as much as sixteen.
    let work = Work {
        bytes,
        multiply_adds: rows * rows * (2.0 * features + 16.0),
        precision,
        suits_tensor_cores: false,
    };
    let kernels = vec![KERNEL[precision as usize]];
    let size = |_: Option<&_>| Fit {
        kind: Kind::AllPairs,
        uploaded: 4.0 * bytes,
        work,
        passes: 2.0,
        kernels: kernels.clone(),
    };
    let (workers, simd) = (unplaced.workers, unplaced.runtime.config().simd);
    unplaced.run_from_host(clusters.rows(), &size, began, |placement: &Placement<'_>| {
        let mut means = NoMemory::zeroed(clusters.rows().div_ceil(BLOCK_ROWS), BLOCK_ROWS)?;
        placement.ran_on(if placement.gpu.is_some() { Route::Gpu } else { Route::Cpu });
        match placement.gpu {
            Some(session) => on_gpu(session, &clusters, &mut means),
            None => {
                workers.each(means.chunks_exact_mut(BLOCK_ROWS).enumerate(), |(block, means)| {
                    means.copy_from_slice(
                        &clusters.means(simd, block, &|| workers.cancellation.check().is_ok()),
                    );
                })
            }
        }?;
        Ok(means)
    })
}

#[allow(unsafe_code)]
fn on_gpu(session: &GpuSession<'_>, clusters: &Clusters<'_>, out: &mut [Means]) -> Result<()> {
    let (values, ends) =
        (session.copy_of(Some(clusters.values.bytes()))?, session.copy_of(Some(clusters.ends))?);
    let (means, blocks) = (session.buffer(out.len())?, out.len() / BLOCK_ROWS);
    let at_once =
        (LAUNCH_WORK / (out.len() * BLOCK_ROWS * (clusters.features + 8))).max(FEWEST_BLOCKS);
    for first in (0..blocks).step_by(at_once) {
        let launch = Silhouette {
            values: values.ptr(),
            ends: ends.ptr(),
            means: means.ptr(),
            rows: clusters.rows() as i64,
            features: clusters.features as i64,
            clusters: clusters.ends.len() as i64,
            first_block: first as i64,
            blocks: at_once.min(blocks - first) as i64,
        };
        // SAFETY: the buffers are copies of `clusters` or have room for its blocks, and are freed on this stream.
        unsafe { launch.launch(clusters.precision(), &session.stream) }?;
        session.stream.synchronize()?;
        session.workers.cancellation.check()?;
    }
    Ok(means.as_slice().copy_to_host(out)?)
}

/// The least difference between some sampled pairs of rows that differ, and the largest from the first row.
fn range_of_differences(x: &Vectors<'_>) -> (f64, f64) {
    let extent = |row: usize, other: usize| {
        // Halves, so that a difference cannot overflow.
        let difference = |j: usize| (x.value(row, j) / 2.0 - x.value(other, j) / 2.0).abs();
        (0..x.features)
            .map(difference)
            .fold(0.0, |most, next| if next > most { next } else { most })
    };
    let largest = (1..x.rows()).map(|row| extent(row, 0)).fold(f64::MIN_POSITIVE, f64::max);
    let sampled = (1..x.rows()).step_by(x.rows().div_ceil(255)).map(|row| extent(row, row - 1));
    (sampled.filter(|&extent| extent > 0.0).fold(largest, f64::min), largest)
}

/// The rows in this `order`, as `[block][feature][row]`. Silhouettes do not depend on the scale, so the `largest`
/// difference is made as large as sums of squares allow, which keeps small ones from underflowing.
fn in_blocks<F: Float>(x: &Vectors<'_>, order: &[u32], largest: f64) -> Result<Vec<F>, NoMemory> {
    let mut values = NoMemory::zeroed(order.len().div_ceil(BLOCK_ROWS), x.features * BLOCK_ROWS)?;
    let exponent = if size_of::<F>() == 4 { 40.0 } else { 480.0 };
    let unit = 2_f64.powi((exponent - largest.log2()).min(1000.0) as i32);
    // A feature so far beyond its differences never varies. It becomes 0, since the unit could make it overflow.
    let is_huge = |j: usize| x.value(0, j).abs() / largest > 1e20;
    let factors = Vec::from_iter((0..x.features).map(|j| if is_huge(j) { 0.0 } else { unit }));
    for (block, rows) in
        values.chunks_exact_mut(x.features * BLOCK_ROWS).zip(order.chunks(BLOCK_ROWS))
    {
        for (slot, &row) in rows.iter().enumerate() {
            for (j, (to, factor)) in
                block[slot..].iter_mut().step_by(BLOCK_ROWS).zip(&factors).enumerate()
            {
                *to = F::from_f64(x.value(row as usize, j) * factor);
            }
        }
    }
    Ok(values)
}

fn cosine_means(
    simd: Simd,
    x: &Vectors<'_>,
    sorted: &Sorted,
    workers: Workers<'_>,
) -> Result<Vec<Means>> {
    let mut clusters = Vec::new();
    let summarise = |cluster| Summary::new(simd, x, &sorted.order, sorted.members(cluster));
    workers.try_in_order(sorted.ends.len(), summarise, |_, summary| clusters.push(summary))?;
    let mut means = NoMemory::zeroed(x.rows(), 1)?;
    workers.try_each(means.chunks_mut(BLOCK_ROWS).enumerate(), |(block, means)| {
        cosine::means(simd, (x, &sorted.order), &clusters, block * BLOCK_ROWS, means)
    })?;
    Ok(means)
}
