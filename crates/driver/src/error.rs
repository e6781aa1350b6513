//! Why a driver call failed, and why there may be no GPU at all.

use std::fmt;

pub(crate) const OUT_OF_MEMORY: u32 = 2;

/// After one of these the context is unusable until the process ends.
const STICKY: [u32; 13] = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// A driver call that failed, or that was not made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} {cause}")]
#[non_exhaustive]
pub struct DriverError {
    /// The CUDA function.
    pub call: &'static str,
    /// What went wrong.
    pub cause: Cause,
}

/// What went wrong in a driver call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A `CUresult`, kept as a number because newer drivers add codes.
    Code(u32),
    /// An earlier sticky error, with this code, closed the device.
    Closed(u32),
    /// CUDA was started before this process was forked.
    Forked,
    /// The process is exiting.
    Exiting,
}

impl DriverError {
    #[doc(hidden)]
    pub fn code(call: &'static str, code: u32) -> Self {
        Self { call, cause: Cause::Code(code) }
    }

    /// Whether the driver had no memory to give.
    pub fn is_out_of_memory(&self) -> bool {
        self.cause == Cause::Code(OUT_OF_MEMORY)
    }

    /// Whether every later call in this process will fail too.
    pub fn is_permanent(&self) -> bool {
        match self.cause {
            Cause::Code(code) => is_sticky(code),
            Cause::Closed(_) | Cause::Forked | Cause::Exiting => true,
        }
    }
}

pub(crate) fn is_sticky(code: u32) -> bool {
    STICKY.contains(&code)
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "failed with CUDA error {code}{}", meaning(code)),
            Self::Closed(code) => {
                write!(f, "was not called: CUDA error {code}{} closed the device", meaning(code))
            }
            Self::Forked => f.write_str("was not called: CUDA does not survive a fork"),
            Self::Exiting => f.write_str("was not called: the process is exiting"),
        }
    }
}

/// Formatting an error must not call the driver, so the codes that users meet are named here.
fn meaning(code: u32) -> &'static str {
    match code {
        1 => " (invalid value)",
        OUT_OF_MEMORY => " (out of memory)",
        3 => " (not initialised, as in a process forked after CUDA started)",
        46 => " (device busy or unavailable)",
        218 => " (invalid PTX)",
        221 => " (no PTX compiler in the driver's installation)",
        400 => " (invalid handle)",
        700 => " (illegal address)",
        702 => " (launch timed out)",
        716 => " (misaligned address)",
        719 => " (launch failed)",
        801 => " (not supported)",
        803 => " (the kernel module and the driver library differ in version)",
        _ => "",
    }
}

/// Why a GPU cannot be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// There is no `libcuda`.
    #[error("no NVIDIA driver is installed (libcuda was not found)")]
    NoDriver,
    /// The `libcuda` on the search path is the toolkit's link-time stub.
    #[error("libcuda is the CUDA toolkit's stub; take its `stubs` folder off the library path")]
    StubDriver,
    /// The driver sees no GPU.
    #[error("the NVIDIA driver sees no GPU (check CUDA_VISIBLE_DEVICES)")]
    NoCard,
    /// There are GPUs, but not this one.
    #[error("GPU {ordinal} was asked for, but the driver sees {count}, numbered from 0")]
    NoSuchCard {
        /// The GPU asked for.
        ordinal: u32,
        /// How many are visible.
        count: u32,
    },
    /// The driver predates CUDA 12.0.
    #[error("the NVIDIA driver supports CUDA {}.{}, but 12.0 is needed; update it to 525 or later", found.0, found.1)]
    OldDriver {
        /// The CUDA version that it supports.
        found: (u32, u32),
    },
    /// The driver lacks a function that CUDA 12.0 has.
    #[error("the NVIDIA driver has no function {0}; update it to 525 or later")]
    MissingFunction(&'static str),
    /// The GPU predates Volta.
    #[error("{name} has compute capability {}.{}, but 7.0 is needed", found.0, found.1)]
    OldCard {
        /// The GPU's name.
        name: String,
        /// Its compute capability.
        found: (u32, u32),
    },
    /// The parent process had started CUDA.
    #[error("this process was forked after CUDA started; use the spawn or forkserver method")]
    Forked,
    /// Any other failure.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// The system has no device file of NVIDIA's.
    #[error("this machine has no NVIDIA GPU")]
    NoHardware,
}

/// Makes a call on behalf of a destructor, which cannot return an error: tries twice, then logs
/// what is leaked, unless the device is gone anyway. Returns whether the call succeeded.
pub fn release(what: &str, call: impl Fn() -> Result<(), DriverError>) -> bool {
    let result = call().or_else(|error| if error.is_permanent() { Err(error) } else { call() });
    match result {
        Err(error) if !error.is_permanent() => tracing::warn!("{what} is leaked: {error}"),
        _ => {}
    }
    result.is_ok()
}
