//! What is wanted of each query's neighbours, and what has been found of that.
//!
//! A method offers rows with bounds on their distances. The definition is evaluated only if the bounds
//! leave a doubt, and for the k nearest only at the end, when few candidates are left.

use std::collections::BinaryHeap;

use super::{DisjointSets, Vectors};
use crate::{DoubleDouble, NoMemory, Simd};

/// Stands for no training row.
pub const NO_ROW: u32 = u32::MAX;

/// The limit of a query that wants no more rows.
const DONE: f64 = -1.0;

/// What to do with the rows in reach of a query.
#[derive(Clone, Copy, Debug, Default)]
pub enum Goal<'a> {
    /// Keep this many of the nearest. The lowest index wins a tie.
    Nearest(usize),
    /// Keep them all.
    #[default]
    All,
    /// Add up their weights, which are 1 if absent, but stop at a sum that is enough.
    Weigh {
        /// One for each training row.
        weights: Option<&'a [f64]>,
        /// It is infinite if a weight is negative.
        enough: f64,
    },
    /// Join each that is in a set to the query's own row, which is in one.
    Join(&'a DisjointSets),
    /// Find the lowest of their sets' roots.
    LowestRoot(&'a DisjointSets),
}

/// What is asked about each query. A query that is a training row is never its own neighbour.
#[derive(Clone, Copy, Debug, Default)]
pub struct Question<'a> {
    /// The squared distance within which a row is in reach.
    pub limit: f64,
    /// What to do with those rows.
    pub goal: Goal<'a>,
}

/// A training row, and its squared distance from a query.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Neighbour {
    /// The squared distance. During a search it may be only a lower bound.
    pub squared: f64,
    /// The row's index.
    pub row: u32,
    is_bound: u32,
}

impl Neighbour {
    #[cfg(feature = "simulator")]
    pub(crate) fn new(squared: f64, row: u32) -> Self {
        Self { squared, row, is_bound: 0 }
    }

    /// Orders by distance, and then by index. No distance is negative or NaN, so its bits rise with it.
    pub fn key(&self) -> (u64, u32) {
        (self.squared.to_bits(), self.row)
    }
}

/// What has been found for one query.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The squared distance within which it still wants rows. It is negative if it wants no more.
    pub limit: f64,
    /// For `Nearest` and `All`, the rows that are kept.
    pub found: Vec<Neighbour>,
    /// For `Weigh`, the sum so far. It starts at the weight of the query's own row.
    pub weight: DoubleDouble,
    /// For `LowestRoot`, the lowest so far. For `Nearest`, once enough rows equal the query, the last of them.
    pub root: u32,
    /// The training row that the query is, or [`NO_ROW`].
    pub(crate) own: u32,
    pub(crate) is_zero: bool,
    /// The bits of the k least upper bounds on the distances in `found`.
    upper_bounds: BinaryHeap<u64>,
    /// Whether `found` could not grow.
    has_failed: bool,
}

impl Answer {
    /// The state before any row is offered. `own` is the training row that the query is, or [`NO_ROW`].
    pub fn new(question: &Question<'_>, own: u32, is_zero: bool) -> Self {
        let mut answer = Self {
            limit: question.limit,
            found: Vec::new(),
            weight: DoubleDouble::from(0.0),
            root: NO_ROW,
            own,
            is_zero,
            upper_bounds: BinaryHeap::new(),
            has_failed: false,
        };
        if let (Goal::Weigh { weights, enough }, true) = (question.goal, own != NO_ROW) {
            answer.add_weight(weights, enough, own);
        }
        answer
    }

    /// The memory of an answer during a search, apart from the rows that `All` keeps.
    pub fn bytes(goal: Goal<'_>) -> usize {
        let Goal::Nearest(count) = goal else { return size_of::<Self>() };
        size_of::<Self>()
            + most_candidates(count) * size_of::<Neighbour>()
            + count * size_of::<u64>()
    }

