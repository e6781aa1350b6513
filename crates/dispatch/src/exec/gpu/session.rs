//! A fit's stream on a GPU, and the moving of whole matrices there and back.

use std::ops::Range;
use std::sync::Arc;

use ferrolane_alloc::{DeviceBuffer, DevicePtr, Stream};
use ferrolane_driver::release;
use ferrolane_kernels::cuda::{DeviceMatrix, convert, take_rows};
use ferrolane_kernels::{HostMatrix, NonFinite, Output, Precision, Repack, RowOp};

use super::{Destination, run_resident, run_streamed};
use crate::engine::Engine;
use crate::error::Result;
use crate::exec::queue::{Queue, ResultSink};
use crate::exec::workers::Workers;
use crate::input::DeviceView;
use crate::runtime::Runtime;

/// Dropping it waits for its stream, so that no kernel outlives the caller's input.
pub struct GpuSession<'a> {
    engine: Arc<Engine>,
    pub stream: Stream,
    pub workers: Workers<'a>,
    is_our_stream: bool,
}

/// A matrix that a [`GpuSession`]'s stream may read for as long as this lives.
#[derive(Clone, Copy)]
pub struct ResidentMatrix<'a> {
    pub(crate) matrix: DeviceMatrix,
    memory: std::marker::PhantomData<&'a ()>,
}

impl ResidentMatrix<'_> {
    /// # Safety
    ///
    /// The GPU can read all of `matrix` on the stream that this is used with, while this lives.
    pub(crate) unsafe fn new(matrix: DeviceMatrix) -> Self {
        Self { matrix, memory: std::marker::PhantomData }
    }

    pub fn shape(&self) -> (usize, usize) {
        (self.matrix.rows, self.matrix.cols)
    }

    pub fn precision(&self) -> Precision {
        self.matrix.dtype.precision()
    }

    /// Whether kernels can read its elements without a conversion.
    pub fn is_float(&self) -> bool {
        self.matrix.dtype == self.precision().dtype()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.matrix.rows);
        Self { matrix: self.matrix.slice(rows), ..*self }
    }
}

/// Rows of a fit, wherever they are.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    Host(HostMatrix<'a>),
    Gpu(ResidentMatrix<'a>),
}

impl Rows<'_> {
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Host(x) => (x.rows(), x.cols()),
            Self::Gpu(x) => x.shape(),
        }
    }

    pub fn precision(&self) -> Precision {
        match self {
            Self::Host(x) => x.precision(),
            Self::Gpu(x) => x.precision(),
        }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Host(x) => Self::Host(x.slice(rows)),
            Self::Gpu(x) => Self::Gpu(x.slice(rows)),
        }
    }
}

impl<'a> GpuSession<'a> {
    pub fn new(engine: Arc<Engine>, workers: Workers<'a>) -> Result<Self> {
        Ok(Self { stream: engine.take_stream()?, engine, workers, is_our_stream: true })
    }

