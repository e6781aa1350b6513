//! Every way that a call can run, behind one interface.

use approx::abs_diff_eq;
use ferrolane::alloc::{Allocator, DeviceBuffer, Preset, Stream};
use ferrolane::ndarray::{Array1, Array2, ArrayView1, ArrayView2, Ix2};
use ferrolane::{
    Config, Device, DeviceView, Element, Float, KMeans, KMeansFit, KMeansParams, LinearFit,
    LinearParams, LinearRegression, Promoted, Result, Runtime, Simd,
};

use super::{memory, reference};

pub struct Route {
    pub name: String,
    pub runtime: Runtime,
    /// Whether input is put on the card first.
    pub resident: bool,
}

pub fn runtime_on(card: &ferrolane::alloc::Device, preset: Preset, settings: &str) -> Runtime {
    let allocator = Allocator::new(card, preset, &memory(settings)).unwrap();
    Runtime::with_allocator(Config::default(), allocator)
        .with_device(Device::Gpu(0))
        .with_threads(4)
}

pub fn cpu() -> Vec<Route> {
    let route = |simd: Simd| {
        let mut config = Config::default();
        (config.device, config.simd, config.threads) = (Device::Cpu, simd, 3);
        Route { name: format!("{simd:?}"), runtime: Runtime::new(config), resident: false }
    };
    Simd::available().into_iter().map(route).collect()
}

/// Host input under each preset, and device input under the first.
pub fn on_card(card: &ferrolane::alloc::Device, presets: &[Preset]) -> Vec<Route> {
    let route = |preset, resident| Route {
        name: format!("{preset}, resident: {resident}"),
        runtime: runtime_on(card, preset, ""),
        resident,
    };
    presets.iter().map(|&preset| route(preset, false)).chain([route(presets[0], true)]).collect()
}

/// The presets that allocate no managed memory.
///
/// compute-sanitizer takes a bulk copy from two adjacent mappings for an overrun, and ends the context.
/// So the kit sets `UNDER_SANITIZER`, which leaves out the preset whose blocks span mappings.
pub fn hardware_presets() -> &'static [Preset] {
    use Preset::*;
    match std::env::var_os("UNDER_SANITIZER") {
        Some(_) => &[Pool, Cuda, Async],
        None => &[Pool, Cuda, Async, Elastic],
    }
}

/// Device input on this GPU, posing as each older kind whose kernels it can run.
pub fn on_older_gpus() -> Vec<Route> {
    let route = |(capability, shared_kib): ((u32, u32), usize)| {
        let edit = |info: &mut ferrolane_driver::DeviceInfo| {
            info.capability = info.capability.min(capability);
            info.max_shared_memory = info.max_shared_memory.min(shared_kib << 10);
        };
        let card = ferrolane::alloc::Device::open_as(0, edit).unwrap();
        let runtime = runtime_on(&card, Preset::Pool, "");
        Route { name: format!("posing as {capability:?}"), runtime, resident: true }
    };
    [((8, 0), 163), ((8, 6), 99), ((7, 5), 64)].map(route).into()
}

/// Makes a module of tests from functions that take `&[Route]`.
macro_rules! on_every_route {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use ferrolane::alloc::Preset::*;
            use $crate::support::{self, routes};

            #[test]
            fn cpu() {
                super::$case(&routes::cpu());
            }

            #[test]
            fn simulator() {
                let simulator = support::simulator();
                super::$case(&routes::on_card(simulator.device(), &[Pool, Cuda]));
                simulator.assert_clean();
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$case(&routes::on_card(&support::gpu(), routes::hardware_presets()));
            }

            #[cfg(feature = "managed-hardware")]
            #[test]
            #[ignore = "needs a GPU"]
            fn gpu_managed() {
                super::$case(&routes::on_card(&support::gpu(), &[ManagedPool, Managed, Prefetched]));
            }
        }
    )*};
}
pub(crate) use on_every_route;

