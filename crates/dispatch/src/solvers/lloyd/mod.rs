//! Lloyd's algorithm for k-means, and k-means++.
//!
//! [`iteration`] and [`seeding`] are written against the [`passes`]. [`host`] and [`gpu`] make those
//! on one machine, [`sparse`] for CSR rows, and the Python package makes them on Dask's blocks.

pub mod fit;
#[allow(unsafe_code)]
mod gpu;
#[allow(unsafe_code)]
mod gpu_seeding;
mod host;
mod host_seeding;
pub mod iteration;
pub mod passes;
mod placement;
pub mod plan;
pub mod relocation;
mod running_sums;
pub mod seeding;
mod skipping;
pub mod sparse;
