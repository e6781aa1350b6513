//! The simulator's [`Driver`] methods, under the names of the CUDA functions that they mimic.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::PoisonError;
use std::time::Duration;

use super::memory::Refusal;
use super::ptx::Entry;
use super::queues::Clock;
use super::{Card, Effect, State};
use crate::driver::{Driver, Result};
use crate::error::{DriverError, OUT_OF_MEMORY};
use crate::types::*;

const INVALID_VALUE: u32 = 1;

/// A wait this long means that the test holds a stall and the code under test has blocked on it.
const DEADLOCK: Duration = Duration::from_secs(20);

type Outcome<T> = std::result::Result<T, Refusal>;

fn span(ptr: DevicePtr, bytes: usize) -> Range<DevicePtr> {
    ptr..ptr + bytes as u64
}

fn heap_names(heap: Heap) -> (PointerKind, &'static str, &'static str) {
    match heap {
        Heap::Plain => (PointerKind::Plain, "cuMemAlloc", "cuMemFree"),
        Heap::Managed => (PointerKind::Managed, "cuMemAllocManaged", "cuMemFree"),
        Heap::Pinned => (PointerKind::Pinned, "cuMemHostAlloc", "cuMemFreeHost"),
    }
}

fn require(holds: bool, otherwise: &str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(otherwise.to_owned().into()) }
}

impl State {
    fn planned_failure(&mut self, call: &'static str) -> Option<u32> {
        let failure = self
            .failure
            .as_mut()
            .filter(|plan| plan.times > 0 && plan.call.is_none_or(|name| name == call))?;
        if failure.skip > 0 {
            failure.skip -= 1;
            return None;
        }
        failure.times -= 1;
        failure.hit = Some(call);
        Some(failure.code)
    }

    fn enqueue(
        &mut self,
        stream: StreamHandle,
        effect: Effect,
        allow_pageable: bool,
    ) -> Outcome<()> {
        for range in effect.reads.iter().chain(&effect.writes) {
            self.memory.check_access(range, allow_pageable)?;
        }
        let id = self.queues.id(stream)?;
        Ok(self.queues.enqueue(id, &Clock::new(), effect)?)
    }

    fn tail(&mut self, stream: StreamHandle) -> Outcome<Clock> {
        let id = self.queues.id(stream)?;
        Ok(self.queues.tail(id))
    }

    fn release_now(&mut self, range: Range<DevicePtr>) -> Outcome<()> {
        require(!self.queues.may_be_using(&range), "memory released under queued work")?;
        self.memory.release(range.start);
        Ok(())
    }
}

impl Card {
    fn call<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut State) -> Outcome<T>,
    ) -> Result<T> {
        self.health.admit(name)?;
        let mut state = self.lock();
        state.total_calls += 1;
        *state.counts.entry(name).or_default() += 1;
        if let Some(code) = state.planned_failure(name) {
            self.health.check(name, code)?;
        }
        body(&mut state).map_err(|refusal| match refusal {
            Refusal::OutOfMemory => DriverError::code(name, OUT_OF_MEMORY),
            Refusal::Violation(what) => {
                state.violations.push(format!("{name}: {what}"));
                DriverError::code(name, INVALID_VALUE)
            }
        })
    }

    fn wait(
        &self,
        name: &'static str,
        until: impl FnOnce(&mut State) -> Outcome<Clock>,
    ) -> Result<()> {
        let clock = self.call(name, until)?;
        let (mut state, waited) = (self.progress)
            .wait_timeout_while(self.lock(), DEADLOCK, |state| !state.queues.observe(&clock))
            .unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() {
            state.violations.push(format!("{name}: blocked on a stall"));
            return Err(DriverError::code(name, INVALID_VALUE));
        }
        Ok(())
    }

    fn check_granular(&self, bytes: usize) -> Outcome<()> {
        let granular = self.info.virtual_granularity.is_some_and(|unit| bytes.is_multiple_of(unit));
        require(granular, "no virtual memory, or not a multiple of its granularity")
    }
}

