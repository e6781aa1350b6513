//! Each cluster's sums, kept up to date by moving only the rows whose label has changed.

use ferrolane_kernels::ops::kmeans::pass::{self, Removed};
use ferrolane_kernels::{HostMatrix, NoMemory, Output};

use super::skipping::LabelChange;
use crate::error::Result;
use crate::exec::dataset::{HostRows, RUN_BYTES};

/// Rows that leave a sum leave their rounding in it. The sums are made afresh before what has left
/// one is this many times what it still holds.
const MAX_REMOVED: f64 = 256.0;

/// Moving this many values repays waking a thread.
const VALUES_PER_THREAD: usize = 64 << 10;

pub struct RunningSums {
    /// For each cluster, the weighted offsets from the origin, and then the weight.
    pub values: Vec<f64>,
    removed: Vec<Removed>,
    /// Whether no row has moved since they were made.
    pub are_fresh: bool,
}

impl RunningSums {
    pub fn new(values: Vec<f64>, clusters: usize) -> Result<Self> {
        Ok(Self { values, removed: NoMemory::zeroed(clusters, 1)?, are_fresh: true })
    }

    /// The sums after `moves`, or `None` if it is faster or more accurate to make them afresh. Each
    /// cluster takes its moves in order, so no bit depends on the thread count.
    pub fn after(
        mut self,
        data: &HostRows<'_>,
        moves: &[LabelChange],
        labels: &[i32],
        origin: &[f64],
    ) -> Result<Option<Self>> {
        if moves.len() > labels.len() / 4 {
            return Ok(None);
        }
        let (HostRows { x, weights, workers, simd }, width) = (*data, origin.len() + 1);
        let tasks = (moves.len() * x.cols() / VALUES_PER_THREAD).clamp(1, workers.threads);
        let (clusters, row_bytes) =
            (self.removed.len().div_ceil(tasks), x.cols() * x.precision().size());
        let shares =
            self.values.chunks_mut(clusters * width).zip(self.removed.chunks_mut(clusters));
        workers.try_each(shares.enumerate(), |(task, (sums, removed))| {
            let own = (task * clusters) as i32..(task * clusters + removed.len()) as i32;
            let transfers = moves.iter().flat_map(|&LabelChange { row, from }| {
                let weight = weights.map_or(1.0, |weights| weights[row]);
                [(row, from, -weight), (row, labels[row], weight)]
            });
            let mut transfers = transfers.filter(|(_, label, _)| own.contains(label)).peekable();
            let height = (RUN_BYTES / 8 / row_bytes).max(16).min(2 * moves.len());
            let mut copy = NoMemory::zeroed::<u64>(height, row_bytes.div_ceil(8))?;
            let mut batch: (Vec<usize>, Vec<i32>, Vec<f64>) = Default::default();
            while transfers.peek().is_some() && workers.cancellation.check().is_ok() {
                batch.extend(
                    transfers
                        .by_ref()
                        .take(height)
                        .map(|(row, label, weight)| (row, label - own.start, weight)),
                );
                let (rows, labels, weights) = &mut batch;
                let bytes =
                    &mut bytemuck::cast_slice_mut::<_, u8>(&mut copy)[..rows.len() * row_bytes];
                x.take_rows(rows, x.precision(), Output::new(bytes));
                let values = HostMatrix::of_bytes(bytes, x.precision(), x.cols());
                pass::transfer(simd, &values, (labels, weights), origin, sums, removed);
                rows.clear();
                labels.clear();
                weights.clear();
            }
            Ok(())
        })?;
        let is_accurate = |(sums, removed): (&[f64], &Removed)| {
            let largest =
                sums[..width - 1].iter().fold(0.0, |largest: f64, sum| largest.max(sum.abs()));
            removed.weight <= MAX_REMOVED * sums[width - 1].abs()
                && removed.offsets <= MAX_REMOVED * largest
        };
        self.are_fresh &= moves.is_empty();
        let are_accurate = self.values.chunks_exact(width).zip(&self.removed).all(is_accurate);
        Ok(are_accurate.then_some(self))
    }
}
