//! The settings of a linear or ridge fit, its result, and a fit that is fed in batches.

use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Mutex;

use ferrolane_alloc::lock;
use ferrolane_kernels::HostMatrix;
use ferrolane_kernels::ops::least_squares::Samples;
use ferrolane_kernels::ops::linear::Linear;
use ndarray::{Array1, ArrayView, ArrayView1, AsArray, Axis, Dimension, Ix1, Ix2};

use super::LinearRegression;
use crate::cancellation::{Cancellation, Progress};
use crate::error::{Error, Result};
use crate::exec::workers::Workers;
use crate::input::{DeviceView, Element, Float, Input, host_matrix, precision};
use crate::runtime::Runtime;
use crate::solvers::least_squares::fit::fit;
use crate::solvers::least_squares::problem::{Fitted, Problem};
use crate::solvers::least_squares::qr_state::QrState;
use crate::solvers::least_squares::sparse;
use crate::sparse_input::CsrView;
use crate::weights::{check_for_fit, check_not_negative, with_weights};

/// How to fit a [`LinearRegression`]. The defaults are scikit-learn's.
///
/// In each way of fitting, `y` is a vector for one target, or has a column for each.
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearParams<F> {
    intercept: bool,
    tol: f64,
    alphas: Option<Vec<f64>>,
    runtime: Option<Runtime>,
    types: PhantomData<F>,
}

/// A finished linear fit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinearFit<F, D = Ix1> {
    /// The coefficients, on the runtime that fitted them.
    pub model: LinearRegression<F, D>,
    /// The rank of the centred and weighted input. `None` for a ridge fit, or for sparse input.
    pub rank: Option<usize>,
    /// Its singular values, falling. `None` where `rank` is.
    pub singular: Option<Array1<f64>>,
}

/// A linear fit that reads each row once. It keeps `features * (features + targets)` numbers, and
/// runs on the CPU.
#[derive(Clone, Debug)]
pub struct LinearBatches<F, D = Ix1> {
    params: LinearParams<F>,
    state: Option<QrState>,
    types: PhantomData<D>,
}

impl<F: Float> LinearRegression<F> {
    /// The settings for a fit.
    pub fn params() -> LinearParams<F> {
        LinearParams { intercept: true, tol: 1e-6, alphas: None, runtime: None, types: PhantomData }
    }
}

impl<F: Float> LinearParams<F> {
    /// Whether to fit an intercept.
    pub fn fit_intercept(self, intercept: bool) -> Self {
        Self { intercept, ..self }
    }

    /// Singular values up to this share of the largest count as zero, and the coefficients have the
    /// least norm. A ridge fit has no such cut-off.
    pub fn tol(self, tol: f64) -> Self {
        Self { tol, ..self }
    }

    /// Makes it a ridge fit, which also minimises `alpha` times the coefficients' squared norm.
    pub fn alpha(self, alpha: f64) -> Self {
        self.alphas([alpha])
    }

    /// Makes it a ridge fit with an alpha for each target.
    pub fn alphas(self, alphas: impl IntoIterator<Item = f64>) -> Self {
        Self { alphas: Some(alphas.into_iter().collect()), ..self }
    }

