//! The sparse rows of a fit, checked once, and passes over them.

use std::ops::Range;
use std::time::Instant;

use ferrolane_kernels::{CsrError, CsrMatrix, CsrRows, Form, NoMemory, Simd, SparseRow};

use super::{each_checked, parts_of, record, split};
use crate::error::{Result, check_not_empty};
use crate::exec::workers::Workers;
use crate::runtime::Runtime;

/// Parts that share a set of sums do at least this much work for each sum, to repay merging them.
const WORK_PER_SUM: usize = 8;

/// Consecutive rows of a fit.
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
    /// Checks `x`, runs `fit` on its canonical rows, and records the call. The fit takes about `multiply_adds` for
    /// each entry in a pass, and `weights` has one for each row.
    pub fn run<T>(
        executor: (&Runtime, Workers<'a>),
        method: &'static str,
        input: (&CsrMatrix<'a>, Option<&'a [f64]>),
        multiply_adds: usize,
        fit: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        Self::run_in(Form::Canonical, executor, method, input, multiply_adds, fit)
    }

    /// Like [`run`](Self::run), with the rows in `form`. Products and column statistics do not need
    /// canonical rows.
    pub fn run_in<T>(
        form: Form,
        executor: (&Runtime, Workers<'a>),
        method: &'static str,
        input: (&CsrMatrix<'a>, Option<&'a [f64]>),
        multiply_adds: usize,
        fit: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let began = Instant::now();
        let result = fit(&Self::new(form, executor, input, multiply_adds)?)?;
        record(method, input.0.shape().0, began);
        Ok(result)
    }

    /// Checks `x`, for a fit that records its own call.
    pub fn new(
        form: Form,
        (runtime, workers): (&Runtime, Workers<'a>),
        (x, weights): (&CsrMatrix<'a>, Option<&'a [f64]>),
        multiply_adds: usize,
    ) -> Result<Self> {
        let ((rows, features), simd) = (x.shape(), runtime.config().simd);
        check_not_empty((rows, features))?;
        let ranges = parts_of(x, multiply_adds);
        let parts = make_parts(workers, ranges.len(), |index| {
            let rows = ranges[index].clone();
            let weights = weights.map(|weights| &weights[rows.clone()]);
            Ok(Part { x: x.load(rows.clone(), form)?, rows, weights })
        })?;
        Ok(Self { parts, features, weights, workers, simd })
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

    /// Dense copies of these rows, one after another.
    pub fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>> {
        let mut values = NoMemory::zeroed(rows.len(), self.features)?;
        for (dense, &row) in values.chunks_exact_mut(self.features).zip(rows) {
            self.row(row).entries().for_each(|(column, value)| dense[column] = value);
        }
        Ok(values)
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
        self.fold((len, multiply_adds), add, |total, sum| total + sum)
    }

    /// The same for numbers that start at zero and are combined by `merge`.
    pub fn fold(
        &self,
        (len, multiply_adds): (usize, usize),
        add: impl Fn(&Part<'a>, &mut [f64]) -> Result<(), NoMemory> + Sync,
        merge: impl Fn(f64, f64) -> f64 + Sync,
    ) -> Result<Vec<f64>> {
        let work = (self.entries() + self.shape().0).saturating_mul(multiply_adds);
        let count = (work / WORK_PER_SUM / len).clamp(1, self.parts.len());
        let groups: Vec<_> = self.parts.chunks(self.parts.len().div_ceil(count)).collect();
        let mut total = Vec::new();
        let make = |group: usize| {
            let mut sums = NoMemory::zeroed(len, 1)?;
            let should_continue = |_: &_| self.workers.cancellation.check().is_ok();
            groups[group]
                .iter()
                .take_while(should_continue)
                .try_for_each(|part| add(part, &mut sums))?;
            Ok(sums)
        };
        self.workers.try_in_order(groups.len(), make, |group, sums| match group {
            0 => total = sums,
            _ => total.iter_mut().zip(sums).for_each(|(total, sum)| *total = merge(*total, sum)),
        })?;
        Ok(total)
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
