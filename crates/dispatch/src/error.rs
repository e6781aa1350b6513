//! What can go wrong in a call.

use ferrolane_alloc::{AllocError, BadSetting, DriverError, PointerError, Unavailable};
use ferrolane_kernels::{CsrError, NoMemory, NonFinite};
use ferrolane_linalg::Failure;

/// The result of a Ferrolane call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A call that failed. The model and the runtime stay usable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input has no rows.
    #[error("X has no rows, but at least 1 is needed")]
    NoRows,
    /// The input has the wrong number of columns.
    #[error("X has {found} features, but the model was fitted with {expected}")]
    FeatureMismatch {
        /// The input's columns.
        found: usize,
        /// The model's.
        expected: usize,
    },
    /// Some input is not finite.
    #[error("{what} contains {kind}")]
    NotFinite {
        /// The argument.
        what: &'static str,
        /// What it contains. If it has both, this says NaN.
        kind: NotFinite,
    },
    /// An argument has a shape or value that makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The result does not fit in host memory.
    #[error("there is not enough host memory for an array of {rows} x {columns}")]
    OutOfHostMemory {
        /// Its rows.
        rows: usize,
        /// Its columns.
        columns: usize,
    },
    /// The progress callback asked to stop.
    #[error("the call was interrupted")]
    Interrupted,
    /// An environment variable could not be read.
    #[error("{variable}: {problem}")]
    Setting {
        /// Its name.
        variable: &'static str,
        /// What is wrong, and what is valid.
        problem: BadSetting,
    },
    /// The call needs a GPU, and there is none to use.
    #[error("no GPU can be used: {0}")]
    NoGpu(#[from] Unavailable),
    /// The GPU failed, and the call could not fall back to the CPU.
    #[error("the GPU failed: {0}")]
    Gpu(#[from] AllocError),
    /// A device array is not where it claims to be.
    #[error(transparent)]
    Pointer(PointerError),
}

/// A value that is not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotFinite {
    /// Not a number.
    #[error("NaN")]
    Nan,
    /// Positive or negative infinity.
    #[error("infinity")]
    Infinity,
}

impl Error {
    pub(crate) fn overflow() -> Self {
        Self::Invalid("the fit overflows; scale X, y or the weights".into())
    }

    pub(crate) fn centres_overflow() -> Self {
        Self::Invalid("the centers overflow; scale X or the weights down".into())
    }

    pub(crate) fn no_features() -> Self {
        Self::Invalid("X has no features, but at least 1 is needed".into())
    }

    pub(crate) fn no_weight() -> Self {
        Self::Invalid("every weight is zero, but at least 1 must be positive".into())
    }
}

#[doc(hidden)]
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NoMemory(error) => error.into(),
            Failure::Numeric => Self::overflow(),
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Gpu(error.into())
    }
}

#[doc(hidden)]
impl From<NoMemory> for Error {
    fn from(NoMemory { rows, columns }: NoMemory) -> Self {
        Self::OutOfHostMemory { rows, columns }
    }
}

#[doc(hidden)]
impl From<CsrError> for Error {
    fn from(error: CsrError) -> Self {
        match error {
            CsrError::Malformed(why) => {
                Self::Invalid(format!("X is not a valid CSR matrix: {why}"))
            }
            CsrError::NotFinite(NonFinite { nan, .. }) => Self::NotFinite {
                what: "X",
                kind: if nan { NotFinite::Nan } else { NotFinite::Infinity },
            },
            CsrError::NoMemory(error) => error.into(),
        }
    }
}

impl From<PointerError> for Error {
    fn from(error: PointerError) -> Self {
        match error {
            PointerError::Driver(error) => error.into(),
            other => Self::Pointer(other),
        }
    }
}

pub(crate) fn check_not_empty((rows, features): (usize, usize)) -> Result<()> {
    match (rows, features) {
        (0, _) => Err(Error::NoRows),
        (_, 0) => Err(Error::no_features()),
        _ => Ok(()),
    }
}

/// Checks the input's number of features against the model's.
pub(crate) fn check_features(found: usize, expected: usize) -> Result<()> {
    if found == expected { Ok(()) } else { Err(Error::FeatureMismatch { found, expected }) }
}

pub(crate) fn require_finite(what: &'static str, found: NonFinite) -> Result<()> {
    match found {
        NonFinite { nan: true, .. } => Err(Error::NotFinite { what, kind: NotFinite::Nan }),
        NonFinite { infinity: true, .. } => {
            Err(Error::NotFinite { what, kind: NotFinite::Infinity })
        }
        _ => Ok(()),
    }
}
