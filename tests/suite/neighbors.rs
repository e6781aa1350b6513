//! Neighbours, DBSCAN and silhouettes on every route, against the whole matrix of distances in `f64`.

use approx::{assert_abs_diff_eq, assert_relative_eq};
use ferrolane::alloc::Preset;
use ferrolane::ndarray::{Array1, Array2, ArrayView1, Axis, array, s};
use ferrolane::{
    Dbscan, Device, Error, Float, KNeighborsClassifier, KNeighborsRegressor, Metric,
    NearestNeighbors, NotFinite, Reason, Runtime, Silhouette, Weights, last_call,
};

use crate::support::routes::{self, Route, on_every_route, runtime_on};
use crate::support::{OUT_OF_MEMORY, UNKNOWN_ERROR, gpu, normal, reference, simulator};

on_every_route!(
    ties_go_to_the_lowest_index,
    any_offset_and_scale,
    cosines_with_rows_of_zeros,
    dbscan_is_that_of_the_textbook,
    silhouettes_are_those_of_the_textbook,
);

/// Whole numbers, whose distances are exact and often tie.
fn grid<F: Float>(rows: usize, cols: usize, seed: u64) -> Array2<F> {
    normal::<f64>(rows, cols, seed).mapv(|x| F::from_f64((2.0 * x).round()))
}

/// Tight clusters that are far apart.
fn blobs(rows: usize, cols: usize, seed: u64) -> Array2<f64> {
    let centres =
        normal::<f64>(7, cols, 99).select(Axis(0), &Vec::from_iter((0..7).cycle().take(rows)));
    centres * 40.0 + normal::<f64>(rows, cols, seed)
}

fn distances<F: Float>(x: &Array2<F>, train: &Array2<F>, metric: Metric) -> Array2<f64> {
    let (x, train): (Array2<f64>, Array2<f64>) = (x.mapv(F::into), train.mapv(F::into));
    if metric == Metric::Euclidean {
        return reference::squared_distances(&x, &train).sqrt();
    }
    let unit = |x: &Array2<f64>| {
        x / &x.pow2().sum_axis(Axis(1)).sqrt().mapv(|norm| norm.max(1e-300)).insert_axis(Axis(1))
    };
    1.0 - unit(&x).dot(&unit(&train).t())
}

/// The rows by rising distance and then index, without `own`.
fn ranked(distances: ArrayView1<f64>, own: Option<usize>) -> Vec<usize> {
    let mut rows = Vec::from_iter((0..distances.len()).filter(|&row| Some(row) != own));
    rows.sort_by(|&a, &b| distances[a].total_cmp(&distances[b]));
    rows
}

/// Asks one model about a few queries, which it scans for, and then about all, which it indexes for.
fn check<F: Float>(
    routes: &[Route],
    train: &Array2<F>,
    x: &Array2<F>,
    metric: Metric,
    count: usize,
) {
    let all = distances(x, train, metric);
    let ranks = Vec::from_iter(all.rows().into_iter().map(|row| ranked(row, None)));
    let radius = all[(0, ranks[0][count - 1])] * (1.0 + 1e-9);
    for route in routes {
        let model =
            NearestNeighbors::params().metric(metric).on(&route.runtime).fit(train).unwrap();
        for queries in [1, 5, x.nrows()] {
            let x = x.slice(s![..queries, ..]);
            let found = route.call(
                x,
                |x| model.kneighbors(x, count),
                |x| model.kneighbors_device(x, count),
            );
            let ((nearest, indices), within) =
                (found.unwrap(), model.radius_neighbors(x, radius).unwrap());
            for (query, ranks) in ranks[..queries].iter().enumerate() {
                assert_eq!(
                    indices.row(query).to_vec(),
                    ranks[..count],
                    "{}, query {query}",
                    route.name
                );
                let expected = all.row(query).select(Axis(0), &ranks[..count]);
                assert_relative_eq!(
                    nearest.row(query),
                    expected,
                    max_relative = 1e-9,
                    epsilon = 1e-15
                );
                let reached = ranks.partition_point(|&row| all[(query, row)] <= radius);
                assert_eq!(
                    within.indices[within.pointers[query]..within.pointers[query + 1]],
                    ranks[..reached]
                );
            }
        }
    }
}

