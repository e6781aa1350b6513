//! The passes of a logistic regression, each of which gives the loss and its gradient. The caller brings
//! the optimiser: SciPy's in Python, and [`lbfgs`] in Rust.

mod gpu;
pub mod lbfgs;

use bytemuck::{cast_slice, cast_slice_mut};
use ferrolane_kernels::ops::linear::Linear;
use ferrolane_kernels::ops::logistic::gpu::kernels;
use ferrolane_kernels::ops::logistic::{Targets, add_dense, add_sparse, sums_len};
use ferrolane_kernels::{
    CsrMatrix, Form, HostMatrix, NoMemory, NonFinite, Order, Output, Precision, check_room_to_read,
};

use self::gpu::GpuPasses;
use crate::call::Route;
use crate::cancellation::Cancellation;
use crate::error::{Error, Result, check_not_empty, require_finite};
use crate::exec::dataset::{Dataset, HostRows, Pass, Unplaced};
use crate::exec::sparse::SparseDataset;
use crate::exec::workers::Workers;
use crate::input::Input;
use crate::planner::{Fit, Kind, Work};
use crate::runtime::Runtime;
use crate::solvers::bad_input::not_finite;
use crate::weights::check_weights;

const METHOD: &str = "LogisticRegression.fit";

/// A fit of scaled data takes about this many passes.
pub const USUAL_PASSES: usize = 30;

/// The exponential and the logarithm of one score cost as much as this many multiply-adds.
const WORK_PER_SCORE: usize = 128;

/// A thread packs about this many values at a time.
const PACKED_VALUES: usize = 1 << 18;

/// Rows of either kind.
#[derive(Clone, Copy)]
pub enum Features<'a> {
    /// On the host or on a GPU.
    Dense(&'a Input<'a>),
    /// On the host.
    Sparse(&'a CsrMatrix<'a>),
}

impl Features<'_> {
    /// The number of rows and of features.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Dense(x) => x.shape(),
            Self::Sparse(x) => x.shape(),
        }
    }
}

/// What is to be fitted.
#[derive(Clone, Copy)]
pub struct Classification<'a> {
    /// The rows.
    pub x: Features<'a>,
    /// Their classes and weights.
    pub targets: Targets<'a>,
    /// The number of classes.
    pub classes: usize,
    /// The precision of the products with dense rows. Float64 rows raise it to float64.
    pub precision: Precision,
    /// About how many passes there will be.
    pub passes: usize,
}

/// The weighted sum of the rows' losses, with no penalty.
#[derive(Clone, Debug)]
pub struct Loss {
    /// The sum.
    pub value: f64,
    /// Its derivative by each parameter.
    pub gradient: Vec<f64>,
}

/// Makes one pass. The parameters are `[feature][score]`, and then an intercept for each score.
pub type LossAt<'a> = dyn FnMut(&[f64]) -> Result<Loss> + 'a;

