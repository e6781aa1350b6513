// Linear predict with one target. All three kernels are bound by reading the input once.
#include "../../cuda/common.cuh"

constexpr int THREADS = 256;

// Independent loads in flight for each thread, which is what hides memory's latency.
constexpr int ROWS_PER_TEAM = 4, FEATURES_AT_ONCE = 4;

__device__ void finish(const Params& p, i64 row, real sum) {
    sum += p.bias[0];
    static_cast<real*>(p.out)[row] = sum;
    if (!isfinite(sum)) check_row(p, row);
}

template <int WIDTH>
struct alignas(WIDTH * sizeof(real)) Load {
    real at[WIDTH];
};

// A team of `p.team` adjacent threads shares each row, so that thin rows are read coalesced too.
template <int WIDTH>
__device__ void by_rows(const Params& p) {
    const int team = p.team, team_bits = __ffs(team) - 1;
    const int member = threadIdx.x & (team - 1), teams = THREADS >> team_bits;
    const i64 first = i64(blockIdx.x) * teams * ROWS_PER_TEAM + (threadIdx.x >> team_bits);

    const Load<WIDTH>* rows[ROWS_PER_TEAM];
    real sums[ROWS_PER_TEAM] = {};
#pragma unroll
    for (int r = 0; r < ROWS_PER_TEAM; ++r) {
        // Threads past the end repeat the last row, so that whole warps reach the shuffles.
        rows[r] = reinterpret_cast<const Load<WIDTH>*>(row_of(p, min(first + r * teams, p.rows - 1)));
    }
#pragma unroll 2
    for (i64 j = member; j < p.cols / WIDTH; j += team) {
        Load<WIDTH> x[ROWS_PER_TEAM];
#pragma unroll
        for (int r = 0; r < ROWS_PER_TEAM; ++r) x[r] = rows[r][j];
        const Load<WIDTH> coef = reinterpret_cast<const Load<WIDTH>*>(p.values)[j];
#pragma unroll
        for (int r = 0; r < ROWS_PER_TEAM; ++r) {
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) sums[r] = fma(x[r].at[i], coef.at[i], sums[r]);
        }
    }
    for (int offset = team / 2; offset > 0; offset /= 2) {
#pragma unroll
        for (int r = 0; r < ROWS_PER_TEAM; ++r) sums[r] += __shfl_xor_sync(ALL_LANES, sums[r], offset);
    }
#pragma unroll
    for (int r = 0; r < ROWS_PER_TEAM; ++r) {
        if (member == 0 && first + r * teams < p.rows) finish(p, first + r * teams, sums[r]);
    }
}

// Adjacent elements in rows that start on 16-byte boundaries.
__device__ void linear_vector(const Params& p) { by_rows<16 / sizeof(real)>(p); }

// Adjacent elements, however aligned.
__device__ void linear_rows(const Params& p) { by_rows<1>(p); }

// Adjacent threads take adjacent rows, which is coalesced for column-major input. The `p.team`
// threads that share a row are in different warps.
__device__ void linear_strided(const Params& p) {
    __shared__ real parts[ROWS_PER_TEAM][THREADS];
    const int team = p.team, teams = THREADS / team, member = threadIdx.x / teams;
    const i64 first = i64(blockIdx.x) * teams * ROWS_PER_TEAM + threadIdx.x % teams;

    const real* rows[ROWS_PER_TEAM];
    real sums[ROWS_PER_TEAM] = {};
#pragma unroll
    for (int r = 0; r < ROWS_PER_TEAM; ++r) rows[r] = row_of(p, min(first + r * teams, p.rows - 1));
    for (i64 j = member; j < p.cols; j += FEATURES_AT_ONCE * team) {
        real x[FEATURES_AT_ONCE][ROWS_PER_TEAM] = {}, coef[FEATURES_AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < FEATURES_AT_ONCE; ++i) {
            if (j + i * team >= p.cols) break;
            coef[i] = __ldg(p.values + j + i * team);
#pragma unroll
            for (int r = 0; r < ROWS_PER_TEAM; ++r) x[i][r] = __ldg(rows[r] + (j + i * team) * p.col_stride);
        }
#pragma unroll
        for (int i = 0; i < FEATURES_AT_ONCE; ++i) {
#pragma unroll
            for (int r = 0; r < ROWS_PER_TEAM; ++r) sums[r] = fma(x[i][r], coef[i], sums[r]);
        }
    }
    if (team > 1) {
#pragma unroll
        for (int r = 0; r < ROWS_PER_TEAM; ++r) parts[r][threadIdx.x] = sums[r];
        __syncthreads();
        if (member > 0) return;
    }
#pragma unroll
    for (int r = 0; r < ROWS_PER_TEAM; ++r) {
        for (int other = 1; other < team; ++other) sums[r] += parts[r][other * teams + threadIdx.x];
        if (first + r * teams < p.rows) finish(p, first + r * teams, sums[r]);
    }
}

// `linear_rows` is held to few enough registers for four blocks to share a multiprocessor, which saves
// up to a third of its time in float64. The other two would spill registers, so they pass zero, for no limit.
ENTRY(THREADS, VARIANT == linear_rows ? 4 : 0) { VARIANT(p); }
