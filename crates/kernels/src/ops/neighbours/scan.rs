//! The search with no index: every pair is measured in `f32`, from differences.

use std::ops::Range;

use super::{Queries, Search, Vectors};
use crate::NoMemory;
use crate::cpu::panel::Scratch;
use crate::cpu::simd::{MAX_LANES, Vector, Vectorised, lanes_of};
use crate::ops::nearest::bound::{Bound, Rounding, Ruler};
use crate::ops::nearest::distances;
use crate::ops::nearest::points::Frame;

/// The training rows that are measured together.
const TOGETHER: usize = 8;

/// The points of about this many values are made at a time, and stay in the first-level cache.
const TILE_VALUES: usize = 4096;

/// Past this reach a squared distance may overflow, so nothing is ruled out.
const MAX_REACH: f32 = 1e18;

/// The frame in which a scan measures. It is `None` if no scale brings the rows within the range of `f32`.
#[derive(Debug)]
pub struct Scan(Option<(Frame<f64>, Ruler)>);

impl Scan {
    /// Chooses the frame for at least one training row.
    pub fn new(train: &Vectors<'_>) -> Result<Self, NoMemory> {
        let depth = distances::depth(train.features);
        let rounding = Rounding { candidate_depth: depth, ..Rounding::default() };
        Ok(Self(train.frame()?.map(|(frame, points)| {
            let ruler = Ruler { bound: Bound::new(&points, &rounding), scale: frame.scale };
            (frame, ruler)
        })))
    }

    /// Offers the queries those of these training `rows` that may be in reach, while `should_continue` holds.
    pub fn run(
        &self,
        search: &Search<'_>,
        rows: Range<usize>,
        queries: &mut Queries,
        should_continue: &dyn Fn() -> bool,
    ) -> Result<(), NoMemory> {
        match &self.0 {
            Some((frame, ruler)) => {
                search.simd.run(Sweep { search, frame, ruler, rows, queries, should_continue })
            }
            None => {
                let rows = rows.start as u32..rows.end as u32;
                rows.take_while(|_| should_continue())
                    .for_each(|row| search.measure_each(queries, row));
                Ok(())
            }
        }
    }
}

impl Search<'_> {
    /// Offers one row to every query, with no bounds.
    pub(super) fn measure_each(&self, queries: &mut Queries, row: u32) {
        for (query, answer) in queries.each(self.train.features) {
            if self.wants(answer, row) {
                self.offer(answer, query, row, (0.0, f64::INFINITY));
            }
        }
    }
}

struct Sweep<'a> {
    search: &'a Search<'a>,
    frame: &'a Frame<f64>,
    ruler: &'a Ruler,
    rows: Range<usize>,
    queries: &'a mut Queries,
    should_continue: &'a dyn Fn() -> bool,
}

impl Vectorised<f32> for Sweep<'_> {
    type Output = Result<(), NoMemory>;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) -> Self::Output {
        let Self { search, frame, ruler, rows, queries, should_continue } = self;
        let (features, error) = (search.train.features, ruler.bound.candidate_error);
        let (stride, count) = (features.next_multiple_of(MAX_LANES), queries.answers.len());
        let reach = |limit: f64, norm: f32| match ruler.reach(limit, norm) {
            _ if limit < 0.0 => f32::NEG_INFINITY,
            reach if reach <= MAX_REACH => reach * reach / (1.0 - error),
            _ => f32::INFINITY,
        };
        let (mut points, mut norms, mut limits) =
            (Scratch::try_new(count, stride)?, Vec::new(), Vec::new());
        for ((query, answer), point) in
            queries.each(features).zip(points.as_mut_slice().chunks_exact_mut(stride))
        {
            frame.apply(query, point);
            let squared = distances::sum_of_squares::<V>(point);
            let norm =
                if squared <= ruler.bound.max_squared_norm { squared.sqrt() } else { f32::NAN };
            norms.push(norm);
            limits.push(reach(answer.limit, norm));
        }

        let height = (TILE_VALUES / stride).max(1).next_multiple_of(TOGETHER);
        let (mut tile, mut row) =
            (Scratch::try_new(height, stride)?, NoMemory::zeroed(features, 1)?);
        for first in rows.clone().step_by(height).take_while(|_| should_continue()) {
            let some = first..rows.end.min(first + height);
            for (index, point) in some.clone().zip(tile.as_mut_slice().chunks_exact_mut(stride)) {
                search.train.read(index, &mut row);
                frame.apply(&row, point);
            }
            let each_query = queries.each(features).zip(points.as_slice().chunks_exact(stride));
            for (((query, answer), point), (limit, &norm)) in
                each_query.zip(limits.iter_mut().zip(&norms))
            {
                let groups = tile.as_slice().chunks_exact(TOGETHER * stride);
                for (first, group) in some.clone().step_by(TOGETHER).zip(groups) {
                    let group = std::array::from_fn(|row| &group[row * stride..][..stride]);
                    let [squared] = distances::squared::<V, 1, TOGETHER>([point], group);
                    let beyond = squared
                        .iter()
                        .rev()
                        .fold(0_u32, |bits, &each| 2 * bits + u32::from(each > *limit));
                    for lane in lanes_of(!beyond & ((1 << TOGETHER.min(some.end - first)) - 1)) {
                        let (row, squared, before) =
                            ((first + lane) as u32, squared[lane], answer.limit);
                        if search.wants(answer, row) {
                            let bounds = match squared <= MAX_REACH * MAX_REACH && !norm.is_nan() {
                                true => ruler.bounds(
                                    squared * (1.0 - error),
                                    squared * (1.0 + error),
                                    norm,
                                ),
                                false => (0.0, f64::INFINITY),
                            };
                            search.offer(answer, query, row, bounds);
                        }
                        if answer.limit != before {
                            *limit = reach(answer.limit, norm);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
