// The definition of a label, with the arithmetic of `exact.rs` in the same order. The intrinsics
// keep the compiler from fusing a multiply with an add.
#pragma once
#include "../gpu/common.cuh"

// Adjacent threads that share one distance, each with one of its partial sums.
constexpr int OCTET = 8;

// Every thread of the warp must call this. The threads of an octet pass the same row and centre.
__device__ inline double squared_distance(const Params& p, i64 row, i64 centre) {
    const real* x = row_of(p, row);
    const double* c = p.exact + centre * p.cols;
    double sum = 0;
#pragma unroll 4
    for (i64 j = threadIdx.x % OCTET; j < p.cols; j += OCTET) {
        const double difference = __dsub_rn(x[j * p.col_stride], c[j]);
        sum = __dadd_rn(sum, __dmul_rn(difference, difference));
    }
    for (int offset = OCTET / 2; offset > 0; offset /= 2) sum = __dadd_rn(sum, __shfl_xor_sync(ALL_LANES, sum, offset));
    return sum;
}
