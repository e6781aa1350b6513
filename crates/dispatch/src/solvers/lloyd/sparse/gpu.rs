//! The sparse rows of a fit on the GPU: their labels, whole iterations, and k-means++.

use std::ops::RangeInclusive;

use ferrolane_alloc::DeviceBuffer;
use ferrolane_kernels::cuda::{DeviceMatrix, convert};
use ferrolane_kernels::ops::kmeans::Centres;
use ferrolane_kernels::ops::kmeans::sparse_gpu::{
    BLOCK_ROWS, Report, SparsePass, fixed_point_unit,
};
use ferrolane_kernels::{ExactSum, NoMemory, Precision};
use ndarray::Array2;

use crate::error::Result;
use crate::exec::gpu::GpuSession;
use crate::exec::sparse::{ResidentCsr, SparseDataset};
use crate::solvers::lloyd::passes::{Draw, InPlace, Move, Seeding};

/// The state of a fit. Every buffer is freed on the session's stream.
pub struct OnGpu<'a> {
    session: &'a GpuSession<'a>,
    data: &'a SparseDataset<'a>,
    x: ResidentCsr,
    /// Both are `[feature][centre]`. `spare` takes the means, and centres on their way to or from the host.
    centres: DeviceBuffer<f64>,
    spare: DeviceBuffer<f64>,
    norms: DeviceBuffer<[f64; 2]>,
    labels: DeviceBuffer<i32>,
    distances: DeviceBuffer<f64>,
    /// The exact sums by label and their unit, unless the terms differ too much in size.
    sums: Option<(DeviceBuffer<i128>, f64)>,
    report: DeviceBuffer<Report>,
    /// Whether labels changed in an iteration that had to be given up.
    has_changed: bool,
}

impl<'a> OnGpu<'a> {
    pub fn new(
        session: &'a GpuSession<'a>,
        data: &'a SparseDataset<'a>,
        clusters: usize,
    ) -> Result<Self> {
        let (rows, features) = data.shape();
        let mut labels = session.buffer(rows)?;
        labels.fill_bytes(0xff)?;
        let sums = fixed_point_unit(magnitudes_of_terms(data)?, rows).map(|unit| -> Result<_> {
            let mut sums = session.buffer((features + 1) * clusters)?;
            Ok(sums.fill_bytes(0).map(|()| (sums, unit))?)
        });
        Ok(Self {
            centres: session.buffer(features * clusters)?,
            spare: session.buffer(features * clusters)?,
            norms: session.buffer(clusters)?,
            distances: session.buffer(rows)?,
            report: session.buffer(1)?,
            sums: sums.transpose()?,
            x: ResidentCsr::new(session, data)?,
            has_changed: false,
            labels,
            session,
            data,
        })
    }

    /// Whether it can take whole iterations.
    pub fn keeps_sums(&self) -> bool {
        self.sums.is_some()
    }

    /// Writes each row's label to `labels`, and says whether none has changed.
    pub fn label(&mut self, centres: &Centres, labels: &mut [i32]) -> Result<bool> {
        self.load(centres)?;
        let report = self.pass(false)?;
        self.labels.as_slice().copy_to_host(labels)?;
        Ok(!std::mem::take(&mut self.has_changed) && report.changed == 0.0)
    }

    /// Each row's squared distance to the centre that last labelled it.
    pub fn distances(&self) -> Result<Vec<f64>> {
        self.on_host(&self.distances)
    }

    /// The state of a run of k-means++ that has this many `trials` for each centre.
    pub fn seeds(&self, trials: usize) -> Result<Seeds<'_>> {
        let ((rows, features), session) = (self.data.shape(), self.session);
        Ok(Seeds {
            table: session.buffer(features.saturating_mul(trials))?,
            norms: session.buffer(trials)?,
            if_chosen: session.buffer(rows.saturating_mul(trials))?,
            closest: session.buffer(rows)?,
            has_closest: false,
            fit: self,
        })
    }

    fn rows(&self) -> SparsePass {
        let (ResidentCsr { pointers, columns, values, weights }, shape) =
            (&self.x, self.data.shape());
        SparsePass {
            pointers: pointers.ptr(),
            columns: columns.ptr(),
            values: values.ptr(),
            weights: weights.ptr(),
            rows: shape.0 as i64,
            features: shape.1 as i64,
            ..SparsePass::default()
        }
    }

    fn pass(&mut self, takes_means: bool) -> Result<Report> {
        assert!(self.keeps_sums() || !takes_means);
        self.report.fill_bytes(0)?;
        let (sums, unit) = self.sums.as_ref().map_or((0, 1.0), |(sums, unit)| (sums.ptr(), *unit));
        let pass = SparsePass {
            centres: self.centres.ptr(),
            norms: self.norms.ptr(),
            count: self.norms.len() as i64,
            labels: self.labels.ptr(),
            distances: self.distances.ptr(),
            sums,
            unit,
            means: if takes_means { self.spare.ptr() } else { 0 },
            report: self.report.ptr(),
            ..self.rows()
        };
        // SAFETY: the rows are checked and canonical, and `new` has given the buffers these sizes.
        unsafe { pass.label(&self.session.stream) }?;
        Ok(self.report.to_vec()?[0])
    }

    /// Queues a copy of the row-major `from`, which has this many `rows`, to `to` by column.
    fn transpose(
        &self,
        from: &DeviceBuffer<f64>,
        rows: usize,
        to: &DeviceBuffer<f64>,
    ) -> Result<()> {
        assert_eq!(from.len(), to.len());
        let (cols, double) = (from.len() / rows, Precision::Double);
        let packed = DeviceMatrix::packed(from.ptr(), double, cols, rows);
        let transposed = DeviceMatrix { row_stride: 1, col_stride: cols as isize, ..packed };
        // SAFETY: both buffers have room for the matrix.
        Ok(unsafe { convert(transposed, double, to.ptr(), &self.session.stream) }.map(drop)?)
    }

    fn on_host(&self, buffer: &DeviceBuffer<f64>) -> Result<Vec<f64>> {
        let mut values = NoMemory::zeroed(buffer.len(), 1)?;
        buffer.as_slice().copy_to_host(&mut values)?;
        Ok(values)
    }
}

