//! A device array that grows and shrinks in place, on reserved addresses.

use bytemuck::Pod;
use ferrolane_driver::{Stream, release};

use crate::allocator::Allocator;
use crate::buffer::{DeviceBuffer, DeviceSlice, Users};
use crate::error::{AllocError, RefusedBy, Result, byte_len};
use crate::reservation::{Reservation, Span, bytes_in};
use crate::resource::check_same_gpu;

/// Only whole mappings can be unmapped. Smaller ones shrink more exactly; each costs about 0.1 ms.
const LARGEST_MAPPING: usize = 64 << 20;

/// An array whose address is stable and whose growth copies nothing, so that its peak is the
/// larger of its old and new sizes.
///
/// On a GPU without virtual memory it copies into a larger buffer instead, and then it moves.
#[derive(Debug)]
pub struct GrowableBuffer<T> {
    len: usize,
    allocator: Allocator,
    storage: Storage<T>,
}

#[derive(Debug)]
enum Storage<T> {
    Mapped(Mappings),
    Copied(DeviceBuffer<T>),
}

#[derive(Debug)]
struct Mappings {
    allocator: Allocator,
    users: Users,
    reservation: Reservation,
    granularity: usize,
    /// The bytes from the reservation's start that are mapped.
    mapped: usize,
}

impl<T: Pod> GrowableBuffer<T> {
    /// An empty buffer that can grow to the GPU's size, or to the allocator's hard limit.
    pub fn new(allocator: &Allocator, stream: &Stream) -> Result<Self> {
        let device = allocator.device();
        check_same_gpu(device, stream)?;
        let storage = match device.info().virtual_granularity {
            Some(granularity) => {
                let reserved = device.info().total_memory.next_multiple_of(granularity);
                let (allocator, users) = (allocator.clone(), Users::new(stream));
                Storage::Mapped(Mappings {
                    allocator,
                    users,
                    reservation: Reservation::new(device, reserved)?,
                    granularity,
                    mapped: 0,
                })
            }
            None => Storage::Copied(allocator.buffer(0, stream)?),
        };
        Ok(Self { len: 0, allocator: allocator.clone(), storage })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the address stays the same through every resize.
    pub fn is_in_place(&self) -> bool {
        matches!(self.storage, Storage::Mapped(_))
    }

    /// Bytes of device memory behind the buffer.
    pub fn committed_bytes(&self) -> usize {
        match &self.storage {
            Storage::Mapped(mappings) => mappings.mapped,
            Storage::Copied(buffer) => buffer.len() * size_of::<T>(),
        }
    }

    /// The elements.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        self.tail(0)
    }

    fn tail(&self, start: usize) -> DeviceSlice<'_, T> {
        let (base, users) = match &self.storage {
            Storage::Mapped(mappings) => (mappings.reservation.addresses().start, &mappings.users),
            Storage::Copied(buffer) => (buffer.ptr(), buffer.users()),
        };
        DeviceSlice::new(base + (start * size_of::<T>()) as u64, self.len - start, users)
    }

    /// Sets the length. New elements are arbitrary. Giving memory back waits for queued work.
    /// On an error the length and contents are as they were.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let bytes = byte_len::<T>(len)?;
        self.allocator.device().usable()?;
        match &mut self.storage {
            Storage::Mapped(mappings) if bytes > mappings.mapped => mappings.grow(bytes)?,
            Storage::Mapped(mappings) => mappings.shrink(bytes),
            Storage::Copied(old) if len > old.len() || len < self.len.min(old.len() / 4) => {
                // Half as much again keeps repeated appends linear, if there is room for it.
                let roomy = if len > old.len() { len.max(old.len() + old.len() / 2) } else { len };
                let allocate = |len| self.allocator.buffer::<T>(len, old.stream());
                let mut new = allocate(roomy).or_else(|_| allocate(len))?;
                let kept = len.min(self.len);
                new.copy_from_device_at(0, DeviceSlice::new(old.ptr(), kept, old.users()))?;
                *old = new;
            }
            Storage::Copied(_) => {}
        }
        self.len = len;
        Ok(())
    }

    /// Appends from the host, and waits for that.
    pub fn extend_from_host(&mut self, values: &[T]) -> Result<()> {
        self.append(values.len(), |tail| tail.write_from_host(values))
    }

    /// Queues an append from device memory.
    pub fn extend_from_device(&mut self, values: DeviceSlice<'_, T>) -> Result<()> {
        self.append(values.len(), |tail| tail.write_from_device(values))
    }

    fn append(
        &mut self,
        count: usize,
        write: impl FnOnce(DeviceSlice<'_, T>) -> Result<()>,
    ) -> Result<()> {
        let old_len = self.len;
        self.resize(old_len.saturating_add(count))?;
        write(self.tail(old_len)).inspect_err(|_| self.len = old_len)
    }
}

impl Mappings {
    fn grow(&mut self, bytes: usize) -> Result<()> {
        let (before, target) = (self.mapped, bytes.next_multiple_of(self.granularity));
        let addresses = self.reservation.addresses().clone();
        if target > bytes_in(&addresses) {
            let refused_by = RefusedBy::Driver("cuMemAddressReserve");
            return Err(AllocError::out_of_memory(target - before, before, refused_by));
        }
        while self.mapped < target {
            let step =
                (target - self.mapped).min(LARGEST_MAPPING.next_multiple_of(self.granularity));
            let start = addresses.start + self.mapped as u64;
            let mapped = self.allocator.outside_the_stack(step, || {
                // SAFETY: the pages are inside our reservation, and past every mapping.
                unsafe { self.reservation.map(&(start..start + step as u64)) }
                    .map_err(|error| AllocError::from_allocation(error, target - before, before))
            });
            if let Err(error) = mapped {
                self.unmap_beyond(before);
                return Err(error);
            }
            self.mapped += step;
        }
        Ok(())
    }

    /// The highest mapping, if it lies wholly past `bytes`.
    fn last_beyond(&self, bytes: usize) -> Option<Span> {
        let addresses = self.reservation.addresses();
        self.reservation
            .mappings_within(&(addresses.start + bytes as u64..addresses.end))
            .next_back()
    }

    fn shrink(&mut self, bytes: usize) {
        if self.last_beyond(bytes).is_some()
            && release("mapped memory", || self.users.joined()?.synchronize())
        {
            self.unmap_beyond(bytes);
        }
    }

    /// Unmaps what lies wholly past `bytes`. No queued work may be using it.
    fn unmap_beyond(&mut self, bytes: usize) {
        while let Some(mapping) = self.last_beyond(bytes) {
            // SAFETY: this is one whole mapping, which nothing uses.
            if !unsafe { self.reservation.unmap(&mapping) } {
                return;
            }
            self.allocator.back_from_outside(bytes_in(&mapping));
            self.mapped -= bytes_in(&mapping);
        }
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
