//! The settings of a KMeans fit, and the work that they are expected to take.

use ferrolane_kernels::Precision;
use ferrolane_kernels::ops::kmeans::MAX_CENTRES;

use super::relocation::ChooseFarthest;
use super::seeding::Start;
use crate::error::{Error, Result, check_not_empty};

/// The iterations that a run is expected to take, when choosing its route.
const USUAL_ITERATIONS: usize = 30;

/// The settings of a fit.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    /// The number of centres.
    pub clusters: usize,
    /// The number of runs to take the best of.
    pub runs: usize,
    /// Where a run starts, given its index and the number of rows.
    pub start: &'a (dyn Fn(usize, usize) -> Result<Start> + Sync),
    /// Whether the starts are by k-means++, whose work the planner then counts.
    pub is_plus_plus: bool,
    /// The most iterations in a run.
    pub max_iter: usize,
    /// A run ends once the centres' squared moves total at most this times the mean variance.
    pub tol: f64,
    /// What the centres are rounded to at the end.
    pub precision: Precision,
    /// Whether each iteration measures the inertia for its report, which costs a pass.
    pub reports_inertia: bool,
    /// Without this, the farthest row goes first, and the lowest index wins a tie.
    pub choose_farthest: Option<&'a ChooseFarthest<'a>>,
}

/// An amount of a fit's work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Steps {
    /// Passes that label the rows.
    pub passes: usize,
    /// Centres that k-means++ chooses.
    pub seeds: usize,
}

impl Plan<'_> {
    pub(super) fn check(&self, rows: usize, features: usize) -> Result<()> {
        let Self { clusters, runs, max_iter, tol, .. } = *self;
        check_shape(rows, features, clusters)?;
        let problem = match () {
            () if runs == 0 || max_iter == 0 => "n_init and max_iter must be at least 1".into(),
            () if tol.is_nan() || tol < 0.0 => format!("tol is {tol}, but must not be negative"),
            () => return Ok(()),
        };
        Err(Error::Invalid(problem))
    }

    /// The steps that these many `runs` are expected to take.
    pub(super) fn usual_steps(&self, runs: usize) -> Steps {
        let (passes, seeds) =
            (self.passes_after(0), if self.is_plus_plus { self.clusters } else { 0 });
        Steps { passes: runs.saturating_mul(passes), seeds: runs.saturating_mul(seeds) }
    }

    /// The passes that a run is expected to have left after this many `iterations`.
    pub(super) fn passes_after(&self, iterations: usize) -> usize {
        let left = USUAL_ITERATIONS.saturating_sub(iterations).max(iterations / 2);
        left.min(self.max_iter - iterations) + 2
    }
}

/// Fails unless rows of this shape can be put in this many `clusters`.
pub fn check_shape(rows: usize, features: usize, clusters: usize) -> Result<()> {
    check_not_empty((rows, features))?;
    Err(Error::Invalid(match () {
        () if !(1..=MAX_CENTRES).contains(&clusters) => {
            format!("n_clusters is {clusters}, but must be from 1 to {MAX_CENTRES}")
        }
        () if rows < clusters => {
            format!("X has {rows} rows, but at least n_clusters = {clusters} are needed")
        }
        () => return Ok(()),
    }))
}
