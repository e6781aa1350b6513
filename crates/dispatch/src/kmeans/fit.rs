//! Lloyd's algorithm, with scikit-learn's rules for stopping, empty clusters and the best run.
//!
//! Labels are exact, and centres stay in `f64` until a run ends. Only labelling may go to the GPU.

use std::ops::ControlFlow;
use std::time::Instant;

use ferrolane_kernels::kmeans::{Centres, MAX_CENTRES};
use ferrolane_kernels::{Found, HostMatrix, NoMemory, Precision};

use super::data::{Data, Summary};
use super::seeding::{Start, least};
use crate::call::{self, Call};
use crate::error::{Error, Result};
use crate::runtime::Runtime;

/// What a fit has just done.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress {
    /// Part of a step.
    Working,
    /// A run has its starting centres.
    #[non_exhaustive]
    Started {
        /// The run, from 0.
        run: usize,
    },
    /// An iteration has labelled the rows.
    #[non_exhaustive]
    Iteration {
        /// The iteration within its run, from 0.
        iteration: usize,
        /// Measured only for Python's `verbose`, since it costs a pass.
        #[doc(hidden)]
        inertia: Option<f64>,
    },
    /// A run has ended before `max_iter`.
    #[non_exhaustive]
    Converged {
        /// Its last iteration.
        iteration: usize,
        /// The centres' total squared move and its limit, or `None` if no label changed.
        shift: Option<(f64, f64)>,
    },
}

/// The settings of a fit.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Plan {
    pub clusters: usize,
    pub runs: usize,
    pub max_iter: usize,
    pub tol: f64,
    /// What the centres are rounded to at the end.
    pub precision: Precision,
    pub reports_inertia: bool,
}

/// A finished run.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Run {
    pub centres: Centres,
    pub labels: Vec<i32>,
    pub inertia: f64,
    pub iterations: usize,
    /// `tol` times the mean variance.
    pub tolerance: f64,
}

impl Plan {
    fn check(&self, rows: usize, features: usize) -> Result<()> {
        let Self { clusters, runs, max_iter, tol, .. } = *self;
        let problem = match () {
            () if rows == 0 => return Err(Error::NoRows),
            () if features == 0 => "X has no features, but at least 1 is needed".into(),
            () if !(1..=MAX_CENTRES).contains(&clusters) => {
                format!("n_clusters is {clusters}, but must be from 1 to {MAX_CENTRES}")
            }
            () if rows < clusters => {
                format!("X has {rows} rows, but at least n_clusters = {clusters} are needed")
            }
            () if runs == 0 || max_iter == 0 => "n_init and max_iter must be at least 1".into(),
            () if tol.is_nan() || tol < 0.0 => format!("tol is {tol}, but must not be negative"),
            () => return Ok(()),
        };
        Err(Error::Invalid(problem))
    }
}

/// The best of the runs that begin at `start(run)`. `weights` has one for each row.
pub fn fit(
    runtime: &Runtime,
    x: &HostMatrix<'_>,
    weights: Option<&[f64]>,
    plan: &Plan,
    mut start: impl FnMut(usize) -> Result<Start>,
    progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
) -> Result<Run> {
    plan.check(x.rows(), x.cols())?;
    // Rows too many to label are refused here, and not after a pass over them.
    drop(NoMemory::zeroed::<f64>(x.rows(), 1)?);
    let (began, mut data) = (Instant::now(), Data::new(runtime, x, weights, progress));
    let summary = data.summarise()?;
    let mut take = |run| {
        let centres = start(run)?.centres(&mut data, plan.clusters)?;
        data.report(Progress::Started { run })?;
        lloyd(&mut data, &summary, plan, centres)
    };
    let mut best = take(0)?;
    for run in 1..plan.runs {
        let other = take(run)?;
        // The same clusters under other numbers must not win by rounding.
        if other.inertia < best.inertia
            && !is_same_clustering(&other.labels, &best.labels, plan.clusters)
        {
            best = other;
        }
    }
    call::record(Call {
        method: "KMeans.fit",
        rows: x.rows(),
        route: data.route,
        reason: data.reason,
        elapsed: began.elapsed(),
    });
    Ok(best)
}

