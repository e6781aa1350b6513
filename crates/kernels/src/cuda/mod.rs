//! What the GPU kernels share: their parameters, their embedded PTX, and the tiled launch.

use std::ops::Range;

use ferrolane_driver::{DevicePtr, DriverError, Grid, Kernel, Stream};

use crate::cpu::panel::GROUP;
use crate::data::{DType, NonFinite, Precision};

/// The most arrays that a model has on the GPU.
pub const TABLES: usize = 9;

/// The most rows in one launch, which keeps every grid within CUDA's limit.
pub const MAX_ROWS: usize = 1 << 30;

/// The size of the zeroed words in which kernels report input that is not finite.
pub const NON_FINITE_BYTES: usize = 8;

/// Reads what kernels wrote to [`Launch::found`].
pub fn read_non_finite(bytes: &[u8]) -> NonFinite {
    NonFinite { nan: bytes[0] != 0, infinity: bytes[4] != 0 }
}

/// A matrix that the GPU can read, with aligned elements.
#[derive(Clone, Copy, Debug)]
pub struct DeviceMatrix {
    /// The first row's first element.
    pub ptr: DevicePtr,
    /// The element type.
    pub dtype: DType,
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub cols: usize,
    /// Elements from one row to the next.
    pub row_stride: isize,
    /// Elements from one column to the next.
    pub col_stride: isize,
}

impl DeviceMatrix {
    /// A gapless row-major array.
    pub fn packed(ptr: DevicePtr, precision: Precision, rows: usize, cols: usize) -> Self {
        Self { ptr, dtype: precision.dtype(), rows, cols, row_stride: cols as isize, col_stride: 1 }
    }

    /// The rows in `range`.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let offset = range.start as i64 * self.row_stride as i64 * self.dtype.size() as i64;
        Self { ptr: self.ptr.wrapping_add_signed(offset), rows: range.len(), ..*self }
    }

    /// The addresses from its lowest element to the end of its highest. `None` if it is empty, or
    /// if that is no range of addresses.
    pub fn span(&self) -> Option<Range<DevicePtr>> {
        let size = self.dtype.size() as i64;
        let (mut low, mut high) = (self.ptr, self.ptr.checked_add(size as u64)?);
        for (len, stride) in [(self.rows, self.row_stride), (self.cols, self.col_stride)] {
            let reach = i64::try_from(len.checked_sub(1)?)
                .ok()?
                .checked_mul(stride as i64)?
                .checked_mul(size)?;
            let end = if reach < 0 { &mut low } else { &mut high };
            *end = end.checked_add_signed(reach)?;
        }
        Some(low..high)
    }
}

/// Where one launch reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// The stream to queue on.
    pub stream: &'a Stream,
    /// The input, with between 1 and [`MAX_ROWS`] rows.
    pub x: DeviceMatrix,
    /// Copies of the op's tables, aligned to 256 bytes.
    pub tables: [DevicePtr; TABLES],
    /// The output.
    pub out: DevicePtr,
    /// [`NON_FINITE_BYTES`] that were zeroed.
    pub found: DevicePtr,
    /// Working memory, which no other stream uses.
    pub scratch: ScratchMemory,
}

/// Working memory on the GPU, aligned to 256 bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScratchMemory {
    /// Its start.
    pub ptr: DevicePtr,
    /// It has [`scratch_bytes`](crate::RowOp::scratch_bytes) for this many rows. A launch of more
    /// takes them in turns.
    pub rows: usize,
}

/// A [`DeviceMatrix`] in a kernel's parameter. `common.cuh` has the same layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Matrix {
    pub at: DevicePtr,
    pub rows: i64,
    pub cols: i64,
    pub row_stride: i64,
    pub col_stride: i64,
}

impl From<DeviceMatrix> for Matrix {
    fn from(x: DeviceMatrix) -> Self {
        let (rows, cols) = (x.rows as i64, x.cols as i64);
        Self {
            at: x.ptr,
            rows,
            cols,
            row_stride: x.row_stride as i64,
            col_stride: x.col_stride as i64,
        }
    }
}

