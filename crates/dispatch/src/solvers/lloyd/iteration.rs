//! Lloyd's algorithm, with scikit-learn's rules for stopping, empty clusters and the best run.
//!
//! Labels are exact, and centres stay in `f64` until a run ends.

use std::cell::Cell;

use ferrolane_kernels::cpu::threads;
use ferrolane_kernels::ops::kmeans::{Centres, squared_distance};
use ferrolane_kernels::{NoMemory, NonFinite, Precision};

use super::passes::{ClusterSums, Clustering, InPlace, Move, Passes, Spread, Step};
use super::plan::{Plan, Steps};
use super::relocation::Relocation;
use crate::cancellation::{Cancellation, Progress};
use crate::error::{Error, Result};

/// Sums are taken about a feature's mean if its square is this many times the variance. Below that,
/// plain sums lose little, and keep whole numbers exact.
const LARGE_OFFSET: f64 = 1e4;

/// A finished run.
#[derive(Debug)]
pub struct Run {
    /// Where it ended.
    pub clustering: Clustering,
    /// The iterations that it took.
    pub iterations: usize,
    /// `tol` times the mean variance.
    pub tolerance: f64,
}

/// The best of the runs of `plan`, for rows that only `passes` can reach.
pub fn best_run(
    passes: &mut dyn Passes,
    plan: &Plan<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<Run> {
    let (rows, features) = passes.shape();
    plan.check(rows, features)?;
    let mut runs = Runs::new(plan, cancellation);
    runs.take_rest(passes, &|_, _| Ok(()))?;
    runs.best()
}

/// Is told of the steps that have been taken on this device, and of those that are likely to be left.
/// An error ends the work there.
pub type Review<'a> = &'a dyn Fn(Steps, Steps) -> Result<()>;

/// The runs of a fit. After an error, they can carry on with other [`Passes`] over the same rows.
pub struct Runs<'a> {
    pub plan: &'a Plan<'a>,
    cancellation: &'a Cancellation<'a>,
    taken: usize,
    best: Option<Run>,
    /// The run that has its starting centres and has not ended.
    current: Option<Position>,
    /// The steps since the passes last changed.
    pub steps: Steps,
}

/// Where a run is.
struct Position {
    iterations: usize,
    centres: Centres,
    /// The centres of the last iteration, unless the run has converged, has had none, or took it in place.
    previous: Option<Centres>,
    has_converged: bool,
}

/// What is known of the features before any run.
struct Summary {
    features: Vec<Spread>,
    mean_variance: f64,
    /// What is taken from each row before it is added to a sum.
    origin: Vec<f64>,
}

impl<'a> Runs<'a> {
    pub fn new(plan: &'a Plan<'a>, cancellation: &'a Cancellation<'a>) -> Self {
        Self { plan, cancellation, taken: 0, best: None, current: None, steps: Steps::default() }
    }

    /// Whether there is any work to carry on from.
    pub fn has_begun(&self) -> bool {
        self.taken > 0 || self.current.is_some()
    }

    pub fn take_rest(&mut self, passes: &mut dyn Passes, review: Review<'_>) -> Result<()> {
        let summary = summarise(passes.spread()?)?;
        self.steps = Steps { passes: 1, seeds: 0 };
        if let Some(Position { previous: Some(previous), .. }) = &self.current {
            // These passes need the last labels, to see whether the next iteration changes any.
            passes.step(previous, &summary.origin)?;
        }
        while self.taken < self.plan.runs {
            let mut position = match self.current.take() {
                Some(position) => position,
                None => self.start(passes, &summary, review)?,
            };
            let outcome = self.iterate(passes, &summary, &mut position, review);
            let new = outcome.inspect_err(|_| self.current = Some(position))?;
            let is_best = match &self.best {
                // The same clusters under other numbers must not win by rounding.
                Some(Run { clustering: best, .. }) => {
                    new.clustering.inertia < best.inertia
                        && !passes.is_same_clustering(&new.clustering, best)?
                }
                None => true,
            };
            if is_best {
                self.best = Some(new);
            }
            self.taken += 1;
        }
        Ok(())
    }

    pub fn best(self) -> Result<Run> {
        self.best.ok_or(Error::Interrupted)
    }

