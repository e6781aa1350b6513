//! Scaling features and rows.

pub mod kinds;
pub mod normalizer;
pub mod sparse;

use ferrolane_alloc::DeviceBuffer;
use ferrolane_kernels::ops::scaling::{Rescale, ScaleEntries, Steps};
use ndarray::{Array2, AsArray, Ix2};

use self::kinds::{Affine, ScalerKind};
use self::sparse::{scale_entries, shifts_zeros};
use crate::cancellation::Cancellation;
use crate::error::{Error, NotFinite, Result, check_features};
use crate::exec::dataset::reduce;
use crate::exec::{map_on_device, map_on_host};
use crate::input::{DeviceView, Element, Float, Input, Promoted, host_matrix, precision};
use crate::runtime::Runtime;
use crate::solvers::bad_input::not_finite;
use crate::sparse_input::CsrView;

/// The settings of a [`Scaler`] of the kind `K`.
#[derive(Clone, Debug)]
pub struct ScalerParams<K> {
    kind: K,
    runtime: Option<Runtime>,
}

/// A fitted map that shifts and scales each feature. NaN is skipped in a fit and passes through a
/// transform, and infinity is an error.
#[derive(Clone, Debug)]
pub struct Scaler<K> {
    params: ScalerParams<K>,
    features: usize,
    /// The state of the kind's reduction.
    state: Vec<f64>,
}

impl<K: ScalerKind> ScalerParams<K> {
    /// Fits and transforms on `runtime`.
    pub fn on(self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self }
    }

    /// Fits input of any strides, in one pass.
    pub fn fit<'a, X: Element>(&self, x: impl AsArray<'a, X, Ix2>) -> Result<Scaler<K>> {
        self.fit_input(&Input::on_host(x.into()), None)
    }

    /// [`fit`](Self::fit) for input on the GPU.
    pub fn fit_device<X: Element>(&self, x: &DeviceView<'_, X>) -> Result<Scaler<K>> {
        self.fit_input(&Input::on_device(x), None)
    }

    /// [`fit`](Self::fit) for finite sparse input, if the scaler only multiplies.
    pub fn fit_sparse<X: Float>(&self, x: &CsrView<'_, X>) -> Result<Scaler<K>> {
        let state = self.kind.sparse_state(Runtime::or_global(&self.runtime)?, &x.matrix)?;
        match state.iter().all(|number| number.is_finite()) {
            true => Ok(Scaler { params: self.clone(), features: x.shape().1, state }),
            false => Err(Error::overflow()),
        }
    }

    fn fit_input(&self, x: &Input<'_>, weights: Option<&[f64]>) -> Result<Scaler<K>> {
        self.kind.check()?;
        let runtime = Runtime::or_global(&self.runtime)?;
        let state = reduce(runtime, K::FIT, K::REDUCTION, x, weights, &Cancellation::default())?;
        if state.iter().all(|number| number.is_finite()) {
            return Ok(Scaler { params: self.clone(), features: x.shape().1, state });
        }
        Err(match not_finite(runtime, x)?.infinity {
            true => Error::NotFinite { what: "X", kind: NotFinite::Infinity },
            false => Error::overflow(),
        })
    }
}

impl<K: ScalerKind> Scaler<K> {
    /// The settings of a fit, with scikit-learn's defaults.
    pub fn params() -> ScalerParams<K> {
        ScalerParams { kind: K::default(), runtime: None }
    }

    /// The number of columns that input must have.
    pub fn n_features(&self) -> usize {
        self.features
    }

