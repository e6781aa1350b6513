//! Groups of centres around anchors, found by bisecting k-means.
//!
//! A group's centres are sorted by their distance from its anchor, and fill whole *blocks* of
//! [`BLOCK`] *slots*. So a block lies in a thin shell around the anchor, which is what the triangle
//! inequality rules out.

use std::ops::Range;

use super::points::Points;
use super::{bound, distances};
use crate::cpu::panel::Scratch;
pub use crate::cpu::simd::integer::BLOCK;
use crate::cpu::simd::{Vector, Vectorised};
use crate::{NoMemory, Simd};

/// The member of a slot that only pads its block.
pub const PADDING: u32 = u32::MAX;

/// The centres in an average group. Smaller groups have tighter bounds, but more anchors to measure
/// and more padding. Past this many groups, their size grows as fast as their number.
const GROUP_SIZE: usize = 32;

/// The iterations of 2-means in one bisection.
const ITERATIONS: usize = 3;

/// Whether centres form clusters is judged on this many of them, of which a quarter must be in one.
const PROBES: usize = 8;

/// A centre is in a cluster if this many others are within this share of its squared norm.
const CLUSTER: (usize, f32) = (8, 0.5);

/// A group holds several clusters if its farthest centre is this many times farther from the anchor
/// than from the next centre. Such a group is split even when there are enough groups.
const SEPARATION: f32 = 8.0;

/// The centres of each group.
pub type Grouping = Vec<Vec<u32>>;

#[derive(Debug)]
pub struct Groups {
    /// `[group][stride]`. It is empty if the one anchor is the origin.
    pub anchors: Scratch<f32>,
    /// Each group's blocks.
    pub blocks: Vec<Range<usize>>,
    /// Each block's least and greatest distance from its anchor, rounded outwards.
    pub shells: Vec<[f32; 2]>,
    /// Each slot's centre, or [`PADDING`].
    pub members: Vec<u32>,
}

impl Groups {
    /// One group around the origin.
    pub fn single(points: &Points) -> Self {
        let anchors = Scratch::new(0);
        Simd::best().run(Arrange { points, anchors, parts: vec![points.distinct.clone()] })
    }

    /// Gives `None` if the centres are few, or are spread too evenly for groups to pay.
    pub fn clustered(
        points: &Points,
        inherited: Option<&Grouping>,
    ) -> Result<Option<Self>, NoMemory> {
        let has_every_centre = |grouping: &&Grouping| {
            let mut members = grouping.concat();
            members.sort_unstable();
            members == points.distinct
        };
        let parts = match inherited.filter(has_every_centre) {
            Some(grouping) => grouping.clone(),
            None if points.distinct.len() > GROUP_SIZE && Simd::best().run(HasClusters(points)) => {
                Simd::best().run(Bisect(points)).into_iter().map(|part| part.members).collect()
            }
            None => return Ok(None),
        };
        let mut anchors = Scratch::try_new(parts.len(), points.stride)?;
        for (anchor, part) in anchors.as_mut_slice().chunks_exact_mut(points.stride).zip(&parts) {
            anchor.copy_from_slice(&mean(points, part));
        }
        Ok(Some(Simd::best().run(Arrange { points, anchors, parts })))
    }

    pub fn grouping(&self) -> Grouping {
        let members = |blocks: &Range<usize>| {
            let slots = self.members[blocks.start * BLOCK..blocks.end * BLOCK].iter().copied();
            slots.filter(|&member| member != PADDING).collect()
        };
        self.blocks.iter().map(members).collect()
    }

    /// The number of anchors, which is 0 if the one anchor is the origin.
    pub fn anchor_count(&self, points: &Points) -> usize {
        self.anchors.as_slice().len() / points.stride
    }

