//! The settings of a KMeans fit, and its result.

use std::ops::ControlFlow;

use ndarray::{Array1, Array2, ArrayView1, AsArray, Ix2};

use super::fit::{self, Plan, Progress};
use super::seeding::{Random, Start};
use super::{KMeans, centres, with_weights};
use crate::error::{Error, Result};
use crate::input::{Element, Float, host_matrix, precision};
use crate::runtime::Runtime;

/// Where a fit starts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init<F> {
    /// Greedy k-means++, as in scikit-learn.
    PlusPlus,
    /// Distinct rows, drawn by weight.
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

    /// The same seed gives the same bits on every device and at every thread count.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The runtime to fit on.
    pub fn on(self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self }
    }

    /// Runs Lloyd's algorithm. `x` is neither changed nor copied whole.
    pub fn fit<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<KMeansFit<F>> {
        self.fit_with_progress(x, weights, |_| ControlFlow::Continue(()))
    }

    /// Like [`fit`](Self::fit), calling `progress` on this thread several times a second or more.
    /// If that breaks, the fit ends with [`Error::Interrupted`].
    pub fn fit_with_progress<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<KMeansFit<F>> {
        let (x, runtime) = (host_matrix(x.into()), Runtime::or_global(&self.runtime)?);
        let runs = match self.init {
            Init::PlusPlus => self.n_init.unwrap_or(1),
            Init::Random => self.n_init.unwrap_or(10),
            Init::Centers(_) => 1,
        };
        let plan = Plan {
            clusters: self.clusters,
            runs,
            max_iter: self.max_iter,
            tol: self.tol,
            precision: precision::<F, f32>(),
            reports_inertia: false,
        };
        let best = with_weights(x.rows(), weights, |weights| {
            if weights.is_some_and(|weights| {
                weights.iter().any(|&weight| weight < 0.0)
                    || weights.iter().all(|&weight| weight == 0.0)
            }) {
                return Err(Error::Invalid(
                    "the weights must not be negative, or all be zero".into(),
                ));
            }
            let mut random = Random::new(self.seed);
            let start = |_| match &self.init {
                Init::PlusPlus => Ok(random.plus_plus(x.rows(), weights, self.clusters)),
                Init::Random => random.distinct_rows(x.rows(), weights, self.clusters),
                Init::Centers(given) => centres(&host_matrix(given.view())).map(Start::Centres),
            };
            fit::fit(runtime, &x, weights, &plan, start, &mut progress)
        })?;
        let model = KMeans {
            centres: best.centres.into(),
            runtime: self.runtime.clone(),
            types: std::marker::PhantomData,
        };
        Ok(KMeansFit {
            model,
            labels: best.labels.into(),
            inertia: best.inertia,
            n_iter: best.iterations,
        })
    }
}
