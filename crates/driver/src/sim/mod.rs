//! A [`Driver`](crate::Driver) in host memory, for tests.
//!
//! Streams are queues that a test can stall, any call can be made to fail, calls are counted, and
//! what CUDA forbids is refused and noted as a violation. Each launch is checked against what the
//! kernel's PTX declares, and then runs a stand-in that the test registers. So it says nothing about
//! a kernel's results, nor about speed.

mod calls;
mod memory;
mod ptx;
mod queues;

use std::collections::{BTreeSet, HashMap};
use std::ffi::CStr;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::health::Health;
use crate::{Device, DeviceInfo, DevicePtr, Stream};

/// What one launch of a stand-in kernel touches and does.
pub struct Effect {
    /// Addresses that it reads.
    pub reads: Vec<Range<DevicePtr>>,
    /// Addresses that it writes.
    pub writes: Vec<Range<DevicePtr>>,
    /// Runs when the stream reaches it. Simulated addresses are real host addresses.
    pub run: Box<dyn FnOnce() + Send>,
}

type StandIn = Arc<dyn Fn(&[u8]) -> Effect + Send + Sync>;

/// The test's side of a simulated GPU.
#[derive(Clone)]
pub struct Simulator {
    card: Arc<Card>,
    device: Device,
}

struct Card {
    info: DeviceInfo,
    health: Health,
    state: Mutex<State>,
    progress: Condvar,
}

#[derive(Default)]
struct State {
    memory: memory::Memory,
    queues: queues::Queues,
    kernels: Vec<(&'static CStr, StandIn)>,
    default_kernel: Option<StandIn>,
    /// The PTX of each module, by its handle.
    modules: Vec<String>,
    /// Each function, by its handle.
    functions: Vec<(ptx::Entry, StandIn)>,
    launched: BTreeSet<String>,
    counts: HashMap<&'static str, usize>,
    total_calls: usize,
    failure: Option<Failure>,
    prefetched: Vec<Range<DevicePtr>>,
    violations: Vec<String>,
    ignores_waits: bool,
    stalls_compiling: bool,
    /// The id of the stream on which a graph is being captured.
    capturing: Option<u64>,
}

struct Failure {
    /// Only calls of this name count; all do if `None`.
    call: Option<&'static str>,
    skip: usize,
    times: usize,
    code: u32,
    hit: Option<&'static str>,
}

/// Holds a stream's queue until it is dropped.
#[must_use]
pub struct Stall {
    card: Arc<Card>,
    stream: u64,
}

impl Simulator {
    /// A modern GPU with 16 GiB.
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    /// A GPU whose properties `edit` has changed.
    pub fn with(edit: impl FnOnce(&mut DeviceInfo)) -> Self {
        let mut info = DeviceInfo {
            ordinal: 0,
            name: "simulated GPU".into(),
            capability: (9, 0),
            driver_version: (12, 0),
            multiprocessors: 132,
            clock_khz: 1_980_000,
            total_memory: 16 << 30,
            max_shared_memory: 227 << 10,
            concurrent_managed_access: true,
            memory_pools: true,
            virtual_granularity: Some(2 << 20),
        };
        edit(&mut info);
        let mut state = State::default();
        state.memory.capacity = info.total_memory;
        let card = Arc::new(Card {
            info,
            health: Health::new(),
            state: Mutex::new(state),
            progress: Condvar::new(),
        });
        Self { device: Device::new(card.clone()), card }
    }

    /// The GPU, as the code under test sees it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Gives launches of the kernel `name` an effect, computed from their parameter bytes.
    pub fn register_kernel(
        &self,
        name: &'static CStr,
        stand_in: impl Fn(&[u8]) -> Effect + Send + Sync + 'static,
    ) {
        self.card.lock().kernels.push((name, Arc::new(stand_in)));
    }

    /// The same for every kernel that has no stand-in under its name.
    pub fn register_default_kernel(
        &self,
        stand_in: impl Fn(&[u8]) -> Effect + Send + Sync + 'static,
    ) {
        self.card.lock().default_kernel = Some(Arc::new(stand_in));
    }

