//! A fitted model's parameters in Rust, and calls on them.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrolane::internal::{self, Cancellation, Destination, ResultSink, on_device, on_host};
use ferrolane::ndarray::ArrayView1;
use ferrolane::{Result, Runtime};
use ferrolane_kernels::ops::kmeans::{Centres, Query};
use ferrolane_kernels::ops::least_squares::LeaveOneOut;
use ferrolane_kernels::ops::linear::Linear;
use ferrolane_kernels::ops::logistic::{Link, SparseLink};
use ferrolane_kernels::ops::pca::Projection;
use ferrolane_kernels::ops::scaling::{Norm, Normalize, Rescale, Steps};
use ferrolane_kernels::{Chain, CpuOp, CsrMatrix, Order, RowOp, SparseOp, Then};
use numpy::{PyArray1, PyReadonlyArray1, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::device::DeviceArray;
use crate::errors::{OrRaise, invalid};
use crate::fit::precision;
use crate::host::{self, Array, Fingerprint};
use crate::logging::flush;
use crate::settings::{self, Settings};
use crate::signals::run_interruptible;
use crate::sparse::Csr;
use crate::trees::{NodeFormat, Sums, Trees};

/// Python names and records each call itself.
const METHOD: &str = "the call";

/// Below this many multiply-adds a call takes microseconds, and winning the GIL back from a busy
/// thread could take milliseconds.
const WORTH_RELEASING_THE_GIL: usize = 50_000;

/// An immutable copy of an estimator's fitted attributes.
#[pyclass(frozen, module = "ferrolane._ferrolane")]
pub struct Model {
    kind: Kind,
    sources: Vec<Fingerprint>,
}

enum Kind {
    Linear(Arc<Linear>),
    Classifier(Arc<Linear>, Link),
    LeaveOneOut(Projection, LeaveOneOut),
    Centres(Centres),
    Projection(Projection),
    Rescale(Rescale),
    Normalize(Normalize),
    Trees(Trees),
    /// Each model, and whether it computes in float64.
    Chain(Vec<(Py<Model>, bool)>),
}

/// What a model needs to know to choose its op.
#[derive(Clone, Copy)]
struct OpRequest {
    query: Query,
    double: bool,
    rows: usize,
    threads: usize,
}

type Borrower<'a> = dyn FnMut(&dyn RowOp) -> PyResult<()> + 'a;

#[pymethods]
impl Model {
    /// `coef` is targets by features. `sources` are the arrays that [`Self::matches`] compares.
    #[staticmethod]
    fn linear(coef: Array<'_>, intercept: Array<'_>, sources: Vec<Array<'_>>) -> PyResult<Self> {
        Self::new(
            Kind::Linear(
                internal::linear(&host::matrix(&coef)?, &host::matrix(&intercept)?)
                    .or_raise()?
                    .into(),
            ),
            &sources,
        )
    }

    /// A linear model whose scores go on to a `label`, or to probabilities by `softmax` or `sigmoids`.
    fn with_link(&self, name: &str) -> PyResult<Self> {
        let link = match name {
            "label" => Link::Label,
            "softmax" => Link::Softmax,
            "sigmoids" => Link::Sigmoids,
            _ => return Err(invalid(format!("there is no link called {name}"))),
        };
        match &self.kind {
            Kind::Linear(model) => Self::new(Kind::Classifier(model.clone(), link), &[]),
            _ => Err(invalid("only a linear model has a link")),
        }
    }

    /// With `z = (x - mean) @ vectors.T`, the products of `z ** 2` with the first `leverages` rows of
    /// `factors`, and of `z` with the rest. It computes in float64 only.
    #[staticmethod]
    fn leave_one_out(
        vectors: Array<'_>,
        mean: Array<'_>,
        factors: Array<'_>,
        leverages: usize,
    ) -> PyResult<Self> {
        let (projection, factors) = (projection(&vectors, &mean)?, host::matrix(&factors)?);
        if factors.cols() != vectors.shape()[0] || factors.rows() <= leverages {
            return Err(invalid("the vectors and the factors do not suit each other"));
        }
        let sums = LeaveOneOut::new(&factors.to_f64().or_raise()?, factors.rows(), leverages);
        Self::new(Kind::LeaveOneOut(projection, sums.or_raise()?), &[])
    }

    #[staticmethod]
    fn kmeans(centers: Array<'_>) -> PyResult<Self> {
        Self::new(
            Kind::Centres(internal::centres(&host::matrix(&centers)?).or_raise()?),
            &[centers],
        )
    }

    /// `(x - mean) @ components.T`
    #[staticmethod]
    fn projection(components: Array<'_>, mean: Array<'_>) -> PyResult<Self> {
        Self::new(Kind::Projection(projection(&components, &mean)?), &[components, mean])
    }

    /// `(x - shift) / scale` if it `divides`, and otherwise `x * scale + shift`.
    #[staticmethod]
    fn rescale(
        divides: bool,
        shift: Array<'_>,
        scale: Array<'_>,
        clip: Option<(f64, f64)>,
        double: bool,
    ) -> PyResult<Self> {
        let values = |array| host::matrix(array)?.to_f64().or_raise();
        if shift.is_empty() || shift.shape() != scale.shape() {
            return Err(invalid("the shift and the scale do not suit each other"));
        }
        let steps = if divides { Steps::SubtractThenDivide } else { Steps::MultiplyThenAdd };
        let op = Rescale::new(steps, values(&shift)?, values(&scale)?, clip, precision(double));
        Self::new(Kind::Rescale(op), &[])
    }

    #[staticmethod]
    fn normalize(norm: &str, features: NonZeroUsize, double: bool) -> PyResult<Self> {
        let norm = named_norm(norm)?;
        let op = Normalize { norm, features: features.get(), precision: precision(double) };
        Self::new(Kind::Normalize(op), &[])
    }

    /// `fill` in place of each feature's NaN.
    #[staticmethod]
    fn fill_missing(fill: Array<'_>, double: bool) -> PyResult<Self> {
        let fill = Some(host::matrix(&fill)?.to_f64().or_raise()?).filter(|fill| !fill.is_empty());
        let fill = fill.ok_or_else(|| invalid("there are no features"))?;
        let op = Rescale::new(Steps::FillMissing, fill.clone(), fill, None, precision(double));
        Self::new(Kind::Rescale(op), &[])
    }

    /// The float64 sums of trees. It reads their own arrays, and so serves only one call. `input` is the
    /// number of features, whether values are rounded to float32, and whether NaN is allowed.
    #[staticmethod]
    fn trees(
        members: Bound<'_, PyList>,
        format: &NodeFormat,
        input: (usize, bool, bool),
        sums: Sums,
    ) -> PyResult<Self> {
        Self::new(Kind::Trees(Trees::new(&members, format, input, sums)?), &[])
    }

    /// Models that each take the results of the one before, and whether each computes in float64.
    #[staticmethod]
    fn chain(steps: Vec<(Py<Self>, bool)>) -> PyResult<Self> {
        Self::new(Kind::Chain(steps), &[])
    }

    /// Whether the arrays that it was made from would give the same model now.
    fn matches(
        &self,
        first: &Bound<'_, PyAny>,
        second: &Bound<'_, PyAny>,
        context: Option<&Settings>,
    ) -> bool {
        let threads = settings::resolve(context).map_or(1, |(_, threads)| threads);
        self.sources
            .iter()
            .zip([first, second])
            .all(|(source, now)| now.cast().is_ok_and(|now| source.matches(now, threads)))
    }

    /// Writes each row's results to `out`, which is on the side that `x` is on. For centres they are
    /// labels or, with `transform`, distances.
    fn fill(
        &self,
        x: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
        transform: bool,
        double: bool,
        context: Option<&Settings>,
        assume_finite: bool,
    ) -> PyResult<()> {
        let (py, runtime) = (x.py(), runtime(context, assume_finite)?);
        let query = if transform { Query::Distances } else { Query::Label };
        let call = |rows| OpRequest { query, double, rows, threads: runtime.threads() };
        if let Ok(x) = x.cast::<DeviceArray>() {
            let (x, out) = (x.get(), out.cast::<DeviceArray>()?.get());
            return self.with_op(call(x.rows()), |op| {
                let (view, target) =
                    (x.view()?, out.as_output(x.rows().saturating_mul(op.output_bytes()), x)?);
                // SAFETY: `as_output` checked the array, and importing it ordered it before our stream.
                let target = unsafe { Destination::device(target) };
                run_interruptible(py, |cancellation| {
                    on_device(&runtime, METHOD, op, &view, target, cancellation)
                })
            });
        }
        let mut blocks = Vec::new();
        let x = host::input(x, &mut blocks)?;
        let out: &Array<'_> = out.cast()?;
        self.with_op(call(x.rows()), |op| {
            let bytes = x.rows().saturating_mul(op.output_bytes());
            let sink = match out.is_c_contiguous() {
                true => ResultSink::Array(host::output(out, Order::RowMajor, bytes)?),
                false => ResultSink::Columns(host::output(out, Order::ColumnMajor, bytes)?),
            };
            run(py, runtime.never_blocks() && is_brief(op, x.rows()), |cancellation| {
                on_host(&runtime, METHOD, op, &x, sink, cancellation)
            })
        })
    }

    /// Writes each host row's squared distance to its nearest centre to the float64 `out`.
    fn fill_squared_distances(
        &self,
        x: Array<'_>,
        out: Array<'_>,
        double: bool,
        context: Option<&Settings>,
    ) -> PyResult<()> {
        let (py, runtime, x) = (x.py(), runtime(context, false)?, host::matrix(&x)?);
        self.with_op(
            OpRequest { query: Query::SquaredDistance, double, rows: x.rows(), threads: 1 },
            |op| {
                let bytes = x.rows().saturating_mul(op.output_bytes());
                let sink = ResultSink::Array(host::output(&out, Order::RowMajor, bytes)?);
                run_interruptible(py, |cancellation| {
                    on_host(&runtime, METHOD, op, &x, sink, cancellation)
                })
            },
        )
    }

    /// Minus the weighted sum of squared distances to the nearest centres.
    fn score(
        &self,
        x: &Bound<'_, PyAny>,
        weights: Option<PyReadonlyArray1<'_, f64>>,
        double: bool,
        context: Option<&Settings>,
        assume_finite: bool,
    ) -> PyResult<f64> {
        let (py, runtime) = (x.py(), runtime(context, assume_finite)?);
        let weights =
            weights.as_ref().map(|weights| weights.as_slice().map(ArrayView1::from)).transpose()?;
        type Run<'a> =
            dyn Fn(&dyn RowOp, ResultSink<'_>, &Cancellation<'_>) -> Result<()> + Sync + 'a;
        let score = |rows, run: &Run<'_>| {
            self.with_op(
                OpRequest { query: Query::SquaredDistance, double, rows, threads: 1 },
                |op| {
                    run_interruptible(py, |cancellation| {
                        internal::score(rows, weights, |sink| run(op, sink, cancellation))
                    })
                },
            )
        };
        if let Ok(x) = x.cast::<DeviceArray>() {
            let view = x.get().view()?;
            return score(x.get().rows(), &|op, sink, cancellation| {
                on_device(&runtime, METHOD, op, &view, Destination::host(sink), cancellation)
            });
        }
        let mut blocks = Vec::new();
        let x = host::input(x, &mut blocks)?;
        score(x.rows(), &|op, sink, cancellation| {
            on_host(&runtime, METHOD, op, &x, sink, cancellation)
        })
    }

    /// The results that [`Self::fill`] would write, for sparse rows, as a flat array.
    fn map_sparse<'py>(
        &self,
        py: Python<'py>,
        x: Csr<'py>,
        transform: bool,
        double: bool,
        context: Option<&Settings>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (runtime, x) = (runtime(context, false)?, x.view()?);
        let floats = |op: &dyn SparseOp| match double {
            true => map_sparse(py, &runtime, (op, |value| value), &x),
            false => map_sparse(py, &runtime, (op, |value| value as f32), &x),
        };
        match &self.kind {
            Kind::Linear(model) => floats(model.predict_sparse().or_raise()?),
            &Kind::Classifier(ref model, link) => {
                let op = SparseLink { scores: model.predict_sparse().or_raise()?, link };
                match link {
                    Link::Label => map_sparse(py, &runtime, (&op, |label| label as i32), &x),
                    _ => floats(&op),
                }
            }
            Kind::Centres(centres) => match centres.for_sparse_rows().or_raise()? {
                centres if transform => floats(&centres.op(Query::Distances)),
                centres => map_sparse(py, &runtime, (&centres.op(Query::Label), |l| l as i32), &x),
            },
            _ => Err(invalid("this model cannot read sparse rows")),
        }
    }

    /// [`Self::score`] for sparse rows.
    fn score_sparse(
        &self,
        py: Python<'_>,
        x: Csr<'_>,
        weights: Option<PyReadonlyArray1<'_, f64>>,
        context: Option<&Settings>,
    ) -> PyResult<f64> {
        let Kind::Centres(centres) = &self.kind else {
            return Err(invalid("this model has no score"));
        };
        let (runtime, weights) =
            (runtime(context, false)?, x.checked(&weights)?.map(ArrayView1::from));
        let x = x.view()?;
        run_interruptible(py, |cancellation| {
            internal::score_sparse(&runtime, centres, &x, weights, cancellation)
        })
    }
}

