//! Simulated allocations. Addresses are real, lazily committed host memory, and are never reused.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::null_mut;

use crate::{DevicePtr, PointerInfo, PointerKind, PoolHandle};

/// How much of a new allocation is filled with junk, so that reading it unwritten shows.
const JUNK_BYTES: usize = 64 << 10;

struct Region {
    bytes: usize,
    kind: PointerKind,
    owner: Option<u32>,
    pool: Option<PoolHandle>,
}

#[derive(Default)]
struct Pool {
    threshold: usize,
    cached: usize,
}

#[derive(Default)]
pub struct Memory {
    pub capacity: usize,
    pub peak: usize,
    /// Every address range ever handed out, by its start, so that a stale pointer is recognised.
    spans: BTreeMap<DevicePtr, usize>,
    live: BTreeMap<DevicePtr, Region>,
    reservations: BTreeMap<DevicePtr, usize>,
    pools: BTreeMap<usize, Pool>,
}

/// Why the simulator refuses a call.
pub enum Refusal {
    OutOfMemory,
    Violation(String),
}

impl From<String> for Refusal {
    fn from(violation: String) -> Self {
        Self::Violation(violation)
    }
}

fn holds(spans: &BTreeMap<DevicePtr, usize>, range: &Range<DevicePtr>) -> bool {
    spans
        .range(..=range.start)
        .next_back()
        .is_some_and(|(&start, &bytes)| range.end <= start + bytes as u64)
}

impl Memory {
    fn bytes_of(&self, counts: impl Fn(&Region) -> bool) -> usize {
        self.live.values().filter(|region| counts(region)).map(|region| region.bytes).sum()
    }

    /// Managed memory takes none until it is touched, which is why it is not refused.
    pub fn device_bytes(&self) -> usize {
        let on_card =
            |region: &Region| !matches!(region.kind, PointerKind::Pinned | PointerKind::Managed);
        self.bytes_of(on_card) + self.pools.values().map(|pool| pool.cached).sum::<usize>()
    }

    pub fn pinned_bytes(&self) -> usize {
        self.bytes_of(|region| region.kind == PointerKind::Pinned)
    }

