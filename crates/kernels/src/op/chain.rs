//! Several ops as one. Each block of rows goes through all of them while it is in cache, or on the GPU.

use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use ferrolane_driver::{DeviceInfo, DriverError, Kernel};
use ferrolane_linalg::NoMemory;

use super::{CpuOp, RowOp, TableKey, Tables};
use crate::cpu::panel::PANEL_ROWS;
use crate::cpu::simd::Simd;
use crate::cuda::{DeviceMatrix, Launch, ScratchMemory, TABLES, convert};
use crate::data::{HostMatrix, NonFinite, Output, Precision};

/// The CPU holds about this many bytes between two ops, unless one of them wants more rows.
const TILE_BYTES: usize = 96 << 10;

/// The GPU holds at most this many in each of its two buffers, unless one row has more.
const BUFFER_BYTES: usize = 16 << 20;

/// The alignment of tables and scratch memory on the GPU, in bytes.
const ALIGNMENT: usize = 256;

/// A [`RowOp`] that reports what any of its ops would.
pub struct Chain<'a> {
    ops: Vec<&'a dyn RowOp>,
    /// The most bytes that a row has between two ops, in either's precision.
    row_bytes: usize,
    joined: OnceLock<Result<Joined, NoMemory>>,
    key: TableKey,
}

/// The tables of all the ops, as one.
struct Joined {
    bytes: Vec<u8>,
    /// Where each table of each op starts, unless it is empty.
    offsets: Vec<[Option<usize>; TABLES]>,
}

impl<'a> Chain<'a> {
    /// `None` unless there is an op, and each gives the next its features in no higher a precision than
    /// that one's. None of them may need to [`amend`](RowOp::amend) its results.
    pub fn new(ops: Vec<&'a dyn RowOp>) -> Option<Self> {
        let suits = |pair: &[&dyn RowOp]| {
            let size = pair[0].precision().size();
            pair[0].output_bytes() == pair[1].features() * size
                && size <= pair[1].precision().size()
        };
        let row_bytes =
            ops.get(1..)?.iter().map(|op| op.features() * op.precision().size()).max().unwrap_or(1);
        let (joined, key) = (OnceLock::new(), TableKey::default());
        ops.windows(2).all(suits).then_some(Self { ops, row_bytes, joined, key })
    }

    fn join(&self, gpu: &DeviceInfo) -> Result<Joined, NoMemory> {
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        for op in &self.ops {
            let arrays = op.tables(gpu)?.arrays;
            let room = arrays.iter().map(|array| array.len() + ALIGNMENT).sum();
            bytes.try_reserve(room).map_err(|_| NoMemory { rows: room / 8, columns: 1 })?;
            offsets.push(arrays.map(|array| {
                let offset = bytes.len().next_multiple_of(ALIGNMENT);
                bytes.resize(offset, 0);
                bytes.extend_from_slice(array);
                (!array.is_empty()).then_some(offset)
            }));
        }
        Ok(Joined { bytes, offsets })
    }

    /// The rows that the GPU takes at a time, and the size of a buffer for them.
    fn buffer(&self, wanted: usize) -> (usize, usize) {
        let rows = wanted.min(BUFFER_BYTES / self.row_bytes).max(1);
        (rows, (rows * self.row_bytes).next_multiple_of(ALIGNMENT))
    }
}

