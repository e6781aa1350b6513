// Begins a step of k-means++, with a thread for each row. It takes in the centre that the last step
// chose, and lists the rows that a new candidate may be nearer to.
#include "seeding.cuh"

// The pieces of its row that a thread has in flight.
constexpr int IN_FLIGHT = 4;

__device__ inline void add_product(int& sum, int4 a, int4 b) {
    asm("dp4a.s32.s32 %0, %1, %5, %0; dp4a.s32.s32 %0, %2, %6, %0; dp4a.s32.s32 %0, %3, %7, %0; dp4a.s32.s32 %0, %4, %8, %0;"
        : "+r"(sum)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w));
}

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
#pragma unroll 1
        for (int start = 0; start < pieces; start += IN_FLIGHT) {
            int4 own_pieces[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) own_pieces[i] = start + i < pieces ? __ldg(from + (start + i) * WARP) : int4{};
#pragma unroll
            for (int c = 0; c < TOGETHER; ++c) {
                if (c >= count) break;
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) add_product(products[c], own_pieces[i], __ldg(theirs + min(start + i, pieces - 1) * TOGETHER + c));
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

ENTRY_OF(Seeding, THREADS, 4) {
    __shared__ unsigned counts[WARPS];
    __shared__ i64 first_place;
    const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    bool is_listed = row < p.x.rows;
    if (is_listed && p.step == 0) {
        p.closest[row] = infinity(), p.improved[row] = 0;
    } else if (is_listed) {
        const unsigned before = p.improved[row];
        const double closest = closest_with(p, row, p.closest[row], before, p.winners[p.step - 1]);
        if (before) p.closest[row] = closest, p.improved[row] = 0;
        is_listed = closest > 0 && (!p.pieces || is_in_reach(p, row, closest));
    }

    // The order of the list changes no result.
    const unsigned listed = __ballot_sync(ALL_LANES, is_listed);
    if (lane == 0) counts[warp] = __popc(listed);
    __syncthreads();
    unsigned before = 0, total = 0;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) before += other < warp ? counts[other] : 0, total += counts[other];
    if (threadIdx.x == 0 && total) first_place = atomicAdd(p.listed, total);
    __syncthreads();
    if (is_listed) p.list[first_place + before + __popc(listed & ((1u << lane) - 1))] = row;
}
