// Labels for many centres: screen in half precision on the tensor cores, and confirm in double
// precision. A block that this leaves with too much to confirm labels its rows -1 instead, and
// `assign.cu` then redoes them. `tensor.rs` lays the centres out, and docs/accuracy.md has the bound.
#include "exact.cuh"

// A block keeps ROWS rows in shared memory, and each warp sweeps them over its own centres, SWEEP at
// a time. One `mma` takes 16 rows, 8 centres and STEP features. `tensor.rs` repeats these.
constexpr int THREADS = 128, ROWS = 64, SWEEP = 32, STEP = 16;
constexpr int WARPS = THREADS / WARP, DOWN = ROWS / 16, ACROSS = SWEEP / 8;

// Within an `mma`, four adjacent threads share a row. So each row's centres are seen in STREAMS
// parts, and each keeps its RANKS best scores, with the centre's number in their lowest bits.
constexpr int QUAD = 4, STREAMS = WARPS * QUAD, RANKS = 3, PER_SWEEP = SWEEP / QUAD;

// The steps for which centres are fetched ahead. Wide rows leave room for fewer warps to hide that
// behind, and so for more registers.
constexpr int AHEAD = VARIANT, BLOCKS = AHEAD > 2 ? 2 : SINGLE ? 4 : 3;

constexpr int HEADER_BYTES = 1024;

struct Shared {
    real margins[ROWS];
    float thresholds[ROWS];
    unsigned undecided[ROWS / WARP], cost;
};
static_assert(sizeof(Shared) <= HEADER_BYTES, "the tile follows");

extern __shared__ uint4 memory[];

// The rows as `[step][DOWN][lane]` operands; after the sweep, `[row][STREAMS * RANKS + 1]` keys.
__device__ inline uint4* tile() { return memory + HEADER_BYTES / sizeof(uint4); }

__device__ inline int steps(const Params& p) { return (p.cols + AHEAD * STEP - 1) / (AHEAD * STEP) * AHEAD; }
__device__ inline int sweeps(const Params& p) { return (p.count + WARPS * SWEEP - 1) / (WARPS * SWEEP); }

// Rounds two values to half precision, and adds up their squares and those of their rounding errors.
__device__ inline unsigned to_halves(float low, float high, float& norm, float& error) {
    unsigned both;
    float low_back, high_back;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(low_back), "=f"(high_back)
        : "r"(both));
    norm = fma(low, low, fma(high, high, norm));
    error = fma(low - low_back, low - low_back, fma(high - high_back, high - high_back, error));
    return both;
}

struct alignas(16) Four {
    real at[4];
};

// Four values from `feature` on, or zeros past the last.
template <bool WHOLE>
__device__ inline Four load_four(const Params& p, const real* from, i64 stride, int feature) {
    Four four = {};
    if (WHOLE) {
        if (feature < p.cols) four = *reinterpret_cast<const Four*>(from + feature);
    } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (feature + i < p.cols) four.at[i] = __ldg(from + (feature + i) * stride);
        }
    }
    return four;
}

// Infinite where the bound does not hold.
__device__ inline real margin(const Params& p, float squared_norm, float squared_error) {
    const real x = sqrt(squared_norm) + 1e-15f, error = sqrt(squared_error) + 1e-15f, c = p.farthest;
    const real screen = error * real(p.per_row_error) + x * real(p.per_row_norm) + real(p.fixed_error);
    const real bound = screen + (c + x) * (c + x) * real(p.reference);
    return squared_norm <= min(1e9f, float(p.trusted)) ? bound : infinity();
}

// Each warp converts 16 rows. A thread takes four adjacent features of each step, which is an order
// of our own that the centres share.
template <bool WHOLE>
__device__ void load_rows(const Params& p, Shared& shared) {
    constexpr int BATCH = SINGLE ? 8 : 4;
    const int lane = threadIdx.x % WARP, first = threadIdx.x / WARP * 16 + lane / QUAD;
    const real* rows[2];
    float norms[2] = {}, errors[2] = {};
    for (int r = 0; r < 2; ++r) rows[r] = row_of(p, min(i64(blockIdx.x) * ROWS + first + 8 * r, p.rows - 1));
    for (int batch = 0; batch < steps(p); batch += BATCH) {
        Four x[BATCH][2];
#pragma unroll
        for (int s = 0; s < BATCH; ++s) {
#pragma unroll
            for (int r = 0; r < 2; ++r) x[s][r] = load_four<WHOLE>(p, rows[r], p.col_stride, (batch + s) * STEP + lane % QUAD * 4);
        }
#pragma unroll
        for (int s = 0; s < BATCH; ++s) {
            if (batch + s >= steps(p)) break;
            const Four shift = load_four<WHOLE>(p, p.shift, 1, (batch + s) * STEP + lane % QUAD * 4);
            const auto pair = [&](int r, int i) {
                const real scale = p.scale, *at = x[s][r].at;
                return to_halves(fma(at[i], scale, shift.at[i]), fma(at[i + 1], scale, shift.at[i + 1]), norms[r], errors[r]);
            };
            tile()[(batch + s) * THREADS + threadIdx.x] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
        }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        for (int offset = 1; offset < QUAD; offset *= 2) {
            norms[r] += __shfl_xor_sync(ALL_LANES, norms[r], offset);
            errors[r] += __shfl_xor_sync(ALL_LANES, errors[r], offset);
        }
        if (lane % QUAD == 0) shared.margins[first + 8 * r] = margin(p, norms[r], errors[r]);
    }
}

