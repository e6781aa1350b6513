"""The workloads that Ferrolane is measured on, and the speed-ups that it aims for."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

SKLEARN, NUMPY, INTELEX, FAISS = "scikit-learn", "bare NumPy", "intelex", "FAISS"
TORCH, CUPY, OURS = "PyTorch", "CuPy", "Ferrolane"
ITERATIONS = 20

# A target over this is over whichever of scikit-learn and intelex is faster in the run.
FASTER = "the faster of scikit-learn and intelex"

# Those of cuML's own benchmark page.
PUBLISHED = [(195_313, 128), (7_812_500, 16), (976_563, 128), (488_281, 1024), (5_000_000, 128)]
LARGE_K = [(1_000_000, 128, 256), (1_000_000, 128, 1024), (200_000, 768, 4096)]
FITTED = [(50_000, 128), (1_562_500, 16), (500_000, 128), (244_140, 1024)]


# A resident array is on the GPU; a forced one is on the host, and is sent to the GPU. A grid has
# whole numbers and repeated centres. Unscaled columns differ a million times in size and offset.
Data = Literal["array", "frame", "float64", "resident", "forced", "grid", "binary", "unscaled"]

# Noise is standard normal, and most one-hot rows tie. The others are defined in `real_data`.
Source = Literal["noise", "one-hot", "patches", "tiles", "blobs", "embeddings", "table"]
REAL_SHAPES: dict[Source, tuple[int, int]] = {
    "patches": (531_720, 192),
    "tiles": (30_294, 3072),
    "blobs": (1_000_000, 128),
    "embeddings": (50_257, 768),
    "table": (327_346, 12),
}

Method = Literal["predict", "fit"]
TensorDtype = Literal["float16", "bfloat16", "uint8"]


@dataclass(frozen=True)
class Workload:
    method: Method
    rows: int
    features: int
    k: int
    """0 is the linear model."""
    targets: dict[str, float] = field(default_factory=dict)
    """How many times faster than each peer Ferrolane should be."""
    data: Data = "array"
    within: tuple["Workload", float] | None = None
    """An earlier workload, and how many times its time this one may take."""
    source: Source = "noise"
    tensor_dtype: TensorDtype | None = None
    """The type of a resident tensor, if it is not float32."""
    seeded: bool = False
    """Whether a KMeans fit starts from k-means++, and not from given centres."""
    minibatch: bool = False
    """Whether the fit is MiniBatchKMeans's, which stops by its own rule."""
    alone: bool = False
    """Whether to leave the peers out, because Ferrolane is held only to its own time."""

    def __str__(self) -> str:
        model = f"k={self.k}" if self.k else "linear"
        source = "" if self.source == "noise" else f"{self.source} "
        notes = [
            self.data,
            self.tensor_dtype,
            self.seeded and "k-means++",
            self.minibatch and "mini-batch",
        ]
        note = ", ".join(word for word in notes if word and word != "array")
        name = f"{model} {self.method} {source}{self.rows:,} x {self.features:,}"
        return f"{name} ({note})" if note else name


def _on(source: Source, method: Method, k: int, *more: Any, **options: Any) -> Workload:
    """A workload on the whole of a real data set."""
    return replace(Workload(method, *REAL_SHAPES[source], k, *more, **options), source=source)


def _never_slower() -> list[Workload]:
    """Very wide rows, and rows that tie between all centres: the worst cases for exact labels."""
    return [
        Workload("predict", 40, 200_000, 8, {SKLEARN: 1}, "float64"),
        Workload("predict", 10_000, 500, 100, {SKLEARN: 1}, "float64", source="one-hot"),
    ]


def _narrow_tensors() -> list[Workload]:
    """Resident tensors of the narrow types, after the float32 one that they are held to."""
    plain = Workload("predict", *LARGE_K[1], data="resident", alone=True)
    narrow = (replace(plain, tensor_dtype=t, within=(plain, 1)) for t in get_args(TensorDtype))
    return [plain, *narrow]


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


def _seeded() -> list[Workload]:
    """Fits from k-means++, each after the one from given centres that it is held to."""
    given = [Workload("fit", 1_000_000, 128, k, alone=True) for k in (256, 1024, 4096)]
    return [w for plain in given for w in (plain, replace(plain, seeded=True, within=(plain, 2.5)))]


def with_a_gpu() -> dict[str, list[Workload]]:
    noise = Workload("fit", *LARGE_K[1], alone=True)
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
        "real": [
            _on("patches", "predict", 1024, {TORCH: 4}, "resident"),
            _on("blobs", "predict", 1024, {TORCH: 5}, "resident"),
            Workload("predict", *LARGE_K[2], {TORCH: 8}, "resident"),
            Workload("predict", 100_000, 3072, 1000, {TORCH: 4}, "resident"),
            Workload("predict", 100_000, 3072, 1000, {TORCH: 4}),
            _on("tiles", "predict", 1000, {TORCH: 4}, "resident"),
            _on("patches", "predict", 0, {TORCH: 0.95}, "resident"),
            _on("tiles", "predict", 0, {TORCH: 0.95}, "resident"),
            *_narrow_tensors(),
            *_never_slower(),
        ],
        "real-fit": [
            *_seeded(),
            _on("patches", "fit", 1024, within=(noise, 1), alone=True),
            _on("blobs", "fit", 1024, within=(noise, 1), alone=True),
            _on("patches", "fit", 512, {SKLEARN: 10}, minibatch=True),
        ],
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
        "real": [
            _on("patches", "predict", 1024, {FASTER: 3}),
            _on("table", "predict", 300, {FASTER: 2.5}, "float64"),
            _on("embeddings", "predict", 1000, {FASTER: 1.3}),
            _on("tiles", "predict", 200, {FASTER: 1.5}),
            *_never_slower(),
        ],
        "real-fit": [
            _on("patches", "fit", 256, {FASTER: 4}, seeded=True),
            _on("table", "fit", 6, {FASTER: 3}, "float64", seeded=True),
            _on("embeddings", "fit", 200, {FASTER: 2}, seeded=True),
            _on("patches", "fit", 512, {SKLEARN: 3}, minibatch=True),
        ],
    }
