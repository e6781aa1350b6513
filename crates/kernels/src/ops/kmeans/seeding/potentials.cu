// A step of k-means++ for one block of rows. It takes in the centre that the last step chose, screens
// the rows against the new candidates, measures those that are left, and totals the potential that
// each candidate would leave.
#include "seeding.cuh"

constexpr int OWN_ROWS = BLOCK_ROWS / THREADS;

// The features of each row that a warp stages at a time.
constexpr int DEPTH = 128 / sizeof(real);

// The smallest normal number over the roundoff: each feature can lose this much of a sum's last digit.
constexpr real UNDERFLOW = SINGLE ? 0x1p-102 : 0x1p-969;

struct alignas(16) SideBySide {
    real at[TOGETHER];
};

// Whether a candidate may be nearer to the row than the root of `closest`.
__device__ bool is_in_reach(const Seeding& p, i64 row, double closest) {
    const int pieces = piece_count(p);
    const Rounded own = p.rounded[row];
    const float reach = sqrt(float(closest * (p.scale * p.scale * p.slack * p.slack))) + own.error;
    const int4* from = piece_of(p, row, 0);
    bool are_all_beyond = true;
#pragma unroll 1
    for (int first = 0; first < p.trials; first += TOGETHER) {
        const int count = min(int(p.trials) - first, TOGETHER);
        const int4* theirs = p.candidate_pieces + i64(first) * pieces;
        int products[TOGETHER] = {};
#pragma unroll 4
        for (int piece = 0; piece < pieces; ++piece) {
            const int4 a = __ldg(from + piece * WARP);
#pragma unroll
            for (int c = 0; c < TOGETHER; ++c) {
                if (c >= 6 && c >= count) break;
                const int4 b = __ldg(theirs + piece * TOGETHER + c);
                asm("dp4a.s32.s32 %0, %1, %5, %0; dp4a.s32.s32 %0, %2, %6, %0; dp4a.s32.s32 %0, %3, %7, %0; dp4a.s32.s32 %0, %4, %8, %0;"
                    : "+r"(products[c])
                    : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w));
            }
        }
#pragma unroll
        for (int c = 0; c < TOGETHER; ++c) {
            if (c >= count) break;
            const Rounded other = p.candidate_rounded[first + c];
            const float norms = (own.squared_norm + other.squared_norm) * (1 - ROUNDING), limit = reach + other.error;
            are_all_beyond &= isfinite(norms) && norms - 2 * (products[c] * other.step * own.step) > limit * limit * (1 + ROUNDING);
        }
    }
    return !are_all_beyond;
}

// For a sum that overflowed, or may have lost digits to underflow.
__device__ __noinline__ real in_double(const Seeding& p, i64 row, const real* candidate) {
    double sum = 0;
#pragma unroll 1
    for (i64 j = 0; j < p.x.cols; ++j) {
        const double difference = double(element(p, row, j)) - candidate[j * TOGETHER];
        sum = fma(difference, difference, sum);
    }
    return sqrt(sum);
}

// A warp measures `count` listed rows, one in each lane, with the arithmetic of `transform.cu`. It
// stores the distances that are nearer, and returns a bit for each.
__device__ unsigned measure(const Seeding& p, i64 first_row, const unsigned short* list, int count, real (&tile)[WARP][DEPTH + 1]) {
    const int lane = threadIdx.x % WARP, trials = trials_of(p, p.step);
    const i64 row = first_row + list[min(lane, count - 1)];
    const double closest = p.closest[row];
    unsigned improved = 0;
#pragma unroll 1
    for (int first = 0; first < trials; first += TOGETHER) {
        const real* candidates = p.candidates + first * p.x.cols;
        real sums[TOGETHER] = {};
#pragma unroll 1
        for (i64 start = 0; start < p.x.cols; start += DEPTH) {
            const int depth = min(p.x.cols - start, i64(DEPTH));
            __syncwarp();
            if (lane % DEPTH < depth) {
#pragma unroll 8
                for (int r = lane / DEPTH; r < count; r += WARP / DEPTH) tile[r][lane % DEPTH] = element(p, first_row + list[r], start + lane % DEPTH);
            }
            __syncwarp();
#pragma unroll 4
            for (int j = 0; j < depth; ++j) {
                const real x = tile[min(lane, count - 1)][j];
                const SideBySide values = reinterpret_cast<const SideBySide*>(candidates)[start + j];
#pragma unroll
                for (int c = 0; c < TOGETHER; ++c) sums[c] = fma(x - values.at[c], x - values.at[c], sums[c]);
            }
        }
#pragma unroll
        for (int c = 0; c < TOGETHER; ++c) {
            if (first + c >= trials || lane >= count) break;
            const bool is_accurate = sums[c] >= p.x.cols * UNDERFLOW && sums[c] < infinity();
            const real distance = is_accurate ? sqrt(sums[c]) : in_double(p, row, candidates + c);
            if (double(distance) * distance >= closest) continue;
            p.distances[row * p.trials + first + c] = distance;
            improved |= 1u << first + c;
        }
    }
    return improved;
}

ENTRY_OF(Seeding, THREADS, 3) {
    __shared__ real tiles[WARPS][WARP][DEPTH + 1];
    __shared__ unsigned short list[BLOCK_ROWS];
    __shared__ unsigned improved[BLOCK_ROWS];
    __shared__ double partial[MAX_TRIALS][WARPS];
    __shared__ int listed;
    const i64 first_row = i64(blockIdx.x) * BLOCK_ROWS;
    const int rows = min(p.x.rows - first_row, i64(BLOCK_ROWS)), lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();

    const int winner = p.step == 0 ? 0 : p.winners[p.step - 1];
#pragma unroll 1
    for (int own = threadIdx.x; own < rows; own += THREADS) {
        const i64 row = first_row + own;
        const unsigned before = p.step == 0 ? 0 : p.improved[row];
        const double closest = p.step == 0 ? double(infinity()) : closest_with(p, row, p.closest[row], before, winner);
        if (p.step == 0 || before) p.closest[row] = closest, p.improved[row] = 0;
        improved[own] = 0;
        // The order of the list changes no result.
        if (closest > 0 && (!p.pieces || p.step == 0 || is_in_reach(p, row, closest))) list[atomicAdd(&listed, 1)] = own;
    }
    __syncthreads();

    for (int first = warp * WARP; first < listed; first += THREADS) {
        const int count = min(listed - first, WARP);
        const unsigned nearer = measure(p, first_row, list + first, count, tiles[warp]);
        if (lane < count && nearer) improved[list[first + lane]] = p.improved[first_row + list[first + lane]] = nearer;
    }
    __syncthreads();

    double known[OWN_ROWS], weights[OWN_ROWS];
    unsigned nearer[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
        const int own = threadIdx.x + i * THREADS;
        known[i] = own < rows ? p.closest[first_row + own] : 0;
        weights[i] = own < rows ? weight_of(p, first_row + own) : 0;
        nearer[i] = own < rows ? improved[own] : 0;
    }
    const int trials = trials_of(p, p.step);
    for (int trial = 0; trial < trials; ++trial) {
        double sum = 0;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) sum += weights[i] * closest_with(p, first_row + threadIdx.x + i * THREADS, known[i], nearer[i], trial);
        sum = warp_sum(sum);
        if (lane == 0) partial[trial][warp] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= trials) return;
    double total = 0;
    for (int other = 0; other < WARPS; ++other) total += partial[threadIdx.x][other];
    p.totals[i64(threadIdx.x) * gridDim.x + blockIdx.x] = total;
}
