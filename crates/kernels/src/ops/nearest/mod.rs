//! The exact nearest centre among many, on the CPU and on the GPU.
//!
//! [`exact`] defines the answer in `f64`. Four cheaper steps only rule centres out:
//!
//! 1. Centres are put in [`groups`], each around an *anchor*. A row's distance to the anchor rules
//!    out distant parts of the group by the triangle inequality.
//! 2. A *screen* multiplies the row with each remaining centre's offset from its anchor, in 16 bits.
//!    That gives each centre a lower and an upper [`bound`] on its squared distance, and the bounds
//!    are tight because the offsets are short.
//! 3. A centre whose lower bound is beyond the least upper bound is dropped. Usually one is left.
//! 4. The others are measured in `f32`, and those that still tie in `f64`.
//!
//! Steps 1 and 2 need only each row's *reach*, the distance within which its answer is known to lie.
//! So the search for several `neighbours` shares them. `docs/accuracy.md` derives the bounds.

pub mod bound;
#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
pub mod distances;
pub mod exact;
#[allow(unsafe_code)]
pub mod gpu;
mod groups;
pub mod points;

use ferrolane_driver::process::ForkLocal;

pub use self::bound::DistanceBounds;
pub use self::cpu::{CpuSearch, Panel, Tile, Visitor, batch_rows};
use self::gpu::GpuSearch;
pub use self::groups::Grouping;
use self::groups::Groups;
use self::points::{Frame, Points};
use crate::NoMemory;
use crate::cpu::simd::Real;

/// Centres prepared for searches with rows of `T`. Each part is made on first use.
#[derive(Debug)]
pub struct Index<T> {
    frame: Frame<T>,
    points: Points,
    ungrouped: ForkLocal<Layout>,
    /// `None` if the centres do not form clusters.
    grouped: ForkLocal<Option<Layout>>,
    sparse: ForkLocal<cpu::SparseCentres>,
    inherited: Option<Grouping>,
}

/// One grouping of the centres, with the operands of each screen in that order.
#[derive(Debug)]
struct Layout {
    groups: Groups,
    cpu: ForkLocal<cpu::Operands>,
    gpu: ForkLocal<gpu::Operands>,
}

/// How much time to spend on preparing the centres.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// All centres share one anchor.
    Quick,
    /// Centres that form clusters are grouped.
    Thorough,
}

impl<T: Real> Index<T> {
    /// `centres` is `[centre][feature]` and finite. Gives `None` for centres that no scale brings
    /// within the range of `f32`. They keep an `inherited` grouping of the same centres, which saves
    /// finding one.
    pub fn new(
        centres: &[f64],
        features: usize,
        inherited: Option<Grouping>,
    ) -> Result<Option<Self>, NoMemory> {
        Ok(Points::new(centres, features)?.map(|(frame, points)| Self {
            frame,
            points,
            ungrouped: ForkLocal::new(),
            grouped: ForkLocal::new(),
            sparse: ForkLocal::new(),
            inherited,
        }))
    }

    /// An index for searches that want several centres, and so those that repeat another too.
    pub fn with_repeats(centres: &[f64], features: usize) -> Result<Option<Self>, NoMemory> {
        let mut index = Self::new(centres, features, None)?;
        index.iter_mut().for_each(|index| index.points.keep_repeats());
        Ok(index)
    }

    /// Frees the points. After that it can only visit the centres in reach, in the layouts that it has.
    pub fn forget_points(&mut self) {
        self.points.forget_values();
    }

    /// The search on the CPU. `centres` are those that the index was made from.
    pub fn on_cpu<'a>(
        &'a self,
        centres: &'a [f64],
        effort: Effort,
    ) -> Result<CpuSearch<'a, T>, NoMemory> {
        let Layout { groups, cpu, .. } = self.layout(effort)?;
        let operands = cpu.get_or_try_init(|| cpu::Operands::new(&self.points, groups))?;
        Ok(CpuSearch { index: self, centres, groups, operands })
    }

    /// The search on tensor cores. `centres` are those that the index was made from.
    pub fn on_gpu<'a>(
        &'a self,
        centres: &'a [f64],
        effort: Effort,
    ) -> Result<GpuSearch<'a, T>, NoMemory> {
        let Layout { groups, gpu, .. } = self.layout(effort)?;
        let operands = gpu.get_or_try_init(|| gpu::Operands::new(&self.points, groups))?;
        Ok(GpuSearch { index: self, centres, groups, operands })
    }

    /// Whether the centres form clusters, so that a thorough search skips most of them.
    pub fn is_clustered(&self) -> Result<bool, NoMemory> {
        Ok(self.layout(Effort::Thorough)?.groups.blocks.len() > 1)
    }

    /// How the centres are grouped, if they have been.
    pub fn grouping(&self) -> Option<Grouping> {
        Some(self.grouped.peek()?.as_ref()?.groups.grouping())
    }

    fn layout(&self, effort: Effort) -> Result<&Layout, NoMemory> {
        let layout = |groups| Layout { groups, cpu: ForkLocal::new(), gpu: ForkLocal::new() };
        if effort == Effort::Thorough {
            let make = || {
                Groups::clustered(&self.points, self.inherited.as_ref())
                    .map(|groups| groups.map(layout))
            };
            if let Some(grouped) = self.grouped.get_or_try_init(make)? {
                return Ok(grouped);
            }
        }
        Ok(self.ungrouped.get_or_init(|| layout(Groups::single(&self.points))))
    }
}
