//! KMeans.

mod batches;
pub mod minibatch;
pub mod params;

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use ferrolane_alloc::{DeviceBuffer, lock};
use ferrolane_kernels::ops::kmeans::{Centres, MAX_CENTRES, Query};
use ferrolane_kernels::{CsrMatrix, ExactSum, HostMatrix, NonFinite, RowOp};
use ndarray::{Array1, Array2, ArrayView1, AsArray, Ix1, Ix2};

use crate::cancellation::Cancellation;
use crate::error::{Error, Result, require_finite};
use crate::exec::gpu::Destination;
use crate::exec::queue::{ResultSink, collect};
use crate::exec::sparse::map_sparse;
use crate::exec::{map_on_device, on_device, on_host};
use crate::input::{DeviceView, Element, Float, Promoted, host_matrix, precision};
use crate::runtime::Runtime;
use crate::sparse_input::CsrView;
use crate::weights::with_weights;

const PREDICT: &str = "KMeans.predict";
const TRANSFORM: &str = "KMeans.transform";
const SCORE: &str = "KMeans.score";

/// A fitted set of centres. Clones are cheap.
///
/// A label is the nearest centre by squared differences summed in `f64`, the lowest index winning
/// a tie. It is the same on every device and instruction set, at every thread count.
///
/// ```
/// use ferrolane::ndarray::array;
/// use ferrolane::KMeans;
///
/// let x = array![[0.0_f32], [1.0], [10.0], [11.0]];
/// let fit = KMeans::<f32>::params(2).seed(7).fit(&x, None)?;
/// let labels = fit.model.predict(&array![[0.2_f32], [0.8], [9.0]])?;
/// assert!(labels[0] == labels[1] && labels[1] != labels[2]);
/// # Ok::<(), ferrolane::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KMeans<F> {
    centres: Arc<Centres>,
    runtime: Option<Runtime>,
    types: PhantomData<F>,
}

/// Checks and copies a matrix of centres.
pub fn centres(matrix: &HostMatrix<'_>) -> Result<Centres> {
    let (count, features) = (matrix.rows(), matrix.cols());
    if features == 0 || !(1..=MAX_CENTRES).contains(&count) {
        let needed = format!("from 1 to {MAX_CENTRES} centers of at least 1 feature are needed");
        return Err(Error::Invalid(format!("the centers are {count} x {features}, but {needed}")));
    }
    let values = matrix.to_f64()?;
    require_finite("the array of centers", NonFinite::among(&values))?;
    Ok(Centres::new(values, features))
}

