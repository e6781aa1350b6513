//! A point near the mean, to take from the rows before products that would otherwise cancel.

use crate::error::Result;

/// The rows whose mean is taken as the shift, before the true mean is known.
pub const SAMPLED_ROWS: usize = 16;

/// A row near the weighted mean of `[0, x, y]`, and equal to any column that is constant: the mean
/// of the heaviest row in each of a few stretches. `fetch` gives such rows of `x` and of `y`.
pub fn near_mean(
    rows: usize,
    weights: Option<&[f64]>,
    fetch: impl FnOnce(&[usize]) -> Result<[Vec<f64>; 2]>,
) -> Result<Vec<f64>> {
    let (weight, stretch) =
        (|row: usize| weights.map_or(1.0, |all| all[row]), rows.div_ceil(SAMPLED_ROWS));
    let heaviest = |first: usize| {
        let among = first..rows.min(first + if weights.is_some() { stretch } else { 1 });
        among.max_by(|&a, &b| weight(a).total_cmp(&weight(b)))
    };
    let mut sampled: Vec<_> = (0..rows).step_by(stretch).filter_map(heaviest).collect();
    sampled.sort_by(|&a, &b| weight(b).total_cmp(&weight(a)));
    let total: f64 = sampled.iter().map(|&row| weight(row)).sum();
    let mut mean = vec![0.0];
    for values in fetch(&sampled)? {
        let width = values.len() / sampled.len();
        mean.extend((0..width).map(|j| {
            let offsets = values[j..].iter().step_by(width).map(|value| value - values[j]);
            values[j]
                + offsets
                    .zip(&sampled)
                    .map(|(offset, &row)| weight(row) / total * offset)
                    .sum::<f64>()
        }));
    }
    Ok(mean)
}
