//! The native half of the Python package. It views Python's arrays, releases the GIL and calls the
//! `ferrolane` crate.

// Memory that Python and other libraries own is viewed here.
#![allow(unsafe_code)]

#[deny(unsafe_code)]
mod blocks;
mod device;
mod dlpack;
#[deny(unsafe_code)]
mod errors;
#[deny(unsafe_code)]
mod fit;
#[deny(unsafe_code)]
mod gram;
mod hooks;
mod host;
#[deny(unsafe_code)]
mod kmeans_fit;
mod logging;
mod logistic;
#[deny(unsafe_code)]
mod memory;
#[deny(unsafe_code)]
mod minibatch;
mod model;
#[deny(unsafe_code)]
mod neighbors;
#[deny(unsafe_code)]
mod reductions;
#[deny(unsafe_code)]
mod remote_passes;
mod settings;
mod shared;
#[deny(unsafe_code)]
mod signals;
#[deny(unsafe_code)]
mod sparse;
mod trees;
#[deny(unsafe_code)]
mod variants;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _ferrolane {
    #[pymodule_export]
    use crate::blocks::{
        linear_statistics, merge_statistics, solve_statistics, sum_by_label, sum_by_label_sparse,
    };
    #[pymodule_export]
    use crate::device::{DeviceArray, gpu_of};
    #[pymodule_export]
    use crate::errors::{GpuError, NotFinite};
    #[pymodule_export]
    use crate::fit::{declines_linear_fit, fit_linear};
    #[pymodule_export]
    use crate::gram::centred_gram;
    #[pymodule_export]
    use crate::hooks::out_of_memory::swap_out_of_memory_callback;
    #[pymodule_export]
    use crate::kmeans_fit::{
        fit_kmeans, fit_kmeans_remotely, fit_kmeans_sparse, seed_kmeans, seed_kmeans_sparse,
    };
    #[pymodule_export]
    use crate::logistic::{LogisticLoss, with_logistic_loss};
    #[pymodule_export]
    use crate::memory::{
        DeviceBlock, PinnedBlock, configure_memory, memory_info, memory_snapshot, trim,
    };
    #[pymodule_export]
    use crate::minibatch::{
        MiniBatches, label_rows, label_rows_sparse, minibatch_step_sparse, take_rows,
    };
    #[pymodule_export]
    use crate::model::{Model, forget_last_call, last_call};
    #[pymodule_export]
    use crate::neighbors::{Searcher, dbscan, silhouettes};
    #[pymodule_export]
    use crate::reductions::{eigenpairs, find_not_finite, merge_states, reduce_rows};
    #[pymodule_export]
    use crate::settings::{
        Settings, check_environment, defaults, describe, log_level, may_use_gpu, set_defaults,
    };
    #[pymodule_export]
    use crate::sparse::{
        check_sparse, column_magnitudes, column_spreads, fit_linear_sparse, multiply_by_column,
        randomized_svd, scale_entries,
    };
    #[pymodule_export]
    use crate::trees::NodeFormat;

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const MAX_CLUSTERS: usize = ferrolane_kernels::ops::kmeans::MAX_CENTRES;

    #[pymodule_export]
    const MAX_TRIALS: usize = ferrolane_kernels::ops::kmeans::seeding::gpu::MAX_TRIALS;

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::logging::start();
        Ok(())
    }
}
