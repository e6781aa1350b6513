//! Ferrolane's buffers and estimators in a program that uses [`cust`].
//!
//! Both use the GPU's primary context. A [`SharedStream`] is one stream that both can queue work
//! on, which keeps their work in order without waiting.

// Raw handles cross between the two libraries here.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use cust::memory::{DeviceCopy, DevicePointer};
use cust::stream::StreamFlags;
use cust::sys::{self, CUcontext, CUresult};
use ferrolane::alloc::{Device, DeviceSlice, Stream, StreamHandle};
use ferrolane::{DeviceView, Element, Error, Result};

/// A cust stream that Ferrolane also knows. It lives as long as any buffer that was made on it.
#[derive(Clone, Debug)]
pub struct SharedStream {
    theirs: Arc<cust::stream::Stream>,
    ours: Stream,
    /// The address of the GPU's primary context.
    context: usize,
}

fn check(call: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Invalid(format!("cust's {call} failed with {status:?}"))),
    }
}

/// The primary context of `device`, which keeps it alive, if that is this thread's current one.
fn current_primary_context(device: &Device) -> Result<CUcontext> {
    let ordinal = device.info().ordinal;
    let (mut gpu, mut primary, mut current) = (0, null_mut(), null_mut());
    // SAFETY: each call writes one live local, and the release undoes the retain.
    unsafe {
        check("cuDeviceGet", sys::cuDeviceGet(&mut gpu, ordinal as i32))?;
        check("cuDevicePrimaryCtxRetain", sys::cuDevicePrimaryCtxRetain(&mut primary, gpu))?;
        check("cuDevicePrimaryCtxRelease", sys::cuDevicePrimaryCtxRelease_v2(gpu))?;
        check("cuCtxGetCurrent", sys::cuCtxGetCurrent(&mut current))?;
    }
    if current != primary {
        return Err(Error::Invalid(format!(
            "cust's current context is not the primary context of GPU {ordinal}; make that current \
             with `cust::context::Context::new`, and use no `legacy` context"
        )));
    }
    Ok(primary)
}

/// The context that allocated `ptr`, if the driver names one. A pool's memory has none.
fn context_of(ptr: u64) -> Option<CUcontext> {
    let mut attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
    let mut context: CUcontext = null_mut();
    let mut slot = (&raw mut context).cast();
    // SAFETY: the one attribute has a live local of the type that CUDA writes.
    let status = unsafe { sys::cuPointerGetAttributes(1, &mut attribute, &mut slot, ptr) };
    (status == CUresult::CUDA_SUCCESS && !context.is_null()).then_some(context)
}

impl SharedStream {
    /// Makes a stream on `device`, whose primary context must be current.
    pub fn new(device: &Device) -> Result<Self> {
        let invalid = |error| Error::Invalid(format!("cust could not make a stream: {error}"));
        let context = current_primary_context(device)? as usize;
        let theirs =
            Arc::new(cust::stream::Stream::new(StreamFlags::NON_BLOCKING, None).map_err(invalid)?);
        // SAFETY: the stream was made in the primary context, and lives as long as the clone.
        let ours = unsafe {
            Stream::adopt(device, StreamHandle(theirs.as_inner() as usize), theirs.clone())
        }?;
        Ok(Self { theirs, ours, context })
    }

    /// The stream for cust's launches and copies.
    pub fn cust(&self) -> &cust::stream::Stream {
        &self.theirs
    }

    /// The stream for Ferrolane's buffers.
    pub fn ferrolane(&self) -> &Stream {
        &self.ours
    }

    /// One of our buffers as a kernel argument for launches on this stream. The buffer is not
    /// reused or freed ahead of them.
    pub fn pointer<T: bytemuck::Pod + DeviceCopy>(
        &self,
        slice: DeviceSlice<'_, T>,
    ) -> Result<DevicePointer<T>> {
        Ok(DevicePointer::from_raw(slice.use_on(&self.ours)?))
    }

    /// A cust buffer as a row-major matrix of `(rows, columns)` to predict on. It belongs to the
    /// primary context, and writes to it have been queued on this stream, or have finished.
    pub fn view<'a, X: Element + DeviceCopy>(
        &self,
        data: &'a cust::memory::DeviceSlice<X>,
        (rows, columns): (usize, usize),
    ) -> Result<DeviceView<'a, X>> {
        if rows.checked_mul(columns) != Some(data.len()) {
            return Err(Error::Invalid(format!(
                "{} elements do not make a matrix of {rows} x {columns}",
                data.len()
            )));
        }
        let owner = context_of(data.as_device_ptr().as_raw());
        if owner.is_some_and(|owner| owner as usize != self.context) {
            return Err(Error::Invalid(format!(
                "the buffer was not allocated in the primary context of GPU {}",
                self.ours.device().info().ordinal
            )));
        }
        // SAFETY: the matrix is exactly the slice, which is borrowed for `'a`.
        Ok(unsafe {
            DeviceView::from_raw(
                data.as_device_ptr().as_raw(),
                (rows, columns),
                (columns as isize, 1),
                &self.ours,
            )
        })
    }
}
