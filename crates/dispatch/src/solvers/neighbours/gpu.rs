//! A search on the GPU, a batch of queries at a time. The training rows stay there between calls if
//! they fit, and otherwise each batch streams them.

use std::ops::Range;

use ferrolane_alloc::{DeviceBuffer, DevicePtr};
pub use ferrolane_kernels::ops::neighbours::gpu::suits;
use ferrolane_kernels::ops::neighbours::gpu::{PANEL, Round, Schedule, ShardTables, Side, State};
use ferrolane_kernels::ops::neighbours::{Answer, Goal, NO_ROW, Neighbour, Question, Search};
use ferrolane_kernels::{NoMemory, TABLES};

use super::indexes::{Cells, Indexes};
use super::{Asked, Sink};
use crate::error::Result;
use crate::exec::gpu::GpuSession;

/// The most neighbours that a batch of more than one panel keeps, for the nearest.
const BATCH_NEIGHBOURS: usize = 3 << 20;

/// The host waits for the GPU after this many rounds, so that it can be stopped.
const ROUNDS_BETWEEN_WAITS: usize = 128;

/// Training rows that do not fit are streamed in parts of at most this size, which the pool can hold.
const PART_BYTES: usize = 60 << 20;

/// A thread makes this many answers at a time.
const ANSWERS_PER_TASK: usize = 1024;

/// Answers the question of `search`, and says whether the GPU could.
pub fn answer(
    session: &GpuSession<'_>,
    indexes: &Indexes,
    search: &Search<'_>,
    asked: Asked<'_>,
    sink: Sink<'_>,
) -> Result<bool> {
    let (train, goal, workers) = (&search.train, search.question.goal, session.workers);
    if !suits(train.features, session.engine().gpu()) {
        return Ok(false);
    }
    let Some((cells, shards)) = indexes.on_gpu(search, workers)? else { return Ok(false) };
    let resident = match session.engine().keep(shards.with(train)) {
        Err(error) if error.is_out_of_memory() => None,
        kept => Some(kept?),
    };
    let spare = session.engine().allocator.config().limit.map_or(usize::MAX, |limit| limit / 4);
    let (weights, parents) = match goal {
        Goal::Weigh { weights, .. } => (weights, None),
        Goal::Join(sets) | Goal::LowestRoot(sets) => (None, Some(sets.roots()?)),
        _ => (None, None),
    };
    let on_gpu = OnGpu {
        weights: session.copy_of(weights)?,
        parents: session.copy_of(parents.as_deref())?,
        resident: resident.as_ref().map(|tables| tables.pointers),
        shards,
        spare,
        session,
        search,
        asked,
        cells,
    };

    let kept = if let Goal::Nearest(count) = goal { count } else { 1 };
    let height = Schedule::batch_queries(train.features, spare)
        .min((BATCH_NEIGHBOURS / kept).next_multiple_of(PANEL));
    let outcome = on_gpu.each_batch(height.max(PANEL), sink);
    // No kernel may outlive the tables, which belong to another stream.
    session.stream.synchronize_with_retry()?;
    outcome?;
    if let (Goal::Join(sets), Some(mut parents)) = (goal, parents) {
        on_gpu.parents.as_slice().copy_to_host(&mut parents)?;
        (0..)
            .zip(parents)
            .filter(|&(_, parent)| parent != NO_ROW)
            .for_each(|(row, parent)| sets.join(row, parent));
    }
    Ok(true)
}

/// What all the batches of a search share.
struct OnGpu<'a> {
    session: &'a GpuSession<'a>,
    search: &'a Search<'a>,
    asked: Asked<'a>,
    cells: &'a Cells,
    shards: &'a ShardTables,
    /// Their arrays, if they all fit on the GPU.
    resident: Option<[DevicePtr; TABLES]>,
    /// The most memory for working in, and for a part of the shards.
    spare: usize,
    weights: DeviceBuffer<f64>,
    parents: DeviceBuffer<u32>,
}

