//! Fits under `auto` that begin on the CPU while the GPU is made ready.

use std::ops::ControlFlow;

use ferrolane::alloc::Preset;
use ferrolane::ndarray::{Array1, Array2};
use ferrolane::{Device, Error, KMeans, Progress, Reason, Route, Runtime, last_call};
use ferrolane_driver::sim::Simulator;
use ferrolane_kernels::stand_ins;

use crate::support::routes::runtime_on;
use crate::support::{OUT_OF_MEMORY, UNKNOWN_ERROR, eventually, gpu, normal, simulator};

type Outcome = (Array2<f64>, Array1<i32>, usize);

/// Fits whole numbers, whose sums are exact on either device. `on_report` gets each report's index.
fn fit(runtime: &Runtime, rows: usize, mut on_report: impl FnMut(usize) + Send) -> Outcome {
    let (x, mut reports) = ((normal::<f32>(rows, 3, 0) * 9.0).round(), 0..);
    let params = KMeans::<f64>::params(3).n_init(2).max_iter(4).tol(0.0).on(runtime);
    let report = |progress| {
        if progress != Progress::Working {
            on_report(reports.next().unwrap());
        }
        ControlFlow::Continue(())
    };
    let fit = params.fit_with_progress(&x, None, report).unwrap();
    (fit.model.centers(), fit.labels, fit.n_iter)
}

fn auto(gpu: &ferrolane::alloc::Device) -> Runtime {
    runtime_on(gpu, Preset::Pool, "").with_device(Device::Auto)
}

/// A fit whose kernels are ready at its report number `ready_at`, when `then` is called.
fn moved(simulator: &Simulator, rows: usize, ready_at: usize, then: impl Fn() + Sync) -> Outcome {
    let runtime = auto(simulator.device()).preferring_warm_gpu();
    simulator.stall_compiling(true);
    fit(&runtime, rows, |report| {
        if report == ready_at {
            simulator.stall_compiling(false);
            eventually("the kernels are compiled", || !runtime.is_warming_up());
            then();
        }
    })
}

fn on_the_cpu(rows: usize) -> Outcome {
    fit(&auto(simulator().device()).with_device(Device::Cpu), rows, drop)
}

#[test]
fn a_fit_may_move_at_any_step() {
    let expected = on_the_cpu(1500);
    // A run has three reports of seeds, one of its start and four of iterations.
    for ready_at in 0..16 {
        let simulator = simulator();
        assert_eq!(moved(&simulator, 1500, ready_at, || ()), expected, "at {ready_at}");
        let route = match ready_at {
            0..3 => Route::Gpu,
            15 => Route::Cpu,
            _ => Route::CpuAndGpu,
        };
        assert_eq!(last_call().unwrap().route, route, "at {ready_at}");
        simulator.assert_clean();
    }
}

#[test]
fn any_driver_call_of_a_fit_that_moves_may_fail() {
    let expected = on_the_cpu(60);
    for (ready_at, code) in [(1, UNKNOWN_ERROR), (5, UNKNOWN_ERROR), (5, OUT_OF_MEMORY)] {
        for call in 0.. {
            let simulator = simulator();
            let found = moved(&simulator, 60, ready_at, || simulator.fail_call(call, code));
            assert_eq!(found, expected, "call {call} after report {ready_at}");
            let failed = simulator.stop_failing();
            simulator.assert_clean();
            if failed.is_none() {
                assert!(call > 50);
                break;
            }
        }
    }
}

#[test]
fn a_fit_waits_neither_for_kernels_that_are_late_nor_for_ones_that_fail() {
    let (simulator, expected) = (simulator(), on_the_cpu(60));
    let runtime = auto(simulator.device()).preferring_warm_gpu();
    simulator.stall_compiling(true);
    let found = fit(&runtime, 60, drop);
    let call = last_call().unwrap();
    simulator.fail_named("cuModuleLoadData", 0, usize::MAX, UNKNOWN_ERROR);
    simulator.stall_compiling(false);
    assert_eq!((&found, call.route, call.reason), (&expected, Route::Cpu, Reason::GpuStarting));

    eventually("compiling has ended", || !runtime.is_warming_up());
    assert_eq!(fit(&runtime, 60, drop), expected);
    assert_eq!(last_call().unwrap().route, Route::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn a_fit_moves_to_a_real_gpu() {
    let runtime = auto(&gpu()).preferring_warm_gpu();
    let wait = |_| eventually("the kernels are compiled", || !runtime.is_warming_up());
    assert_eq!(on_the_cpu(1500), fit(&runtime, 1500, wait));
    assert_ne!(last_call().unwrap().route, Route::Cpu);
}

/// Whether a long fit of `F` on many cores has kernels compiled for a GPU of this kind.
fn prepares<F: ferrolane::Float>(capability: (u32, u32), multiprocessors: u32, mhz: u32) -> bool {
    let simulator = Simulator::with(|gpu| {
        (gpu.capability, gpu.multiprocessors) = (capability, multiprocessors);
        gpu.clock_khz = mhz * 1000;
        gpu.max_shared_memory = if capability == (9, 0) { 227 << 10 } else { 64 << 10 };
    });
    stand_ins::register(&simulator);
    let runtime = auto(simulator.device()).with_threads(64);
    let params = KMeans::<F>::params(16).n_init(10_000).on(&runtime);
    let stopped =
        params.fit_with_progress(&normal::<F>(100_000, 64, 0), None, |_| ControlFlow::Break(()));
    assert_eq!(stopped.err(), Some(Error::Interrupted));
    eventually("the warm-up has ended", || !runtime.is_warming_up());
    assert!(runtime.allocator().is_some(), "a GPU of an unknown kind is worth starting");
    simulator.count("cuModuleLoadData") > 0
}

#[test]
fn the_choice_is_made_again_once_the_kind_of_gpu_is_known() {
    let (h100, t4, rtx_3060) = (((9, 0), 132, 1980), ((7, 5), 40, 1590), ((8, 6), 28, 1777));
    for (kind, has_fast_float64) in [(h100, true), (t4, false), (rtx_3060, false)] {
        let (capability, multiprocessors, mhz) = kind;
        assert!(prepares::<f32>(capability, multiprocessors, mhz), "{kind:?}");
        assert_eq!(prepares::<f64>(capability, multiprocessors, mhz), has_fast_float64, "{kind:?}");
    }
}
