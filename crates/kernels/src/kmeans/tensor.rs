//! The centres in half precision, as `tensor.cu` reads them, and the bound on that screen.

use ferrolane_driver::DeviceInfo;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::screen::{SLACK, Screen};
use crate::panel::GROUP;
use crate::simd::Real;

// These match `tensor.cu`.
pub const THREADS: u32 = 128;
pub const ROWS: usize = 64;
const WARPS: usize = 4;
const SWEEP: usize = 32;
const STEP: usize = 16;
const PER_SWEEP: usize = 8;
const HEADER_BYTES: usize = 1024;
const KEY_BYTES: usize = ROWS * 49 * size_of::<f32>();

/// With fewer centres the ordinary cores keep up with memory. With more, a centre's number would
/// take too many of its score's bits.
const CENTRES: std::ops::RangeInclusive<usize> = 33..=1 << 16;

/// With fewer features, centres lie too close together for half precision to tell them apart. More
/// fit in no card's shared memory.
const FEATURES: std::ops::RangeInclusive<usize> = 12..=1728;

/// Up to this many features, three or more blocks share a multiprocessor.
pub const NARROW: usize = 576;

/// The score of padding, and of a repeated centre. An infinity could not carry a number.
const NEVER: f32 = 1e30;

/// Scaled centres are far inside half precision's range unless scaling had to stop short.
const MAX_NORM: f64 = 1e4;

/// What the margin takes for each unit of a row's rounding error and of its norm, and in any case.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub struct HalfBound {
    per_row_error: f64,
    per_row_norm: f64,
    fixed_error: f64,
    index_mask: i64,
}

#[derive(Debug, Default)]
pub struct Halves {
    /// Each centre's bias in `f32`, and then each warp's operands in the order that it reads them.
    /// Empty if the tensor cores do not suit these centres.
    pub table: Vec<u8>,
    pub bound: HalfBound,
}

/// Whether the tensor cores can label for a model of this shape on `card`, or on some card.
pub fn suits(count: usize, features: usize, card: Option<&DeviceInfo>) -> bool {
    CENTRES.contains(&count)
        && FEATURES.contains(&features)
        && card.is_none_or(|card| {
            card.capability >= (8, 0) && shared_bytes(features) <= card.max_shared_memory
        })
}

pub fn shared_bytes(features: usize) -> usize {
    HEADER_BYTES + KEY_BYTES.max(ROWS * steps(features) * STEP * size_of::<f16>())
}

/// The steps that the kernel fetches ahead, which `scripts/build_ptx.py` sets.
fn ahead(features: usize) -> usize {
    if features > NARROW { 6 } else { 2 }
}

fn steps(features: usize) -> usize {
    features.div_ceil(STEP).next_multiple_of(ahead(features))
}

impl Halves {
    pub fn new<T: Real>(screen: &Screen<T>) -> Self {
        let (packed, bound) = (&screen.packed, &screen.bound);
        let (count, features, farthest) = (packed.count, packed.features, bound.farthest);
        if !suits(count, features, None) || bound.trusted < 0.0 || farthest > MAX_NORM {
            return Self::default();
        }
        let (sweeps, steps) = (count.div_ceil(WARPS * SWEEP), steps(features));
        let mut bias = vec![NEVER; sweeps * WARPS * SWEEP];
        // With more steps at the end, which the last warp fetches and never uses.
        let mut operands = vec![0_u16; (WARPS * sweeps * steps + ahead(features)) * SWEEP * STEP];
        let (mut exact, mut back) = (vec![0.0; steps * STEP], vec![0.0; steps * STEP]);
        let (mut rounded, mut error) = (vec![f16::ZERO; steps * STEP], 0.0_f64);
        for (centre, bias) in bias[..count].iter_mut().enumerate() {
            let values = packed.values[centre / GROUP * GROUP * features + centre % GROUP..]
                .iter()
                .step_by(GROUP);
            exact[..features]
                .iter_mut()
                .zip(values)
                .for_each(|(to, &value)| *to = value.into() as f32);
            rounded.convert_from_f32_slice(&exact);
            rounded.convert_to_f32_slice(&mut back);
            // In eight sums, so that they are added as a vector. The slack covers their rounding.
            let mut squares = [0.0_f32; 8];
            for (exact, back) in exact.as_chunks::<8>().0.iter().zip(back.as_chunks::<8>().0) {
                (0..8).for_each(|i| squares[i] += (exact[i] - back[i]).powi(2));
            }
            error = error.max(squares.iter().sum::<f32>().into());
            *bias = (packed.bias[centre].into() as f32).min(NEVER);

            // A step is `[pair of mmas][centre of 8][thread of 4][mma][4 features]`.
            let (sweep, warp, mma) =
                (centre / (WARPS * SWEEP), centre / SWEEP % WARPS, centre % SWEEP / 8);
            let first = (warp * sweeps + sweep) * steps * SWEEP * STEP
                + mma / 2 * 256
                + centre % 8 * 32
                + mma % 2 * 4;
            for (index, four) in rounded.reinterpret_cast().chunks_exact(4).enumerate() {
                operands[first + index / 4 * SWEEP * STEP + index % 4 * 8..][..4]
                    .copy_from_slice(four);
            }
        }

        let index_mask = (sweeps * PER_SWEEP).next_power_of_two() - 1;
        let relative =
            (features + STEP) as f64 * 2_f64.powi(-22) + (index_mask + 1) as f64 * 2_f64.powi(-23);
        // The operands are `-2c`, so `error` is twice a centre's own.
        let (error, both) = (error.sqrt() + 1e-15, 2.0 * SLACK);
        let bound = HalfBound {
            per_row_error: both * (2.0 * farthest + error),
            per_row_norm: both * (error + 2.0 * relative * farthest),
            fixed_error: both * relative * farthest * farthest + bound.absolute + 1e-30,
            index_mask: index_mask as i64,
        };
        Self {
            table: [bytemuck::cast_slice::<_, u8>(&bias), bytemuck::cast_slice(&operands)].concat(),
            bound,
        }
    }
}
