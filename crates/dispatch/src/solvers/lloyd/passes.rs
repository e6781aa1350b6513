//! What Lloyd's algorithm and its seeding ask of the rows, wherever they are.

use ferrolane_kernels::NonFinite;
use ferrolane_kernels::ops::kmeans::Centres;
use ferrolane_kernels::ops::scaling::Moments;
use ndarray::Array2;

use super::relocation::Relocation;
use super::seeding::PlusPlus;
use crate::error::{Result, require_finite};

/// The rows of a fit, with the labels of its last step. Sums are in an order that depends only on
/// the shapes.
pub trait Passes {
    /// The number of rows and of features.
    fn shape(&self) -> (usize, usize);

    /// The threads that are worth waking for a step over this many centres' values.
    fn threads_for_centres(&self, _clusters: usize) -> usize {
        1
    }

    /// The values of these rows, one row after another.
    fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>>;

    /// The spread of each feature, without weights. Fails on NaN or infinity.
    fn spread(&mut self) -> Result<Vec<Spread>>;

    /// Labels the rows, and sums their offsets from `origin` by label.
    fn step(&mut self, centres: &Centres, origin: &[f64]) -> Result<Step>;

    /// Present if whole iterations about this `origin` can be taken where the rows are.
    fn in_place(&mut self, _origin: &[f64]) -> Option<&mut dyn InPlace> {
        None
    }

    /// The last step's sums made afresh, if it only updated those of the step before.
    fn sum_afresh(&mut self, _origin: &[f64]) -> Result<Option<ClusterSums>> {
        Ok(None)
    }

    /// The last step's sums once its empty clusters have taken rows, or `None` if no row moves.
    fn relocate(&self, relocation: &Relocation<'_>, origin: &[f64]) -> Result<Option<ClusterSums>>;

    /// The weighted sum of squared distances to the centres that the last step assigned.
    fn inertia(&self, centres: &Centres) -> Result<f64>;

    /// Labels the rows by the final centres of a run.
    fn finish(&mut self, centres: Centres) -> Result<Clustering>;

    /// Whether every cluster of `new` lies within one cluster of `best`.
    fn is_same_clustering(&self, new: &Clustering, best: &Clustering) -> Result<bool> {
        let mut renamed = vec![None; new.centres.count()];
        let mut pairs = new.labels.iter().zip(&best.labels);
        Ok(pairs.all(|(&new, &best)| *renamed[new as usize].get_or_insert(best) == best))
    }

    /// The rows that a run of k-means++ chooses.
    fn plus_plus(&mut self, run: &PlusPlus<'_>) -> Result<Vec<usize>>;
}

/// Iterations whose centres stay beside the rows. That matters where the centres are large, as those
/// of text are: moving them would take longer than labelling the rows.
pub trait InPlace {
    /// Sets the centres.
    fn load(&mut self, centres: &Centres) -> Result<()>;

    /// Labels the rows, and moves each centre to the mean of its own. If a cluster is empty, no centre
    /// moves and the result is `None`: [`Passes::step`] must then take that iteration.
    fn iterate(&mut self, measures_inertia: bool) -> Result<Option<Move>>;

    /// The centres, one after another.
    fn fetch(&mut self) -> Result<Vec<f64>>;
}

/// What one iteration did.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    /// The sum of the centres' squared moves.
    pub shift: f64,
    /// Whether no label differs from the iteration before.
    pub is_settled: bool,
    /// The inertia before the centres moved, if it was asked for.
    pub inertia: Option<f64>,
}

/// Where one feature's values lie.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    /// The mean of the values.
    pub mean: f64,
    /// Their variance, which is not finite if their squares overflow.
    pub variance: f64,
}

impl Spread {
    /// From the state of `ColumnMoments` after `rows` rows. If that shows bad input, `look` says which.
    pub(super) fn of_each(
        state: &[f64],
        rows: usize,
        look: impl FnOnce() -> Result<NonFinite>,
    ) -> Result<Vec<Self>> {
        let (features, rows) = (bytemuck::cast_slice::<_, Moments>(state), rows as f64);
        // The reduction skips NaN, so a feature that has one comes out with less weight.
        if features.iter().any(|each| each.mean.weight < rows || !each.squares.is_finite()) {
            require_finite("X", look()?)?;
        }
        let spread =
            |each: &Moments| Self { mean: each.mean.value(), variance: each.squares / rows };
        Ok(features.iter().map(spread).collect())
    }
}

/// The result of [`Passes::step`].
pub struct Step {
    /// The sums by label.
    pub sums: ClusterSums,
    /// Whether no label differs from the step before.
    pub is_settled: bool,
}

/// Each cluster's total weight, and the weighted sum of its rows' offsets from an origin.
pub struct ClusterSums {
    values: Vec<f64>,
    features: usize,
}

impl ClusterSums {
    /// From what the kernels write for each cluster: an offset for each feature, and then the weight.
    pub fn new(values: Vec<f64>, features: usize) -> Self {
        Self { values, features }
    }

    pub(super) fn into_values(self) -> Vec<f64> {
        self.values
    }

    pub(super) fn weight(&self, cluster: usize) -> f64 {
        self.values[cluster * (self.features + 1) + self.features]
    }

    pub(super) fn offsets(&self, cluster: usize) -> &[f64] {
        &self.values[cluster * (self.features + 1)..][..self.features]
    }
}

/// The final centres of a run, and how they divide the rows.
#[derive(Debug)]
pub struct Clustering {
    /// The centres.
    pub centres: Centres,
    /// Each row's nearest centre. It is empty if the rows are in other processes.
    pub labels: Vec<i32>,
    /// The weighted sum of squared distances to those centres.
    pub inertia: f64,
}

/// The state of k-means++. A row's *potential* is its weight times its squared distance to the
/// nearest of the centres chosen so far. The rows are in consecutive blocks.
pub trait Seeding {
    /// The total potential of each block if each of these rows were chosen, as `[block, candidate]`.
    fn potentials(&mut self, candidates: &[usize]) -> Result<Array2<f64>>;

    /// Chooses one of the last candidates.
    fn keep(&mut self, candidate: usize) -> Result<()>;

    /// The row that each draw falls on.
    fn locate(&self, draws: &[Draw]) -> Result<Vec<usize>>;
}

/// The first row of a block at which the running sum of potentials reaches a target, or else its last.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// The block's index.
    pub block: usize,
    /// The sum to reach, counted from the block's first row.
    pub target: f64,
}
