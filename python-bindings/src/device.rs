//! Arrays on the GPU: other libraries' on the way in, and ours on the way out.
//!
//! Each thread works on a stream of its own, or on PyTorch's. Importing an array orders that stream after the
//! array's producer, and a call waits for the stream before it returns, so results are ready on any.

use std::cell::RefCell;
use std::sync::Arc;

use ferrolane::alloc::{self, DevicePtr, Stream, StreamHandle};
use ferrolane::{Device, DeviceView};
use ferrolane_kernels::DType;
use ferrolane_kernels::cuda::DeviceMatrix;
use numpy::PyArray1;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::dlpack;
use crate::errors::{OrRaise, invalid};
use crate::logging::detached;
use crate::settings::{self, Settings};
use crate::shared::Shared;

/// An array in GPU memory. It offers DLPack and `__cuda_array_interface__`.
#[pyclass(frozen, module = "ferrolane._ferrolane")]
pub struct DeviceArray {
    layout: Layout,
    stream: Stream,
    owner: Owner,
}

/// Where an array's elements are. Strides are in elements.
#[derive(Clone)]
pub struct Layout {
    pub ptr: DevicePtr,
    pub dtype: DType,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
}

enum Owner {
    Theirs(#[allow(dead_code)] Py<PyAny>),
    Ours(Arc<Shared>),
}

impl Layout {
    /// Missing strides mean row-major order.
    pub fn new(
        ptr: DevicePtr,
        dtype: DType,
        shape: Vec<i64>,
        strides: Option<Vec<i64>>,
    ) -> PyResult<Self> {
        let row_major = || {
            (1..=shape.len())
                .map(|axis| shape[axis..].iter().fold(1, |len: i64, &n| len.saturating_mul(n)))
                .collect()
        };
        let strides = strides.unwrap_or_else(row_major);
        if strides.len() != shape.len() || shape.iter().any(|&len| len < 0) {
            return Err(invalid(format!(
                "the device array's shape {shape:?} and strides {strides:?} make no sense"
            )));
        }
        Ok(Self { ptr, dtype, shape, strides })
    }

    fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &len| bytes.saturating_mul(len as usize))
    }
}

fn parse_typestr(typestr: &str) -> PyResult<DType> {
    let dtype = match typestr.as_bytes() {
        [b'<' | b'|' | b'=', kind, size @ b'1'..=b'8'] => {
            DType::from_numpy(*kind, usize::from(size - b'0'))
        }
        b"bfloat16" => Some(DType::Bf16),
        _ => None,
    };
    dtype.ok_or_else(|| {
        invalid(format!(
            "the device array holds {typestr}, but real numbers of up to 64 bits are needed"
        ))
    })
}

/// This thread's stream on a GPU, which is started if need be.
fn own_stream(py: Python<'_>, ordinal: u32) -> PyResult<Stream> {
    thread_local!(static STREAMS: RefCell<Vec<Stream>> = const { RefCell::new(Vec::new()) });
    let known = STREAMS.with_borrow(|streams| {
        streams.iter().find(|stream| stream.device().info().ordinal == ordinal).cloned()
    });
    known.map_or_else(
        || {
            let card = detached(py, || alloc::Device::open(ordinal))?.or_raise()?;
            Stream::new(&card)
                .inspect(|stream| STREAMS.with_borrow_mut(|streams| streams.push(stream.clone())))
                .or_raise()
        },
        Ok,
    )
}

/// The GPU that `ptr` is on, for an interface that does not say. Only an address that the driver does
/// not place on any GPU starts the one that the settings name.
#[pyfunction]
pub fn gpu_of(py: Python<'_>, ptr: DevicePtr, context: Option<&Settings>) -> PyResult<u32> {
    if let Some(ordinal) = detached(py, || alloc::Device::ordinal_of(ptr))?.or_raise()? {
        return Ok(ordinal);
    }
    let runtime = settings::runtime(context).or_raise()?;
    let usual = detached(py, || runtime.start_gpu())?.or_raise()?.device().clone();
    Ok(usual.pointer_info(ptr).or_raise()?.device.unwrap_or(usual.info().ordinal))
}

