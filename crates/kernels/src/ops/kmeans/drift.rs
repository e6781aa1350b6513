//! Keeping a row's [`DistanceBounds`] true as the centres move, by Hamerly's method.
//!
//! Hamerly lowers the bound on the other centres by the longest move of any. Here only the moves of
//! the centres near the row's own count, since the triangle inequality bounds the rest afresh.

use crate::Simd;
use crate::cpu::simd::{MAX_LANES, Vector, Vectorised, lanes_of};
use crate::ops::nearest::DistanceBounds;

/// The numbers of nearest other centres that are tried as the near ones. The last stands for all.
const NEIGHBOURS: [usize; 8] = [0, 1, 2, 4, 8, 16, 32, usize::MAX];

/// What one step of the centres does to the bounds of one cluster's rows.
#[derive(Clone, Copy, Debug, bytemuck::Zeroable)]
pub struct Drift {
    own_move: f32,
    /// For each of [`NEIGHBOURS`], the longest move among that many. They repeat to fill a vector.
    near_moves: [f32; MAX_LANES],
    /// For each, the least distance from this centre to one that is not among them.
    far_distances: [f32; MAX_LANES],
}

impl Drift {
    /// For the centre `own`, given its distance to each centre after the step, and each one's move.
    pub fn new(own: usize, distances: &[f64], moves: &[f64]) -> Self {
        const SORTED: usize = NEIGHBOURS[NEIGHBOURS.len() - 2] + 1;
        let all = distances.iter().copied().zip(moves.iter().copied()).enumerate();
        let mut others: Vec<_> =
            all.filter(|&(index, _)| index != own).map(|(_, other)| other).collect();
        let (by_distance, sorted) =
            (|a: &(f64, f64), b: &(f64, f64)| a.0.total_cmp(&b.0), SORTED.min(others.len()));
        if sorted < others.len() {
            others.select_nth_unstable_by(sorted, by_distance);
        }
        others[..sorted].sort_unstable_by(by_distance);
        let rounded_up = |length: f64| DistanceBounds::new(length, 0.0).upper;
        let near_move = |count| {
            let moves = others.iter().take(count).map(|&(_, length)| length);
            moves.reduce(f64::max).map_or(f32::NEG_INFINITY, rounded_up)
        };
        let far_distance = |count| {
            let distance = others.get(count).map_or(f64::INFINITY, |other: &(f64, f64)| other.0);
            DistanceBounds::new(0.0, distance).lower
        };
        let repeated = |levels: [f32; NEIGHBOURS.len()]| {
            std::array::from_fn(|lane| levels[lane % levels.len()])
        };
        Self {
            own_move: rounded_up(moves[own]),
            near_moves: repeated(NEIGHBOURS.map(near_move)),
            far_distances: repeated(NEIGHBOURS.map(far_distance)),
        }
    }

    /// Whether another centre may be the same as this one. Labelling leaves such a centre out of a
    /// row's lower bound.
    pub fn is_repeated(&self) -> bool {
        self.far_distances[0] == 0.0
    }

    /// Makes the `bounds` of some rows true after the step, given the `drifts` of all the clusters.
    /// Appends to `in_doubt` each row whose label may have changed, counting from `first_row`.
    pub fn update(
        simd: Simd,
        drifts: &[Self],
        (first_row, labels): (usize, &[i32]),
        bounds: &mut [DistanceBounds],
        in_doubt: &mut Vec<usize>,
    ) {
        simd.run(Update { drifts, first_row, labels, bounds, in_doubt });
    }
}

struct Update<'a> {
    drifts: &'a [Drift],
    first_row: usize,
    labels: &'a [i32],
    bounds: &'a mut [DistanceBounds],
    in_doubt: &'a mut Vec<usize>,
}

/// The rows that are updated together, with a bit of a mask for each.
const TOGETHER: usize = u64::BITS as usize;

impl Vectorised<f32> for Update<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector<T = f32>>(self) {
        let Self { drifts, first_row, labels, bounds, in_doubt } = self;
        let runs = labels.chunks(TOGETHER).zip(bounds.chunks_mut(TOGETHER));
        for (first, (labels, bounds)) in (first_row..).step_by(TOGETHER).zip(runs) {
            let mask =
                if let (Ok(labels), Ok(bounds)) = (labels.try_into(), (&mut *bounds).try_into()) {
                    update::<V>(drifts, labels, bounds)
                } else {
                    let (mut padded, len) = (([0; TOGETHER], [bounds[0]; TOGETHER]), labels.len());
                    padded.0[..len].copy_from_slice(labels);
                    padded.1[..len].copy_from_slice(bounds);
                    let mask = update::<V>(drifts, &padded.0, &mut padded.1);
                    bounds.copy_from_slice(&padded.1[..len]);
                    mask & !(u64::MAX << len)
                };
            in_doubt.extend(lanes_of(mask).map(|bit| first + bit));
        }
    }
}

/// Returns a bit for each row that is in doubt.
#[inline(always)]
fn update<V: Vector<T = f32>>(
    drifts: &[Drift],
    labels: &[i32; TOGETHER],
    bounds: &mut [DistanceBounds; TOGETHER],
) -> u64 {
    let (mut uppers, mut lowers, mut mask) = ([0.0; TOGETHER], [0.0; TOGETHER], 0);
    for ((upper, bounds), &label) in uppers.iter_mut().zip(&*bounds).zip(labels) {
        *upper = (bounds.upper + drifts[label as usize].own_move) * DistanceBounds::UP;
    }
    for first in (0..TOGETHER).step_by(V::LANES) {
        // Each level of neighbours gives a lower bound, and the best of them is kept.
        let mut by_level = [V::of(0.0); MAX_LANES];
        for (row, best) in (first..first + V::LANES).zip(&mut by_level) {
            let drift = &drifts[labels[row] as usize];
            for level in (0..NEIGHBOURS.len()).step_by(V::LANES) {
                let near = V::splat(bounds[row].lower).sub(V::read(&drift.near_moves[level..]));
                let far = V::read(&drift.far_distances[level..]).sub(V::splat(uppers[row]));
                *best = best.max(near.min(far));
            }
        }
        let lower = V::greatest_of_each(by_level).mul(V::splat(DistanceBounds::DOWN));
        lower.write(&mut lowers[first..]);
        mask |= u64::from(lower.at_most(V::read(&uppers[first..]))) << first;
    }
    for ((bounds, upper), lower) in bounds.iter_mut().zip(uppers).zip(lowers) {
        *bounds = DistanceBounds { upper, lower };
    }
    mask
}