impl<F: Float> KMeans<F> {
    /// A model with one centre for each row of `centers`.
    pub fn from_centers<'a>(centers: impl AsArray<'a, F, Ix2>) -> Result<Self> {
        Ok(Self {
            centres: Arc::new(centres(&host_matrix(centers.into()))?),
            runtime: None,
            types: PhantomData,
        })
    }

    /// A clone that runs on `runtime`.
    pub fn on(&self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self.clone() }
    }

    /// The centres, one in each row.
    pub fn centers(&self) -> Array2<F> {
        let features = self.n_features();
        Array2::from_shape_fn((self.n_clusters(), features), |(c, j)| {
            F::from_f64(self.centres.values()[c * features + j])
        })
    }

    /// The number of centres.
    pub fn n_clusters(&self) -> usize {
        self.centres.count()
    }

    /// The number of columns that input must have.
    pub fn n_features(&self) -> usize {
        self.centres.features()
    }

    /// The label of each row, for input of any strides.
    pub fn predict<'a, X: Element>(&self, x: impl AsArray<'a, X, Ix2>) -> Result<Array1<i32>> {
        let x = host_matrix(x.into());
        let op = self.op::<X>(Query::Label, x.rows());
        collect(Ix1(x.rows()), |sink| {
            on_host(self.runtime()?, PREDICT, &*op, &x, sink, &Cancellation::default())
        })
    }

    /// The Euclidean distance from each row to each centre.
    pub fn transform<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
    ) -> Result<Array2<Promoted<F, X>>> {
        let x = host_matrix(x.into());
        let op = self.op::<X>(Query::Distances, x.rows());
        collect(Ix2(x.rows(), self.n_clusters()), |sink| {
            on_host(self.runtime()?, TRANSFORM, &*op, &x, sink, &Cancellation::default())
        })
    }

    /// Minus the weighted sum of squared distances to the nearest centres. Like a label, it is the
    /// same on every route.
    pub fn score<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<f64> {
        let x = host_matrix(x.into());
        let op = self.op::<X>(Query::SquaredDistance, x.rows());
        score(x.rows(), weights, |sink| {
            on_host(self.runtime()?, SCORE, &*op, &x, sink, &Cancellation::default())
        })
    }

    /// [`predict`](Self::predict) for sparse input. A row that is as near to two centres as rounding
    /// can tell may get another label than its dense copy.
    pub fn predict_sparse<X: Float>(&self, x: &CsrView<'_, X>) -> Result<Array1<i32>> {
        self.map_sparse(PREDICT, Query::Label, x, |label| label as i32).map(Array1::from)
    }

    /// [`transform`](Self::transform) for sparse input.
    pub fn transform_sparse<X: Float>(&self, x: &CsrView<'_, X>) -> Result<Array2<Promoted<F, X>>> {
        let distances = self.map_sparse(TRANSFORM, Query::Distances, x, Float::from_f64)?;
        let shape = (x.shape().0, self.n_clusters());
        Ok(Array2::from_shape_vec(shape, distances)
            .expect("each row has a distance to each centre"))
    }

    /// [`score`](Self::score) for sparse input.
    pub fn score_sparse<X: Float>(
        &self,
        x: &CsrView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<f64> {
        score_sparse(self.runtime()?, &self.centres, &x.matrix, weights, &Cancellation::default())
    }

    /// [`predict`](Self::predict) for input on the GPU, into a buffer beside it.
    pub fn predict_device<X: Element>(&self, x: &DeviceView<'_, X>) -> Result<DeviceBuffer<i32>> {
        map_on_device(x, self.runtime()?, PREDICT, &*self.op::<X>(Query::Label, x.shape().0))
    }

    /// [`transform`](Self::transform) for input on the GPU, into a row-major buffer beside it.
    pub fn transform_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
    ) -> Result<DeviceBuffer<Promoted<F, X>>> {
        map_on_device(x, self.runtime()?, TRANSFORM, &*self.op::<X>(Query::Distances, x.shape().0))
    }

    /// [`score`](Self::score) for input on the GPU.
    pub fn score_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
        weights: Option<ArrayView1<'_, f64>>,
    ) -> Result<f64> {
        let op = self.op::<X>(Query::SquaredDistance, x.shape().0);
        score(x.shape().0, weights, |sink| {
            on_device(
                self.runtime()?,
                SCORE,
                &*op,
                x,
                Destination::host(sink),
                &Cancellation::default(),
            )
        })
    }

    fn map_sparse<X, T: bytemuck::Pod + Send>(
        &self,
        method: &'static str,
        query: Query,
        x: &CsrView<'_, X>,
        convert: fn(f64) -> T,
    ) -> Result<Vec<T>> {
        let op = self.centres.for_sparse_rows()?.op(query);
        map_sparse(self.runtime()?, method, (&op, convert), &x.matrix, &Cancellation::default())
    }

    fn op<X: Element>(&self, query: Query, rows: usize) -> Box<dyn RowOp + '_> {
        self.centres.op(query, precision::<F, X>(), rows)
    }

    fn runtime(&self) -> Result<&Runtime> {
        Runtime::or_global(&self.runtime)
    }
}

/// Checks the weights, and negates the sum that `run` makes.
pub fn score(
    rows: usize,
    weights: Option<ArrayView1<'_, f64>>,
    run: impl FnOnce(ResultSink<'_>) -> Result<()>,
) -> Result<f64> {
    let total = Mutex::default();
    with_weights(rows, weights, |weights| run(ResultSink::Sum { weights, total: &total }))?;
    Ok(-lock(&total).value())
}

/// Minus the weighted sum of squared distances from sparse rows to their nearest centres.
pub fn score_sparse(
    runtime: &Runtime,
    centres: &Centres,
    x: &CsrMatrix<'_>,
    weights: Option<ArrayView1<'_, f64>>,
    cancellation: &Cancellation<'_>,
) -> Result<f64> {
    with_weights(x.shape().0, weights, |weights| {
        let op = centres.for_sparse_rows()?.op(Query::SquaredDistance);
        let distances = map_sparse(runtime, SCORE, (&op, |distance| distance), x, cancellation)?;
        Ok(-ExactSum::weighted(&distances, weights))
    })
}
