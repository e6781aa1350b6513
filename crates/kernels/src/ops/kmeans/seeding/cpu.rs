//! A step of k-means++ over one block of rows, on this thread.

use std::hint::select_unpredictable;
use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};

use super::distance_slack;
use super::sketch::{Screen, Sketch};
use crate::cpu::simd::{Real, Vector, Vectorised, lanes_of, list_where, prefetch};
use crate::data::Scalar;
use crate::ops::kmeans::Centres;
use crate::ops::kmeans::cpu::{distance, lowest_accurate};
use crate::{HostMatrix, NoMemory, Output, Precision, Simd};

/// Rows are measured about this many bytes at a time, which stay in the nearest cache.
const TILE_BYTES: usize = 16 << 10;

/// Rows are fetched about this many bytes before they are measured.
const AHEAD_BYTES: usize = 4096;

/// The rows that are measured side by side, so that no addition waits for the one before.
const TOGETHER: usize = 4;

/// The centres that have been chosen so far.
pub struct Chosen {
    /// Gapless rows of the input's precision.
    words: Vec<u64>,
    count: usize,
    features: usize,
    precision: Precision,
}

impl Chosen {
    /// Room for `clusters` centres.
    pub fn new(clusters: usize, features: usize, precision: Precision) -> Result<Self, NoMemory> {
        let words = NoMemory::zeroed(clusters, (features * precision.size()).div_ceil(8))?;
        Ok(Self { words, count: 0, features, precision })
    }

    /// Adds a centre, and returns its index.
    pub fn push(&mut self, centre: &[f64]) -> u32 {
        let row_bytes = self.features * self.precision.size();
        let out =
            &mut cast_slice_mut::<_, u8>(&mut self.words)[self.count * row_bytes..][..row_bytes];
        HostMatrix::of_rows(centre, self.features).take_rows(
            &[0],
            self.precision,
            Output::new(out),
        );
        self.count += 1;
        self.count as u32 - 1
    }
}

/// What is known of some consecutive rows.
pub struct Block {
    /// Each row's squared distance to the closest centre so far.
    closest: Vec<f64>,
    /// That centre's index.
    owners: Vec<u32>,
    /// The rows that some candidate of the last step is nearer to, and for each the squared distance
    /// to each candidate.
    improved: Vec<u32>,
    squared_distances: Vec<f64>,
}

impl Block {
    /// For this many rows, before the first centre.
    pub fn new(rows: usize) -> Result<Self, NoMemory> {
        let (mut closest, owners) = (NoMemory::zeroed(rows, 1)?, NoMemory::zeroed(rows, 1)?);
        closest.fill(f64::INFINITY);
        Ok(Self { closest, owners, improved: Vec::new(), squared_distances: Vec::new() })
    }

    /// Each row's squared distance to the closest centre so far.
    pub fn closest(&self) -> &[f64] {
        &self.closest
    }

    /// The number of rows that [`keep`](Self::keep) will look at.
    pub fn improved(&self) -> usize {
        self.improved.len()
    }

    /// Makes one of the last step's candidates the centre of this `index`.
    pub fn keep(&mut self, candidate: usize, index: u32) {
        let count = self.squared_distances.len().checked_div(self.improved.len()).unwrap_or(1);
        for (&row, squared) in self.improved.iter().zip(self.squared_distances.chunks_exact(count))
        {
            let (closest, owner) =
                (&mut self.closest[row as usize], &mut self.owners[row as usize]);
            *owner = select_unpredictable(squared[candidate] < *closest, index, *owner);
            *closest = closest.min(squared[candidate]);
        }
    }
}

/// The candidates of one step.
pub struct Step<'a> {
    simd: Simd,
    precision: Precision,
    candidates: &'a Centres,
    /// The same in the input's precision, as `[vector of candidates][feature][lane]`. The last fills
    /// the spare lanes.
    by_lane: Vec<u64>,
    /// For each centre, the squared distance within which no candidate can be nearer to its rows.
    safe_within: Vec<f64>,
    screen: Option<Screen<'a>>,
}

impl<'a> Step<'a> {
    /// The `candidates` are rows of the input, and `sketch` is of all its rows.
    pub fn new(
        simd: Simd,
        candidates: &'a Centres,
        chosen: &Chosen,
        sketch: Option<&'a Sketch>,
    ) -> Result<Self, NoMemory> {
        match chosen.precision {
            Precision::Single => Self::of::<f32>(simd, candidates, chosen, sketch),
            Precision::Double => Self::of::<f64>(simd, candidates, chosen, sketch),
        }
    }

