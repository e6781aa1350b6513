//! The fast, inexact scores `|c|² - 2x·c`, and a bound on how wrong their order can be.
//!
//! Rows and centres are first scaled by a power of two and shifted to the centres' middle, so that
//! offsets and extreme magnitudes cost no accuracy. `docs/accuracy.md` derives the bound.

use crate::Precision;
use crate::cpu::panel::Packed;
use crate::cpu::simd::{Real, Vector};
use crate::ops::nearest::exact;
use crate::ops::nearest::points::{Repeats, median};
use crate::{NoMemory, TableKey};

/// Covers second-order terms, and the rounding of the bound itself.
const SLACK: f64 = 1.1;

/// Centres that can matter to a row of norm `x` have norm at most this times `2x + nearest`.
/// `assign.cu` has the same number.
const REACH: f64 = 1.05;

/// The first-order analysis needs `features * roundoff` to be at most this.
const MAX_RELATIVE_ERROR: f64 = 0.01;

/// The centres on which [`Screen::is_decisive`] is judged.
const PROBES: usize = 16;

/// The share of rows that a decisive screen leaves undecided. Each costs about ten decided ones.
const FEW_UNDECIDED: f64 = 0.01;

#[derive(Debug)]
pub struct Screen<T> {
    /// `-2c` with bias `|c|²`. The bias is infinite for padding, and for a repeat of an earlier centre.
    pub packed: Packed<T>,
    /// A row is screened as `x * bound.scale + shift`.
    pub shift: Vec<T>,
    pub bound: Bound,
    /// How far rounding a row to `T` can move it, beyond a share of its own norm.
    moved: f64,
    pub key: TableKey,
}

/// The constants of the error bound, in scaled units.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Bound {
    pub scale: f64,
    /// The bound holds for rows whose squared norm is at most this. Negative if it never holds.
    pub trusted: f64,
    /// What a squared norm can have lost to underflow.
    norm_floor: f64,
    /// The least and the greatest norm of a centre.
    nearest: f64,
    farthest: f64,
    /// The factors of the rounding errors of the screen, and of the `f64` arithmetic.
    relative: f64,
    reference: f64,
    /// What underflow can add.
    absolute: f64,
}

impl Bound {
    /// For rows of these squared norms: the true nearest centre scores at most this above the best.
    #[inline(always)]
    pub fn margin<V: Vector>(&self, squared_norm: V) -> V {
        let x = squared_norm.add(V::of(self.norm_floor)).sqrt();
        let c = x.add(x).add(V::of(self.nearest)).mul(V::of(REACH)).min(V::of(self.farthest));
        let screen = c.mul(c.add(x).add(x)).mul_add(V::of(self.relative), V::of(self.absolute));
        c.add(x).mul(c.add(x)).mul_add(V::of(self.reference), screen)
    }
}

