// Ends a step of k-means++: totals the potential that each candidate would leave in one block of rows.
#include "seeding.cuh"

constexpr int OWN_ROWS = BLOCK_ROWS / THREADS;

ENTRY_OF(Seeding, THREADS, 4) {
    __shared__ double partial[MAX_TRIALS][WARPS];
    const i64 first_row = i64(blockIdx.x) * BLOCK_ROWS + threadIdx.x;
    double known[OWN_ROWS], weights[OWN_ROWS];
    unsigned nearer[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
        const i64 row = first_row + i * THREADS;
        known[i] = row < p.x.rows ? p.closest[row] : 0;
        weights[i] = row < p.x.rows ? weight_of(p, row) : 0;
        nearer[i] = row < p.x.rows ? p.improved[row] : 0;
    }
    const int trials = trials_of(p, p.step);
#pragma unroll 2
    for (int trial = 0; trial < trials; ++trial) {
        double sum = 0;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) sum += weights[i] * closest_with(p, first_row + i * THREADS, known[i], nearer[i], trial);
        sum = warp_sum(sum);
        if (threadIdx.x % WARP == 0) partial[trial][threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= trials) return;
    double total = 0;
    for (int other = 0; other < WARPS; ++other) total += partial[threadIdx.x][other];
    p.totals[i64(threadIdx.x) * gridDim.x + blockIdx.x] = total;
}
