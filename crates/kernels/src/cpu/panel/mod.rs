//! The register-blocked product of input rows with a model's vectors, on the CPU.
//!
//! Input is read a *panel* at a time: three vectors' worth of rows, laid out by column so that
//! each lane is one row. All that follows, the search for a minimum included, then runs down the
//! lanes with no horizontal step, whatever the input's layout was.

mod reader;

use std::mem::MaybeUninit;

pub use reader::{ColumnStreams, Panels, RowTile, RowTiles, STREAMS, Scratch};

use crate::NoMemory;
use crate::cpu::simd::{MAX_LANES, Real, Vector, lanes_of, low_bits, prefetch};
use crate::data::HostMatrix;

/// Vectors in one column of a panel.
pub const TALL: usize = 3;

/// This many rows are whole panels of every instruction set.
pub const PANEL_ROWS: usize = 48;

/// Model vectors stored side by side. `tile.cuh` reads the same layout.
pub const GROUP: usize = 8;

/// Past this many features a panel would take too much memory, and rows are taken one by one.
pub const MAX_FEATURES: usize = 1 << 15;

/// Fewer rows than this leave too many lanes idle to repay a panel.
const MIN_ROWS: usize = 3;

/// How far ahead a sweep for distances fetches the model, which may be larger than every cache.
const MODEL_AHEAD_BYTES: usize = 2048;

/// Whether panels are the way to read input of this shape.
pub fn suits(rows: usize, features: usize) -> bool {
    rows >= MIN_ROWS && features <= MAX_FEATURES
}

/// Whether the buffers that ops read `x` through would fit in memory, on this many threads. The ops
/// allocate them in their loops, where a failure would abort.
pub fn check_room_to_read(x: &HostMatrix<'_>, threads: usize) -> Result<(), NoMemory> {
    /// Rows of fewer features need under a megabyte of buffers.
    const MANY_FEATURES: usize = 1 << 10;
    /// Without panels, an op holds at most this many rows at a time.
    const LOOSE_ROWS: usize = 16;
    if x.cols() < MANY_FEATURES {
        return Ok(());
    }
    let rows = match suits(x.rows(), x.cols()) {
        true => 2 * PANEL_ROWS * threads,
        false => (LOOSE_ROWS * threads).min(2 * x.rows()),
    };
    NoMemory::check(rows, x.cols())
}

/// A model's vectors as `[group][feature][GROUP]`, each with the value that its sum starts from.
#[derive(Debug)]
pub struct Packed<T> {
    pub values: Vec<T>,
    pub bias: Vec<T>,
    pub count: usize,
    pub features: usize,
}

impl<T: Real> Packed<T> {
    /// `count` vectors of zeros, padded to whole groups, that all start from `bias`.
    pub fn new(count: usize, features: usize, bias: f64) -> Result<Self, NoMemory> {
        let padded = count.next_multiple_of(GROUP);
        let values = NoMemory::zeroed(padded, features)?;
        Ok(Self { values, bias: vec![T::from_f64(bias); padded], count, features })
    }

    /// Row-major vectors, with a bias each.
    pub fn from_rows(
        rows: &[f64],
        features: usize,
        bias: impl Fn(usize) -> f64,
    ) -> Result<Self, NoMemory> {
        let mut packed = Self::new(rows.len() / features, features, 0.0)?;
        for (index, row) in rows.chunks_exact(features).enumerate() {
            packed.set(index, row.iter().copied(), bias(index));
        }
        Ok(packed)
    }

    pub fn set(&mut self, index: usize, vector: impl Iterator<Item = f64>, bias: f64) {
        let group =
            &mut self.values[index / GROUP * GROUP * self.features..][..GROUP * self.features];
        for (slots, value) in group.chunks_exact_mut(GROUP).zip(vector) {
            slots[index % GROUP] = T::from_f64(value);
        }
        self.bias[index] = T::from_f64(bias);
    }
}

/// Up to `TALL * LANES` rows by column. Lanes past `rows` hold arbitrary numbers.
#[derive(Clone, Copy)]
pub struct Panel<T> {
    pub ptr: *const T,
    /// Elements from one column to the next.
    pub stride: usize,
    pub first_row: usize,
    pub rows: usize,
    /// Input that will be wanted soon, for two later passes to fetch one vector a feature each.
    pub ahead: [*const T; 2],
}

