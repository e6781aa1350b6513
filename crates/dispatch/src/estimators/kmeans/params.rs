//! The settings of a KMeans fit, and its result.

use std::ops::{ControlFlow, Deref};
use std::sync::Mutex;

use ferrolane_alloc::lock;
use ndarray::{Array1, Array2, ArrayRef2, ArrayView1, AsArray, Ix2};

use super::{KMeans, centres};
use crate::cancellation::{Cancellation, Progress};
use crate::error::Result;
use crate::input::{DeviceView, Element, Float, Input, host_matrix, precision};
use crate::runtime::Runtime;
use crate::solvers::lloyd::iteration::Run;
use crate::solvers::lloyd::passes::Clustering;
use crate::solvers::lloyd::plan::Plan;
use crate::solvers::lloyd::seeding::{Random, Start};
use crate::solvers::lloyd::{fit, sparse};
use crate::sparse_input::CsrView;
use crate::weights::{check_for_fit, with_weights};

/// Where a fit starts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init<F> {
    /// Greedy k-means++, as in scikit-learn.
    PlusPlus,
    /// Distinct rows, drawn by weight. There must be a row of positive weight for each centre.
    Random,
    /// These centres.
    Centers(Array2<F>),
}

/// How to fit a [`KMeans`]. The defaults are scikit-learn's, with a seed of 0.
#[derive(Clone, Debug)]
#[must_use]
pub struct KMeansParams<F> {
    clusters: usize,
    init: Init<F>,
    n_init: Option<usize>,
    max_iter: usize,
    tol: f64,
    seed: u64,
    runtime: Option<Runtime>,
}

/// The best run of a fit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KMeansFit<F> {
    /// The centres, on the runtime that fitted them.
    pub model: KMeans<F>,
    /// What `model` predicts for the rows that it was fitted on. With fewer distinct rows than
    /// centres, some labels do not occur.
    pub labels: Array1<i32>,
    /// The weighted sum of squared distances to the nearest centres.
    pub inertia: f64,
    /// The iterations that the run took.
    pub n_iter: usize,
}

impl<F: Float> KMeans<F> {
    /// The settings for fitting `n_clusters` centres.
    pub fn params(n_clusters: usize) -> KMeansParams<F> {
        KMeansParams {
            clusters: n_clusters,
            init: Init::PlusPlus,
            n_init: None,
            max_iter: 300,
            tol: 1e-4,
            seed: 0,
            runtime: None,
        }
    }
}

impl<F: Float> KMeansParams<F> {
    /// Where to start.
    pub fn init(self, init: Init<F>) -> Self {
        Self { init, ..self }
    }

    /// How many runs to take the best of: by default 10 from random rows, and otherwise 1. Given
    /// centres always make one run.
    pub fn n_init(self, runs: usize) -> Self {
        Self { n_init: Some(runs), ..self }
    }

    /// The most iterations in a run.
    pub fn max_iter(self, max_iter: usize) -> Self {
        Self { max_iter, ..self }
    }

    /// A run ends once the centres' squared moves total at most this times the mean variance.
    pub fn tol(self, tol: f64) -> Self {
        Self { tol, ..self }
    }

    /// The same seed gives the same bits on one device, at every thread count.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The runtime to fit on.
    pub fn on(self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self }
    }

    /// Runs Lloyd's algorithm. `x` is not changed, and is copied whole only to a GPU.
    pub fn fit<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<KMeansFit<F>> {
        self.fit_input(Input::Host(host_matrix(x.into())), weights, &Cancellation::default())
    }

    /// Like [`fit`](Self::fit), calling `progress` on this thread several times a second or more.
    /// If that breaks, the fit ends with [`Error::Interrupted`](crate::Error::Interrupted).
    pub fn fit_with_progress<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
        progress: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<KMeansFit<F>> {
        let (x, progress) = (Input::Host(host_matrix(x.into())), Mutex::new(progress));
        self.fit_input(x, weights, &Cancellation::new(&|now| lock(&progress)(now)))
    }

    /// [`fit`](Self::fit) for sparse input. The centres are dense.
    pub fn fit_sparse<X: Float>(
        &self,
        x: &CsrView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<KMeansFit<F>> {
        with_weights(x.shape().0, weights, |weights| {
            check_for_fit(weights)?;
            self.run(weights, |runtime, plan| {
                sparse::fit(runtime, &x.matrix, weights, plan, &Cancellation::default())
            })
        })
    }

    /// [`fit`](Self::fit) for input on the GPU. Floats are read in place; other types are converted
    /// once, beside it.
    pub fn fit_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<KMeansFit<F>> {
        self.fit_input(Input::on_device(x), weights, &Cancellation::default())
    }

    /// [`fit`](Self::fit) for rows that come in batches of unknown total. Under `Device::Gpu` they
    /// are gathered in a buffer on the GPU that grows in place. Otherwise, or once the GPU is full,
    /// they are gathered on the host, and the fit is routed like any other.
    pub fn fit_batches<X: Element>(
        &self,
        batches: impl IntoIterator<Item = impl Deref<Target = ArrayRef2<X>>>,
    ) -> Result<KMeansFit<F>> {
        self.run(None, |runtime, plan| {
            fit::fit_batches(
                runtime,
                precision::<f32, X>(),
                plan,
                &Cancellation::default(),
                |take| batches.into_iter().try_for_each(|batch| take(host_matrix(batch.view()))),
            )
        })
    }

    fn fit_input(
        &self,
        x: Input<'_>,
        weights: Option<ArrayView1<'_, f64>>,
        cancellation: &Cancellation<'_>,
    ) -> Result<KMeansFit<F>> {
        with_weights(x.shape().0, weights, |weights| {
            check_for_fit(weights)?;
            self.run(weights, |runtime, plan| fit::fit(runtime, x, weights, plan, cancellation))
        })
    }

    fn run(
        &self,
        weights: Option<&[f64]>,
        fit: impl FnOnce(&Runtime, &Plan<'_>) -> Result<Run>,
    ) -> Result<KMeansFit<F>> {
        let start = |run, rows| match &self.init {
            Init::PlusPlus => {
                Ok(Random::new(self.seed, run).plus_plus(rows, weights, self.clusters))
            }
            Init::Random => Random::new(self.seed, run)
                .distinct_rows(rows, weights, self.clusters)
                .map(Start::Rows),
            Init::Centers(given) => Ok(Start::Centres(centres(&host_matrix(given.view()))?.into())),
        };
        let runs = match self.init {
            Init::PlusPlus => self.n_init.unwrap_or(1),
            Init::Random => self.n_init.unwrap_or(10),
            Init::Centers(_) => 1,
        };
        let plan = Plan {
            clusters: self.clusters,
            runs,
            start: &start,
            is_plus_plus: matches!(self.init, Init::PlusPlus),
            max_iter: self.max_iter,
            tol: self.tol,
            precision: precision::<F, f32>(),
            reports_inertia: false,
            choose_farthest: None,
        };
        let best = fit(Runtime::or_global(&self.runtime)?, &plan)?;
        let Clustering { centres, labels, inertia } = best.clustering;
        let (centres, runtime) = (centres.into(), self.runtime.clone());
        let model = KMeans { centres, runtime, types: std::marker::PhantomData };
        Ok(KMeansFit { model, labels: labels.into(), inertia, n_iter: best.iterations })
    }
}