    fn of<T: Real>(
        simd: Simd,
        candidates: &'a Centres,
        chosen: &Chosen,
        sketch: Option<&'a Sketch>,
    ) -> Result<Self, NoMemory> {
        let (count, features, lanes) =
            (candidates.count(), chosen.features, simd.width() / size_of::<T>());
        let values: Vec<T> = candidates.values().iter().map(|&value| T::from_f64(value)).collect();
        let mut by_lane = NoMemory::zeroed(count.div_ceil(lanes) * features, simd.width() / 8)?;
        for index in 0..count.next_multiple_of(lanes) {
            let candidate = &values[index.min(count - 1) * features..][..features];
            let slots =
                &mut cast_slice_mut::<_, T>(&mut by_lane)[index / lanes * lanes * features..];
            slots[index % lanes..]
                .iter_mut()
                .step_by(lanes)
                .zip(candidate)
                .for_each(|(to, &x)| *to = x);
        }
        // The first candidate is nearer to every row.
        let screen = sketch.filter(|_| chosen.count > 0).map(|sketch| sketch.screen(simd, &values));
        let precision = T::PRECISION;
        let mut step =
            Self { simd, precision, candidates, by_lane, safe_within: vec![0.0], screen };
        if chosen.count > 0 {
            let rows = &cast_slice::<_, T>(&chosen.words)[..chosen.count * features];
            let gaps = simd.run::<T, _>(Gaps { step: &step, rows });
            let share = (2.0 * distance_slack::<T>(features)).powi(-2);
            let least = |gaps: &[f64]| gaps.iter().copied().fold(f64::MAX, f64::min) * share;
            step.safe_within = gaps.chunks_exact(step.width::<T>()).map(least).collect();
        }
        Ok(step)
    }

    /// The total potential of the rows of `block` if each candidate were chosen. `x` and `weights` are
    /// of those rows, which start at `first_row` of the input.
    pub fn potentials(
        &self,
        x: &HostMatrix<'_>,
        (first_row, weights): (usize, Option<&[f64]>),
        block: &mut Block,
    ) -> Result<Vec<f64>, NoMemory> {
        let step = self;
        match self.precision {
            Precision::Single => self.simd.run(Potentials::<f32> {
                step,
                x,
                first_row,
                weights,
                block,
                of: PhantomData,
            }),
            Precision::Double => self.simd.run(Potentials::<f64> {
                step,
                x,
                first_row,
                weights,
                block,
                of: PhantomData,
            }),
        }
    }

    /// The candidates, rounded up to whole vectors.
    fn width<T>(&self) -> usize {
        self.candidates.count().next_multiple_of(self.simd.width() / size_of::<T>())
    }

    /// Writes the squared distance from each of some rows to each candidate, as `[row][width]`. `rows`
    /// index the gapless rows of `values`. Those that `out` has no room for are only fetched.
    #[inline(always)]
    fn measure<V: Vector>(&self, values: &[V::T], rows: &[usize], out: &mut [f64]) {
        let (count, features) = (self.candidates.count(), self.candidates.features());
        let (lowest, width) = (lowest_accurate::<V::T>(features), self.width::<V::T>());
        let fetched = (features * size_of::<V::T>()).min(AHEAD_BYTES / TOGETHER);
        let ahead = AHEAD_BYTES / fetched;
        let vectors = cast_slice::<_, V::T>(&self.by_lane).chunks_exact(features * V::LANES);
        for (first, by_lane) in (0..width).step_by(V::LANES).zip(vectors) {
            let mut ahead = rows.iter().skip(ahead);
            for (some, out) in rows.chunks(TOGETHER).zip(out.chunks_mut(TOGETHER * width)) {
                for &row in ahead.by_ref().take(TOGETHER) {
                    let start = values.as_ptr().wrapping_add(row * features);
                    (0..fetched).step_by(64).for_each(|at| prefetch(start.wrapping_byte_add(at)));
                }
                // The last row stands in for any that are missing.
                let rows: [&[V::T]; TOGETHER] = std::array::from_fn(|row| {
                    &values[some[row.min(some.len() - 1)] * features..][..features]
                });
                let mut sums = [V::of(0.0); TOGETHER];
                for (j, candidates) in (0..features).zip(by_lane.chunks_exact(V::LANES)) {
                    for (sum, row) in sums.iter_mut().zip(rows) {
                        let difference = V::splat(row[j]).sub(V::read(candidates));
                        *sum = difference.mul_add(difference, *sum);
                    }
                }
                for index in 0..some.len().min(TOGETHER) {
                    let (sums, out) = (sums[index], &mut out[index * width + first..][..V::LANES]);
                    // In `f32`, the rounding of the root is part of what decides the seeds.
                    let is_single = V::T::PRECISION == Precision::Single;
                    let values = if is_single { sums.sqrt() } else { sums }.to_array();
                    for (out, value) in out.iter_mut().zip(values) {
                        *out = if is_single { value.into().powi(2) } else { value.into() };
                    }
                    for lane in lanes_of(sums.outside(lowest, V::T::HUGE)) {
                        out[lane] =
                            self.measure_extreme(rows[index], (count - 1).min(first + lane));
                    }
                }
            }
        }
    }

