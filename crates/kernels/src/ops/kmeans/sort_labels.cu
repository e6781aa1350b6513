// Sorts one tile of rows by label, with a bitonic network, and counts the labels that have changed.
#include "sums.cuh"

ENTRY_OF(Sums, THREADS) {
    __shared__ i64 keys[TILE];
    int changes = 0;
    for (int own = threadIdx.x; own < TILE; own += THREADS) {
        const i64 row = i64(blockIdx.x) * TILE + own;
        // Rows past the end go behind every cluster's.
        const i64 label = row < p.x.rows ? __ldg(p.labels + row) : p.clusters;
        keys[own] = label << TILE_BITS | own;
        changes += __syncthreads_count(p.previous && row < p.x.rows && label != __ldg(p.previous + row));
    }
#pragma unroll 1
    for (int length = 2; length <= TILE; length *= 2) {
#pragma unroll 1
        for (int gap = length / 2; gap > 0; gap /= 2) {
#pragma unroll
            for (int pair = threadIdx.x, i = 0; i < TILE / 2 / THREADS; ++i, pair += THREADS) {
                const int low = 2 * pair - (pair & (gap - 1));
                const i64 first = keys[low], second = keys[low + gap];
                if ((first > second) == !(low & length)) keys[low] = second, keys[low + gap] = first;
            }
            __syncthreads();
        }
    }
    i64* out = keys_of(p, blockIdx.x);
    for (int own = threadIdx.x; own < TILE; own += THREADS) out[own] = keys[own];
    if (threadIdx.x == 0) out[TILE] = changes;
}
