//! Counting what is live, and reporting what was never freed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ferrolane_driver::{DevicePtr, Stream};

use crate::error::{Result, size};
use crate::lock;
use crate::resource::{MemoryResource, Resource, Usage};

/// Counts requests. If it is dropped with blocks still live, it logs a [`LeakReport`].
#[derive(Debug)]
pub struct Statistics {
    upstream: Resource,
    current: AtomicUsize,
    peak: AtomicUsize,
    allocations: AtomicU64,
    frees: AtomicU64,
    blocks: Option<Mutex<BTreeMap<DevicePtr, usize>>>,
}

/// The counts of a [`Statistics`] adaptor and of the stack under it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes asked for and not yet freed.
    pub current: usize,
    /// The most that `current` has been.
    pub peak: usize,
    /// Requests served.
    pub allocations: u64,
    /// Blocks freed.
    pub frees: u64,
    /// What is held from the driver.
    #[serde(flatten)]
    pub usage: Usage,
}

/// Blocks that are still live.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeakReport {
    /// How many.
    pub count: u64,
    /// Their total size.
    pub bytes: usize,
    /// The address and size of each, if the adaptor is [`tracking`](Statistics::tracking).
    pub blocks: Vec<(DevicePtr, usize)>,
}

impl Statistics {
    /// Keeps totals only, without a lock.
    pub fn new(upstream: Resource) -> Self {
        Self {
            upstream,
            current: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            allocations: AtomicU64::new(0),
            frees: AtomicU64::new(0),
            blocks: None,
        }
    }

    /// Also lists each live block, for the leak report.
    pub fn tracking(upstream: Resource) -> Self {
        let mut statistics = Self::new(upstream);
        statistics.blocks = Some(Mutex::default());
        statistics
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        Stats {
            current: self.current.load(Relaxed),
            peak: self.peak.load(Relaxed),
            frees: self.frees.load(Relaxed),
            allocations: self.allocations.load(Relaxed),
            usage: self.upstream.usage(),
        }
    }

    /// What is live, if anything is and the device could still free it.
    pub fn leaks(&self) -> Option<LeakReport> {
        let count = self.allocations.load(Relaxed).saturating_sub(self.frees.load(Relaxed));
        (count > 0 && self.device().usable().is_ok()).then(|| LeakReport {
            count,
            bytes: self.current.load(Relaxed),
            blocks: self.blocks.iter().flat_map(|blocks| lock(blocks).clone()).collect(),
        })
    }
}

// SAFETY: blocks pass through unchanged.
unsafe impl MemoryResource for Statistics {
    super::forward_to_upstream!();

    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<DevicePtr> {
        let ptr = self.upstream.allocate(bytes, stream)?;
        self.allocations.fetch_add(1, Relaxed);
        let current = self.current.fetch_add(bytes, Relaxed) + bytes;
        if current > self.peak.load(Relaxed) {
            self.peak.fetch_max(current, Relaxed);
        }
        if let Some(blocks) = &self.blocks {
            lock(blocks).insert(ptr, bytes);
        }
        Ok(ptr)
    }

    unsafe fn deallocate(&self, ptr: DevicePtr, bytes: usize, stream: &Stream) {
        self.frees.fetch_add(1, Relaxed);
        self.current.fetch_sub(bytes, Relaxed);
        if let Some(blocks) = &self.blocks
            && !self.device().is_inherited()
        {
            lock(blocks).remove(&ptr);
        }
        // SAFETY: the caller's promise.
        unsafe { self.upstream.deallocate(ptr, bytes, stream) }
    }

    fn describe(&self) -> String {
        self.upstream.describe()
    }
}

impl Drop for Statistics {
    fn drop(&mut self) {
        if let Some(report) = self.leaks() {
            tracing::warn!("{report}");
        }
    }
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} of device memory in {} block(s) was not freed",
            size(self.bytes),
            self.count
        )?;
        self.blocks.iter().try_for_each(|(ptr, bytes)| write!(f, "\n  {bytes} bytes at {ptr:#x}"))
    }
}
