//! The op that changes only the layout and type of its rows, which moves data to or from the GPU.

use ferrolane_driver::{DeviceInfo, DriverError};

use crate::cuda::{Launch, convert};
use crate::{
    CpuOp, HostMatrix, NoMemory, NonFinite, Order, Output, Precision, RowOp, Simd, Tables,
};

/// Gives each row as it is, in one precision. It does not look for values that are not finite.
#[derive(Debug)]
pub struct Repack {
    features: usize,
    precision: Precision,
}

impl Repack {
    /// For rows of `features` values.
    pub fn new(features: usize, precision: Precision) -> Self {
        Self { features, precision }
    }
}

impl CpuOp for Repack {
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
        self.features
    }

    fn run(&self, _: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> NonFinite {
        x.pack(self.precision, Order::RowMajor, out);
        NonFinite::default()
    }
}

impl RowOp for Repack {
    fn tables(&self, _: &DeviceInfo) -> Result<Tables<'_>, NoMemory> {
        Ok(Tables::none())
    }

    /// Always false, since a transposing copy would fetch each cache line across the bus many times.
    fn reads_input_once(&self) -> bool {
        false
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe { convert(launch.x, self.precision, launch.out, launch.stream) }.map(drop)
    }
}
