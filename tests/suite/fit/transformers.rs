//! The scalers, Normalizer and PCA, on every route and layout, against plain `f64` loops.

use approx::assert_relative_eq;
use ferrolane::internal::{self, Cancellation, ResultSink};
use ferrolane::ndarray::{Array1, Array2, ArrayView2, Axis, ShapeBuilder, array, s};
use ferrolane::{
    Element, Error, Float, MaxAbsScaler, MinMaxScaler, Norm, Normalizer, NotFinite, Pca, Promoted,
    Result, Runtime, StandardScaler,
};
use ferrolane_kernels::ops::pca::Projection;
use ferrolane_kernels::{HostMatrix, Output, Precision};

use crate::support::normal;
use crate::support::routes::{Route, on_every_route};

on_every_route!(
    the_standard_scaler_centres_and_scales_whole_or_in_batches,
    the_range_scalers_reach_the_ends_of_their_ranges,
    float32_is_rounded_after_each_step,
    statistics_skip_nan_and_keep_their_digits_far_from_zero,
    rows_are_divided_by_their_norms,
    principal_components_are_orthonormal_eigenvectors_of_the_covariance,
    float32_far_from_zero_is_centred_before_any_product,
    whitening_and_signs,
    bad_input_is_refused,
);

const SHAPES: [(usize, usize); 5] = [(2, 1), (17, 3), (2500, 8), (600, 33), (140, 131)];

/// Calls a method of `owner`, or on a resident route its twin for device input.
macro_rules! either {
    ($route:ident.$how:ident, $owner:expr, $host:ident | $device:ident, $x:expr $(, $rest:expr)*) => {
        $route.$how($x.view(), |x| $owner.$host(x $(, $rest)*), |x| $owner.$device(x $(, $rest)*))
    };
}

macro_rules! fit {
    ($route:ident, $params:expr, $x:expr) => {
        either!($route.call, $params.on(&$route.runtime), fit | fit_device, $x)
    };
}

macro_rules! transform {
    ($route:ident, $model:expr, $x:expr) => {
        either!($route.map, $model, transform | transform_device, $x)
    };
}

macro_rules! inverse {
    ($route:ident, $model:expr, $x:expr) => {
        either!($route.map, $model, inverse_transform | inverse_transform_device, $x)
    };
}

fn partial_fit<X: Element>(
    route: &Route,
    scaler: &mut StandardScaler,
    x: ArrayView2<X>,
) -> Result<()> {
    let scaler = std::cell::RefCell::new(scaler);
    either!(route.call, scaler.borrow_mut(), partial_fit | partial_fit_device, x)
}

fn normalize<X: Element>(
    route: &Route,
    norm: Norm,
    x: ArrayView2<X>,
) -> Result<Array2<Promoted<f32, X>>> {
    transform!(route, Normalizer::new(norm).on(&route.runtime), x)
}

/// Launches each kernel of these estimators.
pub fn call_each_kernel<F: Float>(route: &Route) {
    let x = normal::<F>(1100, 37, 0);
    let scaler = fit!(route, StandardScaler::params(), x).unwrap();
    assert_eq!(transform!(route, scaler, x).unwrap().dim(), x.dim());
    assert_eq!(fit!(route, MaxAbsScaler::params(), x.t()).unwrap().n_features(), x.nrows());
    assert_eq!(normalize(route, Norm::L2, x.view()).unwrap().dim(), x.dim());
}

