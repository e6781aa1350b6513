// Each cluster's weighted sum of rows, in double precision. A warp owns some features of one
// cluster for one part of the rows, and picks that cluster's rows out of the labels. So there are
// no atomics and the order is fixed. Scanning the labels costs far less than making them did.
// The parts take turns at short runs of rows, since a large cluster's rows often lie together.
#include "../../cuda/common.cuh"

// `gpu_pass.rs` repeats THREADS and FEATURES, which is how many a thread sums.
constexpr int THREADS = 256, FEATURES = 4;
constexpr int WARP = 32, WARPS = THREADS / WARP;

// Labels that each thread reads at a time, and rows that it has in flight.
constexpr int SCAN = 8, IN_FLIGHT = 4;

struct Sums {
    Matrix x;
    const int* labels;    // all 0 if null
    const int* previous;  // may be null
    const double* weights;
    const double* origin;
    // For each part: each cluster's sums and then its weight; last, how many labels have changed.
    double* out;
    i64 clusters, parts;
    i64 team;  // threads that share a row
};

ENTRY_OF(Sums, THREADS, 2) {
    __shared__ unsigned lists[WARPS][2 * SCAN * WARP];
    unsigned* list = lists[threadIdx.x / WARP];
    const int team = p.team, teams = WARP / team, lane = threadIdx.x % WARP;
    const i64 warp = i64(blockIdx.x) * WARPS + threadIdx.x / WARP, chunks = (p.x.cols + team * FEATURES - 1) / (team * FEATURES);
    const i64 cluster = warp % p.clusters, chunk = warp / p.clusters % chunks, part = warp / p.clusters / chunks;
    if (part >= p.parts) return;
    constexpr int RUN = SCAN * WARP;
    const i64 begin = part * RUN, end = p.x.rows, period = p.parts * RUN;
    const i64 first_feature = chunk * team * FEATURES + lane % team;
    const bool counts_changes = p.previous && cluster == 0 && chunk == 0;

    const real* column[FEATURES];
    double origin[FEATURES], sums[FEATURES] = {}, total_weight = 0;
#pragma unroll
    for (int f = 0; f < FEATURES; ++f) {
        // Threads past the last feature repeat it, and write nothing.
        const i64 feature = min(first_feature + f * team, p.x.cols - 1);
        column[f] = p.x.at + feature * p.x.col_stride;
        origin[f] = p.origin[feature];
    }

    int listed = 0;
    i64 changes = 0;
    // The list holds each row's number within the part.
    unsigned run_start = 0;
    for (i64 first = begin; first < end; first += period, run_start += RUN) {
        int labels[SCAN];
#pragma unroll
        for (int s = 0; s < SCAN; ++s) {
            const i64 row = first + s * WARP + lane;
            labels[s] = row >= end ? -1 : p.labels ? __ldg(p.labels + row) : 0;
        }
#pragma unroll
        for (int s = 0; s < SCAN; ++s) {
            const i64 row = first + s * WARP + lane;
            const unsigned mine = __ballot_sync(ALL_LANES, labels[s] == cluster);
            if (labels[s] == cluster) list[listed + __popc(mine & ((1u << lane) - 1))] = run_start + s * WARP + lane;
            listed += __popc(mine);
            if (counts_changes && row < end) changes += labels[s] != __ldg(p.previous + row);
        }
        if (listed < RUN && first + period < end) continue;

        __syncwarp();
        for (int next = lane / team; next < listed; next += teams * IN_FLIGHT) {
            real x[IN_FLIGHT][FEATURES];
            double weight[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                const unsigned number = list[min(next + i * teams, listed - 1)];
                const i64 row = begin + number / RUN * period + number % RUN;
                weight[i] = p.weights ? __ldg(p.weights + row) : 1;
#pragma unroll
                for (int f = 0; f < FEATURES; ++f) x[i][f] = __ldg(column[f] + row * p.x.row_stride);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                if (next + i * teams >= listed) break;
                total_weight += weight[i];
#pragma unroll
                for (int f = 0; f < FEATURES; ++f) sums[f] = fma(weight[i], x[i][f] - origin[f], sums[f]);
            }
        }
        listed = 0;
        __syncwarp();
    }

    for (int offset = team; offset < WARP; offset *= 2) {
        total_weight += __shfl_xor_sync(ALL_LANES, total_weight, offset);
#pragma unroll
        for (int f = 0; f < FEATURES; ++f) sums[f] += __shfl_xor_sync(ALL_LANES, sums[f], offset);
    }
    for (int offset = 1; offset < WARP; offset *= 2) changes += __shfl_xor_sync(ALL_LANES, changes, offset);

    const i64 width = p.x.cols + 1;
    double* out = p.out + part * (p.clusters * width + 1);
#pragma unroll
    for (int f = 0; f < FEATURES; ++f) {
        const i64 feature = first_feature + f * team;
        if (lane < team && feature < p.x.cols) out[cluster * width + feature] = sums[f];
    }
    if (lane == 0 && chunk == 0) out[cluster * width + p.x.cols] = total_weight;
    if (lane == 0 && chunk == 0 && cluster == 0) out[p.clusters * width] = changes;
}
