//! Some thousands of training rows that lie near each other, as the centres of an index of `nearest`.
//!
//! Each shard has a frame of its own, so the screen's error follows the shard's size and not that of
//! the whole set. Shards are also prepared side by side.

use super::{Answer, Queries, Search, Vectors};
use crate::ops::nearest::{Effort, Index, Visitor};
use crate::{HostMatrix, NoMemory};

/// The most rows in a shard.
pub const SHARD_ROWS: usize = 8192;

/// A shard that is ready for the CPU. It keeps two bytes for each value.
#[derive(Debug)]
pub struct Shard {
    rows: Vec<u32>,
    /// `None` if no scale brings the rows within the range of `f32`.
    index: Option<Index<f64>>,
}

impl Shard {
    /// Prepares these `rows` of `train`.
    pub fn new(train: &Vectors<'_>, rows: &[u32]) -> Result<Self, NoMemory> {
        let mut index = Index::with_repeats(&train.gather(rows)?, train.features)?;
        if let Some(index) = &mut index {
            index.on_cpu(&[], Effort::Thorough)?;
            index.forget_points();
        }
        Ok(Self { rows: NoMemory::copied(rows)?, index })
    }

    /// Offers the `chosen` queries the rows that may be in reach. Returns the number of products that
    /// this took.
    pub fn search(
        &self,
        search: &Search<'_>,
        queries: &mut Queries,
        chosen: &[u32],
    ) -> Result<usize, NoMemory> {
        let features = search.train.features;
        let mut values = Vec::new();
        values
            .try_reserve_exact(chosen.len() * features)
            .map_err(|_| NoMemory { rows: chosen.len(), columns: features })?;
        for &query in chosen {
            values.extend_from_slice(&queries.values[query as usize * features..][..features]);
        }
        let mut visitor = Chosen {
            search,
            rows: &self.rows,
            chosen,
            values: &values,
            answers: &mut queries.answers,
        };
        let Some(index) = &self.index else {
            for (query, centre) in (0..chosen.len())
                .flat_map(|query| (0..self.rows.len() as u32).map(move |centre| (query, centre)))
            {
                if visitor.wants(query, centre) {
                    visitor.visit(query, centre, (0.0, f64::INFINITY));
                }
            }
            return Ok(0);
        };
        let x = HostMatrix::of_rows(&values, features);
        Ok(index.on_cpu(&[], Effort::Thorough)?.visit_in_reach(search.simd, &x, &mut visitor))
    }
}

/// Translates the index's numbers for rows and centres into those of queries and training rows.
struct Chosen<'a> {
    search: &'a Search<'a>,
    rows: &'a [u32],
    chosen: &'a [u32],
    values: &'a [f64],
    answers: &'a mut [Answer],
}

impl Visitor for Chosen<'_> {
    #[inline(always)]
    fn limit(&self, query: usize) -> f64 {
        self.answers[self.chosen[query] as usize].limit
    }

    #[inline(always)]
    fn wants(&self, query: usize, centre: u32) -> bool {
        self.search.wants(&self.answers[self.chosen[query] as usize], self.rows[centre as usize])
    }

    #[inline(always)]
    fn visit(&mut self, query: usize, centre: u32, bounds: (f64, f64)) -> bool {
        let (answer, features) =
            (&mut self.answers[self.chosen[query] as usize], self.search.train.features);
        let (values, before) = (&self.values[query * features..][..features], answer.limit);
        self.search.offer(answer, values, self.rows[centre as usize], bounds);
        answer.limit != before
    }
}
