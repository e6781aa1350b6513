//! KMeans fits, against a plain Lloyd's algorithm.

use std::ops::ControlFlow;

use ferrolane::alloc::Preset;
use ferrolane::ndarray::{Array1, Array2, Axis, array, s};
use ferrolane::{Device, Error, Init, KMeans, NotFinite, Progress, last_call};

use crate::support::routes::{self, Route, on_every_route, runtime_on};
use crate::support::{MIB, UNKNOWN_ERROR, normal, reference, simulator};

on_every_route!(agrees_with_plain_lloyd, small_cases, the_same_bits_everywhere);

/// Returns the centres, the labels and the iterations. No cluster may become empty.
fn plain_lloyd(
    x: &Array2<f64>,
    weights: &Array1<f64>,
    mut centers: Array2<f64>,
) -> (Array2<f64>, Array1<i32>, usize) {
    let mut previous = None;
    for iteration in 1.. {
        let labels = reference::labels(&reference::squared_distances(x, &centers));
        if previous.as_ref() == Some(&labels) {
            return (centers, labels, iteration);
        }
        for (cluster, mut center) in (0..).zip(centers.outer_iter_mut()) {
            let shares = labels.mapv(|label| f64::from(label == cluster)) * weights;
            center.assign(&(shares.dot(x) / shares.sum()));
        }
        previous = Some(labels);
    }
    unreachable!()
}

fn agrees_with_plain_lloyd(routes: &[Route]) {
    let with_zeros = Array1::from_shape_fn(600, |row| ((row + 1) % 4) as f64);
    let cases = [
        (normal::<f32>(600, 5, 0), 3, Array1::ones(600)),
        (normal::<f32>(20, 600, 1).reversed_axes() + 1e4, 12, with_zeros),
        // A grid, on which many rows are tied.
        ((normal::<f32>(600, 3, 2) * 2.0).round(), 4, Array1::ones(600)),
    ];
    for (x, k, weights) in cases {
        let (wide, start) =
            (reference::widen(x.view()), x.slice(s![..;4, ..]).slice_move(s![..k, ..]));
        let (centers, labels, iterations) = plain_lloyd(&wide, &weights, reference::widen(start));
        let squared = reference::squared_distances(&wide, &centers);
        let inertia: f64 =
            (0..600).map(|row| weights[row] * squared[[row, labels[row] as usize]]).sum();
        for route in routes {
            let params = KMeans::<f64>::params(k)
                .init(Init::Centers(reference::widen(start)))
                .tol(0.0)
                .on(&route.runtime);
            let fit = params.fit(&x, Some(weights.view())).unwrap();
            assert_eq!(fit.labels, labels, "{}", route.name);
            // A run also ends, one iteration sooner, if only rows of no weight changed their labels.
            assert!(
                fit.n_iter == iterations
                    || weights.iter().any(|&weight| weight == 0.0) && fit.n_iter + 1 == iterations
            );
            assert!((fit.inertia - inertia).abs() < 1e-10 * inertia);
            assert!((fit.model.centers() - &centers).iter().all(|error| error.abs() < 1e-9));
        }
    }
}

fn small_cases(routes: &[Route]) {
    for Route { runtime, .. } in routes {
        let x = array![[0.0_f32], [1.0], [2.0], [10.0]];
        let fit = KMeans::params(2)
            .init(Init::Centers(array![[0.0_f32], [100.0]]))
            .on(runtime)
            .fit(&x, None)
            .unwrap();
        assert_eq!(
            (fit.model.centers(), fit.inertia),
            (array![[1.0], [10.0]], 2.0),
            "an empty cluster takes the farthest row"
        );
        assert_eq!(
            KMeans::<f32>::params(1).tol(0.0).on(runtime).fit(&x, None).unwrap().model.centers(),
            array![[3.25]]
        );

        let two_distinct = Array2::from_shape_fn((30, 2), |(row, _)| (row % 2) as i8);
        for init in [Init::PlusPlus, Init::Random] {
            let fit = KMeans::<f32>::params(5)
                .init(init.clone())
                .on(runtime)
                .fit(&two_distinct, None)
                .unwrap();
            assert!(
                fit.inertia == 0.0
                    && fit.model.centers().iter().all(|&value| value == 0.0 || value == 1.0)
            );
            let fit = KMeans::<f32>::params(2)
                .init(init)
                .on(runtime)
                .fit(&x, Some(array![0.0, 1.0, 1.0, 0.0].view()))
                .unwrap();
            assert_eq!(
                (fit.inertia, fit.model.centers().sum()),
                (0.0, 3.0),
                "rows of no weight are not drawn"
            );
        }
    }
}

