//! Checking that a foreign array lies where it claims to.

use std::ops::Range;

use ferrolane_driver::{Device, DevicePtr, DriverError, PointerKind};

/// Why a GPU cannot read a range of addresses.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PointerError {
    /// The memory is on another GPU.
    #[error("the array is on GPU {found}, but the work runs on GPU {expected}")]
    OtherCard {
        /// The memory's GPU.
        found: u32,
        /// The GPU that was to read it.
        expected: u32,
    },
    /// The range passes the end of its allocation.
    #[error(
        "the array's shape and strides span {needed} bytes, but its allocation ends after {available}"
    )]
    Overrun {
        /// The range's length.
        needed: u64,
        /// Bytes from the range's start to the allocation's end.
        available: u64,
    },
    /// The driver could not be asked.
    #[error(transparent)]
    Driver(#[from] DriverError),
}

/// The kind of memory in `range`, once it is known to be readable by `device` from end to end.
///
/// Nothing is known about pageable memory. A pool's allocations are its slabs, so an overrun
/// within one is not seen. To classify a single address, use `device.pointer_info(ptr)`.
pub fn locate(device: &Device, range: Range<DevicePtr>) -> Result<PointerKind, PointerError> {
    let first = device.pointer_info(range.start)?;
    let expected = device.info().ordinal;
    match (first.kind, first.device) {
        (PointerKind::Pageable, _) => return Ok(PointerKind::Pageable),
        (PointerKind::Pinned | PointerKind::Managed, _) => {}
        (_, Some(found)) if found != expected => {
            return Err(PointerError::OtherCard { found, expected });
        }
        _ => {}
    }
    let mut end = first.extent.end;
    while end < range.end {
        // One virtual array may span many mappings.
        let next = device.pointer_info(end)?;
        if first.kind != PointerKind::Virtual
            || (next.kind, next.device) != (first.kind, first.device)
            || next.extent.end <= end
        {
            return Err(PointerError::Overrun {
                needed: range.end - range.start,
                available: end - range.start,
            });
        }
        end = next.extent.end;
    }
    Ok(first.kind)
}
