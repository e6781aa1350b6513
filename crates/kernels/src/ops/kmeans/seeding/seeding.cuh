// What the kernels of k-means++ share. `sketch.rs` describes the sketch and its bound.
#pragma once
#include "../../../cuda/common.cuh"

constexpr int THREADS = 256, WARP = 32, WARPS = THREADS / WARP;

// The rows whose potentials are totalled together.
constexpr int BLOCK_ROWS = 1024;

// The candidates that a thread keeps sums for at a time, and the most that there are.
constexpr int TOGETHER = 12, MAX_TRIALS = 32;

constexpr int PADDED = 16;
constexpr float LEVELS = 127.0f, TINY = 1e-15f, ROUNDING = 2e-5f;

struct Rounded {
    float step, squared_norm, error;
};

struct Seeding {
    Matrix x;
    const double* weights;  // or none
    const double* uniform;  // [step - 1][trial]

    // The sketch, or none. It is [row / WARP][piece][row % WARP], so that a warp's loads are adjacent.
    int4* pieces;
    Rounded* rounded;
    const double* mean;

    double* closest;     // each row's squared distance to the nearest centre before the last step
    unsigned* improved;  // for each row, a bit for each candidate of the last step that is nearer
    real* distances;     // [row][trial], where that bit is set
    double* totals;      // [trial][block]

    // The rows that this step has to measure, and their number.
    i64* list;
    unsigned long long* listed;

    i64* drawn;    // [step][trial]: the candidates' rows
    i64* winners;  // [step]: the trial that is kept

    // This step's candidates, as [trial / TOGETHER][feature or piece][trial % TOGETHER].
    real* candidates;
    int4* candidate_pieces;
    Rounded* candidate_rounded;

    double scale;  // of the sketch's frame
    double slack;  // covers the rounding of a distance
    i64 trials, clusters, step;
    i64 first_row;  // the only candidate of step 0
};

__device__ inline i64 piece_count(const Seeding& p) { return (p.x.cols + PADDED - 1) / PADDED; }

__device__ inline int4* piece_of(const Seeding& p, i64 row, i64 piece) { return p.pieces + (row / WARP * piece_count(p) + piece) * WARP + row % WARP; }

__device__ inline real element(const Seeding& p, i64 row, i64 feature) { return __ldg(p.x.at + row * p.x.row_stride + feature * p.x.col_stride); }

__device__ inline int trials_of(const Seeding& p, i64 step) { return step == 0 ? 1 : p.trials; }

__device__ inline double weight_of(const Seeding& p, i64 row) { return p.weights ? __ldg(p.weights + row) : 1; }

// A row's squared distance to the nearest centre if `trial` of the last step is kept.
__device__ inline double closest_with(const Seeding& p, i64 row, double known, unsigned improved, int trial) {
    if (!(improved >> trial & 1)) return known;
    const double distance = p.distances[row * p.trials + trial];
    return distance * distance;
}

template <class T>
__device__ inline T warp_sum(T value) {
    for (int offset = WARP / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
    return value;
}
