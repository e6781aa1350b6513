//! Sparse input: maps over its rows and the passes of a fit on the CPU, and a copy on the GPU.
//!
//! The rows are cut into parts by their entries alone, so no bit depends on the thread count.

mod columns;
mod dataset;
mod owned;
mod resident;

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use ferrolane_kernels::{CsrError, CsrMatrix, CsrRows, Form, NoMemory, SparseOp};

pub use self::columns::RawMoments;
pub use self::dataset::{Part, SparseDataset};
pub use self::owned::OwnedCsr;
pub use self::resident::ResidentCsr;
use super::workers::Workers;
use crate::call::{self, Call, Reason, Route};
use crate::cancellation::Cancellation;
use crate::error::{Result, check_features, check_not_empty};
use crate::runtime::Runtime;

/// A part has about this many entries: enough to repay waking a thread, and few enough to be read
/// again from the second-level cache.
const PART_ENTRIES: usize = 32 << 10;

/// A row costs as much as this many entries, even if it is empty.
const ENTRIES_PER_ROW: usize = 4;

/// An op with up to this many multiply-adds for each entry gets whole parts. A heavier one gets
/// smaller parts, so that its results for one stay small too.
const LIGHT_MULTIPLY_ADDS: usize = 16;

/// Runs of rows that cost about as much as each other, for an op of these `multiply_adds` an entry.
fn parts_of(x: &CsrMatrix<'_>, multiply_adds: usize) -> Vec<Range<usize>> {
    let (rows, share) = (x.shape().0, PART_ENTRIES / multiply_adds.div_ceil(LIGHT_MULTIPLY_ADDS));
    let cost_before = |row: usize| x.entries_before(row) + ENTRIES_PER_ROW * row;
    let (mut parts, mut first) = (Vec::new(), 0);
    while first < rows {
        // Bisection finds the first row at which the part has its share.
        let (limit, mut low, mut end) = (cost_before(first) + share, first, rows);
        while end - low > 1 {
            let middle = low.midpoint(end);
            *(if cost_before(middle) < limit { &mut low } else { &mut end }) = middle;
        }
        parts.push(first..end);
        first = end;
    }
    parts
}

/// `values` in consecutive runs of these `lengths`.
fn split<T>(mut values: &mut [T], lengths: impl Iterator<Item = usize>) -> Vec<&mut [T]> {
    lengths.map(|len| values.split_off_mut(..len).unwrap_or_default()).collect()
}

/// [`Workers::each`] for jobs that read input. After one has failed, the rest are skipped.
fn each_checked<I: ExactSizeIterator + Send>(
    workers: Workers<'_>,
    items: I,
    job: impl Fn(I::Item) -> Result<(), CsrError> + Sync,
) -> Result<()> {
    let failure = OnceLock::new();
    workers.each(items, |item| {
        if failure.get().is_none() {
            _ = job(item).map_err(|error| failure.set(error));
        }
    })?;
    failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
}

fn record(method: &'static str, rows: usize, began: Instant) {
    let (route, reason) = (Route::Cpu, Reason::SparseInput);
    call::record(Call { method, rows, route, reason, elapsed: began.elapsed() });
}

/// The results of `op` as `[row][output]`, each passed through `convert`.
pub fn map_sparse<T: bytemuck::Zeroable + Send>(
    runtime: &Runtime,
    method: &'static str,
    (op, convert): (&dyn SparseOp, impl Fn(f64) -> T + Sync),
    x: &CsrMatrix<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<Vec<T>> {
    let (began, (rows, found), outputs) = (Instant::now(), x.shape(), op.outputs());
    check_features(found, op.features())?;
    check_not_empty((rows, found))?;
    let (mut out, parts) = (NoMemory::zeroed(rows, outputs)?, parts_of(x, op.multiply_adds()));
    let shares = split(&mut out, parts.iter().map(|rows| rows.len() * outputs));
    let workers = Workers::new(runtime.threads, cancellation);
    each_checked(workers, parts.into_iter().zip(shares), |(rows, share)| {
        let mut results = NoMemory::zeroed(rows.len(), outputs)?;
        op.run(runtime.config().simd, &x.load(rows, op.form())?, &mut results)?;
        share.iter_mut().zip(results).for_each(|(out, result)| *out = convert(result));
        Ok(())
    })?;
    record(method, rows, began);
    Ok(out)
}

/// A new value for each stored entry. `map` writes those of some rows, which are as they are stored.
pub fn map_entries<T: bytemuck::Zeroable + Send>(
    runtime: &Runtime,
    method: &'static str,
    map: impl Fn(&CsrRows<'_>, &mut [T]) + Sync,
    x: &CsrMatrix<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<Vec<T>> {
    let (began, rows, parts) = (Instant::now(), x.shape().0, parts_of(x, 1));
    let mut out = NoMemory::zeroed(x.entries_before(rows), 1)?;
    let entries = |rows: &Range<usize>| x.entries_before(rows.end) - x.entries_before(rows.start);
    let shares = split(&mut out, parts.iter().map(entries));
    let workers = Workers::new(runtime.threads, cancellation);
    each_checked(workers, parts.into_iter().zip(shares), |(rows, share)| {
        x.load(rows, Form::AsStored).map(|x| map(&x, share))
    })?;
    record(method, rows, began);
    Ok(out)
}

/// Fails if `x` is malformed, or has values that are not finite.
pub fn check_sparse(
    runtime: &Runtime,
    x: &CsrMatrix<'_>,
    cancellation: &Cancellation<'_>,
) -> Result<()> {
    let workers = Workers::new(runtime.threads, cancellation);
    each_checked(workers, parts_of(x, 1).into_iter(), |rows| x.load(rows, Form::AsStored).map(drop))
}
