//! KMeans fits, against a plain Lloyd's algorithm.

use std::ops::ControlFlow;

use approx::assert_abs_diff_eq;
use ferrolane::alloc::Preset;
use ferrolane::ndarray::{Array1, Array2, Axis, array, s};
use ferrolane::{Error, Init, KMeans, NotFinite, Progress};

use crate::support::routes::{self, Route, on_every_route};
use crate::support::{blobs, gpu, normal, reference};

on_every_route!(
    agrees_with_plain_lloyd,
    skipping_settled_rows_changes_no_label,
    small_cases,
    the_same_bits_at_any_thread_count,
    seeding_picks_the_same_rows
);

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
        (normal::<f32>(600, 131, 3), 2, Array1::ones(600)),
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
            let params =
                KMeans::<f64>::params(k).init(Init::Centers(reference::widen(start))).tol(0.0);
            let fit = route.fit_kmeans(params, x.view(), Some(weights.view())).unwrap();
            assert_eq!(fit.labels, labels, "{}", route.name);
            // A run also ends, one iteration sooner, if only rows of no weight changed their labels.
            assert!(
                fit.n_iter == iterations
                    || weights.iter().any(|&weight| weight == 0.0) && fit.n_iter + 1 == iterations
            );
            assert_abs_diff_eq!(fit.inertia, inertia, epsilon = 1e-10 * inertia);
            assert_abs_diff_eq!(fit.model.centers(), centers, epsilon = 1e-9);
        }
    }
}

/// Each case has enough rows for distance bounds, and takes many iterations.
fn skipping_settled_rows_changes_no_label(routes: &[Route]) {
    fn check<F: ferrolane::Float>(routes: &[Route], x: Array2<F>, k: usize, weights: Array1<f64>) {
        let wide = reference::widen(x.view());
        let start = wide.slice(s![..k, ..]).to_owned();
        let (centers, labels, iterations) = plain_lloyd(&wide, &weights, start.clone());
        assert!(iterations > 5);
        for route in routes {
            let params = KMeans::<f64>::params(k).init(Init::Centers(start.clone())).tol(0.0);
            let fit = route.fit_kmeans(params, x.view(), Some(weights.view())).unwrap();
            assert!(fit.labels == labels, "{:?} on {}", x.dim(), route.name);
            assert_eq!(fit.n_iter, iterations);
            approx::assert_relative_eq!(
                fit.model.centers(),
                centers,
                epsilon = 1e-12,
                max_relative = 1e-12
            );
        }
    }
    let uneven = Array1::from_shape_fn(1500, |row| 10_f64.powi(row as i32 % 7 - 3));
    check(routes, normal::<f64>(3000, 2, 0), 6, Array1::ones(3000));
    check(routes, normal::<f64>(9, 1500, 1).reversed_axes() + 1e7, 5, uneven);
    check(routes, blobs::<f32>(2500, 24, 7), 50, Array1::ones(2500));
    check(routes, normal::<f32>(1200, 70, 2) + 300.0, 3, Array1::ones(1200));
    // On a grid, many rows are tied.
    check(routes, (normal::<f32>(2000, 3, 3) * 4.0).round(), 8, Array1::ones(2000));
}

fn small_cases(routes: &[Route]) {
    let (params, x) = (KMeans::<f32>::params, array![[0.0_f32], [1.0], [2.0], [10.0]]);
    for route in routes {
        let fit = route
            .fit_kmeans(params(2).init(Init::Centers(array![[0.0], [100.0]])), x.view(), None)
            .unwrap();
        let found = (fit.model.centers(), fit.inertia);
        assert_eq!(found, (array![[1.0], [10.0]], 2.0), "an empty cluster takes the farthest row");
        assert_eq!(
            route.fit_kmeans(params(1).tol(0.0), x.view(), None).unwrap().model.centers(),
            array![[3.25]]
        );
        let not_finite = route.fit_kmeans(params(2), (1.0 / &x).view(), None).unwrap_err();
        assert_eq!(not_finite, Error::NotFinite { what: "X", kind: NotFinite::Infinity });

        let two_distinct = Array2::from_shape_fn((30, 2), |(row, _)| (row % 2) as i8);
        for init in [Init::PlusPlus, Init::Random] {
            let fit =
                route.fit_kmeans(params(5).init(init.clone()), two_distinct.view(), None).unwrap();
            assert!(
                fit.inertia == 0.0
                    && fit.model.centers().iter().all(|&value| value == 0.0 || value == 1.0)
            );
            let fit = route
                .fit_kmeans(params(2).init(init), x.view(), Some(array![0.0, 1.0, 1.0, 0.0].view()))
                .unwrap();
            assert_eq!(
                (fit.inertia, fit.model.centers().sum()),
                (0.0, 3.0),
                "rows of no weight are not drawn"
            );
        }
    }
}

