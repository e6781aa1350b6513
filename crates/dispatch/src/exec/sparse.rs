//! Sparse input, which runs on the CPU: maps over its rows, and the passes of a fit.
//!
//! The rows are cut into parts by their entries alone, so no bit depends on the thread count.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use ferrolane_kernels::{CsrError, CsrMatrix, CsrRows, Form, NoMemory, Simd, SparseOp, SparseRow};

use super::workers::Workers;
use crate::call::{self, Call, Reason, Route};
use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::runtime::Runtime;

/// A part has about this many entries: enough to repay waking a thread, and few enough to be read
/// again from the second-level cache.
const PART_ENTRIES: usize = 32 << 10;

/// A row costs as much as this many entries, even if it is empty.
const ENTRIES_PER_ROW: usize = 4;

/// An op with up to this many multiply-adds for each entry gets whole parts. A heavier one gets
/// smaller parts, so that its results for one stay small too.
const LIGHT_MULTIPLY_ADDS: usize = 16;

/// Parts that share a set of sums do at least this much work for each sum, to repay merging them.
const WORK_PER_SUM: usize = 8;

/// Runs of rows that cost about as much as each other, for an op of these `multiply_adds` an entry.
fn parts_of(x: &CsrMatrix<'_>, multiply_adds: usize) -> Vec<Range<usize>> {
    let (rows, share) = (x.shape().0, PART_ENTRIES / multiply_adds.div_ceil(LIGHT_MULTIPLY_ADDS));
    let cost_before = |row: usize| x.entries_before(row) + ENTRIES_PER_ROW * row;
    let (mut parts, mut first) = (Vec::new(), 0);
    while first < rows {
        let limit = cost_before(first) + share;
        let end = (first + 1..rows).find(|&row| cost_before(row) >= limit).unwrap_or(rows);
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
    match op.features() {
        expected if found != expected => Err(Error::FeatureMismatch { found, expected }),
        _ if rows == 0 => Err(Error::NoRows),
        _ => Ok(()),
    }?;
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

/// Consecutive canonical rows of a fit.
pub struct Part<'a> {
    /// Their numbers among all the rows.
    pub rows: Range<usize>,
    pub x: CsrRows<'a>,
    pub weights: Option<&'a [f64]>,
}

impl Part<'_> {
    /// The weight of one of its rows, counted from its first.
    #[inline(always)]
    pub fn weight(&self, row: usize) -> f64 {
        self.weights.map_or(1.0, |weights| weights[row])
    }
}

/// The checked rows of a fit, of which there is at least one, and the threads that may read them.
pub struct SparseDataset<'a> {
    pub parts: Vec<Part<'a>>,
    pub features: usize,
    pub weights: Option<&'a [f64]>,
    pub workers: Workers<'a>,
    pub simd: Simd,
}

impl<'a> SparseDataset<'a> {
    /// Checks `x`, runs `fit` on it, and records the call. The fit takes about `multiply_adds` for
    /// each entry in a pass, and `weights` has one for each row.
    pub fn run<T>(
        (runtime, workers): (&Runtime, Workers<'a>),
        method: &'static str,
        (x, weights): (&CsrMatrix<'a>, Option<&'a [f64]>),
        multiply_adds: usize,
        fit: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let (began, (rows, features), simd) = (Instant::now(), x.shape(), runtime.config().simd);
        if rows == 0 {
            return Err(Error::NoRows);
        }
        let ranges = parts_of(x, multiply_adds);
        let parts = make_parts(workers, ranges.len(), |index| {
            let rows = ranges[index].clone();
            let weights = weights.map(|weights| &weights[rows.clone()]);
            Ok(Part { x: x.load(rows.clone(), Form::Canonical)?, rows, weights })
        })?;
        let result = fit(&Self { parts, features, weights, workers, simd })?;
        record(method, rows, began);
        Ok(result)
    }

    /// The number of rows and of features.
    pub fn shape(&self) -> (usize, usize) {
        (self.parts.last().map_or(0, |part| part.rows.end), self.features)
    }

    /// The number of entries.
    pub fn entries(&self) -> usize {
        self.parts.iter().map(|part| part.x.entries()).sum()
    }

    /// One row.
    pub fn row(&self, row: usize) -> SparseRow<'_> {
        let part = &self.parts[self.parts.partition_point(|part| part.rows.end <= row)];
        part.x.row(row - part.rows.start)
    }

