//! Starting centres. The random numbers do not depend on the data, so Python can draw them from
//! scikit-learn's generator and get scikit-learn's centres.

use std::ops::Range;
use std::sync::Arc;

use ferrolane_kernels::ops::kmeans::Centres;
use ferrolane_kernels::ops::kmeans::seeding::Frame;
use ferrolane_kernels::{NoMemory, Precision};

use super::passes::{Draw, Passes, Seeding, Spread};
use super::relocation::least;
use crate::error::{Error, Result};

/// Where one run starts.
#[derive(Clone, Debug)]
pub enum Start {
    /// At these centres, which have been checked.
    Centres(Arc<Centres>),
    /// At these rows.
    Rows(Vec<usize>),
    /// At the row `first`, and then at the best of some candidates for each further centre.
    PlusPlus {
        /// The first centre.
        first: usize,
        /// A uniform number in `[0, 1)` for each candidate, the same count for each centre.
        draws: Vec<f64>,
    },
}

impl Start {
    /// The starting centres. `features` has the spread of each, and `on_seed` hears how many centres
    /// k-means++ has chosen.
    pub(super) fn centres(
        self,
        data: &mut dyn Passes,
        clusters: usize,
        features: &[Spread],
        on_seed: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Centres> {
        let values = match self {
            Self::Centres(centres)
                if (centres.count(), centres.features()) == (clusters, features.len()) =>
            {
                NoMemory::copied(centres.values())?
            }
            Self::Centres(centres) => {
                let found = format!("{} x {}", centres.count(), centres.features());
                return Err(Error::Invalid(format!(
                    "the starting centers are {found}, but {clusters} x {} are needed",
                    features.len()
                )));
            }
            _ => {
                let rows = self.rows(data, clusters, features, on_seed)?;
                data.rows_at(&rows)?
            }
        };
        Ok(Centres::new(values, features.len()))
    }

    /// The indices of the rows that become the starting centres. Fails for `Start::Centres`.
    pub(super) fn rows(
        self,
        data: &mut dyn Passes,
        clusters: usize,
        features: &[Spread],
        on_seed: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Vec<usize>> {
        let rows = data.shape().0;
        let chosen = match self {
            Self::Centres(_) => Vec::new(),
            Self::Rows(chosen) => chosen,
            Self::PlusPlus { first, draws }
                if first < rows && clusters > 1 && draws.len() >= clusters - 1 =>
            {
                let trials = draws.len() / (clusters - 1);
                let uniform = &draws[..trials * (clusters - 1)];
                data.plus_plus(&PlusPlus { first, clusters, trials, uniform, features, on_seed })?
            }
            Self::PlusPlus { first, .. } => vec![first],
        };
        if chosen.len() != clusters || chosen.iter().any(|&row| row >= rows) {
            return Err(Error::Invalid(format!(
                "{clusters} starting rows below {rows} are needed"
            )));
        }
        Ok(chosen)
    }
}

/// A run of greedy k-means++. For each centre it draws candidates in proportion to their potential,
/// and keeps the one that lowers the total potential most.
pub struct PlusPlus<'a> {
    /// The row that is the first centre.
    pub(super) first: usize,
    pub(super) clusters: usize,
    /// The candidates for each further centre, and a uniform number for each.
    pub(super) trials: usize,
    pub(super) uniform: &'a [f64],
    features: &'a [Spread],
    pub(super) on_seed: &'a dyn Fn(usize) -> Result<()>,
}

impl PlusPlus<'_> {
    /// Runs it one step at a time, and returns the rows that it chooses.
    pub fn step_by_step(&self, seeding: &mut dyn Seeding) -> Result<Vec<usize>> {
        let (mut chosen, mut candidates) = (Vec::new(), vec![self.first]);
        let mut uniform = self.uniform.chunks_exact(self.trials);
        loop {
            let by_block = seeding.potentials(&candidates)?;
            let totals = by_block.columns().into_iter().map(|blocks| blocks.iter().sum::<f64>());
            let (best, total) =
                totals.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
            chosen.push(candidates[best]);
            (self.on_seed)(chosen.len())?;
            let Some(uniform) = uniform.next() else { return Ok(chosen) };

            seeding.keep(best)?;
            let draw = |share: &f64| {
                let potential = |block: usize| by_block[(block, best)];
                let (block, target) =
                    search_cumulative(0..by_block.nrows(), share * total, potential);
                Draw { block, target }
            };
            candidates = seeding.locate(&uniform.iter().map(draw).collect::<Vec<_>>())?;
        }
    }

