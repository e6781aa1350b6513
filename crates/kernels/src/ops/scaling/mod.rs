//! Scaling features and rows: the statistics of each column, and the maps that apply them.

mod extremes;
#[allow(unsafe_code)]
pub(crate) mod gpu;
mod moments;
mod normalize;
mod rescale;
mod sparse;
mod tiles;

pub use self::extremes::{ColumnExtremes, Extremes};
pub use self::moments::{ColumnMoments, Mean, Moments};
pub(crate) use self::normalize::sum;
pub use self::normalize::{Norm, Normalize};
pub use self::rescale::{Rescale, Steps};
pub use self::sparse::ScaleEntries;
use crate::{Output, OutputColumns};

/// Where a map writes: to a row-major array, or to a column-major one.
enum Target<'a> {
    Rows(Output<'a>),
    Columns(OutputColumns<'a>),
}
