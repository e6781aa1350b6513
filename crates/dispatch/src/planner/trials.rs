//! What each route has really taken for the shapes that this process has seen.

use ferrolane_kernels::{HostMatrix, Order, RowOp};
use rustc_hash::FxHashMap;

use crate::call::Route;

const ROUTES: [Route; 3] = [Route::Cpu, Route::Gpu, Route::CpuAndGpu];

/// Shapes that are remembered. Past this many, all are forgotten.
const CAPACITY: usize = 4096;

/// A route is tried if its estimate is at most this many times the time of the best so far.
const COULD_WIN: f64 = 3.0;

/// The calls that a route gets before it is judged. The first may have loaded a kernel.
const TRIES: u32 = 2;

/// The share of a shape's time that goes to trying a slower route again, in case things have changed.
const RETRY_SHARE: f64 = 0.01;

/// All that a call's time depends on. Numbers of rows within a fifth of each other count as one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    key: [usize; 6],
    /// The logarithm of the call's rows.
    size: f64,
}

impl Shape {
    pub fn of(op: &dyn RowOp, x: &HostMatrix<'_>, threads: usize) -> Self {
        let (size, is_plain) =
            ((x.rows() as f64).log2(), x.as_packed_rows(op.precision()).is_some());
        let layout = 4 * op.precision() as usize
            + 2 * usize::from(is_plain)
            + usize::from(x.order() == Order::RowMajor);
        Self {
            key: [
                (4.0 * size) as usize,
                op.features(),
                op.multiply_adds(),
                op.output_bytes(),
                layout,
                threads,
            ],
            size,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// Seconds for each row, in the last calls.
    recent: [f64; 3],
    calls: u32,
    /// How often it was chosen only to try it.
    tries: u32,
    /// Seconds spent on other routes since it last ran.
    neglected: f64,
}

impl Record {
    /// The median, or the lower of two.
    fn seconds_per_row(&self) -> Option<f64> {
        let (mut times, count) = (self.recent, (self.calls as usize).min(3));
        times[..count].sort_by(f64::total_cmp);
        count.checked_sub(1).map(|last| times[last / 2])
    }
}

#[derive(Debug, Default)]
pub struct Trials(FxHashMap<[usize; 6], [Record; 3]>);

impl Trials {
    /// The route to take, and what it saves over the CPU. One that seems slower may be tried
    /// if there are `hopes`, which are the least that each might take.
    pub fn choose(
        &mut self,
        shape: Option<Shape>,
        guesses: [f64; 3],
        hopes: Option<[f64; 3]>,
    ) -> (Route, f64) {
        let (rows, mut unknown) =
            (shape.map_or(0.0, |shape| shape.size.exp2()), Default::default());
        let records = shape.and_then(|shape| self.0.get_mut(&shape.key)).unwrap_or(&mut unknown);
        let times: [f64; 3] = std::array::from_fn(|i| {
            records[i].seconds_per_row().map_or(guesses[i], |each| each * rows)
        });
        let best = (0..3).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0);
        let is_due = |&i: &usize| {
            let is_new = records[i].calls < TRIES && records[i].tries < 2 * TRIES;
            let is_stale = records[i].neglected * RETRY_SHARE
                > (times[i] - times[best]).max(0.1 * times[best]);
            let could_win =
                hopes.is_some_and(|hopes| hopes[i].min(times[i]) <= COULD_WIN * times[best]);
            i != best && could_win && (is_new || is_stale)
        };
        let tried = (0..3).find(is_due).filter(|_| records[best].calls >= TRIES);
        if let Some(record) = tried.map(|index| &mut records[index]) {
            (record.tries, record.neglected) = (record.tries.saturating_add(1), 0.0);
        }
        let chosen = tried.unwrap_or(best);
        (ROUTES[chosen], times[0] - times[chosen])
    }

    pub fn record(&mut self, shape: &Shape, route: Route, seconds: f64) {
        if self.0.len() >= CAPACITY {
            self.0.clear();
        }
        let records = self.0.entry(shape.key).or_default();
        records.iter_mut().for_each(|record| record.neglected += seconds);
        let record = &mut records[route as usize];
        record.recent.rotate_right(1);
        record.recent[0] = seconds / shape.size.exp2();
        (record.calls, record.neglected) = (record.calls.saturating_add(1), 0.0);
    }
}
