//! One chunk's trip: fill, copy in, compute, copy out, deliver.

use ferrolane_alloc::{AllocError, DeviceBuffer, DevicePtr, PinnedBuffer, Stream};
use ferrolane_driver::release;
use ferrolane_kernels::cuda::{
    DeviceMatrix, Launch, NON_FINITE_BYTES, ScratchMemory, read_non_finite,
};
use ferrolane_kernels::{HostMatrix, Order, Output, TABLES};

use super::Result;
use super::layout::{Layout, Path};
use crate::engine::Engine;
use crate::exec::queue::{Claim, Queue};

/// Pinned blocks are at least this large, so that small calls of all sizes share one.
const SMALLEST_PIN: usize = 64 << 10;

/// A stream and its buffers. Dropping it waits for the stream, and gives unfinished rows back.
pub struct Slot<'a> {
    engine: &'a Engine,
    queue: &'a Queue<'a>,
    layout: Layout,
    host: Host,
    /// The buffers of the [`Layout`], and then the op's scratch memory.
    device: DeviceBuffer<u8>,
    scratch_rows: usize,
    pending: Option<Claim>,
}

enum Host {
    Pinned(PinnedBuffer<u8>),
    /// In words, to align the results.
    Pageable(Vec<u64>),
}

impl Host {
    /// The bytes, once `stream` is done with them.
    fn bytes(&mut self, stream: Option<&Stream>) -> Result<&mut [u8]> {
        match self {
            Self::Pinned(buffer) => buffer.host(),
            Self::Pageable(words) => {
                stream.map_or(Ok(()), Stream::synchronize)?;
                Ok(bytemuck::cast_slice_mut(words))
            }
        }
    }

    fn use_on(&mut self, stream: &Stream) -> DevicePtr {
        match self {
            Self::Pinned(buffer) => buffer.use_on(stream),
            Self::Pageable(words) => words.as_mut_ptr() as DevicePtr,
        }
    }
}

impl<'a> Slot<'a> {
    pub fn new(engine: &'a Engine, queue: &'a Queue<'a>, layout: Layout) -> Result<Self> {
        let bytes = layout.host_bytes();
        let host = if layout.pinned {
            Host::Pinned(engine.allocator.pinned().buffer(bytes.max(SMALLEST_PIN))?)
        } else {
            let words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(8));
            Host::Pageable(
                words.map_err(|()| AllocError::TooLarge { len: bytes, element_bytes: 1 })?,
            )
        };
        let scratch_bytes = |rows| queue.op.scratch_bytes(rows, engine.gpu());
        let scratch_rows = layout.scratch_rows(scratch_bytes);
        let stream = engine.take_stream()?;
        let device = engine
            .allocator
            .buffer(layout.scratch_at() + scratch_bytes(scratch_rows), &stream)
            .inspect_err(|_| engine.keep_stream(&stream))?;
        Ok(Self { engine, queue, layout, host, device, scratch_rows, pending: None })
    }

    /// Queues the claimed rows of `x`. The slot must be drained, and `x` must outlive it.
    pub fn submit(
        &mut self,
        claim: Claim,
        x: &HostMatrix<'a>,
        tables: [DevicePtr; TABLES],
    ) -> Result<()> {
        let (layout, op, x) = (self.layout, self.queue.op, x.slice(claim.rows()));
        let on_gpu = self.queue.place_on_gpu(&claim);
        assert!(self.pending.replace(claim).is_none() && x.rows() <= layout.rows);
        let (stream, precision) = (self.device.stream(), op.precision());
        let (input_bytes, output_bytes) =
            (x.rows() * layout.input_row, x.rows() * layout.output_row);

        let direct = x.as_packed_rows(precision).filter(|_| layout.path == Path::Direct);
        let order = if direct.is_some() { Order::RowMajor } else { x.order() };
        let bytes = self.host.bytes(None)?;
        bytes[..NON_FINITE_BYTES].fill(0);
        if direct.is_none() {
            x.pack(precision, order, Output::new(&mut bytes[layout.input_at()..][..input_bytes]));
        }

        let (host, gpu) = (self.host.use_on(stream), self.device.ptr());
        let (input_at, output_at) = (layout.input_at() as u64, Layout::OUTPUT_AT as u64);
        let on_host_if = |mapped: bool| if mapped { host } else { gpu };
        let (row_stride, col_stride) =
            if order == Order::RowMajor { (x.cols() as isize, 1) } else { (1, x.rows() as isize) };
        let ptr = on_host_if(layout.path == Path::Mapped) + input_at;
        let matrix = DeviceMatrix {
            ptr,
            dtype: precision.dtype(),
            rows: x.rows(),
            cols: x.cols(),
            row_stride,
            col_stride,
        };
        let launch = Launch {
            stream,
            x: matrix,
            tables,
            out: on_gpu.unwrap_or(on_host_if(layout.mapped_output) + output_at),
            found: on_host_if(layout.pinned),
            scratch: ScratchMemory {
                ptr: gpu + layout.scratch_at() as u64,
                rows: self.scratch_rows,
            },
        };
        let (driver, handle) = (stream.device(), stream.handle());
        // SAFETY: `Layout` sized both buffers for these offsets, and the slot waits for the stream
        // before it, the input or the tables go.
        unsafe {
            if !layout.pinned {
                driver.fill(gpu, 0, Layout::OUTPUT_AT, handle)?;
            }
            let from = direct.map_or(host + input_at, |bytes| bytes.as_ptr() as DevicePtr);
            if let Some(place) = on_gpu.filter(|_| order == Order::RowMajor || x.cols() == 1) {
                driver.copy(place, from, input_bytes, handle)?;
            } else {
                if layout.path != Path::Mapped {
                    driver.copy(ptr, from, input_bytes, handle)?;
                }
                ferrolane_kernels::launch(op, &launch)?;
            }
            if !layout.pinned {
                driver.copy(host, gpu, Layout::OUTPUT_AT + output_bytes, handle)?;
            } else if !layout.mapped_output {
                driver.copy(host + output_at, launch.out, output_bytes, handle)?;
            }
        }
        Ok(())
    }

    /// Waits for the queued rows of `x`, if any, and delivers their results.
    pub fn drain(&mut self, x: &HostMatrix<'_>) -> Result<()> {
        let Some(rows) = self.pending.as_ref().map(Claim::rows) else {
            return Ok(());
        };
        let bytes = self.host.bytes(Some(self.device.stream()))?;
        let found = read_non_finite(bytes);
        let results = &mut bytes[Layout::OUTPUT_AT..][..rows.len() * self.layout.output_row];
        self.queue.op.amend(&x.slice(rows), results);
        if let Some(claim) = self.pending.take() {
            self.queue.deliver(claim, results, found);
        }
        Ok(())
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if let Some(claim) = self.pending.take() {
            if !release("a staging buffer", || self.device.stream().synchronize()) {
                std::mem::forget(std::mem::replace(&mut self.host, Host::Pageable(Vec::new())));
            }
            self.queue.give_back(claim);
        }
        self.engine.keep_stream(self.device.stream());
    }
}
