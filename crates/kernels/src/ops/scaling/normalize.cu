// Divides each row by its norm, in double precision. A team of `p.team` adjacent threads shares a
// row, and reads it twice; the second time it is in cache.
#include "../../cuda/common.cuh"

constexpr int THREADS = 256;

// The numbers of `Norm`, one of which is `p.count`.
constexpr int L1 = 0, L2 = 1, MAX = 2;

// Unlike `fmax`, the greater of two sizes keeps a NaN.
__device__ double join(int norm, double a, double b) { return norm != MAX ? a + b : a > b || isnan(a) ? a : b; }

ENTRY(THREADS) {
    const int norm = p.count, team = p.team, member = threadIdx.x % team;
    const i64 row = i64(blockIdx.x) * (THREADS / team) + threadIdx.x / team;
    // Threads past the end repeat the last row, so that whole warps reach the shuffles.
    const real* x = row_of(p, min(row, p.rows - 1));
    double length = 0;
#pragma unroll 4
    for (i64 j = member; j < p.cols; j += team) {
        const double size = abs(__ldg(x + j * p.col_stride));
        length = join(norm, length, norm == L2 ? size * size : size);
    }
    for (int offset = team / 2; offset > 0; offset /= 2) length = join(norm, length, __shfl_xor_sync(ALL_LANES, length, offset));
    if (row >= p.rows) return;
    if (norm == L2) length = sqrt(length);
    if (member == 0 && !isfinite(length)) check_row(p, row);
    if (length < p.constants[0]) length = 1;
    real* out = static_cast<real*>(p.out) + row * p.cols;
#pragma unroll 4
    for (i64 j = member; j < p.cols; j += team) out[j] = __ldg(x + j * p.col_stride) / length;
}