    /// The runtime to fit on.
    pub fn on(self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self }
    }

    /// Minimises the weighted sum of squared errors. `x` is neither changed nor copied whole.
    pub fn fit<'a, 'b, X: Element, Y: Element, D: Dimension>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        y: impl AsArray<'b, Y, D>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<LinearFit<F, D>> {
        self.fit_input(
            Input::Host(host_matrix(x.into())),
            y.into(),
            weights,
            &Cancellation::default(),
        )
    }

    /// Like [`fit`](Self::fit), calling `progress` on this thread several times a second or more.
    /// If that breaks, the fit ends with [`Error::Interrupted`].
    pub fn fit_with_progress<'a, 'b, X: Element, Y: Element, D: Dimension>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        y: impl AsArray<'b, Y, D>,
        weights: Option<ArrayView1<'_, f64>>,
        progress: impl FnMut(Progress) -> ControlFlow<()> + Send,
    ) -> Result<LinearFit<F, D>> {
        let (x, progress) = (Input::Host(host_matrix(x.into())), Mutex::new(progress));
        self.fit_input(x, y.into(), weights, &Cancellation::new(&|now| lock(&progress)(now)))
    }

    /// [`fit`](Self::fit) for sparse features. With many of them it iterates, until the gradient is
    /// within [`tol`](Self::tol) of zero, relative to its terms. It finds no rank or singular values.
    pub fn fit_sparse<'b, X: Float, Y: Element, D: Dimension>(
        &self,
        x: &CsrView<'_, X>,
        y: impl AsArray<'b, Y, D>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<LinearFit<F, D>> {
        let (runtime, y) = (Runtime::or_global(&self.runtime)?, targets(y.into())?);
        self.finish(with_weights(x.shape().0, weights, |weights| {
            check_for_fit(weights)?;
            let (problem, cancellation) = (self.problem(), Cancellation::default());
            sparse::fit(runtime, (&x.matrix, y), weights, (&problem, self.tol), &cancellation)
        })?)
    }

    /// [`fit`](Self::fit) for features on the GPU.
    pub fn fit_device<'b, X: Element, Y: Element, D: Dimension>(
        &self,
        x: &DeviceView<'_, X>,
        y: impl AsArray<'b, Y, D>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<LinearFit<F, D>> {
        self.fit_input(Input::on_device(x), y.into(), weights, &Cancellation::default())
    }

    /// A fit with no rows yet.
    pub fn batches<D: Dimension>(&self) -> LinearBatches<F, D> {
        LinearBatches { params: self.clone(), state: None, types: PhantomData }
    }

    fn fit_input<Y: Element, D: Dimension>(
        &self,
        x: Input<'_>,
        y: ArrayView<'_, Y, D>,
        weights: Option<ArrayView1<'_, f64>>,
        cancellation: &Cancellation<'_>,
    ) -> Result<LinearFit<F, D>> {
        let (runtime, y) = (Runtime::or_global(&self.runtime)?, targets(y)?);
        self.finish(with_weights(x.shape().0, weights, |weights| {
            check_for_fit(weights)?;
            fit(runtime, x, y, weights, &self.problem(), cancellation)
        })?)
    }

    fn problem(&self) -> Problem {
        let (alphas, cutoff) =
            self.alphas.clone().map_or((vec![0.0], Some(self.tol)), |alphas| (alphas, None));
        Problem::new(self.intercept, alphas, cutoff, precision::<F, f32>())
    }

    fn finish<D>(&self, fitted: Fitted) -> Result<LinearFit<F, D>> {
        let round = |values: Vec<f64>| -> Vec<f64> {
            values.into_iter().map(|x| F::from_f64(x).into()).collect()
        };
        let (coef, intercept) = (round(fitted.coef), round(fitted.intercept));
        let (model, runtime) = (Linear::new(coef, intercept).into(), self.runtime.clone());
        let (rank, singular) = fitted.spectrum.filter(|_| self.alphas.is_none()).unzip();
        let model = LinearRegression { model, runtime, types: PhantomData };
        Ok(LinearFit { model, rank, singular: singular.map(Array1::from) })
    }
}

impl<F: Float, D: Dimension> LinearBatches<F, D> {
    /// Takes in a batch, which may be empty. One that is refused changes nothing.
    pub fn push<'a, 'b, X: Element, Y: Element>(
        &mut self,
        x: impl AsArray<'a, X, Ix2>,
        y: impl AsArray<'b, Y, D>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<()> {
        let (x, y, params) = (host_matrix(x.into()), targets(y.into())?, &self.params);
        params.problem().checked((x.rows(), x.cols()), (y.rows(), y.cols()))?;
        let (runtime, cancellation) =
            (Runtime::or_global(&params.runtime)?, &Cancellation::default());
        with_weights(x.rows(), weights, |weights| match &mut self.state {
            Some(state) => {
                state.check_shape((x.cols(), y.cols())).and(check_not_negative(weights))?;
                Workers::for_linear_algebra(runtime.threads, cancellation, |workers| {
                    state.push(Samples { x, y, weights }, params.intercept, workers)
                })
            }
            None => QrState::of(runtime, x, y, weights, params.intercept, cancellation)
                .map(|first| self.state = Some(first)),
        })
    }

    /// Takes in all the rows of `other`, which agrees about the intercept.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        if self.params.intercept != other.params.intercept {
            return Err(Error::Invalid("only one of the two fits has an intercept".into()));
        }
        let Some(theirs) = &other.state else { return Ok(()) };
        match &mut self.state {
            Some(ours) => ours.merge(theirs)?,
            None => self.state = Some(theirs.clone()),
        }
        Ok(())
    }

    /// The fit of the rows so far. More may follow.
    pub fn solve(&self) -> Result<LinearFit<F, D>> {
        let (state, params) = (self.state.as_ref().ok_or(Error::NoRows)?, &self.params);
        params.finish(state.finish(
            Runtime::or_global(&params.runtime)?,
            &params.problem(),
            &Cancellation::default(),
        )?)
    }
}

/// `y` with a column for each target.
fn targets<Y: Element, D: Dimension>(y: ArrayView<'_, Y, D>) -> Result<HostMatrix<'_>> {
    let (dimensions, y) = (y.ndim(), y.into_dyn());
    let matrix = if dimensions == 1 { y.insert_axis(Axis(1)) } else { y }.into_dimensionality();
    let wrong = |_| Error::Invalid(format!("y has {dimensions} dimensions, but 1 or 2 are needed"));
    matrix.map(host_matrix).map_err(wrong)
}