fn the_same_bits_at_any_thread_count(routes: &[Route]) {
    let x = normal::<f64>(20_000, 30, 0);
    for route in routes {
        let [one, two, seven] = [1, 2, 7].map(|threads| {
            let params = KMeans::<f64>::params(3).seed(7).max_iter(6);
            let fit = route.with_threads(threads).fit_kmeans(params, x.view(), None).unwrap();
            assert_eq!(fit.model.predict(&x).unwrap(), fit.labels);
            (fit.model.centers(), fit.labels, fit.inertia)
        });
        assert!(one == two && two == seven, "{}", route.name);
    }
}

fn seeding_picks_the_same_rows(routes: &[Route]) {
    fn check<F: ferrolane::Float>(routes: &[Route], weights: Option<Array1<f64>>) {
        let (x, weights) =
            (normal::<F>(9000, 5, 0), weights.as_ref().map(|weights| weights.view()));
        let fit = |route: &Route| {
            route.fit_kmeans(KMeans::<f64>::params(9).max_iter(1), x.view(), weights).unwrap()
        };
        let expected = fit(&routes::cpu()[0]);
        for (route, found) in routes.iter().map(|route| (route, fit(route))) {
            assert!(found.labels == expected.labels, "{}", route.name);
            assert_abs_diff_eq!(found.inertia / expected.inertia, 1.0, epsilon = 1e-13);
        }
    }
    check::<f32>(routes, None);
    check::<f64>(routes, Some(Array1::from_shape_fn(9000, |row| (row % 5) as f64)));
}

/// With many clusters the GPU sorts the labels. Some clusters here fill whole tiles, and others miss them.
#[test]
#[ignore = "needs a GPU"]
fn many_uneven_clusters_have_the_means_of_the_cpu() {
    for (rows, features, k) in [(300_001, 3, 60), (150_000, 300, 3000), (4096, 5, 48)] {
        let mut x = (normal::<f32>(rows, features, 0) * 9.0).round();
        x.slice_mut(s![rows / 3..rows / 2, ..]).fill(100.0);
        let weights = Array1::from_shape_fn(rows, |row| (1 + row % 3) as f64);
        let fit = |route: &Route| {
            let params = KMeans::<f64>::params(k).max_iter(3);
            let fit = route.fit_kmeans(params, x.view(), Some(weights.view())).unwrap();
            (fit.model.centers(), fit.labels, fit.n_iter)
        };
        let on_gpu = &routes::on_card(&gpu(), &[Preset::Pool])[0];
        assert!(fit(on_gpu) == fit(&routes::cpu()[0]), "{rows} x {features}, k = {k}");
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
    let centres = normal::<f64>(20, 6, 0) * 1000.0;
    let x = normal::<f64>(4000, 6, 1)
        + centres.select(Axis(0), &Vec::from_iter((0..4000).map(|row| row % 20)));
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
fn a_random_start_takes_only_rows_of_positive_weight() {
    let x = array![[100.0], [200.0], [1.0], [2.0]];
    let fit = |k, weights: [f64; 4]| {
        let params = KMeans::<f64>::params(k).init(Init::Random).max_iter(1);
        params.fit(&x, Some(weights[..].into()))
    };
    assert_eq!(
        fit(3, [0.0, -0.0, 1.0, 1.0]).unwrap_err().to_string(),
        "X has 2 rows of positive weight, but a random start needs n_clusters = 3"
    );
    for tiny in [1.0, 5e-324] {
        assert_eq!(fit(2, [0.0, -0.0, tiny, tiny]).unwrap().model.centers().sum(), 3.0);
    }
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
}

#[test]
fn progress_is_reported_and_can_stop_a_fit() {
    let (x, params, mut iterations) = (normal::<f32>(500, 4, 0), KMeans::<f32>::params(5), 0);
    let mut seeded = Vec::new();
    let counting = params.fit_with_progress(&x, None, |progress| {
        iterations += usize::from(matches!(progress, Progress::Iteration { .. }));
        if let Progress::Seeded { centers, total, .. } = progress {
            seeded.push((centers, total));
        }
        ControlFlow::Continue(())
    });
    assert_eq!(counting.unwrap().n_iter, iterations);
    assert_eq!(seeded, [(1, 5), (2, 5), (3, 5), (4, 5), (5, 5)]);
    assert_eq!(
        params.fit_with_progress(&x, None, |_| ControlFlow::Break(())).unwrap_err(),
        Error::Interrupted
    );
}
