//! Searches for neighbours among one set of training rows: their indexes, and the choice of device.

mod all_pairs;
mod cpu;
pub mod dbscan;
#[allow(unsafe_code)]
mod gpu;
mod indexes;
pub mod results;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ferrolane_driver::DeviceInfo;
use ferrolane_kernels::ops::neighbours::gpu::KERNELS;
use ferrolane_kernels::ops::neighbours::{Answer, NARROW, NO_ROW, Question, Search, Vectors};
use ferrolane_kernels::{NoMemory, Precision, Values};

use self::indexes::Indexes;
use crate::call::{Reason, Route};
use crate::cancellation::Cancellation;
use crate::error::{Error, Result};
use crate::exec::dataset::{Placement, Unplaced};
use crate::exec::workers::Workers;
use crate::planner::{Fit, Kind, Work};
use crate::runtime::Runtime;

/// An index is repaid by this many queries.
const QUERIES_TO_INDEX: usize = 128;

/// A scan's pass over the training rows takes as long as this many of its queries.
const QUERIES_PER_PASS: usize = 12;

/// A thread scales this many rows at a time.
const SCALED_ROWS: usize = 1024;

/// How the distance between two rows is measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// The length of their difference.
    #[default]
    Euclidean,
    /// One less the cosine of their angle. A row of zeros is at a right angle to every row.
    Cosine,
}

impl Metric {
    /// The distance that a squared distance between scaled rows stands for.
    fn distance(self, squared: f64) -> f64 {
        match self {
            Self::Euclidean => squared.sqrt(),
            Self::Cosine => (squared / 2.0).min(2.0),
        }
    }

    /// The greatest squared distance that is within `radius`.
    fn limit(self, radius: f64) -> f64 {
        match self {
            Self::Euclidean => radius * radius,
            Self::Cosine if radius >= 2.0 => f64::INFINITY,
            Self::Cosine => 2.0 * radius,
        }
    }

    /// The scale of each row, if this metric has them.
    pub(super) fn scales(self, x: &Vectors<'_>, workers: Workers<'_>) -> Result<Option<Vec<f64>>> {
        if self == Self::Euclidean {
            return Ok(None);
        }
        let mut scales = NoMemory::zeroed(x.rows(), 1)?;
        workers.each(scales.chunks_mut(SCALED_ROWS).enumerate(), |(run, scales)| {
            (run * SCALED_ROWS..).zip(scales).for_each(|(row, scale)| *scale = x.unit_scale(row));
        })?;
        Ok(Some(scales))
    }
}

/// What is derived from one set of training rows. It does not hold them: each call is given the same ones.
#[derive(Debug)]
pub struct Searcher {
    metric: Metric,
    shape: (usize, usize),
    scales: Option<Vec<f64>>,
    /// The queries so far, until they are enough to repay an index.
    asked: AtomicUsize,
    indexes: Indexes,
}

/// The rows that a call asks about.
#[derive(Clone, Copy)]
struct Asked<'a> {
    x: Vectors<'a>,
    /// Whether `x` is the training rows.
    is_training: bool,
    /// Whether each row of `x` is asked about. All are if it is absent.
    chosen: Option<&'a [bool]>,
}

impl Asked<'_> {
    /// Those of `rows` that are asked about, in the same order.
    fn among(&self, rows: impl ExactSizeIterator<Item = u32>) -> Result<Vec<u32>, NoMemory> {
        let mut asked = NoMemory::zeroed(rows.len(), 1)?;
        asked.clear();
        asked.extend(rows.filter(|&row| self.chosen.is_none_or(|chosen| chosen[row as usize])));
        Ok(asked)
    }

    fn rows(&self) -> Result<Vec<u32>, NoMemory> {
        self.among(0..self.x.rows() as u32)
    }
}

/// Takes the answers of some queries, with their rows. After a GPU's failure it may get some again.
type Sink<'a> = &'a (dyn Fn(&[u32], Vec<Answer>) + Sync);

/// One call on one device.
struct Call<'a> {
    searcher: &'a Searcher,
    search: Search<'a>,
    placement: &'a Placement<'a>,
    workers: Workers<'a>,
}

