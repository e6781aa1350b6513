//! A [`Request`] as a [`RowOp`].

use bytemuck::{cast_slice, cast_slice_mut};
use ferrolane_driver::{DeviceInfo, DriverError, Kernel};

use super::cpu::unscreened::{self, Unscreened};
use super::method::{Method, Request};
use super::{Query, cpu, gpu, pass};
use crate::cpu::panel::GROUP;
use crate::cpu::simd::Real;
use crate::cuda::{DeviceMatrix, Launch};
use crate::ops::nearest::gpu::GpuSearch;
use crate::ops::nearest::{self, DistanceBounds};
use crate::{
    CpuOp, HostMatrix, NoMemory, NonFinite, Order, Output, PANEL_ROWS, Precision, RowOp, Simd,
    Tables,
};

impl<'a, T: Real> Request<'a, T> {
    fn method_for(&self, gpu: &DeviceInfo) -> Result<Method<'a, T, GpuSearch<'a, T>>, NoMemory> {
        self.on_gpu(self.uses_tensor_cores(Some(gpu)))
    }

    /// Writes the distances if they are asked for, and otherwise the labels.
    fn answer(
        &self,
        simd: Simd,
        x: &HostMatrix<'_>,
        out: Output<'_>,
        bounds: &mut [DistanceBounds],
    ) -> NonFinite {
        assert_eq!(x.cols(), self.features());
        let (centres, rows) = (self.centres, x.rows());
        match prepared(self.on_cpu()) {
            Method::Transform(packed, _) => simd.run(cpu::Transform {
                centres,
                packed,
                x,
                out: out.typed(rows * centres.count()),
            }),
            Method::Screen(screen) => {
                simd.run(cpu::Assign::new(centres, screen, x, out.typed(rows), bounds))
            }
            Method::SingleScreen(screen) => {
                simd.run(cpu::Assign::new(centres, screen, x, out.typed(rows), bounds))
            }
            Method::Unscreened => {
                simd.run::<T, _>(Unscreened { centres, x, labels: out.typed(rows) })
            }
            Method::Search(search) => search.label(simd, x, out.typed(rows), bounds),
        }
    }
}

/// An op that labels rows, and on the CPU can also bound their distances.
pub trait Labeller: RowOp {
    /// Writes the label and the bounds of each row of `x`, on this thread. It must be prepared.
    fn label(
        &self,
        simd: Simd,
        x: &HostMatrix<'_>,
        labels: &mut [i32],
        bounds: &mut [DistanceBounds],
    );
}

impl<T: Real> Labeller for Request<'_, T> {
    fn label(
        &self,
        simd: Simd,
        x: &HostMatrix<'_>,
        labels: &mut [i32],
        bounds: &mut [DistanceBounds],
    ) {
        assert!(self.query == Query::Label && bounds.len() == x.rows());
        bounds.fill(DistanceBounds::UNKNOWN);
        self.answer(simd, x, Output::new(labels), bounds);
    }
}

/// Preparation can fail only the first time, and callers prepare before they compute.
fn prepared<M>(method: Result<M, NoMemory>) -> M {
    method.unwrap_or_else(|error| unreachable!("the op was not prepared: {error:?}"))
}