__device__ inline void mma(float (&sums)[4], const uint4& rows, unsigned first, unsigned second) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(first), "r"(second));
}

// Merges two keys into the ranks. That takes eight comparisons, and one key at a time ten.
__device__ inline void rank(float (&ranks)[RANKS], float one, float other) {
    const float low = min(one, other), loser = max(ranks[0], low), runner_up = min(ranks[1], max(one, other));
    ranks[0] = min(ranks[0], low);
    ranks[1] = min(loser, runner_up);
    ranks[2] = min(ranks[2], max(loser, runner_up));
}

// Fills `keys` for this thread's rows, which are every eighth from `lane / QUAD`.
__device__ void screen(const Params& p, float (&keys)[2 * DOWN][RANKS]) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, step_count = steps(p), sweep_count = sweeps(p);
    const float2* bias = static_cast<const float2*>(p.halves) + warp * SWEEP / 2 + lane % QUAD;
    const uint4* centres = static_cast<const uint4*>(p.halves) + sweep_count * WARPS * SWEEP / 4;
    centres += i64(warp) * sweep_count * step_count * 2 * WARP + lane;
    const unsigned score_bits = ~unsigned(p.index_mask);

    // The centres of the next steps. The table is padded for those after the last.
    uint4 ahead[AHEAD][2];
#pragma unroll
    for (int i = 0; i < 2 * AHEAD; ++i) ahead[i / 2][i % 2] = __ldg(centres + i * WARP);
    for (int sweep = 0; sweep < sweep_count; ++sweep) {
        float sums[DOWN][ACROSS][4];
#pragma unroll
        for (int n = 0; n < ACROSS; ++n) {
            const float2 start = __ldg(bias + sweep * WARPS * SWEEP / 2 + n * QUAD);
#pragma unroll
            for (int m = 0; m < DOWN; ++m) sums[m][n][0] = sums[m][n][2] = start.x, sums[m][n][1] = sums[m][n][3] = start.y;
        }
#pragma unroll 1
        for (int step = 0; step < step_count; step += AHEAD) {
            centres += 2 * AHEAD * WARP;
#pragma unroll
            for (int s = 0; s < AHEAD; ++s) {
                const uint4 left = ahead[s][0], right = ahead[s][1];
                ahead[s][0] = __ldg(centres + 2 * s * WARP), ahead[s][1] = __ldg(centres + (2 * s + 1) * WARP);
#pragma unroll
                for (int m = 0; m < DOWN; ++m) {
                    const uint4 rows = tile()[((step + s) * DOWN + m) * WARP + lane];
                    mma(sums[m][0], rows, left.x, left.y), mma(sums[m][1], rows, left.z, left.w);
                    mma(sums[m][2], rows, right.x, right.y), mma(sums[m][3], rows, right.z, right.w);
                }
            }
        }
#pragma unroll
        for (int n = 0; n < ACROSS; ++n) {
#pragma unroll
            for (int r = 0; r < 2 * DOWN; ++r) {
                const auto key = [&](int c) {
                    return __uint_as_float((__float_as_uint(sums[r / 2][n][r % 2 * 2 + c]) & score_bits) | (sweep * PER_SWEEP + 2 * n + c));
                };
                rank(keys[r], key(0), key(1));
            }
        }
    }
}

// The centre that a stream saw as its number `index`. Padding counts as the last centre.
__device__ inline int centre_of(const Params& p, int stream, int index) {
    const int first = (index / PER_SWEEP * WARPS + stream / QUAD) * SWEEP, c = index % PER_SWEEP;
    return min(first + c / 2 * 8 + stream % QUAD * 2 + c % 2, int(p.count) - 1);
}

__device__ inline int centre_of_key(const Params& p, int stream, float key) {
    return centre_of(p, stream, __float_as_uint(key) & unsigned(p.index_mask));
}