/// Calls `check` with rows of each shape and order, on each route.
fn on_every_input(routes: &[Route], check: impl Fn(&Route, ArrayView2<'_, f64>)) {
    for (rows, features) in SHAPES {
        let x = normal::<f64>(rows, features, 0) * Array1::linspace(1.0, 9.0, features) + 100.0;
        let mut by_columns = Array2::zeros((rows, features).f());
        by_columns.assign(&x);
        for route in routes {
            check(route, x.view());
            check(route, by_columns.view());
            if rows == 17 {
                check(route, x.slice(s![..;-2, ..;-1]));
            }
        }
    }
}

#[track_caller]
fn assert_near<'a>(
    found: impl IntoIterator<Item = &'a f64>,
    expected: impl IntoIterator<Item = &'a f64>,
) {
    let (found, expected) =
        (Vec::from_iter(found.into_iter().copied()), Vec::from_iter(expected.into_iter().copied()));
    assert_relative_eq!(found[..], expected[..], epsilon = 1e-10, max_relative = 1e-10);
}

fn each_lane(x: ArrayView2<'_, f64>, axis: usize, fold: fn(f64, f64) -> f64) -> Array1<f64> {
    x.map_axis(Axis(axis), |lane| lane.iter().copied().reduce(fold).unwrap())
}

fn the_standard_scaler_centres_and_scales_whole_or_in_batches(routes: &[Route]) {
    on_every_input(routes, |route, x| {
        let (mean, var) = (x.mean_axis(Axis(0)).unwrap(), x.var_axis(Axis(0), 0.0));
        let (first, rest) = x.split_at(Axis(0), 1);
        let mut in_batches = fit!(route, StandardScaler::params(), first).unwrap();
        partial_fit(route, &mut in_batches, rest).unwrap();
        for scaler in [in_batches, fit!(route, StandardScaler::params(), x).unwrap()] {
            assert_near(&scaler.mean(), &mean);
            assert_near(&scaler.var(), &var);
            let scaled = transform!(route, scaler, x).unwrap();
            assert_near(&scaled, &((&x - &mean) / var.sqrt()));
            assert_near(&inverse!(route, scaler, scaled).unwrap(), x);
        }
    });
}

fn the_range_scalers_reach_the_ends_of_their_ranges(routes: &[Route]) {
    on_every_input(routes, |route, x| {
        let (min, max) = (each_lane(x, 0, f64::min), each_lane(x, 0, f64::max));
        let params = || MinMaxScaler::params().feature_range(2.0, 4.0).clip(true);
        let scaler = fit!(route, params(), x).unwrap();
        assert_eq!((&scaler.data_min(), &scaler.data_max()), (&min, &max));
        let scaled = transform!(route, scaler, x).unwrap();
        assert_near(&scaled, &((&x - &min) / (&max - &min) * 2.0 + 2.0));
        assert_near(&inverse!(route, scaler, scaled).unwrap(), x);
        assert!(transform!(route, scaler, (&x * 9.0)).unwrap().iter().all(|&x| x == 4.0));
        let scaler = fit!(route, MaxAbsScaler::params(), (-&x)).unwrap();
        assert_eq!(
            (scaler.max_abs(), transform!(route, scaler, x).unwrap()),
            (max.clone(), &x / &max)
        );
    });
}

fn float32_is_rounded_after_each_step(routes: &[Route]) {
    let (x, round) = (normal::<f32>(300, 150, 0) + 3.0, |x: f64| f64::from(x as f32));
    let exact = x.mapv(f64::from);
    for route in routes {
        // These operands need `f64`.
        let scaler = fit!(route, StandardScaler::params(), x).unwrap();
        let (mean, deviation) = (scaler.mean(), scaler.var().sqrt());
        let scaled = transform!(route, scaler, x).unwrap().mapv(f64::from);
        assert_eq!(scaled, ((&exact - &mean).mapv(round) / &deviation).mapv(round));
        let restored = inverse!(route, scaler, x).unwrap().mapv(f64::from);
        assert_eq!(restored, ((&exact * &deviation).mapv(round) + &mean).mapv(round));
        // These are values of the input, which `f32` holds.
        let scaler = fit!(route, MaxAbsScaler::params(), x).unwrap();
        let sizes = scaler.max_abs().mapv(|size| size as f32);
        assert_eq!(transform!(route, scaler, x).unwrap(), &x / &sizes);
        assert_eq!(inverse!(route, scaler, x).unwrap(), &x * &sizes);
    }
}

