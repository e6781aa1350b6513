//! Rows in 8 bits, and a lower bound on the distance between two. `seeding.cuh` has the same.
//!
//! A row becomes a *point* in a [`Frame`], and that is rounded to whole steps. The distance between
//! two rounded points comes from an exact integer product, and each is within its `error` of its point.

use crate::cpu::panel::RowTiles;
use crate::cpu::simd::integer::{BLOCK, FEATURE_UNIT, Products};
use crate::cpu::simd::{Real, Vector, Vectorised, prefetch};
use crate::{HostMatrix, NoMemory, Precision, Simd};

/// Shorter rows are measured as soon as they would be screened.
const MIN_ROW_BYTES: usize = 128;

/// With more features, a product of two rows could overflow 32 bits.
const MAX_FEATURES: usize = 1 << 16;

/// Making a sketch costs about as much as it saves in this many steps.
const MIN_STEPS: usize = 24;

// These match `seeding.cuh`.
/// A sketch's rows are padded with zeros to a multiple of this many features.
pub const PADDED: usize = 16;
/// A rounded row's largest element.
const LEVELS: f32 = 127.0;
/// This covers underflow in any step of the bound.
const TINY: f32 = 1e-15;
/// This share of the squared norms covers rounding in the sums of the bound.
const ROUNDING: f32 = 2e-5;

/// The CPU rounds candidates more finely. A tile's product with a row still fits in 32 bits.
const CANDIDATE_LEVELS: f32 = 32_000.0;

/// Adding this to a small number leaves no bits for a fraction.
const WHOLE: f32 = 12_582_912.0;

/// The candidates in one half block, and the rows that are multiplied with it at a time.
const TOGETHER: (usize, usize) = (BLOCK / 2, 20);

const _: () = assert!(PADDED.is_multiple_of(2 * FEATURE_UNIT));

/// The map `(x - mean) * scale`, which brings the rows' norms near 1.
#[derive(Clone, Debug)]
pub struct Frame {
    /// The mean of each feature.
    pub mean: Vec<f64>,
    /// A power of two that `f32` holds.
    pub scale: f64,
}

impl Frame {
    /// For rows of this `mean` and `total_variance`, if a sketch of them repays this many `steps`.
    pub fn if_worthwhile(
        mean: Vec<f64>,
        total_variance: f64,
        precision: Precision,
        steps: usize,
    ) -> Option<Self> {
        let scale = (-0.5 * total_variance.log2()).round().clamp(-100.0, 100.0).exp2();
        let is_wide = mean.len() * precision.size() >= MIN_ROW_BYTES;
        (is_wide && mean.len() <= MAX_FEATURES && steps >= MIN_STEPS)
            .then_some(Self { mean, scale })
    }
}

/// How one point was rounded.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Rounded {
    step: f32,
    /// The squared norm of the rounded point. It is not finite if the point is too large.
    squared_norm: f32,
    /// At least the distance from the rounded point to the true one.
    error: f32,
}

impl Rounded {
    /// Replaces `point` by whole numbers of up to `levels`.
    #[inline(always)]
    fn of<V: Vector<T = f32>>(point: &mut [f32], levels: f32) -> Self {
        let largest = f32::from_bits(point.iter().map(|x| x.abs().to_bits()).fold(0, u32::max));
        let step = largest / levels + TINY;
        let (inverse, whole) = (V::splat(step.recip()), V::splat(WHOLE));
        let (mut squares, mut errors) = (0.0, 0.0);
        // Short sums keep the rounding of the squared norm within `ROUNDING`.
        for tile in point.chunks_mut(32 * V::LANES) {
            let (mut tile_squares, mut tile_errors) = (V::of(0.0), V::of(0.0));
            for values in tile.chunks_exact_mut(V::LANES) {
                let count = V::read(values).mul(inverse).add(whole).sub(whole);
                let rounded = count.mul(V::splat(step));
                let error = V::read(values).sub(rounded);
                tile_squares = rounded.mul_add(rounded, tile_squares);
                tile_errors = error.mul_add(error, tile_errors);
                count.write(values);
            }
            squares += f64::from(tile_squares.sum());
            errors += f64::from(tile_errors.sum());
        }
        let error = (errors.sqrt() * 1.001 + squares.sqrt() * 1e-6) as f32 + TINY;
        Self { step, squared_norm: squares as f32, error }
    }
}

