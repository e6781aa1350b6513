#!/usr/bin/env bash
# Usage: run [STAGE...]
# Checks and times Ferrolane on this machine's GPU. A missing GPU is a failure. Nothing here
# allocates managed memory. The `examples` and `python` stages need scikit-learn, pandas and pytest,
# and `python` also CuPy, PyTorch, JAX and Numba.
set -uo pipefail
cd "$(dirname "$0")"
export PATH=$PWD/bin:$PATH FERROLANE_EXAMPLES=$PWD/bin
unset FERROLANE_ALLOCATOR FERROLANE_DEVICE FERROLANE_MEMORY
[ ! -d data ] || export FERROLANE_BENCH_DATA=$PWD/data

failed=()
step() {
    echo "== $*"
    "$@" || failed+=("$*")
}

stage_tests() {
    step suite --include-ignored --quiet
}

# The tool loses track of launches from several threads, and a fork does not survive it.
sanitize() {
    UNDER_SANITIZER=1 step compute-sanitizer --error-exitcode 1 --tool "$@" --ignored --test-threads 1 --skip fork
}

# Several tests ask for errors that the API reports.
stage_memcheck() {
    sanitize memcheck --report-api-errors no suite
}

stage_racecheck() {
    sanitize racecheck suite every_kernel
}

stage_examples() {
    step python3 -m pytest -q -p no:cacheprovider --gpu tests/examples
    step kmeans_fit
    step append_blocks
    step cust_interop
    step contexts --include-ignored --quiet
}

# An environment of its own for the wheel, which still sees this machine's packages.
make_environment() {
    [ -n "${python:-}" ] && return
    local environment site='import sysconfig; print(sysconfig.get_path("purelib"))'
    environment=$(mktemp -d) && python3 -m venv --without-pip "$environment" || return
    python=$environment/bin/python
    python3 -c 'import sys; print(*sys.path[1:], sep="\n")' >"$("$python" -c "$site")/_machine.pth"
    python3 -m zipfile -e ./*.whl "$("$python" -c "$site")"
}

python_tests() {
    step make_environment
    FERROLANE_DEVICE=gpu step "$python" -m pytest -q -p no:cacheprovider --gpu "$@" python-bindings/tests
}

stage_interop() {
    python_tests -m gpu
}

# The tests that no other machine can run come first.
stage_python() {
    stage_interop
    python_tests -m "not gpu"
}

stage_sklearn() {
    step make_environment
    FERROLANE_DEVICE=gpu step "$python" tests/sklearn_suite/run.py
}

stage_compare() {
    step make_environment
    step "$python" benches/compare.py --json compare.json
    step "$python" benches/scalers_and_pca.py
    step "$python" benches/sparse_rows.py --large
    step "$python" benches/neighbors.py
    step "$python" benches/linear_family.py
    step "$python" benches/latency.py --noise --rows --callers 1
    step "$python" benches/startup.py
    step "$python" benches/cold_fits.py
}

stage_scripts() {
    step make_environment
    step "$python" benches/whole_scripts.py --json scripts.json
}

stage_speed() {
    local large=(--shape 976563x128,7812500x16,488281x1024,5000000x128) many=(--shape 1000000x128 -k 256,1024)
    step ferrolane-bench ceilings
    step ferrolane-bench predict --device cpu,gpu,auto --allocator pool,cuda --seconds 0.1 \
        --rows 1,10,100,1000,10000,100000,1000000 --features 100
    step ferrolane-bench predict --device cpu,gpu "${large[@]}"
    step ferrolane-bench predict --device cpu,gpu "${many[@]}"
    step ferrolane-bench predict --device gpu --resident "${large[@]}"
    step ferrolane-bench predict --device gpu --resident "${many[@]}"
    step ferrolane-bench predict --device gpu --resident --shape 200000x768 -k 4096
    local thin=(--device gpu --resident --seconds 0.05 --shape 16000000x3,15625000x8,3750000x33,976563x128,122070x1024)
    step ferrolane-bench predict "${thin[@]}"
    step ferrolane-bench predict "${thin[@]}" --column-major
    step ferrolane-bench callers --device auto,gpu
    step ferrolane-bench fit --device cpu,gpu,auto --shape 50000x128,1562500x16,500000x128,244140x1024
}

# Fewer threads move the point at which the GPU wins.
stage_sweep() {
    for threads in "$(nproc)" 2; do
        FERROLANE_THREADS=$threads step ferrolane-bench predict --device cpu,gpu,auto --calls 16 \
            --rows 1,100,10000,200000,5000000 --features 2,16,128,1024 -k 2,32,256,4096 --max-work 3e10
    done
}

stage_soak() {
    step ferrolane-bench soak --device gpu --seconds 120
}

stage_memory() {
    step ferrolane-bench alloc
    step ferrolane-bench footprint
    step make_environment
    step "$python" benches/allocators.py
}

[ $# -gt 0 ] || set -- tests memcheck racecheck examples python sklearn speed sweep compare scripts memory soak
for stage; do
    if declare -F "stage_$stage" >/dev/null; then "stage_$stage"; else failed+=("no stage $stage"); fi
done
for failure in "${failed[@]}"; do echo "FAILED: $failure"; done
[ ${#failed[@]} -eq 0 ] && echo "All passed."
