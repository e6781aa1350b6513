// Converts device input of any element type to a gapless row-major array of `real`. It writes
// `p.team` rows: those that the first table lists, or with no table the first ones.
#include "common.cuh"

constexpr int THREADS = 256;

template <class T>
__device__ T read(const Params& p, i64 offset) {
    return reinterpret_cast<const T*>(p.x)[offset];
}

__device__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// `p.count` is the number of a `DType`.
__device__ real element(const Params& p, i64 offset) {
    switch (p.count) {
        case 0: return read<unsigned char>(p, offset) != 0;
        case 1: return read<unsigned char>(p, offset);
        case 2: return read<unsigned short>(p, offset);
        case 3: return read<unsigned>(p, offset);
        case 4: return read<unsigned long long>(p, offset);
        case 5: return read<signed char>(p, offset);
        case 6: return read<short>(p, offset);
        case 7: return read<int>(p, offset);
        case 8: return read<i64>(p, offset);
        case 9: return from_half(read<unsigned short>(p, offset));
        case 10: return __uint_as_float(unsigned(read<unsigned short>(p, offset)) << 16);
        case 11: return read<float>(p, offset);
        default: return read<double>(p, offset);
    }
}

ENTRY(THREADS) {
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, row = index / p.cols;
    if (row >= p.team) return;
    const i64 source = p.values ? reinterpret_cast<const i64*>(p.values)[row] : row;
    static_cast<real*>(p.out)[index] = element(p, source * p.row_stride + index % p.cols * p.col_stride);
}
