//! Shifting and scaling each feature, with the bits that scikit-learn's scalers give.
//!
//! Each step is done in `f64` and then rounded to the output's type. For operands that an `f32` holds,
//! that is also what arithmetic in `f32` gives. No step is fused, or replaced by a reciprocal.

use std::mem::MaybeUninit;

use bytemuck::cast_slice;
use ferrolane_driver::process::ForkLocal;
use ferrolane_driver::{DeviceInfo, DriverError};

use super::{Target, gpu};
use crate::cpu::panel::RowTiles;
use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::cuda::Launch;
use crate::{
    CpuOp, HostMatrix, NoMemory, NonFinite, Output, OutputColumns, Precision, RowOp, Simd,
    TableKey, Tables,
};

/// The two steps of a [`Rescale`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steps {
    /// `(x - shift) / scale`
    SubtractThenDivide,
    /// `x * scale + shift`
    MultiplyThenAdd,
}

/// A map of each feature by itself. NaN passes through it, and only infinity is reported.
#[derive(Debug)]
pub struct Rescale {
    steps: Steps,
    shift: Vec<f64>,
    scale: Vec<f64>,
    clip: (f64, f64),
    precision: Precision,
    on_gpu: ForkLocal<OnGpu>,
}

#[derive(Debug)]
struct OnGpu {
    /// The shifts and the scales, if `f32` holds them and the results. Most GPUs are slow in `f64`.
    single: Option<[Vec<f32>; 2]>,
    key: TableKey,
}

impl Rescale {
    /// `shift` and `scale` have a number for each feature. Results are clipped to `clip`, if given.
    pub fn new(
        steps: Steps,
        shift: Vec<f64>,
        scale: Vec<f64>,
        clip: Option<(f64, f64)>,
        precision: Precision,
    ) -> Self {
        assert!(!shift.is_empty() && shift.len() == scale.len());
        let clip = clip.unwrap_or((f64::NEG_INFINITY, f64::INFINITY));
        Self { steps, shift, scale, clip, precision, on_gpu: ForkLocal::new() }
    }

    fn on_gpu(&self) -> &OnGpu {
        self.on_gpu.get_or_init(|| {
            let is_single = |&value: &f64| f64::from(value as f32) == value;
            let narrow = |values: &Vec<f64>| values.iter().map(|&value| value as f32).collect();
            let suits = self.precision == Precision::Single
                && self.shift.iter().chain(&self.scale).all(is_single);
            let single = suits.then(|| [&self.shift, &self.scale].map(narrow));
            OnGpu { single, key: TableKey::default() }
        })
    }

    /// Maps `values`, given the shift and the scale of each. Returns whether any is infinite.
    #[inline(always)]
    fn map<T: Real>(
        &self,
        values: &[T],
        operands: impl Iterator<Item = (f64, f64)>,
        out: &mut [MaybeUninit<T>],
    ) -> bool {
        let (low, high) = (T::from_f64(self.clip.0), T::from_f64(self.clip.1));
        let round = |value: f64| -> f64 { T::from_f64(value).into() };
        let mut has_infinity = false;
        for ((slot, &x), (shift, scale)) in out.iter_mut().zip(values).zip(operands) {
            let x: f64 = x.into();
            has_infinity |= x.abs() == f64::INFINITY;
            let result = T::from_f64(match self.steps {
                Steps::SubtractThenDivide => round(x - shift) / scale,
                Steps::MultiplyThenAdd => round(x * scale) + shift,
            });
            let result = if result < low { low } else { result };
            slot.write(if result > high { high } else { result });
        }
        has_infinity
    }

    fn run_on(&self, simd: Simd, x: &HostMatrix<'_>, out: Target<'_>) -> NonFinite {
        assert_eq!(x.cols(), self.features());
        let kernel = Kernel { op: self, x, out };
        let infinity = match self.precision {
            Precision::Single => simd.run::<f32, _>(kernel),
            Precision::Double => simd.run::<f64, _>(kernel),
        };
        NonFinite { nan: false, infinity }
    }
}

impl CpuOp for Rescale {
    fn features(&self) -> usize {
        self.shift.len()
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn output_bytes(&self) -> usize {
        self.features() * self.precision.size()
    }

    fn multiply_adds(&self) -> usize {
        // A division takes about as long as this many.
        16 * self.features()
    }

    fn run(&self, simd: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> NonFinite {
        self.run_on(simd, x, Target::Rows(out))
    }

    fn run_by_columns(&self, simd: Simd, x: &HostMatrix<'_>, out: OutputColumns<'_>) -> NonFinite {
        self.run_on(simd, x, Target::Columns(out))
    }
}

impl RowOp for Rescale {
    fn tables(&self, _: &DeviceInfo) -> Result<Tables<'_>, NoMemory> {
        let OnGpu { single, key } = self.on_gpu();
        Ok(match single {
            Some([shift, scale]) => Tables::new(key, [cast_slice(shift), cast_slice(scale)]),
            None => Tables::new(key, [cast_slice(&self.shift), cast_slice(&self.scale)]),
        })
    }

    fn reads_input_once(&self) -> bool {
        true
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe { gpu::rescale(launch, self.steps, self.clip, self.on_gpu().single.is_some()) }
    }
}

struct Kernel<'a, 'b> {
    op: &'a Rescale,
    x: &'a HostMatrix<'a>,
    out: Target<'b>,
}

impl<T: Real> Vectorised<T> for Kernel<'_, '_> {
    type Output = bool;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> bool {
        let (Self { op, x, out }, mut has_infinity) = (self, false);
        let operands = || op.shift.iter().copied().zip(op.scale.iter().copied());
        match out {
            Target::Rows(out) => {
                let mut out = out.typed::<T>(x.rows() * x.cols()).chunks_exact_mut(x.cols());
                let mut tiles = RowTiles::<T>::new(x, 1);
                while let Some(rows) = tiles.next_rows() {
                    for (row, out) in rows.zip(&mut out) {
                        has_infinity |= op.map(row, operands(), out);
                    }
                }
            }
            Target::Columns(out) => {
                let mut buffer = Vec::new();
                for ((column, out), operands) in x.columns().zip(out).zip(operands()) {
                    let values = column.as_column::<T>(&mut buffer);
                    let same = (0..values.len()).map(|_| operands);
                    has_infinity |= op.map(values, same, out.typed(x.rows()));
                }
            }
        }
        has_infinity
    }
}