impl Driver for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usable(&self) -> Result<()> {
        self.health.admit("CUDA")
    }

    fn free_memory(&self) -> Result<usize> {
        self.call("cuMemGetInfo", |s| Ok(s.memory.capacity.saturating_sub(s.memory.device_bytes())))
    }

    fn synchronize(&self) -> Result<()> {
        self.wait("cuCtxSynchronize", |s| {
            require(s.capturing.is_none(), "it invalidates a graph capture")?;
            Ok(s.queues.everything())
        })
    }

    fn pointer_info(&self, ptr: DevicePtr) -> Result<PointerInfo> {
        self.call("cuPointerGetAttributes", |s| Ok(s.memory.classify(ptr, self.info.ordinal)))
    }

    fn allocate(&self, heap: Heap, bytes: usize) -> Result<DevicePtr> {
        let (kind, name, _) = heap_names(heap);
        self.call(name, |s| s.memory.allocate(kind, bytes, None))
    }

    unsafe fn free(&self, heap: Heap, ptr: DevicePtr) -> Result<()> {
        let (kind, _, name) = heap_names(heap);
        self.call(name, |s| s.release_now(s.memory.extent(ptr, kind)?))
    }

    unsafe fn prefetch(&self, ptr: DevicePtr, bytes: usize, stream: StreamHandle) -> Result<()> {
        self.call("cuMemPrefetchAsync", |s| {
            require(self.info.concurrent_managed_access, "no concurrent managed access")?;
            require(s.memory.classify(ptr, 0).kind == PointerKind::Managed, "not managed memory")?;
            s.memory.check_access(&span(ptr, bytes), false)?;
            s.prefetched.push(span(ptr, bytes));
            s.enqueue(stream, Effect::none(), false)
        })
    }

    fn pool_create(&self, release_threshold: usize) -> Result<PoolHandle> {
        self.call("cuMemPoolCreate", |s| {
            require(self.info.memory_pools, "no memory pools")?;
            Ok(s.memory.create_pool(release_threshold))
        })
    }

    unsafe fn pool_destroy(&self, pool: PoolHandle) -> Result<()> {
        self.call("cuMemPoolDestroy", |s| Ok(s.memory.destroy_pool(pool)?))
    }

    unsafe fn pool_allocate(
        &self,
        pool: PoolHandle,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<DevicePtr> {
        self.call("cuMemAllocFromPoolAsync", |s| {
            let ptr = s.memory.allocate(PointerKind::StreamOrdered, bytes, Some(pool))?;
            s.enqueue(stream, Effect { writes: vec![span(ptr, bytes)], ..Effect::none() }, false)?;
            Ok(ptr)
        })
    }

    unsafe fn pool_free(&self, ptr: DevicePtr, stream: StreamHandle) -> Result<()> {
        self.call("cuMemFreeAsync", |s| {
            let writes = vec![s.memory.extent(ptr, PointerKind::StreamOrdered)?];
            s.enqueue(stream, Effect { writes, ..Effect::none() }, false)?;
            s.memory.release(ptr);
            Ok(())
        })
    }

    unsafe fn pool_trim(&self, pool: PoolHandle) -> Result<()> {
        self.call("cuMemPoolTrimTo", |s| Ok(s.memory.trim_pool(pool)?))
    }

    unsafe fn pool_reserved(&self, pool: PoolHandle) -> Result<usize> {
        self.call("cuMemPoolGetAttribute", |s| Ok(s.memory.pool_bytes(pool)?))
    }

    fn reserve(&self, bytes: usize) -> Result<DevicePtr> {
        self.call("cuMemAddressReserve", |s| {
            self.check_granular(bytes).and_then(|()| s.memory.reserve(bytes))
        })
    }

    unsafe fn unreserve(&self, ptr: DevicePtr, bytes: usize) -> Result<()> {
        self.call("cuMemAddressFree", |s| Ok(s.memory.unreserve(ptr, bytes)?))
    }

    unsafe fn map(&self, ptr: DevicePtr, bytes: usize) -> Result<()> {
        self.call("cuMemCreate", |s| {
            self.check_granular(bytes).and_then(|()| s.memory.map(ptr, bytes))
        })
    }

    unsafe fn unmap(&self, ptr: DevicePtr, bytes: usize) -> Result<()> {
        self.call("cuMemUnmap", |s| {
            let mapping = s.memory.extent(ptr, PointerKind::Virtual)?;
            require(mapping == span(ptr, bytes), "not a whole mapping")?;
            s.release_now(mapping)
        })
    }

    fn stream_create(&self) -> Result<StreamHandle> {
        self.call("cuStreamCreate", |s| Ok(s.queues.create_stream()))
    }

    unsafe fn stream_destroy(&self, stream: StreamHandle) -> Result<()> {
        self.call("cuStreamDestroy", |s| Ok(s.queues.destroy_stream(stream)?))
    }

    unsafe fn stream_id(&self, stream: StreamHandle) -> Result<u64> {
        self.call("cuStreamGetId", |s| Ok(s.queues.id(stream)?))
    }

    unsafe fn stream_is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        self.call("cuStreamIsCapturing", |s| Ok(s.capturing == Some(s.queues.id(stream)?)))
    }

    unsafe fn stream_query(&self, stream: StreamHandle) -> Result<bool> {
        self.call("cuStreamQuery", |s| s.tail(stream).map(|tail| s.queues.observe(&tail)))
    }

    unsafe fn stream_synchronize(&self, stream: StreamHandle) -> Result<()> {
        self.wait("cuStreamSynchronize", |s| s.tail(stream))
    }

    unsafe fn stream_wait(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        self.call("cuStreamWaitEvent", |s| {
            let (id, after) = (s.queues.id(stream)?, s.queues.event(event)?.clone());
            let after = if s.ignores_waits { Clock::new() } else { after };
            Ok(s.queues.enqueue(id, &after, Effect::none())?)
        })
    }

    fn event_create(&self) -> Result<EventHandle> {
        self.call("cuEventCreate", |s| Ok(s.queues.create_event()))
    }

    unsafe fn event_destroy(&self, event: EventHandle) -> Result<()> {
        self.call("cuEventDestroy", |s| Ok(s.queues.destroy_event(event)?))
    }

    unsafe fn event_record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        self.call("cuEventRecord", |s| {
            s.enqueue(stream, Effect::none(), false)?;
            *s.queues.event(event)? = s.tail(stream)?;
            Ok(())
        })
    }

    unsafe fn event_query(&self, event: EventHandle) -> Result<bool> {
        self.call("cuEventQuery", |s| {
            let clock = s.queues.event(event)?.clone();
            Ok(s.queues.observe(&clock))
        })
    }

    unsafe fn event_synchronize(&self, event: EventHandle) -> Result<()> {
        self.wait("cuEventSynchronize", |s| Ok(s.queues.event(event)?.clone()))
    }

    unsafe fn copy(
        &self,
        dst: DevicePtr,
        src: DevicePtr,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: simulated ranges are checked before this runs; pageable ones are the caller's promise.
        let run =
            Box::new(move || unsafe { std::ptr::copy(src as *const u8, dst as *mut u8, bytes) });
        let effect = Effect { reads: vec![span(src, bytes)], writes: vec![span(dst, bytes)], run };
        self.call("cuMemcpyAsync", |s| s.enqueue(stream, effect, true))
    }

    unsafe fn fill(
        &self,
        dst: DevicePtr,
        value: u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the range is checked before this runs.
        let run = Box::new(move || unsafe { (dst as *mut u8).write_bytes(value, bytes) });
        let effect = Effect { reads: Vec::new(), writes: vec![span(dst, bytes)], run };
        self.call("cuMemsetD8Async", |s| s.enqueue(stream, effect, false))
    }

    fn load_module(&self, ptx: &CStr) -> Result<ModuleHandle> {
        drop(self.progress.wait_while(self.lock(), |state| state.stalls_compiling));
        self.call("cuModuleLoadData", |s| {
            s.modules.push(ptx.to_string_lossy().into_owned());
            Ok(ModuleHandle(s.modules.len() - 1))
        })
    }

    unsafe fn function(&self, module: ModuleHandle, name: &CStr) -> Result<FunctionHandle> {
        self.call("cuModuleGetFunction", |s| {
            let entry = Entry::parse(&s.modules[module.0], &name.to_string_lossy())
                .ok_or_else(|| format!("no entry {name:?} with one struct and launch bounds"))?;
            let own = s.kernels.iter().find(|(known, _)| *known == name).map(|(_, own)| own);
            let stand_in = (own.or(s.default_kernel.as_ref()))
                .ok_or_else(|| format!("no stand-in for {name:?}"))?;
            s.functions.push((entry, stand_in.clone()));
            Ok(FunctionHandle(s.functions.len() - 1))
        })
    }

    unsafe fn launch(
        &self,
        function: FunctionHandle,
        grid: Grid,
        params: &[u8],
        stream: StreamHandle,
    ) -> Result<()> {
        self.call("cuLaunchKernel", |s| {
            require(grid.blocks > 0 && (1..=1024).contains(&grid.threads), "an invalid grid")?;
            let (entry, stand_in) = &s.functions[function.0];
            entry.check(grid, params, &self.info)?;
            s.launched.insert(entry.name.clone());
            let effect = stand_in(params);
            s.enqueue(stream, effect, false)
        })
    }
}
