//! The weighted means of features and targets, and the sums of products of their deviations. One pass
//! makes them, and they are all that coordinate descent needs.

use std::ops::Range;

use ferrolane_kernels::ops::least_squares::gpu::GramKernel;
use ferrolane_kernels::ops::least_squares::sparse::{add_gram, add_transposed_product};
use ferrolane_kernels::ops::least_squares::{DesignMatrix, Samples};
use ferrolane_kernels::{CsrMatrix, HostMatrix, NoMemory, NonFinite};
use ferrolane_linalg::Mat;

use crate::call::Route;
use crate::cancellation::Cancellation;
use crate::error::{Error, Result, check_not_empty, require_finite};
use crate::exec::dataset::{Dataset, Unplaced, near_mean};
use crate::exec::sparse::SparseDataset;
use crate::exec::workers::Workers;
use crate::input::Input;
use crate::planner::Fit;
use crate::runtime::Runtime;
use crate::solvers::bad_input::not_finite;
use crate::weights::{check_for_fit, check_weights};

const METHOD: &str = "ElasticNet.fit";

/// A summary of rows for a linear fit. If the input overflows, some of it is not finite.
#[derive(Clone, Debug)]
pub struct CentredGram {
    /// The total weight.
    pub weight: f64,
    /// The mean of each feature, and then of each target.
    pub mean: Vec<f64>,
    /// For each feature, and then each target, its sums of products with the features.
    pub products: Vec<f64>,
    /// Each target's sum of squares.
    pub target_squares: Vec<f64>,
}

/// Rows of targets, and the rows' weights.
#[derive(Clone, Copy)]
pub struct Responses<'a> {
    /// A column for each target.
    pub y: HostMatrix<'a>,
    /// All are 1 if absent.
    pub weights: Option<&'a [f64]>,
}

impl Responses<'_> {
    fn check(&self, (rows, features): (usize, usize)) -> Result<()> {
        check_not_empty((rows, features))?;
        match (self.y.rows(), self.y.cols()) {
            (found, targets) if found != rows || targets == 0 => Err(Error::Invalid(format!(
                "y is {found} x {targets}, but X has {rows} rows, and each needs a target"
            ))),
            (_, targets) => Ok(NoMemory::check(1 + features + targets, 3 * (1 + features))?),
        }?;
        check_weights(rows, self.weights).and_then(|()| check_for_fit(self.weights))?;
        require_finite("y", self.y.not_finite())
    }
}