/// Takes the sums of a sweep as they are finished.
pub trait SumConsumer<V> {
    /// `sums[r]` belongs to model vector `index` and the panel's `r`-th vector of rows.
    fn take<const R: usize>(&mut self, index: usize, sums: [V; R]);

    /// All sums before model vector `end` have been taken. This comes after each `V::COLUMNS`.
    #[inline(always)]
    fn reached(&mut self, _end: usize) {}
}

/// For the first `R` vectors of rows and each model vector, sums the products of their elements,
/// or with `DIFFERENCE` their squared differences.
///
/// # Safety
///
/// `panel` has `model.features` columns of at least `R` vectors.
#[inline(always)]
pub unsafe fn sweep<V: Vector, const R: usize, const DIFFERENCE: bool>(
    panel: &Panel<V::T>,
    model: &Packed<V::T>,
    sink: &mut impl SumConsumer<V>,
) {
    // Differences need more registers than a narrow instruction set has for a whole block. So it takes
    // a whole group of the model with one vector of rows at a time, unless reading the rows sets the pace.
    let is_by_vector = DIFFERENCE && V::COLUMNS < GROUP && model.count > GROUP;
    if !is_by_vector {
        for first in (0..model.count).step_by(V::COLUMNS) {
            // SAFETY: the caller's promise.
            let sums = unsafe { block::<V, R, DIFFERENCE>(panel, model, first, V::COLUMNS) };
            for (c, sums) in sums.iter().enumerate().take(V::COLUMNS) {
                sink.take(first + c, *sums);
            }
            sink.reached(first + V::COLUMNS);
        }
        return;
    }
    for first in (0..model.count).step_by(GROUP) {
        let mut sums = [[V::of(0.0); R]; GROUP];
        for r in 0..R {
            let one = Panel { ptr: panel.ptr.wrapping_add(r * V::LANES), ..*panel };
            // SAFETY: the caller's promise.
            let some = unsafe { block::<V, 1, DIFFERENCE>(&one, model, first, GROUP) };
            for (sums, [sum]) in sums.iter_mut().zip(some) {
                sums[r] = sum;
            }
        }
        for (index, sums) in (first..).zip(sums) {
            sink.take(index, sums);
            if (index + 1).is_multiple_of(V::COLUMNS) {
                sink.reached(index + 1);
            }
        }
    }
}

/// The sums of a [`sweep`] for `columns` model vectors of one group, from `first` on.
///
/// # Safety
///
/// As for [`sweep`].
#[inline(always)]
unsafe fn block<V: Vector, const R: usize, const DIFFERENCE: bool>(
    panel: &Panel<V::T>,
    model: &Packed<V::T>,
    first: usize,
    columns: usize,
) -> [[V; R]; GROUP] {
    let (features, mut sums) = (model.features, [[V::of(0.0); R]; GROUP]);
    for (sums, &bias) in sums.iter_mut().zip(&model.bias[first..first + columns]) {
        *sums = [V::splat(bias); R];
    }
    let values = model.values[first / GROUP * GROUP * features + first % GROUP..].as_ptr();
    for j in 0..features {
        prefetch(panel.ahead[1].wrapping_add(j * V::LANES));
        if DIFFERENCE {
            prefetch(values.wrapping_add(j * GROUP).wrapping_byte_add(MODEL_AHEAD_BYTES));
        }
        let mut x = [V::of(0.0); R];
        for (r, x) in x.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *x = unsafe { V::load(panel.ptr.add(j * panel.stride + r * V::LANES)) };
        }
        for (c, sums) in sums.iter_mut().enumerate().take(columns) {
            // SAFETY: the group is whole, and has `features` rows of `GROUP`.
            let value = V::splat(unsafe { values.add(j * GROUP + c).read() });
            for r in 0..R {
                let difference = x[r].sub(value);
                sums[r] = if DIFFERENCE {
                    difference.mul_add(difference, sums[r])
                } else {
                    x[r].mul_add(value, sums[r])
                };
            }
        }
    }
    sums
}