/// Some queries, in the order of their home shards.
struct Batch<'a> {
    rows: &'a [u32],
    homes: &'a [u32],
    /// Where they are on the GPU, and the row that is first there.
    queries: Side,
    first_row: u32,
}

/// One batch's way through all the shards, and what it has found.
struct Pass<'a> {
    batch: &'a Batch<'a>,
    goal: Goal<'a>,
    states: &'a DeviceBuffer<State>,
    found: &'a DeviceBuffer<Neighbour>,
}

impl OnGpu<'_> {
    /// Answers the queries in batches of at most `height`.
    fn each_batch(&self, height: usize, sink: Sink<'_>) -> Result<()> {
        let (session, cells, x) = (self.session, self.cells, &self.asked.x);
        let is_double = x.is_double().into();
        if let Some([values, scales, ..]) = self.resident.filter(|_| self.asked.is_training) {
            let (mut rows, mut homes) = (Vec::new(), Vec::new());
            for shard in 0..cells.shards.len() {
                rows.extend(self.asked.among(cells.rows_of(shard).iter().copied())?);
                homes.resize(rows.len(), shard as u32);
            }
            let queries = Side { values, scales, is_double };
            return rows.chunks(height).zip(homes.chunks(height)).try_for_each(|(rows, homes)| {
                self.answer(&Batch { rows, homes, queries, first_row: 0 }, sink)
            });
        }
        for first in (0..x.rows()).step_by(height) {
            let run = first..x.rows().min(first + height);
            let mut rows = self.asked.among(run.start as u32..run.end as u32)?;
            if rows.is_empty() {
                continue;
            }
            let mut homes = Vec::new();
            for (cell, count) in
                cells.sort(self.search.simd, x, &mut rows, session.workers)?.into_iter().enumerate()
            {
                let shard = cells
                    .shards
                    .partition_point(|shard| shard.0 < cell)
                    .min(cells.shards.len() - 1);
                homes.resize(homes.len() + count, shard as u32);
            }
            let values = session
                .copy_of(Some(&x.bytes()[run.start * x.row_bytes()..run.end * x.row_bytes()]))?;
            let scales = session.copy_of(x.scales.map(|scales| &scales[run]))?;
            let queries = Side { values: values.ptr(), scales: scales.ptr(), is_double };
            self.answer(
                &Batch { rows: &rows, homes: &homes, queries, first_row: first as u32 },
                sink,
            )?;
        }
        Ok(())
    }

    fn answer(&self, batch: &Batch<'_>, sink: Sink<'_>) -> Result<()> {
        let (rows, question) = (batch.rows, self.search.question);
        let counts = match question.goal {
            Goal::Nearest(count) => vec![count; rows.len()],
            // A first search counts the rows in reach, so that the second has room for them.
            Goal::All => {
                let goal = Goal::Weigh { weights: None, enough: f64::INFINITY };
                let (states, _) =
                    self.run(batch, &Question { goal, ..question }, &vec![0; rows.len()])?;
                let own = usize::from(self.asked.is_training);
                states.iter().map(|state| state.weight.rounded() as usize - own).collect()
            }
            _ => vec![0; rows.len()],
        };
        let (states, found) = self.run(batch, &question, &counts)?;
        let starts = starts_of(&counts);
        self.session.workers.try_each(rows.chunks(ANSWERS_PER_TASK).enumerate(), |(task, rows)| {
            let answer = |query: usize| {
                let mut answer = Answer::new(&question, NO_ROW, false);
                (answer.weight, answer.root) = (states[query].weight, states[query].root);
                answer.found = NoMemory::copied(&found[starts[query]..starts[query + 1]])?;
                answer.put_in_order(question.goal);
                Ok(answer)
            };
            let answers = (task * ANSWERS_PER_TASK..).take(rows.len()).map(answer);
            answers.collect::<Result<_, NoMemory>>().map(|answers| sink(rows, answers))
        })
    }

    /// Takes every round. Each query keeps its count of neighbours, one query's after another's.
    fn run(
        &self,
        batch: &Batch<'_>,
        question: &Question<'_>,
        counts: &[usize],
    ) -> Result<(Vec<State>, Vec<Neighbour>)> {
        let (session, train, starts) = (self.session, &self.search.train, starts_of(counts));
        let state = |query: usize| {
            let (row, home) = (batch.rows[query], batch.homes[query]);
            let answer =
                Answer::new(question, if self.asked.is_training { row } else { NO_ROW }, false);
            State::new(&answer, starts[query], row - batch.first_row, home)
        };
        let states = session.copy_of(Some(&Vec::from_iter((0..counts.len()).map(state))))?;
        let mut found = session.buffer::<Neighbour>(starts[counts.len()])?;
        found.fill_bytes(0xff)?;
        let pass = Pass { batch, goal: question.goal, states: &states, found: &found };
        match self.resident {
            Some(tables) => self.meet(&pass, tables, 0..self.cells.shards.len())?,
            None => {
                for run in self.shards.runs(train, self.spare.min(PART_BYTES)) {
                    let part = self.shards.part(train, run.clone())?;
                    let buffers =
                        part.arrays().into_iter().map(|array| session.copy_of(Some(array)));
                    let buffers = buffers.collect::<Result<Vec<_>>>()?;
                    let pointer = |table: usize| buffers.get(table).map_or(0, DeviceBuffer::ptr);
                    self.meet(&pass, std::array::from_fn(pointer), run)?;
                }
            }
        }
        let mut neighbours = NoMemory::zeroed(found.len(), 1)?;
        found.as_slice().copy_to_host(&mut neighbours)?;
        Ok((states.to_vec()?, neighbours))
    }

    /// Queues the rounds in which a batch meets these `shards`, whose arrays are `tables`.
    fn meet(
        &self,
        pass: &Pass<'_>,
        tables: [DevicePtr; TABLES],
        shards: Range<usize>,
    ) -> Result<()> {
        let (session, train, batch) = (self.session, &self.search.train, pass.batch);
        let local = |home: u32| (home as usize).clamp(shards.start, shards.end - 1) - shards.start;
        let ranges = batch
            .homes
            .chunks(PANEL)
            .map(|panel| local(panel[0])..local(panel[panel.len() - 1]) + 1);
        let span = ranges.clone().map(|homes| homes.len()).max().unwrap_or(0);
        let homes =
            session.copy_of(Some(&Vec::from_iter(ranges.map(|homes| homes.start as u32))))?;
        let schedule = Schedule::new(train.features, batch.rows.len(), shards.len(), self.spare);
        let scratch = session.buffer::<u8>(schedule.scratch_bytes())?;
        let mut round: Round =
            schedule.parameter(tables, train.is_double(), pass.goal, scratch.ptr());
        (round.queries, round.first_shard) = (batch.queries, shards.start as i32);
        (round.states, round.homes, round.found) =
            (pass.states.ptr(), homes.ptr(), pass.found.ptr());
        (round.weights, round.parents) = (self.weights.ptr(), self.parents.ptr());
        round.is_by_slot = self.resident.is_none().into();
        for (index, extent) in schedule.rounds(span).enumerate() {
            if index % ROUNDS_BETWEEN_WAITS == 0 {
                session.stream.synchronize()?;
                session.workers.cancellation.check()?;
            }
            // SAFETY: the GPU suits the rows, and each buffer was made for this schedule and is freed on
            // this stream. The same pairs are in reach as when they were counted.
            unsafe { round.launch(extent, &session.stream) }?;
        }
        Ok(())
    }
}

/// Where each run of these `counts` starts, and then where the last ends.
fn starts_of(counts: &[usize]) -> Vec<usize> {
    let start = |end: &mut usize, count: &usize| Some(std::mem::replace(end, *end + count));
    counts.iter().chain([&0]).scan(0, start).collect()
}