/// Asks about each training row. `all` has their distances.
fn check_among_themselves(
    routes: &[Route],
    train: &Array2<f64>,
    metric: Metric,
    all: &Array2<f64>,
    (count, radius): (usize, f64),
) {
    let ranks = Vec::from_iter((0..all.nrows()).map(|row| ranked(all.row(row), Some(row))));
    for route in routes {
        let model =
            NearestNeighbors::params().metric(metric).on(&route.runtime).fit(train).unwrap();
        let nearest = model.kneighbors_of_training_rows(count).unwrap().1;
        let within = model.radius_neighbors_of_training_rows(radius).unwrap();
        for (row, ranks) in ranks.iter().enumerate() {
            assert_eq!(nearest.row(row).to_vec(), ranks[..count], "{}, row {row}", route.name);
            let reached = ranks.partition_point(|&other| all[(row, other)] <= radius);
            assert_eq!(
                within.indices[within.pointers[row]..within.pointers[row + 1]],
                ranks[..reached]
            );
        }
    }
}

fn ties_go_to_the_lowest_index(routes: &[Route]) {
    for (rows, cols, count) in
        [(1, 1, 1), (33, 3, 33), (700, 2, 90), (900, 15, 4), (20, 16, 3), (500, 70, 9)]
    {
        check::<f32>(routes, &grid(rows, cols, 0), &grid(140, cols, 1), Metric::Euclidean, count);
    }
    let train = grid::<f64>(300, 17, 2).mapv(|x| (x / 4.0).round());
    let all = distances(&train, &train, Metric::Euclidean);
    check_among_themselves(routes, &train, Metric::Euclidean, &all, (6, 2.0));
}

fn any_offset_and_scale(routes: &[Route]) {
    for (cols, scale, offset) in
        [(3, 1.0, 3e9), (24, 1.0, 3e9), (24, 1e-120, 0.0), (24, 1e140, 0.0)]
    {
        let (mut train, mut x) =
            (blobs(400, cols, 0) * scale + offset, blobs(130, cols, 1) * scale + offset);
        // These are far outside half precision, in the frame of the other rows.
        (train[(7, 0)], x[(3, 1)]) = (1e7 * scale, -1e6 * scale);
        check(routes, &train, &x, Metric::Euclidean, 5);
    }
}

fn cosines_with_rows_of_zeros(routes: &[Route]) {
    for cols in [4, 40] {
        let (mut train, mut x) = (normal::<f32>(300, cols, 0), normal::<f32>(130, cols, 1));
        train.slice_mut(s![..;50, ..]).fill(0.0);
        x.row_mut(2).fill(0.0);
        for count in [3, 200] {
            check(routes, &train, &x, Metric::Cosine, count);
        }
    }
}

/// Enough rows for several shards, of which one cell is a single row over and over.
fn many_shards(routes: &[Route]) {
    for cols in [3, 20, 130] {
        let mut train = blobs(30_000, cols, 0).mapv(|x| x as f32);
        let repeated = train.row(5).to_owned();
        train.slice_mut(s![..;3, ..]).assign(&repeated);
        let mut x = blobs(200, cols, 1).mapv(|x| x as f32);
        x.row_mut(1).assign(&repeated);
        check(routes, &train, &x, Metric::Euclidean, 12);
    }
    check(routes, &normal::<f32>(20_000, 14, 0), &normal(150, 14, 1), Metric::Euclidean, 3);
    check(routes, &normal::<f64>(9000, 300, 0), &normal(150, 300, 1), Metric::Cosine, 40);
}

#[test]
fn many_shards_on_the_cpu() {
    many_shards(&routes::cpu()[..1]);
}

#[test]
#[ignore = "needs a GPU"]
fn many_shards_on_a_gpu() {
    many_shards(&routes::on_card(&gpu(), &[Preset::Pool])[..1]);
    let x = blobs(40_000, 17, 0);
    let on = |runtime: &Runtime| Dbscan::new(3.4, 6).on(runtime).fit(&x, None).unwrap();
    let expected = on(&routes::cpu()[0].runtime);
    assert!(expected.labels.contains(&6) && expected.labels.contains(&-1));
    assert_eq!(on(&runtime_on(&gpu(), Preset::Pool, "")), expected);
}