    /// Calls `visit` with each centre's slot, its offset from its anchor, and its bias `|c|² - |a|²`.
    #[inline(always)]
    pub fn each_offset<V: Vector<T = f32>>(&self, points: &Points, visit: &mut impl Visit) {
        let (origin, mut offset) = (vec![0.0; points.stride], vec![0.0; points.stride]);
        let mut anchors = self.anchors.as_slice().chunks_exact(points.stride);
        for blocks in &self.blocks {
            let anchor = anchors.next().unwrap_or(&origin);
            for slot in blocks.start * BLOCK..blocks.end * BLOCK {
                if self.members[slot] != PADDING {
                    let point = points.get(self.members[slot]);
                    for ((offset, c), a) in offset.iter_mut().zip(point).zip(anchor) {
                        *offset = c - a;
                    }
                    visit.centre::<V>(slot, &offset, bias(point, anchor));
                }
            }
        }
    }
}

/// What to do with a centre. It is a trait so that it is compiled with the vector features on.
pub trait Visit {
    fn centre<V: Vector<T = f32>>(&mut self, slot: usize, offset: &[f32], bias: f64);
}

/// `|point|² - |anchor|²`
#[inline(always)]
pub fn bias(point: &[f32], anchor: &[f32]) -> f64 {
    let mut sums = [0.0; BLOCK];
    for (point, anchor) in point.as_chunks::<BLOCK>().0.iter().zip(anchor.as_chunks::<BLOCK>().0) {
        for lane in 0..BLOCK {
            let (c, a) = (f64::from(point[lane]), f64::from(anchor[lane]));
            sums[lane] += (c - a) * (c + a);
        }
    }
    sums.iter().sum()
}

/// Lays out the members of each part as a group.
struct Arrange<'a> {
    points: &'a Points,
    anchors: Scratch<f32>,
    parts: Vec<Vec<u32>>,
}

impl Vectorised<f32> for Arrange<'_> {
    type Output = Groups;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) -> Groups {
        let Self { points, anchors, parts } = self;
        let (mut blocks, mut shells, mut members) = (Vec::new(), Vec::new(), Vec::new());
        let error = bound::relative_error(distances::depth(points.features)) as f32;
        let origin = vec![0.0; points.stride];
        let mut each_anchor = anchors.as_slice().chunks_exact(points.stride);
        for part in parts {
            let mut squared = Vec::new();
            let anchor = each_anchor.next().unwrap_or(&origin);
            distances::to_each::<V>(anchor, points.values(), &part, &mut squared);
            let mut sorted: Vec<_> = squared.into_iter().map(f32::sqrt).zip(part).collect();
            sorted.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
            let first = shells.len();
            // The innermost block is the one with padding, since it is ruled out the most often.
            for block in sorted.rchunks(BLOCK).rev() {
                let (inner, outer) = (block[0].0, block[block.len() - 1].0);
                let underflow = points.underflow;
                shells.push([inner * (1.0 - error) - underflow, outer * (1.0 + error) + underflow]);
                members.extend(block.iter().map(|&(_, member)| member));
                members.resize(shells.len() * BLOCK, PADDING);
            }
            blocks.push(first..shells.len());
        }
        Groups { anchors, blocks, shells, members }
    }
}

struct HasClusters<'a>(&'a Points);

impl Vectorised<f32> for HasClusters<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) -> bool {
        let Self(points) = self;
        let count = points.distinct.len();
        let probes: [_; PROBES] = std::array::from_fn(|i| {
            points.get(points.distinct[(2 * i + 1) * count / (2 * PROBES)])
        });
        let (mut limits, mut neighbours) = ([0.0; PROBES], [0; PROBES]);
        for (limit, probe) in limits.iter_mut().zip(probes) {
            *limit = CLUSTER.1 * distances::sum_of_squares::<V>(probe);
        }
        for &centre in &points.distinct {
            let [squared] = distances::squared::<V, 1, PROBES>([points.get(centre)], probes);
            for probe in 0..PROBES {
                neighbours[probe] += usize::from(squared[probe] <= limits[probe]);
            }
        }
        neighbours.iter().filter(|&&found| found > CLUSTER.0).count() >= PROBES / 4
    }
}

/// Some centres, and what it takes to split them.
struct Part {
    members: Vec<u32>,
    mean: Vec<f32>,
    farthest: u32,
    /// The sum of the members' distances from the mean, or 0 if they are not to be split.
    spread: f32,
}

