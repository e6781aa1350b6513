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

/// The fewest training rows that do.
const FEWEST_ROWS: usize = 2048;

/// Beside its product, a pair costs as much as this many more features than it does in a shard.
const EXTRA_FEATURES: f64 = 24.0;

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
    // The rows that are joined want only each other.
    let is_closed = asked.is_training && (asked.chosen.is_none() || matches!(goal, Goal::Join(_)));
    let bytes = rows.len().saturating_mul(4 * train.features + Answer::bytes(goal));
    if !is_closed || rows.len() < FEWEST_QUERIES || train.rows() < FEWEST_ROWS || bytes > MOST_BYTES
    {
        return Ok(false);
    }
    let cost = 1.0 + EXTRA_FEATURES / train.features as f64;
    let products_per_query = cost * (rows.len() + PAIRED_ROWS) as f64 / 2.0;
    if products_per_query >= train.rows() as f64 {
        return Ok(false);
    }
    let probed = Vec::from_iter(rows.iter().copied().step_by(rows.len().div_ceil(PROBES)));
    let products = search_shards(&mut Queries::new(train, &probed, true, &search.question)?)?;
    Ok(products_per_query < (products / probed.len()) as f64)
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

    // Each panel meets itself, then the next, and so on round a circle. Near rows so come first, which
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
