//! Sizes at and beside every tile and chunk, and sizes that need 64-bit indices.

use ferrolane::alloc::{Preset, Stream};
use ferrolane::ndarray::{Array1, Array2, ShapeBuilder, s};
use ferrolane::{DeviceView, KMeans, LinearRegression};

use crate::support::routes::{self, Route, check_kmeans, check_linear, on_every_route, runtime_on};
use crate::support::{MIB, gpu, normal, simulator};

on_every_route!(
    features_and_centres,
    one_target_of_many_widths,
    rows_beside_each_tile,
    thin_rows_beside_each_tile,
    many_chunks,
    any_thread_count
);

fn features_and_centres(routes: &[Route]) {
    let shapes = [1, 3, 4, 5, 9, 16, 17, 32, 67, 129]
        .into_iter()
        .flat_map(|d| [1, 2, 8, 9, 33, 97, 129].map(|k| (d, k)));
    for (d, k) in shapes.chain([(5000, 1), (5000, 33), (40_000, 2), (3, 20_000)]) {
        let (x, vectors) = (normal::<f32>(53, d, 0), normal::<f32>(k, d, 1));
        check_kmeans(routes, x.view(), vectors.view());
        check_linear(routes, x.view(), vectors.view());
        let (x, vectors) = (normal::<f64>(d, 53, 0).reversed_axes(), normal::<f64>(k, d, 1));
        check_kmeans(routes, x.view(), vectors.view());
        check_linear(routes, x.view(), vectors.view());
    }
}

/// On a GPU, the width decides the kernel, and how many threads share a row.
fn one_target_of_many_widths(routes: &[Route]) {
    for d in (1..=72).chain([100, 127, 128, 136, 144, 256, 272, 512, 1023]) {
        check_linear(routes, normal::<f32>(133, d, 0).view(), normal::<f32>(1, d, 1).view());
        check_linear(routes, normal::<f64>(133, d, 0).view(), normal::<f64>(1, d, 1).view());
    }
}

fn rows_beside_each_tile(routes: &[Route]) {
    let (by_row, by_column) =
        (normal::<f32>(4097, 20, 0), normal::<f32>(20, 4097, 0).reversed_axes());
    for rows in [2, 4, 8, 12, 16, 24, 32, 48, 128, 256, 2048, 4096]
        .into_iter()
        .flat_map(|tile| [tile - 1, tile, tile + 1])
    {
        for (x, k) in
            [(&by_row, 1), (&by_column, 1), (&by_row, 7), (&by_column, 30), (&by_row, 100)]
        {
            let (x, vectors) = (x.slice(s![..rows, ..]), normal::<f32>(k, 20, 1));
            if rows * k < 50_000 {
                check_kmeans(routes, x, vectors.view());
                check_linear(routes, x, vectors.view());
            }
        }
    }
}

fn thin_rows_beside_each_tile(routes: &[Route]) {
    for (d, tile) in [(3, 1024), (4, 1024), (6, 512), (16, 512), (70, 512)] {
        for rows in [tile - 1, tile, tile + 1] {
            for x in [normal::<f32>(rows, d, 0), normal::<f32>(d, rows, 0).reversed_axes()] {
                check_kmeans(routes, x.view(), normal::<f32>(8, d, 1).view());
                check_linear(routes, x.view(), normal::<f32>(1 + rows % 2, d, 1).view());
                check_linear(routes, x.view(), normal::<f64>(2 - rows % 2, d, 1).view());
            }
        }
        check_kmeans(routes, normal::<f64>(tile + 1, d, 0).view(), normal::<f64>(5, d, 1).view());
    }
}

fn many_chunks(routes: &[Route]) {
    // A staged chunk of 2 MiB has 4,063 such rows, and four lanes take the first four.
    let (by_row, by_column) =
        (normal::<f32>(40_000, 128, 0), normal::<f32>(128, 20_000, 0).reversed_axes());
    let views =
        [4 * 4063 - 1, 4 * 4063, 4 * 4063 + 1, 40_000].map(|rows| by_row.slice(s![..rows, ..]));
    for x in views.into_iter().chain([by_column.view()]) {
        check_kmeans(routes, x, normal::<f32>(2, 128, 1).view());
        check_linear(routes, x, normal::<f32>(1, 128, 1).view());
    }
    check_kmeans(routes, by_row.view(), normal::<f64>(2, 128, 1).view());
}

fn any_thread_count(routes: &[Route]) {
    let vectors = normal::<f32>(3, 33, 1);
    let kmeans = KMeans::from_centers(&vectors).unwrap();
    let linear =
        LinearRegression::from_coefs(vectors.slice(s![..1, ..]), &Array1::ones(1)).unwrap();
    for x in [normal::<f32>(47_617, 33, 0), normal::<f32>(33, 3 * 15_416 + 1, 0).reversed_axes()] {
        for route in routes {
            let results = [1, 2, 7].map(|threads| {
                let route = Route {
                    name: String::new(),
                    runtime: route.runtime.with_threads(threads),
                    ..*route
                };
                (
                    route.linear(&linear, x.view()),
                    route.transform(&kmeans, x.view()),
                    route.score(&kmeans, x.view(), None),
                )
            });
            assert!(
                results[0].0.is_ok() && results[0] == results[1] && results[0] == results[2],
                "{}",
                route.name
            );
        }
    }
}

const HUGE: (usize, usize) = ((1 << 21) + 1, 1024);

fn models_that_see_the_last_column() -> (LinearRegression<f32>, KMeans<f32>) {
    let centers =
        Array2::from_shape_fn(
            (2, HUGE.1),
            |(c, j)| if j == HUGE.1 - 1 { 7.0 * c as f32 } else { 0.0 },
        );
    (
        LinearRegression::from_coef(centers.row(1), 0.0).unwrap(),
        KMeans::from_centers(&centers).unwrap(),
    )
}