/// Writes a sweep's sums, or with `ROOT` their square roots, to a row-major array.
struct Store<'a, V: Vector, const ROOT: bool> {
    out: &'a mut [MaybeUninit<V::T>],
    width: usize,
    rows: usize,
    lowest: f64,
    suspect: [u32; TALL],
    /// For each vector of rows, the results that wait to be transposed and written as whole vectors.
    squares: &'a mut [[V; MAX_LANES]; TALL],
}

impl<V: Vector, const ROOT: bool> Store<'_, V, ROOT> {
    /// How many of a row's results go through the squares. The rest are written one by one.
    #[inline(always)]
    fn in_squares(&self) -> usize {
        if V::LANES < V::COLUMNS { 0 } else { self.width - self.width % V::LANES }
    }
}

impl<V: Vector, const ROOT: bool> SumConsumer<V> for Store<'_, V, ROOT> {
    #[inline(always)]
    fn take<const R: usize>(&mut self, index: usize, sums: [V; R]) {
        if index >= self.width {
            return;
        }
        let fills_a_square = index < self.in_squares();
        for (r, sum) in sums.into_iter().enumerate() {
            let rows = self.rows.saturating_sub(r * V::LANES).min(V::LANES);
            self.suspect[r] |= sum.outside(self.lowest, V::T::HUGE) & low_bits(rows);
            let results = if ROOT { sum.sqrt() } else { sum };
            if fills_a_square {
                self.squares[r][index % V::LANES] = results;
                continue;
            }
            for (lane, &value) in results.to_array()[..rows].iter().enumerate() {
                self.out[(r * V::LANES + lane) * self.width + index].write(value);
            }
        }
    }

    #[inline(always)]
    fn reached(&mut self, end: usize) {
        if end > self.in_squares() || !end.is_multiple_of(V::LANES) {
            return;
        }
        for r in 0..self.rows.div_ceil(V::LANES) {
            let by_row = V::transpose(self.squares[r]);
            for (row, results) in (r * V::LANES..self.rows).zip(&by_row[..V::LANES]) {
                let out = &mut self.out[row * self.width + end - V::LANES..][..V::LANES];
                // SAFETY: the slice is one vector long.
                unsafe { results.store(out.as_mut_ptr().cast()) };
            }
        }
    }
}

/// Fills `out` with each row's products with, or `DISTANCE`s to, the model's vectors. Returns the
/// rows with a sum that is not finite or is below `lowest`. `shift` is added to each row first,
/// unless it is empty.
#[inline(always)]
pub fn sweep_into<V: Vector, const DISTANCE: bool>(
    x: &HostMatrix<'_>,
    shift: &[V::T],
    model: &Packed<V::T>,
    lowest: f64,
    out: &mut [MaybeUninit<V::T>],
) -> Vec<usize> {
    assert!(x.cols() == model.features && shift.len() <= model.features);
    let (mut panels, mut suspects) = (Panels::<V>::new(x), Vec::new());
    let mut squares = [[V::of(0.0); MAX_LANES]; TALL];
    while let Some(panel) = panels.next() {
        let out = &mut out[panel.first_row * model.count..];
        let mut store = Store::<V, DISTANCE> {
            out,
            width: model.count,
            rows: panel.rows,
            lowest,
            suspect: [0; TALL],
            squares: &mut squares,
        };
        for j in 0..model.features {
            prefetch(panel.ahead[0].wrapping_add(j * V::LANES));
        }
        // SAFETY: the reader's panels have the input's columns, `TALL` vectors each, in its own buffer.
        unsafe {
            for (j, &shift) in shift.iter().enumerate() {
                for r in 0..TALL {
                    let at = panel.ptr.add(j * panel.stride + r * V::LANES);
                    V::load(at).add(V::splat(shift)).store(at.cast_mut());
                }
            }
            if panel.rows <= V::LANES {
                sweep::<V, 1, DISTANCE>(&panel, model, &mut store);
            } else {
                sweep::<V, TALL, DISTANCE>(&panel, model, &mut store);
            }
        }
        for (r, mask) in store.suspect.into_iter().enumerate() {
            suspects.extend(lanes_of(mask).map(|lane| panel.first_row + r * V::LANES + lane));
        }
    }
    suspects
}
