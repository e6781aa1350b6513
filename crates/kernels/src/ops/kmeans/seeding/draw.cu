// Between two steps of k-means++: keeps the candidate that leaves the least potential, and draws the
// next ones. Each block finds the winner for itself, and then draws one candidate.
#include "seeding.cuh"

struct Found {
    i64 index;
    double target;  // what was left of it before that index
};

// The first of `count` indices at which the running sum of `share` reaches `target`, or else the last.
template <class Share>
__device__ Found reach(i64 count, double target, const Share& share) {
    __shared__ double sums[THREADS], warp_sums[WARPS];
    __shared__ Found found;
    const i64 run = (count + THREADS - 1) / THREADS;
    double sum = 0;
#pragma unroll 4
    for (i64 index = threadIdx.x * run; index < min(count, (threadIdx.x + 1) * run); ++index) sum += share(index);
    __syncthreads();
    sums[threadIdx.x] = sum;
    sum = warp_sum(sum);
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        i64 index = 0;
        int warp = 0;
        for (; index + WARP * run < count && !(warp_sums[warp] >= target); ++warp) target -= warp_sums[warp], index += WARP * run;
        for (int thread = warp * WARP; index + run < count && !(sums[thread] >= target); ++thread) target -= sums[thread], index += run;
        for (const i64 last = min(count, index + run) - 1; index < last && !(share(index) >= target); ++index) target -= share(index);
        found = {index, target};
    }
    __syncthreads();
    return found;
}

struct OfBlock {
    const double* totals;

    __device__ double operator()(i64 block) const { return totals[block]; }
};

struct OfRow {
    const Seeding& p;
    i64 first_row;
    int winner;

    __device__ double operator()(i64 index) const {
        const i64 row = first_row + index;
        return weight_of(p, row) * closest_with(p, row, p.closest[row], p.improved[row], winner);
    }
};

// Records the winner of the last step, and gives the row that this block's number draws.
__device__ i64 draw(const Seeding& p) {
    __shared__ double potentials[MAX_TRIALS];
    const i64 blocks = (p.x.rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    const int trials = trials_of(p, p.step - 1);
    for (int trial = threadIdx.x / WARP; trial < trials; trial += WARPS) {
        double sum = 0;
#pragma unroll 16
        for (i64 block = threadIdx.x % WARP; block < blocks; block += WARP) sum += p.totals[trial * blocks + block];
        sum = warp_sum(sum);
        if (threadIdx.x % WARP == 0) potentials[trial] = sum;
    }
    __syncthreads();
    int winner = 0;
    for (int trial = 1; trial < trials; ++trial) winner = potentials[trial] < potentials[winner] ? trial : winner;
    if (blockIdx.x == 0 && threadIdx.x == 0) p.winners[p.step - 1] = winner;
    if (p.step == p.clusters) return 0;

    const double target = p.uniform[(p.step - 1) * p.trials + blockIdx.x] * potentials[winner];
    const Found block = reach(blocks, target, OfBlock{p.totals + winner * blocks});
    const i64 first_row = block.index * BLOCK_ROWS;
    return first_row + reach(min(p.x.rows - first_row, i64(BLOCK_ROWS)), block.target, OfRow{p, first_row, winner}).index;
}

ENTRY_OF(Seeding, THREADS) {
    const i64 row = p.step == 0 ? p.first_row : draw(p), trial = blockIdx.x, place = trial % TOGETHER;
    if (p.step == p.clusters) return;
    if (threadIdx.x == 0) p.drawn[p.step * p.trials + trial] = row;
    if (threadIdx.x == 0 && trial == 0) *p.listed = 0;
    for (i64 j = threadIdx.x; j < p.x.cols; j += THREADS) p.candidates[(trial - place) * p.x.cols + j * TOGETHER + place] = element(p, row, j);
    if (!p.pieces) return;
    for (i64 j = threadIdx.x; j < piece_count(p); j += THREADS) p.candidate_pieces[(trial - place) * piece_count(p) + j * TOGETHER + place] = *piece_of(p, row, j);
    if (threadIdx.x == 0) p.candidate_rounded[trial] = p.rounded[row];
}
