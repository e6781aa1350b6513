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
        let mut sorter = Sorter::default();
        for row in x.iter() {
            let slots = out.split_off_mut(..row.values.len()).unwrap_or_default().iter_mut();
            match self {
                Self::Columns(factors) => {
                    slots
                        .zip(row.entries())
                        .for_each(|(out, (j, x))| *out = convert(x * factors[j]));
                }
                Self::Rows(norm) => {
                    let norm = norm.of(sorter.canonical(row).values);
                    let divisor = if norm == 0.0 { 1.0 } else { norm };
                    slots.zip(row.values).for_each(|(out, x)| *out = convert(x / divisor));
                }
            }
        }
    }
}
