//! The passes of a fit over rows in host memory. Labelling may stream them through the GPU.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferrolane_alloc::lock;
use ferrolane_kernels::ops::kmeans::seeding::Sketch;
use ferrolane_kernels::ops::kmeans::{Centres, pass};
use ferrolane_kernels::ops::scaling::ColumnMoments;
use ferrolane_kernels::{ExactSum, HostMatrix, NoMemory, Order, Output, PANEL_ROWS, RowOp};

use super::host_seeding::{self, Seeds};
use super::passes::{ClusterSums, Clustering, Passes, Spread, Step};
use super::relocation::Relocation;
use super::running_sums::RunningSums;
use super::seeding::PlusPlus;
use super::skipping::Skipping;
use crate::call::{Call, Route, last_call};
use crate::error::Result;
use crate::exec::dataset::{HostRows, Pass, RUN_BYTES};
use crate::exec::on_host;
use crate::exec::queue::ResultSink;
use crate::exec::workers::Workers;
use crate::runtime::Runtime;

/// The most bytes of rows that are converted once for a whole fit, and not again in each pass.
const MAX_CONVERTED_BYTES: usize = 64 << 20;

/// Column-major rows of fewer bytes than this are read about as fast as they are.
const WIDE_ROW_BYTES: usize = 128;

/// `x` as packed rows in `storage` if it is small and slow to read, and otherwise `x` itself.
pub fn converted_if_small<'a>(
    x: HostMatrix<'a>,
    storage: &'a mut Vec<u64>,
    workers: Workers<'_>,
) -> Result<HostMatrix<'a>> {
    let precision = x.precision();
    let row_bytes = x.cols() * precision.size();
    let bytes = x.rows().saturating_mul(row_bytes);
    let is_slow = match x.order() {
        Order::RowMajor => x.as_packed_rows(precision).is_none(),
        Order::ColumnMajor => row_bytes >= WIDE_ROW_BYTES,
    };
    if !is_slow || bytes > MAX_CONVERTED_BYTES {
        return Ok(x);
    }
    *storage = NoMemory::zeroed(bytes.div_ceil(size_of::<u64>()), 1)?;
    let packed = &mut bytemuck::cast_slice_mut::<_, u8>(storage)[..bytes];
    let height = (RUN_BYTES / row_bytes).max(1).next_multiple_of(PANEL_ROWS);
    workers.each(packed.chunks_mut(height * row_bytes).enumerate(), |(run, out)| {
        let rows = x.slice(run * height..run * height + out.len() / row_bytes);
        rows.pack(precision, Order::RowMajor, Output::new(out));
    })?;
    Ok(HostMatrix::of_bytes(packed, precision, x.cols()))
}

pub struct OnHost<'a> {
    data: HostRows<'a>,
    /// The runtime that routes each labelling, unless all of them stay on the CPU.
    router: Option<&'a Runtime>,
    /// The last routed labelling that used the GPU, or else the last of all.
    pub routed: Option<Call>,
    labels: Vec<i32>,
    /// Present once a step has been taken with bounds, with that step's sums.
    skipping: Option<Skipping>,
    sums: Option<RunningSums>,
    /// What the runs of k-means++ share.
    sketch: Option<Sketch>,
}

impl<'a> OnHost<'a> {
    pub fn new(data: HostRows<'a>, router: Option<&'a Runtime>) -> Result<Self> {
        let labels = NoMemory::zeroed(data.x.rows(), 1)?;
        Ok(Self { data, router, routed: None, labels, skipping: None, sums: None, sketch: None })
    }