#[pymethods]
impl DeviceArray {
    /// Imports through `__dlpack__`, from the GPU `ordinal`.
    #[staticmethod]
    fn from_dlpack(array: &Bound<'_, PyAny>, ordinal: u32) -> PyResult<Self> {
        let stream = own_stream(array.py(), ordinal)?;
        let (layout, capsule) = dlpack::import(array, stream.handle())?;
        Ok(Self { layout, stream, owner: Owner::Theirs(capsule.into_any().unbind()) })
    }

    /// Imports the fields of a `__cuda_array_interface__`, whose strides are in bytes.
    #[staticmethod]
    fn from_interface(
        array: Bound<'_, PyAny>,
        ptr: DevicePtr,
        typestr: &str,
        shape: Vec<i64>,
        strides: Option<Vec<i64>>,
        producer: usize,
        ordinal: u32,
    ) -> PyResult<Self> {
        let (py, dtype) = (array.py(), parse_typestr(typestr)?);
        let size = dtype.size() as i64;
        if strides.iter().flatten().any(|stride| stride % size != 0) {
            return Err(invalid(
                "the device array's strides are not multiples of its element size",
            ));
        }
        let layout = Layout::new(
            ptr,
            dtype,
            shape,
            strides.map(|strides| strides.iter().map(|stride| stride / size).collect()),
        )?;
        let stream = own_stream(py, ordinal)?;
        // SAFETY: the interface promises that its stream lives as long as the array.
        let producer =
            unsafe { Stream::borrow(stream.device(), StreamHandle(producer)) }.or_raise()?;
        stream.follow(&producer).or_raise()?;
        Ok(Self { layout, stream, owner: Owner::Theirs(array.unbind()) })
    }

    /// Imports an array whose calls run on its library's own stream, which needs no event.
    /// Strides are in elements.
    #[staticmethod]
    fn on_their_stream(
        array: Bound<'_, PyAny>,
        ptr: DevicePtr,
        typestr: &str,
        shape: Vec<i64>,
        strides: Vec<i64>,
        theirs: usize,
        ordinal: u32,
    ) -> PyResult<Self> {
        let layout = Layout::new(ptr, parse_typestr(typestr)?, shape, Some(strides))?;
        let card = own_stream(array.py(), ordinal)?.device().clone();
        // SAFETY: it is the thread's current stream, and the import lasts for one call.
        let stream = unsafe { Stream::borrow(&card, StreamHandle(theirs)) }.or_raise()?;
        Ok(Self { layout, stream, owner: Owner::Theirs(array.unbind()) })
    }

    /// Imports a row-major array that is ready on this one's stream.
    fn on_same_stream(
        &self,
        array: Py<PyAny>,
        ptr: DevicePtr,
        typestr: &str,
        shape: Vec<i64>,
    ) -> PyResult<Self> {
        let layout = Layout::new(ptr, parse_typestr(typestr)?, shape, None)?;
        Ok(Self { layout, stream: self.stream.clone(), owner: Owner::Theirs(array) })
    }

