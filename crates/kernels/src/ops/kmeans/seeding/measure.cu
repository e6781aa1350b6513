// Measures the listed rows of a step of k-means++ against its candidates, with the arithmetic of
// `transform.cu`. A warp takes a row for each lane, and stores the distances that are nearer.
#include "seeding.cuh"

// The features of each row that a warp stages at a time.
constexpr int DEPTH = 128 / sizeof(real);

// The smallest normal number over the roundoff: each feature can lose this much of a sum's last digit.
constexpr real UNDERFLOW = SINGLE ? 0x1p-102 : 0x1p-969;

struct alignas(16) SideBySide {
    real at[TOGETHER];
};

// For a sum that overflowed, or may have lost digits to underflow.
__device__ __noinline__ real in_double(const Seeding& p, i64 row, const real* candidate) {
    double sum = 0;
#pragma unroll 8
    for (i64 j = 0; j < p.x.cols; ++j) {
        const double difference = double(element(p, row, j)) - candidate[j * TOGETHER];
        sum = fma(difference, difference, sum);
    }
    return sqrt(sum);
}

// Returns a bit for each candidate that is nearer to this lane's `row`. A lane that `repeats` another stores nothing.
__device__ unsigned measure(const Seeding& p, i64 row, bool repeats, real (&tile)[WARP][DEPTH + 1]) {
    const int lane = threadIdx.x % WARP, trials = trials_of(p, p.step);
    const double closest = p.closest[row];
    unsigned improved = 0;
#pragma unroll 1
    for (int first = 0; first < trials; first += TOGETHER) {
        const real* candidates = p.candidates + first * p.x.cols;
        real sums[TOGETHER] = {};
#pragma unroll 1
        for (i64 start = 0; start < p.x.cols; start += DEPTH) {
            const int depth = min(p.x.cols - start, i64(DEPTH)), feature = min(lane % DEPTH, depth - 1);
            real staged[DEPTH];
#pragma unroll
            for (int i = 0; i < DEPTH; ++i) staged[i] = element(p, __shfl_sync(ALL_LANES, row, lane / DEPTH * DEPTH + i), start + feature);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < DEPTH; ++i) tile[lane / DEPTH * DEPTH + i][lane % DEPTH] = staged[i];
            __syncwarp();
#pragma unroll 8
            for (int j = 0; j < depth; ++j) {
                const real x = tile[lane][j];
                const SideBySide values = reinterpret_cast<const SideBySide*>(candidates)[start + j];
#pragma unroll
                for (int c = 0; c < TOGETHER; ++c) sums[c] = fma(x - values.at[c], x - values.at[c], sums[c]);
            }
        }
#pragma unroll
        for (int c = 0; c < TOGETHER; ++c) {
            if (first + c >= trials || repeats) break;
            const bool is_accurate = sums[c] >= p.x.cols * UNDERFLOW && sums[c] < infinity();
            const real distance = is_accurate ? sqrt(sums[c]) : in_double(p, row, candidates + c);
            if (double(distance) * distance >= closest) continue;
            p.distances[row * p.trials + first + c] = distance;
            improved |= 1u << first + c;
        }
    }
    return improved;
}

ENTRY_OF(Seeding, THREADS, 2) {
    __shared__ real tiles[WARPS][WARP][DEPTH + 1];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const i64 listed = *p.listed;
    // A short list is spread over all the blocks.
    for (i64 first = (i64(warp) * gridDim.x + blockIdx.x) * WARP; first < listed; first += i64(gridDim.x) * THREADS) {
        const i64 row = p.list[min(first + lane, listed - 1)];
        if (const unsigned improved = measure(p, row, first + lane >= listed, tiles[warp])) p.improved[row] = improved;
    }
}
