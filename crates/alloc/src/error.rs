//! Why an allocation or a buffer operation failed.

use std::fmt;

use bytesize::ByteSize;
use ferrolane_driver::DriverError;

pub(crate) type Result<T> = std::result::Result<T, AllocError>;

/// An allocation or a buffer operation that failed. Existing buffers are unharmed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AllocError {
    /// There is no room, even after waiting for pending frees and trimming.
    #[error(transparent)]
    OutOfMemory(OutOfMemory),
    /// The size does not fit in the address space.
    #[error("{len} elements of {element_bytes} bytes are more than any machine can address")]
    TooLarge {
        /// Elements asked for.
        len: usize,
        /// The size of one.
        element_bytes: usize,
    },
    /// A copy between slices of different lengths.
    #[error("cannot copy {from} elements into {to}")]
    LengthMismatch {
        /// The source's length.
        from: usize,
        /// The destination's length.
        to: usize,
    },
    /// The stream and the memory belong to different GPUs.
    #[error("the stream is on GPU {stream}, but the memory is on GPU {memory}")]
    WrongDevice {
        /// The stream's GPU.
        stream: u32,
        /// The memory's GPU.
        memory: u32,
    },
    /// The trace file could not be made.
    #[error("cannot write the allocation trace: {0}")]
    Trace(String),
    /// Any other driver failure.
    #[error(transparent)]
    Driver(#[from] DriverError),
}

/// A refused request, and the state of the resource that refused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("out of memory: asked for {}, with {} live and {} cached; {refused_by}", size(*requested), size(*live), size(*cached))]
#[non_exhaustive]
pub struct OutOfMemory {
    /// Bytes asked for.
    pub requested: usize,
    /// Bytes in blocks that are in use.
    pub live: usize,
    /// Bytes held for reuse that could not be given back.
    pub cached: usize,
    /// What said no.
    pub refused_by: RefusedBy,
}

/// What refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RefusedBy {
    /// This CUDA function.
    Driver(&'static str),
    /// A hard limit of this many bytes.
    Limit(usize),
    /// Managed memory would pass the GPU's free memory, which is this many bytes.
    FreeMemory(usize),
}

pub(crate) fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

impl fmt::Display for RefusedBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Driver(call) => write!(f, "{call} refused"),
            Self::Limit(bytes) => write!(f, "the hard limit of {} refused", size(bytes)),
            Self::FreeMemory(bytes) => {
                write!(f, "the card has room for {}, and `oversubscribe` is not set", size(bytes))
            }
        }
    }
}

impl AllocError {
    /// An out-of-memory error, for a resource of your own to return.
    pub fn out_of_memory(requested: usize, live: usize, refused_by: RefusedBy) -> Self {
        Self::OutOfMemory(OutOfMemory { requested, live, cached: 0, refused_by })
    }

    /// Whether freeing memory might let the request succeed.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory(_))
    }

    pub(crate) fn from_allocation(error: DriverError, requested: usize, live: usize) -> Self {
        if error.is_out_of_memory() {
            Self::out_of_memory(requested, live, RefusedBy::Driver(error.call))
        } else {
            error.into()
        }
    }

    /// Names the caller's request, where the refusal was of a part of it.
    pub(crate) fn for_request(mut self, bytes: usize) -> Self {
        if let Self::OutOfMemory(error) = &mut self {
            error.requested = bytes;
        }
        self
    }

    /// Replaces upstream's view of what is live and cached with a caching layer's.
    pub(crate) fn with_holdings(mut self, live: usize, cached: usize) -> Self {
        if let Self::OutOfMemory(error) = &mut self {
            (error.live, error.cached) = (live, cached);
        }
        self
    }
}

/// The size of `len` elements, leaving room to round it up.
pub(crate) fn byte_len<T>(len: usize) -> Result<usize> {
    const LARGEST: usize = 1 << 60;
    let element_bytes = size_of::<T>();
    let bytes = len.checked_mul(element_bytes).filter(|&bytes| bytes <= LARGEST);
    bytes.ok_or(AllocError::TooLarge { len, element_bytes })
}