/// Grows one cluster at a time, from the first core row that has none.
fn textbook_dbscan(
    all: &Array2<f64>,
    weights: &Array1<f64>,
    eps: f64,
    least: f64,
) -> (Vec<isize>, Vec<bool>) {
    let near = |row: usize| {
        (0..all.nrows()).filter(move |&other| other == row || all[(row, other)] <= eps)
    };
    let is_core = Vec::from_iter(
        (0..all.nrows()).map(|row| near(row).map(|other| weights[other]).sum::<f64>() >= least),
    );
    let (mut labels, mut cluster) = (vec![-1; all.nrows()], 0);
    for first in (0..all.nrows()).filter(|&row| is_core[row]) {
        let mut stack = Vec::from_iter((labels[first] < 0).then_some(first));
        let is_new = !stack.is_empty();
        while let Some(row) = stack.pop() {
            if labels[row] < 0 {
                labels[row] = cluster;
                stack.extend(near(row).filter(|_| is_core[row]));
            }
        }
        cluster += isize::from(is_new);
    }
    (labels, is_core)
}

fn dbscan_is_that_of_the_textbook(routes: &[Route]) {
    let cases = [
        (grid(400, 4, 0), Metric::Euclidean, 1.0),
        (blobs(60, 2, 0), Metric::Euclidean, 1.3),
        (blobs(400, 20, 0), Metric::Euclidean, 4.6),
        (blobs(400, 20, 0), Metric::Euclidean, 1e9),
        (normal(300, 5, 0), Metric::Cosine, 0.07),
    ];
    for (x, metric, eps) in cases {
        let all = distances(&x, &x, metric);
        let signed = grid::<f64>(x.nrows(), 1, 3).remove_axis(Axis(1)) / 2.0 + 1.0;
        for weights in [None, Some(signed.abs()), Some(signed)] {
            let each = weights.clone().unwrap_or_else(|| Array1::ones(x.nrows()));
            let expected = textbook_dbscan(&all, &each, eps, 4.0);
            assert!(expected.0.contains(&0));
            for route in routes {
                let (model, weights) = (
                    Dbscan::new(eps, 4).metric(metric).on(&route.runtime),
                    weights.as_ref().map(|each| each.view()),
                );
                let fit = route
                    .call(x.view(), |x| model.fit(x, weights), |x| model.fit_device(x, weights))
                    .unwrap();
                assert_eq!((fit.labels, fit.is_core), expected, "{}", route.name);
            }
        }
    }
}

/// Wide rows with no clusters, which the CPU searches by measuring each pair once. They make an odd and an even
/// number of panels, and the last is short.
#[test]
fn wide_rows_among_themselves() {
    let mut repeated = grid::<f64>(2101, 203, 0).mapv(|x| (x / 4.0).round());
    let first = repeated.row(0).to_owned();
    repeated.slice_mut(s![..;97, ..]).assign(&first);
    let mut zeros = normal::<f64>(2310, 530, 1);
    zeros.slice_mut(s![..;300, ..]).fill(0.0);
    // No frame holds this row with the others, so the shards take over.
    let mut outlier = normal::<f64>(2050, 203, 2);
    outlier[(1001, 7)] = 1e30;
    let cases = [
        (repeated, Metric::Euclidean),
        (zeros, Metric::Cosine),
        (normal(2050, 203, 3) * 1e-100 + 3e-92, Metric::Euclidean),
        (outlier, Metric::Euclidean),
    ];
    let routes = routes::cpu();
    for (x, metric) in cases {
        let all = distances(&x, &x, metric);
        // About half of the rows have three others within this.
        let third = |row: usize| all[(row, ranked(all.row(row), Some(row))[2])];
        let mut thirds = Vec::from_iter((1..100).map(third));
        let radius = *thirds.select_nth_unstable_by(50, f64::total_cmp).1 * (1.0 + 1e-9);
        check_among_themselves(&routes, &x, metric, &all, (3, radius));

        let weights = grid::<f64>(x.nrows(), 1, 3).remove_axis(Axis(1)) / 4.0 + 1.0;
        let expected = textbook_dbscan(&all, &weights, radius, 4.0);
        assert!(expected.0.contains(&0) && expected.0.contains(&-1));
        for route in &routes {
            let model = Dbscan::new(radius, 4).metric(metric).on(&route.runtime);
            let fit = model.fit(&x, Some(weights.view())).unwrap();
            assert_eq!((fit.labels, fit.is_core), expected, "{}", route.name);
        }
    }
}

