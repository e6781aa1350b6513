// What `sort_labels.cu` and `sums.cu` share. `gpu_pass.rs` repeats the constants.
#pragma once
#include "../../cuda/common.cuh"

constexpr int THREADS = 256, WARP = 32, WARPS = THREADS / WARP;

// The rows whose labels are sorted together.
constexpr int TILE_BITS = 11, TILE = 1 << TILE_BITS;

struct Sums {
    Matrix x;
    const int* labels;    // all 0 if null
    const int* previous;  // may be null
    const double* weights;
    const double* origin;
    // For each part: each cluster's sums and then its weight; last, how many labels have changed.
    double* out;
    // Null if the labels are not sorted. For each tile: a key for each row, and how many labels have
    // changed. A key is the label, above the row's number within the tile.
    i64* sorted;
    i64 clusters, parts;
    i64 team;  // threads that share a row
};

__device__ inline i64* keys_of(const Sums& p, i64 tile) { return p.sorted + tile * (TILE + 1); }
