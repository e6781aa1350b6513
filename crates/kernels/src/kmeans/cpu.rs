//! KMeans on the CPU.

use std::mem::MaybeUninit;

use super::screen::Screen;
use super::{Centres, exact};
use crate::matrix::HostMatrix;
use crate::op::Found;
use crate::panel::{self, Packed, Panel, Panels, RowTiles, Scratch, Sink, TALL, sweep};
use crate::simd::{MAX_LANES, Real, Vector, Vectorised, lanes_of, low_bits, prefetch};

/// With at most this many undecided rows in a vector, measuring every centre exactly costs less
/// than screening the vector again to list the candidates.
const FEW_UNDECIDED: u32 = 2;

/// Labels each row.
pub struct Assign<'a, T> {
    pub centres: &'a Centres,
    pub screen: &'a Screen<T>,
    pub x: &'a HostMatrix<'a>,
    pub labels: &'a mut [MaybeUninit<i32>],
}

/// The best two scores of each row, and the centre that has the best.
struct Leaders<V> {
    best: [V; TALL],
    second: [V; TALL],
    index: [V; TALL],
}

impl<V: Vector> Sink<V> for Leaders<V> {
    #[inline(always)]
    fn take<const R: usize>(&mut self, index: usize, scores: [V; R]) {
        let index = V::of(f64::from(index as i32));
        for (r, score) in scores.into_iter().enumerate() {
            self.index[r] = score.if_less(self.best[r], index, self.index[r]);
            self.second[r] = self.second[r].min(score.max(self.best[r]));
            self.best[r] = self.best[r].min(score);
        }
    }
}

/// For the rows of one vector that are in `lanes`, the centres that score at most `threshold`.
struct Candidates<'a, V> {
    threshold: V,
    lanes: u32,
    lists: &'a mut [Vec<u32>; MAX_LANES],
}

impl<V: Vector> Sink<V> for Candidates<'_, V> {
    #[inline(always)]
    fn take<const R: usize>(&mut self, index: usize, scores: [V; R]) {
        for lane in lanes_of(scores[0].at_most(self.threshold) & self.lanes) {
            self.lists[lane].push(index as u32);
        }
    }
}

/// Buffers for the rows that need a second look, and what was found in them.
#[derive(Default)]
struct Confirmation {
    row: Vec<f64>,
    candidates: [Vec<u32>; MAX_LANES],
    found: Found,
}

impl<T: Real> Vectorised<T> for Assign<'_, T> {
    type Output = Found;

    #[inline(always)]
    fn run<V: Vector<T = T>>(mut self) -> Found {
        let mut confirmation = Confirmation::default();
        if !panel::suits(self.x.rows(), self.x.cols()) {
            for row in 0..self.x.rows() {
                self.confirm(row, None, &mut confirmation);
            }
            return confirmation.found;
        }
        let mut panels = Panels::<V>::new(self.x);
        let mut shifted =
            Scratch::new(if panels.is_compact() { 0 } else { TALL * V::LANES * self.x.cols() });
        while let Some(panel) = panels.next() {
            let target = if panels.is_compact() { panel.ptr.cast_mut() } else { shifted.ptr() };
            // SAFETY: the panel and the target both have `TALL` vectors for each feature.
            unsafe {
                if panel.rows <= V::LANES {
                    self.label::<V, 1>(panel, target, &mut confirmation);
                } else {
                    self.label::<V, TALL>(panel, target, &mut confirmation);
                }
            }
        }
        confirmation.found
    }
}