fn check_silhouettes<F: Float>(routes: &[Route], x: &Array2<F>, clusters: usize, tolerance: f64) {
    // The last row is a cluster of its own.
    let labels =
        Vec::from_iter((1..x.nrows()).map(|row| (row * row % clusters) as i32).chain([-1]));
    for metric in [Metric::Euclidean, Metric::Cosine] {
        let all = distances(x, x, metric);
        let mean = |row: usize, label: i32| {
            let others = (0..labels.len()).filter(|&other| other != row && labels[other] == label);
            others.clone().map(|other| all[(row, other)]).sum::<f64>() / others.count() as f64
        };
        let expected = Array1::from_iter((0..labels.len()).map(|row| {
            let others = (-1..clusters as i32).filter(|&label| label != labels[row]);
            let (own, nearest) = (
                mean(row, labels[row]),
                others.map(|label| mean(row, label)).fold(f64::INFINITY, f64::min),
            );
            if own.is_nan() { 0.0 } else { (nearest - own) / own.max(nearest) }
        }));
        for route in routes {
            let found = Silhouette::new(metric).on(&route.runtime).samples(x, &labels).unwrap();
            assert_abs_diff_eq!(found, expected, epsilon = tolerance);
        }
    }
}

fn silhouettes_are_those_of_the_textbook(routes: &[Route]) {
    for (rows, cols, clusters) in [(4, 2, 2), (64, 3, 5), (333, 33, 3), (200, 7, 97)] {
        let mut x = blobs(rows, cols, 0);
        x.row_mut(1).fill(0.0);
        check_silhouettes(routes, &(&x * 1e-100), clusters, 1e-12);
        check_silhouettes(routes, &x.mapv(|x| (x * 1e30) as f32), clusters, 1e-6);
    }
}

pub fn call_each_kernel<F: Float>(route: &Route) {
    let routes = std::slice::from_ref(route);
    check::<F>(routes, &grid(270, 70, 0), &grid(130, 70, 1), Metric::Euclidean, 3);
    check_silhouettes(routes, &normal::<F>(70, 3, 0), 3, 1e-6);
}

#[test]
#[ignore = "needs a GPU"]
fn every_kernel() {
    let routes = routes::on_card(&gpu(), &[Preset::Pool]);
    call_each_kernel::<f32>(&routes[0]);
    call_each_kernel::<f64>(&routes[0]);
}

#[test]
fn votes_and_means() {
    let model = NearestNeighbors::params().fit(&array![[0.0], [0.1], [0.2], [3.0]]).unwrap();
    let classifier = |count, weights| {
        KNeighborsClassifier::new(model.clone(), &["z", "a", "a", "z"], count, weights).unwrap()
    };
    assert_eq!(
        classifier(3, Weights::Distance).predict_proba(&array![[0.0]]),
        Ok(array![[0.0, 1.0]])
    );
    assert_eq!(classifier(4, Weights::Uniform).predict(&array![[9.0]]), Ok(array!["a"]));
    let regressor =
        KNeighborsRegressor::new(model, &[1.0, 2.0, 4.0, 8.0], 2, Weights::Distance).unwrap();
    assert_relative_eq!(regressor.predict(&array![[2.3]]).unwrap(), array![7.0], epsilon = 1e-12);
}

