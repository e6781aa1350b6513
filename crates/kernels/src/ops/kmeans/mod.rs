//! KMeans predict, score and transform, and the passes of a fit.
//!
//! A label is defined in `nearest/exact.rs`. Many centres are searched through the index of
//! `nearest`. Fewer are all scored by the plain screen, and rows that it cannot decide are
//! confirmed by the definition.

#[allow(unsafe_code)]
mod cpu;
mod drift;
#[allow(unsafe_code)]
mod gpu;
#[allow(unsafe_code)]
pub mod gpu_pass;
mod method;
mod op;
pub mod pass;
mod screen;
pub mod seeding;
mod sparse;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferrolane_driver::process::ForkLocal;

pub use self::drift::Drift;
use self::method::{Prepared, Request};
pub use self::op::Labeller;
use self::sparse::ForSparseRows;
pub use self::sparse::{Measure, Norms, SparseCentres, gpu as sparse_gpu};
pub use crate::ops::nearest::DistanceBounds;
pub use crate::ops::nearest::exact::squared_distance;
pub use crate::ops::nearest::gpu::suits as suits_tensor_cores;
use crate::ops::nearest::{Effort, Grouping};
use crate::{NoMemory, Precision, RowOp};

/// Grouping the centres is repaid once they have been asked about this many rows for each of them.
const ROWS_TO_GROUP: usize = 32;

/// Centres that move a little at a time keep their grouping for up to this many steps. It is then
/// repaid by as many times fewer rows.
const STEPS_PER_GROUPING: usize = 8;

/// Up to this many rows are measured against every centre sooner than the centres are prepared.
const ROWS_TO_PREPARE: usize = 48;

/// Sparse centres differ from each other in at most one of this many features.
const SPARSITY: usize = 32;

/// The screen counts centres in `f32`, which is exact up to here.
pub const MAX_CENTRES: usize = 1 << 24;

/// A set of centres.
#[derive(Debug)]
pub struct Centres {
    /// `[centre][feature]`
    values: Vec<f64>,
    features: usize,
    /// Whether they agree in nearly all features, as one-hot rows do. It is judged on two of them.
    is_sparse: bool,
    single: Prepared<f32>,
    double: Prepared<f64>,
    for_sparse_rows: ForkLocal<ForSparseRows>,
    /// The rows of all ops so far, until they are enough to group the centres for.
    rows_seen: AtomicUsize,
    /// How many steps of a fit have led to these centres, and the grouping that they keep from the last.
    steps: usize,
    inherited: Option<Grouping>,
}

/// What to compute for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// The index of the nearest centre, as an `i32`.
    Label,
    /// The squared distance to the nearest centre, as an `f64` that is the same on every route.
    SquaredDistance,
    /// The distance to each centre, in the call's precision.
    Distances,
}

impl Centres {
    /// `values` is `[centre][feature]` and finite, with 1 to [`MAX_CENTRES`] centres.
    pub fn new(values: Vec<f64>, features: usize) -> Self {
        assert!(
            features > 0
                && values.len().is_multiple_of(features)
                && (1..=MAX_CENTRES).contains(&(values.len() / features))
        );
        let last = &values[values.len() - features..];
        let differences = values.iter().zip(last).filter(|(first, last)| first != last).count();
        let is_sparse = (1..=features / SPARSITY).contains(&differences);
        let (single, double) = (Prepared::new(), Prepared::new());
        Self {
            values,
            features,
            is_sparse,
            single,
            double,
            for_sparse_rows: ForkLocal::new(),
            rows_seen: AtomicUsize::new(0),
            steps: 0,
            inherited: None,
        }
    }

    /// The same centres after a step of a fit has moved them to `values`.
    pub fn moved_to(&self, values: Vec<f64>) -> Self {
        assert_eq!(values.len(), self.values.len());
        let steps = self.steps + 1;
        // The first steps are the longest.
        let regroups = steps.is_power_of_two() || steps.is_multiple_of(STEPS_PER_GROUPING);
        let grouping = || self.single.grouping().or_else(|| self.double.grouping());
        let enough = ROWS_TO_GROUP * self.count();
        let is_grouped = self.rows_seen.load(Relaxed).saturating_mul(STEPS_PER_GROUPING) >= enough;
        Self {
            steps,
            inherited: if regroups { None } else { grouping() },
            rows_seen: AtomicUsize::new(if is_grouped { enough } else { 0 }),
            ..Self::new(values, self.features)
        }
    }

    /// The centres, as `[centre][feature]`.
    pub fn values(&self) -> &[f64] {
        &self.values
    }

    /// The same, with no copy.
    pub fn into_values(self) -> Vec<f64> {
        self.values
    }

    /// The number of features.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The number of centres.
    pub fn count(&self) -> usize {
        self.values.len() / self.features
    }

    /// The op that answers `query` for input of `precision`. It will be given about `rows` rows,
    /// which decides only how much preparation is worth its time.
    pub fn op(&self, query: Query, precision: Precision, rows: usize) -> Box<dyn RowOp + '_> {
        self.request(query, precision, rows, true)
    }

    /// The op that labels `rows` rows, for centres that will label no others, as in a step of a fit.
    pub fn single_use_op(&self, precision: Precision, rows: usize) -> Box<dyn Labeller + '_> {
        self.request(Query::Label, precision, rows, rows > ROWS_TO_PREPARE)
    }

    /// The centres in the form that sparse rows are measured against.
    pub fn for_sparse_rows(&self) -> Result<SparseCentres<'_>, NoMemory> {
        self.for_sparse_rows_on(1)
    }

    /// Like [`for_sparse_rows`](Self::for_sparse_rows). The first call prepares them on `threads`.
    pub fn for_sparse_rows_on(&self, threads: usize) -> Result<SparseCentres<'_>, NoMemory> {
        Ok(self.for_sparse_rows.get_or_try_init(|| ForSparseRows::new(self, threads))?.with(self))
    }

    fn request(
        &self,
        query: Query,
        precision: Precision,
        rows: usize,
        repays_preparing: bool,
    ) -> Box<dyn Labeller + '_> {
        let (centres, effort) = (self, self.effort(rows));
        match precision {
            Precision::Single => Box::new(Request {
                centres,
                prepared: &self.single,
                query,
                rows,
                effort,
                repays_preparing,
            }),
            Precision::Double => Box::new(Request {
                centres,
                prepared: &self.double,
                query,
                rows,
                effort,
                repays_preparing,
            }),
        }
    }

    fn effort(&self, rows: usize) -> Effort {
        let enough = ROWS_TO_GROUP * self.count();
        // Once there are enough the count is only read, so that callers on several threads share it.
        let add = |seen: usize| (seen < enough).then(|| seen.saturating_add(rows));
        match self.rows_seen.fetch_update(Relaxed, Relaxed, add) {
            Ok(seen) if seen.saturating_add(rows) < enough => Effort::Quick,
            _ => Effort::Thorough,
        }
    }

    /// The values of one centre.
    #[inline(always)]
    pub fn centre(&self, index: usize) -> &[f64] {
        &self.values[index * self.features..][..self.features]
    }
}