/// Pages of zeros that are only read take no memory.
fn check_past_two_to_the_31(route: &Route) {
    let (linear, kmeans) = models_that_see_the_last_column();
    for by_column in [false, true] {
        let mut x = Array2::<f32>::zeros(HUGE.set_f(by_column));
        x[[HUGE.0 - 1, HUGE.1 - 1]] = 7.0;
        let (y, labels) = (
            linear.on(&route.runtime).predict(&x).unwrap(),
            kmeans.on(&route.runtime).predict(&x).unwrap(),
        );
        assert_eq!((y[HUGE.0 - 1], y.sum(), labels[HUGE.0 - 1], labels.sum()), (49.0, 49.0, 1, 1));
    }
}

#[test]
fn past_two_to_the_31_elements_on_the_cpu() {
    routes::cpu().iter().for_each(check_past_two_to_the_31);
}

#[test]
#[ignore = "needs a GPU"]
fn past_two_to_the_31_elements_on_the_gpu() {
    let route = routes::on_card(&gpu(), &[Preset::Pool]).remove(0);
    check_past_two_to_the_31(&route);

    let (allocator, stream) = (route.runtime.start_gpu().unwrap(), Stream::new(&gpu()).unwrap());
    let mut data = allocator.buffer::<f32>(HUGE.0 * HUGE.1, &stream).unwrap();
    data.fill_bytes(0).unwrap();
    data.copy_from_device_at(data.len() - 1, allocator.upload(&[7.0], &stream).unwrap().as_slice())
        .unwrap();
    let (linear, kmeans) = models_that_see_the_last_column();
    for view in [DeviceView::row_major, DeviceView::column_major] {
        let x = view(data.as_slice(), HUGE).unwrap();
        let y =
            Array1::from(linear.on(&route.runtime).predict_device(&x).unwrap().to_vec().unwrap());
        let labels =
            Array1::from(kmeans.on(&route.runtime).predict_device(&x).unwrap().to_vec().unwrap());
        assert_eq!((y[HUGE.0 - 1], y.sum(), labels[HUGE.0 - 1], labels.sum()), (49.0, 49.0, 1, 1));
    }
}

#[test]
fn gpu_memory_does_not_grow_with_the_rows() {
    let (row, model) =
        (normal::<f32>(1, 256, 0), KMeans::from_centers(&normal::<f32>(2, 256, 1)).unwrap());
    let peaks = [20_000, 200_000].map(|rows| {
        let simulator = simulator();
        let runtime = runtime_on(simulator.device(), Preset::Pool, "");
        model.on(&runtime).predict(row.broadcast((rows, 256)).unwrap()).unwrap();
        (simulator.peak_device_bytes(), simulator.pinned_bytes())
    });
    assert!(peaks[0] == peaks[1] && peaks[0].0 <= 32 * MIB && peaks[0].1 <= 16 * MIB, "{peaks:?}");
}

/// Each kernel and each path within it, in few enough launches for the race detector.
#[test]
#[ignore = "needs a GPU"]
fn every_kernel() {
    fn check<F: ferrolane::Float>(routes: &[Route]) {
        let grid =
            |rows, cols, seed| normal::<f64>(rows, cols, seed).mapv(|x| F::from_f64(x.round()));
        for (rows, d, k) in [
            (5, 3, 40),
            (140, 4, 1),
            (1100, 3, 3),
            (140, 6, 3),
            (140, 37, 1),
            (140, 70, 1),
            (140, 37, 8),
            (270, 19, 40),
            (140, 19, 130),
            (140, 20, 40),
            (20, 580, 33),
            (140, 5, 130),
        ] {
            for x in [grid(rows, d, 0), grid(d, rows, 0).reversed_axes()] {
                check_kmeans(routes, x.view(), grid(k, d, 1).view());
                check_linear(routes, x.view(), grid(k, d, 1).view());
            }
        }
        for (d, k) in [(20, 200), (260, 70), (260, 400)] {
            let apart = |(i, j): (usize, usize)| if i % 5 == j % 5 { 50.0 } else { 0.0 };
            let clustered = |rows, seed| {
                let noise = normal::<f64>(rows, d, seed);
                Array2::from_shape_fn((rows, d), |index| {
                    F::from_f64(noise[index].round() + apart(index))
                })
            };
            let (x, model) = (clustered(140, 0), super::search::seasoned(&clustered(k, 1)));
            for route in routes {
                assert_eq!(
                    route.labels(&model, x.view()),
                    routes::cpu()[0].labels(&model, x.view())
                );
            }
        }
        crate::fit::seeding::call_each_kernel::<F>(&routes[0]);
        crate::fit::transformers::call_each_kernel::<F>(&routes[0]);
        let x = grid(2100, 5, 0);
        for k in [2, 48] {
            let params = KMeans::<F>::params(k).init(ferrolane::Init::Random).n_init(1).max_iter(1);
            let clusters = routes[0].fit_kmeans(params, x.view(), None).unwrap();
            assert_eq!(clusters.model.predict(&x).unwrap(), clusters.labels);
        }
        let identity = routes[0]
            .fit_linear(LinearRegression::<f32>::params(), x.view(), x.view(), None)
            .unwrap();
        assert_eq!(identity.model.coef().diag().to_vec(), [1.0; 5]);
        check_linear(
            routes,
            normal::<f64>(99, 5, 0).mapv(|x| x as i8).view(),
            grid(1, 5, 1).view(),
        );
    }
    let routes =
        &[routes::on_card(&gpu(), &[Preset::Cuda]).remove(1), routes::on_older_gpus().remove(0)];
    check::<f32>(routes);
    check::<f64>(routes);
}
