//! [`Driver`] on the installed NVIDIA driver.

mod api;
mod open;

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::*;

#[cfg(feature = "simulator")]
pub use open::open_as;
pub use open::{known_absence, open, ordinal_of};

use crate::driver::{Driver, Result};
use crate::error::release;
use crate::health::Health;
use crate::types::*;

const NOT_READY: u32 = 600;
/// The legacy stream was named while a stream that synchronises with it is being captured.
const CAPTURE_IMPLICIT: u32 = 906;

#[derive(Debug)]
struct Cuda {
    api: api::Api,
    card: CUdevice,
    context: usize,
    info: DeviceInfo,
    health: Health,
}

/// Makes one checked call with our context current.
macro_rules! call {
    ($cuda:ident.$name:ident($($arg:expr),*)) => {{
        const CALL: &str = without_version(stringify!($name));
        // SAFETY: out-parameters are live locals; handles and addresses fall under `Driver`'s contract.
        let code = $cuda.in_context(CALL, || unsafe { ($cuda.api.$name)($($arg),*) });
        code.and_then(|code| $cuda.health.check(CALL, code))
    }};
}

const fn without_version(name: &'static str) -> &'static str {
    match name.as_bytes() {
        [.., b'_', b'v', _] => name.split_at(name.len() - 3).0,
        _ => name,
    }
}

/// Reads the answer of a query, for which "not ready" is no error.
fn is_ready(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.cause == crate::Cause::Code(NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

/// The location's fields differ between cudarc's CUDA versions; its layout does not.
fn location(card: CUdevice) -> CUmemLocation {
    let words = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, card];
    // SAFETY: a `CUmemLocation` is a valid location type followed by an integer.
    unsafe { std::mem::transmute::<[i32; 2], CUmemLocation>(words) }
}

fn allocation_properties(card: CUdevice) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(card),
        // SAFETY: zero is a valid value of every field, and the default that CUDA asks for.
        ..unsafe { std::mem::zeroed() }
    }
}

impl Cuda {
    /// Runs `call` with our context current and in relaxed capture mode, then restores the thread's own.
    #[inline]
    fn in_context(&self, name: &'static str, call: impl FnOnce() -> u32) -> Result<u32> {
        self.health.admit(name)?;
        let (ours, mut current) = (self.context as CUcontext, null_mut());
        // SAFETY: the context is retained for good, and `current` is a live local.
        unsafe {
            self.health.check("cuCtxGetCurrent", (self.api.cuCtxGetCurrent)(&mut current))?;
            if current == ours {
                return Ok(self.api.relaxed(call));
            }
            self.health.check("cuCtxPushCurrent", (self.api.cuCtxPushCurrent_v2)(ours))?;
            let code = self.api.relaxed(call);
            (self.api.cuCtxPopCurrent_v2)(&mut current);
            Ok(code)
        }
    }

