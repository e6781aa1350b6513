//! Keeping a row's [`DistanceBounds`] true as the centres move, by Hamerly's method.
//!
//! Hamerly lowers the bound on the other centres by the longest move of any. Here only the moves of
//! the centres near the row's own count, since the triangle inequality bounds the rest afresh.

use crate::ops::nearest::DistanceBounds;

/// The numbers of nearest other centres that are tried as the near ones. The last stands for all.
const NEIGHBOURS: [usize; 8] = [0, 1, 2, 4, 8, 16, 32, usize::MAX];

/// What one step of the centres does to the bounds of one cluster's rows.
#[derive(Clone, Copy, Debug, bytemuck::Zeroable)]
pub struct Drift {
    own_move: f32,
    /// For each of [`NEIGHBOURS`], the longest move among that many.
    near_moves: [f32; NEIGHBOURS.len()],
    /// For each, the least distance from this centre to one that is not among them.
    far_distances: [f32; NEIGHBOURS.len()],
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
        Self {
            own_move: rounded_up(moves[own]),
            near_moves: NEIGHBOURS.map(near_move),
            far_distances: NEIGHBOURS.map(far_distance),
        }
    }

    /// Whether another centre may be the same as this one. Labelling leaves such a centre out of a
    /// row's lower bound.
    pub fn is_repeated(&self) -> bool {
        self.far_distances[0] == 0.0
    }

    /// Makes the bounds of one of its rows true after the step. Returns whether they prove that the
    /// row's label is unchanged.
    #[inline(always)]
    pub fn update(&self, bounds: &mut DistanceBounds) -> bool {
        let upper = (bounds.upper + self.own_move) * DistanceBounds::UP;
        let mut lowers = [0.0; NEIGHBOURS.len()];
        for (level, lower) in lowers.iter_mut().enumerate() {
            let near = bounds.lower - self.near_moves[level];
            let far = self.far_distances[level] - upper;
            *lower = if near < far { near } else { far };
        }
        let greater = |a: f32, b: f32| if a > b { a } else { b };
        let halves: [f32; 4] =
            std::array::from_fn(|level| greater(lowers[level], lowers[level + 4]));
        let lower = greater(greater(halves[0], halves[2]), greater(halves[1], halves[3]));
        *bounds = DistanceBounds { upper, lower: greater(lower, 0.0) * DistanceBounds::DOWN };
        upper < bounds.lower
    }
}