    /// Adds rows to the fit. After an error the scaler is as it was.
    pub fn partial_fit<'a, X: Element>(&mut self, x: impl AsArray<'a, X, Ix2>) -> Result<()> {
        let x = Input::on_host(x.into());
        self.add(x.shape().1, |params| params.fit_input(&x, None))
    }

    /// [`partial_fit`](Self::partial_fit) for input on the GPU.
    pub fn partial_fit_device<X: Element>(&mut self, x: &DeviceView<'_, X>) -> Result<()> {
        self.add(x.shape().1, |params| params.fit_device(x))
    }

    /// [`partial_fit`](Self::partial_fit) for sparse input.
    pub fn partial_fit_sparse<X: Float>(&mut self, x: &CsrView<'_, X>) -> Result<()> {
        self.add(x.shape().1, |params| params.fit_sparse(x))
    }

    /// Merges the `fit` of a batch that has this many `features`.
    fn add(
        &mut self,
        features: usize,
        fit: impl FnOnce(&ScalerParams<K>) -> Result<Self>,
    ) -> Result<()> {
        check_features(features, self.features)?;
        let (batch, mut state) = (fit(&self.params)?, self.state.clone());
        K::REDUCTION.merge(self.features, &mut state, &batch.state);
        if !state.iter().all(|number| number.is_finite()) {
            return Err(Error::overflow());
        }
        self.state = state;
        Ok(())
    }

    /// The scaled rows, in `f32` if that holds `X`, and otherwise in `f64`.
    pub fn transform<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
    ) -> Result<Array2<Promoted<f32, X>>> {
        map_on_host(self.runtime()?, K::TRANSFORM, &self.forward::<X>(), &host_matrix(x.into()))
    }

    /// [`transform`](Self::transform) for input on the GPU, into a row-major buffer beside it.
    pub fn transform_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
    ) -> Result<DeviceBuffer<Promoted<f32, X>>> {
        map_on_device(x, self.runtime()?, K::TRANSFORM, &self.forward::<X>())
    }

    /// The rows that would be scaled to these.
    pub fn inverse_transform<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
    ) -> Result<Array2<Promoted<f32, X>>> {
        map_on_host(self.runtime()?, K::INVERSE, &self.inverse::<X>(), &host_matrix(x.into()))
    }

    /// [`inverse_transform`](Self::inverse_transform) for input on the GPU.
    pub fn inverse_transform_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
    ) -> Result<DeviceBuffer<Promoted<f32, X>>> {
        map_on_device(x, self.runtime()?, K::INVERSE, &self.inverse::<X>())
    }

    /// The scaled value of each stored entry. With the indices of `x`, they make the result.
    pub fn transform_sparse<X: Float>(&self, x: &CsrView<'_, X>) -> Result<Vec<X>> {
        self.scale_sparse(x, f64::recip)
    }

    /// The inverse of [`transform_sparse`](Self::transform_sparse).
    pub fn inverse_transform_sparse<X: Float>(&self, x: &CsrView<'_, X>) -> Result<Vec<X>> {
        self.scale_sparse(x, |divisor| divisor)
    }

    /// `factor` gives a column's factor from what the transform divides it by.
    fn scale_sparse<X: Float>(&self, x: &CsrView<'_, X>, factor: fn(f64) -> f64) -> Result<Vec<X>> {
        let Affine { steps, shift, scale, .. } = self.params.kind.map(&self.state);
        if matches!(steps, Steps::MultiplyThenAdd) || shift.iter().any(|&shift| shift != 0.0) {
            return Err(shifts_zeros());
        }
        let factors: Vec<_> = scale.into_iter().map(factor).collect();
        let op = ScaleEntries::Columns(&factors);
        scale_entries(self.runtime()?, op, &x.matrix, &Cancellation::default())
    }

    fn forward<X: Element>(&self) -> Rescale {
        let Affine { steps, shift, scale, clip } = self.params.kind.map(&self.state);
        Rescale::new(steps, shift, scale, clip, precision::<f32, X>())
    }

    fn inverse<X: Element>(&self) -> Rescale {
        let Affine { steps, shift, scale, .. } = self.params.kind.map(&self.state);
        let steps = match steps {
            Steps::SubtractThenDivide => Steps::MultiplyThenAdd,
            Steps::MultiplyThenAdd => Steps::SubtractThenDivide,
            Steps::FillMissing => unreachable!("a scaler fills nothing"),
        };
        Rescale::new(steps, shift, scale, None, precision::<f32, X>())
    }

    fn runtime(&self) -> Result<&Runtime> {
        Runtime::or_global(&self.params.runtime)
    }
}
