//! The error bounds of the search, which `docs/accuracy.md` derives. `gpu/search.cuh` has the same
//! formulas.
//!
//! For a row `x` and a centre at the offset `o` from its anchor `a`,
//!
//! ```text
//! |x - c|² = |x - a|² + (|c|² - |a|²) - 2 x·o
//! ```
//!
//! A screen stores `o` as a length `L`, which covers `|o|` up to rounding, and a direction in 16 bits. With
//! `A` for the computed `|x - a|²`, its estimate of the sum is off by at most
//!
//! ```text
//! relative * (A + L²) + margin * L
//! ```

use super::points::Points;
use crate::cpu::simd::Real;

/// Covers second-order terms, and the rounding of the bounds themselves.
const SLACK: f64 = 1.1;

const ROUNDOFF: f64 = <f32 as Real>::ROUNDOFF;

/// What is known of a row's true distances to the centres, once it has been labelled.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Zeroable)]
pub struct DistanceBounds {
    /// Its own centre is no farther than this.
    pub upper: f32,
    /// No other centre is nearer than this, unless it repeats the row's own.
    pub lower: f32,
}

impl DistanceBounds {
    /// Nothing is known.
    pub const UNKNOWN: Self = Self { upper: f32::INFINITY, lower: 0.0 };

    /// Bounds stay within this range, where the definition of a label neither overflows nor underflows.
    pub(crate) const RANGE: (f32, f32) = (1e-30, 1e30);

    /// These factors move a bound past a few roundings in `f32`, and past those of the definition.
    pub(crate) const UP: f32 = 1.0 + 8.0 * ROUNDOFF as f32;
    pub(crate) const DOWN: f32 = 1.0 - 8.0 * ROUNDOFF as f32;

    /// Rounds both outwards.
    #[inline(always)]
    pub(crate) fn new(upper: f64, lower: f64) -> Self {
        let lower = lower as f32 * Self::DOWN;
        Self {
            upper: upper as f32 * Self::UP + Self::RANGE.0,
            lower: if lower > Self::RANGE.1 { Self::RANGE.1 } else { lower },
        }
    }
}

/// The constants of one screen's bounds.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Bound {
    /// The relative error of a squared distance to an anchor, with room for the screen's own sums.
    pub relative: f32,
    /// The relative error of a squared distance to a candidate.
    pub candidate_error: f32,
    /// The margin for each unit of a row's rounding error, for each unit of its norm, and in any case.
    per_error: f32,
    per_norm: f32,
    fixed: f32,
    pub underflow: f32,
    pub max_squared_norm: f32,
    padding: f32,
}

/// Converts between distances of points, and squared distances by the definition.
#[derive(Clone, Copy, Debug)]
pub struct Ruler {
    pub bound: Bound,
    /// The power of two by which the frame scales rows.
    pub scale: f64,
}

impl Ruler {
    /// How far from a row's point, which has this `norm`, the point of a centre within `limit` can be. It
    /// is NaN for a negative limit.
    #[inline(always)]
    pub fn reach(&self, limit: f64, norm: f32) -> f32 {
        let squared = (limit * self.scale * self.scale) as f32;
        if limit < 0.0 { f32::NAN } else { self.bound.reach(squared, norm) }
    }

    /// Bounds on a centre's squared distance, from those on the squared distance of its point.
    #[inline(always)]
    pub fn bounds(&self, lower: f32, upper: f32, norm: f32) -> (f64, f64) {
        let lower = self.bound.least_distance(lower.max(0.0).sqrt(), norm).max(0.0);
        let unscaled = |distance: f32| (f64::from(distance) / self.scale).powi(2);
        (unscaled(lower), unscaled(self.bound.reach(upper, norm)))
    }
}

/// How a screen rounds.
#[derive(Default)]
pub struct Rounding {
    /// The most additions that one term of a distance goes through: to an anchor, and to a candidate.
    pub anchor_depth: usize,
    pub candidate_depth: usize,
    /// The norm of what rounding takes from any centre's direction.
    pub direction: f64,
    /// Adding the products loses at most this share of the product of the operands' norms.
    pub accumulation: f64,
    /// For that, a row's norm counts as this much larger.
    pub norm_increase: f64,
}

/// The relative error of a sum of squared differences, and of the screen's sums that use it.
pub fn relative_error(depth: usize) -> f64 {
    SLACK * (depth as f64 + 24.0) * ROUNDOFF
}

impl Bound {
    pub fn new(points: &Points, rounding: &Rounding) -> Self {
        // The product counts twice in a squared distance.
        let twice = 2.0 * SLACK;
        let per_norm = twice * (rounding.direction + rounding.accumulation + 24.0 * ROUNDOFF);
        Self {
            relative: relative_error(rounding.anchor_depth) as f32,
            candidate_error: relative_error(rounding.candidate_depth) as f32,
            per_error: (twice + per_norm) as f32,
            per_norm: per_norm as f32,
            fixed: (twice * rounding.accumulation * rounding.norm_increase) as f32,
            underflow: points.underflow,
            max_squared_norm: points.max_squared_norm,
            padding: 0.0,
        }
    }

    /// The part of a centre's lower bound that is the same for every row.
    pub fn lowered_bias(&self, bias: f64, length: f32) -> f32 {
        (bias - f64::from(self.relative) * f64::from(length).powi(2)) as f32
    }

    /// The error of a row's products for each unit of a centre's length. `error` is the norm of
    /// what rounding to 16 bits took from the row.
    #[inline(always)]
    pub fn margin(&self, norm: f32, error: f32) -> f32 {
        self.per_error * (error + self.underflow) + self.per_norm * norm + self.fixed
    }

    /// If some centre's point is within the squared distance `upper` of a row's, then the point of
    /// any centre that is as near by the definition is within this distance.
    #[inline(always)]
    pub fn reach(&self, upper: f32, norm: f32) -> f32 {
        const UNIT: f32 = ROUNDOFF as f32;
        upper.max(0.0).sqrt() * (1.0 + 16.0 * UNIT) + (5.0 * UNIT * norm + self.underflow)
    }

    /// If a centre's point is at least `distance` from a row's, then the centre is at least this far
    /// from the row, in the points' scale.
    #[inline(always)]
    pub fn least_distance(&self, distance: f32, norm: f32) -> f32 {
        const UNIT: f32 = ROUNDOFF as f32;
        distance * (1.0 - 16.0 * UNIT) - (5.0 * UNIT * norm + self.underflow)
    }
}
