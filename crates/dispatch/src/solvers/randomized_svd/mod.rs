//! The randomized SVD of Halko, Martinsson and Tropp, for sparse rows.
//!
//! Random columns are multiplied by the matrix and its transpose in turn, which brings their span near
//! to that of the leading singular vectors. The matrix is then decomposed within that span. From the
//! same random columns, the result is scikit-learn's.

mod basis;

use ferrolane_kernels::cpu::sparse::ByFeature;
use ferrolane_kernels::{CsrMatrix, NoMemory};
use ferrolane_linalg::Svd;

use self::basis::{Accuracy, inner_products, multiply_in_place, orthonormalise};
use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::exec::sparse::SparseDataset;
use crate::exec::workers::Workers;
use crate::runtime::Runtime;

/// The settings of a decomposition.
#[derive(Debug)]
pub struct Sampling {
    /// The number of singular vectors that are wanted.
    pub components: usize,
    /// The number of power iterations.
    pub iterations: usize,
    /// Standard normal numbers, with a row for each row or feature of the input, whichever are fewer.
    /// It has from `components` columns to as many as it has rows.
    pub start: ByFeature,
}

/// The leading singular vectors of a matrix that is not centred.
#[derive(Debug)]
pub struct Decomposition {
    /// `[component][feature]`. The first of each one's largest entries is positive.
    pub components: Vec<f64>,
    /// The falling singular values.
    pub singular_values: Vec<f64>,
    /// The coordinates of the rows, as `[row][component]`.
    pub transformed: Vec<f64>,
    /// The variance of each coordinate, over the number of rows.
    pub variances: Vec<f64>,
    /// The sum of the features' variances.
    pub total_variance: f64,
}

/// Fails unless this many `components` can be found in input of this shape.
pub fn check_components((rows, features): (usize, usize), components: usize) -> Result<()> {
    match rows.min(features) {
        most if (1..=most).contains(&components) => Ok(()),
        most => Err(Error::Invalid(format!(
            "X is {rows} x {features} and n_components is {components}, but must be from 1 to {most}"
        ))),
    }
}

/// Decomposes `x`. It keeps a copy of the entries by column while it works.
pub fn decompose(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    sampling: Sampling,
    cancellation: &Cancellation<'_>,
) -> Result<Decomposition> {
    let ((rows, features), count, width) =
        (x.shape(), sampling.components, sampling.start.outputs());
    check_components(x.shape(), count)?;
    if sampling.start.features() != rows.min(features)
        || !(count..=rows.min(features)).contains(&width)
    {
        return Err(Error::Invalid("the random columns do not suit X".into()));
    }
    NoMemory::check(rows.max(features), width)?;
    Workers::for_linear_algebra(runtime.threads, cancellation, |workers| {
        let (executor, method) = ((runtime, workers), "TruncatedSVD.fit");
        SparseDataset::run(executor, method, (x, None), width, |by_row| {
            let transposed = by_row.transposed()?;
            let (vectors, mut singular_values) = SparseDataset::run(
                executor,
                method,
                (&transposed.view()?, None),
                width,
                |by_column| right_vectors(by_row, by_column, sampling),
            )?;
            singular_values.truncate(count);
            let vectors = with_largest_positive(&vectors, count)?;
            let mut transformed = NoMemory::zeroed(rows, count)?;
            by_row.each(&mut transformed, |part, out| {
                vectors.multiply(by_row.simd, &part.x, out);
                Ok(())
            })?;
            Ok(Decomposition {
                components: vectors.to_rows_of_outputs()?,
                singular_values,
                variances: variances(&transformed, count),
                total_variance: by_row.spread(false)?.iter().map(|(_, variance)| variance).sum(),
                transformed,
            })
        })
    })
}

/// The right singular vectors within the sampled span, as columns, and their singular values.
fn right_vectors(
    by_row: &SparseDataset<'_>,
    by_column: &SparseDataset<'_>,
    Sampling { iterations, start, .. }: Sampling,
) -> Result<(ByFeature, Vec<f64>)> {
    let (is_wide, workers) = (by_row.shape().0 < by_row.features, by_row.workers);
    let (tall, wide) = if is_wide { (by_column, by_row) } else { (by_row, by_column) };
    // Products are brought near 1, so that their squares neither overflow nor underflow.
    let values = by_row.parts.iter().flat_map(|part| part.x.iter()).flat_map(|row| row.values);
    let largest = values.fold(0.0, |largest: f64, value| largest.max(value.abs()));
    let scale = 2_f64.powi(largest.log2().clamp(-1000.0, 1000.0) as i32);
    let multiply = |x: &SparseDataset<'_>, columns: &ByFeature, out: &mut ByFeature| {
        x.each(out.values_mut(), |part, out| {
            columns.multiply(x.simd, &part.x, out);
            let factor = scale.recip();
            out.iter_mut().for_each(|value| *value *= factor);
            Ok(())
        })
    };

    let width = start.outputs();
    let (mut short, mut long) = (start, ByFeature::zeroed(tall.shape().0, width)?);
    for iteration in 0..=iterations {
        workers.cancellation.count(Some("iterations"), iteration, iterations + 1);
        let is_last = iteration == iterations;
        multiply(tall, &short, &mut long)?;
        orthonormalise(&mut long, if is_last { Accuracy::Full } else { Accuracy::Rough }, workers)?;
        multiply(wide, &long, &mut short)?;
        if !is_last {
            orthonormalise(&mut short, Accuracy::Rough, workers)?;
        }
    }

    // Within the span, the tall matrix is `long * shortᵀ`, and `short` is `basis * square`.
    let mut basis = ByFeature::zeroed(short.features(), width)?;
    basis.values_mut().copy_from_slice(short.values());
    orthonormalise(&mut basis, Accuracy::Full, workers)?;
    let square = inner_products(&basis, &short, workers)?;
    let Svd { left, values, right } = workers
        .dense(16.0 * (width as f64).powi(3), move |threads| Svd::of(square.as_ref(), threads))?;
    let (mut vectors, change) = if is_wide { (long, right) } else { (basis, left) };
    multiply_in_place(&mut vectors, change.as_ref(), workers)?;
    Ok((vectors, values.into_iter().map(|value| value * scale).collect()))
}

/// The first `count` columns, each with the sign that makes the first of its largest entries positive.
fn with_largest_positive(vectors: &ByFeature, count: usize) -> Result<ByFeature, NoMemory> {
    let (values, width, mut largest) = (vectors.values(), vectors.outputs(), vec![0.0_f64; count]);
    for row in values.chunks_exact(width) {
        for (largest, &value) in largest.iter_mut().zip(row) {
            *largest = if value.abs() > largest.abs() { value } else { *largest };
        }
    }
    ByFeature::from_fn(vectors.features(), count, |i, j| {
        values[i * width + j] * largest[j].signum()
    })
}

/// The variance of each column of the row-major `values`.
fn variances(values: &[f64], width: usize) -> Vec<f64> {
    let mean_of = |term: &dyn Fn(usize, f64) -> f64| {
        let mut sums = vec![0.0; width];
        for row in values.chunks_exact(width) {
            sums.iter_mut().zip(row).enumerate().for_each(|(j, (sum, &x))| *sum += term(j, x));
        }
        sums.into_iter().map(|sum| sum / (values.len() / width) as f64).collect::<Vec<_>>()
    };
    let means = mean_of(&|_, x| x);
    mean_of(&|j, x| (x - means[j]).powi(2))
}
