//! The record of where a call ran, and why.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use ferrolane_alloc::{AllocError, Unavailable};

/// One finished call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// Such as `"KMeans.predict"`.
    pub method: &'static str,
    /// Rows of input.
    pub rows: usize,
    /// Where it ran.
    pub route: Route,
    /// Why there.
    pub reason: Reason,
    /// How long it took.
    pub elapsed: Duration,
}

/// Where a call ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Every row on the CPU.
    Cpu,
    /// Every row on the GPU.
    Gpu,
    /// Some of the work on each.
    CpuAndGpu,
}

/// Why a call took its route.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The device setting names it.
    Requested,
    /// The input is on the GPU.
    InputOnGpu,
    /// The CPU is done before a kernel could be launched.
    Small,
    /// Only the CPU has the method that this input needs.
    CpuOnly,
    /// It is expected to be the fastest, or near enough to be worth a try.
    Faster,
    /// The GPU would be faster once warm, but the work so far would not have repaid warming it.
    NotWorthStarting,
    /// There is no GPU to use.
    NoGpu(Unavailable),
    /// The GPU failed, and the CPU did the rows that were left.
    GpuFailed(AllocError),
    /// The GPU would be faster, and is being made ready in the background.
    GpuStarting,
    /// The input is sparse, and only the CPU has this method for such input.
    SparseInput,
}

thread_local!(static LAST: RefCell<Option<Call>> = const { RefCell::new(None) });

/// The last call on this thread that got as far as running.
pub fn last_call() -> Option<Call> {
    LAST.try_with(|last| last.borrow().clone()).ok().flatten()
}

/// Makes [`last_call`] give `None` until this thread's next call.
pub fn forget_last_call() {
    _ = LAST.try_with(RefCell::take);
}

pub(crate) fn record(call: Call) {
    let Call { method, rows, route, reason, elapsed } = &call;
    tracing::debug!("{method} of {rows} rows took {elapsed:.1?} on {route}: {reason}");
    _ = LAST.try_with(|last| last.replace(Some(call)));
}

impl Route {
    /// `cpu`, `gpu` or `cpu+gpu`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
            Self::CpuAndGpu => "cpu+gpu",
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested => f.write_str("the device setting asks for it"),
            Self::InputOnGpu => f.write_str("the input is on the GPU"),
            Self::Small => f.write_str("too small for a GPU"),
            Self::CpuOnly => f.write_str("only the CPU has this method"),
            Self::Faster => f.write_str("estimated to be faster"),
            Self::NotWorthStarting => f.write_str("not yet enough work to repay starting a GPU"),
            Self::GpuStarting => f.write_str("the GPU is starting in the background"),
            Self::SparseInput => f.write_str("only the CPU has this method for sparse input"),
            Self::NoGpu(why) => why.fmt(f),
            Self::GpuFailed(error) => write!(f, "the GPU failed: {error}"),
        }
    }
}