/// The one parameter of most row ops' kernels. `common.cuh` has the same layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Params {
    pub x: Matrix,
    pub out: DevicePtr,
    pub found: DevicePtr,
    pub tables: [DevicePtr; 4],
    /// The number of model vectors or trees. `convert`, `normalize` and `link` pass their variant here.
    pub count: i64,
    /// The threads that share a row. `convert` passes its rows here, trees their leaves' width, and
    /// `leave_one_out` its leverages.
    pub team: i64,
    /// The 32-bit words from one row's label to the next. Trees pass their number of outputs here.
    pub out_words: i64,
    /// The op's own numbers. If its tiles shift their rows, the first scales them beforehand.
    pub constants: [f64; 8],
}

/// A kernel in single and in double precision.
pub(crate) type Pair = [Kernel; 2];

/// The [`Pair`] that `scripts/build_ptx.py` built under this name. Each kernel is a module of its
/// own, so that the driver compiles only those that a process uses.
macro_rules! kernels {
    ($name:expr) => {
        [$crate::cuda::kernels!($name, "_f32"), $crate::cuda::kernels!($name, "_f64")]
    };
    ($name:expr, $suffix:literal) => {
        ferrolane_driver::Kernel {
            module: &ferrolane_driver::Ptx {
                name: concat!($name, $suffix),
                source: include_str!(concat!(
                    env!("CARGO_MANIFEST_DIR"),
                    "/ptx/",
                    $name,
                    $suffix,
                    ".ptx"
                )),
            },
            name: match std::ffi::CStr::from_bytes_with_nul(
                concat!($name, $suffix, "\0").as_bytes(),
            ) {
                Ok(name) => name,
                Err(_) => panic!("a kernel's name has no NUL in it"),
            },
        }
    };
}
pub(crate) use kernels;

impl Launch<'_> {
    /// The parameters for a model of `count` vectors.
    pub(crate) fn params(&self, count: usize) -> Params {
        Params {
            x: self.x.into(),
            out: self.out,
            found: self.found,
            tables: std::array::from_fn(|index| self.tables[index]),
            count: count as i64,
            ..bytemuck::Zeroable::zeroed()
        }
    }

    /// Queues the one of `kernel` that has the input's precision.
    ///
    /// # Safety
    ///
    /// As for [`RowOp::launch`](crate::RowOp::launch), and the grid is what the kernel expects.
    pub(crate) unsafe fn queue(
        &self,
        kernel: &Pair,
        grid: Grid,
        params: &Params,
    ) -> Result<(), DriverError> {
        let kernel = kernel[self.x.dtype.precision() as usize];
        // SAFETY: the caller's promise.
        unsafe { self.stream.device().launch(kernel, grid, params, self.stream) }
    }
}

// These match `tile.cuh`. A block of `k8_d16`, `k96` or `any_k` takes half as many rows in `f64`.
const K8_D4_FEATURES: usize = 4;
const K8_D16_FEATURES: usize = 16;
const K8_D4_ROWS: usize = 1024;
const K8_D16_ROWS: usize = 512;
const K8_ROWS: usize = 128;
const K96_ROWS: usize = 256;
const ANY_K_ROWS: usize = 128;

/// One op's kernels in the five shapes of `tile.cuh`. A shape is named by the most model vectors (k)
/// and features (d) that it takes: `k8_d4`, `k8_d16`, `k8`, `k96` and `any_k`.
pub(crate) struct Tiles(pub [Pair; 5]);

/// The [`Tiles`] that `scripts/build_ptx.py` built for an op.
macro_rules! tiles {
    ($op:literal) => {
        $crate::cuda::tiles!($op: "_k8_d4" "_k8_d16" "_k8" "_k96" "_any_k")
    };
    ($op:literal: $($shape:literal)*) => {
        $crate::cuda::Tiles([$($crate::cuda::kernels!(concat!($op, $shape))),*])
    };
}
pub(crate) use tiles;

