//! Typed input, on the host and on the GPU, as the untyped views that the kernels read.

use std::marker::PhantomData;

use ferrolane_alloc::{DevicePtr, DeviceSlice, PointerKind, Stream, locate};
use ferrolane_kernels::cuda::DeviceMatrix;
use ferrolane_kernels::{Block, DType, HostMatrix, Precision};
use ndarray::ArrayView2;

use crate::error::{Error, Result};

mod sealed {
    pub trait Sealed {
        const DTYPE: ferrolane_kernels::DType;
    }
}
use sealed::Sealed;

/// A type that input may have: a float, an integer of up to 64 bits, or `bool`.
pub trait Element: Sealed + Copy + Send + Sync + 'static {
    /// What NumPy promotes this type and `f32` to.
    #[doc(hidden)]
    type WithF32: Float;
}

/// `f32` or `f64`.
pub trait Float: Element + bytemuck::Pod + Into<f64> {
    /// What NumPy promotes this type and `X` to.
    type With<X: Element>: Float;

    /// Rounds to this type.
    #[doc(hidden)]
    fn from_f64(value: f64) -> Self;
}

/// The type of the results of a model of `F` on input of `X`.
pub type Promoted<F, X> = <F as Float>::With<X>;

macro_rules! elements {
    ($($t:ty: $dtype:ident, $promoted:ty;)*) => {$(
        impl Sealed for $t {
            const DTYPE: DType = DType::$dtype;
        }

        impl Element for $t {
            type WithF32 = $promoted;
        }
    )*};
}

elements! {
    bool: Bool, f32; u8: U8, f32; i8: I8, f32; u16: U16, f32; i16: I16, f32; f32: F32, f32;
    u32: U32, f64; i32: I32, f64; u64: U64, f64; i64: I64, f64; f64: F64, f64;
}

impl Float for f32 {
    type With<X: Element> = X::WithF32;

    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl Float for f64 {
    type With<X: Element> = f64;

    fn from_f64(value: f64) -> Self {
        value
    }
}

/// The precision that a model of `F` computes in on input of `X`.
pub(crate) fn precision<F: Float, X: Element>() -> Precision {
    <Promoted<F, X> as Sealed>::DTYPE.precision()
}

pub(crate) fn host_matrix<'a, X: Element>(view: ArrayView2<'a, X>) -> HostMatrix<'a> {
    // The stride of an axis of length 1 is arbitrary, so it may not survive a multiplication.
    let stride = |axis: usize| {
        if view.shape()[axis] > 1 { view.strides()[axis] * size_of::<X>() as isize } else { 0 }
    };
    let block = Block {
        ptr: view.as_ptr().cast(),
        dtype: X::DTYPE,
        swapped: false,
        cols: view.ncols(),
        row_stride: stride(0),
        col_stride: stride(1),
    };
    // SAFETY: these are the view's own elements, which it borrows for `'a`.
    unsafe { HostMatrix::new(view.nrows(), block) }
}

/// A borrowed matrix in GPU memory, with the stream on which it is ready.
#[derive(Clone, Debug)]
pub struct DeviceView<'a, X> {
    pub(crate) matrix: DeviceMatrix,
    pub(crate) stream: Stream,
    memory: PhantomData<&'a [X]>,
}

impl<'a, X: Element + bytemuck::Pod> DeviceView<'a, X> {
    /// Views all of `data` as a row-major matrix of `(rows, columns)`.
    pub fn row_major(data: DeviceSlice<'a, X>, shape: (usize, usize)) -> Result<Self> {
        Self::gapless(data, shape, (shape.1 as isize, 1))
    }

    /// Views all of `data` as a column-major matrix of `(rows, columns)`.
    pub fn column_major(data: DeviceSlice<'a, X>, shape: (usize, usize)) -> Result<Self> {
        Self::gapless(data, shape, (1, shape.0 as isize))
    }

    fn gapless(
        data: DeviceSlice<'a, X>,
        (rows, cols): (usize, usize),
        strides: (isize, isize),
    ) -> Result<Self> {
        if rows.checked_mul(cols) != Some(data.len()) {
            return Err(Error::Invalid(format!(
                "{} elements do not make a matrix of {rows} x {cols}",
                data.len()
            )));
        }
        // SAFETY: the matrix is exactly the slice, which is borrowed for `'a`.
        Ok(unsafe { Self::from_raw(data.ptr(), (rows, cols), strides, data.ready_stream()?) })
    }
}

impl<X: Element> DeviceView<'_, X> {
    /// Views memory of any kind that the GPU can read. Strides are in elements, and may be zero
    /// or negative. Calls refuse a view that is on another GPU or overruns its allocation.
    ///
    /// # Safety
    ///
    /// The memory stays allocated while the view lives, and all writes to it are ordered before
    /// later work on `stream`.
    pub unsafe fn from_raw(
        ptr: DevicePtr,
        (rows, cols): (usize, usize),
        (row_stride, col_stride): (isize, isize),
        stream: &Stream,
    ) -> Self {
        let matrix = DeviceMatrix { ptr, dtype: X::DTYPE, rows, cols, row_stride, col_stride };
        // SAFETY: the caller's promise.
        unsafe { Self::untyped(matrix, stream) }
    }
}

impl<'a, X> DeviceView<'a, X> {
    /// # Safety
    ///
    /// As for [`from_raw`](DeviceView::from_raw).
    #[doc(hidden)]
    pub unsafe fn untyped(matrix: DeviceMatrix, stream: &Stream) -> Self {
        Self { matrix, stream: stream.clone(), memory: PhantomData }
    }

    /// The number of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        (self.matrix.rows, self.matrix.cols)
    }

    /// The matrix, once the driver has confirmed that the GPU can read all of it.
    pub(crate) fn checked(&self) -> Result<DeviceMatrix> {
        let invalid = |problem: &str| {
            Error::Invalid(format!("the device array at {:#x} {problem}", self.matrix.ptr))
        };
        let span = self
            .matrix
            .span()
            .ok_or_else(|| invalid("has a shape and strides that overflow the address space"))?;
        if !self.matrix.ptr.is_multiple_of(self.matrix.dtype.size() as u64) {
            return Err(invalid("is not aligned to its element size"));
        }
        match locate(self.stream.device(), span)? {
            PointerKind::Pageable => Err(invalid("is not in memory that the GPU can read")),
            _ => Ok(self.matrix),
        }
    }
}

/// The input of a fit.
#[derive(Clone, Debug)]
pub enum Input<'a> {
    /// In host memory.
    Host(HostMatrix<'a>),
    /// On a GPU, with any element type.
    Device(DeviceView<'a, u8>),
}

impl<'a> Input<'a> {
    /// Borrows an array.
    pub fn on_host<X: Element>(x: ArrayView2<'a, X>) -> Self {
        Self::Host(host_matrix(x))
    }

    /// Borrows a matrix that is on a GPU.
    pub fn on_device<X>(x: &DeviceView<'a, X>) -> Self {
        Self::Device(DeviceView { matrix: x.matrix, stream: x.stream.clone(), memory: PhantomData })
    }

    /// The least precision that holds its values.
    pub fn precision(&self) -> Precision {
        match self {
            Self::Host(x) => x.precision(),
            Self::Device(x) => x.matrix.dtype.precision(),
        }
    }

    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Host(x) => (x.rows(), x.cols()),
            Self::Device(x) => x.shape(),
        }
    }
}