    /// A squared distance that is 0, or has left the range of `T`.
    #[cold]
    fn measure_extreme<T: Real>(&self, row: &[T], candidate: usize) -> f64 {
        let (row, candidate) = (row.iter().map(|&x| x.into()), self.candidates.centre(candidate));
        if row.clone().eq(candidate.iter().copied()) {
            return 0.0;
        }
        T::from_f64(distance(&row.collect::<Vec<_>>(), candidate)).into().powi(2)
    }
}

/// The squared distance from each chosen centre to each candidate.
struct Gaps<'a, T> {
    step: &'a Step<'a>,
    rows: &'a [T],
}

impl<T: Real> Vectorised<T> for Gaps<'_, T> {
    type Output = Vec<f64>;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> Vec<f64> {
        let rows = Vec::from_iter(0..self.rows.len() / self.step.candidates.features());
        let mut gaps = vec![0.0; rows.len() * self.step.width::<T>()];
        self.step.measure::<V>(self.rows, &rows, &mut gaps);
        gaps
    }
}

struct Potentials<'a, T> {
    step: &'a Step<'a>,
    x: &'a HostMatrix<'a>,
    first_row: usize,
    weights: Option<&'a [f64]>,
    block: &'a mut Block,
    of: PhantomData<T>,
}

impl<T: Real> Vectorised<T> for Potentials<'_, T> {
    type Output = Result<Vec<f64>, NoMemory>;

    #[inline(always)]
    fn run<V: Vector<T = T>>(self) -> Self::Output {
        let Self { step, x, first_row, weights, block, .. } = self;
        let Block { closest, owners, improved, squared_distances } = block;
        let (count, features) = (step.candidates.count(), x.cols());
        let weight = |row: usize| weights.map_or(1.0, |weights| weights[row]);

        let mut rows = Vec::with_capacity(closest.len());
        list_where(0..closest.len(), &mut rows, |row| {
            closest[row] > step.safe_within[owners[row] as usize]
        });
        if let Some(screen) = &step.screen {
            let slack = distance_slack::<T>(features).powi(2);
            screen.retain(step.simd, first_row, &mut rows, |row| closest[row] * slack);
        }

        let height = (TILE_BYTES / (features * size_of::<T>())).max(1).next_multiple_of(TOGETHER);
        let (height, width) = (height.min(rows.len()).max(1), step.width::<T>());
        let in_place = x.as_packed_rows(T::PRECISION).map(cast_slice);
        let mut tile =
            NoMemory::zeroed::<T>(if in_place.is_some() { 0 } else { height }, features)?;
        let (mut measured, in_order) = (vec![0.0; height * width], Vec::from_iter(0..height));
        let (mut totals, mut nearer) = (vec![0.0; width], Vec::with_capacity(height));
        (*improved, *squared_distances) = (Vec::new(), Vec::new());
        let no_room = |_| NoMemory { rows: closest.len(), columns: count };
        improved.try_reserve_exact(rows.len()).map_err(no_room)?;
        squared_distances.try_reserve_exact(rows.len() * count + width).map_err(no_room)?;
        for (index, some) in rows.chunks(height).enumerate() {
            let (values, places) = match in_place {
                Some(values) => (values, &rows[index * height..]),
                None => {
                    let tile = &mut tile[..some.len() * features];
                    x.take_rows(some, T::PRECISION, Output::new(tile));
                    x.prefetch_rows(rows.chunks(height).nth(index + 1).unwrap_or_default());
                    (&*tile, &in_order[..some.len()])
                }
            };
            step.measure::<V>(values, places, &mut measured);

            let measured = |index: usize| measured[index * width..][..width].chunks_exact(V::LANES);
            nearer.clear();
            list_where(0..some.len(), &mut nearer, |index| {
                let known = closest[some[index]];
                let is_nearer =
                    |lanes: &[f64]| lanes.iter().fold(false, |any, &x| any | (x < known));
                measured(index).fold(false, |any, lanes| any | is_nearer(lanes))
            });
            for &index in &nearer {
                let (row, len) = (some[index], squared_distances.len());
                let (known, weight) = (closest[row], weight(row));
                for (totals, lanes) in totals.chunks_exact_mut(V::LANES).zip(measured(index)) {
                    for (total, &squared) in totals.iter_mut().zip(lanes) {
                        *total += weight * if squared < known { squared } else { known };
                    }
                    squared_distances.extend_from_slice(&lanes[..V::LANES]);
                }
                squared_distances.truncate(len + count);
                improved.push(row as u32);
            }
        }
        totals.truncate(count);

        // The other rows are summed by themselves, since taking the gains from a total would cancel.
        let (mut rest, mut start) = (0.0, 0);
        for end in improved.iter().map(|&row| row as usize).chain([closest.len()]) {
            rest += match weights {
                _ if start == end => 0.0,
                Some(_) => (start..end).map(|row| weight(row) * closest[row]).sum(),
                None => crate::ops::scaling::sum(&closest[start..end], |closest| closest),
            };
            start = end + 1;
        }
        totals.iter_mut().for_each(|total| *total += rest);
        Ok(totals)
    }
}