impl InPlace for OnGpu<'_> {
    fn load(&mut self, centres: &Centres) -> Result<()> {
        self.spare.copy_from_host(centres.values())?;
        self.transpose(&self.spare, centres.count(), &self.centres)
    }

    fn iterate(&mut self, measures_inertia: bool) -> Result<Option<Move>> {
        let report = self.pass(true)?;
        if report.weightless != 0.0 {
            self.has_changed = report.changed != 0.0;
            return Ok(None);
        }
        std::mem::swap(&mut self.centres, &mut self.spare);
        let inertia = || self.distances().map(|each| ExactSum::weighted(&each, self.data.weights));
        Ok(Some(Move {
            shift: report.shifts.iter().sum(),
            is_settled: report.changed == 0.0,
            inertia: measures_inertia.then(inertia).transpose()?,
        }))
    }

    fn fetch(&mut self) -> Result<Vec<f64>> {
        self.transpose(&self.centres, self.data.features, &self.spare)?;
        self.on_host(&self.spare)
    }
}

/// The state of k-means++.
pub struct Seeds<'a> {
    fit: &'a OnGpu<'a>,
    /// The candidates, as `[feature][candidate]`.
    table: DeviceBuffer<f64>,
    norms: DeviceBuffer<[f64; 2]>,
    /// Each row's squared distance to the nearest centre so far, once there is one.
    closest: DeviceBuffer<f64>,
    has_closest: bool,
    /// What that would be if each of the last candidates were chosen, as `[candidate][row]`.
    if_chosen: DeviceBuffer<f64>,
}

impl Seeding for Seeds<'_> {
    fn potentials(&mut self, candidates: &[usize]) -> Result<Array2<f64>> {
        let (session, rows, count) = (self.fit.session, self.closest.len(), candidates.len());
        assert!(count <= self.norms.len() && candidates.iter().all(|&row| row < rows));
        let blocks = rows.div_ceil(BLOCK_ROWS);
        let (numbers, totals) =
            (session.copy_of(Some(candidates))?, session.buffer(blocks * count)?);
        self.table.fill_bytes(0)?;
        let pass = SparsePass {
            centres: self.table.ptr(),
            norms: self.norms.ptr(),
            count: count as i64,
            distances: self.if_chosen.ptr(),
            closest: if self.has_closest { self.closest.ptr() } else { 0 },
            candidates: numbers.ptr(),
            report: totals.ptr(),
            ..self.fit.rows()
        };
        // SAFETY: the rows are checked and canonical, the candidates exist, and the buffers have room.
        unsafe { pass.measure_candidates(&session.stream) }?;
        let totals = Array2::from_shape_vec((blocks, count), self.fit.on_host(&totals)?);
        Ok(totals.expect("there is a total for each block and candidate"))
    }

    fn keep(&mut self, candidate: usize) -> Result<()> {
        let rows = self.closest.len();
        let chosen = self.if_chosen.as_slice().get(candidate * rows..(candidate + 1) * rows);
        self.has_closest = true;
        Ok(self.closest.copy_from_device(chosen.expect("it was a candidate"))?)
    }

    fn locate(&self, draws: &[Draw]) -> Result<Vec<usize>> {
        let locate = |draw: &Draw| {
            let first = draw.block * BLOCK_ROWS;
            let block =
                self.closest.as_slice().get(first..self.closest.len().min(first + BLOCK_ROWS));
            let closest = block.expect("the block has rows").to_vec()?;
            Ok(draw.row(first, &closest, self.fit.data.weights))
        };
        draws.iter().map(locate).collect()
    }
}

/// Bounds on the terms of the clusters' sums that are not zero: weighted entries, and weights.
fn magnitudes_of_terms(data: &SparseDataset<'_>) -> Result<RangeInclusive<f64>> {
    let widen = |(least, most): (f64, f64), &value: &f64| {
        let size = if value == 0.0 { most } else { value.abs() };
        (if size < least { size } else { least }, if size > most { size } else { most })
    };
    let mut entries = (1.0, 1.0);
    data.workers.in_order(
        data.parts.len(),
        |part| data.parts[part].x.values().iter().fold((1.0, 1.0), widen),
        |_, (least, most)| entries = [least, most].iter().fold(entries, widen),
    )?;
    let weights = data.weights.unwrap_or_default();
    let first = weights.iter().find(|&&weight| weight != 0.0).map_or(1.0, |weight| weight.abs());
    let weights = weights.iter().fold((first, first), widen);
    Ok(entries.0 * weights.0..=entries.1 * weights.1)
}