/// Every row of a fit, rounded. It takes a byte for each feature, and 12 more.
#[derive(Debug)]
pub struct Sketch {
    frame: Frame,
    stride: usize,
    /// `[row][stride]`
    integers: Vec<i8>,
    rows: Vec<Rounded>,
}

/// Some rows of a [`Sketch`] that have yet to be filled.
pub struct Unfilled<'a> {
    frame: &'a Frame,
    integers: &'a mut [i8],
    rows: &'a mut [Rounded],
}

impl Sketch {
    /// Room for `rows` rows.
    pub fn new(frame: Frame, rows: usize) -> Result<Self, NoMemory> {
        let stride = frame.mean.len().next_multiple_of(PADDED);
        let (integers, rows) = (NoMemory::zeroed(rows, stride)?, NoMemory::zeroed(rows, 1)?);
        Ok(Self { frame, stride, integers, rows })
    }

    /// Its rows, `height` at a time.
    pub fn parts(&mut self, height: usize) -> impl ExactSizeIterator<Item = Unfilled<'_>> + Send {
        let (frame, integers) = (&self.frame, self.integers.chunks_mut(height * self.stride));
        let parts = integers.zip(self.rows.chunks_mut(height));
        parts.map(move |(integers, rows)| Unfilled { frame, integers, rows })
    }

    /// Prepares to screen the rows against `candidates`, which are gapless rows of `T`.
    pub(super) fn screen<T: Real>(&self, simd: Simd, candidates: &[T]) -> Screen<'_> {
        simd.run::<f32, _>(Prepare { sketch: self, candidates })
    }
}

impl Unfilled<'_> {
    /// Rounds the rows of `x`, which are as many as it has.
    pub fn fill(self, simd: Simd, x: &HostMatrix<'_>) {
        match x.precision() {
            Precision::Single => simd.run::<f32, _>(Fill::<f32>(self, x, Default::default())),
            Precision::Double => simd.run::<f32, _>(Fill::<f64>(self, x, Default::default())),
        }
    }
}

/// A [`Frame`] in the rows' own type, and room for a point.
struct Points<T> {
    negated_mean: Vec<T>,
    scale: T,
    point: Vec<f32>,
}

impl<T: Real> Points<T> {
    #[inline(always)]
    fn new(Frame { mean, scale }: &Frame) -> Self {
        let negated_mean = mean.iter().map(|&mean| T::from_f64(-mean)).collect();
        let point = vec![0.0; mean.len().next_multiple_of(PADDED)];
        Self { negated_mean, scale: T::from_f64(*scale), point }
    }

    /// Leaves the whole numbers of `row` in `self.point`.
    #[inline(always)]
    fn round<V: Vector<T = f32>>(&mut self, row: &[T], levels: f32) -> Rounded {
        self.point[row.len()..].fill(0.0);
        for ((to, &x), &negated_mean) in self.point.iter_mut().zip(row).zip(&self.negated_mean) {
            *to = ((x + negated_mean) * self.scale).into() as f32;
        }
        Rounded::of::<V>(&mut self.point, levels)
    }
}

/// A whole number of up to 16 bits. Unlike a cast, this has no special cases, and so is vectorised.
#[inline(always)]
fn to_integer(whole: f32) -> i16 {
    (whole + WHOLE).to_bits() as i16
}

struct Fill<'a, 'b, T>(Unfilled<'a>, &'b HostMatrix<'b>, std::marker::PhantomData<T>);

impl<T: Real> Vectorised<f32> for Fill<'_, '_, T> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) {
        let Self(Unfilled { frame, integers, rows }, x, _) = self;
        let (mut points, mut tiles) = (Points::<T>::new(frame), RowTiles::<T>::new(x, 1));
        let mut slots = integers.chunks_exact_mut(points.point.len()).zip(rows);
        while let Some(tile) = tiles.next_rows() {
            for (row, (integers, rounded)) in tile.zip(&mut slots) {
                *rounded = points.round::<V>(row, LEVELS);
                integers
                    .iter_mut()
                    .zip(&points.point)
                    .for_each(|(to, &x)| *to = to_integer(x) as i8);
            }
        }
    }
}

/// The candidates of one step, in the form that is multiplied with a sketch.
pub(super) struct Screen<'a> {
    sketch: &'a Sketch,
    groups: Vec<Group>,
}

