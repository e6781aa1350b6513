// A statistic of each column. A block takes a strip of columns in one part of the rows, and merges
// what it finds into that part's states. There are no atomics, so the order is fixed.
#pragma once
#include "../../cuda/common.cuh"

constexpr int THREADS = 256;

// The rows that a thread loads before it uses any, which hides memory's latency.
constexpr int BATCH = 8;

struct Columns {
    Matrix x;
    const double* weights;  // one for each row, or none
    void* states;           // [part][column]
    i64 part_rows;
    i64 across;  // the columns in a strip, which is a power of two
};

// A `State` that is all zeros stands for no values. Its `of` makes one from a batch, and skips NaN.
template <class State>
__device__ void reduce_columns(const Columns& p) {
    __shared__ State states[THREADS];
    const int across = p.across, down = THREADS / across;
    const i64 strips = (p.x.cols + across - 1) / across, part = blockIdx.x / strips;
    const i64 column = blockIdx.x % strips * across + threadIdx.x % across;
    const i64 end = column < p.x.cols ? min(p.x.rows, (part + 1) * p.part_rows) : 0;
    const real missing = __int_as_float(0x7fc00000);

    State state = {};
    for (i64 first = part * p.part_rows + threadIdx.x / across; first < end; first += down * BATCH) {
        real values[BATCH];
        double weights[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const i64 row = first + i * down;
            values[i] = row < end ? __ldg(p.x.at + row * p.x.row_stride + column * p.x.col_stride) : missing;
            weights[i] = row < end && p.weights ? __ldg(p.weights + row) : 1;
        }
        state.merge(State::of(values, weights));
    }
    for (int half = THREADS / 2; half >= across; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) states[threadIdx.x] = state;
        __syncthreads();
        if (threadIdx.x < half) state.merge(states[threadIdx.x + half]);
    }
    if (threadIdx.x < across && column < p.x.cols) static_cast<State*>(p.states)[part * p.x.cols + column].merge(state);
}
