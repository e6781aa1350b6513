//! Exact nearest neighbours, and the models and measures that are built on distances between rows.

pub mod clusters;
pub mod supervised;

use std::borrow::Cow;
use std::sync::Arc;

use ferrolane_kernels::{NoMemory, Output, Precision, Values};
use ndarray::{Array2, AsArray, Ix2};

use crate::cancellation::Cancellation;
use crate::error::{Result, check_features, check_not_empty, require_finite};
use crate::exec::dataset::take_rows;
use crate::input::{DeviceView, Element, Input};
use crate::runtime::Runtime;
use crate::solvers::bad_input::not_finite;
use crate::solvers::neighbours::results::Neighbors;
use crate::solvers::neighbours::{Metric, Searcher};

/// Finite, gapless rows on the host, in the least precision that holds them.
#[derive(Debug)]
enum Packed<'a> {
    Single(Cow<'a, [f32]>),
    Double(Cow<'a, [f64]>),
}

impl<'a> Packed<'a> {
    /// Borrows `x` if it has that form already.
    fn of(runtime: &Runtime, x: &Input<'a>) -> Result<Self> {
        check_not_empty(x.shape())?;
        require_finite("X", not_finite(runtime, x)?)?;
        Ok(match x.precision() {
            Precision::Single => Self::Single(Self::values_of(runtime, x)?),
            Precision::Double => Self::Double(Self::values_of(runtime, x)?),
        })
    }

    fn values_of<T: bytemuck::Pod>(runtime: &Runtime, x: &Input<'a>) -> Result<Cow<'a, [T]>> {
        if let Input::Host(x) = x
            && let Some(bytes) = x.as_packed_rows(x.precision())
        {
            return Ok(bytemuck::cast_slice(bytes).into());
        }
        let (mut values, rows) =
            (NoMemory::zeroed(x.shape().0, x.shape().1)?, Vec::from_iter(0..x.shape().0));
        take_rows(runtime, x, &rows, x.precision(), Output::new(&mut values))?;
        Ok(values.into())
    }

    fn into_owned(self) -> Result<Packed<'static>> {
        fn owned<T: Copy>(values: Cow<'_, [T]>) -> Result<Cow<'static, [T]>> {
            Ok(match values {
                Cow::Borrowed(values) => NoMemory::copied(values)?.into(),
                Cow::Owned(values) => values.into(),
            })
        }
        Ok(match self {
            Self::Single(values) => Packed::Single(owned(values)?),
            Self::Double(values) => Packed::Double(owned(values)?),
        })
    }

    fn values(&self) -> Values<'_> {
        match self {
            Self::Single(values) => Values::Single(values),
            Self::Double(values) => Values::Double(values),
        }
    }
}

/// The settings of a [`NearestNeighbors`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NeighborsParams {
    metric: Metric,
    runtime: Option<Runtime>,
}

/// A copy of some training rows, to find the exact neighbours of queries among. It makes an index once
/// it has been asked enough to repay one.
///
/// ```
/// use ferrolane::NearestNeighbors;
/// use ferrolane::ndarray::array;
///
/// let model = NearestNeighbors::params().fit(&array![[4.0], [4.0], [9.0]])?;
/// let (distances, indices) = model.kneighbors(&array![[8.0]], 2)?;
/// assert_eq!((distances, indices), (array![[1.0, 4.0]], array![[2, 0]]));
/// # Ok::<(), ferrolane::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct NearestNeighbors {
    fitted: Arc<(Packed<'static>, Searcher)>,
    runtime: Option<Runtime>,
}

/// The distances of each query's neighbours, and their indices among the training rows.
pub type Nearest = (Array2<f64>, Array2<usize>);

impl NeighborsParams {
    /// How rows are measured. The default is the Euclidean distance.
    pub fn metric(self, metric: Metric) -> Self {
        Self { metric, ..self }
    }

    /// Searches on `runtime`.
    pub fn on(self, runtime: &Runtime) -> Self {
        Self { runtime: Some(runtime.clone()), ..self }
    }

