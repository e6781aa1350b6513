//! Allocation on other libraries' streams, and the C functions of PyTorch's pluggable allocator.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock};

use ferrolane::alloc::{DeviceBuffer, DevicePtr, Stream, StreamHandle, lock};
use ferrolane::{Device, Result};
use ferrolane_driver::process::ForkLocal;
use rustc_hash::FxHashMap;

use crate::settings;

/// PyTorch's blocks, by address.
static BLOCKS: ForkLocal<Mutex<FxHashMap<DevicePtr, Arc<DeviceBuffer<u8>>>>> = ForkLocal::new();

/// The caller keeps the stream alive for as long as the buffer.
pub fn allocate_on(bytes: usize, ordinal: u32, stream: usize) -> Result<DeviceBuffer<u8>> {
    let allocator = settings::base()?.with_device(Device::Gpu(ordinal)).start_gpu()?;
    // SAFETY: the CuPy hook holds its stream, and PyTorch never destroys one.
    let stream = unsafe { Stream::borrow(allocator.device(), StreamHandle(stream)) }?;
    Ok(allocator.buffer(bytes, &stream)?)
}

/// `c10::detail::torchCheckFail(function, file, line, message)`, which throws.
type Throw = unsafe extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char);

static THROW: OnceLock<Throw> = OnceLock::new();

/// PyTorch does not check for a null block, so a failure has to be thrown as its own exception.
#[unsafe(no_mangle)]
pub extern "C" fn ferrolane_torch_throw_with(throw: Throw) {
    _ = THROW.set(throw);
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn ferrolane_torch_allocate(
    bytes: usize,
    ordinal: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    match allocate_on(bytes, ordinal as u32, stream as usize) {
        Ok(buffer) => {
            let ptr = buffer.ptr();
            if !buffer.is_empty() {
                lock(BLOCKS.get()).insert(ptr, buffer.into());
            }
            ptr as _
        }
        Err(error) => {
            let message = CString::new(format!("ferrolane: {error}")).unwrap_or_default();
            if let Some(throw) = THROW.get() {
                // SAFETY: the strings outlive the call, and this function may unwind.
                unsafe { throw(c"allocate".as_ptr(), c"ferrolane".as_ptr(), 0, message.as_ptr()) };
            }
            std::ptr::null_mut()
        }
    }
}

/// Frees on the stream that the block was made on.
#[unsafe(no_mangle)]
pub extern "C" fn ferrolane_torch_free(
    ptr: *mut c_void,
    _bytes: usize,
    _ordinal: c_int,
    _stream: *mut c_void,
) {
    let block = lock(BLOCKS.get()).remove(&(ptr as DevicePtr));
    drop(block);
}

/// `Tensor.record_stream`.
#[unsafe(no_mangle)]
pub extern "C" fn ferrolane_torch_record_stream(ptr: *mut c_void, stream: *mut c_void) {
    let Some(block) = lock(BLOCKS.get()).get(&(ptr as DevicePtr)).cloned() else { return };
    // SAFETY: PyTorch never destroys a stream.
    let stream = unsafe { Stream::borrow(block.stream().device(), StreamHandle(stream as usize)) };
    if let Err(error) =
        stream.map_err(Into::into).and_then(|stream| block.as_slice().use_on(&stream))
    {
        tracing::warn!(
            "a tensor's memory is leaked, since its second stream cannot be followed: {error}"
        );
        std::mem::forget(block);
    }
}