fn lloyd(data: &mut Data<'_>, summary: &Summary, plan: &Plan, mut centres: Centres) -> Result<Run> {
    let (rows, features) = (data.x.rows(), data.x.cols());
    let tolerance = plan.tol * summary.mean_variance;
    let (mut labels, mut previous) = (NoMemory::zeroed(rows, 1)?, NoMemory::zeroed(rows, 1)?);
    let mut iterations = 0;
    for iteration in 0..plan.max_iter {
        iterations += 1;
        data.label(&centres, &mut labels)?;
        let inertia = plan.reports_inertia.then(|| data.inertia(&centres, &labels)).transpose()?;
        data.report(Progress::Iteration { iteration, inertia })?;
        let means = means(data, &summary.origin, &centres, &labels)?;
        let shift: f64 =
            means.iter().zip(centres.values()).map(|(new, old)| (new - old).powi(2)).sum();
        centres = checked(means, features)?;
        let is_settled = iteration > 0 && labels == previous;
        if is_settled || shift <= tolerance {
            data.report(Progress::Converged {
                iteration,
                shift: (!is_settled).then_some((shift, tolerance)),
            })?;
            break;
        }
        std::mem::swap(&mut labels, &mut previous);
    }
    if plan.precision == Precision::Single {
        centres = checked(
            centres.values().iter().map(|&value| f64::from(value as f32)).collect(),
            features,
        )?;
    }
    // Again, so that the labels are exactly what the final centres predict.
    data.label(&centres, &mut labels)?;
    Ok(Run { inertia: data.inertia(&centres, &labels)?, centres, labels, iterations, tolerance })
}

fn checked(values: Vec<f64>, features: usize) -> Result<Centres> {
    if Found::among(&values).any() {
        return Err(Error::Invalid("the centers overflow; scale X or the weights down".into()));
    }
    Ok(Centres::new(values, features))
}

/// Each cluster's weighted mean. One that is still empty after relocation goes to the heaviest.
fn means(data: &Data<'_>, origin: &[f64], centres: &Centres, labels: &[i32]) -> Result<Vec<f64>> {
    let features = origin.len();
    let mut sums = data.sum_by_label(centres.count(), labels, origin)?;
    let empty: Vec<_> = (0..centres.count())
        .filter(|cluster| sums[cluster * (features + 1) + features] == 0.0)
        .collect();
    if !empty.is_empty() {
        // Summed afresh, since taking a far row out of its cluster's sum would cancel.
        sums = data.sum_by_label(
            centres.count(),
            &relocate(data, origin, centres, labels, &empty)?,
            origin,
        )?;
    }
    let clusters = || sums.chunks_exact(features + 1);
    let heaviest =
        clusters().rev().max_by(|a, b| a[features].total_cmp(&b[features])).unwrap_or_default();
    let means = clusters().map(|own| if own[features] > 0.0 { own } else { heaviest });
    Ok(means
        .flat_map(|sums| {
            origin.iter().zip(sums).map(move |(origin, sum)| origin + sum / sums[features])
        })
        .collect())
}

/// The labels once the `empty` clusters have taken the rows that are farthest from their centres.
fn relocate(
    data: &Data<'_>,
    origin: &[f64],
    centres: &Centres,
    labels: &[i32],
    empty: &[usize],
) -> Result<Vec<i32>> {
    // The mean of equal rows misses them by this much rounding.
    let rounding = |centre: &[f64]| -> f64 {
        let errors = centre
            .iter()
            .zip(origin)
            .map(|(c, origin)| f64::EPSILON * (c.abs() + labels.len() as f64 * (c - origin).abs()));
        errors.map(|error| error * error).sum()
    };
    let rounding: Vec<_> = centres.values().chunks_exact(origin.len()).map(rounding).collect();
    let (mut distances, mut labels) = (data.distances(centres, labels)?, labels.to_vec());
    // With fewer distinct rows than centres there is nothing to gain, and moving would never end.
    if distances.iter().zip(&labels).any(|(&distance, &label)| distance > rounding[label as usize])
    {
        distances.iter_mut().for_each(|distance| *distance = -*distance);
        for (&cluster, row) in empty.iter().zip(least(&distances, empty.len())) {
            labels[row] = cluster as i32;
        }
    }
    Ok(labels)
}

fn is_same_clustering(a: &[i32], b: &[i32], clusters: usize) -> bool {
    let mut renamed = vec![None; clusters];
    a.iter().zip(b).all(|(&a, &b)| *renamed[a as usize].get_or_insert(b) == b)
}
