//! Scaling sparse rows, which keeps their entries where they are.

use super::Norm;
use crate::CsrRows;
use crate::data::Sorter;

/// A map from each stored entry to its new value.
#[derive(Clone, Copy, Debug)]
pub enum ScaleEntries<'a> {
    /// Multiplies it by its column's factor.
    Columns(&'a [f64]),
    /// Divides it by its row's norm, unless that is zero.
    Rows(Norm),
}

impl ScaleEntries<'_> {
    /// Writes the new values of `x`, which may have any form, in the order in which they are stored.
    pub fn run<T>(self, x: &CsrRows<'_>, mut out: &mut [T], convert: impl Fn(f64) -> T) {
        let mut sorter = (matches!(self, Self::Rows(_)) && !x.is_canonical()).then(Sorter::default);
        for row in x.iter() {
            let slots = out.split_off_mut(..row.values.len()).unwrap_or_default().iter_mut();
            match self {
                Self::Columns(factors) => {
                    slots
                        .zip(row.entries())
                        .for_each(|(out, (j, x))| *out = convert(x * factors[j]));
                }
                Self::Rows(norm) => {
                    let norm = norm_of(
                        norm,
                        sorter.as_mut().map_or(row, |sorter| sorter.distinct(row)).values,
                    );
                    let divisor = if norm == 0.0 { 1.0 } else { norm };
                    slots.zip(row.values).for_each(|(out, x)| *out = convert(x / divisor));
                }
            }
        }
    }
}

/// A plain loop, since sparse rows are often too short to repay the vectors of a dense norm.
#[inline(always)]
fn norm_of(norm: Norm, values: &[f64]) -> f64 {
    match norm {
        Norm::L1 => values.iter().map(|x| x.abs()).sum(),
        Norm::L2 => values.iter().map(|x| x * x).sum::<f64>().sqrt(),
        Norm::Max => values.iter().fold(0.0, |most, x| if x.abs() > most { x.abs() } else { most }),
    }
}