    /// Labels every row, and then calls `add` as [`HostRows::sum`] does. Also says
    /// whether every label stayed as it was.
    fn label_and_sum(
        &mut self,
        centres: &Centres,
        len: usize,
        add: impl Fn(&Self, &HostMatrix<'_>, Range<usize>, &[i32], &mut [f64]) + Sync,
    ) -> Result<Step> {
        // The screen's bound allows for rounding the centres, so the input alone sets the precision.
        let op = centres.single_use_op(self.data.x.precision(), self.data.x.rows());
        let routed = self.router.map(|runtime| self.label_on(runtime, &*op)).transpose()?;
        if routed.is_none() {
            op.prepare_for_cpu()?;
        }
        let (mut labels, has_changed) = (std::mem::take(&mut self.labels), AtomicBool::new(false));
        let sums = self.data.sum(
            Pass { multiply_adds: centres.count(), sums: len },
            &mut labels,
            |x, rows, labels, sums| {
                let before = labels.to_vec();
                match &routed {
                    Some(routed) => labels.copy_from_slice(&routed[rows.clone()]),
                    None => _ = op.run(self.data.simd, x, Output::new(labels)),
                }
                if !has_changed.load(Relaxed) && *labels != before {
                    has_changed.store(true, Relaxed);
                }
                add(self, x, rows, labels, sums);
            },
        );
        self.labels = labels;
        let sums = ClusterSums::new(sums?, centres.features());
        Ok(Step { sums, is_settled: !has_changed.into_inner() })
    }

    /// The values of the [`ClusterSums`] for these `labels`.
    pub fn sum_by(&self, clusters: usize, labels: &[i32], origin: &[f64]) -> Result<Vec<f64>> {
        self.data.sum::<()>(
            Pass { multiply_adds: clusters, sums: clusters * (origin.len() + 1) },
            &mut [],
            |x, rows, _, sums| {
                self.add_by_label(x, rows.clone(), &labels[rows], origin, sums);
            },
        )
    }

    fn label_on(&mut self, runtime: &Runtime, op: &dyn RowOp) -> Result<Vec<i32>> {
        let mut labels = NoMemory::zeroed(self.data.x.rows(), 1)?;
        let sink = ResultSink::Array(Output::new(&mut labels));
        on_host(
            runtime,
            "a step of KMeans.fit",
            op,
            &self.data.x,
            sink,
            self.data.workers.cancellation,
        )?;
        let on_cpu = |call: &Call| call.route == Route::Cpu;
        if let Some(call) =
            last_call().filter(|call| !on_cpu(call) || self.routed.iter().all(on_cpu))
        {
            self.routed = Some(call);
        }
        Ok(labels)
    }

    fn add_by_label(
        &self,
        x: &HostMatrix<'_>,
        rows: Range<usize>,
        labels: &[i32],
        origin: &[f64],
        sums: &mut [f64],
    ) {
        pass::add_by_label(
            self.data.simd,
            x,
            labels,
            self.data.weights.map(|weights| &weights[rows]),
            origin,
            sums,
        );
    }

    fn add_inertia(
        &self,
        x: &HostMatrix<'_>,
        first: usize,
        labels: &[i32],
        centres: &Centres,
        total: &Mutex<ExactSum>,
    ) {
        let (mut distances, mut sum) = (vec![0.0; labels.len()], ExactSum::default());
        pass::measure(self.data.simd, x, centres, labels, Output::new(&mut distances));
        sum.add_weighted(&distances, self.data.weights.map(|all| &all[first..]));
        lock(total).merge(&sum);
    }
}

impl Passes for OnHost<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.data.x.rows(), self.data.x.cols())
    }

    fn rows_at(&self, rows: &[usize]) -> Result<Vec<f64>> {
        Ok(self.data.x.rows_at(rows)?)
    }

    fn spread(&mut self) -> Result<Vec<Spread>> {
        let state = HostRows { weights: None, ..self.data }.reduce(&ColumnMoments)?;
        Spread::of_each(&state, self.shape().0, || Ok(self.data.x.not_finite()))
    }

    fn step(&mut self, centres: &Centres, origin: &[f64]) -> Result<Step> {
        if self.skipping.is_none() && self.router.is_none() {
            self.skipping = Skipping::new(self.labels.len(), centres);
        }
        let Some(skipping) = &mut self.skipping else {
            let len = centres.count() * (origin.len() + 1);
            return self.label_and_sum(centres, len, |this, x, rows, labels, sums| {
                this.add_by_label(x, rows, labels, origin, sums);
            });
        };
        let moves = skipping.label(&self.data, centres, &mut self.labels)?;
        let updated = match self.sums.take().zip(moves.as_ref()) {
            Some((sums, moves)) => sums.after(&self.data, moves, &self.labels, origin)?,
            None => None,
        };
        let afresh = || {
            RunningSums::new(self.sum_by(centres.count(), &self.labels, origin)?, centres.count())
        };
        let sums = updated.map_or_else(afresh, Ok)?;
        let values = NoMemory::copied(&self.sums.insert(sums).values)?;
        let is_settled = moves.is_some_and(|moves| moves.is_empty());
        Ok(Step { sums: ClusterSums::new(values, origin.len()), is_settled })
    }

    fn sum_afresh(&mut self, origin: &[f64]) -> Result<Option<ClusterSums>> {
        let Some(stale) = self.sums.take().filter(|sums| !sums.are_fresh) else { return Ok(None) };
        let clusters = stale.values.len() / (origin.len() + 1);
        Ok(Some(ClusterSums::new(self.sum_by(clusters, &self.labels, origin)?, origin.len())))
    }

    fn relocate(&self, relocation: &Relocation<'_>, origin: &[f64]) -> Result<Option<ClusterSums>> {
        let centres = relocation.centres;
        let mut distances = NoMemory::zeroed::<f64>(self.data.x.rows(), 1)?;
        self.data.sum(Pass::LIGHT, &mut distances, |x, rows, out, _| {
            pass::measure(self.data.simd, x, centres, &self.labels[rows], Output::new(out));
        })?;
        let labels = relocation.relabel(NoMemory::copied(&self.labels)?, distances)?;
        let sums =
            labels.map(|labels| self.sum_by(centres.count(), &labels, origin)).transpose()?;
        Ok(sums.map(|sums| ClusterSums::new(sums, origin.len())))
    }

    fn inertia(&self, centres: &Centres) -> Result<f64> {
        let total = Mutex::default();
        self.data.sum::<()>(Pass::LIGHT, &mut [], |x, rows, _, _| {
            self.add_inertia(x, rows.start, &self.labels[rows], centres, &total);
        })?;
        Ok(lock(&total).value())
    }

    fn finish(&mut self, centres: Centres) -> Result<Clustering> {
        self.sums = None;
        let inertia = if let Some(skipping) = &mut self.skipping {
            skipping.label(&self.data, &centres, &mut self.labels)?;
            self.inertia(&centres)?
        } else {
            let total = Mutex::default();
            self.label_and_sum(&centres, 0, |this, x, rows, labels, _| {
                this.add_inertia(x, rows.start, labels, &centres, &total);
            })?;
            lock(&total).value()
        };
        Ok(Clustering { centres, labels: NoMemory::copied(&self.labels)?, inertia })
    }

    fn plus_plus(&mut self, run: &PlusPlus<'_>) -> Result<Vec<usize>> {
        if let (None, Some(frame)) = (&self.sketch, run.frame(self.data.x.precision())) {
            self.sketch = host_seeding::sketch(&self.data, frame)?;
        }
        run.step_by_step(&mut Seeds::new(self.data, self.sketch.as_ref(), run.clusters)?)
    }
}
