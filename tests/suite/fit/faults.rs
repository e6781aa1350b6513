//! Fits on a card that is small, or that fails.

use ferrolane::alloc::{Device as Card, Preset};
use ferrolane::ndarray::{Array1, Array2};
use ferrolane::{
    Device, KMeans, LinearRegression, MaxAbsScaler, Norm, Normalizer, Pca, Result, Route, Runtime,
    StandardScaler, last_call,
};

use crate::support::routes::runtime_on;
use crate::support::{MIB, OUT_OF_MEMORY, UNKNOWN_ERROR, gpu, normal, simulator};

/// Whole numbers, whose sums are exact in any order.
fn grid(rows: usize, features: usize) -> Array2<f32> {
    (normal::<f32>(rows, features, 0) * 9.).round()
}

fn centers(runtime: &Runtime, x: &Array2<f32>) -> Result<Array2<f32>> {
    Ok(KMeans::params(2).max_iter(2).n_init(2).on(runtime).fit(x, None)?.model.centers())
}

fn coef(runtime: &Runtime, x: &Array2<f32>) -> Result<Array1<f32>> {
    let y = x.dot(&Array1::range(1., 1. + x.ncols() as f32, 1.));
    Ok(LinearRegression::params().on(runtime).fit(x, &y, None)?.model.coef())
}

/// The results of a reduction or a map of each kind, without their last digits.
fn transformed(runtime: &Runtime, x: &Array2<f32>) -> Result<Vec<f64>> {
    let x = MaxAbsScaler::params().on(runtime).fit(x)?.transform(x)?;
    let x = Normalizer::new(Norm::Max).on(runtime).transform(&x)?;
    let pca = Pca::<f64>::params(1).on(runtime).fit(&x)?;
    let variance = StandardScaler::params().on(runtime).fit(&pca.transform(&x)?)?.var();
    Ok(variance.iter().chain(pca.components()).map(|value| (value * 1e6).round()).collect())
}

fn ten_times_the_limit_on(card: &Card) {
    let (x, runtime) = (grid(85_000, 32), runtime_on(card, Preset::Pool, "limit=1MiB"));
    let expected = centers(&runtime.with_device(Device::Cpu), &x);
    assert_eq!(centers(&runtime, &x), expected);
    assert_eq!(
        last_call().map(|call| (call.method, call.route)),
        Some(("KMeans.fit", Route::CpuAndGpu))
    );
    assert_eq!(coef(&runtime, &x), Ok(Array1::range(1., 33., 1.)));
    assert_eq!(
        last_call().map(|call| (call.method, call.route)),
        Some(("LinearRegression.fit", Route::Gpu))
    );
    assert_eq!(transformed(&runtime, &x), transformed(&runtime.with_device(Device::Cpu), &x));
    assert!((1..=MIB).contains(&runtime.allocator().unwrap().snapshot().device.peak));
}

#[test]
fn ten_times_the_limit_on_the_simulator() {
    let simulator = simulator();
    ten_times_the_limit_on(simulator.device());
    assert!(simulator.peak_device_bytes() <= MIB);
}

#[test]
#[ignore = "needs a GPU"]
fn ten_times_the_limit_on_the_gpu() {
    ten_times_the_limit_on(&gpu());
}

#[test]
fn any_driver_call_may_fail_under_auto() {
    let x = grid(60, 3);
    let all =
        |runtime: &Runtime| (centers(runtime, &x), coef(runtime, &x), transformed(runtime, &x));
    let expected =
        all(&runtime_on(simulator().device(), Preset::Pool, "").with_device(Device::Cpu));
    assert!(matches!(expected, (Ok(_), Ok(_), Ok(_))));
    for code in [UNKNOWN_ERROR, OUT_OF_MEMORY] {
        for call in 0.. {
            let simulator = simulator();
            let runtime = runtime_on(simulator.device(), Preset::Pool, "");
            simulator.fail_call(call, code);
            assert_eq!(
                all(&runtime.with_device(Device::Auto).preferring_gpu()),
                expected,
                "call {call}"
            );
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
