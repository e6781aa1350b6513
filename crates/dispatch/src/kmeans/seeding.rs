//! Starting centres. The random numbers do not depend on the data, so Python can draw them from
//! scikit-learn's generator and get scikit-learn's centres.

use std::ops::Range;

use ferrolane_kernels::kmeans::{Centres, Query};
use ferrolane_kernels::{NoMemory, Output, Precision};

use super::data::{Data, in_parallel};
use super::fit::Progress;
use crate::error::{Error, Result};
use crate::input::Float;

/// The most rows in a block. Drawing a candidate scans the blocks' totals, and then one block.
const BLOCK_ROWS: usize = 4096;

/// Where one run starts.
#[derive(Debug)]
pub enum Start {
    /// At these centres.
    Centres(Centres),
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
    pub(super) fn centres(self, data: &mut Data<'_>, clusters: usize) -> Result<Centres> {
        let (rows, features) = (data.x.rows(), data.x.cols());
        let chosen = match self {
            Self::Centres(centres)
                if (centres.count(), centres.features()) == (clusters, features) =>
            {
                return Ok(centres);
            }
            Self::Centres(centres) => {
                let found = format!("{} x {}", centres.count(), centres.features());
                return Err(Error::Invalid(format!(
                    "the starting centers are {found}, but {clusters} x {features} are needed"
                )));
            }
            Self::Rows(chosen) => chosen,
            Self::PlusPlus { first, draws }
                if first < rows && clusters > 1 && draws.len() >= clusters - 1 =>
            {
                let seed = if data.x.precision() == Precision::Single {
                    plus_plus::<f32>
                } else {
                    plus_plus::<f64>
                };
                seed(data, first, &draws, draws.len() / (clusters - 1))?
            }
            Self::PlusPlus { first, .. } => vec![first],
        };
        if chosen.len() != clusters || chosen.iter().any(|&row| row >= rows) {
            return Err(Error::Invalid(format!(
                "{clusters} starting rows below {rows} are needed"
            )));
        }
        data.centres_at(&chosen)
    }
}

/// Draws candidates in proportion to weight times squared distance from the centres so far, and
/// keeps the one that lowers the sum of those most.
fn plus_plus<T: Float>(
    data: &mut Data<'_>,
    first: usize,
    draws: &[f64],
    trials: usize,
) -> Result<Vec<usize>> {
    let (x, weights, simd, threads) = (data.x, data.weights, data.simd, data.threads());
    let block = data.part_rows(1).min(BLOCK_ROWS);
    let weight = |row: usize| weights.map_or(1.0, |weights| weights[row]);
    let rows_of = |index: usize| index * block..x.rows().min((index + 1) * block);
    let workers = threads.min(x.rows().div_ceil(data.part_rows(1)));
    let mut closest = NoMemory::zeroed::<f64>(x.rows(), 1)?;
    closest.fill(f64::INFINITY);
    let mut distances = NoMemory::zeroed::<T>(x.rows(), trials)?;
    let (mut chosen, mut candidates, mut draws) =
        (Vec::new(), vec![first], draws.chunks_exact(trials));
    loop {
        let (centres, count) = (data.centres_at(&candidates)?, candidates.len());
        let op = centres.op(Query::Distances, x.precision())?;
        let distances = &mut distances[..x.rows() * count];
        let mut totals = vec![0.0; x.rows().div_ceil(block) * count];
        in_parallel(
            workers,
            distances.chunks_mut(block * count).zip(totals.chunks_mut(count)).enumerate(),
            |(index, (distances, totals))| {
                op.run(simd, &x.slice(rows_of(index)), Output::new(distances));
                let mut sums = vec![0.0; count];
                for (row, distances) in rows_of(index).zip(distances.chunks_exact(count)) {
                    for (sum, &distance) in sums.iter_mut().zip(distances) {
                        *sum += weight(row) * distance.into().powi(2).min(closest[row]);
                    }
                }
                totals.copy_from_slice(&sums);
            },
        );
        let totals_of = |candidate: usize| totals[candidate..].iter().step_by(count).copied();
        let potentials = (0..count).map(|candidate| (candidate, totals_of(candidate).sum::<f64>()));
        let (best, potential) = potentials.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        chosen.push(candidates[best]);
        let Some(draws) = draws.next() else { return Ok(chosen) };

        in_parallel(
            workers,
            closest.chunks_mut(block).zip(distances.chunks(block * count)),
            |(closest, distances)| {
                for (closest, &distance) in
                    closest.iter_mut().zip(distances[best..].iter().step_by(count))
                {
                    *closest = distance.into().powi(2).min(*closest);
                }
            },
        );
        let draw = |draw: &f64| {
            let (index, rest) = reach(0..totals.len() / count, draw * potential, |index| {
                totals[index * count + best]
            });
            reach(rows_of(index), rest, |row| weight(row) * closest[row]).0
        };
        candidates = draws.iter().map(draw).collect();
        data.report(Progress::Working)?;
    }
}

/// The first index at which the running sum of `share` reaches `target`, or else the last; and how
/// much of `target` was left before it.
fn reach(indices: Range<usize>, mut target: f64, share: impl Fn(usize) -> f64) -> (usize, f64) {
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
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Strictly between 0 and 1.
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (((mixed ^ mixed >> 31) >> 12) as f64 + 0.5) / (1_u64 << 52) as f64
    }

    pub fn plus_plus(&mut self, rows: usize, weights: Option<&[f64]>, clusters: usize) -> Start {
        let first = match weights {
            Some(weights) => {
                reach(0..rows, self.uniform() * weights.iter().sum::<f64>(), |row| weights[row]).0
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
    ) -> Result<Start> {
        let mut waits = NoMemory::zeroed::<f64>(rows, 1)?;
        for (row, wait) in waits.iter_mut().enumerate() {
            *wait = -self.uniform().ln() / weights.map_or(1.0, |weights| weights[row].abs());
        }
        Ok(Start::Rows(least(&waits, count)))
    }
}

/// The indices of the `count` least keys, in order. The lowest index wins a tie.
pub fn least(keys: &[f64], count: usize) -> Vec<usize> {
    let order = |a: &usize, b: &usize| keys[*a].total_cmp(&keys[*b]).then(a.cmp(b));
    let mut indices: Vec<_> = (0..keys.len()).collect();
    indices.select_nth_unstable_by(count - 1, order);
    indices.truncate(count);
    indices.sort_unstable_by(order);
    indices
}
