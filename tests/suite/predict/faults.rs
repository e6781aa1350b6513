//! A GPU problem costs time under `auto`, and is a typed error under `gpu`.

use std::collections::HashSet;

use ferrolane::alloc::{AllocError, Preset, Stream, Unavailable};
use ferrolane::ndarray::{Array1, Array2};
use ferrolane::{Device, DeviceView, Error, KMeans, Reason, Route, Runtime, last_call};
use ferrolane_driver::sim::Simulator;

use crate::support::routes::runtime_on;
use crate::support::{
    ILLEGAL_ADDRESS, KIB, OUT_OF_MEMORY, UNKNOWN_ERROR, in_forked_child, logged, normal, reference,
    simulator,
};

struct Problem {
    x: Array2<f32>,
    model: KMeans<f32>,
    labels: Array1<i32>,
}

fn problem(rows: usize) -> Problem {
    let (x, centers) = (normal::<f32>(rows, 256, 0), normal::<f32>(2, 256, 1));
    let labels = reference::labels(&reference::squared_distances(
        &reference::widen(x.view()),
        &reference::widen(centers.view()),
    ));
    Problem { x, model: KMeans::from_centers(&centers).unwrap(), labels }
}

fn auto(simulator: &Simulator, preset: Preset, settings: &str) -> Runtime {
    runtime_on(simulator.device(), preset, settings).with_device(Device::Auto).preferring_gpu()
}

impl Problem {
    #[track_caller]
    fn solve(&self, runtime: &Runtime) -> (Route, Reason) {
        assert_eq!(self.model.on(runtime).predict(&self.x).unwrap(), self.labels);
        last_call().map(|call| (call.route, call.reason)).unwrap()
    }
}

#[test]
fn each_driver_call_can_fail_under_auto() {
    let (large, small) = (problem(6500), problem(3));
    let mut routes = HashSet::new();
    let cases = [
        (&large, Preset::Pool, 1),
        (&large, Preset::Pool, 2),
        (&large, Preset::Cuda, 1),
        (&large, Preset::ManagedPool, 1),
    ];
    for (problem, preset, threads) in
        cases.into_iter().chain(Preset::ALL.iter().map(|&preset| (&small, preset, 1)))
    {
        for code in [OUT_OF_MEMORY, UNKNOWN_ERROR] {
            for skip in 0.. {
                let simulator = simulator();
                let runtime = auto(&simulator, preset, "").with_threads(threads);
                simulator.fail_call(skip, code);
                routes.insert(problem.solve(&runtime).0);
                let hit = simulator.stop_failing();
                assert_eq!(small.solve(&runtime).0, Route::Gpu, "after {hit:?} failed");
                drop(runtime);
                assert_eq!(
                    (simulator.take_violations(), simulator.leaks()),
                    (vec![], vec![]),
                    "{preset}, {hit:?}"
                );
                if hit.is_none() {
                    assert!(skip > 10);
                    break;
                }
            }
        }
    }
    assert_eq!(routes, HashSet::from([Route::Cpu, Route::CpuAndGpu, Route::Gpu]));
}

#[test]
fn a_score_counts_each_row_once_after_a_failure_halfway() {
    let (Problem { x, model, .. }, simulator) = (problem(6500), simulator());
    let runtime = auto(&simulator, Preset::Pool, "").with_threads(1);
    simulator.fail_named("cuLaunchKernel", 5, 1, UNKNOWN_ERROR);
    let score = model.on(&runtime).score(&x, None);
    assert_eq!(last_call().unwrap().route, Route::CpuAndGpu);
    assert_eq!(score, model.on(&runtime.with_device(Device::Cpu)).score(&x, None));
}

