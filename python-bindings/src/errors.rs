//! Rust errors as the Python exceptions that a caller would expect.

use ferrolane::Error;
use ferrolane::alloc::AllocError;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, PyResult, create_exception};

create_exception!(
    ferrolane,
    GpuError,
    PyRuntimeError,
    "The call needs a GPU, and there is none or it failed."
);
create_exception!(
    ferrolane._ferrolane,
    NotFinite,
    PyValueError,
    "Its argument is true for NaN, false for infinity."
);

pub fn to_python(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error {
        Error::NotFinite { kind, what: "X" | "y" } => {
            NotFinite::new_err(kind == ferrolane::NotFinite::Nan)
        }
        Error::OutOfHostMemory { .. }
        | Error::Gpu(AllocError::OutOfMemory(_) | AllocError::TooLarge { .. }) => {
            PyMemoryError::new_err(message)
        }
        Error::NoGpu(_) | Error::Gpu(_) => GpuError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

pub fn invalid(message: impl ToString) -> PyErr {
    PyValueError::new_err(message.to_string())
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_python)
    }
}