impl Tiles {
    /// The kernel for `count` model vectors and rows of this many `features`, with the threads and the
    /// rows of its blocks.
    pub fn choose(
        &self,
        count: usize,
        features: usize,
        precision: Precision,
    ) -> (Kernel, u32, usize) {
        let words = precision.size() / 4;
        let (shape, threads, rows) = match count {
            ..=GROUP if features <= K8_D4_FEATURES => (0, 256, K8_D4_ROWS),
            ..=GROUP if features <= K8_D16_FEATURES => (1, 256, K8_D16_ROWS / words),
            ..=GROUP => (2, 128, K8_ROWS),
            // Up to three passes of 32 vectors cost less than one of 128.
            count if count <= 96 => (3, 256, K96_ROWS / words),
            _ => (4, 256, ANY_K_ROWS / words),
        };
        (self.0[shape][precision as usize], threads, rows)
    }

    /// # Safety
    ///
    /// As for [`RowOp::launch`](crate::RowOp::launch).
    pub unsafe fn launch(&self, launch: &Launch<'_>, params: &Params) -> Result<(), DriverError> {
        let Launch { x, stream, .. } = *launch;
        let (kernel, threads, rows) =
            self.choose(params.count as usize, x.cols, x.dtype.precision());
        let grid = Grid::new(x.rows.div_ceil(rows), threads);
        // SAFETY: the caller's promise; the grid covers each row once.
        unsafe { stream.device().launch(kernel, grid, params, stream) }
    }
}

pub(crate) static CONVERT: Pair = kernels!("convert");
pub(crate) static TOTAL: Kernel = kernels!("total", "_f64");

/// Queues a conversion of `x` to a gapless row-major array at `out`, and describes that array.
///
/// # Safety
///
/// Both are valid until the kernel has run, and `x` has fewer than 2^38 elements.
pub unsafe fn convert(
    x: DeviceMatrix,
    precision: Precision,
    out: DevicePtr,
    stream: &Stream,
) -> Result<DeviceMatrix, DriverError> {
    // SAFETY: the caller's promise.
    unsafe { take_rows(x, (0, x.rows), precision, out, stream) }
}

/// The same for `count` of the rows, whose numbers are 64-bit integers at `rows`. If that is 0, they
/// are the first rows.
///
/// # Safety
///
/// As for [`convert`], and each number is that of a row.
pub unsafe fn take_rows(
    x: DeviceMatrix,
    (rows, count): (DevicePtr, usize),
    precision: Precision,
    out: DevicePtr,
    stream: &Stream,
) -> Result<DeviceMatrix, DriverError> {
    const THREADS: u32 = 256;
    let launch =
        Launch { stream, x, tables: [0; TABLES], out, found: 0, scratch: Default::default() };
    let params =
        Params { tables: [rows, 0, 0, 0], team: count as i64, ..launch.params(x.dtype as usize) };
    let grid = Grid::new((count * x.cols).div_ceil(THREADS as usize), THREADS);
    // SAFETY: the caller's promise; the grid covers each element once.
    unsafe { stream.device().launch(CONVERT[precision as usize], grid, &params, stream) }?;
    Ok(DeviceMatrix::packed(out, precision, count, x.cols))
}

#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Total {
    pub sums: DevicePtr,
    pub out: DevicePtr,
    pub parts: i64,
    pub len: i64,
}

/// Queues the addition of `parts` arrays of `len` sums in `f64`, in a fixed order, into `out`.
///
/// # Safety
///
/// Both are valid until the kernel has run, and do not overlap.
pub unsafe fn total(
    sums: DevicePtr,
    parts: usize,
    len: usize,
    out: DevicePtr,
    stream: &Stream,
) -> Result<(), DriverError> {
    const SUMS_PER_BLOCK: usize = 32;
    let grid = Grid::new(len.div_ceil(SUMS_PER_BLOCK), 256);
    let params = Total { sums, out, parts: parts as i64, len: len as i64 };
    // SAFETY: the caller's promise; the grid is that of `total.cu`, and covers each sum once.
    unsafe { stream.device().launch(TOTAL, grid, &params, stream) }
}
