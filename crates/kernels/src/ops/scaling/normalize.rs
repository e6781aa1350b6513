//! Dividing each row by its norm.

use ferrolane_driver::{DeviceInfo, DriverError};

use super::tiles::LANES;
use super::{Target, gpu};
use crate::cpu::panel::RowTiles;
use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::cuda::Launch;
use crate::{
    CpuOp, HostMatrix, NoMemory, NonFinite, Output, OutputColumns, Precision, RowOp, Simd, Tables,
};

/// A row whose norm is below this many epsilons of its type is left as it is, as in scikit-learn.
const NEGLIGIBLE: f64 = 10.0;

/// A measure of a row's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Norm {
    /// The sum of the absolute values.
    L1 = 0,
    /// The root of the sum of squares.
    L2 = 1,
    /// The greatest absolute value.
    Max = 2,
}

impl Norm {
    /// It is summed in `f64`, and is not finite if any value is not.
    #[inline(always)]
    fn of<T: Real>(self, row: &[T]) -> f64 {
        // The bits of an absolute value sort as it does, and those of NaN sort last.
        let size = |&x: &T| x.into().abs().to_bits() as i64;
        match self {
            Self::L1 => sum(row, f64::abs),
            Self::L2 => sum(row, |x| x * x).sqrt(),
            Self::Max => f64::from_bits(row.iter().map(size).fold(0, i64::max) as u64),
        }
    }
}

/// The sum of a `term` of each value, in `f64`.
#[inline(always)]
pub(crate) fn sum<T: Real>(row: &[T], term: impl Fn(f64) -> f64) -> f64 {
    let (runs, rest) = row.as_chunks::<LANES>();
    let last: f64 = rest.iter().map(|&x| term(x.into())).sum();
    if runs.is_empty() {
        return last;
    }
    let mut sums = [0.0; LANES];
    for run in runs {
        sums.iter_mut().zip(run).for_each(|(sum, &x)| *sum += term(x.into()));
    }
    last + sums.iter().sum::<f64>()
}

/// The op that gives each row at unit norm.
#[derive(Clone, Copy, Debug)]
pub struct Normalize {
    /// The norm.
    pub norm: Norm,
    /// The number of columns.
    pub features: usize,
    /// The type of the results.
    pub precision: Precision,
}

impl CpuOp for Normalize {
    fn features(&self) -> usize {
        self.features
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn output_bytes(&self) -> usize {
        self.features * self.precision.size()
    }

    fn multiply_adds(&self) -> usize {
        // A division takes about as long as this many.
        16 * self.features
    }

    fn run(&self, simd: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> NonFinite {
        self.run_on(simd, x, Target::Rows(out))
    }

    fn run_by_columns(&self, simd: Simd, x: &HostMatrix<'_>, out: OutputColumns<'_>) -> NonFinite {
        self.run_on(simd, x, Target::Columns(out))
    }
}

impl RowOp for Normalize {
    fn tables(&self, _: &DeviceInfo) -> Result<Tables<'_>, NoMemory> {
        Ok(Tables::none())
    }

    fn reads_input_once(&self) -> bool {
        false
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        let negligible = match self.precision {
            Precision::Single => negligible::<f32>(),
            Precision::Double => negligible::<f64>(),
        };
        // SAFETY: the caller's promise.
        unsafe { gpu::normalize(launch, self.norm, negligible) }
    }
}

impl Normalize {
    fn run_on(&self, simd: Simd, x: &HostMatrix<'_>, out: Target<'_>) -> NonFinite {
        assert_eq!(x.cols(), self.features);
        let kernel = Kernel { norm: self.norm, x, out };
        let is_finite = match self.precision {
            Precision::Single => simd.run::<f32, _>(kernel),
            Precision::Double => simd.run::<f64, _>(kernel),
        };
        if is_finite { NonFinite::default() } else { x.not_finite() }
    }
}

/// Returns whether every norm is finite.
struct Kernel<'a, 'b> {
    norm: Norm,
    x: &'a HostMatrix<'a>,
    out: Target<'b>,
}

impl<T: Real> Vectorised<T> for Kernel<'_, '_> {
    type Output = bool;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> bool {
        match self.out {
            Target::Rows(out) => by_rows::<T>(self.norm, self.x, out),
            Target::Columns(out) => by_columns::<T>(self.norm, self.x, out),
        }
    }
}

const fn negligible<T: Real>() -> f64 {
    NEGLIGIBLE * 2.0 * T::ROUNDOFF
}

/// What a row of this norm is divided by.
#[inline(always)]
fn divisor<T: Real>(norm: f64) -> f64 {
    if norm < negligible::<T>() { 1.0 } else { norm }
}

#[inline(always)]
fn by_rows<T: Real>(norm: Norm, x: &HostMatrix<'_>, out: Output<'_>) -> bool {
    let mut out = out.typed::<T>(x.rows() * x.cols()).chunks_exact_mut(x.cols());
    let (mut tiles, mut is_finite) = (RowTiles::<T>::new(x, 1), true);
    while let Some(rows) = tiles.next_rows() {
        for (row, out) in rows.zip(&mut out) {
            let length = divisor::<T>(norm.of(row));
            is_finite &= length.is_finite();
            for (slot, &x) in out.iter_mut().zip(row) {
                slot.write(T::from_f64(x.into() / length));
            }
        }
    }
    is_finite
}

#[inline(always)]
fn by_columns<T: Real>(norm: Norm, x: &HostMatrix<'_>, out: OutputColumns<'_>) -> bool {
    let (mut lengths, mut buffer) = (vec![0.0_f64; x.rows()], Vec::new());
    for column in x.columns() {
        for (length, &x) in lengths.iter_mut().zip(column.as_column::<T>(&mut buffer)) {
            let size = x.into().abs();
            *length = match norm {
                Norm::L1 => *length + size,
                Norm::L2 => *length + size * size,
                Norm::Max => f64::from_bits(size.to_bits().max(length.to_bits())),
            };
        }
    }
    for length in &mut lengths {
        *length = divisor::<T>(if norm == Norm::L2 { length.sqrt() } else { *length });
    }
    for (column, out) in x.columns().zip(out) {
        let values = column.as_column::<T>(&mut buffer).iter().zip(&lengths);
        for (slot, (&x, length)) in out.typed::<T>(x.rows()).iter_mut().zip(values) {
            slot.write(T::from_f64(x.into() / length));
        }
    }
    lengths.iter().all(|length| length.is_finite())
}
