//! Timing several ways to make one call. They take turns, so that a noisy spell falls on them all.

use std::time::Instant;

use ferrolane::Route;

use crate::Result;

/// The turns that each contender gets.
const TURNS: usize = 4;
const _: () = assert!(TURNS.is_multiple_of(2), "the turns must leave the order as it was");

/// A time limit never gives a contender more calls than this.
const MAX_CALLS: usize = 4000;

/// A turn starts with an untimed call, unless a call is so long that what preceded it is nothing.
const LONG_CALL: f64 = 5e-3;

/// One way to make the call, and its times so far.
pub struct Contender<'a> {
    call: Box<dyn Fn() -> ferrolane::Result<()> + 'a>,
    /// The first call's seconds.
    pub first: f64,
    times: Vec<(f64, Route)>,
}

impl<'a> Contender<'a> {
    /// Makes the first call, and returns its result too.
    pub fn new<T>(call: impl Fn() -> ferrolane::Result<T> + 'a) -> Result<(Self, T)> {
        let start = Instant::now();
        let result = call()?;
        let first = start.elapsed().as_secs_f64();
        Ok((Self { call: Box::new(move || call().map(drop)), first, times: Vec::new() }, result))
    }

    /// Makes calls that are not timed.
    pub fn settle(&self, calls: usize) -> Result<()> {
        Ok((0..calls).try_for_each(|_| (self.call)())?)
    }

    /// The seconds and the route of the median call. It must have had its turns.
    pub fn median(&self) -> (f64, Route) {
        self.times[self.times.len() / 2]
    }

    fn take_turn(&mut self, calls: usize) -> Result<()> {
        self.settle(usize::from(self.times.is_empty() || self.median().0 < LONG_CALL))?;
        for _ in 0..calls {
            let took = self.time()?;
            self.times.push((took, ferrolane::last_call().map_or(Route::Cpu, |call| call.route)));
        }
        self.times.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(())
    }

    fn time(&self) -> Result<f64> {
        let began = Instant::now();
        (self.call)()?;
        Ok(began.elapsed().as_secs_f64())
    }
}

/// How many calls the slowest of the `contenders` makes in `seconds`, by a call of each.
pub fn calls_within(contenders: &[Contender<'_>], seconds: f64) -> Result<usize> {
    let times = contenders.iter().map(Contender::time).collect::<Result<Vec<_>>>()?;
    Ok(((seconds / times.into_iter().fold(0.0, f64::max)) as usize).clamp(1, MAX_CALLS))
}

/// Times the same number of `calls` of each contender, rounded up to whole turns.
pub fn take_turns(contenders: &mut [Contender<'_>], calls: usize) -> Result<()> {
    for _ in 0..TURNS {
        contenders.iter_mut().try_for_each(|each| each.take_turn(calls.div_ceil(TURNS)))?;
        // There and back, since a turn on the GPU leaves the CPU's caches cold for the next.
        contenders.reverse();
    }
    Ok(())
}