    fn span(&mut self, bytes: usize) -> Result<DevicePtr, Refusal> {
        if bytes == 0 {
            return Err("a request for zero bytes".to_owned().into());
        }
        // The gap keeps neighbours from looking like one allocation.
        let bytes = bytes.checked_add(4096).ok_or(Refusal::OutOfMemory)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice.
        let ptr = unsafe {
            libc::mmap(null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        if ptr == libc::MAP_FAILED {
            return Err(Refusal::OutOfMemory);
        }
        self.spans.insert(ptr as DevicePtr, bytes);
        Ok(ptr as DevicePtr)
    }

    fn make_room(&self, kind: PointerKind, bytes: usize) -> Result<(), Refusal> {
        let unlimited = matches!(kind, PointerKind::Pinned | PointerKind::Managed);
        let fits = unlimited || bytes <= self.capacity.saturating_sub(self.device_bytes());
        if fits { Ok(()) } else { Err(Refusal::OutOfMemory) }
    }

    fn commit(
        &mut self,
        ptr: DevicePtr,
        bytes: usize,
        kind: PointerKind,
        pool: Option<PoolHandle>,
    ) {
        // SAFETY: the range lies in one of our spans, and nothing else uses it yet.
        unsafe { (ptr as *mut u8).write_bytes(0xA5, bytes.min(JUNK_BYTES)) };
        self.live.insert(ptr, Region { bytes, kind, owner: None, pool });
        self.peak = self.peak.max(self.device_bytes());
    }

    pub fn allocate(
        &mut self,
        kind: PointerKind,
        bytes: usize,
        pool: Option<PoolHandle>,
    ) -> Result<DevicePtr, Refusal> {
        if let Some(pool) = pool {
            let pool = self.pool(pool)?;
            pool.cached = pool.cached.saturating_sub(bytes);
        }
        self.make_room(kind, bytes)?;
        let ptr = self.span(bytes)?;
        self.commit(ptr, bytes, kind, pool);
        Ok(ptr)
    }

    /// The allocation of this kind that starts at `ptr`.
    pub fn extent(&self, ptr: DevicePtr, kind: PointerKind) -> Result<Range<DevicePtr>, String> {
        let region = self.live.get(&ptr).filter(|region| region.kind == kind);
        region
            .map(|region| ptr..ptr + region.bytes as u64)
            .ok_or_else(|| format!("no {kind:?} allocation starts at {ptr:#x}"))
    }

    pub fn release(&mut self, ptr: DevicePtr) {
        let Some(region) = self.live.remove(&ptr) else { return };
        match region.pool {
            Some(pool) => {
                if let Ok(pool) = self.pool(pool) {
                    pool.cached = (pool.cached + region.bytes).min(pool.threshold);
                }
            }
            // SAFETY: the range lies in one of our spans, and no queued work uses it.
            None => drop(unsafe { libc::madvise(ptr as _, region.bytes, libc::MADV_DONTNEED) }),
        }
    }

    pub fn set_owner(&mut self, ptr: DevicePtr, ordinal: u32) {
        self.live.get_mut(&ptr).expect("an allocation starts there").owner = Some(ordinal);
    }

    pub fn classify(&self, ptr: DevicePtr, ordinal: u32) -> PointerInfo {
        match self.live.range(..=ptr).next_back() {
            Some((&start, region)) if ptr < start + region.bytes as u64 => PointerInfo {
                kind: region.kind,
                device: Some(region.owner.unwrap_or(ordinal)),
                extent: start..start + region.bytes as u64,
            },
            _ => PointerInfo::PAGEABLE,
        }
    }

    /// Checks that live allocations cover `range`, or, if allowed, that it is pageable memory.
    pub fn check_access(
        &self,
        range: &Range<DevicePtr>,
        allow_pageable: bool,
    ) -> Result<(), String> {
        if allow_pageable && !holds(&self.spans, &(range.start..range.start + 1)) {
            return Ok(());
        }
        let mut next = range.start;
        while next < range.end {
            next = match self.classify(next, 0) {
                PointerInfo { kind: PointerKind::Pageable, .. } => {
                    return Err(format!("access to {next:#x}, which is not allocated"));
                }
                info => info.extent.end,
            };
        }
        Ok(())
    }

    fn pool(&mut self, pool: PoolHandle) -> Result<&mut Pool, String> {
        self.pools.get_mut(&pool.0).ok_or_else(|| format!("dead {pool:?}"))
    }

    pub fn create_pool(&mut self, threshold: usize) -> PoolHandle {
        let handle = self.pools.keys().next_back().map_or(1, |last| last + 1);
        self.pools.insert(handle, Pool { threshold, cached: 0 });
        PoolHandle(handle)
    }

    pub fn destroy_pool(&mut self, pool: PoolHandle) -> Result<(), String> {
        self.pools.remove(&pool.0).map(drop).ok_or_else(|| format!("dead {pool:?}"))
    }

    pub fn trim_pool(&mut self, pool: PoolHandle) -> Result<(), String> {
        self.pool(pool).map(|pool| pool.cached = 0)
    }

    pub fn pool_bytes(&mut self, pool: PoolHandle) -> Result<usize, String> {
        Ok(self.pool(pool)?.cached + self.bytes_of(|region| region.pool == Some(pool)))
    }

    pub fn reserve(&mut self, bytes: usize) -> Result<DevicePtr, Refusal> {
        let ptr = self.span(bytes)?;
        self.reservations.insert(ptr, bytes);
        Ok(ptr)
    }

    pub fn unreserve(&mut self, ptr: DevicePtr, bytes: usize) -> Result<(), String> {
        if self.reservations.get(&ptr) != Some(&bytes)
            || self.live.range(ptr..ptr + bytes as u64).next().is_some()
        {
            return Err(format!("{ptr:#x} is not a whole, unmapped reservation"));
        }
        self.reservations.remove(&ptr);
        Ok(())
    }

    pub fn map(&mut self, ptr: DevicePtr, bytes: usize) -> Result<(), Refusal> {
        let range = ptr..ptr + bytes as u64;
        let taken = self.classify(ptr, 0).kind != PointerKind::Pageable
            || self.live.range(range.clone()).next().is_some();
        if taken || !holds(&self.reservations, &range) {
            return Err(format!("{range:#x?} is not reserved and unmapped").into());
        }
        self.make_room(PointerKind::Virtual, bytes)?;
        self.commit(ptr, bytes, PointerKind::Virtual, None);
        Ok(())
    }

    pub fn leaks(&self) -> impl Iterator<Item = String> {
        let live =
            self.live.values().map(|region| format!("{} {:?} bytes", region.bytes, region.kind));
        live.chain(
            self.reservations.values().map(|bytes| format!("a reservation of {bytes} bytes")),
        )
        .chain(self.pools.keys().map(|handle| format!("pool {handle}")))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        for (&ptr, &bytes) in &self.spans {
            // SAFETY: we mapped the span, and everything that used the GPU is gone.
            unsafe { libc::munmap(ptr as _, bytes) };
        }
    }
}
