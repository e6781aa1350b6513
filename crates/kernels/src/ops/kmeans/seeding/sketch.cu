// Rounds each row to 8 bits. A warp takes a row, and reads it twice; the second time it is in cache.
#include "seeding.cuh"

__device__ float point(const Seeding& p, i64 row, i64 feature) {
    return feature < p.x.cols ? (element(p, row, feature) - real(p.mean[feature])) * real(p.scale) : 0;
}

ENTRY_OF(Seeding, THREADS) {
    const i64 row = i64(blockIdx.x) * WARPS + threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    if (row >= p.x.rows) return;
    float largest = 0;
    for (i64 j = lane; j < p.x.cols; j += WARP) largest = fmax(largest, abs(point(p, row, j)));
    for (int offset = WARP / 2; offset > 0; offset /= 2) largest = fmax(largest, __shfl_xor_sync(ALL_LANES, largest, offset));

    const float step = largest / LEVELS + TINY, inverse = 1 / step;
    float errors = 0;
    int squares = 0;
    for (i64 word = lane; word < piece_count(p) * 4; word += WARP) {
        unsigned packed = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float value = point(p, row, 4 * word + i);
            const int count = __float2int_rn(value * inverse);
            const float error = fma(float(-count), step, value);
            errors = fma(error, error, errors);
            squares += count * count;
            packed |= (count & 0xff) << 8 * i;
        }
        reinterpret_cast<unsigned*>(piece_of(p, row, word / 4))[word % 4] = packed;
    }
    const float squared_norm = warp_sum(squares) * step * step;
    const float error = sqrt(warp_sum(errors)) * 1.001f + sqrt(squared_norm) * 1e-6f + TINY;
    if (lane == 0) p.rounded[row] = {step, squared_norm, error};
}
