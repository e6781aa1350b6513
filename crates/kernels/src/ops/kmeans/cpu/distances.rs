//! Distances to centres.

use std::mem::MaybeUninit;

use crate::cpu::panel::{self, Packed};
use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::data::HostMatrix;
use crate::data::NonFinite;
use crate::ops::kmeans::Centres;
use crate::ops::nearest::exact;

/// 2⁶⁰⁰. Scaling by it, up or down, is exact, and brings any sum of squares that left the range of
/// `f64` well inside it.
const RESCALE: f64 = f64::from_bits((1023 + 600) << 52);

/// The least sum of `features` squares in `T` that underflow cannot have taken a digit from.
#[inline(always)]
pub fn lowest_accurate<T: Real>(features: usize) -> f64 {
    features as f64 * T::TINY / T::ROUNDOFF
}

/// The Euclidean distance, even if its square overflows or underflows.
#[inline(always)]
pub fn distance(row: &[f64], centre: &[f64]) -> f64 {
    let squared = exact::squared_distance(row, centre);
    if (lowest_accurate::<f64>(row.len())..f64::INFINITY).contains(&squared) {
        return squared.sqrt();
    }
    let scale = if squared < 1.0 { RESCALE } else { 1.0 / RESCALE };
    // Rows that equal a centre come here too, so this keeps the vector loop of partial sums.
    let mut sums = [0.0; exact::PARTS];
    for (row, centre) in row.chunks(exact::PARTS).zip(centre.chunks(exact::PARTS)) {
        for ((sum, x), c) in sums.iter_mut().zip(row).zip(centre) {
            *sum += ((x - c) * scale).powi(2);
        }
    }
    sums.iter().sum::<f64>().sqrt() / scale
}

/// Recomputes those of `distances`, which is `[row][centre]`, whose squares left the range of `f64`.
pub fn redo_extreme_distances(centres: &Centres, x: &HostMatrix<'_>, distances: &mut [f64]) {
    let lowest = lowest_accurate::<f64>(x.cols()).sqrt();
    let is_extreme = |distance: f64| (distance <= lowest) | (distance == f64::INFINITY);
    let mut buffer = Vec::new();
    for (row, distances) in distances.chunks_exact_mut(centres.count()).enumerate() {
        // With no early exit, so that the usual case is a vector loop.
        if distances.iter().fold(false, |any, &distance| any | is_extreme(distance)) {
            let values = x.row(row, &mut buffer);
            for (index, slot) in distances.iter_mut().enumerate() {
                if is_extreme(*slot) {
                    *slot = distance(values, centres.centre(index));
                }
            }
        }
    }
}

/// The distance from each row to each centre, from differences, which unlike the screen's
/// expansion cannot cancel.
pub struct Transform<'a, T> {
    pub centres: &'a Centres,
    pub packed: &'a Packed<T>,
    pub x: &'a HostMatrix<'a>,
    pub out: &'a mut [MaybeUninit<T>],
}

impl<T: Real> Vectorised<T> for Transform<'_, T> {
    type Output = NonFinite;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> NonFinite {
        let (x, count) = (self.x, self.centres.count());
        // Distances that may have overflowed, or lost digits to underflow, are redone in `f64`.
        let (lowest, is_swept) = (lowest_accurate::<T>(x.cols()), panel::suits(x.rows(), x.cols()));
        let redo = match is_swept {
            true => panel::sweep_into::<V, true>(x, &[], self.packed, lowest, self.out),
            false => (0..x.rows()).collect(),
        };
        // The range is narrowed a little, to allow for the rounding of the root.
        let accurate = 2.0 * lowest.sqrt()..0.5 * T::HUGE.sqrt();
        let (mut buffer, mut found) = (Vec::new(), NonFinite::default());
        for row in redo {
            let values = x.row(row, &mut buffer);
            found |= NonFinite::among(values);
            for (index, slot) in self.out[row * count..][..count].iter_mut().enumerate() {
                // SAFETY: a sweep writes every slot.
                if !(is_swept && accurate.contains(&unsafe { slot.assume_init() }.into())) {
                    slot.write(T::from_f64(distance(values, self.centres.centre(index))));
                }
            }
        }
        found
    }
}
