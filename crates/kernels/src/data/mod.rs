//! Input and output in host memory: element types, matrices of any layout, and converting them.

mod csr;
mod double_double;
mod dtype;
mod exact_sum;
#[allow(unsafe_code)]
mod matrix;
mod non_finite;
#[allow(unsafe_code)]
mod output;

pub(crate) use self::csr::Sorter;
pub use self::csr::{
    CsrError, CsrMatrix, CsrRows, Form, Indices, MAX_SPARSE_COLUMNS, SparseRow, Values,
};
pub use self::double_double::DoubleDouble;
pub(crate) use self::dtype::Scalar;
pub use self::dtype::{DType, Precision};
pub use self::exact_sum::ExactSum;
pub use self::matrix::{Block, HostMatrix, Order};
pub use self::non_finite::NonFinite;
pub use self::output::{Output, OutputColumns};