impl Classification<'_> {
    /// The number of scores for a row, which is 1 for two classes.
    pub fn scores(&self) -> usize {
        if self.classes == 2 { 1 } else { self.classes }
    }

    /// Places the rows, and lends `optimise` the passes over them. If the fit moves to the GPU, or back
    /// after a failure, a pass gives an error that `optimise` must return. It is then called again.
    pub fn with_passes<T>(
        &self,
        runtime: &Runtime,
        cancellation: &Cancellation<'_>,
        mut optimise: impl FnMut(&mut LossAt<'_>) -> Result<T>,
    ) -> Result<T> {
        self.check()?;
        let (workers, scores) = (Workers::new(runtime.threads, cancellation), self.scores());
        let x = match self.x {
            Features::Dense(x) => x,
            Features::Sparse(x) => {
                let executor = (runtime, workers);
                return SparseDataset::run_in(
                    Form::AsStored,
                    executor,
                    METHOD,
                    (x, None),
                    2 * scores,
                    |data| {
                        optimise(&mut |parameters| {
                            self.loss(parameters, || self.sparse_sums(data, parameters))
                        })
                    },
                );
            }
        };
        let precision =
            if x.precision() == Precision::Double { x.precision() } else { self.precision };
        let size = |passes: usize| move |_: Option<&_>| self.size(precision, passes);
        let unplaced = Unplaced { runtime, method: METHOD, weights: None, workers };
        unplaced.run(x, Some(&size(self.passes)), |data| {
            self.with_dense_sums(data, precision, |sums_at| {
                let mut done = 0;
                optimise(&mut |parameters| {
                    if done > 0 {
                        data.placement.review(&size(done), &size(self.passes.max(2 * done)))?;
                    }
                    let loss = self.loss(parameters, || sums_at(parameters))?;
                    // NaN or infinity in a row reaches the gradient, even through a derivative of 0.
                    if done == 0 && NonFinite::among(&loss.gradient).any() {
                        require_finite("X", not_finite(runtime, x)?)?;
                    }
                    done += 1;
                    data.placement.took(&size(done));
                    Ok(loss)
                })
            })
        })
    }

    fn check(&self) -> Result<()> {
        let ((rows, features), labels) = (self.x.shape(), self.targets.labels);
        check_not_empty((rows, features))?;
        let last = labels.iter().max().map_or(0, |&last| last as usize);
        if labels.len() != rows || self.classes < 2 || last >= self.classes {
            return Err(Error::Invalid(format!(
                "X has {rows} rows, and there are {} labels up to {last}, but each row needs one of at \
                 least 2 classes",
                labels.len()
            )));
        }
        NoMemory::check(features + 2, self.scores())?;
        check_weights(rows, self.targets.weights)
    }

    fn size(&self, precision: Precision, passes: usize) -> Fit {
        let ((rows, features), passes) = (self.x.shape(), passes as f64);
        let uploaded = rows as f64 * (features * precision.size()) as f64;
        let multiply_adds = passes * rows as f64 * self.row_work() as f64;
        let work =
            Work { bytes: passes * uploaded, multiply_adds, precision, suits_tensor_cores: false };
        let kernels = kernels(self.scores(), precision).into();
        Fit { kind: Kind::GradientFit, uploaded, work, passes, kernels }
    }

    fn row_work(&self) -> usize {
        self.scores() * (2 * self.x.shape().1 + WORK_PER_SCORE)
    }

    fn loss(&self, parameters: &[f64], sums: impl FnOnce() -> Result<Vec<f64>>) -> Result<Loss> {
        let (found, needed) = (parameters.len(), (self.x.shape().1 + 1) * self.scores());
        if found != needed {
            return Err(Error::Invalid(format!(
                "there are {found} parameters, but {needed} are needed"
            )));
        }
        let mut gradient = sums()?;
        let value = gradient.pop().expect("the loss is the last of the sums");
        gradient.rotate_left(self.scores());
        Ok(Loss { value, gradient })
    }

    /// The model that has these `parameters`.
    pub fn model(&self, parameters: &[f64]) -> Result<Linear> {
        let (features, scores) = (self.x.shape().1, self.scores());
        let mut coef = NoMemory::zeroed(scores, features)?;
        for (score, row) in coef.chunks_exact_mut(features).enumerate() {
            row.iter_mut()
                .zip(parameters[score..].iter().step_by(scores))
                .for_each(|(to, &x)| *to = x);
        }
        Ok(Linear::new(coef, parameters[features * scores..].into()))
    }

    fn sparse_sums(&self, data: &SparseDataset<'_>, parameters: &[f64]) -> Result<Vec<f64>> {
        let model = self.model(parameters)?;
        model.predict_sparse()?;
        data.sum((sums_len(data.features, self.scores()), 2 * self.scores()), |part, sums| {
            add_sparse(data.simd, &model, &part.x, self.targets.slice(part.rows.clone()), sums)
        })
    }

    /// Lends `fit` a function from parameters to the sums of a pass, on the device that `data` has.
    fn with_dense_sums<T>(
        &self,
        data: &Dataset<'_>,
        precision: Precision,
        fit: impl FnOnce(&mut dyn FnMut(&[f64]) -> Result<Vec<f64>>) -> Result<T>,
    ) -> Result<T> {
        if let Some(session) = data.gpu {
            data.placement.ran_on(Route::Gpu);
            let mut passes = GpuPasses::new(session, data.x, self, precision)?;
            return fit(&mut |parameters| passes.sums(parameters));
        }
        data.on_host(0..data.x.shape().0, |rows| {
            // Converting each tile in each pass costs more than a copy, if there is room for one.
            let is_repaid = self.passes > 1 && rows.x.as_packed_rows(precision).is_none();
            let copy = if is_repaid { packed(rows, precision)? } else { None };
            let (height, features) = data.x.shape();
            let x = copy.as_ref().map_or(rows.x, |words| {
                let bytes = &cast_slice(words)[..height * features * precision.size()];
                HostMatrix::of_bytes(bytes, precision, features)
            });
            check_room_to_read(&x, rows.workers.threads)?;
            fit(&mut |parameters| self.host_sums(HostRows { x, ..rows }, precision, parameters))
        })
    }

    fn host_sums(
        &self,
        rows: HostRows<'_>,
        precision: Precision,
        parameters: &[f64],
    ) -> Result<Vec<f64>> {
        let (model, features) = (self.model(parameters)?, rows.x.cols());
        model.predict(precision)?;
        let multiply_adds = self.row_work() / features;
        let pass = Pass { multiply_adds, sums: sums_len(features, self.scores()) };
        rows.try_sum(pass, |x, range, sums| {
            add_dense(rows.simd, (&model, precision), x, self.targets.slice(range), sums)
        })
    }
}

/// A gapless row-major copy, unless there is no room for it.
fn packed(rows: HostRows<'_>, precision: Precision) -> Result<Option<Vec<u64>>> {
    let (x, row_bytes) = (rows.x, rows.x.cols() * precision.size());
    let Ok(mut words) = NoMemory::zeroed::<u64>(x.rows(), row_bytes.div_ceil(8)) else {
        return Ok(None);
    };
    let height = (PACKED_VALUES / x.cols()).max(64);
    let bytes = &mut cast_slice_mut::<_, u8>(&mut words)[..x.rows() * row_bytes];
    rows.workers.each(bytes.chunks_mut(height * row_bytes).enumerate(), |(run, out)| {
        let some = x.slice(run * height..x.rows().min((run + 1) * height));
        some.pack(precision, Order::RowMajor, Output::new(out));
    })?;
    Ok(Some(words))
}
