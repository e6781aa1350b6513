//! The screen for a few rows and many centres. A panel would leave most lanes idle, so here they
//! run along the centres instead.

use super::{Assign, Leaders, Verdict};
use crate::panel::{GROUP, MAX_FEATURES};
use crate::simd::{Real, Vector};

/// The fewest centres that repay spreading a row out, and the fewest features that repay adding up
/// a group's lanes.
const SMALLEST_MODEL: (usize, usize) = (128, 64);

/// Sums kept apart, so that no multiply-add waits for the last. They span whole groups.
const CHAINS: usize = 4;

impl<T: Real> Assign<'_, T> {
    #[inline(always)]
    pub(super) fn suits_lone_rows<V: Vector>(&self) -> bool {
        self.x.rows() <= (V::LANES / 4).max(2)
            && self.centres.count() >= SMALLEST_MODEL.0
            && (SMALLEST_MODEL.1..=MAX_FEATURES).contains(&self.x.cols())
    }

    #[inline(always)]
    pub(super) fn lone_rows<V: Vector<T = T>>(&mut self) {
        let (screen, rows, len) = (self.screen, self.x.rows(), self.x.cols() * GROUP);
        let (bias, count) = (&screen.packed.bias, self.centres.count());
        // Each feature once for each centre of a group, as the centres are stored.
        let (mut spread, mut norms) = (Vec::with_capacity(rows * self.x.cols()), vec![0.0; rows]);
        for (row, norm) in norms.iter_mut().enumerate() {
            for (&x, &shift) in self.x.row(row, &mut self.row).iter().zip(&screen.shift) {
                let x = T::from_f64(x * screen.bound.scale + shift.into());
                *norm += x.into() * x.into();
                spread.push([x; GROUP]);
            }
        }
        let mut scores = bias.repeat(rows);
        for (group, centres) in screen.packed.values.chunks_exact(len).enumerate() {
            for (row, x) in spread.as_flattened().chunks_exact(len).enumerate() {
                let scores = &mut scores[row * bias.len() + group * GROUP..][..GROUP];
                for (score, product) in scores.iter_mut().zip(products::<V>(x, centres)) {
                    *score = T::from_f64((*score).into() + product);
                }
            }
        }

        for (row, (scores, norm)) in scores.chunks_exact(bias.len()).zip(norms).enumerate() {
            let mut leaders = Leaders::<V>::new();
            for (index, &score) in scores[..count].iter().enumerate() {
                leaders.consider(index, V::splat(score));
            }
            let Verdict { undecided, trusted, threshold } =
                self.propose(row, 1, leaders, V::of(norm));
            if undecided != 0 {
                let most = threshold.to_array()[0];
                self.confirm(row, (0..count).filter(|&c| trusted == 0 || scores[c] <= most));
            }
        }
    }
}

/// A spread row's product with each centre of a group.
#[inline(always)]
fn products<V: Vector>(x: &[V::T], centres: &[V::T]) -> [f64; GROUP] {
    let (step, mut sums) = (CHAINS * V::LANES, [V::of(0.0); CHAINS]);
    let (len, x, centres) = (x.len().min(centres.len()), x.as_ptr(), centres.as_ptr());
    let whole = len - len % step;
    // SAFETY: both have `len` elements, and no load passes that.
    unsafe {
        for first in (0..whole).step_by(step) {
            for (chain, sum) in sums.iter_mut().enumerate() {
                let at = first + chain * V::LANES;
                *sum = V::load(x.add(at)).mul_add(V::load(centres.add(at)), *sum);
            }
        }
        for (chain, sum) in sums.iter_mut().enumerate() {
            let at = whole + chain * V::LANES;
            if at + V::LANES <= len {
                *sum = V::load(x.add(at)).mul_add(V::load(centres.add(at)), *sum);
            } else if at < len {
                let rest = V::load_first(centres.add(at), len - at);
                *sum = V::load_first(x.add(at), len - at).mul_add(rest, *sum);
            }
        }
    }
    // Chains this far apart have the same centres in their lanes.
    let (period, mut totals) = (GROUP.div_ceil(V::LANES), [0.0; GROUP]);
    for chain in period..CHAINS {
        sums[chain % period] = sums[chain % period].add(sums[chain]);
    }
    for (chain, sum) in sums[..period].iter().enumerate() {
        for (lane, &value) in sum.to_array()[..V::LANES].iter().enumerate() {
            totals[(chain * V::LANES + lane) % GROUP] += value.into();
        }
    }
    totals
}