impl Part {
    #[inline(always)]
    fn new<V: Vector<T = f32>>(points: &Points, members: Vec<u32>) -> Self {
        let (mean, mut squared) = (mean(points, &members), Vec::new());
        distances::to_each::<V>(&mean, points.values(), &members, &mut squared);
        let farthest = squared.iter().zip(&members).max_by(|a, b| a.0.total_cmp(b.0));
        let farthest = farthest.map_or(members[0], |(_, &member)| member);
        Self { spread: squared.iter().map(|squared| squared.sqrt()).sum(), members, mean, farthest }
    }

    /// Whether it holds clusters that are far apart for their size.
    #[inline(always)]
    fn has_gaps<V: Vector<T = f32>>(&self, points: &Points) -> bool {
        let (farthest, mut squared) = (points.get(self.farthest), Vec::new());
        distances::to_each::<V>(farthest, points.values(), &self.members, &mut squared);
        let [[to_mean]] = distances::squared::<V, 1, 1>([farthest], [&self.mean]);
        squared.iter().filter(|&&squared| squared * SEPARATION.powi(2) < to_mean).count() > 1
    }

    /// The two clusters of 2-means, unless one is empty. It starts from the plane through the mean
    /// that faces the farthest member.
    #[inline(always)]
    fn halves<V: Vector<T = f32>>(&self, points: &Points) -> Option<[Vec<u32>; 2]> {
        let farthest = points.get(self.farthest);
        let opposite = self.mean.iter().zip(farthest).map(|(mean, far)| 2.0 * mean - far);
        let mut means = [farthest.to_vec(), opposite.collect()];
        let mut halves = [Vec::new(), Vec::new()];
        for iteration in 0..ITERATIONS {
            if iteration > 0 {
                means = [mean(points, &halves[0]), mean(points, &halves[1])];
            }
            halves.iter_mut().for_each(Vec::clear);
            for two in self.members.chunks(2) {
                let both = [points.get(two[0]), points.get(two[two.len() - 1])];
                let squared = distances::squared::<V, 2, 2>(both, [&means[0], &means[1]]);
                for (&member, [first, second]) in two.iter().zip(squared) {
                    halves[usize::from(second < first)].push(member);
                }
            }
            if halves.iter().any(Vec::is_empty) {
                return None;
            }
        }
        Some(halves)
    }
}

#[inline(always)]
fn mean(points: &Points, members: &[u32]) -> Vec<f32> {
    let (mut sums, share) = (vec![0.0; points.stride], 1.0 / members.len() as f32);
    for &member in members {
        sums.iter_mut().zip(points.get(member)).for_each(|(sum, x)| *sum += x);
    }
    sums.iter_mut().for_each(|sum| *sum *= share);
    sums
}

/// Splits the part with the largest spread until there are enough, and then those that have gaps.
struct Bisect<'a>(&'a Points);

impl Vectorised<f32> for Bisect<'_> {
    type Output = Vec<Part>;

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) -> Vec<Part> {
        let Self(points) = self;
        let count = points.distinct.len();
        let (enough, most) = (count.div_ceil(GROUP_SIZE).min(count.isqrt() + 1), 2 * count.isqrt());
        let mut parts = vec![Part::new::<V>(points, points.distinct.clone())];
        while parts.len() < most {
            let widest =
                (0..parts.len()).max_by(|&a, &b| parts[a].spread.total_cmp(&parts[b].spread));
            let Some(index) = widest.filter(|&index| parts[index].spread > 0.0) else { break };
            let is_wanted = parts.len() < enough && parts[index].members.len() > BLOCK;
            if (is_wanted || parts[index].has_gaps::<V>(points))
                && let Some([first, second]) = parts[index].halves::<V>(points)
            {
                // Side by side, so that the groups in one tile of the GPU's screen are neighbours.
                parts[index] = Part::new::<V>(points, first);
                parts.insert(index + 1, Part::new::<V>(points, second));
            } else {
                parts[index].spread = 0.0;
            }
        }
        parts
    }
}
