//! The passes of a fit over some rows, on this thread. Each gives the same bits on every
//! instruction set, since it sums in row order with no fused multiply-add.

use super::Centres;
pub use super::cpu::sums::Removed;
use super::cpu::sums::{ByLabel, EachRow, Measure, Transfer, Visit};
use crate::{HostMatrix, Output, Precision, Simd};

fn each_row(simd: Simd, x: &HostMatrix<'_>, visit: impl Visit) {
    match x.precision() {
        Precision::Single => simd.run::<f32, _>(EachRow { x, visit }),
        Precision::Double => simd.run::<f64, _>(EachRow { x, visit }),
    }
}

/// `sums` has a row for each label: the weighted offsets from `origin`, and then the weight.
pub fn add_by_label(
    simd: Simd,
    x: &HostMatrix<'_>,
    labels: &[i32],
    weights: Option<&[f64]>,
    origin: &[f64],
    sums: &mut [f64],
) {
    each_row(simd, x, ByLabel { labels, weights, origin, sums });
}

/// The same for rows that join a cluster or, with a negative weight, leave it. `removed` has an
/// entry for each label.
pub fn transfer(
    simd: Simd,
    x: &HostMatrix<'_>,
    (labels, weights): (&[i32], &[f64]),
    origin: &[f64],
    sums: &mut [f64],
    removed: &mut [Removed],
) {
    let by_label = ByLabel { labels, weights: Some(weights), origin, sums };
    each_row(simd, x, Transfer { by_label, removed });
}

/// Writes each row's exact squared distance, as an `f64`, to the centre that it is labelled with.
pub fn measure(simd: Simd, x: &HostMatrix<'_>, centres: &Centres, labels: &[i32], out: Output<'_>) {
    each_row(simd, x, Measure { centres, labels, out: out.typed(x.rows()) });
}