    /// The frame of a sketch of the rows, if one is worth making.
    pub(super) fn frame(&self, precision: Precision) -> Option<Frame> {
        let mean = self.features.iter().map(|feature| feature.mean).collect();
        let total_variance = self.features.iter().map(|feature| feature.variance).sum();
        Frame::if_worthwhile(mean, total_variance, precision, self.clusters)
    }
}

impl Draw {
    /// The row that is drawn, given the squared distances of the block's rows from `first_row` on.
    pub(super) fn row(&self, first_row: usize, closest: &[f64], weights: Option<&[f64]>) -> usize {
        let potential =
            |row: usize| weights.map_or(1.0, |weights| weights[row]) * closest[row - first_row];
        search_cumulative(first_row..first_row + closest.len(), self.target, potential).0
    }
}

/// The first index at which the running sum of `share` reaches `target`, or else the last; and how
/// much of `target` was left before it.
fn search_cumulative(
    indices: Range<usize>,
    mut target: f64,
    share: impl Fn(usize) -> f64,
) -> (usize, f64) {
    let last = indices.end - 1;
    for index in indices.start..last {
        if share(index) >= target {
            return (index, target);
        }
        target -= share(index);
    }
    (last, target)
}

/// SplitMix64. It is written out so that a seed means the same in every release.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

    /// The numbers of one run. Runs take stretches of one sequence that are too long to overlap.
    pub fn new(seed: u64, run: usize) -> Self {
        Self(seed.wrapping_add(Self::STEP.wrapping_mul((run as u64) << 44)))
    }

    /// Strictly between 0 and 1.
    pub fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(Self::STEP);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed ^ mixed >> 31) >> 12) as f64 + 0.5) / (1_u64 << 52) as f64
    }

    pub fn plus_plus(&mut self, rows: usize, weights: Option<&[f64]>, clusters: usize) -> Start {
        let first = match weights {
            Some(weights) => {
                search_cumulative(0..rows, self.uniform() * weights.iter().sum::<f64>(), |row| {
                    weights[row]
                })
                .0
            }
            None => (self.uniform() * rows as f64) as usize,
        };
        let trials = 2 + (clusters as f64).ln() as usize;
        Start::PlusPlus {
            first,
            draws: (0..(clusters - 1) * trials).map(|_| self.uniform()).collect(),
        }
    }

    /// Each row waits an exponential time whose rate is its weight, and the earliest are taken.
    pub fn distinct_rows(
        &mut self,
        rows: usize,
        weights: Option<&[f64]>,
        count: usize,
    ) -> Result<Vec<usize>> {
        let positive =
            weights.map_or(rows, |all| all.iter().filter(|&&weight| weight > 0.0).count());
        if positive < count {
            return Err(Error::Invalid(format!(
                "X has {positive} rows of positive weight, but a random start needs n_clusters = {count}"
            )));
        }
        // In logarithms, since the wait of a tiny weight would overflow, and tie with that of 0.
        let mut log_waits = NoMemory::zeroed::<f64>(rows, 1)?;
        for (row, log_wait) in log_waits.iter_mut().enumerate() {
            let log_rate = weights.map_or(0.0, |weights| weights[row].abs().ln());
            *log_wait = (-self.uniform().ln()).ln() - log_rate;
        }
        Ok(least(&log_waits, count)?)
    }
}
