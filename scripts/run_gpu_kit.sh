#!/usr/bin/env bash
# Usage: run [STAGE...]
# Checks and times Ferrolane on this machine's GPU. A missing GPU is a failure. Nothing here
# allocates managed memory. The `examples` stage needs NumPy, scikit-learn and pytest.
set -uo pipefail
cd "$(dirname "$0")"
export PATH=$PWD/bin:$PATH FERROLANE_EXAMPLES=$PWD/bin
unset FERROLANE_ALLOCATOR FERROLANE_DEVICE FERROLANE_MEMORY

failed=()
step() {
    echo "== $*"
    "$@" || failed+=("$*")
}

stage_tests() {
    step suite --include-ignored --quiet
}

# Errors that the API reports are what several tests ask for. A fork does not survive the tool.
sanitize() {
    step compute-sanitizer --error-exitcode 1 --tool "$@" --ignored --quiet --skip fork --skip two_to_the_31
}

stage_memcheck() {
    sanitize memcheck --report-api-errors no suite
}

stage_racecheck() {
    sanitize racecheck suite ties last_bit extreme_scales strides element_types features_and_centres
}

stage_examples() {
    step python3 -m pytest -q -p no:cacheprovider --gpu tests/examples
    step append_blocks
    step cust_interop
}

stage_speed() {
    step ferrolane-bench ceilings
    step linear_predict --device gpu
    step kmeans_predict --device gpu
    step ferrolane-bench predict --device cpu,gpu --allocator pool,cuda
    step ferrolane-bench predict --device gpu --resident --shape 976563x128,7812500x16,488281x1024
    step ferrolane-bench predict --device cpu,gpu --shape 1000000x128 -k 256,1024
    step ferrolane-bench predict --device gpu --resident --shape 1000000x128 -k 256,1024
}

stage_memory() {
    step ferrolane-bench alloc
    step ferrolane-bench footprint
}

[ $# -gt 0 ] || set -- tests memcheck racecheck examples speed memory
for stage; do
    if declare -F "stage_$stage" >/dev/null; then "stage_$stage"; else failed+=("no stage $stage"); fi
done
for failure in "${failed[@]}"; do echo "FAILED: $failure"; done
[ ${#failed[@]} -eq 0 ] && echo "All passed."