fn the_same_bits_everywhere(routes: &[Route]) {
    let x = normal::<f32>(20_000, 30, 0);
    let fit = |runtime| {
        let fit = KMeans::<f32>::params(3).seed(7).max_iter(2).on(&runtime).fit(&x, None).unwrap();
        assert_eq!(fit.model.predict(&x).unwrap(), fit.labels);
        (fit.model.centers(), fit.labels, fit.inertia)
    };
    let expected = fit(routes::cpu()[0].runtime.clone());
    for (route, threads) in
        routes.iter().flat_map(|route| [1, 2, 7].map(|threads| (route, threads)))
    {
        assert!(
            fit(route.runtime.with_threads(threads)) == expected,
            "{}, {threads} threads",
            route.name
        );
    }
}

#[test]
fn thousands_of_centres_repeat_bit_for_bit() {
    let x = normal::<f32>(131_072, 8, 0);
    let fit = |seed| {
        KMeans::<f32>::params(4096)
            .init(Init::Random)
            .n_init(1)
            .max_iter(2)
            .seed(seed)
            .fit(&x, None)
            .unwrap()
            .model
            .centers()
    };
    assert!(fit(1) == fit(1) && fit(1) != fit(2));
}

#[test]
fn seeding_finds_every_blob_and_more_runs_never_do_worse() {
    let blobs = normal::<f64>(20, 6, 0) * 1000.0;
    let x = normal::<f64>(4000, 6, 1)
        + blobs.select(Axis(0), &Vec::from_iter((0..4000).map(|row| row % 20)));
    for seed in 0..5 {
        assert!(
            KMeans::<f64>::params(20).seed(seed).fit(&x, None).unwrap().inertia
                < 4000.0 * 6.0 * 1.05
        );
    }
    let inertia = |runs| {
        KMeans::<f64>::params(20).init(Init::Random).n_init(runs).fit(&x, None).unwrap().inertia
    };
    assert!(inertia(10) < inertia(1));
}

#[test]
fn senseless_fits_are_refused() {
    let (params, x) = (KMeans::<f64>::params, Array2::<f64>::eye(3));
    let message =
        |outcome: ferrolane::Result<ferrolane::KMeansFit<f64>>| outcome.unwrap_err().to_string();
    assert_eq!(
        message(params(8).fit(x.slice(s![..2, ..]), None)),
        "X has 2 rows, but at least n_clusters = 8 are needed"
    );
    assert!(message(params(0).fit(&x, None)).starts_with("n_clusters is 0"));
    assert!(message(params(1).fit(x.slice(s![.., ..0]), None)).starts_with("X has no features"));
    assert!(message(params(2).max_iter(0).fit(&x, None)).contains("at least 1"));
    assert!(message(params(2).tol(f64::NAN).fit(&x, None)).starts_with("tol is NaN"));
    assert!(
        message(params(2).init(Init::Centers(x.clone())).fit(&x, None))
            .contains("are 3 x 3, but 2 x 3 are needed")
    );
    assert!(message(params(2).fit(&x, Some(array![1.0, -1.0, 1.0].view()))).contains("negative"));
    assert!(message(params(2).fit(&(&x * 1e200), None)).contains("overflow"));
    assert!(
        message(params(2).fit(x.row(0).broadcast((1 << 50, 3)).unwrap(), None))
            .contains("not enough host memory")
    );
    assert_eq!(
        params(2).fit(&(1.0 / &x), None).unwrap_err(),
        Error::NotFinite { what: "X", kind: NotFinite::Infinity }
    );
}

#[test]
fn progress_is_reported_and_can_stop_a_fit() {
    let (x, params, mut iterations) = (normal::<f32>(500, 4, 0), KMeans::<f32>::params(5), 0);
    let counting = params.fit_with_progress(&x, None, |progress| {
        iterations += usize::from(matches!(progress, Progress::Iteration { .. }));
        ControlFlow::Continue(())
    });
    assert_eq!(counting.unwrap().n_iter, iterations);
    assert_eq!(
        params.fit_with_progress(&x, None, |_| ControlFlow::Break(())).unwrap_err(),
        Error::Interrupted
    );
}

#[test]
fn a_gpu_fit_keeps_to_a_limit_a_tenth_of_its_data_and_survives_a_fault() {
    let (simulator, x) = (simulator(), normal::<f32>(21_000, 128, 0));
    let runtime = runtime_on(simulator.device(), Preset::Pool, "limit=1MiB");
    let fit = |runtime| {
        KMeans::<f32>::params(2).max_iter(2).on(runtime).fit(&x, None).unwrap().model.centers()
    };
    let (on_cpu, on_auto) =
        (runtime.with_device(Device::Cpu), runtime.with_device(Device::Auto).preferring_gpu());
    assert_eq!(fit(&on_cpu), fit(&runtime));
    assert_eq!(
        last_call().map(|call| (call.method, call.route)),
        Some(("KMeans.fit", ferrolane::Route::CpuAndGpu))
    );
    assert!(simulator.peak_device_bytes() <= MIB);
    simulator.fail_named("cuLaunchKernel", 3, 1, UNKNOWN_ERROR);
    assert_eq!(fit(&on_cpu), fit(&on_auto));
    assert!(simulator.stop_failing().is_some());
}