fn map_sparse<'py, T: numpy::Element + bytemuck::Zeroable>(
    py: Python<'py>,
    runtime: &Runtime,
    op: (&dyn SparseOp, impl Fn(f64) -> T + Send + Sync),
    x: &CsrMatrix<'_>,
) -> PyResult<Bound<'py, PyAny>> {
    let results = run_interruptible(py, |cancellation| {
        internal::map_sparse(runtime, METHOD, op, x, cancellation)
    })?;
    Ok(PyArray1::from_vec(py, results).into_any())
}

impl Model {
    fn new(kind: Kind, sources: &[Array<'_>]) -> PyResult<Self> {
        Ok(Self { kind, sources: sources.iter().map(Fingerprint::of).collect::<PyResult<_>>()? })
    }

    fn with_op<T>(
        &self,
        call: OpRequest,
        then: impl FnOnce(&dyn RowOp) -> PyResult<T>,
    ) -> PyResult<T> {
        let (mut then, mut result) = (Some(then), None);
        self.lend(call, &mut |op| {
            then.take().map(|then| then(op)).transpose().map(|made| result = made)
        })?;
        Ok(result.expect("`lend` calls its closure unless it fails"))
    }

    /// Calls `then` with the op, which may borrow from this frame.
    fn lend(&self, call: OpRequest, then: &mut Borrower<'_>) -> PyResult<()> {
        let (OpRequest { query, rows, threads, .. }, precision) = (call, precision(call.double));
        match &self.kind {
            Kind::Centres(centres) => then(&*centres.op(query, precision, rows)),
            _ if query != Query::Label => Err(invalid("this model cannot make that call")),
            Kind::Linear(model) => then(model.predict(precision).or_raise()?),
            &Kind::Classifier(ref model, second) => {
                then(&Then { first: model.predict(precision).or_raise()?, second })
            }
            Kind::LeaveOneOut(model, second) => {
                then(&Then { first: &*model.op(self::precision(true)).or_raise()?, second })
            }
            Kind::Projection(model) => then(&*model.op(precision).or_raise()?),
            Kind::Rescale(op) => then(op),
            Kind::Normalize(op) => then(op),
            Kind::Trees(trees) => {
                let op = trees.ensemble().op(precision, rows, threads);
                let outcome = then(&op);
                op.damage().map_or(outcome, |damage| Err(invalid(damage)))
            }
            Kind::Chain(steps) => lend_chain(steps, &[], call, then),
        }
    }
}

/// Lends the chain of the `ops` so far and those of the `steps` that are left.
fn lend_chain(
    steps: &[(Py<Model>, bool)],
    ops: &[&dyn RowOp],
    call: OpRequest,
    then: &mut Borrower<'_>,
) -> PyResult<()> {
    let Some((&(ref model, double), rest)) = steps.split_first() else {
        return then(
            &Chain::new(ops.into()).ok_or_else(|| invalid("the steps do not suit each other"))?,
        );
    };
    model.get().lend(OpRequest { double, ..call }, &mut |op| {
        lend_chain(rest, &[ops, &[op]].concat(), call, then)
    })
}

fn projection(components: &Array<'_>, mean: &Array<'_>) -> PyResult<Projection> {
    let values = |array| host::matrix(array)?.to_f64().or_raise();
    if components.is_empty()
        || mean.is_empty()
        || components.ndim() != 2
        || components.shape()[1..] != *mean.shape()
    {
        return Err(invalid("the components and the mean do not suit each other"));
    }
    Ok(Projection::new(values(components)?, values(mean)?))
}

pub fn named_norm(name: &str) -> PyResult<Norm> {
    match name {
        "l1" => Ok(Norm::L1),
        "l2" => Ok(Norm::L2),
        "max" => Ok(Norm::Max),
        _ => Err(invalid(format!("there is no norm called {name}"))),
    }
}

fn is_brief(op: &dyn CpuOp, rows: usize) -> bool {
    rows.saturating_mul(op.multiply_adds()) < WORTH_RELEASING_THE_GIL
}

/// Makes `call` without the GIL and with an eye on signals, unless it `is_brief`.
fn run(
    py: Python<'_>,
    is_brief: bool,
    call: impl FnOnce(&Cancellation<'_>) -> Result<()> + Send,
) -> PyResult<()> {
    if is_brief {
        return call(&Cancellation::default()).or_raise().and_then(|()| flush(py));
    }
    run_interruptible(py, call)
}

fn runtime(context: Option<&Settings>, assume_finite: bool) -> PyResult<Runtime> {
    let runtime = settings::runtime(context).or_raise()?;
    Ok(if assume_finite { runtime.assuming_finite() } else { runtime })
}

/// The route and the reason of this thread's last call.
#[pyfunction]
pub fn last_call() -> Option<(&'static str, String)> {
    ferrolane::last_call().map(|call| (call.route.name(), call.reason.to_string()))
}

/// Makes `last_call` give None until this thread's next call.
#[pyfunction]
pub fn forget_last_call() {
    ferrolane::internal::forget_last_call();
}
