mod batches;
mod faults;
mod kmeans;
mod linear;
pub mod transformers;