impl<T: Real> Assign<'_, T> {
    /// # Safety
    ///
    /// `panel` has the model's features, and `shifted` has room for a panel. They may be the same.
    #[inline(always)]
    unsafe fn label<V: Vector<T = T>, const R: usize>(
        &mut self,
        panel: Panel<T>,
        shifted: *mut T,
        confirmation: &mut Confirmation,
    ) {
        let Screen { packed, shift, bound, .. } = self.screen;
        let (scale, mut norms) = (V::of(bound.scale), [V::of(0.0); R]);
        for (j, &shift) in shift.iter().enumerate() {
            prefetch(panel.ahead[0].wrapping_add(j * V::LANES));
            for (r, norm) in norms.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    let x = V::load(panel.ptr.add(j * panel.stride + r * V::LANES))
                        .mul_add(scale, V::splat(shift));
                    x.store(shifted.add((j * TALL + r) * V::LANES));
                    *norm = x.mul_add(x, *norm);
                }
            }
        }
        let panel = Panel { ptr: shifted, stride: TALL * V::LANES, ..panel };
        let far = [V::of(f64::INFINITY); TALL];
        let mut leaders = Leaders { best: far, second: far, index: [V::of(0.0); TALL] };
        // SAFETY: `R` vectors of each column were just written.
        unsafe { sweep::<V, R, false>(&panel, packed, &mut leaders) };

        let Leaders { best, second, index } = leaders;
        for (r, norm) in norms.into_iter().enumerate().take(panel.rows.div_ceil(V::LANES)) {
            let (first_row, rows) =
                (panel.first_row + r * V::LANES, V::LANES.min(panel.rows - r * V::LANES));
            let mut labels = [MaybeUninit::new(0); MAX_LANES];
            for (label, index) in labels.iter_mut().zip(index[r].to_array()).take(V::LANES) {
                // SAFETY: the value is a centre's index, so it fits.
                label.write(unsafe { f64::to_int_unchecked::<i32>(index.into()) });
            }
            if rows == V::LANES {
                self.labels[first_row..][..V::LANES].copy_from_slice(&labels[..V::LANES]);
            } else {
                self.labels[first_row..][..rows].copy_from_slice(&labels[..rows]);
            }

            let threshold = best[r].add(bound.margin(norm));
            let trusted = norm.at_most(V::of(bound.trusted)) & threshold.at_most(V::of(T::HUGE));
            let undecided = (second[r].at_most(threshold) | !trusted) & low_bits(rows);
            if undecided == 0 {
                continue;
            }
            let listed = if (undecided & trusted).count_ones() > FEW_UNDECIDED {
                undecided & trusted
            } else {
                0
            };
            if listed != 0 {
                let vector = Panel { ptr: shifted.wrapping_add(r * V::LANES), ..panel };
                let mut candidates =
                    Candidates { threshold, lanes: listed, lists: &mut confirmation.candidates };
                // SAFETY: this is one of the vectors just written.
                unsafe { sweep::<V, 1, false>(&vector, packed, &mut candidates) };
            }
            for lane in lanes_of(undecided) {
                self.confirm(
                    first_row + lane,
                    (listed >> lane & 1 == 1).then_some(lane),
                    confirmation,
                );
            }
        }
    }

    /// Labels one row by the definition, among the candidates of `lane` or else all centres.
    #[inline(always)]
    fn confirm(&mut self, row: usize, lane: Option<usize>, confirmation: &mut Confirmation) {
        let (centres, values) = (self.centres, self.x.row(row, &mut confirmation.row));
        let (label, distance) = match lane {
            Some(lane) => {
                let listed = confirmation.candidates[lane].drain(..).map(|index| index as usize);
                exact::nearest(values, listed.map(|index| (index, centres.centre(index))))
            }
            None => {
                exact::nearest(values, centres.values.chunks_exact(centres.features).enumerate())
            }
        };
        if !distance.is_finite() {
            confirmation.found |= Found::among(values);
        }
        self.labels[row].write(label as i32);
    }
}

/// The exact squared distance from each row to the centre that it is labelled with.
pub struct Measure<'a> {
    pub centres: &'a Centres,
    pub x: &'a HostMatrix<'a>,
    pub labels: &'a [i32],
    pub out: &'a mut [MaybeUninit<f64>],
}

impl<T: Real> Vectorised<T> for Measure<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) {
        let mut tiles = RowTiles::<T>::new(self.x, 1);
        while let Some(tile) = tiles.next() {
            for (i, row) in (tile.first_row..).take(tile.rows).enumerate() {
                // SAFETY: this is one of the tile's rows.
                let values = unsafe { std::slice::from_raw_parts(tile.row(i), self.x.cols()) };
                self.out[row].write(exact::squared_distance(
                    values,
                    self.centres.centre(self.labels[row] as usize),
                ));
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
    type Output = Found;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> Found {
        let (x, count) = (self.x, self.centres.count());
        // Rows that may have overflowed, or lost digits to underflow, are redone in `f64`.
        let redo = if panel::suits(x.rows(), x.cols()) {
            panel::sweep_into::<V, true>(
                x,
                self.packed,
                x.cols() as f64 * T::TINY / T::ROUNDOFF,
                self.out,
            )
        } else {
            (0..x.rows()).collect()
        };
        let (mut buffer, mut found) = (Vec::new(), Found::default());
        for row in redo {
            let values = x.row(row, &mut buffer);
            found |= Found::among(values);
            for (index, slot) in self.out[row * count..][..count].iter_mut().enumerate() {
                slot.write(T::from_f64(
                    exact::squared_distance(values, self.centres.centre(index)).sqrt(),
                ));
            }
        }
        found
    }
}
