//! The only code in Ferrolane that calls CUDA.
//!
//! [`Driver`] is the narrow boundary. [`Device::open`] puts the installed NVIDIA driver behind it,
//! loaded at run time, or says why it cannot. [`Stream`] and [`Event`] own their handles.
//!
//! Apart from what `ferrolane-alloc` re-exports, this crate is internal and may change in any release.

// The whole crate is the boundary to a C library.
#![allow(unsafe_code)]

mod cuda;
mod device;
mod driver;
mod error;
mod health;
#[doc(hidden)]
pub mod process;
#[cfg(feature = "simulator")]
pub mod sim;
mod stream;
mod types;

pub use device::{Device, Kernel, Ptx};
pub use driver::Driver;
#[doc(hidden)]
pub use error::release;
pub use error::{Cause, DriverError, Unavailable};
pub use stream::{Event, Stream};
pub use types::*;
