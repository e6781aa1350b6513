//! Linear and ridge regression.

pub mod elastic_net;
pub mod params;

use std::marker::PhantomData;
use std::sync::Arc;

use ferrolane_alloc::DeviceBuffer;
use ferrolane_kernels::ops::least_squares::sparse::add_transposed_product;
use ferrolane_kernels::ops::linear::Linear;
use ferrolane_kernels::{CsrMatrix, Form, HostMatrix};
use ndarray::{Array, Array1, Array2, AsArray, Axis, Dimension, Ix1, Ix2, aview1};

use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::exec::queue::collect;
use crate::exec::sparse::{SparseDataset, map_sparse};
use crate::exec::workers::Workers;
use crate::exec::{map_on_device, on_host};
use crate::input::{DeviceView, Element, Float, Promoted, host_matrix, precision};
use crate::runtime::Runtime;
use crate::sparse_input::CsrView;

const PREDICT: &str = "LinearRegression.predict";

/// A fitted linear model. `D` is the dimension of its predictions: [`Ix1`](type@Ix1) for one
/// target, [`Ix2`](type@Ix2) for many. Clones are cheap.
///
/// ```
/// use ferrolane::ndarray::array;
/// use ferrolane::LinearRegression;
///
/// let x = array![[0.0_f32], [1.0], [2.0]];
/// let model = LinearRegression::<f32>::params().fit(&x, &[1, 3, 5], None)?.model;
/// assert_eq!(model.predict(&array![[10.0_f32]])?, array![21.0]);
/// # Ok::<(), ferrolane::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LinearRegression<F, D = Ix1> {
    model: Arc<Linear>,
    runtime: Option<Runtime>,
    types: PhantomData<(F, D)>,
}

/// Checks and copies `coef`, which is targets by features, and a column of intercepts.
pub fn linear(coef: &HostMatrix<'_>, intercept: &HostMatrix<'_>) -> Result<Linear> {
    let (targets, features, intercepts) = (coef.rows(), coef.cols(), intercept.rows());
    if targets == 0 || features == 0 {
        return Err(Error::Invalid(format!(
            "coef is {targets} x {features}, but a target and a feature are needed"
        )));
    }
    if intercepts != targets {
        return Err(Error::Invalid(format!(
            "there are {intercepts} intercepts, but coef has {targets} target(s)"
        )));
    }
    Ok(Linear::new(coef.to_f64()?, intercept.to_f64()?))
}

impl<F: Float> LinearRegression<F, Ix1> {
    /// A model with one target.
    pub fn from_coef<'a>(coef: impl AsArray<'a, F>, intercept: F) -> Result<Self> {
        Self::build(
            &host_matrix(coef.into().insert_axis(Axis(0))),
            &host_matrix(aview1(&[intercept]).insert_axis(Axis(1))),
        )
    }

    /// The coefficient of each feature.
    pub fn coef(&self) -> Array1<F> {
        self.model.coef().iter().map(|&value| F::from_f64(value)).collect()
    }

    /// The intercept.
    pub fn intercept(&self) -> F {
        F::from_f64(self.model.intercept()[0])
    }
}

impl<F: Float> LinearRegression<F, Ix2> {
    /// A model with a row of `coef`, and an intercept, for each target.
    pub fn from_coefs<'a, 'b>(
        coef: impl AsArray<'a, F, Ix2>,
        intercept: impl AsArray<'b, F>,
    ) -> Result<Self> {
        Self::build(&host_matrix(coef.into()), &host_matrix(intercept.into().insert_axis(Axis(1))))
    }

    /// The coefficients, targets by features.
    pub fn coef(&self) -> Array2<F> {
        let features = self.n_features();
        Array2::from_shape_fn((self.n_targets(), features), |(t, j)| {
            F::from_f64(self.model.coef()[t * features + j])
        })
    }

    /// The intercept of each target.
    pub fn intercept(&self) -> Array1<F> {
        self.model.intercept().iter().map(|&value| F::from_f64(value)).collect()
    }
}

impl<F: Float, D: Dimension> LinearRegression<F, D> {
    fn build(coef: &HostMatrix<'_>, intercept: &HostMatrix<'_>) -> Result<Self> {
        Ok(Self { model: Arc::new(linear(coef, intercept)?), runtime: None, types: PhantomData })
    }

    /// A clone that runs on `runtime`.
    pub fn on(&self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self.clone() }
    }

    /// The number of columns that input must have.
    pub fn n_features(&self) -> usize {
        self.model.features()
    }

    /// The number of values predicted for each row.
    pub fn n_targets(&self) -> usize {
        self.model.intercept().len()
    }

    /// `x @ coef.T + intercept`, for input of any strides. Overflow gives infinity, not an error.
    pub fn predict<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
    ) -> Result<Array<Promoted<F, X>, D>> {
        let (x, op) = (host_matrix(x.into()), self.model.predict(precision::<F, X>())?);
        collect(self.shape_for(x.rows()), |sink| {
            on_host(
                Runtime::or_global(&self.runtime)?,
                PREDICT,
                op,
                &x,
                sink,
                &Cancellation::default(),
            )
        })
    }

    /// [`predict`](Self::predict) for sparse input.
    pub fn predict_sparse<X: Float>(&self, x: &CsrView<'_, X>) -> Result<Array<Promoted<F, X>, D>> {
        let (runtime, op) = (Runtime::or_global(&self.runtime)?, self.model.predict_sparse()?);
        let values = map_sparse(
            runtime,
            PREDICT,
            (op, Float::from_f64),
            &x.matrix,
            &Cancellation::default(),
        )?;
        Ok(Array::from_shape_vec(self.shape_for(x.shape().0), values)
            .expect("each row has every target"))
    }

    /// The shape of the predictions for this many `rows`.
    fn shape_for(&self, rows: usize) -> D {
        let mut shape = D::zeros(D::NDIM.unwrap_or(2));
        shape
            .slice_mut()
            .iter_mut()
            .zip([rows, self.n_targets()])
            .for_each(|(axis, len)| *axis = len);
        shape
    }

    /// [`predict`](Self::predict) for input on the GPU, into a row-major buffer beside it.
    pub fn predict_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
    ) -> Result<DeviceBuffer<Promoted<F, X>>> {
        map_on_device(
            x,
            Runtime::or_global(&self.runtime)?,
            PREDICT,
            self.model.predict(precision::<F, X>())?,
        )
    }
}

/// The product, as `[row][target]`, of a matrix that is stored by column with `coef`, which is
/// `[feature][target]`. Converting it to CSR would take longer than a product with a few targets.
pub fn multiply_by_column(
    runtime: &Runtime,
    transposed: &CsrMatrix<'_>,
    coef: &[f64],
    cancellation: &Cancellation<'_>,
) -> Result<Vec<f64>> {
    let (features, rows) = transposed.shape();
    let targets = coef.len().checked_div(features).unwrap_or(0);
    if targets == 0 || coef.len() != features * targets {
        return Err(Error::Invalid("the coefficients do not suit X".into()));
    }
    let executor = (runtime, Workers::new(runtime.threads, cancellation));
    let columns = SparseDataset::new(Form::AsStored, executor, (transposed, None), targets)?;
    let mut sums = columns.sum(((1 + rows) * targets, targets), |part, sums| {
        let factors = &coef[part.rows.start * targets..part.rows.end * targets];
        add_transposed_product(&part.x, factors, targets, sums);
        Ok(())
    })?;
    // The first sums are those of the factors alone.
    sums.drain(..targets);
    Ok(sums)
}