impl<T: Real> CpuOp for Request<'_, T> {
    fn features(&self) -> usize {
        self.centres.features
    }

    fn precision(&self) -> Precision {
        T::PRECISION
    }

    fn output_bytes(&self) -> usize {
        match self.query {
            Query::Label => size_of::<i32>(),
            Query::SquaredDistance => size_of::<f64>(),
            Query::Distances => self.centres.count() * size_of::<T>(),
        }
    }

    fn multiply_adds(&self) -> usize {
        let per_feature = if self.query == Query::Distances { 2 } else { 1 };
        // Keeping the best two scores, or storing a distance, costs about as much as five features.
        self.centres.count().next_multiple_of(GROUP) * (per_feature * self.features() + 5)
    }

    fn prepare_for_cpu(&self) -> Result<(), NoMemory> {
        self.on_cpu().map(drop)
    }

    fn batch_rows(&self) -> usize {
        match prepared(self.on_cpu()) {
            Method::Search(_) => nearest::batch_rows(self.features()),
            Method::Unscreened => unscreened::BATCH_ROWS,
            _ => PANEL_ROWS,
        }
    }

    fn run(&self, simd: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> NonFinite {
        let (centres, rows) = (self.centres, x.rows());
        if self.query != Query::SquaredDistance {
            return self.answer(simd, x, out, &mut []);
        }
        // Labelling and measuring both read the rows, so they are converted once for both.
        let converts = x.order() == Order::RowMajor && x.native_rows::<T>().is_none();
        let (height, mut found) =
            (if converts { self.batch_rows() } else { rows }, NonFinite::default());
        let (mut labels, mut buffer) = (vec![0; rows], Vec::new());
        let out = out.typed::<f64>(rows).chunks_mut(height);
        for ((first, labels), out) in (0..).step_by(height).zip(labels.chunks_mut(height)).zip(out)
        {
            let mut part = x.slice(first..first + labels.len());
            if converts {
                buffer.resize(labels.len() * x.cols(), T::from_f64(0.0));
                part.pack(T::PRECISION, Order::RowMajor, Output::new(&mut buffer));
                part = HostMatrix::of_bytes(cast_slice(&buffer), T::PRECISION, x.cols());
            }
            found |= self.answer(simd, &part, Output::new(labels), &mut []);
            pass::measure(simd, &part, centres, labels, Output::uninit(out));
        }
        found
    }
}

impl<T: Real> RowOp for Request<'_, T> {
    fn uses_tensor_cores(&self, gpu: Option<&DeviceInfo>) -> bool {
        self.query != Query::Distances
            && nearest::gpu::suits(self.centres.count(), self.features(), gpu)
    }

    fn tables(&self, gpu: &DeviceInfo) -> Result<Tables<'_>, NoMemory> {
        let (packed, shift, key) = match self.method_for(gpu)? {
            Method::Transform(packed, key) => (packed, &[][..], key),
            Method::Screen(screen) => (&screen.packed, &screen.shift[..], &screen.key),
            Method::SingleScreen(_) | Method::Unscreened => {
                unreachable!("only the CPU has these methods")
            }
            Method::Search(search) => return Ok(search.tables()),
        };
        let exact = cast_slice(&self.centres.values);
        Ok(Tables::new(
            key,
            [cast_slice(&packed.values), cast_slice(&packed.bias), cast_slice(shift), exact],
        ))
    }

    fn scratch_bytes(&self, rows: usize, gpu: &DeviceInfo) -> usize {
        match prepared(self.method_for(gpu)) {
            Method::Search(search) => search.scratch_bytes(rows, gpu),
            _ => 0,
        }
    }

    fn reads(&self, x: &DeviceMatrix, gpu: &DeviceInfo) -> bool {
        x.dtype == T::PRECISION.dtype()
            || (self.query, T::PRECISION) == (Query::Label, Precision::Single)
                && nearest::gpu::reads_small_elements(x)
                && matches!(self.method_for(gpu), Ok(Method::Search(_)))
    }

    fn kernels(&self, gpu: &DeviceInfo) -> Vec<Kernel> {
        gpu::kernels_for(self.query, (self.centres.count(), self.features()), T::PRECISION, gpu)
    }

    fn reads_input_once(&self) -> bool {
        self.centres.count() <= GROUP && self.query != Query::SquaredDistance
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        let mut params = launch.params(self.centres.count());
        params.out_words = (self.output_bytes() / 4) as i64;
        let search = match prepared(self.method_for(launch.stream.device().info())) {
            Method::Screen(screen) => {
                params.constants = bytemuck::cast(screen.bound);
                None
            }
            Method::Search(search) => Some(search),
            _ => None,
        };
        // SAFETY: the caller's promise.
        unsafe { gpu::answer(self.query, launch, &params, search) }
    }

    fn amend(&self, x: &HostMatrix<'_>, results: &mut [u8]) {
        // The kernel redoes a sum in plain `f64`, which has the range for any square of an `f32`.
        if (self.query, T::PRECISION) == (Query::Distances, Precision::Double) {
            cpu::redo_extreme_distances(self.centres, x, cast_slice_mut(results));
        }
    }
}
