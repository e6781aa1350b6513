//! The passes of greedy k-means++.
//!
//! A step asks how near each of a few *candidates* is to each row, but only where it is nearer than
//! the row's closest centre so far. Two tests rule most rows out before they are read:
//!
//! 1. A candidate that is twice as far from that centre as the row is cannot be nearer, by the
//!    triangle inequality. Only the CPU tests this.
//! 2. A [`Sketch`] of each row in 8 bits bounds its distances from below.
//!
//! The rows that are left are measured as `KMeans.transform` measures them, so the tests change no seed.

mod cpu;
#[allow(unsafe_code)]
pub mod gpu;
mod sketch;

pub use self::cpu::{Block, Chosen, Step};
pub use self::sketch::{Frame, Sketch};
use crate::cpu::simd::Real;

/// A factor that covers the rounding of a distance of this many `features` in `T`, on both sides of
/// a comparison.
fn distance_slack<T: Real>(features: usize) -> f64 {
    1.0 + 4.0 * (features as f64 + 8.0) * T::ROUNDOFF
}