    fn start(
        &mut self,
        passes: &mut dyn Passes,
        summary: &Summary,
        review: Review<'_>,
    ) -> Result<Position> {
        let (plan, run, before) = (self.plan, self.taken, self.steps);
        let (whole, report) =
            (plan.usual_steps(plan.runs - run), seed_reporter(self.cancellation, plan.clusters));
        let on_seed = |seeds: usize| {
            report(seeds)?;
            let left = Steps { seeds: whole.seeds.saturating_sub(seeds), ..whole };
            review(Steps { seeds: before.seeds + seeds, ..before }, left)
        };
        let start = (plan.start)(run, passes.shape().0)?;
        let centres = start.centres(passes, plan.clusters, &summary.features, &on_seed)?;
        self.steps.seeds += plan.usual_steps(1).seeds;
        self.cancellation.report(Progress::Started { run })?;
        Ok(Position { iterations: 0, centres, previous: None, has_converged: false })
    }

    /// Takes a run to its end. After an error, `position` is that of the last whole iteration.
    fn iterate(
        &mut self,
        passes: &mut dyn Passes,
        summary: &Summary,
        position: &mut Position,
        review: Review<'_>,
    ) -> Result<Run> {
        let (plan, origin) = (self.plan, &summary.origin);
        let tolerance = plan.tol * summary.mean_variance;
        while position.goes_on(plan) {
            if let Some(in_place) = passes.in_place(origin) {
                self.iterate_in_place(in_place, tolerance, position)?;
                if !position.goes_on(plan) {
                    break;
                }
            }
            let (iteration, centres) = (position.iterations, &position.centres);
            self.cancellation.count(Some("iterations"), iteration, plan.max_iter);
            if iteration > 0 {
                let later = plan.usual_steps(plan.runs - self.taken - 1);
                review(
                    self.steps,
                    Steps {
                        passes: later.passes.saturating_add(plan.passes_after(iteration)),
                        ..later
                    },
                )?;
            }
            let Step { mut sums, is_settled } = passes.step(centres, origin)?;
            let inertia = plan.reports_inertia.then(|| passes.inertia(centres)).transpose()?;

            let (empty, mut has_relocated): (Vec<_>, _) =
                ((0..plan.clusters).filter(|&c| sums.weight(c) == 0.0).collect(), false);
            if !empty.is_empty() {
                let relocation =
                    Relocation::new(centres, empty, passes.shape().0, origin, plan.choose_farthest);
                // The rows are summed afresh, since taking a far one out of a sum would cancel.
                if let Some(relocated) = passes.relocate(&relocation, origin)? {
                    (sums, has_relocated) = (relocated, true);
                }
            }

            let threads = passes.threads_for_centres(plan.clusters);
            let (mut values, shift) = means(&sums, centres, origin, threads)?;
            let last = Move { shift, is_settled, inertia };
            let has_converged = last.converges(iteration, tolerance);
            if (has_converged || iteration + 1 == plan.max_iter)
                && !has_relocated
                && let Some(sums) = passes.sum_afresh(origin)?
            {
                values = means(&sums, centres, origin, threads)?.0;
            }
            let moved = centres.moved_to(values);
            position.previous =
                Some(std::mem::replace(&mut position.centres, moved)).filter(|_| !has_converged);
            (position.iterations, position.has_converged) = (iteration + 1, has_converged);
            self.report(iteration, last, tolerance)?;
        }
        let mut values = NoMemory::copied(position.centres.values())?;
        if plan.precision == Precision::Single {
            values.iter_mut().for_each(|value| *value = f64::from(*value as f32));
        }
        // The rows are labelled again, so that the labels are what the final centres predict.
        let clustering = passes.finish(moved_to(&position.centres, values)?)?;
        self.steps.passes += 1;
        Ok(Run { clustering, iterations: position.iterations, tolerance })
    }

    /// Iterates until the run ends or a cluster is empty. After an error, `position` is as it was.
    fn iterate_in_place(
        &mut self,
        passes: &mut dyn InPlace,
        tolerance: f64,
        position: &mut Position,
    ) -> Result<()> {
        let (plan, mut iterations, mut has_converged) = (self.plan, position.iterations, false);
        passes.load(&position.centres)?;
        while iterations < plan.max_iter && !has_converged {
            self.cancellation.count(Some("iterations"), iterations, plan.max_iter);
            let Some(last) = passes.iterate(plan.reports_inertia)? else { break };
            has_converged = last.converges(iterations, tolerance);
            self.report(iterations, last, tolerance)?;
            iterations += 1;
        }
        if iterations > position.iterations {
            let centres = moved_to(&position.centres, passes.fetch()?)?;
            *position = Position { iterations, centres, previous: None, has_converged };
        }
        Ok(())
    }