#[test]
fn bad_input_is_refused() {
    let (x, nan) =
        (array![[0.0], [1.0], [5.0]], Error::NotFinite { what: "X", kind: NotFinite::Nan });
    let model = NearestNeighbors::params().fit(&x).unwrap();
    assert_eq!(model.kneighbors(&array![[f64::NAN]], 1), Err(nan));
    assert_eq!(
        model.kneighbors(&array![[1, 2]], 1),
        Err(Error::FeatureMismatch { found: 2, expected: 1 })
    );
    let problems = [
        (model.kneighbors(&x, 4).err(), "from 1 to 3"),
        (model.kneighbors_of_training_rows(3).err(), "from 1 to 2"),
        (model.radius_neighbors(&x, -1.0).err(), "must not be negative"),
        (Dbscan::new(f64::NAN, 1).fit(&x, None).err(), "must be above 0"),
        (Silhouette::default().score(&x, &[1, 2, 3]).err(), "from 2 clusters"),
        (KNeighborsRegressor::new(model, &[1.0], 1, Weights::Uniform).err(), "y has 1 rows"),
    ];
    for (error, words) in problems {
        assert!(error.unwrap().to_string().contains(words), "{words}");
    }
}

fn one_of_each(runtime: &Runtime, rows: usize) -> impl PartialEq + std::fmt::Debug + use<> {
    let x = grid::<f32>(rows, 3, 0);
    let model = NearestNeighbors::params().on(runtime).fit(&x).unwrap();
    let labels = Dbscan::new(1.5, 3).on(runtime).fit(&x, None).unwrap().labels;
    let score = Silhouette::default().on(runtime).score(&x, &labels).unwrap();
    (score, labels, model.radius_neighbors(&x, 1.0).unwrap(), model.kneighbors(&x, 2).unwrap())
}

fn streamed_on(card: &ferrolane::alloc::Device) {
    let (train, x) = (blobs(26_000, 12, 0), blobs(3, 12, 1));
    let runtime = runtime_on(card, Preset::Pool, "limit=5MiB");
    for metric in [Metric::Euclidean, Metric::Cosine] {
        let model = NearestNeighbors::params().metric(metric).on(&runtime).fit(&train).unwrap();
        let found = model.kneighbors(&x, 4).unwrap().1;
        assert_eq!(last_call().unwrap().route, ferrolane::Route::Gpu);
        for (found, all) in found.rows().into_iter().zip(distances(&x, &train, metric).rows()) {
            assert_eq!(found.to_vec(), ranked(all, None)[..4]);
        }
    }
}

#[test]
fn rows_that_do_not_fit_are_streamed_on_the_simulator() {
    let simulator = simulator();
    streamed_on(simulator.device());
    simulator.assert_clean();
}

#[test]
#[ignore = "needs a GPU"]
fn rows_that_do_not_fit_are_streamed_on_a_gpu() {
    streamed_on(&gpu());
}

#[test]
fn a_gpu_with_no_room_for_one_shard_leaves_the_search_to_the_cpu() {
    let simulator = simulator();
    let runtime = runtime_on(simulator.device(), Preset::Pool, "limit=1MiB");
    let x = normal::<f32>(9000, 40, 0);
    let model = NearestNeighbors::params().on(&runtime).fit(&x).unwrap();
    assert_eq!(model.kneighbors(x.slice(s![7..9, ..]), 1).unwrap().1, array![[7], [8]]);
    assert!(matches!(last_call().unwrap().reason, Reason::GpuFailed(_)));
}

#[test]
fn any_driver_call_may_fail_under_auto() {
    let expected = one_of_each(&routes::cpu()[0].runtime, 40);
    for code in [UNKNOWN_ERROR, OUT_OF_MEMORY] {
        for call in 0.. {
            let simulator = simulator();
            let runtime = runtime_on(simulator.device(), Preset::Pool, "");
            simulator.fail_call(call, code);
            let found = one_of_each(&runtime.with_device(Device::Auto).preferring_gpu(), 40);
            assert_eq!(found, expected, "call {call}");
            let failed = simulator.stop_failing();
            drop(runtime);
            simulator.assert_clean();
            if failed.is_none() {
                assert!(call > 100);
                break;
            }
        }
    }
}
