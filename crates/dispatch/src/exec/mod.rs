//! Running an op over rows: choosing the route, cutting the rows into chunks, sharing those among
//! threads and the GPU, and falling back. Nothing here knows an estimator.

mod cpu;
pub mod dataset;
#[allow(unsafe_code)]
pub mod gpu;
#[allow(unsafe_code)]
pub mod queue;
pub mod route;
#[allow(unsafe_code)]
mod row_op;
pub mod sparse;
pub mod workers;

pub(crate) use self::row_op::{map_on_device, map_on_host};
pub use self::row_op::{on_device, on_host};
