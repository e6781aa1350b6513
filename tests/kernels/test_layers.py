"""Within each crate, a module imports only from the layers below its own."""

import re
from pathlib import Path

import pytest

CRATES = Path(__file__).resolve().parents[2] / "crates"

# From the bottom up.
LAYERS = {
    "kernels": ["data", "cpu", "cuda", "op", "reduction", "ops", "stand_ins"],
    "dispatch": [
        *("error", "call", "config", "cancellation", "input", "sparse_input", "weights"),
        *("engine", "planner", "runtime", "exec", "solvers", "estimators"),
    ],
}


def code_of(path):
    return re.sub(r"//.*", "", path.read_text("utf-8"))


@pytest.mark.parametrize("crate", LAYERS)
def test_imports_point_down(crate):
    source, layers = CRATES / crate / "src", LAYERS[crate]
    exports = re.findall(r"^pub use (\w+)::(.*?);", code_of(source / "lib.rs"), re.M | re.S)
    homes = {
        name: home for home, names in exports for name in re.findall(r"\w+$|\w+(?=[,}])", names)
    }
    for path in set(source.rglob("*.rs")) - {source / "lib.rs"}:
        own = layers.index(path.relative_to(source).parts[0].removesuffix(".rs"))
        imported = " ".join(re.findall(r"crate::(\w+|\{.*?\})", code_of(path), re.S))
        used = {homes.get(name, name) for name in re.findall(r"\w+", imported)}
        assert not used & set(layers[own + 1 :]), path


def test_the_runtime_names_no_estimator():
    for path in (CRATES / "dispatch" / "src").rglob("*.rs"):
        if not {"solvers", "estimators", "lib.rs"} & set(path.parts):
            assert "ferrolane_kernels::ops" not in code_of(path), path
