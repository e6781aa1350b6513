//! KMeans on the CPU. Scores come from [`small_k`] or [`large_k`]; turning them into labels is here.

mod distances;
mod large_k;
mod small_k;
pub mod sums;
pub mod unscreened;

use std::mem::MaybeUninit;
use std::ops::Range;

pub use distances::{Transform, distance, lowest_accurate, redo_extreme_distances};

use super::Centres;
use super::screen::Screen;
use crate::cpu::panel::{self, GROUP};
use crate::cpu::simd::{MAX_LANES, Real, Vector, Vectorised, lanes_of, low_bits};
use crate::data::NonFinite;
use crate::data::{HostMatrix, Order};
use crate::ops::nearest::{DistanceBounds, exact};

/// From this many centres, and up to this many features, a panel pays even for one row.
const ALWAYS_SCREENED: (usize, usize) = (64, 128);

/// Labels each row.
pub struct Assign<'a, T> {
    centres: &'a Centres,
    screen: &'a Screen<T>,
    x: &'a HostMatrix<'a>,
    labels: &'a mut [MaybeUninit<i32>],
    /// Empty, or set for each row that the screen decides.
    bounds: &'a mut [DistanceBounds],
    /// A row that needs a second look.
    row: Vec<f64>,
    /// A vector of such rows, as `[feature][row]`.
    columns: Vec<[f64; MAX_LANES]>,
    found: NonFinite,
}

/// For a vector of rows: the best two scores so far, and the centre that has the best.
#[derive(Clone, Copy)]
struct BestTwo<V> {
    best: V,
    second: V,
    index: V,
}

impl<V: Vector> BestTwo<V> {
    #[inline(always)]
    fn new() -> Self {
        Self { best: V::of(f64::INFINITY), second: V::of(f64::INFINITY), index: V::of(0.0) }
    }

    #[inline(always)]
    fn consider(&mut self, index: usize, score: V) {
        self.index = score.if_less(self.best, V::of(f64::from(index as i32)), self.index);
        self.second = self.second.min(score.max(self.best));
        self.best = self.best.min(score);
    }
}

/// What the screen leaves open in a vector of rows. Masks have a bit for each lane.
struct Verdict<V> {
    undecided: u32,
    /// The rows for which the bound holds. Their nearest centre scores at most `threshold`.
    trusted: u32,
    threshold: V,
}

impl<T: Real> Vectorised<T> for Assign<'_, T> {
    type Output = NonFinite;

    #[inline(always)]
    fn run<V: Vector<T = T>>(mut self) -> NonFinite {
        let rows =
            if self.centres.count() >= ALWAYS_SCREENED.0 && self.x.cols() <= ALWAYS_SCREENED.1 {
                usize::MAX
            } else {
                self.x.rows()
            };
        if !panel::suits(rows, self.x.cols()) {
            for row in 0..self.x.rows() {
                self.confirm(row, 0..self.centres.count());
            }
        } else if self.centres.count() > GROUP {
            self.large_k::<V>();
        } else if self.x.order() == Order::RowMajor {
            self.small_k_by_rows::<V>();
        } else {
            self.small_k_by_columns::<V>();
        }
        self.found
    }
}

impl<'a, T: Real> Assign<'a, T> {
    pub fn new(
        centres: &'a Centres,
        screen: &'a Screen<T>,
        x: &'a HostMatrix<'a>,
        labels: &'a mut [MaybeUninit<i32>],
        bounds: &'a mut [DistanceBounds],
    ) -> Self {
        Self {
            centres,
            screen,
            x,
            labels,
            bounds,
            row: Vec::new(),
            columns: Vec::new(),
            found: NonFinite::default(),
        }
    }

    /// Labels `rows` rows with their best-scoring centres, and says which of those may be wrong.
    #[inline(always)]
    fn propose<V: Vector<T = T>>(
        &mut self,
        first_row: usize,
        rows: usize,
        best_two: BestTwo<V>,
        squared_norms: V,
    ) -> Verdict<V> {
        let mut labels = [MaybeUninit::new(0); MAX_LANES];
        for (label, index) in labels.iter_mut().zip(best_two.index.to_array()).take(V::LANES) {
            // SAFETY: the value is a centre's index, so it fits.
            label.write(unsafe { f64::to_int_unchecked::<i32>(index.into()) });
        }
        // The same copy twice, so that the usual one has a constant length.
        if rows == V::LANES {
            self.labels[first_row..][..V::LANES].copy_from_slice(&labels[..V::LANES]);
        } else {
            self.labels[first_row..][..rows].copy_from_slice(&labels[..rows]);
        }
        let bound = &self.screen.bound;
        let threshold = best_two.best.add(bound.margin(squared_norms));
        let trusted =
            squared_norms.at_most(V::of(bound.trusted)) & threshold.at_most(V::of(T::HUGE));
        let undecided = (best_two.second.at_most(threshold) | !trusted) & low_bits(rows);
        if !self.bounds.is_empty() {
            let [upper, lower] =
                self.screen.distances(squared_norms, best_two.best, best_two.second);
            let (upper, lower, unit) = (upper.to_array(), lower.to_array(), bound.scale.recip());
            let mut found = [DistanceBounds::UNKNOWN; MAX_LANES];
            for lane in 0..V::LANES {
                found[lane] =
                    DistanceBounds::new(upper[lane].into() * unit, lower[lane].into() * unit);
            }
            lanes_of(undecided).for_each(|lane| found[lane] = DistanceBounds::UNKNOWN);
            self.bounds[first_row..][..rows].copy_from_slice(&found[..rows]);
        }
        Verdict { undecided, trusted, threshold }
    }

    /// Whether measuring a whole vector of rows against every centre is faster than measuring `rows`
    /// of them one by one, against `candidates` in all. Discrete data has that many ties.
    #[inline(always)]
    fn repays_confirming_all(&self, rows: u32, candidates: u32) -> bool {
        // These are rough counts of cycles.
        let (features, centres) = (self.x.cols(), self.centres.count());
        let one_by_one =
            rows as usize * (150 + 2 * features) + candidates as usize * (40 + features / 2);
        150 + MAX_LANES * features + centres * (30 + 2 * features) < one_by_one
    }

    /// Labels a vector of rows by the definition.
    #[inline(always)]
    fn confirm_all(&mut self, rows: Range<usize>) {
        self.columns.resize(self.x.cols(), [0.0; MAX_LANES]);
        self.x.slice(rows.clone()).gather_f64(self.columns.as_flattened_mut(), (1, MAX_LANES));
        let centres = self.centres.values.chunks_exact(self.x.cols());
        let (labels, distances) = exact::nearest_to_each(&self.columns, centres);
        for (row, (label, distance)) in rows.zip(labels.into_iter().zip(distances)) {
            self.labels[row].write(label as i32);
            if !distance.is_finite() {
                self.confirm(row, 0..self.centres.count());
            }
        }
    }

    /// Labels one row by the definition, among `candidates` in rising order.
    #[inline(always)]
    fn confirm(&mut self, row: usize, candidates: impl Iterator<Item = usize>) {
        let (centres, values) = (self.centres, self.x.row(row, &mut self.row));
        let (label, distance) =
            exact::nearest(values, candidates.map(|index| (index, centres.centre(index))));
        if !distance.is_finite() {
            self.found |= NonFinite::among(values);
        }
        self.labels[row].write(label as i32);
    }
}
