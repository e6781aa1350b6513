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

/// A route's time is the median of this many calls. More outlast longer noise, and follow a change later.
const WINDOW: usize = 5;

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
    recent: [f64; WINDOW],
    /// The same in the fastest call.
    least: f64,
    calls: u32,
    /// How often it was chosen only to try it.
    tries: u32,
    /// Seconds spent on other routes since it last ran.
    neglected: f64,
}

impl Record {
    /// The median, or the lower of the middle two.
    fn seconds_per_row(&self) -> Option<f64> {
        let (mut times, count) = (self.recent, (self.calls as usize).min(WINDOW));
        times[..count].sort_by(f64::total_cmp);
        count.checked_sub(1).map(|last| times[last / 2])
    }
}

#[derive(Debug, Default)]
pub struct Trials(FxHashMap<[usize; 6], [Record; 3]>);

impl Trials {
    /// The route to take, and what it saves over the CPU. One that seems slower may be tried
    /// if there are `best_cases`, which are the least that each might take.
    pub fn choose(
        &mut self,
        shape: Option<Shape>,
        estimates: [f64; 3],
        best_cases: Option<[f64; 3]>,
    ) -> (Route, f64) {
        let (rows, mut unknown) =
            (shape.map_or(0.0, |shape| shape.size.exp2()), Default::default());
        let records = shape.and_then(|shape| self.0.get_mut(&shape.key)).unwrap_or(&mut unknown);
        let times: [f64; 3] = std::array::from_fn(|i| {
            records[i].seconds_per_row().map_or(estimates[i], |each| each * rows)
        });
        let best = (0..3).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0);
        let is_new = |i: usize| records[i].calls < TRIES && records[i].tries < 2 * TRIES;
        // By its fastest call, so that a route which a noisy spell has unseated is soon back.
        let is_stale = |i: usize| {
            let loss = (records[i].least * rows - times[best]).max(0.1 * times[best]);
            records[i].neglected * RETRY_SHARE > f64::from(TRIES) * loss
        };
        let is_due = |&i: &usize| {
            let could_win = best_cases
                .is_some_and(|best_cases| best_cases[i].min(times[i]) <= COULD_WIN * times[best]);
            i != best && could_win && (is_new(i) || is_stale(i))
        };
        let tried = (0..3).find(is_due).filter(|_| records[best].calls >= TRIES);
        if let Some(i) = tried {
            // A retry is judged by its own calls alone.
            let record = if is_new(i) { records[i] } else { Record::default() };
            records[i] = Record { tries: record.tries + 1, neglected: 0.0, ..record };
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
        let each = seconds / shape.size.exp2();
        record.recent[0] = each;
        record.least = if record.calls == 0 { each } else { record.least.min(each) };
        (record.calls, record.neglected) = (record.calls.saturating_add(1), 0.0);
    }
}
