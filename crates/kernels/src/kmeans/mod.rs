//! KMeans predict, score and transform, and the passes of a fit.
//!
//! A label is defined in `exact.rs`. It is found by a fast screen, and rows that the screen
//! cannot decide are confirmed by the definition.

#[allow(unsafe_code)]
mod cpu;
pub(crate) mod exact;
#[allow(unsafe_code)]
mod gpu;
#[allow(unsafe_code)]
pub mod gpu_pass;
pub mod pass;
mod screen;
mod tensor;

use bytemuck::cast_slice;
use ferrolane_driver::process::ForkLocal;
use ferrolane_driver::{DeviceInfo, DriverError};

pub use self::exact::squared_distance;
pub(crate) use self::screen::Bound;
use self::screen::Screen;
pub(crate) use self::tensor::HalfBound;
pub use self::tensor::suits as suits_tensor_cores;
use crate::gpu::Launch;
use crate::panel::{GROUP, Packed};
use crate::simd::Real;
use crate::{Found, HostMatrix, NoMemory, Output, Precision, RowOp, Simd, TABLES, TableKey};

/// The screen counts centres in `f32`, which is exact up to here.
pub const MAX_CENTRES: usize = 1 << 24;

/// A set of centres.
#[derive(Debug)]
pub struct Centres {
    /// `[centre][feature]`
    values: Vec<f64>,
    features: usize,
    single: Prepared<f32>,
    double: Prepared<f64>,
}

/// The centres in the forms that the kernels read, each made on first use.
#[derive(Debug)]
struct Prepared<T> {
    screen: ForkLocal<Screen<T>>,
    plain: ForkLocal<(Packed<T>, TableKey)>,
}

/// What to compute for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// The index of the nearest centre, as an `i32`.
    Label,
    /// The squared distance to the nearest centre, as an `f64` that is the same on every route.
    SquaredDistance,
    /// The distance to each centre, in the call's precision.
    Distances,
}

impl Centres {
    /// `values` is `[centre][feature]` and finite, with 1 to [`MAX_CENTRES`] centres.
    pub fn new(values: Vec<f64>, features: usize) -> Self {
        assert!(
            features > 0
                && values.len().is_multiple_of(features)
                && (1..=MAX_CENTRES).contains(&(values.len() / features))
        );
        Self { values, features, single: Prepared::new(), double: Prepared::new() }
    }

    /// The centres, as `[centre][feature]`.
    pub fn values(&self) -> &[f64] {
        &self.values
    }

    /// The number of features.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The number of centres.
    pub fn count(&self) -> usize {
        self.values.len() / self.features
    }

    /// The op that answers `query` for input of `precision`.
    pub fn op(&self, query: Query, precision: Precision) -> Result<Box<dyn RowOp + '_>, NoMemory> {
        Ok(match precision {
            Precision::Single => Box::new(self.single.op(self, query)?),
            Precision::Double => Box::new(self.double.op(self, query)?),
        })
    }

    #[inline(always)]
    fn centre(&self, index: usize) -> &[f64] {
        &self.values[index * self.features..][..self.features]
    }
}

impl<T: Real> Prepared<T> {
    fn new() -> Self {
        Self { screen: ForkLocal::new(), plain: ForkLocal::new() }
    }

    fn op<'a>(&'a self, centres: &'a Centres, query: Query) -> Result<Op<'a, T>, NoMemory> {
        let Centres { values, features, .. } = centres;
        if query == Query::Distances {
            let plain =
                || Ok((Packed::from_rows(values, *features, |_| 0.0)?, TableKey::default()));
            let (packed, key) = self.plain.get_or_try_init(plain)?;
            return Ok(Op { centres, query, packed, key, screen: None });
        }
        let screen = self.screen.get_or_try_init(|| Screen::new(values, *features))?;
        Ok(Op { centres, query, packed: &screen.packed, key: &screen.key, screen: Some(screen) })
    }
}

struct Op<'a, T> {
    centres: &'a Centres,
    query: Query,
    packed: &'a Packed<T>,
    key: &'a TableKey,
    /// `None` for [`Query::Distances`].
    screen: Option<&'a Screen<T>>,
}

impl<T: Real> RowOp for Op<'_, T> {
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
            Query::Distances => self.packed.count * size_of::<T>(),
        }
    }

    fn multiply_adds(&self) -> usize {
        // Keeping the best two scores, or storing a distance, costs about as much as five features.
        let per_centre = self.features() * if self.screen.is_some() { 1 } else { 2 } + 5;
        self.packed.bias.len() * per_centre
    }

    fn uses_tensor_cores(&self, card: Option<&DeviceInfo>) -> bool {
        self.screen.is_some() && tensor::suits(self.packed.count, self.features(), card)
    }

    fn run(&self, simd: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> Found {
        assert_eq!(x.cols(), self.features());
        let (centres, rows) = (self.centres, x.rows());
        let Some(screen) = self.screen else {
            return simd.run(cpu::Transform {
                centres,
                packed: self.packed,
                x,
                out: out.typed(rows * centres.count()),
            });
        };
        if self.query == Query::Label {
            return simd.run(cpu::Assign::new(centres, screen, x, out.typed(rows)));
        }
        let mut labels = vec![0; rows];
        let found =
            simd.run(cpu::Assign::new(centres, screen, x, Output::new(&mut labels).typed(rows)));
        pass::measure(simd, x, centres, &labels, out);
        found
    }

    fn table_key(&self) -> &TableKey {
        self.key
    }

    fn tables(&self) -> [&[u8]; TABLES] {
        let shift = self.screen.map_or(&[][..], |screen| cast_slice(&screen.shift));
        [
            cast_slice(&self.packed.values),
            cast_slice(&self.packed.bias),
            shift,
            cast_slice(&self.centres.values),
            self.screen.map_or(&[], |screen| &screen.halves().table),
        ]
    }

    fn reads_input_once(&self) -> bool {
        self.packed.count <= GROUP && self.query != Query::SquaredDistance
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        let mut params = launch.params(self.packed.count);
        params.out_words = (self.output_bytes() / 4) as i64;
        if let Some(screen) = self.screen {
            (params.bound, params.half_bound) = (screen.bound, screen.halves().bound);
        }
        let on_tensor_cores = launch.tables[TABLES - 1] != 0
            && self.uses_tensor_cores(Some(launch.stream.device().info()));
        // SAFETY: the caller's promise.
        unsafe { gpu::answer(self.query, launch, params, on_tensor_cores) }
    }
}