    /// Counts an iteration that has ended, and reports it.
    fn report(&mut self, iteration: usize, last: Move, tolerance: f64) -> Result<()> {
        self.steps.passes += 1;
        self.cancellation.report(Progress::Iteration { iteration, inertia: last.inertia })?;
        if last.converges(iteration, tolerance) {
            let shift = (!last.settles(iteration)).then_some((last.shift, tolerance));
            self.cancellation.report(Progress::Converged { iteration, shift })?;
        }
        Ok(())
    }
}

impl Position {
    fn goes_on(&self, plan: &Plan<'_>) -> bool {
        self.iterations < plan.max_iter && !self.has_converged
    }
}

impl Move {
    /// The labels before a run's first iteration are those of another run.
    fn settles(&self, iteration: usize) -> bool {
        iteration > 0 && self.is_settled
    }

    fn converges(&self, iteration: usize, tolerance: f64) -> bool {
        self.settles(iteration) || self.shift <= tolerance
    }
}

/// Takes the number of centres that k-means++ has chosen, and reports each tenth of the `total`.
pub(super) fn seed_reporter<'a>(
    cancellation: &'a Cancellation<'a>,
    total: usize,
) -> impl Fn(usize) -> Result<()> {
    let reported = Cell::new(0);
    move |centers| {
        cancellation.count(Some("seeds"), centers, total);
        match reported.replace(10 * centers / total) < reported.get() {
            true => cancellation.report(Progress::Seeded { centers, total }),
            false => cancellation.check(),
        }
    }
}

/// Fails if the features are too large to square.
fn summarise(features: Vec<Spread>) -> Result<Summary> {
    let total_variance: f64 = features.iter().map(|feature| feature.variance).sum();
    if !total_variance.is_finite() {
        let problem = "X has values so large that their squares overflow float64";
        return Err(Error::Invalid(problem.into()));
    }
    let origin = |&Spread { mean, variance }: &Spread| {
        if mean * mean > LARGE_OFFSET * variance { mean } else { 0.0 }
    };
    Ok(Summary {
        mean_variance: total_variance / features.len() as f64,
        origin: features.iter().map(origin).collect(),
        features,
    })
}

pub fn moved_to(centres: &Centres, values: Vec<f64>) -> Result<Centres> {
    if NonFinite::among(&values).any() {
        return Err(Error::centres_overflow());
    }
    Ok(centres.moved_to(values))
}

/// Each cluster's weighted mean, and the sum of the squared distances from the `old` centres to those.
/// An empty cluster gets the mean of the heaviest. Fails if a mean overflows.
fn means(
    sums: &ClusterSums,
    old: &Centres,
    origin: &[f64],
    threads: usize,
) -> Result<(Vec<f64>, f64)> {
    let (clusters, features) = (old.count(), origin.len());
    let by_weight = |a: &usize, b: &usize| sums.weight(*a).total_cmp(&sums.weight(*b));
    let heaviest = (0..clusters).rev().max_by(by_weight).unwrap_or_default();
    let mut means = NoMemory::zeroed(clusters, features)?;
    let mut shifts = NoMemory::zeroed::<f64>(clusters, 1)?;
    let each_cluster = means.chunks_exact_mut(features).zip(&mut shifts).enumerate();
    threads::each(threads, each_cluster, |(cluster, (mean, shift))| {
        let source = if sums.weight(cluster) > 0.0 { cluster } else { heaviest };
        let weight = sums.weight(source);
        for ((mean, origin), sum) in mean.iter_mut().zip(origin).zip(sums.offsets(source)) {
            *mean = origin + sum / weight;
        }
        *shift = squared_distance(mean, &old.values()[cluster * features..][..features]);
    });
    let shift: f64 = shifts.iter().sum();
    // A finite shift shows that every mean is finite, which spares a pass over them.
    if !shift.is_finite() && NonFinite::among(&means).any() {
        return Err(Error::centres_overflow());
    }
    Ok((means, shift))
}