impl<T: Real> Screen<T> {
    /// For rows of the precision `input`, which are rounded to `T` first if that is less.
    pub fn new(centres: &[f64], features: usize, input: Precision) -> Result<Self, NoMemory> {
        let mut packed = Packed::new(centres.len() / features, features, f64::INFINITY)?;
        let middle = median(centres, features);
        let rows = || centres.chunks_exact(features);
        let mut spreads = vec![0.0; features];
        for row in rows() {
            for ((most, c), m) in spreads.iter_mut().zip(row).zip(&middle) {
                *most = if (c - m).abs() > *most { (c - m).abs() } else { *most };
            }
        }
        let spread = spreads.into_iter().fold(0.0, f64::max);
        // A power of two, so that scaling is exact, and one that `T` holds with room to spare.
        let limit = (T::HUGE.log2() - 4.0).floor();
        let scale = 2_f64.powi(if spread > 0.0 {
            -spread.log2().ceil().clamp(-limit, limit) as i32
        } else {
            0
        });
        let shift: Vec<T> = middle.iter().map(|&m| T::from_f64(-m * scale)).collect();

        let (mut nearest, mut farthest, mut finite) = (f64::INFINITY, 0.0_f64, true);
        let (mut seen, mut shifted) = (Repeats::default(), vec![0.0; features]);
        let origin = vec![0.0; features];
        for (index, centre) in rows().enumerate().filter(|&(_, centre)| seen.is_new(centre)) {
            shifted
                .iter_mut()
                .zip(centre)
                .zip(&shift)
                .for_each(|((to, c), &s)| *to = c * scale + s.into());
            let squared_norm = exact::squared_distance(&shifted, &origin);
            packed.set(index, shifted.iter().map(|c| -2.0 * c), squared_norm);
            (nearest, farthest) =
                (nearest.min(squared_norm.sqrt()), farthest.max(squared_norm.sqrt()));
            finite &= squared_norm.is_finite();
        }

        // Rounding a row moves it by a share of its own norm, which is one more term, and by this.
        let rounds_rows = input > T::PRECISION;
        let shift_norm = || exact::squared_distance(&shift, &origin).sqrt();
        let underflow = features as f64 * T::TINY * scale;
        let moved = if rounds_rows { T::ROUNDOFF * shift_norm() + underflow } else { 0.0 };
        let terms = features as f64 + 6.0 + f64::from(rounds_rows);
        // Below this no score overflows, and no distance does in `f64` before scaling.
        let ceiling = (T::HUGE / 64.0).min(f64::MAX / 64.0 * scale * scale);
        let holds =
            finite && farthest * farthest <= ceiling && terms * T::ROUNDOFF <= MAX_RELATIVE_ERROR;
        let absolute =
            8.0 * terms * (T::TINY * (1.0 + farthest) + f64::MIN_POSITIVE * scale * scale);
        let bound = Bound {
            scale,
            trusted: if holds { ceiling } else { -1.0 },
            norm_floor: terms * T::TINY,
            nearest: nearest + 2.0 * (absolute.sqrt() + moved),
            farthest,
            relative: 2.0 * SLACK * terms * T::ROUNDOFF,
            reference: 4.0 * SLACK * terms * <f64 as Real>::ROUNDOFF,
            absolute: absolute + 4.0 * SLACK * moved * farthest,
        };
        Ok(Self { packed, shift, bound, moved, key: TableKey::default() })
    }

    /// For trusted rows of these squared norms: the farthest that a centre of the score `best` can be,
    /// and the nearest that one of the score `second` or more can be. Both are scaled.
    #[inline(always)]
    pub fn distances<V: Vector<T = T>>(&self, squared_norm: V, best: V, second: V) -> [V; 2] {
        let (bound, zero, moved) = (&self.bound, V::of(0.0), V::of(2.0 * self.moved));
        let reach = squared_norm.add(V::of(bound.norm_floor)).sqrt().add(V::of(bound.farthest));
        let error = reach.mul(reach).mul_add(V::of(bound.relative), V::of(bound.absolute));
        let upper = best.add(squared_norm).max(zero).add(error).sqrt().add(moved);
        [upper, second.add(squared_norm).sub(error).max(zero).sqrt().sub(moved)]
    }

    /// Whether it is likely to decide nearly every row. The rows near a centre lead the next centre
    /// by anything up to the squared distance between the two, and are undecided within the margin.
    pub fn is_decisive(&self, centres: &[f64]) -> bool {
        let (Packed { count, features, bias, .. }, bound) = (&self.packed, &self.bound);
        let probes = centres.chunks_exact(*features).zip(bias).step_by(count.div_ceil(PROBES));
        let (mut undecided, mut probed) = (0.0, 0.0);
        for (probe, &squared_norm) in probes.filter(|&(_, &bias)| bias.into().is_finite()) {
            let distances = centres
                .chunks_exact(*features)
                .map(|centre| exact::squared_distance(probe, centre));
            let gap = distances.filter(|&distance| distance > 0.0).fold(f64::INFINITY, f64::min);
            let margin: f64 = bound.margin(T::Portable::splat(squared_norm)).to_array()[0].into();
            undecided += (2.0 * margin / (gap * bound.scale * bound.scale)).min(1.0);
            probed += 1.0;
        }
        bound.trusted > 0.0 && undecided <= FEW_UNDECIDED * probed
    }
}
