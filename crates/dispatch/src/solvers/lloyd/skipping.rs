//! Labelling only the rows whose distance bounds leave their label in doubt. The labels are the same
//! as if all were labelled.

use ferrolane_kernels::ops::kmeans::{
    Centres, DistanceBounds, Drift, Labeller, Query, squared_distance,
};
use ferrolane_kernels::{
    HostMatrix, NoMemory, Order, Output, PANEL_ROWS, Precision, check_room_to_read,
};

use crate::error::Result;
use crate::exec::dataset::{HostRows, Parts, RUN_BYTES};

/// Bounds repay measuring the centres against each other from this many rows, and this many for each centre.
const ENOUGH_ROWS: (usize, usize) = (1024, 48);

/// If more than this share of a run of rows is in doubt, all are labelled where they are. Copying
/// rows costs more from column-major input, and matters less beside many centres.
const DENSE_SHARE: Shares = Shares { by_column: 0.35, by_row: 0.6, many_centres: 0.85 };
const MANY_CENTRES: usize = 32;

struct Shares {
    by_column: f64,
    by_row: f64,
    many_centres: f64,
}

/// A row whose label has changed.
#[derive(Clone, Copy)]
pub struct LabelChange {
    pub row: usize,
    pub from: i32,
}

/// Each row's bounds, and the centres that they hold for.
pub struct Skipping {
    bounds: Vec<DistanceBounds>,
    centres: Vec<f64>,
}

impl Skipping {
    /// `None` if bounds would not pay, or there is no memory for them.
    pub fn new(rows: usize, centres: &Centres) -> Option<Self> {
        if rows < ENOUGH_ROWS.0.max(ENOUGH_ROWS.1 * centres.count()) {
            return None;
        }
        let mut bounds = NoMemory::zeroed(rows, 1).ok()?;
        bounds.fill(DistanceBounds::UNKNOWN);
        Some(Self { bounds, centres: NoMemory::copied(centres.values()).ok()? })
    }

    /// Brings the `labels` up to date for `centres`. Returns the moves, in an order that depends only
    /// on the data, unless they are too many to be worth listing.
    pub fn label(
        &mut self,
        data: &HostRows<'_>,
        centres: &Centres,
        labels: &mut [i32],
    ) -> Result<Option<Vec<LabelChange>>> {
        let (x, drifts) = (data.x, self.drifts(data, centres)?);
        self.centres.copy_from_slice(centres.values());
        let op = centres.single_use_op(x.precision(), x.rows());
        op.prepare_for_cpu()?;
        let parts = Parts::new(
            x.rows(),
            x.cols() * centres.count().max(8),
            op.batch_rows().min(x.rows() / 16),
        );
        check_room_to_read(&x, data.workers.threads.min(parts.count()))?;
        let mut moves = vec![Some(Vec::new()); parts.count()];
        let shares = labels.chunks_mut(parts.height).zip(self.bounds.chunks_mut(parts.height));
        data.workers.try_each(
            shares.zip(&mut moves).enumerate(),
            |(index, ((labels, bounds), moves))| {
                let rows = parts.rows_of(index);
                let data = HostRows { x: x.slice(rows.clone()), ..*data };
                Part {
                    data,
                    op: &*op,
                    drifts: &drifts,
                    first_row: rows.start,
                    labels,
                    bounds,
                    moves,
                }
                .label()
            },
        )?;
        let Some(moves) = moves.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
        let mut all = Vec::new();
        NoMemory::reserve(&mut all, moves.iter().map(Vec::len).sum())?;
        all.extend(moves.into_iter().flatten());
        Ok(Some(all))
    }

