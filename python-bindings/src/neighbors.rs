//! Neighbours, DBSCAN and silhouettes of gapless float32 or float64 arrays.

use std::hash::BuildHasher;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ferrolane::alloc::lock;
use ferrolane::internal::{self, Density};
use ferrolane::{Metric, Neighbors};
use ferrolane_kernels::Values;
use ferrolane_kernels::cpu::threads;
use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use rustc_hash::FxBuildHasher;

use crate::errors::{OrRaise, invalid};
use crate::fit::{Floats, optional_slice};
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;
use crate::variants::extract_variants;

/// The training rows are hashed in pieces of this many bytes.
const PIECE_BYTES: usize = 16 << 10;

/// A call checks at least this many pieces, and one part in this many of them for each query.
const CHECKED: (usize, usize) = (256, 32);

/// A thread hashes this many pieces at a time.
const PIECES_PER_TASK: usize = 32;

type Integers<'py> = Bound<'py, PyArray1<isize>>;

pub enum Matrix<'py> {
    Single(PyReadonlyArray2<'py, f32>),
    Double(PyReadonlyArray2<'py, f64>),
}
extract_variants!(Matrix: Single, Double);

impl Matrix<'_> {
    /// Its values, and its number of columns.
    fn view(&self) -> PyResult<(Values<'_>, usize)> {
        match self {
            Self::Single(x) if x.is_c_contiguous() => {
                Ok((Values::Single(x.as_slice()?), x.shape()[1]))
            }
            Self::Double(x) if x.is_c_contiguous() => {
                Ok((Values::Double(x.as_slice()?), x.shape()[1]))
            }
            _ => Err(invalid("a row-major array is needed")),
        }
    }
}

fn metric(is_cosine: bool) -> Metric {
    if is_cosine { Metric::Cosine } else { Metric::Euclidean }
}

/// The indexes of one set of training rows, and the hashes that show whether those have changed.
#[pyclass(frozen, module = "ferrolane._ferrolane")]
pub struct Searcher {
    searcher: internal::Searcher,
    hashes: Vec<u64>,
    /// The checks so far. Each partial one starts a piece later than the last.
    checks: AtomicUsize,
}

#[pymethods]
impl Searcher {
    /// `source` is the bytes that `train` was made from.
    #[new]
    fn new(
        train: Matrix<'_>,
        source: PyReadonlyArray1<'_, u8>,
        is_cosine: bool,
        context: Option<&Settings>,
    ) -> PyResult<Self> {
        let (runtime, train, bytes) =
            (settings::runtime(context).or_raise()?, train.view()?, source.as_slice()?);
        let (_, threads) = settings::resolve(context).or_raise()?;
        run_interruptible(source.py(), |cancellation| {
            let mut hashes = vec![0; bytes.len().div_ceil(PIECE_BYTES)];
            let pieces =
                hashes.chunks_mut(PIECES_PER_TASK).zip(bytes.chunks(PIECES_PER_TASK * PIECE_BYTES));
            share_out(threads, pieces, |(hashes, bytes)| {
                hashes
                    .iter_mut()
                    .zip(bytes.chunks(PIECE_BYTES))
                    .for_each(|(hash, piece)| *hash = FxBuildHasher.hash_one(piece));
            });
            let searcher =
                internal::Searcher::new(&runtime, train, metric(is_cosine), cancellation)?;
            Ok(Self { searcher, hashes, checks: AtomicUsize::new(0) })
        })
    }

    /// Whether `source` is as it was, as far as a call of this many `queries` can afford to look.
    fn matches(
        &self,
        source: PyReadonlyArray1<'_, u8>,
        queries: usize,
        context: Option<&Settings>,
    ) -> PyResult<bool> {
        let (_, threads) = settings::resolve(context).or_raise()?;
        let (bytes, pieces) = (source.as_slice()?, self.hashes.len());
        let checked = CHECKED.0.max(pieces.saturating_mul(queries.saturating_sub(1)) / CHECKED.1);
        let step = pieces.div_ceil(checked).max(1);
        let chosen =
            Vec::from_iter((self.checks.fetch_add(1, Relaxed) % step..pieces).step_by(step));
        let differs = AtomicBool::new(bytes.len().div_ceil(PIECE_BYTES) != pieces);
        let has_changed = |&piece: &usize| {
            bytes
                .chunks(PIECE_BYTES)
                .nth(piece)
                .is_none_or(|now| FxBuildHasher.hash_one(now) != self.hashes[piece])
        };
        source.py().detach(|| {
            share_out(threads, chosen.chunks(PIECES_PER_TASK), |some| {
                differs.fetch_or(some.iter().any(has_changed), Relaxed);
            });
        });
        Ok(!differs.into_inner())
    }

