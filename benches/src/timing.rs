//! Timing several ways to make one call. They take turns, so that a noisy spell falls on them all.

use std::time::Instant;

use ferrolane::Route;

use crate::Result;

/// The turns that each contender gets in a round.
const TURNS: u32 = 4;
const _: () = assert!(TURNS.is_multiple_of(2), "a round must leave the order as it was");

/// A turn times at most this many calls.
const CALLS_PER_TURN: usize = 1000;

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

    /// The seconds and the route of the median call. There must have been a round.
    pub fn median(&self) -> (f64, Route) {
        self.times[self.times.len() / 2]
    }

    fn take_turn(&mut self, seconds: f64) -> Result<()> {
        self.settle(usize::from(self.times.is_empty() || self.median().0 < LONG_CALL))?;
        let start = Instant::now();
        for _ in 0..CALLS_PER_TURN {
            let began = Instant::now();
            (self.call)()?;
            let took = began.elapsed().as_secs_f64();
            self.times.push((took, ferrolane::last_call().map_or(Route::Cpu, |call| call.route)));
            if start.elapsed().as_secs_f64() >= seconds {
                break;
            }
        }
        self.times.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(())
    }
}

/// Adds about `seconds` of calls to each contender's times.
pub fn round(contenders: &mut [Contender<'_>], seconds: f64) -> Result<()> {
    for _ in 0..TURNS {
        contenders.iter_mut().try_for_each(|each| each.take_turn(seconds / f64::from(TURNS)))?;
        // There and back, since a turn on the GPU leaves the CPU's caches cold for the next.
        contenders.reverse();
    }
    Ok(())
}
