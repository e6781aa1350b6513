//! The step of mini-batch k-means for sparse rows.
//!
//! The centres are usually far larger than a batch. So they are read and updated where they are, and
//! each task takes one centre, which then stays in its cache.

use ferrolane_kernels::cpu::sparse::{ByFeature, dot};
use ferrolane_kernels::ops::kmeans::{Measure, Norms};
use ferrolane_kernels::{CsrMatrix, CsrRows, DoubleDouble, ExactSum, Form, NoMemory, Simd};

use super::{add, mismatched_batch, multiply};
use crate::cancellation::Cancellation;
use crate::error::{Error, NotFinite, Result, check_not_empty};
use crate::exec::workers::Workers;
use crate::input::Float;
use crate::runtime::Runtime;
use crate::solvers::lloyd::plan::check_shape;
use crate::weights::check_weights;

/// A batch with this many entries for each feature repays copying the centres into a [`ByFeature`].
const ENTRIES_TO_TRANSPOSE: usize = 6;

/// A thread repays waking it with this many multiply-adds.
const WORK_PER_THREAD: usize = 200_000;

/// Rows are labelled in runs that have about this many products with the centres.
const RUN_PRODUCTS: usize = 1 << 20;

/// As [`MiniBatchSteps::take`](super::MiniBatchSteps::take), for a sparse `batch`. Once it has begun to
/// move the centres it cannot be stopped.
pub fn step<F: Float>(
    runtime: &Runtime,
    (batch, weights): (&CsrMatrix<'_>, Option<&[f64]>),
    centres: &mut [F],
    counts: &mut [F],
    cancellation: &Cancellation<'_>,
) -> Result<f64> {
    let ((rows, features), clusters) = (batch.shape(), counts.len());
    check_not_empty((rows, features))?;
    check_shape(clusters, features, clusters)?;
    check_weights(rows, weights)?;
    if clusters.checked_mul(features) != Some(centres.len()) {
        return Err(mismatched_batch());
    }
    let entries = batch.entries_before(rows);
    let threads = (clusters * (features + entries) / WORK_PER_THREAD).clamp(1, runtime.threads);
    let workers = Workers::new(threads, cancellation);

    let mut squares = NoMemory::zeroed::<DoubleDouble>(clusters, 1)?;
    workers.each(centres.chunks_exact(features).zip(&mut squares), |(centre, squares)| {
        *squares = DoubleDouble::sum_of_squares(centre);
    })?;
    if !squares.iter().all(|sum| sum.rounded().is_finite()) {
        return Err(Error::centres_overflow());
    }
    let measure = Measure { values: &*centres, features, norms: &Norms::new(squares) };
    let element = |feature: usize, centre: usize| centres[centre * features + feature].into();
    let by_feature = (entries >= ENTRIES_TO_TRANSPOSE * features)
        .then(|| ByFeature::from_fn(features, clusters, element))
        .transpose()?;

    let weight = |row: usize| weights.map_or(1.0, |weights| weights[row]);
    let (height, mut runs) = (RUN_PRODUCTS.div_ceil(clusters), Vec::new());
    let (mut members, mut distances) = (vec![Vec::new(); clusters], NoMemory::zeroed(rows, 1)?);
    for first in (0..rows).step_by(height) {
        let x = batch.load(first..rows.min(first + height), Form::Canonical)?;
        let overflows = |(_, value): (usize, f64)| F::from_f64(value).into().is_infinite();
        if x.iter().any(|row| row.entries().any(overflows)) {
            return Err(Error::NotFinite { what: "X", kind: NotFinite::Infinity });
        }
        let products = products(&x, &measure, by_feature.as_ref(), runtime.config().simd, workers)?;
        measure.each_nearest(&x, &products, |index, row, label| {
            distances[first + index] = measure.squared_distance(row, label);
            members[label].push(first + index);
        });
        runs.push(x);
    }

    let each_cluster = centres.chunks_exact_mut(features).zip(counts).zip(members);
    Workers::new(threads, &Cancellation::default()).each(
        each_cluster,
        |((centre, count), members)| {
            let weight = |row: usize| F::from_f64(weight(row));
            let gained = members.iter().map(|&row| weight(row)).fold(F::from_f64(0.0), add);
            if gained.into() > 0.0 {
                centre.iter_mut().for_each(|value| *value = multiply(*value, *count));
                for row in members {
                    for (column, x) in runs[row / height].row(row % height).entries() {
                        centre[column] = add(centre[column], multiply(F::from_f64(x), weight(row)));
                    }
                }
                *count = add(*count, gained);
                let factor = F::from_f64((*count).into().recip());
                centre.iter_mut().for_each(|value| *value = multiply(*value, factor));
            }
        },
    )?;
    Ok(ExactSum::weighted(&distances, weights))
}

/// The product of each row with each centre, as `[row][centre]`.
fn products<F: Float>(
    x: &CsrRows<'_>,
    centres: &Measure<'_, F>,
    by_feature: Option<&ByFeature>,
    simd: Simd,
    workers: Workers<'_>,
) -> Result<Vec<f64>> {
    let (rows, each_centre) = (x.rows(), centres.values.chunks_exact(centres.features));
    let clusters = each_centre.len();
    let mut by_row = NoMemory::zeroed(rows, clusters)?;
    if let Some(by_feature) = by_feature {
        by_feature.multiply(simd, x, &mut by_row);
        return Ok(by_row);
    }
    let mut by_centre = NoMemory::zeroed(clusters, rows)?;
    workers.each(each_centre.zip(by_centre.chunks_exact_mut(rows)), |(centre, out)| {
        x.iter().zip(out).for_each(|(row, out)| *out = dot(row, centre));
    })?;
    for (row, out) in by_row.chunks_exact_mut(clusters).enumerate() {
        out.iter_mut().enumerate().for_each(|(centre, out)| *out = by_centre[centre * rows + row]);
    }
    Ok(by_row)
}
