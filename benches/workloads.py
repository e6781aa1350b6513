"""The workloads that Ferrolane is measured on, and the speed-ups that it aims for."""

from dataclasses import dataclass, field
from typing import Literal

SKLEARN, NUMPY, INTELEX, FAISS = "scikit-learn", "bare NumPy", "intelex", "FAISS"
TORCH, CUPY, OURS = "PyTorch", "CuPy", "Ferrolane"
ITERATIONS = 20

# Those of cuML's own benchmark page.
PUBLISHED = [(195_313, 128), (7_812_500, 16), (976_563, 128), (488_281, 1024), (5_000_000, 128)]
LARGE_K = [(1_000_000, 128, 256), (1_000_000, 128, 1024), (200_000, 768, 4096)]
FITTED = [(50_000, 128), (1_562_500, 16), (500_000, 128), (244_140, 1024)]


# A resident array is on the GPU; a forced one is on the host, and is sent to the GPU. A grid has
# whole numbers and repeated centres. Unscaled columns differ a million times in size and offset.
Data = Literal["array", "frame", "float64", "resident", "forced", "grid", "binary", "unscaled"]


@dataclass(frozen=True)
class Workload:
    method: Literal["predict", "fit"]
    rows: int
    features: int
    k: int
    """0 is the linear model."""
    targets: dict[str, float] = field(default_factory=dict)
    """How many times faster than each peer Ferrolane should be."""
    data: Data = "array"
    within: tuple["Workload", float] | None = None
    """An earlier workload, and how many times its time this one may take."""

    def __str__(self) -> str:
        model = f"k={self.k}" if self.k else "linear"
        note = "" if self.data == "array" else f" ({self.data})"
        return f"{model} {self.method} {self.rows:,} x {self.features:,}{note}"


def _awkward(rows: int) -> list[Workload]:
    """Layouts and data that are easy to be slow on, after the plain cases that they are held to."""
    plain = {k: Workload("predict", rows, 128, k) for k in (0, 8, 256)}
    limits: list[tuple[Data, int, float]] = [
        *[("frame", k, 1.5) for k in (0, 8)],
        *[("float64", k, 2.5) for k in (0, 8)],
        *[("grid", k, 4) for k in (8, 256)],
    ]
    kinds: list[Data] = ["binary", "unscaled"]
    # A server's last cache can hold all of a plain case, but not of its float64 twin.
    large = {k: Workload("predict", 4 * rows, 128, k) for k in (0, 8)}
    return [
        *plain.values(),
        *(Workload("predict", rows, 128, k, {}, data, (plain[k], n)) for data, k, n in limits),
        *(Workload("predict", rows, 128, 256, {SKLEARN: 1}, data) for data in kinds),
        Workload("predict", rows, 3, 1024, {SKLEARN: 1}),
        *large.values(),
        *(
            Workload("predict", 4 * rows, 128, k, {}, data, (large[k], n))
            for data, k, n in limits
            if data != "grid"
        ),
        tenth := Workload("predict", 2 * rows, 128, 8),
        Workload("predict", 20 * rows, 128, 8, within=(tenth, 12)),
    ]


def with_a_gpu() -> dict[str, list[Workload]]:
    return {
        "small": [
            Workload("predict", rows, 100, k, {SKLEARN: goal})
            for rows, goal in [(1, 15), (1000, 5)]
            for k in (0, 8)
        ]
        + [Workload("predict", n, 100, k, {TORCH: 1}, "forced") for n in (1, 1000) for k in (0, 8)],
        "published": [
            Workload("predict", *shape, k, {SKLEARN: 10} if k else {SKLEARN: 10, NUMPY: 1})
            for shape in PUBLISHED
            for k in (0, 8)
        ]
        + [Workload("predict", *PUBLISHED[2], k, {}, "frame") for k in (0, 8)],
        "awkward": _awkward(500_000),
        "large-k": [Workload("predict", *case, {TORCH: 4}) for case in LARGE_K],
        "resident": [
            Workload("predict", *shape, k, {} if k else {TORCH: 0.95}, "resident")
            for shape in PUBLISHED[1:]
            for k in (0, 8)
        ]
        + [
            Workload("predict", *case, {TORCH: goal}, "resident")
            for case, goal in zip(LARGE_K, [4, 6, 4], strict=True)
        ],
        "fit": [
            Workload("fit", *shape, k, {SKLEARN: goal})
            for shape, *goals in zip(FITTED, [20, 40, 60, 45], [8, 20, 20, 20], strict=True)
            for k, goal in zip((0, 8), goals, strict=True)
        ]
        + [Workload("fit", *LARGE_K[0], {SKLEARN: 50})],
    }


def without_a_gpu() -> dict[str, list[Workload]]:
    return {
        "small": [
            Workload("predict", rows, 100, k, {FAISS: 1} if k else {SKLEARN: goal})
            for rows, goal in [(1, 15), (1000, 8)]
            for k in (0, 8)
        ],
        "published": [
            Workload("predict", *shape, k, {INTELEX: 2}) for shape in PUBLISHED for k in (0, 8)
        ],
        "awkward": _awkward(500_000),
        "large-k": [Workload("predict", *case, {INTELEX: 1}) for case in LARGE_K[:2]],
        "few-rows": [Workload("predict", n, 768, k) for k in (256, 4096) for n in (1, 8)],
        "fit": [
            Workload("fit", *FITTED[2], 0, {INTELEX: 1 / 1.5}),
            Workload("fit", *FITTED[2], 8, {SKLEARN: 1.5, INTELEX: 1.5}),
        ],
    }