impl Route {
    /// Copies all the memory that `x` spans to the card, and views it with the same strides.
    fn upload<'a, X: Element>(&self, x: ArrayView2<X>) -> (DeviceBuffer<u8>, DeviceView<'a, X>) {
        let size = size_of::<X>() as isize;
        let reach = |axis: usize| (x.shape()[axis] as isize - 1).max(0) * x.strides()[axis] * size;
        let low = reach(0).min(0) + reach(1).min(0);
        let len = if x.is_empty() { 0 } else { reach(0).abs() + reach(1).abs() + size };
        let bytes = unsafe {
            std::slice::from_raw_parts(x.as_ptr().cast::<u8>().wrapping_offset(low), len as usize)
        };
        let allocator = self.runtime.start_gpu().unwrap();
        let buffer = allocator.upload(bytes, &Stream::new(allocator.device()).unwrap()).unwrap();
        let strides = (x.strides()[0], x.strides()[1]);
        let view = unsafe {
            DeviceView::from_raw(
                buffer.ptr() + low.unsigned_abs() as u64,
                x.dim(),
                strides,
                buffer.stream(),
            )
        };
        (buffer, view)
    }

    /// Makes the call for host input or, on a resident route, the one for input on the card.
    pub fn call<X: Element, T>(
        &self,
        x: ArrayView2<X>,
        on_host: impl FnOnce(ArrayView2<X>) -> Result<T>,
        on_card: impl FnOnce(&DeviceView<'_, X>) -> Result<T>,
    ) -> Result<T> {
        if self.resident { on_card(&self.upload(x).1) } else { on_host(x) }
    }

    /// The same for calls that give a row of results for each row.
    pub fn map<X: Element, T: bytemuck::Pod>(
        &self,
        x: ArrayView2<X>,
        on_host: impl FnOnce(ArrayView2<X>) -> Result<Array2<T>>,
        on_card: impl FnOnce(&DeviceView<'_, X>) -> Result<DeviceBuffer<T>>,
    ) -> Result<Array2<T>> {
        self.call(x, on_host, |view| Ok(reshape(on_card(view)?, x.nrows())))
    }

    pub fn with_threads(&self, threads: usize) -> Self {
        Self { name: self.name.clone(), runtime: self.runtime.with_threads(threads), ..*self }
    }

    pub fn fit_kmeans<F: Float, X: Element>(
        &self,
        params: KMeansParams<F>,
        x: ArrayView2<X>,
        weights: Option<ArrayView1<f64>>,
    ) -> Result<KMeansFit<F>> {
        let params = params.on(&self.runtime);
        if self.resident {
            params.fit_device(&self.upload(x).1, weights)
        } else {
            params.fit(x, weights)
        }
    }

    pub fn fit_linear<F: Float, X: Element, Y: Element>(
        &self,
        params: LinearParams<F>,
        x: ArrayView2<X>,
        y: ArrayView2<Y>,
        weights: Option<ArrayView1<f64>>,
    ) -> Result<LinearFit<F, Ix2>> {
        let params = params.on(&self.runtime);
        if self.resident {
            params.fit_device(&self.upload(x).1, y, weights)
        } else {
            params.fit(x, y, weights)
        }
    }

    pub fn labels<F: Float, X: Element>(
        &self,
        model: &KMeans<F>,
        x: ArrayView2<X>,
    ) -> Result<Array1<i32>> {
        let model = model.on(&self.runtime);
        if self.resident {
            Ok(model.predict_device(&self.upload(x).1)?.to_vec()?.into())
        } else {
            model.predict(x)
        }
    }

    pub fn transform<F: Float, X: Element>(
        &self,
        model: &KMeans<F>,
        x: ArrayView2<X>,
    ) -> Result<Array2<Promoted<F, X>>> {
        let model = model.on(&self.runtime);
        if self.resident {
            Ok(reshape(model.transform_device(&self.upload(x).1)?, x.nrows()))
        } else {
            model.transform(x)
        }
    }

    pub fn score<F: Float, X: Element>(
        &self,
        model: &KMeans<F>,
        x: ArrayView2<X>,
        weights: Option<ArrayView1<f64>>,
    ) -> Result<f64> {
        let model = model.on(&self.runtime);
        if self.resident {
            model.score_device(&self.upload(x).1, weights)
        } else {
            model.score(x, weights)
        }
    }

    pub fn linear<F: Float, X: Element>(
        &self,
        model: &LinearRegression<F, Ix2>,
        x: ArrayView2<X>,
    ) -> Result<Array2<Promoted<F, X>>> {
        let model = model.on(&self.runtime);
        if self.resident {
            Ok(reshape(model.predict_device(&self.upload(x).1)?, x.nrows()))
        } else {
            model.predict(x)
        }
    }
}

fn reshape<T: bytemuck::Pod>(buffer: DeviceBuffer<T>, rows: usize) -> Array2<T> {
    Array2::from_shape_vec((rows, buffer.len() / rows), buffer.to_vec().unwrap()).unwrap()
}

/// Checks predict, transform and score on each route against the reference.
#[track_caller]
pub fn check_kmeans<F: Float, X: Element + Into<f64>>(
    routes: &[Route],
    x: ArrayView2<X>,
    centers: ArrayView2<F>,
) {
    let squared = reference::squared_distances(&reference::widen(x), &reference::widen(centers));
    let expected = reference::labels(&squared);
    let inertia: f64 =
        expected.iter().enumerate().map(|(row, &label)| squared[[row, label as usize]]).sum();
    let tolerance = (x.ncols() + 4) as f64 * reference::roundoff::<Promoted<F, X>>();
    let model = KMeans::from_centers(centers).unwrap();
    for route in routes {
        let context = format!(
            "{}: {:?} with strides {:?}, k = {}",
            route.name,
            x.dim(),
            x.strides(),
            centers.nrows()
        );
        let labels = route.labels(&model, x).unwrap();
        let wrong = (0..x.nrows()).find(|&row| labels[row] != expected[row]);
        assert_eq!(wrong, None, "a wrong label; {context}");
        for (&distance, exact) in route
            .transform(&model, x)
            .unwrap()
            .iter()
            .zip(squared.iter().map(|squared| squared.sqrt()))
        {
            assert!(
                abs_diff_eq!(distance.into(), exact, epsilon = tolerance * exact),
                "{} is not {exact}; {context}",
                distance.into()
            );
        }
        let score = route.score(&model, x, None).unwrap();
        assert!(
            abs_diff_eq!(score, -inertia, epsilon = 1e-11 * inertia),
            "the score {score} is not -{inertia}; {context}"
        );
    }
}

/// Checks linear predict on each route against the reference, within the documented bound.
#[track_caller]
pub fn check_linear<F: Float, X: Element + Into<f64>>(
    routes: &[Route],
    x: ArrayView2<X>,
    coef: ArrayView2<F>,
) {
    let intercept: Array1<F> =
        (0..coef.nrows()).map(|target| F::from_f64(0.5 - target as f64)).collect();
    let (products, magnitudes) = reference::products(&reference::widen(x), &reference::widen(coef));
    // The reference rounds too.
    let unit = (x.ncols() + 2) as f64
        * (reference::roundoff::<Promoted<F, X>>() + reference::roundoff::<f64>());
    let model = LinearRegression::from_coefs(coef, &intercept).unwrap();
    for route in routes {
        for (index, &y) in route.linear(&model, x).unwrap().indexed_iter() {
            let (y, bias): (f64, f64) = (y.into(), intercept[index.1].into());
            let (exact, bound) = (products[index] + bias, unit * (magnitudes[index] + bias.abs()));
            assert!(
                abs_diff_eq!(y, exact, epsilon = bound),
                "{}: {y} is not {exact} at {index:?} of {:?} with strides {:?}",
                route.name,
                x.dim(),
                x.strides()
            );
        }
    }
}
