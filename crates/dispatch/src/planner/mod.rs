//! Choosing between the CPU and the GPU.
//!
//! A call of a new shape goes by an [`estimate`], which this machine's own calls and fits correct. A shape
//! that recurs is tried on each route that could win, and then goes by its own [`trials`]. A cold
//! GPU is warmed once the time that it would have saved so far exceeds the cost of warming it.

mod estimate;
mod trials;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ferrolane_alloc::lock;
use rustc_hash::FxHashMap;

use self::estimate::Regime;
pub use self::estimate::{Estimate, Fit, Kind, WORK_PER_THREAD, Work, is_small, warming_cost};
pub use self::trials::Shape;
use self::trials::Trials;
use crate::call::{Reason, Route};

/// Shorter calls say more about the caches and the scheduler than about the rates.
const MEASURABLE: f64 = 500e-6;
/// The weight of a new measurement. More follows a changing machine faster, and noise too.
const LEARNING: f64 = 0.3;

/// Sharing a call between both is tried if it promises to take at most this share of the GPU's time.
const WORTH_SHARING: f64 = 0.9;

/// What a call would take on each route.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub cpu: Estimate,
    pub gpu: Estimate,
    /// The share of the CPU's threads that the GPU route leaves idle.
    pub spare: f64,
    /// `None` for a call whose time depends on more than its shape.
    pub shape: Option<Shape>,
}

#[derive(Debug, Default)]
pub struct Planner(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// The logarithm of measured over estimated time.
    corrections: FxHashMap<Regime, f64>,
    trials: Trials,
    /// Seconds that a warm GPU would have saved, and when that last grew.
    forgone: f64,
    last_forgone: Option<Instant>,
}

impl State {
    fn corrected(&self, estimate: Estimate) -> f64 {
        let correction = estimate.regime.and_then(|regime| self.corrections.get(&regime));
        estimate.seconds * correction.map_or(1.0, |correction| correction.exp())
    }
}

impl Planner {
    /// A route that uses the GPU, or why not. Savings older than `stays_warm` do not count towards
    /// `warming`.
    pub fn choose(
        &self,
        options: &Options,
        warming: f64,
        stays_warm: Option<Duration>,
    ) -> Result<Route, Reason> {
        let mut state = lock(&self.0);
        let (cpu, gpu) = (state.corrected(options.cpu), state.corrected(options.gpu));
        let both = Some(1.0 / (1.0 / gpu + options.spare / cpu))
            .filter(|both| *both <= WORTH_SHARING * gpu);
        // Sharing has to prove itself, so until it is tried it counts as a little slower than either.
        let estimates =
            [cpu, gpu, both.map_or(f64::INFINITY, |_| 1.5 * cpu.min(gpu).max(gpu / 2.0))];
        // A correction from other shapes must not keep a route from being tried.
        let best_cases = [cpu.min(options.cpu.seconds), gpu.min(options.gpu.seconds), estimates[2]];
        let (route, saving) =
            state.trials.choose(options.shape, estimates, (warming == 0.0).then_some(best_cases));
        if route == Route::Cpu {
            return Err(Reason::Faster);
        }
        let last = state.last_forgone.replace(Instant::now());
        let lapsed =
            last.zip(stays_warm).is_some_and(|(last, stays_warm)| last.elapsed() > stays_warm);
        state.forgone = saving.max(0.0) + if lapsed { 0.0 } else { state.forgone };
        if state.forgone < warming {
            return Err(Reason::NotWorthStarting);
        }
        state.forgone = 0.0;
        Ok(route)
    }

    /// The seconds that a warm GPU is expected to save.
    pub fn saving(&self, options: &Options) -> f64 {
        let state = lock(&self.0);
        state.corrected(options.cpu) - state.corrected(options.gpu)
    }