// The whole warp measures one row's candidates. A stream whose last rank is a candidate may have
// dropped others, so all its centres are measured.
__device__ __noinline__ int confirm(const Params& p, i64 row, const float* keys, float threshold) {
    const int lane = threadIdx.x % WARP, octet = lane / OCTET;
    const float key = keys[lane / 2 * RANKS + lane % 2];
    const int mine = centre_of_key(p, lane / 2, key);
    Nearest nearest;
    const auto measure = [&](int centre) { nearest.consider(squared_distance(p, row_of(p, row), p.col_stride, centre), centre); };
    for (unsigned todo = __ballot_sync(ALL_LANES, key <= threshold); todo != 0;) {
        int owner = __ffs(todo) - 1;
        for (int i = 0; i < WARP / OCTET; ++i, todo &= todo - 1) owner = i == octet && todo != 0 ? __ffs(todo) - 1 : owner;
        measure(__shfl_sync(ALL_LANES, mine, owner));
    }
    const bool is_full = lane < STREAMS && keys[lane * RANKS + RANKS - 1] <= threshold;
    for (unsigned todo = __ballot_sync(ALL_LANES, is_full); todo != 0; todo &= todo - 1) {
#pragma unroll 1
        for (int index = octet; index < sweeps(p) * PER_SWEEP; index += WARP / OCTET) measure(centre_of(p, __ffs(todo) - 1, index));
    }
    nearest.agree(OCTET, WARP);
    return nearest.label();
}

ENTRY(THREADS, BLOCKS) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    if (threadIdx.x == 0) shared.cost = 0;
    const bool is_whole = p.col_stride == 1 && p.cols % 4 == 0 && (i64(p.x) | p.row_stride * i64(sizeof(real))) % 16 == 0;
    if (is_whole) load_rows<true>(p, shared);
    else load_rows<false>(p, shared);
    __syncthreads();

    float keys[2 * DOWN][RANKS];
#pragma unroll
    for (int i = 0; i < 2 * DOWN * RANKS; ++i) keys[i / RANKS][i % RANKS] = infinity();
    screen(p, keys);
    __syncthreads();
    const auto keys_of = [&](int row) { return reinterpret_cast<float*>(tile()) + row * (STREAMS * RANKS + 1); };
#pragma unroll
    for (int i = 0; i < 2 * DOWN * RANKS; ++i) {
        keys_of(i / RANKS * 8 + lane / QUAD)[(warp * QUAD + lane % QUAD) * RANKS + i % RANKS] = keys[i / RANKS][i % RANKS];
    }
    __syncthreads();

    // The distances that a block may measure. Many more would take longer than to redo it.
    const unsigned budget = 3 * ROWS + p.count / 4;
    const i64 first_row = i64(blockIdx.x) * ROWS;
    const bool has_row = threadIdx.x < ROWS && first_row + threadIdx.x < p.rows;
    int label = 0;
    unsigned cost = 0;
    if (has_row) {
        const float* mine = keys_of(threadIdx.x);
        float best = mine[0];
        int winner = 0;
#pragma unroll
        for (int stream = 1; stream < STREAMS; ++stream) {
            if (mine[stream * RANKS] < best) best = mine[stream * RANKS], winner = stream;
        }
        const float threshold = shared.thresholds[threadIdx.x] = best + shared.margins[threadIdx.x];
#pragma unroll
        for (int i = 0; i < STREAMS * RANKS; ++i) cost += mine[i] > threshold ? 0 : i % RANKS < RANKS - 1 ? 1 : sweeps(p) * PER_SWEEP;
        // Written so that a NaN is over the budget.
        if (!(threshold < 1e20f)) cost = budget + 1;
        if (cost > 1) atomicAdd(&shared.cost, cost);
        label = centre_of_key(p, winner, best);
    }
    const unsigned undecided = __ballot_sync(ALL_LANES, cost > 1);
    if (threadIdx.x < ROWS && lane == 0) shared.undecided[warp] = undecided;
    __syncthreads();

    const auto label_of = [&](int row) -> int& { return static_cast<int*>(p.out)[(first_row + row) * p.out_words]; };
    const bool gives_up = shared.cost > budget;
    if (has_row && (gives_up || cost == 1)) label_of(threadIdx.x) = gives_up ? -1 : label;
    if (gives_up) return;
    unsigned long long todo = shared.undecided[0] | (unsigned long long)shared.undecided[1] << WARP;
    for (int turn = 0; todo != 0; todo &= todo - 1, ++turn) {
        const int row = __ffsll(todo) - 1;
        if (turn % WARPS != warp) continue;
        const int confirmed = confirm(p, first_row + row, keys_of(row), shared.thresholds[row]);
        if (lane == 0) label_of(row) = confirmed;
    }
}
