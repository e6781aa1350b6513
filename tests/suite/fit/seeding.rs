//! k-means++, against a plain one that measures every distance.

use ferrolane::internal::{Cancellation, Input, Start, seeds};
use ferrolane::ndarray::{Array2, ArrayView2, Axis};
use ferrolane::{Element, Float};

use crate::support::routes::{Route, on_every_route};
use crate::support::{blobs, normal, reference};

on_every_route!(picks_the_rows_of_plain_k_means_plus_plus, repeated_rows_are_picked_last);

/// Enough centres for the rows to be sketched.
const CLUSTERS: usize = 26;

fn uniform(count: usize) -> Vec<f64> {
    (1..=count).map(|index| (index as f64 * 0.754_877_666_246_692_7).fract()).collect()
}

fn plain_plus_plus(x: &Array2<f64>, weights: &[f64], trials: usize) -> Vec<usize> {
    let distances = |row| reference::squared_distances(x, &x.select(Axis(0), &[row]));
    let total =
        |closest: &Array2<f64>| closest.iter().zip(weights).map(|(d, w)| d * w).sum::<f64>();
    let (mut chosen, mut closest) = (vec![7], distances(7));
    for shares in uniform((CLUSTERS - 1) * trials).chunks(trials) {
        let draw = |share: &f64| {
            let mut left = share * total(&closest);
            let is_reached = |(distance, weight): (&f64, &f64)| {
                left -= distance * weight;
                left <= 0.0
            };
            closest.iter().zip(weights).position(is_reached).unwrap()
        };
        let with = |row| {
            let mut nearer = distances(row);
            nearer.zip_mut_with(&closest, |new, &old| *new = new.min(old));
            (row, nearer)
        };
        let candidates = shares.iter().map(draw).map(with);
        let (row, nearer) = candidates.min_by(|a, b| total(&a.1).total_cmp(&total(&b.1))).unwrap();
        chosen.push(row);
        closest = nearer;
    }
    chosen
}

fn seed<X: Element>(
    route: &Route,
    x: ArrayView2<X>,
    weights: Option<&[f64]>,
    trials: usize,
) -> Vec<usize> {
    let start = Start::PlusPlus { first: 7, draws: uniform((CLUSTERS - 1) * trials) };
    let run = |x: Input<'_>| {
        seeds(&route.runtime, &x, weights, (&start, CLUSTERS), &Cancellation::default())
    };
    route.call(x, |x| run(Input::on_host(x)), |x| run(Input::on_device(x))).unwrap()
}

fn check<X: Element + Into<f64>>(routes: &[Route], name: &str, x: ArrayView2<X>, trials: usize) {
    let weights = Vec::from_iter((0..x.nrows()).map(|row| (row % 4) as f64));
    let weights = trials.is_multiple_of(2).then_some(&weights[..]);
    let ones = vec![1.0; x.nrows()];
    let expected = plain_plus_plus(&reference::widen(x), weights.unwrap_or(&ones), trials);
    for route in routes {
        assert_eq!(seed(route, x, weights, trials), expected, "{name} on {}", route.name);
    }
}

fn picks_the_rows_of_plain_k_means_plus_plus(routes: &[Route]) {
    let clustered = blobs::<f32>(4500, 40, 12);
    check(routes, "clustered", clustered.view(), 5);
    check(routes, "far from the origin", (blobs::<f64>(700, 19, 40) + 1e9).view(), 4);
    check(routes, "tiny", (normal::<f64>(600, 17, 0) * 1e-140).view(), 3);
    check(routes, "column-major", normal::<f32>(67, 600, 1).t(), 1);
    check(routes, "narrow", blobs::<f64>(4200, 3, 5).view(), 2);
    check(routes, "wide", blobs::<f32>(150, 1100, 9).view(), 11);
    check(routes, "bytes", blobs::<f32>(600, 48, 30).mapv(|x| (x * 3.0) as i8).view(), 6);

    let mut uneven = blobs::<f64>(900, 33, 8);
    uneven.column_mut(2).mapv_inplace(|x| x * 1e3);
    for (row, factor) in [(11, 1e2), (500, -1e4), (899, 1e6)] {
        uneven.row_mut(row).mapv_inplace(|x| x * factor);
    }
    check(routes, "outliers and a dominant column", uneven.view(), 5);
}

fn repeated_rows_are_picked_last(routes: &[Route]) {
    let x = normal::<f32>(20, 32, 0).select(Axis(0), &Vec::from_iter((0..600).map(|row| row % 20)));
    for route in routes {
        let chosen = seed(route, x.view(), None, 5);
        let mut kinds = Vec::from_iter(chosen[..20].iter().map(|row| row % 20));
        kinds.sort_unstable();
        assert_eq!(kinds, Vec::from_iter(0..20), "{}", route.name);
    }
}

/// Seeds with a sketch and without.
pub fn call_each_kernel<F: Float>(route: &Route) {
    for features in [5, 37] {
        check(std::slice::from_ref(route), "blobs", blobs::<F>(300, features, 6).view(), 3);
    }
}