    /// A new row-major array from our allocator, on this one's GPU.
    fn empty_beside(&self, py: Python<'_>, shape: Vec<i64>, typestr: &str) -> PyResult<Self> {
        let mut layout = Layout::new(0, parse_typestr(typestr)?, shape, None)?;
        let (runtime, stream) =
            (settings::base().or_raise()?.with_device(Device::Gpu(self.ordinal())), &self.stream);
        let buffer = detached(py, || {
            Ok::<_, ferrolane::Error>(runtime.start_gpu()?.buffer(layout.bytes(), stream)?)
        })?
        .or_raise()?;
        layout.ptr = buffer.ptr();
        Ok(Self { layout, stream: stream.clone(), owner: Owner::Ours(Shared::new(buffer)) })
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.layout.shape)
    }

    /// NumPy's name for the element type. bfloat16 goes by float32, which it promotes like.
    #[getter]
    fn typestr(&self) -> String {
        let dtype = if self.layout.dtype == DType::Bf16 { DType::F32 } else { self.layout.dtype };
        format!("<{}{}", char::from(dtype.numpy_kind()), dtype.size())
    }

    #[getter]
    fn ordinal(&self) -> u32 {
        self.stream.device().info().ordinal
    }

    #[getter(__cuda_array_interface__)]
    fn interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.shared()?.note_readers(py)?;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("typestr", self.typestr())?;
        interface.set_item("data", (self.layout.ptr, false))?;
        Ok(interface)
    }

    fn __dlpack_device__(&self) -> (u32, u32) {
        (dlpack::CUDA.0, self.ordinal())
    }

    /// The contents are complete, so the consumer's `stream` need not wait. It is not kept either,
    /// since nothing says how long it lives.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        #[allow(unused_variables)] stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, u32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let own = self.__dlpack_device__();
        match dl_device.unwrap_or(own) {
            wanted if wanted == own => {
                let copy = (copy == Some(true)).then(|| self.copy_on_gpu(py)).transpose()?;
                let array = copy.as_ref().unwrap_or(self);
                let shared = array.shared()?;
                shared.note_readers(py)?;
                Ok(dlpack::export(py, array.layout.clone(), own.1, shared.clone())?.into_any())
            }
            wanted if wanted == (dlpack::CPU.0, 0) && copy != Some(false) => {
                let options = max_version.map(|version| ("max_version", version));
                PyArray1::from_vec(py, self.tobytes(py)?)
                    .call_method1("view", (self.typestr(),))?
                    .call_method1("reshape", (self.shape(py)?,))?
                    .call_method("__dlpack__", (), Some(&options.into_py_dict(py)?))
            }
            _ => Err(PyBufferError::new_err(format!(
                "this array is on GPU {}; it can be shared there, or copied to the CPU",
                own.1
            ))),
        }
    }

    /// The bytes of an array of ours.
    fn tobytes(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let shared = self.shared()?;
        detached(py, || shared.buffer.to_vec())?.or_raise()
    }
}

impl DeviceArray {
    fn shared(&self) -> PyResult<&Arc<Shared>> {
        match &self.owner {
            Owner::Ours(shared) => Ok(shared),
            Owner::Theirs(_) => Err(invalid("an imported array cannot be exported again")),
        }
    }

    /// A finished copy of an array of ours.
    fn copy_on_gpu(&self, py: Python<'_>) -> PyResult<Self> {
        self.shared()?;
        let copy = self.empty_beside(py, self.layout.shape.clone(), &self.typestr())?;
        let (stream, from, to) = (&self.stream, &self.layout, &copy.layout);
        // SAFETY: both arrays are row-major, of one size, and freed in this stream's order.
        unsafe { stream.device().copy(to.ptr, from.ptr, from.bytes(), stream.handle()) }
            .or_raise()?;
        detached(py, || stream.synchronize())?.or_raise().map(|()| copy)
    }

    pub fn rows(&self) -> usize {
        self.layout.shape.first().map_or(0, |&rows| rows as usize)
    }

    pub fn view(&self) -> PyResult<DeviceView<'_, u8>> {
        let Layout { ptr, dtype, shape, strides } = &self.layout;
        let (&[rows, cols], &[row_stride, col_stride]) = (&shape[..], &strides[..]) else {
            return Err(invalid("a matrix is needed"));
        };
        let matrix = DeviceMatrix {
            ptr: *ptr,
            dtype: *dtype,
            rows: rows as usize,
            cols: cols as usize,
            row_stride: row_stride as isize,
            col_stride: col_stride as isize,
        };
        // SAFETY: `owner` keeps the memory, and the import ordered `stream` after its producer.
        Ok(unsafe { DeviceView::untyped(matrix, &self.stream) })
    }

    /// The address, if this is a gapless row-major array of `bytes` on the stream of `input`.
    pub fn as_output(&self, bytes: usize, input: &Self) -> PyResult<DevicePtr> {
        let Layout { ptr, dtype, shape, strides } = &self.layout;
        let gapless = Layout::new(*ptr, *dtype, shape.clone(), None)?.strides;
        let is_row_major =
            (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == gapless[axis]);
        if !is_row_major || self.layout.bytes() != bytes || self.stream.id() != input.stream.id() {
            return Err(invalid(format!(
                "the output must be a C-ordered array of {bytes} bytes on the input's GPU"
            )));
        }
        Ok(*ptr)
    }
}
