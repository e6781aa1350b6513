//! The passes of a linear fit over its samples, in `f64`.
//!
//! A fit reads its samples as one [`DesignMatrix`], and reduces that to its Gram matrix or to the
//! triangle of its QR factorisation. `ferrolane-linalg` then solves through either.

mod design_matrix;
mod exact_gradient;
#[allow(unsafe_code)]
pub mod gpu;
mod leave_one_out;
pub mod sparse;

pub use self::design_matrix::{DesignMatrix, Samples, product_rows};
pub use self::leave_one_out::LeaveOneOut;
pub use crate::data::DoubleDouble;
