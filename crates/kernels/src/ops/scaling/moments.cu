// The mean and variance of each column, by the method of `moments.rs`.
#include "columns.cuh"

struct Moments {
    double weight, origin, offset, squares;

    __device__ static Moments of(const real (&values)[BATCH], const double (&weights)[BATCH]) {
        double weight = 0, sum = 0, deviations = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (isnan(values[i])) continue;
            weight += weights[i];
            sum = fma(weights[i], double(values[i]), sum);
        }
        // The sum is NaN if a value of no weight is infinite.
        if (weight == 0) return {0, 0, 0, abs(sum)};
        const double origin = sum / weight;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (isnan(values[i])) continue;
            const double deviation = values[i] - origin, term = weights[i] * deviation;
            deviations += term;
            squares = fma(term, deviation, squares);
        }
        const double offset = deviations / weight;
        squares -= deviations * offset;
        // This keeps a NaN, which tells of infinity in the input.
        return {weight, origin, offset, squares < 0 ? 0 : squares};
    }

    __device__ void merge(const Moments& other) {
        // The heavier side's origin is nearer to the new mean.
        const Moments heavy = weight >= other.weight ? *this : other, light = weight >= other.weight ? other : *this;
        *this = heavy;
        squares += light.squares;
        if (light.weight == 0) return;
        weight += light.weight;
        const double gap = (light.origin - origin) + (light.offset - offset), step = gap * (light.weight / weight);
        offset += step;
        squares += step * heavy.weight * gap;
    }
};

ENTRY_OF(Columns, THREADS) { reduce_columns<Moments>(p); }
