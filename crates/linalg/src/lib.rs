//! Small dense problems in `f64`: the factorisations that solve least squares.
//!
//! A Gram matrix is quick to make but squares the condition number ([`normal`]); a [`StreamingQr`] takes
//! longer and loses nothing. Either may have dependent columns, which [`pivoting`] finds. No bit of
//! any result depends on the thread count, and a lack of memory is an error.
//!
//! This is the only crate that calls faer. It is internal to Ferrolane, and its interface may change
//! in any release.

mod matrices;
mod no_memory;
pub mod normal;
mod penalties;
pub mod pivoting;
mod reflections;
mod spectrum;
mod streaming_qr;
mod workspace;

pub use faer::{Mat, MatMut, MatRef};

pub use self::matrices::{
    GramScalar, add, add_lower_product, add_product, column_blocks, copy_of, dot, from_fn, product,
    tiles, zeros,
};
pub use self::no_memory::NoMemory;
pub use self::reflections::Reflections;
pub use self::spectrum::{Cutoff, Svd, eigenpairs};
pub use self::streaming_qr::{Solution, StreamingQr, least_norm};
pub use self::workspace::{Parallelism, reserve_workspace, with_workspace};

/// Why a factorisation has no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// There is no room for it.
    NoMemory(NoMemory),
    /// It overflowed, or did not converge.
    Numeric,
}

impl From<NoMemory> for Failure {
    fn from(error: NoMemory) -> Self {
        Self::NoMemory(error)
    }
}
