//! scikit-learn's linear models, clustering, neighbours, trees, scalers and decompositions, on whichever of
//! the CPU and the GPU finishes first.
//!
//! ```
//! use ferrolane::ndarray::array;
//! use ferrolane::{KMeans, Route};
//!
//! let model = KMeans::from_centers(&array![[1.0_f32, 1.0], [11.0, 11.0]])?;
//! let labels = model.predict(&array![[0.0_f32, 0.0], [9.0, 12.0]])?;
//! assert_eq!(labels, array![0, 1]);
//! assert_eq!(ferrolane::last_call().unwrap().route, Route::Cpu);
//! # Ok::<(), ferrolane::Error>(())
//! ```
//!
//! Models run on [`Runtime::global`], which reads the `FERROLANE_` environment variables, unless
//! they are put [`on`](KMeans::on) a runtime of your own.

mod call;
mod cancellation;
mod config;
mod engine;
mod error;
mod estimators;
mod exec;
#[allow(unsafe_code)]
mod input;
mod planner;
mod runtime;
mod solvers;
mod sparse_input;
mod weights;

pub use call::{Call, Reason, Route, last_call};
pub use cancellation::Progress;
pub use config::{Config, Device, init_logging};
pub use error::{Error, NotFinite, Result};
pub use estimators::kmeans::KMeans;
pub use estimators::kmeans::minibatch::{MiniBatchKMeans, MiniBatchParams};
pub use estimators::kmeans::params::{Init, KMeansFit, KMeansParams};
pub use estimators::linear::LinearRegression;
pub use estimators::linear::elastic_net::{ElasticNetFit, ElasticNetParams};
pub use estimators::linear::params::{LinearBatches, LinearFit, LinearParams};
pub use estimators::logistic::LogisticRegression;
pub use estimators::logistic::params::{LogisticFit, LogisticParams};
pub use estimators::neighbors::clusters::{Dbscan, Silhouette};
pub use estimators::neighbors::supervised::{KNeighborsClassifier, KNeighborsRegressor, Weights};
pub use estimators::neighbors::{Nearest, NearestNeighbors, NeighborsParams};
pub use estimators::pca::{Pca, PcaParams};
pub use estimators::scalers::kinds::{
    MaxAbs, MaxAbsScaler, MinMax, MinMaxScaler, Standard, StandardScaler,
};
pub use estimators::scalers::normalizer::Normalizer;
pub use estimators::scalers::{Scaler, ScalerParams};
pub use estimators::trees::{Tree, TreeEnsemble, TreeNode};
pub use estimators::truncated_svd::{TruncatedSvd, TruncatedSvdParams};
pub use ferrolane_alloc as alloc;
pub use ferrolane_kernels::Simd;
pub use ferrolane_kernels::ops::scaling::Norm;
pub use input::{DeviceView, Element, Float, Promoted};
pub use ndarray;
pub use runtime::Runtime;
pub use solvers::neighbours::Metric;
pub use solvers::neighbours::dbscan::DbscanFit;
pub use solvers::neighbours::results::Neighbors;
pub use sparse_input::{CsrView, SparseIndex};

/// What the Python bindings build on. It is not part of the public interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::call::forget_last_call;
    pub use crate::cancellation::{Cancellation, Meter};
    pub use crate::config::{log_level, parse_threads};
    pub use crate::estimators::kmeans::{centres, score, score_sparse};
    pub use crate::estimators::linear::{linear, multiply_by_column};
    pub use crate::estimators::pca::decompose;
    pub use crate::estimators::scalers::sparse::{
        column_magnitudes, column_spreads, scale_entries,
    };
    pub use crate::exec::dataset::{reduce, take_rows};
    pub use crate::exec::gpu::Destination;
    pub use crate::exec::queue::ResultSink;
    pub use crate::exec::sparse::{check_sparse, map_sparse};
    pub use crate::exec::{on_device, on_host};
    pub use crate::input::Input;
    pub use crate::solvers::bad_input::not_finite;
    pub use crate::solvers::gram::{CentredGram, Responses};
    pub use crate::solvers::least_squares::block::linear_statistics;
    pub use crate::solvers::least_squares::effort::StockSolver;
    pub use crate::solvers::least_squares::fit::{fit_unless_slower as fit_linear, is_declined};
    pub use crate::solvers::least_squares::problem::{Fitted, Problem};
    pub use crate::solvers::least_squares::qr_state::QrState;
    pub use crate::solvers::least_squares::sparse::fit as fit_linear_sparse;
    pub use crate::solvers::lloyd::fit::{finish, fit as fit_kmeans, seeds, sum_by_label};
    pub use crate::solvers::lloyd::iteration::{Run, best_run};
    pub use crate::solvers::lloyd::passes::{
        ClusterSums, Clustering, Draw, Passes, Seeding, Spread, Step,
    };
    pub use crate::solvers::lloyd::plan::Plan;
    pub use crate::solvers::lloyd::relocation::{ChooseFarthest, Relocation};
    pub use crate::solvers::lloyd::seeding::{PlusPlus, Start};
    pub use crate::solvers::lloyd::sparse::finish as finish_sparse;
    pub use crate::solvers::lloyd::sparse::fit as fit_kmeans_sparse;
    pub use crate::solvers::lloyd::sparse::seeds as seeds_sparse;
    pub use crate::solvers::lloyd::sparse::sum_by_label as sum_by_label_sparse;
    pub use crate::solvers::logistic::{Classification, Features, LossAt, USUAL_PASSES};
    pub use crate::solvers::minibatch::MiniBatchSteps;
    pub use crate::solvers::minibatch::sparse::step as minibatch_step_sparse;
    pub use crate::solvers::neighbours::Searcher;
    pub use crate::solvers::neighbours::dbscan::{Density, dbscan};
    pub use crate::solvers::randomized_svd::{Sampling, decompose as randomized_svd};
    pub use crate::solvers::silhouette::silhouettes;
    pub use crate::weights::check_weights;
}
