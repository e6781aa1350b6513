//! The search of training rows among themselves that measures each pair once, and offers each of its
//! rows to the other. It takes half the products of a search that can prune nothing.
//!
//! The rows are cut into panels. A tile of two panels is multiplied with no lock held, and then offered
//! under the lock of one panel's answers at a time.

use std::cell::OnceCell;
use std::sync::{Mutex, PoisonError};

use super::{Answer, Queries, Search};
use crate::NoMemory;
use crate::ops::nearest::points::{Frame, Points};
use crate::ops::nearest::{Panel, Tile, Visitor};

/// The rows in a panel. A tile's bounds then take 256 KiB, and stay in the second-level cache.
pub const PAIRED_ROWS: usize = 256;

/// The frame that all panels share.
#[derive(Debug)]
pub struct AllPairs {
    frame: Frame<f64>,
    points: Points,
}

/// A panel of training rows, and their answers so far.
pub struct Paired<'a> {
    rows: &'a [u32],
    panel: Panel,
    answers: Mutex<Vec<Answer>>,
}

impl AllPairs {
    /// Gives `None` if no scale brings the training rows within the range of `f32`.
    pub fn new(search: &Search<'_>) -> Result<Option<Self>, NoMemory> {
        Ok(search.train.frame()?.map(|(frame, points)| Self { frame, points }))
    }

    /// Prepares up to [`PAIRED_ROWS`] training rows. Gives `None` if one is too far out for the frame.
    pub fn panel<'a>(
        &self,
        search: &Search<'_>,
        rows: &'a [u32],
    ) -> Result<Option<Paired<'a>>, NoMemory> {
        let Queries { values, answers } =
            Queries::new(&search.train, rows, true, &search.question)?;
        let panel = Panel::new(search.simd, (&self.frame, &self.points), &values)?;
        Ok(panel.map(|panel| Paired { rows, panel, answers: Mutex::new(answers) }))
    }
}

impl<'a> Paired<'a> {
    /// Offers the rows of each of two panels to those of the other, which may be the same.
    pub fn meet(&self, other: &Self, search: &Search<'_>) -> Result<(), NoMemory> {
        let tile = Tile::new(search.simd, &self.panel, &other.panel)?;
        self.offer(search, other, |offers| tile.visit_by_row(offers));
        if !std::ptr::eq(self, other) {
            other.offer(search, self, |offers| tile.visit_by_column(offers));
        }
        Ok(())
    }

    /// The rows and their complete answers, once this panel has met every other and itself.
    pub fn finish(self, search: &Search<'_>) -> Result<(&'a [u32], Vec<Answer>), NoMemory> {
        let answers = self.answers.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut queries = Queries { values: search.train.gather(self.rows)?, answers };
        search.finish(&mut queries)?;
        Ok((self.rows, queries.answers))
    }

    fn offer(&self, search: &Search<'_>, other: &Self, visit: impl FnOnce(&mut Offers<'_>)) {
        let answers = &mut self.answers.lock().unwrap_or_else(PoisonError::into_inner);
        visit(&mut Offers { search, answers, offered: other.rows, current: (0, OnceCell::new()) });
    }
}

/// Offers the rows of one panel to the answers of another.
struct Offers<'a> {
    search: &'a Search<'a>,
    answers: &'a mut [Answer],
    offered: &'a [u32],
    /// The last query, and its scaled values if they have been needed. Most offers are settled by their bounds.
    current: (usize, OnceCell<Vec<f64>>),
}

impl Visitor for Offers<'_> {
    #[inline(always)]
    fn limit(&self, query: usize) -> f64 {
        self.answers[query].limit
    }

    #[inline(always)]
    fn wants(&self, query: usize, centre: u32) -> bool {
        self.search.wants(&self.answers[query], self.offered[centre as usize])
    }

    #[inline(always)]
    fn visit(&mut self, query: usize, centre: u32, bounds: (f64, f64)) -> bool {
        if self.current.0 != query {
            self.current = (query, OnceCell::new());
        }
        let (answer, train) = (&mut self.answers[query], &self.search.train);
        let (own, before) = (answer.own as usize, answer.limit);
        let read = || {
            let mut values = vec![0.0; train.features];
            train.read(own, &mut values);
            values
        };
        let values = || self.current.1.get_or_init(read).as_slice();
        self.search.offer_lazily(answer, values, self.offered[centre as usize], bounds);
        answer.limit != before
    }
}
