//! Linear predict: `X @ coef.T + intercept`, with the finite check folded in.
//!
//! A NaN or infinity in a row always reaches that row's result, even through a zero coefficient.
//! So only rows whose result is not finite are read again, to tell bad input from overflow.

#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
pub(crate) mod gpu;
mod sparse;

use bytemuck::cast_slice;
use ferrolane_driver::process::ForkLocal;
use ferrolane_driver::{DeviceInfo, DriverError};

use self::sparse::SparsePredict;
use crate::cpu::panel::{GROUP, Packed};
use crate::cpu::simd::Real;
use crate::cuda::Launch;
use crate::{
    CpuOp, HostMatrix, NoMemory, NonFinite, Output, Precision, RowOp, Simd, SparseOp, TableKey,
    Tables,
};

/// A linear model with one or more targets.
#[derive(Debug)]
pub struct Linear {
    coef: Vec<f64>,
    intercept: Vec<f64>,
    single: ForkLocal<Predict<f32>>,
    double: ForkLocal<Predict<f64>>,
    sparse: ForkLocal<SparsePredict>,
}

/// The model in the forms that the kernels read.
#[derive(Debug)]
struct Predict<T> {
    /// `[target][feature]`
    coef: Vec<T>,
    /// Its bias is the intercept. With one target, its values are left out.
    packed: Packed<T>,
    /// Zeros, for the kernel of many targets, which adds a shift to each feature.
    shift: Vec<T>,
    key: TableKey,
}

impl Linear {
    /// `coef` is `[target][feature]`, with at least one of each, and a target for each intercept.
    pub fn new(coef: Vec<f64>, intercept: Vec<f64>) -> Self {
        assert!(!coef.is_empty() && coef.len().is_multiple_of(intercept.len()));
        Self {
            coef,
            intercept,
            single: ForkLocal::new(),
            double: ForkLocal::new(),
            sparse: ForkLocal::new(),
        }
    }

    /// The coefficients, as `[target][feature]`.
    pub fn coef(&self) -> &[f64] {
        &self.coef
    }

    /// The intercept of each target.
    pub fn intercept(&self) -> &[f64] {
        &self.intercept
    }

    /// The number of features.
    pub fn features(&self) -> usize {
        self.coef.len() / self.intercept.len()
    }

    /// The op that gives each row a value of `precision` for each target.
    pub fn predict(&self, precision: Precision) -> Result<&dyn RowOp, NoMemory> {
        Ok(match precision {
            Precision::Single => self.single.get_or_try_init(|| Predict::new(self))?,
            Precision::Double => self.double.get_or_try_init(|| Predict::new(self))?,
        })
    }

    /// The op that gives each sparse row a value for each target.
    pub fn predict_sparse(&self) -> Result<&dyn SparseOp, NoMemory> {
        Ok(self.sparse.get_or_try_init(|| SparsePredict::new(self))?)
    }
}

impl<T: Real> Predict<T> {
    fn new(model: &Linear) -> Result<Self, NoMemory> {
        let features = model.features();
        let packed = match model.intercept[..] {
            [only] => {
                Packed { values: Vec::new(), bias: vec![T::from_f64(only)], count: 1, features }
            }
            _ => Packed::from_rows(&model.coef, features, |target| model.intercept[target])?,
        };
        let mut coef = NoMemory::zeroed(packed.count, features)?;
        coef.iter_mut().zip(&model.coef).for_each(|(to, &value)| *to = T::from_f64(value));
        let shift = NoMemory::zeroed(if packed.count > 1 { features } else { 0 }, 1)?;
        Ok(Self { coef, packed, shift, key: TableKey::default() })
    }

    fn targets(&self) -> usize {
        self.packed.count
    }
}

impl<T: Real> CpuOp for Predict<T> {
    fn features(&self) -> usize {
        self.packed.features
    }

    fn precision(&self) -> Precision {
        T::PRECISION
    }

    fn output_bytes(&self) -> usize {
        self.targets() * size_of::<T>()
    }

    fn multiply_adds(&self) -> usize {
        self.features() * self.packed.bias.len()
    }

    fn run(&self, simd: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> NonFinite {
        assert_eq!(x.cols(), self.features());
        let suspects =
            simd.run(cpu::Products { model: self, x, out: out.typed(x.rows() * self.targets()) });
        let mut buffer = Vec::new();
        suspects.into_iter().fold(NonFinite::default(), |found, row| {
            found | NonFinite::among(x.row(row, &mut buffer))
        })
    }
}

impl<T: Real> RowOp for Predict<T> {
    fn tables(&self, _: &DeviceInfo) -> Result<Tables<'_>, NoMemory> {
        let values = if self.targets() == 1 { &self.coef } else { &self.packed.values };
        Ok(Tables::new(
            &self.key,
            [values, &self.packed.bias, &self.shift].map(|table| cast_slice(table)),
        ))
    }

    fn reads_input_once(&self) -> bool {
        self.targets() <= GROUP
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe { gpu::predict(launch, self.targets()) }
    }
}