    /// The mapping that holds `ptr`, if it is virtual memory.
    fn mapping_of(&self, ptr: DevicePtr) -> Result<Option<std::ops::Range<DevicePtr>>> {
        let (mut handle, mut start, mut bytes) = (0, 0, 0);
        match call!(self.cuMemRetainAllocationHandle(&mut handle, ptr as _)) {
            Ok(()) => call!(self.cuMemRelease(handle))?,
            Err(error) if error.is_permanent() => return Err(error),
            Err(_) => return Ok(None),
        }
        call!(self.cuMemGetAddressRange_v2(&mut start, &mut bytes, ptr))?;
        Ok(Some(start..start + bytes as u64))
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usable(&self) -> Result<()> {
        self.health.admit("CUDA")
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        call!(self.cuMemGetInfo_v2(&mut free, &mut total)).map(|()| free)
    }

    fn synchronize(&self) -> Result<()> {
        call!(self.cuCtxSynchronize())
    }

    fn pointer_info(&self, ptr: DevicePtr) -> Result<PointerInfo> {
        use CUpointer_attribute::*;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        // Each value is at most 8 bytes, and CUDA runs on little-endian machines only.
        let mut values = [0_u64; 7];
        let mut slots = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        call!(self.cuPointerGetAttributes(7, attributes.as_mut_ptr(), slots.as_mut_ptr(), ptr))?;
        let [managed, memory_type, context, pool, ordinal, start, bytes] = values;
        let mut extent = start..start + bytes;
        let kind = if managed != 0 {
            PointerKind::Managed
        } else if memory_type == 0 {
            return Ok(PointerInfo::PAGEABLE);
        } else if memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u64 {
            PointerKind::Pinned
        } else if pool != 0 {
            PointerKind::StreamOrdered
        } else if context != 0 {
            PointerKind::Plain
        } else if let Some(mapping) = self.mapping_of(ptr)? {
            extent = mapping;
            PointerKind::Virtual
        } else {
            return Ok(PointerInfo::PAGEABLE);
        };
        Ok(PointerInfo { kind, device: Some(ordinal as u32), extent })
    }

    fn allocate(&self, heap: Heap, bytes: usize) -> Result<DevicePtr> {
        const ATTACH_GLOBAL: u32 = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        const ON_EVERY_CARD: u32 = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        let mut ptr: DevicePtr = 0;
        match heap {
            Heap::Plain => call!(self.cuMemAlloc_v2(&mut ptr, bytes)),
            Heap::Managed => call!(self.cuMemAllocManaged(&mut ptr, bytes, ATTACH_GLOBAL)),
            Heap::Pinned => call!(self.cuMemHostAlloc((&raw mut ptr).cast(), bytes, ON_EVERY_CARD)),
        }?;
        Ok(ptr)
    }

    unsafe fn free(&self, heap: Heap, ptr: DevicePtr) -> Result<()> {
        match heap {
            Heap::Plain | Heap::Managed => call!(self.cuMemFree_v2(ptr)),
            Heap::Pinned => call!(self.cuMemFreeHost(ptr as _)),
        }
    }

    unsafe fn prefetch(&self, ptr: DevicePtr, bytes: usize, stream: StreamHandle) -> Result<()> {
        call!(self.cuMemPrefetchAsync(ptr, bytes, self.card, stream.0 as _))
    }

    fn pool_create(&self, release_threshold: usize) -> Result<PoolHandle> {
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(self.card),
            // SAFETY: zero is a valid value of every field, and the default that CUDA asks for.
            ..unsafe { std::mem::zeroed() }
        };
        let (mut pool, mut threshold) = (null_mut(), release_threshold as u64);
        let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        call!(self.cuMemPoolCreate(&mut pool, &properties))?;
        call!(self.cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()))
            .inspect_err(|_| _ = release("a pool", || call!(self.cuMemPoolDestroy(pool))))?;
        Ok(PoolHandle(pool as usize))
    }

    unsafe fn pool_destroy(&self, pool: PoolHandle) -> Result<()> {
        call!(self.cuMemPoolDestroy(pool.0 as _))
    }

    unsafe fn pool_allocate(
        &self,
        pool: PoolHandle,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<DevicePtr> {
        let mut ptr = 0;
        call!(self.cuMemAllocFromPoolAsync(&mut ptr, bytes, pool.0 as _, stream.0 as _))
            .map(|()| ptr)
    }

    unsafe fn pool_free(&self, ptr: DevicePtr, stream: StreamHandle) -> Result<()> {
        call!(self.cuMemFreeAsync(ptr, stream.0 as _))
    }

    unsafe fn pool_trim(&self, pool: PoolHandle) -> Result<()> {
        call!(self.cuMemPoolTrimTo(pool.0 as _, 0))
    }

    unsafe fn pool_reserved(&self, pool: PoolHandle) -> Result<usize> {
        let (attribute, mut bytes) =
            (CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0_u64);
        call!(self.cuMemPoolGetAttribute(pool.0 as _, attribute, (&raw mut bytes).cast()))?;
        Ok(bytes as usize)
    }

    fn reserve(&self, bytes: usize) -> Result<DevicePtr> {
        let mut ptr = 0;
        call!(self.cuMemAddressReserve(&mut ptr, bytes, 0, 0, 0)).map(|()| ptr)
    }

    unsafe fn unreserve(&self, ptr: DevicePtr, bytes: usize) -> Result<()> {
        call!(self.cuMemAddressFree(ptr, bytes))
    }

    unsafe fn map(&self, ptr: DevicePtr, bytes: usize) -> Result<()> {
        let mut handle = 0;
        call!(self.cuMemCreate(&mut handle, bytes, &allocation_properties(self.card), 0))?;
        let mapped = call!(self.cuMemMap(ptr, bytes, 0, handle, 0));
        // The mapping now holds the memory's only reference, so unmapping frees it.
        release("mapped memory", || call!(self.cuMemRelease(handle)));
        mapped?;
        let access = CUmemAccessDesc {
            location: location(self.card),
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        call!(self.cuMemSetAccess(ptr, bytes, &access, 1))
            .inspect_err(|_| _ = release("mapped memory", || call!(self.cuMemUnmap(ptr, bytes))))
    }

    unsafe fn unmap(&self, ptr: DevicePtr, bytes: usize) -> Result<()> {
        call!(self.cuMemUnmap(ptr, bytes))
    }

    fn stream_create(&self) -> Result<StreamHandle> {
        let mut stream = null_mut();
        call!(self.cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(StreamHandle(stream as usize))
    }

    unsafe fn stream_destroy(&self, stream: StreamHandle) -> Result<()> {
        call!(self.cuStreamDestroy_v2(stream.0 as _))
    }

    unsafe fn stream_id(&self, stream: StreamHandle) -> Result<u64> {
        let mut id = 0;
        call!(self.cuStreamGetId(stream.0 as _, &mut id)).map(|()| id)
    }

    unsafe fn stream_is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        let mut status = 0_u32;
        match call!(self.cuStreamIsCapturing(stream.0 as _, (&raw mut status).cast())) {
            Err(error) if error.cause == crate::Cause::Code(CAPTURE_IMPLICIT) => Ok(true),
            other => other.map(|()| status != 0),
        }
    }

    unsafe fn stream_query(&self, stream: StreamHandle) -> Result<bool> {
        is_ready(call!(self.cuStreamQuery(stream.0 as _)))
    }

    unsafe fn stream_synchronize(&self, stream: StreamHandle) -> Result<()> {
        call!(self.cuStreamSynchronize(stream.0 as _))
    }

    unsafe fn stream_wait(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        call!(self.cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn event_create(&self) -> Result<EventHandle> {
        let mut event = null_mut();
        call!(self.cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(EventHandle(event as usize))
    }

    unsafe fn event_destroy(&self, event: EventHandle) -> Result<()> {
        call!(self.cuEventDestroy_v2(event.0 as _))
    }

    unsafe fn event_record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        call!(self.cuEventRecord(event.0 as _, stream.0 as _))
    }

    unsafe fn event_query(&self, event: EventHandle) -> Result<bool> {
        is_ready(call!(self.cuEventQuery(event.0 as _)))
    }

    unsafe fn event_synchronize(&self, event: EventHandle) -> Result<()> {
        call!(self.cuEventSynchronize(event.0 as _))
    }

    unsafe fn copy(
        &self,
        dst: DevicePtr,
        src: DevicePtr,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        call!(self.cuMemcpyAsync(dst, src, bytes, stream.0 as _))
    }

    unsafe fn fill(
        &self,
        dst: DevicePtr,
        value: u8,
        bytes: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        call!(self.cuMemsetD8Async(dst, value, bytes, stream.0 as _))
    }

    fn load_module(&self, ptx: &CStr) -> Result<ModuleHandle> {
        // The linker compiles on several threads at once, where `cuModuleLoadData` holds a lock. But
        // its code for the instructions of a single architecture, such as `wgmma`, is a fifth slower.
        let target =
            ptx.to_bytes().split(|&byte| byte == b'\n').find(|line| line.starts_with(b".target"));
        if target.is_some_and(|target| target.ends_with(b"a")) {
            let mut module = null_mut();
            call!(self.cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            return Ok(ModuleHandle(module as usize));
        }
        let (mut linker, mut image, mut module) = (null_mut(), null_mut(), null_mut());
        call!(self.cuLinkCreate_v2(0, null_mut(), null_mut(), &mut linker))?;
        let (kind, text) = (CUjitInputType::CU_JIT_INPUT_PTX, ptx.as_ptr().cast_mut().cast());
        let (bytes, name, none) = (ptx.count_bytes() + 1, c"ferrolane".as_ptr(), null_mut());
        let loaded =
            call!(self.cuLinkAddData_v2(linker, kind, text, bytes, name, 0, none, null_mut()))
                .and_then(|()| call!(self.cuLinkComplete(linker, &mut image, &mut 0)))
                .and_then(|()| call!(self.cuModuleLoadData(&mut module, image)));
        let destroyed = call!(self.cuLinkDestroy(linker));
        loaded.and(destroyed).map(|()| ModuleHandle(module as usize))
    }

    unsafe fn function(&self, module: ModuleHandle, name: &CStr) -> Result<FunctionHandle> {
        let mut function = null_mut();
        call!(self.cuModuleGetFunction(&mut function, module.0 as _, name.as_ptr()))?;
        Ok(FunctionHandle(function as usize))
    }

    unsafe fn launch(
        &self,
        function: FunctionHandle,
        grid: Grid,
        params: &[u8],
        stream: StreamHandle,
    ) -> Result<()> {
        let mut arguments = [params.as_ptr().cast_mut().cast::<c_void>()];
        let (function, stream, arguments) =
            (function.0 as _, stream.0 as _, arguments.as_mut_ptr());
        if grid.shared_bytes > 48 << 10 {
            // Always the GPU's most, so that threads with different needs do not undo each other.
            let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(self.cuFuncSetAttribute(function, most, self.info.max_shared_memory as i32))?;
        }
        call!(self.cuLaunchKernel(
            function,
            grid.blocks,
            1,
            1,
            grid.threads,
            1,
            1,
            grid.shared_bytes,
            stream,
            arguments,
            null_mut()
        ))
    }
}
