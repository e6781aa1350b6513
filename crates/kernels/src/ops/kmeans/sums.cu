// Each cluster's weighted sum of rows, in double precision. A warp owns some features of one
// cluster for one part of the rows, and lists that cluster's rows. So there are no atomics and the
// order is fixed. It scans the labels of a few clusters, and searches the sorted labels of many.
// The parts take turns at short runs of rows, since a large cluster's rows often lie together.
#include "sums.cuh"

// The features that a thread sums. `gpu_pass.rs` repeats it.
constexpr int FEATURES = 4;

// Labels that each thread reads at a time, and rows that it has in flight.
constexpr int SCAN = 8, IN_FLIGHT = 4;

// The rows that a warp scans at a time. It adds up its list once that has as many.
constexpr int RUN_BITS = 8, RUN = 1 << RUN_BITS;
static_assert(RUN == SCAN * WARP);

// One warp's share of the work.
struct Task {
    const Sums& p;
    i64 cluster, part;
    bool counts_changes;
    // Holds each row's number within the part.
    unsigned* list;

    const real* column[FEATURES];
    double origin[FEATURES], sums[FEATURES], total_weight;
    i64 changes;

    // Adds the first `listed` rows of the list, for parts that take turns at `1 << bits` rows.
    __device__ __forceinline__ void add(int listed, int bits) {
        const int team = p.team, teams = WARP / team;
        __syncwarp();
        for (int next = threadIdx.x % WARP / team; next < listed; next += teams * IN_FLIGHT) {
            real x[IN_FLIGHT][FEATURES];
            double weight[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                const unsigned number = list[min(next + i * teams, listed - 1)];
                const i64 row = (part + (number >> bits) * p.parts) << bits | (number & ((1u << bits) - 1));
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
        __syncwarp();
    }

    __device__ __forceinline__ void scan() {
        const int lane = threadIdx.x % WARP;
        const i64 end = p.x.rows, period = p.parts * RUN;
        int listed = 0;
        unsigned run_start = 0;
        for (i64 first = part * RUN; first < end; first += period, run_start += RUN) {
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
            add(listed, RUN_BITS);
            listed = 0;
        }
    }

    // Each lane finds the cluster's rows in one tile, and then the warp lists them tile by tile.
    __device__ __forceinline__ void search() {
        const int lane = threadIdx.x % WARP;
        const i64 tiles = (p.x.rows + TILE - 1) / TILE;
        for (unsigned turn = 0; part + turn * p.parts < tiles; turn += WARP) {
            const i64 tile = part + (turn + lane) * p.parts;
            int begin = 0, end = 0;
            if (tile < tiles) {
                const i64* keys = keys_of(p, tile);
#pragma unroll 1
                for (int step = TILE; step > 0; step /= 2) {
                    if (begin + step <= TILE && __ldg(keys + begin + step - 1) >> TILE_BITS < cluster) begin += step;
                    if (end + step <= TILE && __ldg(keys + end + step - 1) >> TILE_BITS <= cluster) end += step;
                }
                if (counts_changes) changes += keys[TILE];
            }
            // The rows in this lane's tile and in those before it.
            int so_far = end - begin;
            for (int offset = 1; offset < WARP; offset *= 2) {
                const int before = __shfl_up_sync(ALL_LANES, so_far, offset);
                so_far += lane >= offset ? before : 0;
            }
            const int total = __shfl_sync(ALL_LANES, so_far, WARP - 1);
            for (int first = 0; first < total; first += RUN) {
                const int listed = min(total - first, RUN);
                for (int place = lane; place - lane < listed; place += WARP) {
                    const int index = first + min(place, listed - 1);
                    int source = 0;
                    for (int step = WARP / 2; step > 0; step /= 2) source += __shfl_sync(ALL_LANES, so_far, source + step - 1) <= index ? step : 0;
                    const i64 key = __ldg(keys_of(p, part + (turn + source) * p.parts) + index + __shfl_sync(ALL_LANES, end - so_far, source));
                    list[place] = (turn + source) << TILE_BITS | (key & (TILE - 1));
                }
                add(listed, TILE_BITS);
            }
        }
    }
};

ENTRY_OF(Sums, THREADS, 2) {
    __shared__ unsigned lists[WARPS][2 * RUN];
    const int team = p.team, lane = threadIdx.x % WARP;
    const i64 warp = i64(blockIdx.x) * WARPS + threadIdx.x / WARP, chunks = (p.x.cols + team * FEATURES - 1) / (team * FEATURES);
    const i64 cluster = warp % p.clusters, chunk = warp / p.clusters % chunks, part = warp / p.clusters / chunks;
    if (part >= p.parts) return;
    const i64 first_feature = chunk * team * FEATURES + lane % team;

    Task task = {p, cluster, part, p.previous && cluster == 0 && chunk == 0, lists[threadIdx.x / WARP]};
#pragma unroll
    for (int f = 0; f < FEATURES; ++f) {
        // Threads past the last feature repeat it, and write nothing.
        const i64 feature = min(first_feature + f * team, p.x.cols - 1);
        task.column[f] = p.x.at + feature * p.x.col_stride;
        task.origin[f] = p.origin[feature];
    }
    p.sorted ? task.search() : task.scan();

    for (int offset = team; offset < WARP; offset *= 2) {
        task.total_weight += __shfl_xor_sync(ALL_LANES, task.total_weight, offset);
#pragma unroll
        for (int f = 0; f < FEATURES; ++f) task.sums[f] += __shfl_xor_sync(ALL_LANES, task.sums[f], offset);
    }
    for (int offset = 1; offset < WARP; offset *= 2) task.changes += __shfl_xor_sync(ALL_LANES, task.changes, offset);

    const i64 width = p.x.cols + 1;
    double* out = p.out + part * (p.clusters * width + 1);
#pragma unroll
    for (int f = 0; f < FEATURES; ++f) {
        const i64 feature = first_feature + f * team;
        if (lane < team && feature < p.x.cols) out[cluster * width + feature] = task.sums[f];
    }
    if (lane == 0 && chunk == 0) out[cluster * width + p.x.cols] = task.total_weight;
    if (lane == 0 && chunk == 0 && cluster == 0) out[p.clusters * width] = task.changes;
}
