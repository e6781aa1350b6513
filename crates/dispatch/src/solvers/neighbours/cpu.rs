//! A search on the CPU. A task takes a chunk of the queries, and if those are few a part of the rows.

use std::sync::Mutex;

use ferrolane_alloc::lock;
use ferrolane_kernels::NoMemory;
use ferrolane_kernels::ops::neighbours::{Answer, Goal, Queries, Scan, Search, Shard};

use super::indexes::{Cells, CpuIndex};
use super::{Asked, Sink, all_pairs};
use crate::error::Result;
use crate::exec::workers::Workers;

/// The fewest and the most queries in a chunk. More fill the screen's batches where most are ruled out, and
/// fewer share out better.
const CHUNK_QUERIES: (usize, usize) = (128, 1024);

/// The most numbers that a chunk keeps: values, candidates and gaps.
const CHUNK_NUMBERS: usize = 1 << 19;

/// This many multiply-adds repay waking a thread.
const WORK_PER_THREAD: usize = 1 << 20;

/// Answers the question of `search` with `index`, or else by a scan.
pub fn answer(
    index: Option<CpuIndex<'_>>,
    search: &Search<'_>,
    asked: Asked<'_>,
    workers: Workers<'_>,
    sink: Sink<'_>,
) -> Result<()> {
    let (train, goal) = (&search.train, search.question.goal);
    // Queries that lie near each other meet the same rows, so they are taken together.
    let mut rows = match index.filter(|_| asked.is_training) {
        Some(CpuIndex::Tree(tree)) => asked.among(tree.order().iter().copied()),
        Some(CpuIndex::Shards(cells, _)) => asked.among(cells.order.iter().copied()),
        None => asked.rows(),
    }?;
    let mut numbers = train.features + if let Goal::Nearest(count) = goal { 5 * count } else { 0 };
    if let Some(CpuIndex::Shards(cells, _)) = index {
        numbers += cells.partition.cells();
        if !asked.is_training {
            cells.sort(search.simd, &asked.x, &mut rows, workers)?;
        }
    }
    let work = (rows.len() + 8).saturating_mul((train.rows() + 64) * (train.features + 16));
    let workers =
        Workers::new(workers.threads.min(1 + work / WORK_PER_THREAD), workers.cancellation);
    let should_continue = || workers.cancellation.check().is_ok();
    if let Some(CpuIndex::Shards(cells, shards)) = index {
        let probe = |queries: &mut Queries| {
            search_shards((cells, shards), 0..shards.len(), search, queries, &should_continue)
        };
        if all_pairs::is_faster(search, asked, &rows, probe)?
            && all_pairs::answer(search, &rows, workers, sink)?
        {
            return Ok(());
        }
    }

    let is_tree = matches!(index, Some(CpuIndex::Tree(_)));
    let fewest = if is_tree { CHUNK_QUERIES.0 / 4 } else { CHUNK_QUERIES.0 };
    let height = (rows.len() / (8 * workers.threads)).clamp(fewest, CHUNK_QUERIES.1);
    let chunks = Vec::from_iter(rows.chunks(height.min(CHUNK_NUMBERS / numbers).max(1)));
    let can_merge = matches!(goal, Goal::Nearest(_) | Goal::All) && !is_tree;
    let parts = if can_merge { (workers.threads / chunks.len().max(1)).max(1) } else { 1 };

    let scan = index.is_none().then(|| Scan::new(train)).transpose()?;
    let merged: Vec<Mutex<(usize, Vec<Answer>)>> =
        chunks.iter().map(|_| Mutex::default()).collect();
    workers.try_each(0..chunks.len() * parts, |task| {
        let (rows, part) = (chunks[task / parts], task % parts);
        let share_of = |len: usize| len * part / parts..len * (part + 1) / parts;
        let mut queries = Queries::new(&asked.x, rows, asked.is_training, &search.question)?;
        match (index, &scan) {
            (Some(CpuIndex::Tree(tree)), _) => {
                _ = tree.search(search, &mut queries, &should_continue)
            }
            (Some(CpuIndex::Shards(cells, shards)), _) => {
                search_shards(
                    (cells, shards),
                    share_of(shards.len()),
                    search,
                    &mut queries,
                    &should_continue,
                )?;
            }
            (None, scan) => scan.iter().try_for_each(|scan| {
                scan.run(search, share_of(train.rows()), &mut queries, &should_continue)
            })?,
        }
        search.finish(&mut queries)?;
        let (done, so_far) = &mut *lock(&merged[task / parts]);
        for (answer, other) in queries.answers.iter_mut().zip(std::mem::take(so_far)) {
            answer.merge(&other, goal)?;
        }
        *done += 1;
        match *done == parts {
            true => sink(rows, queries.answers),
            false => *so_far = queries.answers,
        }
        Ok(())
    })
}

/// Each query meets the shards of its own cell first, which makes its limit tight for the others. Returns the
/// number of products of a query with a row.
fn search_shards(
    (cells, shards): (&Cells, &[Shard]),
    some: std::ops::Range<usize>,
    search: &Search<'_>,
    queries: &mut Queries,
    should_continue: &dyn Fn() -> bool,
) -> Result<usize, NoMemory> {
    let (count, gaps) = (queries.answers.len(), cells.partition.gaps(search.simd, queries)?);
    let gaps_to = |shard: usize| &gaps[cells.shards[shard].0 * count..][..count];
    let mut order = Vec::from_iter(some.map(|shard| (gaps_to(shard).iter().sum::<f64>(), shard)));
    order.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut chosen, mut products) = (Vec::with_capacity(count), 0);
    for is_home in [true, false] {
        for &(_, shard) in order.iter().take_while(|_| should_continue()) {
            let each = (0..).zip(gaps_to(shard).iter().zip(&queries.answers));
            let in_reach =
                each.filter(|&(_, (&gap, answer))| (gap == 0.0) == is_home && gap <= answer.limit);
            chosen.clear();
            chosen.extend(in_reach.map(|(query, _)| query));
            if !chosen.is_empty() {
                products += shards[shard].search(search, queries, &chosen)?;
            }
        }
    }
    Ok(products)
}