impl CentredGram {
    /// Computes the centred Gram matrix of these `rows` of `x`. `responses` covers only those rows.
    pub fn of_dense(
        runtime: &Runtime,
        (x, rows): (&Input<'_>, Range<usize>),
        responses: Responses<'_>,
        cancellation: &Cancellation<'_>,
    ) -> Result<Self> {
        let (Responses { y, weights }, features) = (responses, x.shape().1);
        responses.check((rows.len(), features))?;
        if rows.end > x.shape().0 {
            return Err(Error::Invalid(format!("X has no row {}", rows.end - 1)));
        }
        let (values, each) = (rows.len() as f64 * features as f64, features / 2 + y.cols() + 16);
        let size = |_: Option<&_>| Fit::of_one_pass(values, x.precision(), each as f64);
        let gram = Workers::for_linear_algebra(runtime.threads, cancellation, |workers| {
            Unplaced { runtime, method: METHOD, weights, workers }.run(x, Some(&size), |all| {
                let data = all.with_rows(all.x.slice(rows.clone()));
                let shift = near_mean(rows.len(), weights, |rows| {
                    Ok([data.rows_at(rows)?, y.rows_at(rows)?])
                })?;
                let sums = shifted_gram(&data, y, &shift)?;
                Self::centred(|i, j| sums[(i, j)], &shift, responses)
            })
        })?;
        if NonFinite::among(&gram.mean).any() {
            require_finite("X", not_finite(runtime, x)?)?;
        }
        Ok(gram)
    }

    /// Computes the centred Gram matrix of sparse rows, without making them dense.
    pub fn of_sparse(
        runtime: &Runtime,
        x: &CsrMatrix<'_>,
        responses: Responses<'_>,
        cancellation: &Cancellation<'_>,
    ) -> Result<Self> {
        let (Responses { y, weights }, (rows, features)) = (responses, x.shape());
        responses.check((rows, features))?;
        let (executor, targets) =
            ((runtime, Workers::new(runtime.threads, cancellation)), y.cols());
        let per_entry = x.entries_before(rows) / rows / 2 + 1;
        SparseDataset::run(executor, METHOD, (x, weights), per_entry, |data| {
            let (weight, width) =
                (weights.map_or(rows as f64, |all| all.iter().sum()), 1 + features);
            let mut shift = vec![0.0];
            shift.extend(data.moments(true)?.iter().map(|column| column.shift(rows, weight)));
            let shifted = data.shifted(&shift[1..])?;
            shift
                .extend(&near_mean(rows, weights, |rows| Ok([Vec::new(), y.rows_at(rows)?]))?[1..]);
            let len = (width + targets) * width;
            let sums = shifted.as_ref().unwrap_or(data).sum((len, per_entry), |part, sums| {
                let (of_features, of_targets) = sums.split_at_mut(width * width);
                add_gram(&part.x, part.weights, width, of_features);
                let mut factors = y.slice(part.rows.clone()).to_f64()?;
                for (row, values) in factors.chunks_exact_mut(targets).enumerate() {
                    let shifts = values.iter_mut().zip(&shift[width..]);
                    shifts.for_each(|(y, shift)| *y = part.weight(row) * (*y - shift));
                }
                add_transposed_product(&part.x, &factors, targets, of_targets);
                Ok(())
            })?;
            let position = |i: usize, j: usize| match i.checked_sub(width) {
                None => i * width + j,
                Some(target) => width * width + j * targets + target,
            };
            Self::centred(|i, j| sums[position(i, j)], &shift, responses)
        })
    }

    /// `sum` gives the lower triangle of the Gram matrix of `[1, x, y] - shift`, as far as the last feature.
    fn centred(
        sum: impl Fn(usize, usize) -> f64,
        shift: &[f64],
        Responses { y, weights }: Responses<'_>,
    ) -> Result<Self> {
        let (weight, columns) = (sum(0, 0), shift.len() - 1);
        let features = columns - y.cols();
        let offsets = Vec::from_iter((1..=columns).map(|i| sum(i, 0) / weight));
        let mut products = NoMemory::zeroed(columns, features)?;
        for (i, row) in products.chunks_exact_mut(features).enumerate() {
            for (j, product) in row.iter_mut().enumerate() {
                let (high, low) = (i.max(j), i.min(j));
                *product = sum(1 + high, 1 + low) - offsets[high] * sum(1 + low, 0);
            }
        }
        let mean =
            Vec::from_iter(shift[1..].iter().zip(&offsets).map(|(shift, offset)| shift + offset));
        let mut target_squares = vec![0.0; y.cols()];
        for (row, values) in y.to_f64()?.chunks_exact(y.cols()).enumerate() {
            for ((squares, y), mean) in target_squares.iter_mut().zip(values).zip(&mean[features..])
            {
                *squares += weights.map_or(1.0, |all| all[row]) * (y - mean) * (y - mean);
            }
        }
        Ok(Self { weight, mean, products, target_squares })
    }
}

/// The lower triangle of the weighted Gram matrix of `[1, x, y] - shift`, as far as the last feature.
pub fn shifted_gram(data: &Dataset<'_>, y: HostMatrix<'_>, shift: &[f64]) -> Result<Mat<f64>> {
    let Dataset { x, weights, gpu, workers, .. } = *data;
    let ((rows, features), targets) = (x.shape(), y.cols());
    let Some(gpu) = gpu else {
        return data.on_host(0..rows, |rows| {
            let samples = Samples { x: rows.x, y, weights };
            workers.gram(&DesignMatrix { samples, shift, dual: false }, 1 + features)
        });
    };
    let kernel = |slabs| Box::new(GramKernel::new(slabs, targets)) as _;
    let results = gpu.sum(kernel, shift.len() * (1 + features), (x, Some(y), weights), shift)?;
    data.placement.ran_on(Route::Gpu);
    Ok(GramKernel::of_one_part(features, targets).unpack(&results)?)
}
