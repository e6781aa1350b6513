//! Linear least squares in `f64`: statistics of the rows, and the factorisations that solve them.
//!
//! A fit reads its samples as one [`Tall`] matrix. Its Gram matrix is quick to make but squares the
//! condition number ([`normal`]); its [`Triangle`] takes longer and loses nothing. No bit of any
//! result depends on the thread count.

#[allow(unsafe_code)]
pub mod gpu;
pub mod normal;
mod reflections;
mod tall;
mod triangle;
mod twofold;

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::svd::{ComputeSvdVectors, svd, svd_scratch};
use faer::{Accum, Par};
pub use faer::{Mat, MatMut, MatRef};

pub use self::reflections::Reflections;
pub use self::tall::{Samples, Tall};
pub use self::triangle::{Solution, Triangle};
pub use self::twofold::Twofold;
use crate::NoMemory;

/// A large factorisation is always cut into this many shares, however many threads take them.
const SHARES: usize = 8;

/// The size from which a decomposition repays starting threads.
const WORTH_THREADS: usize = 512;

/// Why a factorisation has no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// There is no room for it.
    NoMemory(NoMemory),
    /// It overflowed, or did not converge.
    Numeric,
}

impl From<NoMemory> for Failure {
    fn from(error: NoMemory) -> Self {
        Self::NoMemory(error)
    }
}

/// A matrix of zeros, if there is room.
pub fn zeros(rows: usize, columns: usize) -> Result<Mat<f64>, NoMemory> {
    let mut matrix = Mat::new();
    matrix.try_reserve(rows, columns).map_err(|_| NoMemory { rows, columns })?;
    matrix.resize_with(rows, columns, |_, _| 0.0);
    Ok(matrix)
}

/// A copy, if there is room.
pub fn copy_of(matrix: MatRef<'_, f64>) -> Result<Mat<f64>, NoMemory> {
    zeros(matrix.nrows(), matrix.ncols()).map(|mut copy| {
        copy.copy_from(matrix);
        copy
    })
}

/// Adds `part` to `total`.
pub fn add(mut total: MatMut<'_, f64>, part: MatRef<'_, f64>) {
    total += part;
}

/// Adds `factor * left * right` to `total`.
pub fn add_product(
    total: MatMut<'_, f64>,
    left: MatRef<'_, f64>,
    right: MatRef<'_, f64>,
    factor: f64,
) {
    faer::linalg::matmul::matmul(total, Accum::Add, left, right, factor, Par::Seq);
}

fn product(left: MatRef<'_, f64>, right: MatRef<'_, f64>) -> Mat<f64> {
    let mut total = Mat::zeros(left.nrows(), right.ncols());
    add_product(total.as_mut(), left, right, 1.0);
    total
}

/// Runs a factorisation, on threads of its own if it `is_large`. faer would otherwise use rayon's
/// global pool, which hangs in a forked child.
fn shared_out<T: Send>(is_large: bool, threads: usize, work: impl FnOnce(Par) -> T + Send) -> T {
    let threads = threads.min(SHARES);
    match is_large.then(|| rayon::ThreadPoolBuilder::new().num_threads(threads).build()) {
        Some(Ok(pool)) => pool.install(|| spindle::with_lock(threads, || work(Par::rayon(SHARES)))),
        _ => work(Par::Seq),
    }
}

/// Each distinct penalty, with the targets that have it.
pub fn by_penalty(alphas: &[f64]) -> Vec<(f64, Vec<usize>)> {
    let mut targets: Vec<_> = (0..alphas.len()).collect();
    targets.sort_by(|&a, &b| alphas[a].total_cmp(&alphas[b]));
    let groups = targets.chunk_by(|&a, &b| alphas[a] == alphas[b]);
    groups.map(|group| (alphas[group[0]], group.to_vec())).collect()
}

/// Replaces some columns of `matrix` with what `change` makes of them.
fn change_columns(matrix: &mut Mat<f64>, columns: &[usize], change: impl FnOnce(&mut Mat<f64>)) {
    let mut part = Mat::from_fn(matrix.nrows(), columns.len(), |i, j| matrix[(i, columns[j])]);
    change(&mut part);
    for (j, &column) in columns.iter().enumerate() {
        matrix.col_mut(column).copy_from(part.col(j));
    }
}

/// The singular values of a square matrix, falling, and with `vectors` its left and right ones.
fn decompose(
    matrix: MatRef<'_, f64>,
    mut vectors: Option<&mut [Mat<f64>; 2]>,
    threads: usize,
) -> Result<Vec<f64>, Failure> {
    let (size, largest) = (matrix.nrows(), matrix.norm_max());
    if !matrix.is_all_finite() {
        return Err(Failure::Numeric);
    }
    // The iteration squares its entries, so they are brought near 1 by a power of two.
    let scale = 2_f64.powi(largest.log2().clamp(-1000.0, 1000.0) as i32);
    let mut scaled = copy_of(matrix)?;
    scaled *= faer::Scale(scale.recip());
    let wanted = if vectors.is_some() { ComputeSvdVectors::Thin } else { ComputeSvdVectors::No };
    shared_out(size >= WORTH_THREADS, threads, |par| {
        let scratch = svd_scratch::<f64>(size, size, wanted, wanted, par, Default::default());
        let mut scratch =
            MemBuffer::try_new(scratch).map_err(|_| NoMemory { rows: size, columns: size })?;
        let (mut values, stack) = (Diag::zeros(size), MemStack::new(&mut scratch));
        let (left, right) = vectors.as_mut().map(|[u, v]| (u.as_mut(), v.as_mut())).unzip();
        svd(scaled.as_ref(), values.as_mut(), left, right, par, stack, Default::default())
            .map_err(|_| Failure::Numeric)?;
        Ok(values.column_vector().iter().map(|value| value * scale).collect())
    })
}