fn statistics_skip_nan_and_keep_their_digits_far_from_zero(routes: &[Route]) {
    for (rows, features) in [(9, 2100), (5000, 3)] {
        let mut offsets = (normal::<f64>(rows, features, 0) * 9.0).round();
        let gaps = offsets.indexed_iter_mut().filter(|((i, j), _)| (i + j) % 5 == 0);
        gaps.for_each(|(_, x)| *x = f64::NAN);
        let weights = Array1::from_shape_fn(rows, |row| (row % 4) as f64);
        let average = |values: &Array2<f64>| {
            let present = values.mapv(|x| f64::from(!x.is_nan()));
            weights.dot(&values.mapv(|x| if x.is_nan() { 0.0 } else { x })) / weights.dot(&present)
        };
        let mean = average(&offsets);
        let (single, far) = (offsets.mapv(|x| x as f32), &offsets + 1e15);
        for route in routes {
            let scaler = fit!(route, MinMaxScaler::params(), single).unwrap();
            assert_eq!(scaler.data_min(), each_lane(offsets.view(), 0, f64::min));
            assert_eq!(scaler.data_max(), each_lane(offsets.view(), 0, f64::max));
            let scaled = transform!(route, scaler, single).unwrap();
            assert_eq!(scaled.mapv(f32::is_nan), single.mapv(f32::is_nan));

            let params = StandardScaler::params().on(&route.runtime);
            let scaler =
                either!(route.call, params, fit_weighted | fit_weighted_device, far, &weights);
            assert_near(&scaler.unwrap().var(), &average(&(&offsets - &mean).pow2()));
        }
    }
}

fn rows_are_divided_by_their_norms(routes: &[Route]) {
    on_every_input(routes, |route, x| {
        let x = &x - 100.0;
        let norms = [
            (Norm::L1, x.abs().sum_axis(Axis(1))),
            (Norm::L2, x.pow2().sum_axis(Axis(1)).sqrt()),
            (Norm::Max, each_lane(x.abs().view(), 1, f64::max)),
        ];
        for (norm, lengths) in norms {
            let found = normalize(route, norm, x.view()).unwrap();
            assert_near(&found, &(&x / &lengths.insert_axis(Axis(1))));
        }
    });
    for route in routes {
        let found = normalize(route, Norm::Max, array![[-8_i16, 2], [0, 0]].view());
        assert_eq!(found.unwrap(), array![[-1.0, 0.25], [0.0, 0.0]]);
    }
}

fn principal_components_are_orthonormal_eigenvectors_of_the_covariance(routes: &[Route]) {
    on_every_input(routes, |route, x| {
        let (rows, features) = x.dim();
        let centred = &x - &x.mean_axis(Axis(0)).unwrap();
        let covariance = centred.t().dot(&centred) / (rows - 1) as f64;
        let pca = fit!(route, Pca::<f64>::params(features), x).unwrap();
        let (components, variances) = (pca.components(), pca.explained_variance());
        assert_near(&components.dot(&components.t()), &Array2::eye(features));
        assert_near(&covariance.dot(&components.t()), &(&components.t() * &variances));
        assert!(variances.iter().is_sorted_by(|a, b| a >= b));
        assert_relative_eq!(pca.explained_variance_ratio().sum(), 1.0, epsilon = 1e-12);
        let projected = transform!(route, pca, x).unwrap();
        assert_near(&projected, &centred.dot(&components.t()));
        assert_near(&inverse!(route, pca, projected).unwrap(), x);
    });
}

fn float32_far_from_zero_is_centred_before_any_product(routes: &[Route]) {
    let x = Array2::from_shape_fn((20, 2), |(i, j)| 20_000.0 + ((i + j) % 2) as f32);
    for route in routes {
        let pca = fit!(route, Pca::<f32>::params(2), x).unwrap();
        assert_near(pca.explained_variance(), &[10.0 / 19.0, 0.0]);
        for row in transform!(route, pca, x).unwrap().rows() {
            assert_relative_eq!(
                [row[0].abs(), row[1]][..],
                [0.5_f32.sqrt(), 0.0][..],
                epsilon = 1e-6
            );
        }
    }
}