    /// Takes note of a warm call's time.
    pub fn learn(&self, options: &Options, route: Route, took: Duration) {
        let estimate = if route == Route::Cpu { options.cpu } else { options.gpu };
        let mut state = lock(&self.0);
        options.shape.inspect(|shape| state.trials.record(shape, route, took.as_secs_f64()));
        let is_telling = route != Route::CpuAndGpu && estimate.seconds >= MEASURABLE;
        if let Some(regime) = estimate.regime.filter(|_| is_telling) {
            let correction = state.corrections.entry(regime).or_default();
            let surprise = (took.as_secs_f64() / estimate.seconds).ln() - *correction;
            *correction += LEARNING * surprise.clamp(-1.0, 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use ferrolane_kernels::Precision;

    use super::*;

    fn options(cpu: f64, gpu: f64, spare: f64) -> Options {
        let estimate =
            |on_gpu, seconds| Estimate::new(on_gpu, 0.0, seconds, 0.0, Precision::Single);
        Options {
            cpu: estimate(false, cpu),
            gpu: estimate(true, gpu),
            spare,
            shape: Some(Shape::default()),
        }
    }

    /// The routes of `calls` warm calls, on a machine where the routes really take `seconds`.
    fn routes(planner: &Planner, options: &Options, seconds: [f64; 3], calls: usize) -> Vec<Route> {
        let call = |_| {
            let route = planner.choose(options, 0.0, None).unwrap_or(Route::Cpu);
            planner.learn(options, route, Duration::from_secs_f64(seconds[route as usize]));
            route
        };
        (0..calls).map(call).collect()
    }

    #[test]
    fn a_cold_gpu_is_started_once_that_would_have_paid() {
        let planner = Planner::default();
        let choose = || planner.choose(&options(0.3, 0.05, 0.0), 0.6, None);
        let not_yet = || Err(Reason::NotWorthStarting);
        assert_eq!([choose(), choose(), choose()], [not_yet(), not_yet(), Ok(Route::Gpu)]);
    }

    #[test]
    fn calls_further_apart_than_the_idle_time_never_repay_pinning() {
        let planner = Planner::default();
        for _ in 0..5 {
            std::thread::sleep(Duration::from_millis(2));
            let choice =
                planner.choose(&options(0.3, 0.05, 0.0), 0.6, Some(Duration::from_millis(1)));
            assert_eq!(choice, Err(Reason::NotWorthStarting));
        }
    }

    #[test]
    fn a_shape_that_recurs_finds_its_fastest_route_whatever_the_guess() {
        let truths = [
            ([1.0, 1.2, 1.3], Route::Cpu),
            ([1.2, 1.0, 1.3], Route::Gpu),
            ([1.2, 1.3, 1.0], Route::CpuAndGpu),
        ];
        for ((seconds, best), (cpu, gpu)) in
            truths.into_iter().flat_map(|truth| [(truth, (1.0, 2.0)), (truth, (2.0, 1.0))])
        {
            let taken = routes(&Planner::default(), &options(cpu, gpu, 0.5), seconds, 1000);
            assert_eq!(taken[12], best);
            assert!(taken.iter().map(|&route| seconds[route as usize]).sum::<f64>() < 1020.0);
        }
    }

    #[test]
    fn calls_that_never_recur_correct_the_estimates() {
        let planner = Planner::default();
        let call = |size: i32| {
            let size = f64::from(size);
            let options = Options { shape: None, ..options(2.0 * size, size, 0.0) };
            routes(&planner, &options, [2.0 * size, 5.0 * size, 9.0], 1)[0]
        };
        let taken: Vec<_> = (1..20).map(call).collect();
        assert_eq!((taken[0], &taken[3..]), (Route::Gpu, &[Route::Cpu; 16][..]));
    }

    #[test]
    fn a_hopeless_route_is_not_tried_but_one_bad_spell_is_forgiven() {
        assert_eq!(
            routes(&Planner::default(), &options(1.0, 9.0, 0.0), [1.0, 9.0, 9.0], 99),
            [Route::Cpu; 99]
        );
        let (planner, options) = (Planner::default(), options(2.0, 1.0, 0.0));
        assert_eq!(routes(&planner, &options, [2.0, 5.0, 9.0], 20).pop(), Some(Route::Cpu));
        assert_eq!(routes(&planner, &options, [2.0, 1.0, 9.0], 999).pop(), Some(Route::Gpu));
    }

    #[test]
    fn a_route_that_noise_unseats_is_soon_back_and_one_that_stays_slow_costs_little() {
        let (planner, options) = (Planner::default(), options(1.3, 1.0, 0.0));
        let (quiet, busy) = ([1.3, 1.0, 9.0], [1.3, 3.5, 9.0]);
        assert_eq!(routes(&planner, &options, quiet, 9).pop(), Some(Route::Gpu));
        assert_eq!(routes(&planner, &options, busy, 6).pop(), Some(Route::Cpu));
        assert_eq!(routes(&planner, &options, quiet, 24)[20..], [Route::Gpu; 4]);
        let taken = routes(&planner, &options, busy, 1000);
        assert!(taken.iter().map(|&route| busy[route as usize]).sum::<f64>() < 1300.0 * 1.02);
    }
}