impl CpuOp for Chain<'_> {
    fn features(&self) -> usize {
        self.ops[0].features()
    }

    fn precision(&self) -> Precision {
        self.ops[0].precision()
    }

    fn output_bytes(&self) -> usize {
        self.ops[self.ops.len() - 1].output_bytes()
    }

    fn multiply_adds(&self) -> usize {
        let size = self.precision().size();
        self.ops.iter().map(|op| op.multiply_adds() * op.precision().size() / size).sum()
    }

    fn prepare_for_cpu(&self) -> Result<(), NoMemory> {
        self.ops.iter().try_for_each(|op| op.prepare_for_cpu())
    }

    fn batch_rows(&self) -> usize {
        self.ops.iter().map(|op| op.batch_rows()).fold(1, usize::max)
    }

    fn run(&self, simd: Simd, x: &HostMatrix<'_>, out: Output<'_>) -> NonFinite {
        let fitting = (TILE_BYTES / self.row_bytes).max(1).next_multiple_of(PANEL_ROWS);
        let height = fitting.max(self.batch_rows()).min(x.rows()).max(1);
        let words = (height * self.row_bytes).div_ceil(size_of::<u64>());
        let (mut buffers, mut found) = (vec![0_u64; 2 * words], NonFinite::default());
        for first in (0..x.rows()).step_by(height) {
            let (rows, (mut from, mut to)) =
                (height.min(x.rows() - first), buffers.split_at_mut(words));
            for (index, op) in self.ops.iter().enumerate() {
                let x = match index.checked_sub(1).map(|before| self.ops[before]) {
                    None => x.slice(first..first + rows),
                    Some(before) => {
                        let bytes = &cast_slice(from)[..rows * before.output_bytes()];
                        HostMatrix::of_bytes(bytes, before.precision(), op.features())
                    }
                };
                let (start, len) = (first * op.output_bytes(), rows * op.output_bytes());
                found |= match index + 1 == self.ops.len() {
                    // SAFETY: each part is gone before the next is made.
                    true => op.run(simd, &x, unsafe { out.part(start..start + len) }),
                    false => op.run(simd, &x, Output::new(&mut cast_slice_mut::<_, u8>(to)[..len])),
                };
                (from, to) = (to, from);
            }
        }
        found
    }
}

impl RowOp for Chain<'_> {
    fn uses_tensor_cores(&self, gpu: Option<&DeviceInfo>) -> bool {
        let heaviest = self.ops.iter().max_by_key(|op| op.multiply_adds());
        heaviest.is_some_and(|op| op.uses_tensor_cores(gpu))
    }

    fn tables(&self, gpu: &DeviceInfo) -> Result<Tables<'_>, NoMemory> {
        let joined = self.joined.get_or_init(|| self.join(gpu)).as_ref().map_err(|error| *error)?;
        Ok(Tables::new(&self.key, [&joined.bytes]))
    }

    fn fresh_table_bytes(&self) -> usize {
        self.ops.iter().map(|op| op.fresh_table_bytes()).sum()
    }

    fn scratch_bytes(&self, rows: usize, gpu: &DeviceInfo) -> usize {
        let (rows, buffer) = self.buffer(rows);
        2 * buffer + self.ops.iter().map(|op| op.scratch_bytes(rows, gpu)).fold(0, usize::max)
    }

    fn kernels(&self, gpu: &DeviceInfo) -> Vec<Kernel> {
        self.ops.iter().flat_map(|op| op.kernels(gpu)).collect()
    }

    fn reads_input_once(&self) -> bool {
        self.ops[0].reads_input_once()
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), DriverError> {
        let Some(Ok(joined)) = self.joined.get() else { unreachable!("the tables were not made") };
        let ((height, buffer), ptr) = (self.buffer(launch.scratch.rows), launch.scratch.ptr);
        let scratch = ScratchMemory { ptr: ptr + 2 * buffer as u64, rows: height };
        for first in (0..launch.x.rows).step_by(height) {
            let mut x = launch.x.slice(first..launch.x.rows.min(first + height));
            let (mut free, mut other) = (ptr, ptr + buffer as u64);
            for (index, (op, offsets)) in self.ops.iter().zip(&joined.offsets).enumerate() {
                let tables = offsets
                    .map(|offset| offset.map_or(0, |offset| launch.tables[0] + offset as u64));
                let next = self.ops.get(index + 1);
                // SAFETY: the caller's promise. Each buffer holds these rows, and `x` is never in `free`.
                unsafe {
                    if x.dtype != op.precision().dtype() {
                        x = convert(x, op.precision(), free, launch.stream)?;
                        (free, other) = (other, free);
                    }
                    let out =
                        next.map_or(launch.out + (first * op.output_bytes()) as u64, |_| free);
                    super::launch(*op, &Launch { x, tables, out, scratch, ..*launch })?;
                }
                x = DeviceMatrix::packed(
                    free,
                    op.precision(),
                    x.rows,
                    next.map_or(0, |op| op.features()),
                );
                (free, other) = (other, free);
            }
        }
        Ok(())
    }
}