#[test]
fn each_driver_call_can_fail_on_device_input() {
    let Problem { x, model, labels } = problem(3);
    for skip in 0.. {
        let simulator = simulator();
        let runtime = auto(&simulator, Preset::Pool, "");
        let data = runtime
            .start_gpu()
            .unwrap()
            .upload(x.as_slice().unwrap(), &Stream::new(simulator.device()).unwrap())
            .unwrap();
        let view = DeviceView::row_major(data.as_slice(), x.dim()).unwrap();
        simulator.fail_call(skip, UNKNOWN_ERROR);
        let outcome = model.on(&runtime).predict_device(&view);
        let hit = simulator.stop_failing();
        match outcome {
            Ok(buffer) => assert_eq!(buffer.to_vec().unwrap(), labels.to_vec()),
            Err(error) => assert!(matches!(error, Error::Gpu(_)) && hit.is_some()),
        }
        drop((view, runtime));
        drop(data);
        simulator.assert_clean();
        if hit.is_none() {
            break;
        }
    }
}

#[test]
fn a_failure_under_gpu_is_an_error_and_the_next_call_works() {
    let (problem, simulator) = (problem(10), simulator());
    let runtime = runtime_on(simulator.device(), Preset::Pool, "");
    simulator.fail_named("cuLaunchKernel", 0, 1, UNKNOWN_ERROR);
    let error = problem.model.on(&runtime).predict(&problem.x).unwrap_err();
    assert_eq!(error.to_string(), "the GPU failed: cuLaunchKernel failed with CUDA error 999");
    assert_eq!(problem.solve(&runtime), (Route::Gpu, Reason::Requested));
}

#[test]
fn a_sticky_error_closes_the_gpu_with_one_warning() {
    let (problem, simulator) = (problem(10), simulator());
    let runtime = auto(&simulator, Preset::Pool, "");
    problem.solve(&runtime);
    simulator.fail_named("cuStreamSynchronize", 0, 1, ILLEGAL_ADDRESS);
    let log = logged(|| {
        assert!(matches!(problem.solve(&runtime), (Route::Cpu, Reason::GpuFailed(_))));
        let calls = simulator.total_calls();
        assert!(
            problem
                .solve(&runtime)
                .1
                .to_string()
                .contains("700 (illegal address) closed the device")
        );
        let forced = problem.model.on(&runtime.with_device(Device::Gpu(0))).predict(&problem.x);
        assert!(matches!(forced, Err(Error::Gpu(AllocError::Driver(_)))));
        drop(runtime);
        assert_eq!(simulator.total_calls(), calls);
    });
    assert_eq!(log.matches("WARN").count(), 1, "{log}");
}

#[test]
fn a_full_card_means_smaller_chunks_and_then_the_cpu() {
    let (problem, simulator) = (problem(6500), simulator());
    let runtime = auto(&simulator, Preset::Pool, "");
    simulator.set_capacity(0);
    assert!(matches!(
        problem.solve(&runtime),
        (Route::Cpu, Reason::GpuFailed(AllocError::OutOfMemory(_)))
    ));
    simulator.set_capacity(200 * KIB);
    assert_eq!(problem.solve(&runtime).0, Route::Gpu);
    assert!(simulator.peak_device_bytes() <= 200 * KIB);
}

#[test]
fn a_forked_child_answers_from_the_cpu() {
    let (problem, simulator) = (problem(6500), simulator());
    let runtime = auto(&simulator, Preset::Pool, "");
    problem.solve(&runtime.with_device(Device::Cpu));
    assert_eq!(problem.solve(&runtime).0, Route::Gpu);
    let buffer =
        runtime.start_gpu().unwrap().buffer::<u8>(100, &Stream::new(simulator.device()).unwrap());
    assert!(in_forked_child(|| {
        drop(buffer);
        runtime.trim();
        problem.solve(&runtime) == (Route::Cpu, Reason::NoGpu(Unavailable::Forked))
    }));
    assert_eq!(problem.solve(&runtime).0, Route::Gpu);
}

#[test]
#[ignore = "needs a GPU"]
fn a_child_forked_from_a_gpu_user_answers_from_the_cpu() {
    let (problem, runtime) = (problem(6500), Runtime::new(Default::default()).preferring_gpu());
    assert_eq!(problem.solve(&runtime).0, Route::Gpu);
    assert!(in_forked_child(
        || problem.solve(&runtime) == (Route::Cpu, Reason::NoGpu(Unavailable::Forked))
    ));
    assert_eq!(problem.solve(&runtime).0, Route::Gpu);
}
