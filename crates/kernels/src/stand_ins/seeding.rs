//! Stand-ins for the kernels of k-means++. They read no sketch, and the totals measure every row.

use bytemuck::pod_read_unaligned;
use ferrolane_driver::sim::{Effect, Simulator};

use super::fit::{Array, array, element};
use crate::cpu::simd::Real;
use crate::ops::kmeans::seeding::gpu::{BLOCK_ROWS, KERNELS, Seeding};

type Kernel = fn(Arrays);

pub fn register(simulator: &Simulator) {
    register_for::<f32>(simulator);
    register_for::<f64>(simulator);
}

fn register_for<T: Real + 'static>(simulator: &Simulator) {
    let stand_ins: [Kernel; 5] = [drop, draw::<T>, drop, drop, potentials::<T>];
    for (kernel, stand_in) in KERNELS.iter().zip(stand_ins) {
        simulator.register_kernel(kernel[T::PRECISION as usize].name, move |params| {
            let p: Seeding = pod_read_unaligned(params);
            let arrays = Arrays::of(p);
            let Arrays { weights, uniform, closest, totals, drawn, winners, .. } = arrays;
            let sketch = (p.pieces != 0).then_some(p.pieces..p.rounded);
            let reads = [p.x.of::<T>().span(), weights.span(), uniform.span()];
            let writes = [sketch, closest.span(), totals.span(), drawn.span(), winners.span()];
            Effect {
                reads: reads.into_iter().flatten().collect(),
                writes: writes.into_iter().flatten().collect(),
                run: Box::new(move || stand_in(arrays)),
            }
        });
    }
}

#[derive(Clone, Copy)]
struct Arrays {
    p: Seeding,
    blocks: i64,
    weights: Array<f64>,
    uniform: Array<f64>,
    closest: Array<f64>,
    totals: Array<f64>,
    drawn: Array<i64>,
    winners: Array<i64>,
}

impl Arrays {
    fn of(p: Seeding) -> Self {
        let blocks = (p.x.rows - 1) / BLOCK_ROWS as i64 + 1;
        Self {
            p,
            blocks,
            weights: array(p.weights, p.x.rows),
            uniform: array(p.uniform, (p.clusters - 1) * p.trials),
            closest: array(p.closest, p.x.rows),
            totals: array(p.totals, blocks * p.trials),
            drawn: array(p.drawn, p.clusters * p.trials),
            winners: array(p.winners, p.clusters),
        }
    }

    fn trials_of(&self, step: i64) -> std::ops::Range<i64> {
        0..if step == 0 { 1 } else { self.p.trials }
    }

    /// A row's squared distance to the nearest centre if `trial` of `step` is kept.
    fn closest_with<T: Real>(&self, row: i64, step: i64, trial: i64) -> f64 {
        let (x, candidate) = (&self.p.x, self.drawn.get(step * self.p.trials + trial).unwrap_or(0));
        let square = |j| (element::<T>(x, row, j) - element::<T>(x, candidate, j)).powi(2);
        let distance: f64 = T::from_f64((0..x.cols).map(square).sum::<f64>().sqrt()).into();
        distance.powi(2).min(if step == 0 { f64::INFINITY } else { self.closest.at(row) })
    }

    fn weight(&self, row: i64) -> f64 {
        self.weights.get(row).unwrap_or(1.0)
    }
}

fn potentials<T: Real>(arrays: Arrays) {
    let Arrays { p, blocks, totals, .. } = arrays;
    (0..blocks * p.trials).for_each(|index| totals.set(index, 0.0));
    for trial in arrays.trials_of(p.step) {
        for row in 0..p.x.rows {
            let potential = arrays.weight(row) * arrays.closest_with::<T>(row, p.step, trial);
            totals.add(trial * blocks + row / BLOCK_ROWS as i64, potential);
        }
    }
}

fn draw<T: Real>(arrays: Arrays) {
    let Arrays { p, blocks, totals, closest, drawn, .. } = arrays;
    if p.step == 0 {
        return drawn.set(0, p.first_row);
    }
    let total =
        |trial: i64| (0..blocks).map(|block| totals.at(trial * blocks + block)).sum::<f64>();
    let by_total = |a: &i64, b: &i64| total(*a).total_cmp(&total(*b));
    let winner = arrays.trials_of(p.step - 1).min_by(by_total).unwrap_or(0);
    arrays.winners.set(p.step - 1, winner);
    (0..p.x.rows)
        .for_each(|row| closest.set(row, arrays.closest_with::<T>(row, p.step - 1, winner)));
    for trial in 0..if p.step < p.clusters { p.trials } else { 0 } {
        let mut left = arrays.uniform.at((p.step - 1) * p.trials + trial) * total(winner);
        let is_reached = |&row: &i64| {
            left -= arrays.weight(row) * closest.at(row);
            left <= 0.0
        };
        drawn
            .set(p.step * p.trials + trial, (0..p.x.rows).find(is_reached).unwrap_or(p.x.rows - 1));
    }
}