    /// Copies training rows of any strides.
    pub fn fit<'a, X: Element>(&self, x: impl AsArray<'a, X, Ix2>) -> Result<NearestNeighbors> {
        self.fit_input(&Input::on_host(x.into()))
    }

    /// [`fit`](Self::fit) for input on the GPU. The copy is on the host.
    pub fn fit_device<X: Element>(&self, x: &DeviceView<'_, X>) -> Result<NearestNeighbors> {
        self.fit_input(&Input::on_device(x))
    }

    fn fit_input(&self, x: &Input<'_>) -> Result<NearestNeighbors> {
        let runtime = Runtime::or_global(&self.runtime)?;
        let rows = Packed::of(runtime, x)?.into_owned()?;
        let searcher = Searcher::new(
            runtime,
            (rows.values(), x.shape().1),
            self.metric,
            &Cancellation::default(),
        )?;
        Ok(NearestNeighbors { fitted: Arc::new((rows, searcher)), runtime: self.runtime.clone() })
    }
}

impl NearestNeighbors {
    /// The settings of a fit.
    pub fn params() -> NeighborsParams {
        NeighborsParams::default()
    }

    /// The number of training rows.
    pub fn n_samples(&self) -> usize {
        self.fitted.1.shape().0
    }

    /// The `n_neighbors` nearest training rows to each row of `x`, by rising distance and then index.
    pub fn kneighbors<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        n_neighbors: usize,
    ) -> Result<Nearest> {
        self.nearest(Some(&Input::on_host(x.into())), n_neighbors)
    }

    /// [`kneighbors`](Self::kneighbors) for input on the GPU. The results are on the host.
    pub fn kneighbors_device<X: Element>(
        &self,
        x: &DeviceView<'_, X>,
        n_neighbors: usize,
    ) -> Result<Nearest> {
        self.nearest(Some(&Input::on_device(x)), n_neighbors)
    }

    /// [`kneighbors`](Self::kneighbors) of each training row among the others.
    pub fn kneighbors_of_training_rows(&self, n_neighbors: usize) -> Result<Nearest> {
        self.nearest(None, n_neighbors)
    }

    /// The training rows within `radius` of each row of `x`, by rising distance and then index.
    pub fn radius_neighbors<'a, X: Element>(
        &self,
        x: impl AsArray<'a, X, Ix2>,
        radius: f64,
    ) -> Result<Neighbors> {
        self.within(Some(&Input::on_host(x.into())), radius)
    }

    /// [`radius_neighbors`](Self::radius_neighbors) of each training row among the others.
    pub fn radius_neighbors_of_training_rows(&self, radius: f64) -> Result<Neighbors> {
        self.within(None, radius)
    }

    fn nearest(&self, x: Option<&Input<'_>>, count: usize) -> Result<Nearest> {
        let ((train, searcher), (runtime, x)) = (&*self.fitted, self.checked(x)?);
        let rows = (train.values(), x.as_ref().map(Packed::values));
        let found = searcher.nearest(runtime, rows, count, &Cancellation::default())?;
        let (shape, complete) =
            ((found.pointers.len() - 1, count), "each query has as many neighbours");
        let distances = Array2::from_shape_vec(shape, found.distances).expect(complete);
        Ok((distances, Array2::from_shape_vec(shape, found.indices).expect(complete)))
    }

    fn within(&self, x: Option<&Input<'_>>, radius: f64) -> Result<Neighbors> {
        let ((train, searcher), (runtime, x)) = (&*self.fitted, self.checked(x)?);
        let rows = (train.values(), x.as_ref().map(Packed::values));
        searcher.within(runtime, rows, (radius, true), &Cancellation::default())
    }

    fn checked<'a>(&self, x: Option<&Input<'a>>) -> Result<(&Runtime, Option<Packed<'a>>)> {
        let (runtime, expected) = (Runtime::or_global(&self.runtime)?, self.fitted.1.shape().1);
        x.map_or(Ok(()), |x| check_features(x.shape().1, expected))?;
        Ok((runtime, x.map(|x| Packed::of(runtime, x)).transpose()?))
    }
}
