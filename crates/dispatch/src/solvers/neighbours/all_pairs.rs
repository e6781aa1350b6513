//! A search of training rows among themselves on the CPU that measures each pair once, and when to use it.

use ferrolane_kernels::NoMemory;
use ferrolane_kernels::ops::neighbours::{AllPairs, Answer, Goal, PAIRED_ROWS, Queries, Search};

use super::{Asked, Sink};
use crate::error::Result;
use crate::exec::workers::Workers;

/// The shards are tried on this many of the queries, to see how well they prune.
const PROBES: usize = 32;

/// The fewest queries that repay the probes and the panels.
const FEWEST_QUERIES: usize = 512;

/// The fewest training rows that repay the probes and the panels.
const FEWEST_ROWS: usize = 2048;

/// The fixed cost of a pair, in a shard and in a tile. Costs are counted in multiply-adds, of which a pair's
/// product takes one for each feature.
const PAIR_OVERHEAD: (f64, f64) = (24.0, 56.0);

/// How much more it costs to add a candidate to an answer from a tile than from a shard. An answer has left
/// the cache by the time that its next tile comes.
const KEPT_ROW_OVERHEAD: f64 = 4000.0;

/// The most memory for the panels and for the answers, which are all open at once.
const MOST_BYTES: usize = 1 << 30;

/// Whether measuring each pair of `rows` once answers the question, and sooner than the shards would.
/// `search_shards` returns the number of products that it took.
pub fn is_faster(
    search: &Search<'_>,
    asked: Asked<'_>,
    rows: &[u32],
    search_shards: impl FnOnce(&mut Queries) -> Result<usize, NoMemory>,
) -> Result<bool> {
    let (train, goal) = (&search.train, search.question.goal);
    // A join asks about the core rows and wants only core rows, so their pairs are enough.
    let is_closed = asked.is_training && (asked.chosen.is_none() || matches!(goal, Goal::Join(_)));
    let bytes = rows.len().saturating_mul(4 * train.features + Answer::bytes(goal));
    if !is_closed || rows.len() < FEWEST_QUERIES || train.rows() < FEWEST_ROWS || bytes > MOST_BYTES
    {
        return Ok(false);
    }
    let (features, count) = (train.features as f64, rows.len() as f64);
    let in_shards = |products: f64| (features + PAIR_OVERHEAD.0) * products;
    let in_tiles = |kept: f64| {
        let products = (count + PAIRED_ROWS as f64) / 2.0;
        (features + PAIR_OVERHEAD.1) * products + KEPT_ROW_OVERHEAD * kept
    };
    // If rows come in random order, about k ln(n / k) of them enter a query's k nearest so far.
    let kept = match goal {
        Goal::Nearest(k) => k as f64 * (count / k as f64).ln().max(1.0),
        _ => 0.0,
    };
    if in_tiles(kept) >= in_shards(train.rows() as f64) {
        return Ok(false);
    }
    let probed = Vec::from_iter(rows.iter().copied().step_by(rows.len().div_ceil(PROBES)));
    let mut probes = Queries::new(train, &probed, true, &search.question)?;
    let mean = |total: usize| total as f64 / probed.len() as f64;
    let products = mean(search_shards(&mut probes)?);
    let found = mean(probes.answers.iter().map(|answer| answer.found.len()).sum());
    Ok(in_tiles(kept.max(found)) < in_shards(products))
}

/// Answers for `rows` among themselves. It returns false, and has answered nothing, if they do not fit in
/// one frame or in memory.
pub fn answer(
    search: &Search<'_>,
    rows: &[u32],
    workers: Workers<'_>,
    sink: Sink<'_>,
) -> Result<bool> {
    let Some(pairs) = AllPairs::new(search)? else { return Ok(false) };
    let (runs, mut panels) = (Vec::from_iter(rows.chunks(PAIRED_ROWS)), Vec::new());
    let make = |run: usize| pairs.panel(search, runs[run]).ok().flatten();
    workers.in_order(runs.len(), make, |_, panel| panels.extend(panel))?;
    if panels.len() < runs.len() {
        return Ok(false);
    }

    // Each panel meets itself, then the next, and so on round a circle. So near rows come first, which
    // makes the limits tight, and tasks that run together seldom want the same lock.
    let count = panels.len();
    workers.try_each(0..count * (count + 1) / 2, |task| {
        let (first, offset) = (task % count, task / count);
        panels[first].meet(&panels[(first + offset) % count], search)
    })?;
    workers.try_each(panels.into_iter(), |panel| {
        panel.finish(search).map(|(rows, answers)| sink(rows, answers))
    })?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use ferrolane_kernels::ops::neighbours::{Question, Vectors};
    use ferrolane_kernels::{Simd, Values};

    use super::*;

    /// The choice for 2,050 rows of 203 features, if the shards would multiply this `share` of the pairs.
    fn is_chosen(goal: Goal<'_>, is_training: bool, share: f64) -> bool {
        let (values, rows) = (vec![0.0; 2050 * 203], Vec::from_iter(0..2050));
        let train = Vectors { values: Values::Single(&values), features: 203, scales: None };
        let search = Search { simd: Simd::best(), train, question: Question { limit: 1.0, goal } };
        let products = |probes: &mut Queries| {
            Ok((share * (probes.answers.len() * rows.len()) as f64) as usize)
        };
        is_faster(&search, Asked { x: train, is_training, chosen: None }, &rows, products).unwrap()
    }

    #[test]
    fn it_is_for_a_few_neighbours_of_training_rows_that_shards_cannot_prune() {
        assert!(is_chosen(Goal::Nearest(3), true, 1.0) && is_chosen(Goal::All, true, 1.0));
        assert!(!is_chosen(Goal::Nearest(3), true, 0.5));
        assert!(!is_chosen(Goal::Nearest(3), false, 1.0));
        assert!(!is_chosen(Goal::Nearest(200), true, 1.0));
    }
}