    /// Takes in the finished answer of a `Nearest` or `All` for other training rows.
    pub fn merge(&mut self, other: &Self, goal: Goal<'_>) -> Result<(), NoMemory> {
        let no_room = |_| NoMemory { rows: other.found.len(), columns: 2 };
        self.found.try_reserve(other.found.len()).map_err(no_room)?;
        self.found.extend(&other.found);
        self.put_in_order(goal);
        Ok(())
    }

    /// The nearest are ordered by distance, and all within a radius by index.
    pub fn put_in_order(&mut self, goal: Goal<'_>) {
        if let Goal::Nearest(count) = goal {
            self.found.sort_unstable_by_key(Neighbour::key);
            self.found.truncate(count);
        } else {
            self.found.sort_unstable_by_key(|neighbour| neighbour.row);
        }
    }

    #[inline(always)]
    fn add_weight(&mut self, weights: Option<&[f64]>, enough: f64, row: u32) {
        self.weight = self.weight + weights.map_or(1.0, |weights| weights[row as usize]).into();
        if self.weight.rounded() >= enough {
            self.limit = DONE;
        }
    }

    #[inline(always)]
    fn keep(&mut self, squared: f64, row: u32, is_bound: bool) {
        if self.found.try_reserve(1).is_ok() {
            self.found.push(Neighbour { squared, row, is_bound: is_bound.into() });
        } else {
            (self.has_failed, self.limit) = (true, DONE);
        }
    }

    /// Notes one more row within the squared distance `upper`.
    #[inline(always)]
    fn tighten(&mut self, upper: f64, count: usize) {
        if self.upper_bounds.len() < count {
            self.upper_bounds.push(upper.to_bits());
        } else if let Some(mut greatest) =
            self.upper_bounds.peek_mut().filter(|bits| upper.to_bits() < **bits)
        {
            *greatest = upper.to_bits();
        }
        if let Some(&greatest) =
            self.upper_bounds.peek().filter(|_| self.upper_bounds.len() == count)
        {
            self.limit = self.limit.min(f64::from_bits(greatest));
        }
    }
}

/// Some queries, and their answers so far.
#[derive(Debug)]
pub struct Queries {
    /// The scaled rows, as `[query][feature]`.
    pub(super) values: Vec<f64>,
    /// One for each query.
    pub answers: Vec<Answer>,
}

impl Queries {
    /// These `rows` of `x`, which may be the training rows themselves.
    pub fn new(
        x: &Vectors<'_>,
        rows: &[u32],
        is_training: bool,
        question: &Question<'_>,
    ) -> Result<Self, NoMemory> {
        let answer = |&row: &u32| {
            let own = if is_training { row } else { NO_ROW };
            let mut answer = Answer::new(question, own, x.scale(row as usize) == 0.0);
            if let Goal::Nearest(count) = question.goal {
                let room = answer.upper_bounds.try_reserve_exact(count);
                let room =
                    room.and_then(|()| answer.found.try_reserve_exact(most_candidates(count)));
                room.map_err(|_| NoMemory { rows: rows.len(), columns: count })?;
            }
            Ok(answer)
        };
        Ok(Self {
            values: x.gather(rows)?,
            answers: rows.iter().map(answer).collect::<Result<_, _>>()?,
        })
    }

    /// Each query's values with its answer.
    pub(super) fn each(&mut self, features: usize) -> impl Iterator<Item = (&[f64], &mut Answer)> {
        self.values.chunks_exact(features).zip(&mut self.answers)
    }
}

/// The candidates for the `count` nearest are thinned out when there are this many.
fn most_candidates(count: usize) -> usize {
    2 * count + 12
}

/// A question about some training rows.
#[derive(Clone, Copy, Debug)]
pub struct Search<'a> {
    /// The instructions to use.
    pub simd: Simd,
    /// The training rows.
    pub train: Vectors<'a>,
    /// What is asked.
    pub question: Question<'a>,
}