    /// On the stream of `x`, which is checked to be readable.
    pub fn beside<'x, X>(
        runtime: &Runtime,
        x: &DeviceView<'x, X>,
        workers: Workers<'a>,
    ) -> Result<(Self, ResidentMatrix<'x>)> {
        let (engine, stream) = (runtime.engine_beside(x.stream.device())?, x.stream.clone());
        // SAFETY: the view borrows its memory for `'x`, and is ready on this stream.
        let x = unsafe { ResidentMatrix::new(x.checked()?) };
        Ok((Self { engine, stream, workers, is_our_stream: false }, x))
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn buffer<T: bytemuck::Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        Ok(self.engine.allocator.buffer(len, &self.stream)?)
    }

    /// A copy of `values`, which is empty if there are none.
    pub fn copy_of<T: bytemuck::Pod>(&self, values: Option<&[T]>) -> Result<DeviceBuffer<T>> {
        Ok(self.engine.allocator.upload(values.unwrap_or_default(), &self.stream)?)
    }

    /// Puts `x` at the start of `buffer`, as gapless rows of `precision`.
    pub fn place<'b>(
        &self,
        x: Rows<'_>,
        precision: Precision,
        buffer: &'b mut DeviceBuffer<u8>,
    ) -> Result<ResidentMatrix<'b>> {
        let ((rows, cols), to) = (x.shape(), buffer.ptr());
        assert!(rows * cols * precision.size() <= buffer.len());
        self.stream.synchronize()?;
        // SAFETY: the buffer has room, is idle, and stays borrowed for as long as the result.
        unsafe {
            self.place_at(x, precision, to)?;
            Ok(ResidentMatrix::new(DeviceMatrix::packed(to, precision, rows, cols)))
        }
    }

    /// # Safety
    ///
    /// `to` has room for `x` in `precision`. Rows from the host travel on other streams, so for them
    /// no queued work uses it.
    pub(crate) unsafe fn place_at(
        &self,
        x: Rows<'_>,
        precision: Precision,
        to: DevicePtr,
    ) -> Result<()> {
        let x = match x {
            Rows::Host(x) => x,
            Rows::Gpu(x) => {
                // SAFETY: the caller's promise.
                return Ok(unsafe { convert(x.matrix, precision, to, &self.stream) }.map(drop)?);
            }
        };
        let op = Repack::new(x.cols(), precision);
        // SAFETY: the caller's promise; `run_streamed` waits for its streams.
        let queue = unsafe { Queue::to_gpu(&op, x.rows(), to, self.workers.cancellation) };
        run_streamed(&self.engine, &queue, &x, self.workers.threads, None)?;
        self.workers.cancellation.check()
    }

    /// Runs `op` over `x` into `out`, and waits for it.
    pub fn map<T: bytemuck::Pod>(
        &self,
        op: &dyn RowOp,
        x: ResidentMatrix<'_>,
        out: &mut DeviceBuffer<T>,
    ) -> Result<NonFinite> {
        assert!(
            x.matrix.cols == op.features()
                && x.matrix.rows * op.output_bytes() <= out.len() * size_of::<T>()
        );
        // SAFETY: the buffer has room, and no other work can be using it.
        self.run(op, x, unsafe { Destination::device(out.ptr()) })
    }

    /// Copies `x` to `out`, as gapless rows of `precision`.
    pub fn fetch(
        &self,
        x: ResidentMatrix<'_>,
        precision: Precision,
        out: Output<'_>,
    ) -> Result<()> {
        let op = Repack::new(x.matrix.cols, precision);
        self.run(&op, x, Destination::host(ResultSink::Array(out))).map(drop)
    }

    fn run(&self, op: &dyn RowOp, x: ResidentMatrix<'_>, to: Destination<'_>) -> Result<NonFinite> {
        self.engine.prepare(op)?;
        let found =
            run_resident(&self.engine, op, x.matrix, &self.stream, to, self.workers.cancellation)?;
        self.workers.cancellation.check().map(|()| found)
    }

    /// Some rows of `x`, in `f64`.
    pub fn rows_at(&self, x: ResidentMatrix<'_>, rows: &[usize]) -> Result<Vec<f64>> {
        self.take_rows(x, rows, Precision::Double)
    }

    /// At least one of the rows of `x`, in `precision`, as elements or as bytes.
    pub fn take_rows<T: bytemuck::Pod>(
        &self,
        x: ResidentMatrix<'_>,
        rows: &[usize],
        precision: Precision,
    ) -> Result<Vec<T>> {
        assert!(rows.iter().all(|&row| row < x.matrix.rows));
        let numbers = self.copy_of(Some(rows))?;
        let buffer =
            self.buffer::<T>(rows.len() * x.matrix.cols * precision.size() / size_of::<T>())?;
        // SAFETY: the rows exist, the buffer has room for them, and both buffers are freed on this stream.
        unsafe {
            take_rows(x.matrix, (numbers.ptr(), rows.len()), precision, buffer.ptr(), &self.stream)
        }?;
        Ok(buffer.to_vec()?)
    }
}

impl Drop for GpuSession<'_> {
    fn drop(&mut self) {
        release("a fit's input", || self.stream.synchronize());
        if self.is_our_stream {
            self.engine.keep_stream(&self.stream);
        }
    }
}
