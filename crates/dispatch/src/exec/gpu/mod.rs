//! The GPU route: host data [`streamed`] through staging buffers, or [`resident`] data in place.
//! A fit works through a [`GpuSession`], which builds on both.

mod growing;
mod layout;
mod resident;
mod session;
mod slot;
mod streamed;
mod sums;

pub use self::growing::Growing;
pub use self::layout::{staged_for_upload, staging};
pub use self::resident::{Destination, run as run_resident};
pub use self::session::{GpuSession, ResidentMatrix, Rows};
pub use self::streamed::run as run_streamed;

type Result<T> = std::result::Result<T, ferrolane_alloc::AllocError>;
