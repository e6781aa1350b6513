//! Plain float64 loops that share nothing with the kernels.

use ferrolane::Float;
use ferrolane::ndarray::{Array1, Array2, ArrayView2};

pub fn widen<F: Copy + Into<f64>>(x: ArrayView2<F>) -> Array2<f64> {
    Array2::from_shape_fn(x.dim(), |index| x[index].into())
}

pub fn roundoff<F: Float>() -> f64 {
    if size_of::<F>() == 4 { f64::from(f32::EPSILON) / 2.0 } else { f64::EPSILON / 2.0 }
}

fn pairs(x: &Array2<f64>, vectors: &Array2<f64>, term: impl Fn(f64, f64) -> f64) -> Array2<f64> {
    Array2::from_shape_fn((x.nrows(), vectors.nrows()), |(i, c)| {
        let (row, vector) = (x.row(i).to_slice().unwrap(), vectors.row(c).to_slice().unwrap());
        row.iter().zip(vector).map(|(&x, &v)| term(x, v)).sum()
    })
}

pub fn squared_distances(x: &Array2<f64>, centers: &Array2<f64>) -> Array2<f64> {
    pairs(x, centers, |x, c| (x - c) * (x - c))
}

/// The first of the least in each row.
pub fn labels(squared_distances: &Array2<f64>) -> Array1<i32> {
    let first_least =
        |row: &[f64]| (0..row.len()).fold(0, |best, c| if row[c] < row[best] { c } else { best });
    squared_distances.outer_iter().map(|row| first_least(row.to_slice().unwrap()) as i32).collect()
}

/// The products without the intercept, and the sums of their terms' magnitudes.
pub fn products(x: &Array2<f64>, coef: &Array2<f64>) -> (Array2<f64>, Array2<f64>) {
    (pairs(x, coef, |x, w| x * w), pairs(x, coef, |x, w| (x * w).abs()))
}