    /// Whether the next call uses an index.
    #[getter]
    fn is_indexed(&self) -> bool {
        self.searcher.is_indexed()
    }

    /// The flat distances and indices of the `count` nearest rows. Without `queries`, each row asks about the others.
    fn nearest<'py>(
        &self,
        py: Python<'py>,
        train: Matrix<'py>,
        queries: Option<Matrix<'py>>,
        count: usize,
        context: Option<&Settings>,
    ) -> PyResult<(Floats<'py>, Integers<'py>)> {
        let (runtime, rows) =
            (settings::runtime(context).or_raise()?, self.rows(&train, &queries)?);
        let found = run_interruptible(py, |cancellation| {
            self.searcher.nearest(&runtime, rows, count, cancellation)
        })?;
        Ok((PyArray1::from_vec(py, found.distances), integers(py, found.indices)))
    }

    /// The same for the rows within `radius`, and where each query's start.
    fn within<'py>(
        &self,
        py: Python<'py>,
        train: Matrix<'py>,
        queries: Option<Matrix<'py>>,
        radius: f64,
        by_distance: bool,
        context: Option<&Settings>,
    ) -> PyResult<(Floats<'py>, Integers<'py>, Integers<'py>)> {
        let (runtime, rows) =
            (settings::runtime(context).or_raise()?, self.rows(&train, &queries)?);
        let Neighbors { pointers, indices, distances, .. } = run_interruptible(py, |stop| {
            self.searcher.within(&runtime, rows, (radius, by_distance), stop)
        })?;
        Ok((PyArray1::from_vec(py, distances), integers(py, indices), integers(py, pointers)))
    }
}

impl Searcher {
    fn rows<'a>(
        &self,
        train: &'a Matrix<'_>,
        queries: &'a Option<Matrix<'_>>,
    ) -> PyResult<(Values<'a>, Option<Values<'a>>)> {
        let (train, queries) = (train.view()?, queries.as_ref().map(Matrix::view).transpose()?);
        match [Some(train), queries].iter().flatten().all(|x| x.1 == self.searcher.shape().1) {
            true => Ok((train.0, queries.map(|x| x.0))),
            false => {
                Err(invalid("the rows have another number of features than the training rows"))
            }
        }
    }
}

fn integers(py: Python<'_>, values: Vec<usize>) -> Integers<'_> {
    PyArray1::from_vec(py, bytemuck::cast_vec(values))
}

fn share_out<I: ExactSizeIterator + Send>(threads: usize, items: I, job: impl Fn(I::Item) + Sync) {
    let (threads, items) = (threads.min(items.len()), Mutex::new(items));
    let next = || lock(&items).next();
    threads::run(threads, &|_| std::iter::from_fn(next).for_each(&job));
}

/// Each row's label, and whether it is a core row.
#[pyfunction]
pub fn dbscan<'py>(
    py: Python<'py>,
    x: Matrix<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    eps: f64,
    min_samples: f64,
    is_cosine: bool,
    context: Option<&Settings>,
) -> PyResult<(Integers<'py>, Bound<'py, PyArray1<bool>>)> {
    let (runtime, x) = (settings::runtime(context).or_raise()?, x.view()?);
    let weights = optional_slice(&weights)?;
    let density = Density { metric: metric(is_cosine), eps, min_samples };
    let fit = run_interruptible(py, |cancellation| {
        internal::dbscan(&runtime, x, weights, density, cancellation)
    })?;
    Ok((PyArray1::from_vec(py, fit.labels), PyArray1::from_vec(py, fit.is_core)))
}

/// Each row's silhouette. `labels` numbers the clusters from 0.
#[pyfunction]
pub fn silhouettes<'py>(
    x: Matrix<'py>,
    labels: PyReadonlyArray1<'py, usize>,
    is_cosine: bool,
    context: Option<&Settings>,
) -> PyResult<Floats<'py>> {
    let (py, runtime) = (labels.py(), settings::runtime(context).or_raise()?);
    let (x, labels) = (x.view()?, labels.as_slice()?);
    let found = run_interruptible(py, |stop| {
        internal::silhouettes(&runtime, x, labels, metric(is_cosine), stop)
    })?;
    Ok(PyArray1::from_vec(py, found))
}
