//! Ferrolane's buffers and estimators in a program that uses [`cust`].
//!
//! Both use the card's primary context. A [`SharedStream`] is one stream that both can queue work
//! on, which keeps their work in order without waiting.

// Raw handles cross between the two libraries here.
#![allow(unsafe_code)]

use std::sync::Arc;

use cust::memory::{DeviceCopy, DevicePointer};
use cust::stream::StreamFlags;
use ferrolane::alloc::{Device, DeviceSlice, Stream, StreamHandle};
use ferrolane::{DeviceView, Element, Error, Result};

/// A cust stream that Ferrolane also knows. It lives as long as any buffer that was made on it.
#[derive(Clone, Debug)]
pub struct SharedStream {
    theirs: Arc<cust::stream::Stream>,
    ours: Stream,
}

impl SharedStream {
    /// Makes a stream on `device`, whose cust context must be current.
    pub fn new(device: &Device) -> Result<Self> {
        let invalid = |error| Error::Invalid(format!("cust could not make a stream: {error}"));
        let current = cust::context::CurrentContext::get_device().map_err(invalid)?;
        if current != cust::device::Device::get_device(device.info().ordinal).map_err(invalid)? {
            return Err(Error::Invalid(format!(
                "cust's current context is not that of GPU {}",
                device.info().ordinal
            )));
        }
        let theirs =
            Arc::new(cust::stream::Stream::new(StreamFlags::NON_BLOCKING, None).map_err(invalid)?);
        // SAFETY: cust's contexts are primary ones, and the stream lives as long as the clone.
        let ours = unsafe {
            Stream::adopt(device, StreamHandle(theirs.as_inner() as usize), theirs.clone())
        }?;
        Ok(Self { theirs, ours })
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

    /// A cust buffer as a row-major matrix of `(rows, columns)` to predict on. Writes to it must
    /// have been queued on this stream, or have finished.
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
