// Linear predict with many targets, and PCA's projection, which first shifts the rows.
#include "../../cuda/tile.cuh"

struct Product {
    static constexpr bool SHIFTS = true;

    __device__ static real step(real sum, real x, real value) { return fma(x, value, sum); }

    __device__ void take(const Params& p, int, i64 row, i64 target, real sum) {
        if (row >= p.rows || target >= p.count) return;
        static_cast<real*>(p.out)[row * p.count + target] = sum;
        // Bad input spoils every target, so one of them is enough to look after.
        if (target == 0 && !isfinite(sum)) check_row(p, row);
    }

    __device__ void take_norm(const Params&, int, real) {}
};

ENTRY(Tile::THREADS, Tile::BLOCKS) {
    Product product;
    sweep(p, product);
}
