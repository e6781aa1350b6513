//! KMeans fits, of rows on this machine or in other processes.

use ferrolane::internal::{self, Cancellation, ChooseFarthest, Clustering, Plan, Run, Start};
use ferrolane_kernels::ops::kmeans::Centres;
use numpy::{PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::fit::{checked_weights, input, precision};
use crate::host::{self, Array};
use crate::remote_passes::{RemotePasses, centres_array};
use crate::settings::{self, Settings};
use crate::signals::{Callbacks, run_interruptible, run_verbose};
use crate::sparse::Csr;
use crate::variants::extract_variants;

/// Python's form of a [`Start`].
pub enum Given<'py> {
    PlusPlus((usize, PyReadonlyArray1<'py, f64>)),
    Centres(Array<'py>),
    Rows(Vec<usize>),
}
extract_variants!(Given: PlusPlus, Centres, Rows);

impl Given<'_> {
    fn start(&self) -> PyResult<Start> {
        Ok(match self {
            Self::PlusPlus((first, draws)) => {
                Start::PlusPlus { first: *first, draws: draws.as_array().to_vec() }
            }
            Self::Centres(centres) => {
                Start::Centres(internal::centres(&host::matrix(centres)?).or_raise()?.into())
            }
            Self::Rows(rows) => Start::Rows(rows.clone()),
        })
    }
}

/// The attributes of `Job` in `_estimators/kmeans_fit.py`.
#[derive(FromPyObject)]
pub struct Job<'py> {
    starts: Vec<Given<'py>>,
    clusters: usize,
    max_iter: usize,
    tol: f64,
    double: bool,
    say: Option<Py<PyAny>>,
}

/// The centres, the labels, the inertia, the iterations and the absolute tolerance.
type KMeansFitResult<'py> = (Bound<'py, PyArray2<f64>>, Bound<'py, PyArray1<i32>>, f64, usize, f64);

impl<'py> Job<'py> {
    /// Calls `fit` with the plan of this job, without the GIL.
    fn run(
        &self,
        py: Python<'py>,
        choose_farthest: Option<&ChooseFarthest<'_>>,
        fit: impl FnOnce(&Plan<'_>, &Cancellation<'_>) -> ferrolane::Result<Run> + Send,
    ) -> PyResult<KMeansFitResult<'py>> {
        let starts = self.starts.iter().map(Given::start).collect::<PyResult<Vec<_>>>()?;
        let plan = Plan {
            clusters: self.clusters,
            runs: starts.len(),
            start: &|run, _| Ok(starts[run].clone()),
            is_plus_plus: matches!(starts[..], [Start::PlusPlus { .. }, ..]),
            max_iter: self.max_iter,
            tol: self.tol,
            precision: precision(self.double),
            reports_inertia: self.say.is_some(),
            choose_farthest,
        };
        let run = run_verbose(py, self.say.as_ref(), |cancellation| fit(&plan, cancellation))?;
        let Clustering { centres, labels, inertia } = run.clustering;
        let shape = [centres.count(), centres.features()];
        let centres = PyArray1::from_vec(py, centres.into_values()).reshape(shape)?;
        Ok((centres, PyArray1::from_vec(py, labels), inertia, run.iterations, run.tolerance))
    }
}

/// `choose_farthest` names the rows that empty clusters take.
#[pyfunction]
pub fn fit_kmeans<'py>(
    x: &Bound<'py, PyAny>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    job: Job<'py>,
    choose_farthest: Option<Py<PyAny>>,
    context: Option<&Settings>,
) -> PyResult<KMeansFitResult<'py>> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let x = input(x, &mut blocks)?;
    let (weights, callbacks) = (checked_weights(&weights, x.shape().0)?, &Callbacks::default());
    let choose = choose_farthest.as_ref().map(|choose| {
        move |centres: &Centres, labels: &[i32], count: usize| {
            callbacks.call(|py| {
                let labels = PyArray1::from_slice(py, labels);
                choose.call1(py, (centres_array(py, centres)?, labels, count))?.extract(py)
            })
        }
    });
    let choose = choose.as_ref().map(|choose| choose as &ChooseFarthest<'_>);
    let outcome = job.run(py, choose, |plan, cancellation| {
        internal::fit_kmeans(&runtime, x, weights, plan, cancellation)
    });
    callbacks.raised_or(py, outcome)
}

/// As [`fit_kmeans`], for sparse rows.
#[pyfunction]
pub fn fit_kmeans_sparse<'py>(
    py: Python<'py>,
    x: Csr<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    job: Job<'py>,
    context: Option<&Settings>,
) -> PyResult<KMeansFitResult<'py>> {
    let runtime = settings::runtime(context).or_raise()?;
    let (weights, x) = (x.checked(&weights)?, x.view()?);
    job.run(py, None, |plan, cancellation| {
        internal::fit_kmeans_sparse(&runtime, &x, weights, plan, cancellation)
    })
}

/// The rows that k-means++ chooses, given the first and a uniform number for each later candidate.
#[pyfunction]
pub fn seed_kmeans<'py>(
    x: &Bound<'py, PyAny>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    start: Given<'py>,
    clusters: usize,
    context: Option<&Settings>,
) -> PyResult<Vec<usize>> {
    let (py, runtime, mut blocks) = (x.py(), settings::runtime(context).or_raise()?, Vec::new());
    let (x, start) = (input(x, &mut blocks)?, start.start()?);
    let weights = checked_weights(&weights, x.shape().0)?;
    run_interruptible(py, |cancellation| {
        internal::seeds(&runtime, &x, weights, (&start, clusters), cancellation)
    })
}

/// As [`seed_kmeans`], for sparse rows.
#[pyfunction]
pub fn seed_kmeans_sparse<'py>(
    py: Python<'py>,
    x: Csr<'py>,
    weights: Option<PyReadonlyArray1<'py, f64>>,
    start: Given<'py>,
    clusters: usize,
    context: Option<&Settings>,
) -> PyResult<Vec<usize>> {
    let (runtime, start) = (settings::runtime(context).or_raise()?, start.start()?);
    let (weights, x) = (x.checked(&weights)?, x.view()?);
    run_interruptible(py, |cancellation| {
        internal::seeds_sparse(&runtime, &x, weights, (start, clusters), cancellation)
    })
}

/// As [`fit_kmeans`], for rows that only the methods of `passes` can reach. Its labels are empty.
#[pyfunction]
pub fn fit_kmeans_remotely<'py>(
    py: Python<'py>,
    passes: Py<PyAny>,
    shape: (usize, usize),
    job: Job<'py>,
) -> PyResult<KMeansFitResult<'py>> {
    let callbacks = Callbacks::default();
    let mut passes = RemotePasses { object: &passes, shape, callbacks: &callbacks };
    let outcome =
        job.run(py, None, |plan, cancellation| internal::best_run(&mut passes, plan, cancellation));
    callbacks.raised_or(py, outcome)
}
