//! Host allocation that fails with an error, where `Vec` would abort.

/// An array that host memory has no room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoMemory {
    /// Its rows.
    pub rows: usize,
    /// Its columns.
    pub columns: usize,
}

/// The address space that a helper thread needs: its stack of 2 MiB, and its scratch of a fixed size.
const THREAD_BYTES: usize = 8 << 20;

impl NoMemory {
    /// Whether there is room to start this many `threads` and for them to work. Stacks that took the last of
    /// the address space would leave none for the small allocations that abort if they fail.
    pub fn check_for_threads(threads: usize) -> Result<(), Self> {
        Self::check(threads, THREAD_BYTES / size_of::<f64>())
    }

    /// Whether the system would allocate this many `f64`s now. No page is touched.
    pub fn check(rows: usize, columns: usize) -> Result<(), Self> {
        let mut probe = Vec::<f64>::new();
        let reserved = probe.try_reserve_exact(rows.saturating_mul(columns));
        // Otherwise the compiler may drop an allocation that nothing reads, and call it a success.
        drop(std::hint::black_box(probe));
        reserved.map_err(|_| Self { rows, columns })
    }

    /// An array of zeros, if there is room.
    pub fn zeroed<T: bytemuck::Zeroable>(rows: usize, columns: usize) -> Result<Vec<T>, Self> {
        let len = rows.checked_mul(columns).ok_or(());
        len.and_then(bytemuck::allocation::try_zeroed_vec).map_err(|()| Self { rows, columns })
    }

    /// Makes room in `values` for this many `more`, if there is any.
    pub fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<(), Self> {
        values
            .try_reserve(more)
            .map_err(|_| Self { rows: values.len().saturating_add(more), columns: 1 })
    }

    /// A copy of `values`, if there is room.
    pub fn copied<T: Copy>(values: &[T]) -> Result<Vec<T>, Self> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(values.len())
            .map_err(|_| Self { rows: values.len(), columns: 1 })?;
        copy.extend_from_slice(values);
        Ok(copy)
    }
}