fn whitening_and_signs(routes: &[Route]) {
    let x = array![[0_i16, 0], [1, -2], [2, -4]];
    for route in routes {
        let pca = fit!(route, Pca::<f64>::params(1).whiten(true), x).unwrap();
        assert_near(pca.components(), &[-0.2_f64.sqrt(), 0.8_f64.sqrt()]);
        assert_near(&transform!(route, pca, x).unwrap(), &[1.0, 0.0, -1.0]);
        assert_near(&inverse!(route, pca, array![[-1.0]]).unwrap(), &[2.0, -4.0]);
    }
}

#[test]
fn any_op_can_write_by_columns() {
    let projection = Projection::new(vec![1.0, 0.0, 1.0, 1.0], vec![1.0, 0.0]);
    let (op, mut out) = (projection.op(Precision::Double).unwrap(), [0.0; 6]);
    let x = HostMatrix::of_rows(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 2);
    let (runtime, sink) = (Runtime::global().unwrap(), ResultSink::Columns(Output::new(&mut out)));
    internal::on_host(runtime, "", &*op, &x, sink, &Cancellation::default()).unwrap();
    assert_eq!(out, [0.0, 2.0, 4.0, 2.0, 6.0, 10.0]);
}

fn bad_input_is_refused(routes: &[Route]) {
    let x = array![[1.0_f32, f32::NAN], [3.0, 5.0], [f32::NAN, 7.0]];
    let not_finite = |kind| Some(Error::NotFinite { what: "X", kind });
    let (nan, infinity) = (not_finite(NotFinite::Nan), not_finite(NotFinite::Infinity));
    let infinite = array![[1.0_f32, f32::INFINITY], [2.0, 3.0]];
    for route in routes {
        let mut scaler = fit!(route, StandardScaler::params(), x).unwrap();
        assert_eq!(partial_fit(route, &mut scaler, infinite.view()).err(), infinity);
        let mismatch = Some(Error::FeatureMismatch { found: 1, expected: 2 });
        assert_eq!(partial_fit(route, &mut scaler, array![[1.0]].view()).err(), mismatch);
        assert_eq!(scaler.mean(), array![2.0, 6.0]);
        assert_eq!(transform!(route, scaler, infinite).err(), infinity);
        assert_eq!(fit!(route, MinMaxScaler::params(), infinite).err(), infinity);
        for norm in [Norm::L1, Norm::L2, Norm::Max] {
            assert_eq!(normalize(route, norm, x.view()).err(), nan);
            assert_eq!(normalize(route, norm, infinite.view()).err(), infinity);
        }
        assert_eq!(fit!(route, Pca::<f32>::params(1), x).err(), nan);
        assert_eq!(fit!(route, Pca::<f32>::params(1), infinite).err(), infinity);
        let pca = fit!(route, Pca::<f32>::params(1), Array2::<f32>::eye(2)).unwrap();
        assert_eq!(transform!(route, pca, x).err(), nan);

        let (no_rows, no_features) = (Array2::<f64>::zeros((0, 2)), Array2::<f64>::zeros((2, 0)));
        assert_eq!(fit!(route, MaxAbsScaler::params(), no_rows).err(), Some(Error::NoRows));
        assert!(fit!(route, MaxAbsScaler::params(), no_features).is_err());
        assert!(normalize(route, Norm::L1, no_features.view()).is_err());
        assert!(fit!(route, MinMaxScaler::params().feature_range(1.0, 1.0), x).is_err());
        assert!(fit!(route, Pca::<f64>::params(3), Array2::<f64>::eye(2)).is_err());
    }
}
