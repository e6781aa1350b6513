//! The op that changes only the layout and type of its rows, which moves data to or from the card.

use ferrolane_driver::DriverError;

use crate::gpu::{Launch, convert};
use crate::{Found, HostMatrix, Order, Output, Precision, RowOp, Simd, TABLES, TableKey};

/// Gives each row as it is, in one precision. It does not look for values that are not finite.
#[derive(Debug)]
pub struct Repack {
    features: usize,
    precision: Precision,
    key: TableKey,
}

impl Repack {
    /// For rows of `features` values.
    pub fn new(features: usize, precision: Precision) -> Self {
        Self { features, precision, key: TableKey::default() }
    }
}

impl RowOp for Repack {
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

    fn run(&self, _: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> Found {
        x.pack(self.precision, Order::RowMajor, out);
        Found::default()
    }

    fn table_key(&self) -> &TableKey {
        &self.key
    }

    fn tables(&self) -> [&[u8]; TABLES] {
        [&[]; TABLES]
    }

    /// Not where it transposes, which would fetch each line across the bus many times.
    fn reads_input_once(&self) -> bool {
        false
    }

    #[allow(unsafe_code)]
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe { convert(launch.x, self.precision, launch.out, launch.stream) }.map(drop)
    }
}