    /// The names of the kernels that have been launched.
    pub fn launched_kernels(&self) -> BTreeSet<String> {
        self.card.lock().launched.clone()
    }

    /// Keeps work queued on `stream` from running. The stream counts as busy meanwhile.
    pub fn stall(&self, stream: &Stream) -> Stall {
        self.card.lock().queues.stall(stream.id());
        Stall { card: self.card.clone(), stream: stream.id() }
    }

    /// Keeps modules from being loaded, or lets them be again.
    pub fn stall_compiling(&self, stalls: bool) {
        self.card.lock().stalls_compiling = stalls;
        self.card.progress.notify_all();
    }

    /// Runs `action` while a graph is captured on `stream`, which forbids a wait for the whole context.
    pub fn while_capturing(&self, stream: &Stream, action: impl FnOnce()) {
        self.card.lock().capturing = Some(stream.id());
        action();
        self.card.lock().capturing = None;
    }

    /// Lets `skip` calls pass, then fails one with `code`.
    pub fn fail_call(&self, skip: usize, code: u32) {
        self.card.lock().failure = Some(Failure { call: None, skip, times: 1, code, hit: None });
    }

    /// Lets `skip` calls of the function `call` pass, then fails the next `times` with `code`.
    pub fn fail_named(&self, call: &'static str, skip: usize, times: usize, code: u32) {
        self.card.lock().failure = Some(Failure { call: Some(call), skip, times, code, hit: None });
    }

    /// Ends the planned failure, and names the call that it hit, if any.
    pub fn stop_failing(&self) -> Option<&'static str> {
        self.card.lock().failure.take().and_then(|failure| failure.hit)
    }

    /// Makes waits for events do nothing, to show that a test would notice a missing one.
    pub fn ignore_waits(&self) {
        self.card.lock().ignores_waits = true;
    }

    /// Changes how much memory the GPU can give, as another process would.
    pub fn set_capacity(&self, bytes: usize) {
        self.card.lock().memory.capacity = bytes;
    }

    /// Makes the allocation at `ptr` belong to another GPU.
    pub fn move_to_card(&self, ptr: DevicePtr, ordinal: u32) {
        self.card.lock().memory.set_owner(ptr, ordinal);
    }

    /// Calls of the CUDA function `call` so far.
    pub fn count(&self, call: &str) -> usize {
        self.card.lock().counts.get(call).copied().unwrap_or(0)
    }

    /// Calls of any function so far.
    pub fn total_calls(&self) -> usize {
        self.card.lock().total_calls
    }

    /// Calls so far that take memory from the driver.
    pub fn allocations(&self) -> usize {
        let calls = ["cuMemAlloc", "cuMemAllocManaged", "cuMemHostAlloc", "cuMemCreate"];
        calls.iter().map(|call| self.count(call)).sum()
    }

    /// Bytes of device memory now held.
    pub fn device_bytes(&self) -> usize {
        self.card.lock().memory.device_bytes()
    }

    /// The most device memory ever held.
    pub fn peak_device_bytes(&self) -> usize {
        self.card.lock().memory.peak
    }

    /// Bytes of pinned memory now held.
    pub fn pinned_bytes(&self) -> usize {
        self.card.lock().memory.pinned_bytes()
    }

    /// Every range prefetched since the last call of this method.
    pub fn take_prefetched(&self) -> Vec<Range<DevicePtr>> {
        std::mem::take(&mut self.card.lock().prefetched)
    }

    /// Everything done since the last call of this method that CUDA forbids.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.card.lock().violations)
    }

    /// Describes each allocation, reservation, pool, stream and event that is still live.
    pub fn leaks(&self) -> Vec<String> {
        let state = self.card.lock();
        state.memory.leaks().chain(state.queues.leaks()).collect()
    }

    /// Panics on any violation or leak.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.take_violations(), [""; 0], "the simulator saw violations");
        assert_eq!(self.leaks(), [""; 0], "the simulator saw leaks");
    }
}

impl Default for Simulator {
    fn default() -> Self {
        Self::new()
    }
}

impl Card {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.info.name)
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.card.lock().queues.release(self.stream);
        self.card.progress.notify_all();
    }
}