impl Search<'_> {
    /// Whether `row` could change the answer if it were in reach.
    #[inline(always)]
    pub(crate) fn wants(&self, answer: &Answer, row: u32) -> bool {
        match self.question.goal {
            Goal::Nearest(_) => row != answer.own && row < answer.root,
            Goal::All | Goal::Weigh { .. } => row != answer.own,
            // The lower row of a pair leaves it to the higher.
            Goal::Join(sets) => {
                row < answer.own && ![NO_ROW, sets.root(answer.own)].contains(&sets.root(row))
            }
            Goal::LowestRoot(sets) => sets.root(row) < answer.root,
        }
    }

    /// Takes a row that is wanted, and whose squared distance is within `bounds`. Those are equal if it is known.
    #[inline(always)]
    pub(crate) fn offer(&self, answer: &mut Answer, query: &[f64], row: u32, bounds: (f64, f64)) {
        self.offer_lazily(answer, || query, row, bounds);
    }

    /// [`offer`](Self::offer) for a query whose values are read only if the definition needs them.
    #[inline(always)]
    pub(super) fn offer_lazily<'q>(
        &self,
        answer: &mut Answer,
        query: impl Fn() -> &'q [f64],
        row: u32,
        bounds: (f64, f64),
    ) {
        let (mut lower, mut upper) = bounds;
        if lower > answer.limit {
            return;
        }
        let is_enough = match self.question.goal {
            Goal::Nearest(_) => true,
            Goal::All => lower == upper,
            _ => upper <= answer.limit,
        };
        // The methods see a row of zeros as the origin, which is nearer than the definition puts it.
        if !is_enough || answer.is_zero || self.train.scale(row as usize) == 0.0 {
            lower = self.train.squared_distance(self.simd, query(), answer.is_zero, row as usize);
            upper = lower;
            if lower > answer.limit {
                return;
            }
        }
        match self.question.goal {
            Goal::Nearest(count) => {
                answer.keep(lower, row, lower != upper);
                answer.tighten(upper, count);
                if answer.found.len() >= most_candidates(count) {
                    self.thin_out(answer, &query, count);
                }
            }
            Goal::All => answer.keep(lower, row, false),
            Goal::Weigh { weights, enough } => answer.add_weight(weights, enough, row),
            Goal::Join(sets) => sets.join(answer.own, row),
            Goal::LowestRoot(sets) => answer.root = sets.root(row),
        }
    }

    /// Completes the answers, once every row in reach has been offered.
    pub fn finish(&self, queries: &mut Queries) -> Result<(), NoMemory> {
        for (query, answer) in queries.each(self.train.features) {
            if answer.has_failed {
                return Err(NoMemory { rows: answer.found.len(), columns: 2 });
            }
            if let Goal::Nearest(_) = self.question.goal {
                answer.found.retain(|candidate| candidate.squared <= answer.limit);
                self.confirm(answer, query);
            }
            answer.put_in_order(self.question.goal);
        }
        Ok(())
    }

    /// Drops the candidates that are out of reach. If too many are left, it settles their ties.
    #[inline(never)]
    fn thin_out<'q>(&self, answer: &mut Answer, query: &dyn Fn() -> &'q [f64], count: usize) {
        answer.found.retain(|candidate| candidate.squared <= answer.limit);
        if answer.found.len() > count.midpoint(most_candidates(count)) {
            self.confirm(answer, query());
            answer.found.select_nth_unstable_by_key(count - 1, Neighbour::key);
            answer.found.truncate(count);
            answer.limit = answer.found[count - 1].squared;
            if answer.limit == 0.0 {
                answer.root = answer.found[count - 1].row;
            }
            answer.upper_bounds.clear();
            answer.upper_bounds.extend(answer.found.iter().map(|kept| kept.squared.to_bits()));
        }
    }

    fn confirm(&self, answer: &mut Answer, query: &[f64]) {
        let is_bound = |candidate: &&mut Neighbour| candidate.is_bound != 0;
        answer.found.iter_mut().filter(is_bound).for_each(|each| self.train.prefetch(each.row));
        for candidate in answer.found.iter_mut().filter(is_bound) {
            let row = candidate.row as usize;
            candidate.squared = self.train.squared_distance(self.simd, query, answer.is_zero, row);
            candidate.is_bound = 0;
        }
    }
}
