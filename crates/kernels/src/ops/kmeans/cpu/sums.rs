//! Passes that take one row at a time, in `f64`.

use std::mem::MaybeUninit;

use crate::cpu::panel::RowTiles;
use crate::cpu::simd::{Real, Vector, Vectorised, prefetch};
use crate::data::HostMatrix;
use crate::ops::kmeans::Centres;
use crate::ops::nearest::exact;

const AHEAD_BYTES: usize = 4096;
const CACHE_LINE: usize = 64;

/// Calls `visit` with each row's number and values, in order.
pub struct EachRow<'a, F> {
    pub x: &'a HostMatrix<'a>,
    pub visit: F,
}

/// What to do with a row. It is a trait so that it is compiled with the vector features on.
pub trait Visit {
    fn row<T: Real>(&mut self, row: usize, values: &[T]);
}

impl<T: Real, F: Visit> Vectorised<T> for EachRow<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = T>>(mut self) {
        let (mut tiles, features) = (RowTiles::<T>::new(self.x, 1), self.x.cols());
        while let Some(tile) = tiles.next() {
            for i in 0..tile.rows {
                for offset in (0..features * size_of::<T>()).step_by(CACHE_LINE) {
                    prefetch(tile.row(i).wrapping_byte_add(AHEAD_BYTES + offset));
                }
                // SAFETY: this is one of the tile's rows.
                self.visit.row(tile.first_row + i, unsafe {
                    std::slice::from_raw_parts(tile.row(i), features)
                });
            }
        }
    }
}

/// Adds each row's weighted offset from `origin`, and then its weight, to its label's row of `sums`.
pub struct ByLabel<'a> {
    pub labels: &'a [i32],
    pub weights: Option<&'a [f64]>,
    pub origin: &'a [f64],
    pub sums: &'a mut [f64],
}

impl Visit for ByLabel<'_> {
    #[inline(always)]
    fn row<T: Real>(&mut self, row: usize, values: &[T]) {
        let (width, weight) = (values.len() + 1, self.weights.map_or(1.0, |weights| weights[row]));
        let sums = &mut self.sums[self.labels[row] as usize * width..][..width];
        for ((sum, &x), origin) in sums.iter_mut().zip(values).zip(self.origin) {
            *sum += weight * (x.into() - origin);
        }
        sums[width - 1] += weight;
    }
}

/// The same for rows that join a cluster or, with a negative weight, leave it.
pub struct Transfer<'a> {
    pub by_label: ByLabel<'a>,
    pub removed: &'a mut [Removed],
}

/// What has been taken out of one cluster's sums, and so is left in them as rounding.
#[derive(Clone, Copy, Debug, Default, bytemuck::Zeroable)]
pub struct Removed {
    /// The total weight.
    pub weight: f64,
    /// The total of each row's largest weighted offset.
    pub offsets: f64,
}

impl Visit for Transfer<'_> {
    #[inline(always)]
    fn row<T: Real>(&mut self, row: usize, values: &[T]) {
        self.by_label.row(row, values);
        let ByLabel { labels, weights, origin, .. } = self.by_label;
        if let Some(weight) = weights.map(|weights| -weights[row]).filter(|&weight| weight > 0.0) {
            // As integers, whose maximum the compiler may take in any order.
            let bits =
                values.iter().zip(origin).map(|(&x, origin)| (x.into() - origin).abs().to_bits());
            let removed = &mut self.removed[labels[row] as usize];
            removed.offsets += weight * f64::from_bits(bits.fold(0, u64::max));
            removed.weight += weight;
        }
    }
}

/// Writes each row's exact squared distance to the centre that it is labelled with.
pub struct Measure<'a> {
    pub centres: &'a Centres,
    pub labels: &'a [i32],
    pub out: &'a mut [MaybeUninit<f64>],
}

impl Visit for Measure<'_> {
    #[inline(always)]
    fn row<T: Real>(&mut self, row: usize, values: &[T]) {
        let centre = self.centres.centre(self.labels[row] as usize);
        self.out[row].write(exact::squared_distance(values, centre));
    }
}
