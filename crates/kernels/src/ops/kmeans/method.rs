//! Which method answers a query on each device, and the centres in the form that it reads.

use ferrolane_driver::process::ForkLocal;

use super::screen::Screen;
use super::{Centres, Query};
use crate::cpu::panel::{self, GROUP, Packed};
use crate::cpu::simd::Real;
use crate::ops::nearest::gpu::GpuSearch;
use crate::ops::nearest::{CpuSearch, Effort, Grouping, Index};
use crate::{NoMemory, Precision, TableKey};

/// Up to this many rows leave most lanes of the plain screen idle. The search is then faster, given
/// this many features, and this many values in all the centres.
const FEW_ROWS: usize = 8;
const FEW_ROWS_FEATURES: usize = 48;
const FEW_ROWS_VALUES: usize = 4096;

/// Clustered centres are searched from this many values, below which it is faster to score them all.
const CLUSTERED_VALUES: usize = 12_000;

/// Centres that are too close together for the plain screen are searched from this many.
const CROWDED_CENTRES: usize = 64;

/// Rows that are too wide for a panel are measured against up to this many centres with no screen.
const UNSCREENED_CENTRES: usize = 16;

/// Whether the search beats the plain screen on the CPU even if it rules no centre out. Its products
/// are faster, but it costs more for each centre, for each feature and for each row.
fn is_large(centres: usize, features: usize) -> bool {
    features > panel::MAX_FEATURES
        || centres * features.saturating_sub(64) >= 80 * features + 12_000
}

/// How an op is computed on one device. `S` is that device's search.
pub enum Method<'a, T, S> {
    /// Every distance, from differences.
    Transform(&'a Packed<T>, &'a TableKey),
    /// The plain screen, which scores every centre in `T`.
    Screen(&'a Screen<T>),
    /// The same in `f32`, whatever the rows are. Only the CPU has it.
    SingleScreen(&'a Screen<f32>),
    /// The definition, for every centre. Only the CPU has it.
    Unscreened,
    Search(S),
}

/// The centres in the forms that the methods read, each made on first use.
#[derive(Debug)]
pub struct Prepared<T> {
    /// `None` for centres that only the plain screen can take.
    index: ForkLocal<Option<Index<T>>>,
    screen: ForkLocal<Screen<T>>,
    /// `None` if it would leave too many rows undecided.
    single_screen: ForkLocal<Option<Screen<f32>>>,
    transform: ForkLocal<(Packed<T>, TableKey)>,
}

impl<T> Prepared<T> {
    pub fn new() -> Self {
        Self {
            index: ForkLocal::new(),
            screen: ForkLocal::new(),
            single_screen: ForkLocal::new(),
            transform: ForkLocal::new(),
        }
    }
}

impl<T: Real> Prepared<T> {
    /// How the centres are grouped, if they have been.
    pub fn grouping(&self) -> Option<Grouping> {
        self.index.peek()?.as_ref()?.grouping()
    }
}

/// One query about some rows. It gets the same method each time that it asks.
pub struct Request<'a, T> {
    pub centres: &'a Centres,
    pub prepared: &'a Prepared<T>,
    pub query: Query,
    pub rows: usize,
    pub effort: Effort,
    /// Whether enough rows may come to repay preparing the centres for the CPU at all.
    pub repays_preparing: bool,
}

impl<'a, T: Real> Request<'a, T> {
    pub fn on_cpu(&self) -> Result<Method<'a, T, CpuSearch<'a, T>>, NoMemory> {
        let (count, Centres { values, features, .. }) = (self.centres.count(), self.centres);
        if self.query == Query::Distances {
            return self.transform();
        }
        if !self.repays_preparing || count <= UNSCREENED_CENTRES && *features > panel::MAX_FEATURES
        {
            return Ok(Method::Unscreened);
        }
        let has_few_rows = self.rows <= FEW_ROWS && *features >= FEW_ROWS_FEATURES;
        // Rows tie between sparse centres, and only the search settles such ties quickly.
        let mut searches = is_large(count, *features)
            || self.centres.is_sparse && count > GROUP
            || has_few_rows && count > GROUP && values.len() >= FEW_ROWS_VALUES;
        if !searches && count > GROUP && self.effort == Effort::Thorough {
            if values.len() >= CLUSTERED_VALUES && self.is_clustered()? {
                searches = true;
            } else if let Some(screen) = self.single_screen()? {
                return Ok(Method::SingleScreen(screen));
            } else {
                searches = T::PRECISION == Precision::Single && count >= CROWDED_CENTRES;
            }
        }
        match if searches { self.index()? } else { None } {
            Some(index) => index.on_cpu(values, self.effort).map(Method::Search),
            None => self.screen(),
        }
    }

    pub fn on_gpu(
        &self,
        uses_tensor_cores: bool,
    ) -> Result<Method<'a, T, GpuSearch<'a, T>>, NoMemory> {
        if self.query == Query::Distances {
            return self.transform();
        }
        match if uses_tensor_cores { self.index()? } else { None } {
            Some(index) => index.on_gpu(&self.centres.values, self.effort).map(Method::Search),
            None => self.screen(),
        }
    }

    fn transform<S>(&self) -> Result<Method<'a, T, S>, NoMemory> {
        let Centres { values, features, .. } = self.centres;
        let make = || Ok((Packed::from_rows(values, *features, |_| 0.0)?, TableKey::default()));
        self.prepared
            .transform
            .get_or_try_init(make)
            .map(|(packed, key)| Method::Transform(packed, key))
    }

    fn screen<S>(&self) -> Result<Method<'a, T, S>, NoMemory> {
        let make = || Screen::new(&self.centres.values, self.centres.features, T::PRECISION);
        self.prepared.screen.get_or_try_init(make).map(Method::Screen)
    }

    fn single_screen(&self) -> Result<Option<&'a Screen<f32>>, NoMemory> {
        let Centres { values, features, .. } = self.centres;
        let make = || {
            let screen = Screen::new(values, *features, T::PRECISION)?;
            Ok(screen.is_decisive(values).then_some(screen))
        };
        self.prepared.single_screen.get_or_try_init(make).map(Option::as_ref)
    }

    fn index(&self) -> Result<Option<&'a Index<T>>, NoMemory> {
        let make = || {
            Index::new(&self.centres.values, self.centres.features, self.centres.inherited.clone())
        };
        self.prepared.index.get_or_try_init(make).map(Option::as_ref)
    }

    fn is_clustered(&self) -> Result<bool, NoMemory> {
        self.index()?.map_or(Ok(false), Index::is_clustered)
    }
}
