#!/usr/bin/env bash
# Fills gpu-kit/ with all that checks and times the project on a machine with a driver and no Rust.
set -euo pipefail
cd "$(dirname "$0")/.."
kit=gpu-kit
rm -rf $kit
mkdir -p $kit/bin

# Builds, and copies each executable that cargo names, stripped and without its hash.
collect() {
    cargo "$@" --locked --message-format=json-render-diagnostics |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
        while read -r path; do
            strip -o "$kit/bin/$(basename "$path" | sed 's/-[0-9a-f]\{16\}$//')" "$path"
        done
}

collect test --no-run --test suite
# Apart from the tests, so that the simulator is in nothing that is timed.
collect build --release -p ferrolane -p ferrolane-alloc -p ferrolane-bench --bins --examples

# cust links libcuda, for which a stub will do.
stub=$PWD/target/cuda-stub
if [ -z "${CUDA_LIBRARY_PATH:-}" ] && [ ! -d /usr/local/cuda ]; then
    if [ ! -d "$stub/lib64" ]; then
        command -v micromamba >/dev/null || {
            echo "The cust example needs the CUDA toolkit, CUDA_LIBRARY_PATH or micromamba." >&2
            exit 1
        }
        micromamba create -q -y -p "$stub" -c conda-forge cuda-driver-dev_linux-64=12.0
        ln -s targets/x86_64-linux/lib/stubs "$stub/lib64"
    fi
    export CUDA_LIBRARY_PATH=$stub
fi
# `make lint` leaves a build of this that links nothing.
cargo clean --quiet -p cust_raw
collect build -p ferrolane-cust --examples

cp target/wheels/*.whl $kit/
git ls-files -co --exclude-standard conftest.py README.md LICENSE docs python-bindings/tests 'tests/*.py' 'benches/*.py' |
    xargs cp --parents -t $kit
# Keeps pytest from looking above the kit.
echo "[pytest]" >$kit/pytest.ini
cp scripts/run_gpu_kit.sh $kit/run
du -sh $kit
