//! The step of mini-batch k-means: each centre becomes the mean of all the rows that it has had.
//!
//! Labels are exact. The centres are updated in their own type, with scikit-learn's operations in its
//! order, since a last bit can change a later label and so the rest of the fit.

pub mod sparse;

use ferrolane_kernels::ops::kmeans::{Centres, pass};
use ferrolane_kernels::{ExactSum, HostMatrix, NoMemory, Output};

use super::lloyd::iteration::moved_to;
use super::lloyd::plan::check_shape;
use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::exec::on_host;
use crate::exec::queue::ResultSink;
use crate::input::{Float, precision};
use crate::runtime::Runtime;
use crate::weights::check_weights;

/// The steps of one fit. It keeps the last step's centres, whose grouping the next can use.
#[derive(Debug, Default)]
pub struct MiniBatchSteps(Option<Centres>);

impl MiniBatchSteps {
    /// Moves the `centres` towards the gapless rows of `batch`, and adds the rows' weights to `counts`.
    /// Returns the batch's inertia before the move. After an error, nothing has changed.
    pub fn take<F: Float>(
        &mut self,
        runtime: &Runtime,
        (batch, weights): (&[F], Option<&[f64]>),
        centres: &mut [F],
        counts: &mut [F],
        cancellation: &Cancellation<'_>,
    ) -> Result<f64> {
        let features = centres.len().checked_div(counts.len()).unwrap_or(0);
        check_shape(counts.len(), features, counts.len())?;
        if centres.len() != counts.len() * features || !batch.len().is_multiple_of(features) {
            return Err(mismatched_batch());
        }
        let x = HostMatrix::of_bytes(bytemuck::cast_slice(batch), precision::<F, f32>(), features);
        check_weights(x.rows(), weights)?;
        let values = HostMatrix::of_bytes(bytemuck::cast_slice(centres), x.precision(), features)
            .to_f64()?;
        let last = self
            .0
            .take()
            .filter(|last| (last.count(), last.features()) == (counts.len(), features));
        let last = last.unwrap_or_else(|| Centres::new(vec![0.0; values.len()], features));
        let current = self.0.insert(moved_to(&last, values)?);

        let (mut labels, mut distances) =
            (NoMemory::zeroed::<i32>(x.rows(), 1)?, NoMemory::zeroed::<f64>(x.rows(), 1)?);
        let (op, sink) = (
            current.single_use_op(x.precision(), x.rows()),
            ResultSink::Array(Output::new(&mut labels)),
        );
        on_host(runtime, "a step of MiniBatchKMeans", &*op, &x, sink, cancellation)?;
        pass::measure(runtime.config().simd, &x, current, &labels, Output::new(&mut distances));
        let weight = |row: usize| F::from_f64(weights.map_or(1.0, |weights| weights[row]));
        update(batch, &labels, weight, centres, counts);
        Ok(ExactSum::weighted(&distances, weights))
    }
}

fn mismatched_batch() -> Error {
    Error::Invalid("the batch, the centers and the counts do not suit each other".into())
}

/// The sum of two `f32`s rounds the same way through `f64`, and so does their product.
fn add<F: Float>(a: F, b: F) -> F {
    F::from_f64(a.into() + b.into())
}

fn multiply<F: Float>(a: F, b: F) -> F {
    F::from_f64(a.into() * b.into())
}

fn update<F: Float>(
    batch: &[F],
    labels: &[i32],
    weight: impl Fn(usize) -> F,
    centres: &mut [F],
    counts: &mut [F],
) {
    let (features, mut gained) =
        (centres.len() / counts.len(), vec![F::from_f64(0.0); counts.len()]);
    for (row, &label) in labels.iter().enumerate() {
        gained[label as usize] = add(gained[label as usize], weight(row));
    }
    let has_gained = |cluster: usize| gained[cluster].into() > 0.0;
    let scale = |centres: &mut [F], factor: &dyn Fn(usize) -> F| {
        for (cluster, centre) in
            centres.chunks_exact_mut(features).enumerate().filter(|&(c, _)| has_gained(c))
        {
            let factor = factor(cluster);
            centre.iter_mut().for_each(|value| *value = multiply(*value, factor));
        }
    };

    scale(centres, &|cluster| counts[cluster]);
    for (row, (values, &label)) in batch.chunks_exact(features).zip(labels).enumerate() {
        if has_gained(label as usize) {
            let (centre, weight) = (&mut centres[label as usize * features..], weight(row));
            centre
                .iter_mut()
                .zip(values)
                .for_each(|(sum, &x)| *sum = add(*sum, multiply(x, weight)));
        }
    }
    for cluster in (0..counts.len()).filter(|&cluster| has_gained(cluster)) {
        counts[cluster] = add(counts[cluster], gained[cluster]);
    }
    scale(centres, &|cluster| F::from_f64(counts[cluster].into().recip()));
}
