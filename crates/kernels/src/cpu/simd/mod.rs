//! Vectors of `f32` and `f64` under one trait, and the choice of instruction set at run time.
//!
//! A kernel is written once over [`Vector`], marked `#[inline(always)]` throughout, and so is
//! compiled into each of the `#[target_feature]` functions below. It must not use vectors inside
//! a closure, which would be compiled without those features.

pub mod integer;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(target_arch = "aarch64"))]
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::ops::{Add, Div, Mul, Range, Sub};

#[cfg(target_arch = "aarch64")]
use self::neon as baseline;
#[cfg(not(target_arch = "aarch64"))]
use self::portable as baseline;
use crate::data::Scalar;

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// An instruction set that this machine has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd {
    level: Level,
    /// Whether one instruction multiplies 16-bit integers and adds the products to a sum.
    has_vnni: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    /// What every CPU of the target has.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Simd {
    /// Those that this machine has, the fastest first. One with VNNI is listed with it and without.
    pub fn available() -> Vec<Self> {
        let mut sets = Vec::new();
        let mut add = |level, has_vnni| {
            sets.insert(0, Self { level, has_vnni: false });
            if has_vnni {
                sets.insert(0, Self { level, has_vnni });
            }
        };
        add(Level::Portable, false);
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            add(Level::Avx2, is_x86_feature_detected!("avxvnni"));
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
                add(Level::Avx512, is_x86_feature_detected!("avx512vnni"));
            }
        }
        sets
    }

    /// The fastest that this machine has.
    pub fn best() -> Self {
        Self::available()[0]
    }

    /// `avx512`, `avx2`, `neon` or `portable`.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// Bytes in one vector.
    #[doc(hidden)]
    pub fn width(self) -> usize {
        self.facts().1
    }

    fn facts(self) -> (&'static str, usize) {
        match self.level {
            Level::Portable if cfg!(target_arch = "aarch64") => ("neon", 16),
            Level::Portable => ("portable", 16),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => ("avx2", 32),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => ("avx512", 64),
        }
    }

    pub(crate) fn run<T: Real, K: Vectorised<T>>(self, kernel: K) -> K::Output {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma")]
        fn avx2<T: Real, K: Vectorised<T>>(kernel: K) -> K::Output {
            kernel.run::<T::Avx2>()
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx2,fma")]
        fn avx512<T: Real, K: Vectorised<T>>(kernel: K) -> K::Output {
            kernel.run::<T::Avx512>()
        }
        match self.level {
            Level::Portable => kernel.run::<T::Portable>(),
            // SAFETY: a level is only ever made by `available`, which detected its features.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { avx512(kernel) },
        }
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A computation over any kind of vector.
pub trait Vectorised<T> {
    type Output;

    fn run<V: Vector<T = T>>(self) -> Self::Output;
}

/// `f32` or `f64`. Only [`Simd::run`] may name the AVX vector types, since it has detected their
/// features. `Portable` is safe anywhere.
pub trait Real:
    Scalar
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + fmt::Debug
    + Send
    + Sync
{
    /// Half the gap between 1 and the next number.
    const ROUNDOFF: f64;
    /// The smallest normal number.
    const TINY: f64;
    const HUGE: f64;

    type Portable: Vector<T = Self>;
    #[cfg(target_arch = "x86_64")]
    type Avx2: Vector<T = Self>;
    #[cfg(target_arch = "x86_64")]
    type Avx512: Vector<T = Self>;
}

macro_rules! real {
    ($t:ty, $portable:ident, $avx2:ident, $avx512:ident) => {
        impl Real for $t {
            const ROUNDOFF: f64 = <$t>::EPSILON as f64 / 2.0;
            const TINY: f64 = <$t>::MIN_POSITIVE as f64;
            const HUGE: f64 = <$t>::MAX as f64;

            type Portable = baseline::$portable;
            #[cfg(target_arch = "x86_64")]
            type Avx2 = x86::$avx2;
            #[cfg(target_arch = "x86_64")]
            type Avx512 = x86::$avx512;
        }
    };
}
real!(f32, F32x4, F32x8, F32x16);
real!(f64, F64x2, F64x4, F64x8);

/// Combines the lanes of each of `LANES` vectors by one of [`Vector`]'s methods, in a tree.
macro_rules! fold_each {
    ($rows:ident, $combine:ident) => { fold_each!($rows, $combine, 8 4 2 1) };
    ($rows:ident, $combine:ident, $($pairs:literal)*) => {{
        let mut rows = $rows;
        $(if Self::LANES > $pairs {
            for i in 0..$pairs {
                let (even, odd) = rows[2 * i].unzip(rows[2 * i + 1]);
                rows[i] = even.$combine(odd);
            }
        })*
        rows[0]
    }};
}

/// A register's worth of `T`. The pointer methods need `LANES` (or `count`) valid elements.
pub trait Vector: Copy {
    type T: Real;
    const LANES: usize;
    /// Columns of accumulators, three vectors tall, that fit in the registers: 4 or 8.
    const COLUMNS: usize;

    fn splat(value: Self::T) -> Self;
    unsafe fn load(from: *const Self::T) -> Self;
    /// The first `count` lanes, fewer than `LANES`; zeros in the rest.
    unsafe fn load_first(from: *const Self::T, count: usize) -> Self;
    unsafe fn store(self, to: *mut Self::T);
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once or twice.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    /// `then` in the lanes where `self < other`, and `otherwise` in the rest.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// A bit for each lane where `self <= other`; none for a NaN.
    fn at_most(self, other: Self) -> u32;
    /// The even and the odd lanes of `self` followed by `other`.
    fn unzip(self, other: Self) -> (Self, Self);

    #[inline(always)]
    fn of(value: f64) -> Self {
        Self::splat(Self::T::from_f64(value))
    }

    #[inline(always)]
    fn to_array(self) -> [Self::T; MAX_LANES] {
        let mut lanes = [Self::T::from_f64(0.0); MAX_LANES];
        // SAFETY: the array has room for any vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    /// The first `LANES` of `values`.
    #[inline(always)]
    fn read(values: &[Self::T]) -> Self {
        // SAFETY: the slice has that many elements.
        unsafe { Self::load(values[..Self::LANES].as_ptr()) }
    }

    /// Overwrites the first `LANES` of `values`.
    #[inline(always)]
    fn write(self, values: &mut [Self::T]) {
        // SAFETY: the slice has that many elements.
        unsafe { self.store(values[..Self::LANES].as_mut_ptr()) }
    }

    /// The sum of the lanes.
    #[inline(always)]
    fn sum(self) -> Self::T {
        self.fold_halves(|a, b| a + b)
    }

    /// The least of the lanes.
    #[inline(always)]
    fn least(self) -> Self::T {
        self.fold_halves(|a, b| if a < b { a } else { b })
    }

    /// Combines the upper half of the lanes with the lower, until one lane is left.
    #[inline(always)]
    fn fold_halves(self, combine: impl Fn(Self::T, Self::T) -> Self::T) -> Self::T {
        let mut lanes = self.to_array();
        for half in [8, 4, 2, 1] {
            for lane in 0..if half < Self::LANES { half } else { 0 } {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
        }
        lanes[0]
    }

    /// A bit for each lane that is outside `low..=high`, or is NaN.
    #[inline(always)]
    fn outside(self, low: f64, high: f64) -> u32 {
        !(Self::of(low).at_most(self) & self.at_most(Self::of(high))) & low_bits(Self::LANES)
    }

    /// Transposes the first `LANES` vectors.
    #[inline(always)]
    fn transpose(mut rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        macro_rules! stages {
            ($($lanes:literal)*) => {$(
                if Self::LANES >= $lanes {
                    let before = rows;
                    for i in 0..Self::LANES / 2 {
                        (rows[i], rows[i + Self::LANES / 2]) = before[2 * i].unzip(before[2 * i + 1]);
                    }
                }
            )*};
        }
        stages!(2 4 8 16);
        rows
    }

    /// Lane `i` of the result is the sum of the lanes of `rows[i]`.
    #[inline(always)]
    fn sum_each(rows: [Self; MAX_LANES]) -> Self {
        fold_each!(rows, add)
    }

    /// Lane `i` of the result is the greatest of the lanes of `rows[i]`.
    #[inline(always)]
    fn greatest_of_each(rows: [Self; MAX_LANES]) -> Self {
        fold_each!(rows, max)
    }
}

/// Appends to `list` those of `range` for which `is_wanted` holds. Nothing predicts which they are,
/// so each test only sets a bit.
#[inline(always)]
pub fn list_where(range: Range<usize>, list: &mut Vec<usize>, is_wanted: impl Fn(usize) -> bool) {
    for first in range.clone().step_by(u64::BITS as usize) {
        let mut mask = 0_u64;
        for bit in 0..(range.end - first).min(u64::BITS as usize) {
            mask |= u64::from(is_wanted(first + bit)) << bit;
        }
        list.extend(lanes_of(mask).map(|bit| first + bit));
    }
}

/// A mask of the first `count` lanes, at most [`MAX_LANES`].
#[inline(always)]
pub fn low_bits(count: usize) -> u32 {
    (1 << count) - 1
}

/// The positions of the set bits.
#[inline(always)]
pub fn lanes_of(mask: impl Into<u64>) -> impl Iterator<Item = usize> {
    let mut mask: u64 = mask.into();
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}
