// The least and the greatest value of each column. `fmin` and `fmax` skip NaN.
#include "columns.cuh"

struct Extremes {
    double has_values, min, max;

    __device__ static Extremes of(const real (&values)[BATCH], const double (&)[BATCH]) {
        real least = values[0], greatest = values[0];
#pragma unroll
        for (int i = 1; i < BATCH; ++i) least = fmin(least, values[i]), greatest = fmax(greatest, values[i]);
        return {isnan(least) ? 0.0 : 1.0, least, greatest};
    }

    __device__ void merge(const Extremes& other) {
        if (other.has_values == 0) return;
        *this = has_values == 0 ? other : Extremes{1, fmin(min, other.min), fmax(max, other.max)};
    }
};

ENTRY_OF(Columns, THREADS) { reduce_columns<Extremes>(p); }