    /// What the step to `centres` does to each cluster's bounds.
    fn drifts(&self, data: &HostRows<'_>, centres: &Centres) -> Result<Vec<Drift>> {
        let (count, features) = (centres.count(), centres.features());
        let pairs =
            self.centres.chunks_exact(features).zip(centres.values().chunks_exact(features));
        let moves: Vec<_> = pairs.map(|(old, new)| squared_distance(old, new).sqrt()).collect();
        let op = centres.op(Query::Distances, Precision::Double, 0);
        op.prepare_for_cpu()?;
        let mut drifts = NoMemory::zeroed::<Drift>(count, 1)?;
        let shares =
            drifts.chunks_mut(PANEL_ROWS).zip(centres.values().chunks(PANEL_ROWS * features));
        data.workers.try_each(shares.enumerate(), |(index, (drifts, values))| {
            let mut distances = NoMemory::zeroed::<f64>(drifts.len(), count)?;
            op.run(data.simd, &HostMatrix::of_rows(values, features), Output::new(&mut distances));
            for (own, (drift, distances)) in
                (index * PANEL_ROWS..).zip(drifts.iter_mut().zip(distances.chunks(count)))
            {
                *drift = Drift::new(own, distances, &moves);
            }
            Ok(())
        })?;
        Ok(drifts)
    }
}

/// One task's rows, which it counts from `first_row`.
struct Part<'a> {
    data: HostRows<'a>,
    op: &'a dyn Labeller,
    drifts: &'a [Drift],
    first_row: usize,
    labels: &'a mut [i32],
    bounds: &'a mut [DistanceBounds],
    /// `None` once half the rows have moved.
    moves: &'a mut Option<Vec<LabelChange>>,
}

impl Part<'_> {
    fn label(mut self) -> Result<(), NoMemory> {
        let x = self.data.x;
        let row_bytes = x.cols() * x.precision().size();
        let height =
            (RUN_BYTES / row_bytes).max(1).next_multiple_of(PANEL_ROWS).max(self.op.batch_rows());
        let dense_share = match x.order() {
            _ if self.drifts.len() >= MANY_CENTRES => DENSE_SHARE.many_centres,
            Order::RowMajor => DENSE_SHARE.by_row,
            Order::ColumnMajor => DENSE_SHARE.by_column,
        };
        let (mut in_doubt, mut copy) = (Vec::new(), Vec::new());
        for first in (0..x.rows()).step_by(height) {
            if self.data.workers.cancellation.check().is_err() {
                return Ok(());
            }
            let (run, before) = (first..x.rows().min(first + height), in_doubt.len());
            let (labels, bounds) = (&self.labels[run.clone()], &mut self.bounds[run.clone()]);
            Drift::update(self.data.simd, self.drifts, (first, labels), bounds, &mut in_doubt);
            if (in_doubt.len() - before) as f64 > dense_share * run.len() as f64 {
                self.relabel(&x.slice(run.clone()), run.clone())?;
                in_doubt.truncate(before);
            }
            let end = in_doubt.len();
            if end >= height || end > 0 && run.end == x.rows() {
                let words = (end * row_bytes).div_ceil(size_of::<u64>());
                if copy.len() < words {
                    copy = NoMemory::zeroed::<u64>(words, 1)?;
                }
                let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut copy)[..end * row_bytes];
                x.take_rows(&in_doubt, x.precision(), Output::new(bytes));
                self.relabel(
                    &HostMatrix::of_bytes(bytes, x.precision(), x.cols()),
                    in_doubt.drain(..),
                )?;
            }
        }
        Ok(())
    }

    /// Labels these `rows`, whose values are `x`.
    fn relabel(
        &mut self,
        x: &HostMatrix<'_>,
        rows: impl Iterator<Item = usize>,
    ) -> Result<(), NoMemory> {
        let (mut labels, mut bounds) = (vec![0; x.rows()], vec![DistanceBounds::UNKNOWN; x.rows()]);
        self.op.label(self.data.simd, x, &mut labels, &mut bounds);
        for ((row, label), bounds) in rows.zip(labels).zip(bounds) {
            let is_repeated = self.drifts[label as usize].is_repeated();
            self.bounds[row] = if is_repeated { DistanceBounds::UNKNOWN } else { bounds };
            let from = std::mem::replace(&mut self.labels[row], label);
            if let Some(moves) = self.moves.as_mut().filter(|_| from != label) {
                NoMemory::reserve(moves, 1)?;
                moves.push(LabelChange { row: self.first_row + row, from });
            }
        }
        self.moves.take_if(|moves| moves.len() > self.labels.len() / 2);
        Ok(())
    }
}
