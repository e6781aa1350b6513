//! DBSCAN in three searches that keep no neighbours, so its memory follows the rows.
//!
//! 1. Each row weighs its neighbours until it is known to be a core row.
//! 2. Each core row joins the sets of the core rows in reach.
//! 3. Each other row that has a neighbour takes the lowest of their sets.
//!
//! A set's root is its first core row, so ranking the roots gives scikit-learn's numbers.

use std::sync::Mutex;
use std::time::Instant;

use ferrolane_alloc::lock;
use ferrolane_kernels::ops::neighbours::{Answer, DisjointSets, Goal, NO_ROW, Question};
use ferrolane_kernels::{NoMemory, Values};

use super::{Asked, Call, Metric, Searcher};
use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::exec::workers::Workers;
use crate::runtime::Runtime;
use crate::weights::check_weights;

/// What makes a row a core row.
#[derive(Clone, Copy, Debug)]
pub struct Density {
    /// How rows are measured.
    pub metric: Metric,
    /// The distance within which rows are neighbours.
    pub eps: f64,
    /// The least total weight of a core row and its neighbours.
    pub min_samples: f64,
}

/// The result of DBSCAN.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DbscanFit {
    /// Each row's cluster, or -1 for noise. Clusters are numbered by their first core row.
    pub labels: Vec<isize>,
    /// Whether each row is a core row.
    pub is_core: Vec<bool>,
}

/// Clusters the finite `x`, which has this many `features`.
pub fn dbscan(
    runtime: &Runtime,
    (x, features): (Values<'_>, usize),
    weights: Option<&[f64]>,
    density: Density,
    cancellation: &Cancellation<'_>,
) -> Result<DbscanFit> {
    let began = Instant::now();
    if density.eps.is_nan() || density.eps <= 0.0 {
        return Err(Error::Invalid(format!("eps is {}, but must be above 0", density.eps)));
    }
    let searcher = Searcher::new(runtime, (x, features), density.metric, cancellation)?;
    check_weights(searcher.shape.0, weights)?;
    let executor = (runtime, Workers::new(runtime.threads, cancellation));
    searcher.run(executor, ("DBSCAN.fit", began), (x, searcher.shape.0), |call| {
        cluster(call, weights, density)
    })
}

fn cluster(call: &Call<'_>, weights: Option<&[f64]>, density: Density) -> Result<DbscanFit> {
    let (x, Density { metric, eps, min_samples }) = (call.search.train, density);
    let ask =
        |goal: Goal<'_>, chosen: Option<&[bool]>, take: &mut (dyn FnMut(usize, &Answer) + Send)| {
            let take = Mutex::new(take);
            let sink = |rows: &[u32], answers: Vec<Answer>| {
                let mut take = lock(&take);
                rows.iter().zip(&answers).for_each(|(&row, answer)| take(row as usize, answer));
            };
            let question = Question { limit: metric.limit(eps), goal };
            call.answer(question, Asked { x, is_training: true, chosen }, &sink)
        };

    let (mut is_core, mut may_border) =
        (NoMemory::zeroed(x.rows(), 1)?, NoMemory::zeroed(x.rows(), 1)?);
    let can_fall = weights.is_some_and(|weights| weights.iter().any(|&weight| weight < 0.0));
    let enough = if can_fall { f64::INFINITY } else { min_samples };
    ask(Goal::Weigh { weights, enough }, None, &mut |row, answer| {
        is_core[row] = answer.weight.rounded() >= min_samples;
        may_border[row] = !is_core[row] && (weights.is_some() || answer.weight.rounded() > 1.0);
    })?;

    let sets = DisjointSets::new(&is_core)?;
    ask(Goal::Join(&sets), Some(&is_core), &mut |_, _| ())?;
    let mut roots = sets.roots()?;
    if is_core.contains(&true) {
        ask(Goal::LowestRoot(&sets), Some(&may_border), &mut |row, answer| {
            roots[row] = answer.root
        })?;
    }

    let (mut labels, mut clusters) = (NoMemory::zeroed::<isize>(x.rows(), 1)?, 0..);
    let is_root = |row: usize| roots[row] as usize == row;
    (0..x.rows())
        .filter(|&row| is_root(row))
        .zip(&mut clusters)
        .for_each(|(row, cluster)| labels[row] = cluster);
    for (row, &root) in roots.iter().enumerate() {
        labels[row] = if root == NO_ROW { -1 } else { labels[root as usize] };
    }
    Ok(DbscanFit { labels, is_core })
}