    /// A copy with `origin` taken from each row, or `None` if that is all zeros. A column in which
    /// it is not zero has an entry in every row of the copy.
    pub fn shifted(&self, origin: &[f64]) -> Result<Option<Self>> {
        let shifts: Vec<_> =
            origin.iter().copied().enumerate().filter(|&(_, shift)| shift != 0.0).collect();
        if shifts.is_empty() {
            return Ok(None);
        }
        let parts = make_parts(self.workers, self.parts.len(), |index| {
            let Part { rows, x, weights } = &self.parts[index];
            Ok(Part { rows: rows.clone(), x: x.shifted(&shifts)?, weights: *weights })
        })?;
        Ok(Some(Self { parts, ..*self }))
    }

    /// Calls `job` with each part and its share of `out`, which has equally many values for each row.
    pub fn each<T: Send>(
        &self,
        out: &mut [T],
        job: impl Fn(&Part<'a>, &mut [T]) -> Result<(), NoMemory> + Sync,
    ) -> Result<()> {
        let width = out.len() / self.shape().0;
        let shares = split(out, self.parts.iter().map(|part| part.rows.len() * width));
        self.workers.try_each(self.parts.iter().zip(shares), |(part, share)| job(part, share))
    }

    /// The total of the `len` sums that `add` adds each part to, in `multiply_adds` for each entry.
    pub fn sum(
        &self,
        (len, multiply_adds): (usize, usize),
        add: impl Fn(&Part<'a>, &mut [f64]) -> Result<(), NoMemory> + Sync,
    ) -> Result<Vec<f64>> {
        let work = (self.entries() + self.shape().0).saturating_mul(multiply_adds);
        let count = (work / WORK_PER_SUM / len).clamp(1, self.parts.len());
        let groups: Vec<_> = self.parts.chunks(self.parts.len().div_ceil(count)).collect();
        let mut total = Vec::new();
        let make = |group: usize| {
            let mut sums = NoMemory::zeroed(len, 1)?;
            let go_on = |_: &_| self.workers.cancellation.check().is_ok();
            groups[group].iter().take_while(go_on).try_for_each(|part| add(part, &mut sums))?;
            Ok(sums)
        };
        self.workers.try_in_order(groups.len(), make, |group, sums| match group {
            0 => total = sums,
            _ => total.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum),
        })?;
        Ok(total)
    }

    /// The raw moments of each column, with or without the weights.
    pub fn moments(&self, is_weighted: bool) -> Result<Vec<RawMoments>> {
        let sums = self.sum((3 * self.features, 3), |part, sums| {
            let columns = bytemuck::cast_slice_mut::<_, RawMoments>(sums);
            for (index, row) in part.x.iter().enumerate() {
                let weight = if is_weighted { part.weight(index) } else { 1.0 };
                for (column, value) in row.entries() {
                    let RawMoments { entries, sum, squares } = &mut columns[column];
                    *entries += 1.0;
                    *sum += weight * value;
                    *squares += weight * value * value;
                }
            }
            Ok(())
        })?;
        Ok(NoMemory::copied(bytemuck::cast_slice(&sums))?)
    }
}

fn make_parts<'a>(
    workers: Workers<'_>,
    count: usize,
    make: impl Fn(usize) -> Result<Part<'a>, CsrError> + Sync,
) -> Result<Vec<Part<'a>>> {
    let mut parts: Vec<_> = (0..count).map(|_| None).collect();
    each_checked(workers, parts.iter_mut().enumerate(), |(index, slot)| {
        make(index).map(|part| *slot = Some(part))
    })?;
    Ok(parts.into_iter().flatten().collect())
}

/// The sums of one column about zero.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct RawMoments {
    /// The rows that have an entry in it.
    entries: f64,
    pub sum: f64,
    pub squares: f64,
}

impl RawMoments {
    /// Below this share of the squares, a variance would lose two digits to cancellation.
    const LEAST_VARIANCE: f64 = 1e-2;

    /// What to take from the column so that centring its sums cancels little: its mean, or zero. Only
    /// a column with entries in most `rows` is shifted, so that shifting at most doubles the entries.
    pub fn shift(&self, rows: usize, total_weight: f64) -> f64 {
        let mean = self.sum / total_weight;
        let cancels = self.squares - mean * self.sum < Self::LEAST_VARIANCE * self.squares;
        if cancels && 2.0 * self.entries >= rows as f64 { mean } else { 0.0 }
    }
}
