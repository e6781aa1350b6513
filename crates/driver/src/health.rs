//! The gate in front of every driver call.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::error::{Cause, DriverError, is_sticky};
use crate::process::{self, Generation};

/// Refuses calls after a fork, during exit, and after a sticky error.
#[derive(Debug)]
pub(crate) struct Health {
    born: Generation,
    sticky: AtomicU32,
}

impl Health {
    pub fn new() -> Self {
        Self { born: Generation::current(), sticky: AtomicU32::new(0) }
    }

    #[inline]
    pub fn admit(&self, call: &'static str) -> Result<(), DriverError> {
        let cause = match self.sticky.load(Relaxed) {
            _ if self.born.is_inherited() => Cause::Forked,
            _ if process::is_exiting() => Cause::Exiting,
            0 => return Ok(()),
            code => Cause::Closed(code),
        };
        Err(DriverError { call, cause })
    }

    /// Turns a `CUresult` into a `Result`, closing the device if the error is sticky.
    #[inline]
    pub fn check(&self, call: &'static str, code: u32) -> Result<(), DriverError> {
        if code == 0 {
            return Ok(());
        }
        let error = DriverError::code(call, code);
        if is_sticky(code) && self.sticky.compare_exchange(0, code, Relaxed, Relaxed).is_ok() {
            tracing::warn!("{error}; the GPU is closed for the rest of this process");
        }
        Err(error)
    }
}