/// Some candidates side by side. Places that are left over repeat them.
struct Group {
    half_block: Vec<i16>,
    steps: [f32; TOGETHER.0],
    squared_norms: [f32; TOGETHER.0],
    errors: [f32; TOGETHER.0],
}

struct Prepare<'a, 'b, T> {
    sketch: &'a Sketch,
    candidates: &'b [T],
}

impl<'a, T: Real> Vectorised<f32> for Prepare<'a, '_, T> {
    type Output = Screen<'a>;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) -> Screen<'a> {
        let Self { sketch, candidates } = self;
        let (features, mut points) = (sketch.frame.mean.len(), Points::<T>::new(&sketch.frame));
        let mut groups = Vec::new();
        for some in candidates.chunks(TOGETHER.0 * features) {
            let mut half_block = vec![0; TOGETHER.0 * sketch.stride];
            let mut all = [Rounded::default(); TOGETHER.0];
            for (place, row) in some.chunks_exact(features).cycle().take(TOGETHER.0).enumerate() {
                all[place] = points.round::<V>(row, CANDIDATE_LEVELS);
                for (j, &x) in points.point.iter().enumerate() {
                    half_block[(j / 4 * TOGETHER.0 + place) * 4 + j % 4] = to_integer(x);
                }
            }
            groups.push(Group {
                half_block,
                steps: all.map(|each| each.step),
                squared_norms: all.map(|each| each.squared_norm),
                errors: all.map(|each| each.error),
            });
        }
        Screen { sketch, groups }
    }
}

impl Screen<'_> {
    /// Drops those of `rows` that no candidate can be nearer to than the root of their `squared_reach`.
    /// The rows are counted from `first_row`.
    #[inline(always)]
    pub fn retain(
        &self,
        simd: Simd,
        first_row: usize,
        rows: &mut Vec<usize>,
        squared_reach: impl Fn(usize) -> f64,
    ) {
        const ROWS: usize = TOGETHER.1;
        let Sketch { frame, stride, integers, rows: all_rounded } = self.sketch;
        let (stride, chosen) = (*stride, std::array::from_fn::<_, ROWS, _>(|row| row as u32));
        let (mut widened, mut products) = (vec![0_i16; ROWS * stride], [[0.0; BLOCK]; ROWS]);
        let integers_of = |row: usize| &integers[(first_row + row) * stride..][..stride];
        let mut kept = 0;
        for first in (0..rows.len()).step_by(ROWS) {
            let count = ROWS.min(rows.len() - first);
            for (index, widened) in (first..first + count).zip(widened.chunks_exact_mut(stride)) {
                if let Some(&ahead) = rows.get(index + ROWS) {
                    integers_of(ahead).chunks(64).for_each(|line| prefetch(line.as_ptr()));
                    prefetch(&all_rounded[first_row + ahead]);
                }
                let given = integers_of(rows[index]).as_chunks::<PADDED>().0;
                for (widened, given) in widened.as_chunks_mut::<PADDED>().0.iter_mut().zip(given) {
                    *widened = given.map(i16::from);
                }
            }
            let mut is_in_reach = [false; ROWS];
            for Group { half_block, steps, squared_norms, errors } in &self.groups {
                simd.multiply::<4>(Products {
                    rows: &widened,
                    stride,
                    chosen: &chosen[..count],
                    block: half_block,
                    out: &mut products[..count],
                });
                for (index, products) in products[..count].iter().enumerate() {
                    let row = rows[first + index];
                    let Rounded { step, squared_norm, error } = all_rounded[first_row + row];
                    let reach =
                        ((squared_reach(row) * frame.scale * frame.scale) as f32).sqrt() + error;
                    let mut are_all_beyond = true;
                    for c in 0..TOGETHER.0 {
                        let product = (products[2 * c] + products[2 * c + 1]) * steps[c] * step;
                        let norms = (squared_norm + squared_norms[c]) * (1.0 - ROUNDING);
                        // A norm that has overflowed makes this NaN, which rules nothing out.
                        let squared = norms - 2.0 * product + 0.0 * norms;
                        are_all_beyond &= squared > (reach + errors[c]).powi(2) * (1.0 + ROUNDING);
                    }
                    is_in_reach[index] |= !are_all_beyond;
                }
            }
            for index in 0..count {
                rows[kept] = rows[first + index];
                kept += usize::from(is_in_reach[index]);
            }
        }
        rows.truncate(kept);
    }
}
