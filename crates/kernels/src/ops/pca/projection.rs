//! `(X - mean) @ components.T`

use std::mem::MaybeUninit;

use bytemuck::cast_slice;
use ferrolane_driver::process::ForkLocal;
use ferrolane_driver::{DeviceInfo, DriverError};

use crate::cpu::panel::{self, GROUP, Packed};
use crate::cpu::simd::{Real, Vector, Vectorised};
use crate::cuda::Launch;
use crate::ops::linear::gpu::product;
use crate::ops::scaling::sum;
use crate::{
    CpuOp, HostMatrix, NoMemory, NonFinite, Output, Precision, RowOp, Simd, TableKey, Tables,
};

/// A mean, and the directions to project on.
#[derive(Debug)]
pub struct Projection {
    /// `[component][feature]`
    components: Vec<f64>,
    mean: Vec<f64>,
    single: ForkLocal<Prepared<f32>>,
    double: ForkLocal<Prepared<f64>>,
}

/// The model in the form that the kernel reads.
#[derive(Debug)]
struct Prepared<T> {
    /// Each component's bias makes up for the rounding of the mean.
    packed: Packed<T>,
    negated_mean: Vec<T>,
    key: TableKey,
}

impl Projection {
    /// `components` is `[component][feature]`, with at least one of each.
    pub fn new(components: Vec<f64>, mean: Vec<f64>) -> Self {
        assert!(!components.is_empty() && components.len().is_multiple_of(mean.len()));
        Self { components, mean, single: ForkLocal::new(), double: ForkLocal::new() }
    }

    /// The op that gives each row a value of `precision` for each component.
    pub fn op(&self, precision: Precision) -> Result<Box<dyn RowOp + '_>, NoMemory> {
        Ok(match precision {
            Precision::Single => Box::new(self.request(&self.single)?),
            Precision::Double => Box::new(self.request(&self.double)?),
        })
    }

    fn request<'a, T: Real>(
        &'a self,
        prepared: &'a ForkLocal<Prepared<T>>,
    ) -> Result<Request<'a, T>, NoMemory> {
        Ok(Request { model: self, prepared: prepared.get_or_try_init(|| self.prepare())? })
    }

    fn prepare<T: Real>(&self) -> Result<Prepared<T>, NoMemory> {
        let features = self.mean.len();
        let negated_mean: Vec<_> = self.mean.iter().map(|&mean| T::from_f64(-mean)).collect();
        let bias = |component: usize| -> f64 {
            let rounding =
                self.mean.iter().zip(&negated_mean).map(|(mean, &negated)| mean + negated.into());
            -rounding.zip(&self.components[component * features..]).map(|(a, b)| a * b).sum::<f64>()
        };
        let packed = Packed::from_rows(&self.components, features, bias)?;
        Ok(Prepared { packed, negated_mean, key: TableKey::default() })
    }
}

struct Request<'a, T> {
    model: &'a Projection,
    prepared: &'a Prepared<T>,
}

impl<T: Real> CpuOp for Request<'_, T> {
    fn features(&self) -> usize {
        self.prepared.packed.features
    }

    fn precision(&self) -> Precision {
        T::PRECISION
    }

    fn output_bytes(&self) -> usize {
        self.prepared.packed.count * size_of::<T>()
    }

    fn multiply_adds(&self) -> usize {
        self.features() * self.prepared.packed.bias.len()
    }

    fn run(&self, simd: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> NonFinite {
        assert_eq!(x.cols(), self.features());
        let Self { model, prepared } = *self;
        simd.run(Kernel { model, prepared, x, out: out.typed(x.rows() * prepared.packed.count) })
    }
}

impl<T: Real> RowOp for Request<'_, T> {
    fn tables(&self, _: &DeviceInfo) -> Result<Tables<'_>, NoMemory> {
        let Prepared { packed, negated_mean, key } = self.prepared;
        Ok(Tables::new(
            key,
            [&packed.values, &packed.bias, negated_mean].map(|table| cast_slice(table)),
        ))
    }

    fn reads_input_once(&self) -> bool {
        self.prepared.packed.count <= GROUP
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe { product(launch, self.prepared.packed.count) }
    }
}

struct Kernel<'a, T> {
    model: &'a Projection,
    prepared: &'a Prepared<T>,
    x: &'a HostMatrix<'a>,
    out: &'a mut [MaybeUninit<T>],
}

impl<T: Real> Vectorised<T> for Kernel<'_, T> {
    type Output = NonFinite;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> NonFinite {
        let Self { model, prepared: Prepared { packed, negated_mean, .. }, x, out } = self;
        // Rows that no panel suits, and those with a result that is not finite, are done in `f64`.
        let redo = match panel::suits(x.rows(), x.cols()) {
            true => panel::sweep_into::<V, false>(x, negated_mean, packed, -T::HUGE, out),
            false => (0..x.rows()).collect(),
        };
        let (mut buffer, mut terms) = (Vec::new(), Vec::new());
        let mut found = NonFinite::default();
        for row in redo {
            let values = x.row(row, &mut buffer);
            found |= NonFinite::among(values);
            let slots = out[row * packed.count..].iter_mut();
            for (slot, component) in slots.zip(model.components.chunks_exact(x.cols())) {
                let centred = values.iter().zip(&model.mean).map(|(x, mean)| x - mean);
                terms.clear();
                terms.extend(centred.zip(component).map(|(x, c)| x * c));
                slot.write(T::from_f64(sum(&terms, |term| term)));
            }
        }
        found
    }
}