impl Searcher {
    /// For finite `train`, which has this many `features`.
    pub fn new(
        runtime: &Runtime,
        (train, features): (Values<'_>, usize),
        metric: Metric,
        cancellation: &Cancellation<'_>,
    ) -> Result<Self> {
        let train = checked(train, features)?;
        Ok(Self {
            metric,
            shape: (train.rows(), features),
            scales: metric.scales(&train, Workers::new(runtime.threads, cancellation))?,
            asked: AtomicUsize::new(0),
            indexes: Indexes::default(),
        })
    }

    /// The number of training rows and of features.
    pub fn shape(&self) -> (usize, usize) {
        self.shape
    }

    /// Whether the CPU has an index, or has been asked enough to make one at the next call.
    pub fn is_indexed(&self) -> bool {
        self.asked.load(Relaxed) >= QUERIES_TO_INDEX
    }

    /// Counts queries towards repaying an index.
    fn count_queries(&self, queries: usize) {
        _ = self.asked.fetch_update(Relaxed, Relaxed, |asked| {
            (asked < QUERIES_TO_INDEX).then(|| asked.saturating_add(queries))
        });
    }

    /// Runs `work` on the device that suits this many `queries`, and records the call.
    fn run<T>(
        &self,
        (runtime, workers): (&Runtime, Workers<'_>),
        (method, began): (&'static str, Instant),
        (train, queries): (Values<'_>, usize),
        mut work: impl FnMut(&Call<'_>) -> Result<T>,
    ) -> Result<T> {
        let train = Vectors { scales: self.scales.as_deref(), ..checked(train, self.shape.1)? };
        if train.rows() != self.shape.0 {
            return Err(Error::Invalid("the training rows are not those that were fitted".into()));
        }
        self.count_queries(queries.saturating_add(QUERIES_PER_PASS));
        let size = |gpu: Option<&DeviceInfo>| self.size(&train, queries, gpu);
        let unplaced = Unplaced { runtime, method, weights: None, workers };
        unplaced.run_from_host(queries, &size, began, |placement| {
            let search =
                Search { simd: runtime.config().simd, train, question: Question::default() };
            work(&Call { searcher: self, search, placement, workers })
        })
    }

    /// The planner's measure of a call.
    fn size(&self, train: &Vectors<'_>, queries: usize, gpu: Option<&DeviceInfo>) -> Fit {
        let (rows, features, queries) = (self.shape.0 as f64, self.shape.1 as f64, queries as f64);
        // A k-d tree measures about this many rows for a query, each as slowly as twenty products.
        let is_narrow = self.shape.1 <= NARROW && self.metric == Metric::Euclidean;
        let met = if is_narrow { rows.min(2000.0 * 1.3_f64.powf(features)) } else { rows };
        let bytes = rows * train.row_bytes() as f64;
        // Preparing the shards and sending them takes about as long as sending the rows twenty times. Calls that
        // come close together share that.
        let setup = 20.0 * bytes * self.indexes.share_of_setup_on_gpu();
        let is_able = gpu.is_none_or(|gpu| gpu::suits(self.shape.1, gpu));
        Fit {
            kind: Kind::Search,
            uploaded: if is_able {
                setup + 6.0 * queries * train.row_bytes() as f64
            } else {
                f64::INFINITY
            },
            work: Work {
                bytes: bytes * met / rows,
                multiply_adds: queries * met * (features + 16.0) / 2.0,
                precision: Precision::Single,
                suits_tensor_cores: !is_narrow,
            },
            passes: 6.0 + queries * rows / 1e8,
            kernels: if is_able { KERNELS.to_vec() } else { Vec::new() },
        }
    }
}

impl Call<'_> {
    /// Answers `question` for each row that is `asked` about. The CPU does if the GPU cannot.
    fn answer(&self, question: Question<'_>, asked: Asked<'_>, sink: Sink<'_>) -> Result<()> {
        let (search, indexes) = (Search { question, ..self.search }, &self.searcher.indexes);
        match self.placement.gpu.map(|session| gpu::answer(session, indexes, &search, asked, sink))
        {
            Some(Ok(true)) => {
                self.placement.ran_on(Route::Gpu);
                return Ok(());
            }
            Some(Ok(false)) => self.placement.because(Reason::CpuOnly),
            Some(Err(Error::Gpu(error))) if error.is_out_of_memory() => {
                self.placement.because(Reason::GpuFailed(error));
            }
            Some(Err(error)) => return Err(error),
            None => {}
        }
        self.placement.ran_on(Route::Cpu);
        let index = self.searcher.is_indexed().then(|| indexes.on_cpu(&search, self.workers));
        cpu::answer(index.transpose()?.flatten(), &search, asked, self.workers, sink)
    }
}

/// The rows of `values`, if they make a matrix whose rows can be numbered.
pub(super) fn checked(values: Values<'_>, features: usize) -> Result<Vectors<'_>> {
    let x = Vectors { values, features, scales: None };
    match x.bytes().len() {
        _ if features == 0 => Err(Error::no_features()),
        0 => Err(Error::NoRows),
        _ if x.rows() >= NO_ROW as usize / 2 => Err(Error::Invalid(format!(
            "X has {} rows, but neighbours take fewer than {}",
            x.rows(),
            NO_ROW / 2
        ))),
        _ => Ok(x),
    }
}
