//! Where results go, and the queue of rows that keeps two workers from writing the same ones.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferrolane_alloc::{DevicePtr, lock};
use ferrolane_kernels::{
    CpuOp, ExactSum, HostMatrix, NonFinite, Output, OutputColumns, Repack, RowOp, Simd,
};
use ndarray::{Array, Dimension};

use crate::cancellation::Cancellation;
use crate::error::{Error, Result};

/// The destination of a call's results.
#[derive(Debug)]
pub enum ResultSink<'a> {
    /// A row-major array with every row's output.
    Array(Output<'a>),
    /// The same in column-major order. Only the CPU writes it.
    Columns(Output<'a>),
    /// The weighted sum of one `f64` for each row.
    Sum {
        /// One for each row; all 1 if absent.
        weights: Option<&'a [f64]>,
        /// The sum so far.
        total: &'a Mutex<ExactSum>,
    },
}

/// The sole right to produce the results of some rows. Only a [`Queue`] makes one.
#[derive(Debug)]
pub struct Claim(Range<usize>);

impl Claim {
    pub fn rows(&self) -> Range<usize> {
        self.0.clone()
    }
}

/// Hands out each row of a call once, and takes its results.
pub struct Queue<'a, O: ?Sized = dyn RowOp + 'a> {
    pub op: &'a O,
    /// `None` if the results stay on the GPU, from `on_gpu` on.
    sink: Option<ResultSink<'a>>,
    on_gpu: DevicePtr,
    cancellation: &'a Cancellation<'a>,
    rows: usize,
    next: AtomicUsize,
    /// Claims that a failed GPU did not finish.
    returned: Mutex<Vec<Claim>>,
    found: Mutex<NonFinite>,
}

impl<'a> Queue<'a> {
    /// A queue that uploads its rows, to a row-major array on the GPU.
    ///
    /// # Safety
    ///
    /// The array holds every row's output, and any stream may write it while the queue lives.
    pub unsafe fn to_gpu(
        op: &'a Repack,
        rows: usize,
        on_gpu: DevicePtr,
        cancellation: &'a Cancellation<'_>,
    ) -> Self {
        Self::to(op, rows, None, on_gpu, cancellation)
    }
}

impl<'a, O: CpuOp + ?Sized> Queue<'a, O> {
    /// Once `cancellation` is stopped, no more rows are handed out.
    pub fn new(
        op: &'a O,
        rows: usize,
        sink: ResultSink<'a>,
        cancellation: &'a Cancellation<'_>,
    ) -> Self {
        if let ResultSink::Array(out) | ResultSink::Columns(out) = &sink {
            assert_eq!(Some(out.bytes()), rows.checked_mul(op.output_bytes()));
        }
        Self::to(op, rows, Some(sink), 0, cancellation)
    }

    fn to(
        op: &'a O,
        rows: usize,
        sink: Option<ResultSink<'a>>,
        on_gpu: DevicePtr,
        cancellation: &'a Cancellation<'_>,
    ) -> Self {
        Self {
            op,
            sink,
            on_gpu,
            cancellation,
            rows,
            next: AtomicUsize::new(0),
            returned: Mutex::default(),
            found: Mutex::default(),
        }
    }

    /// The bytes of each row's output that come back to the host.
    pub fn fetched_bytes(&self) -> usize {
        if self.sink.is_some() { self.op.output_bytes() } else { 0 }
    }

    /// Where the rows of `claim` go, if this is an upload.
    pub fn place_on_gpu(&self, claim: &Claim) -> Option<DevicePtr> {
        self.sink.is_none().then(|| self.on_gpu + (claim.0.start * self.op.output_bytes()) as u64)
    }

    /// The next `rows` rows, or as many as are left.
    pub fn claim(&self, rows: usize) -> Option<Claim> {
        self.cancellation.check().ok()?;
        let end_after = |start: usize| self.rows.min(start.saturating_add(rows));
        let start = self
            .next
            .fetch_update(Relaxed, Relaxed, |start| (start < self.rows).then(|| end_after(start)))
            .ok()?;
        Some(Claim(start..end_after(start)))
    }

    pub fn give_back(&self, claim: Claim) {
        lock(&self.returned).push(claim);
    }

    pub fn claim_returned(&self) -> Option<Claim> {
        lock(&self.returned).pop()
    }

    /// Rows that nobody has finished or is working on.
    pub fn rows_left(&self) -> usize {
        let returned: usize = lock(&self.returned).iter().map(|claim| claim.0.len()).sum();
        self.rows - self.next.load(Relaxed) + returned
    }

    /// What was not finite in the rows finished so far.
    pub fn found(&self) -> NonFinite {
        *lock(&self.found)
    }

    /// Computes the claimed rows of `x` on this thread.
    pub fn compute(&self, claim: Claim, x: &HostMatrix<'_>, simd: Simd) {
        let part = x.slice(claim.rows());
        if let Some(out) = self.output(&claim) {
            return self.note(self.op.run(simd, &part, out));
        }
        if let Some(ResultSink::Columns(out)) = &self.sink {
            let size = self.op.precision().size();
            let bytes = claim.0.start * size..claim.0.end * size;
            // SAFETY: claims do not overlap, and this one is consumed.
            let columns = unsafe { OutputColumns::new(out, bytes, self.rows * size) };
            return self.note(self.op.run_by_columns(simd, &part, columns));
        }
        let mut values = vec![0.0_f64; part.rows()];
        let found = self.op.run(simd, &part, Output::new(&mut values));
        self.deliver(claim, bytemuck::cast_slice(&values), found);
    }

    /// Takes results that were computed elsewhere.
    pub fn deliver(&self, claim: Claim, results: &[u8], found: NonFinite) {
        self.note(found);
        if let Some(out) = self.output(&claim) {
            out.copy_from(results);
        } else if let Some(ResultSink::Sum { weights, total }) = &self.sink {
            let mut sum = ExactSum::default();
            sum.add_weighted(bytemuck::cast_slice(results), weights.map(|all| &all[claim.rows()]));
            lock(total).merge(&sum);
        }
    }

    fn note(&self, found: NonFinite) {
        if found.any() {
            *lock(&self.found) |= found;
        }
    }

    fn output(&self, claim: &Claim) -> Option<Output<'_>> {
        let (Some(ResultSink::Array(out)), width) = (&self.sink, self.op.output_bytes()) else {
            return None;
        };
        // SAFETY: claims do not overlap, and each caller consumes its claim.
        Some(unsafe { out.part(claim.0.start * width..claim.0.end * width) })
    }
}

/// A new array of `shape`, whose first axis is the rows, filled by `run` unless that fails.
pub fn collect<T: bytemuck::Pod, D: Dimension>(
    shape: D,
    run: impl FnOnce(ResultSink<'_>) -> Result<()>,
) -> Result<Array<T, D>> {
    let too_large =
        || Error::OutOfHostMemory { rows: shape[0], columns: shape.slice()[1..].iter().product() };
    let len = shape.size_checked().ok_or_else(too_large)?;
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| too_large())?;
    run(ResultSink::Array(Output::uninit(&mut values.spare_capacity_mut()[..len])))?;
    // SAFETY: a call succeeds only once every row has been written.
    unsafe { values.set_len(len) };
    Array::from_shape_vec(shape.clone(), values).map_err(|_| too_large())
}
