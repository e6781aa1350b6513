from collections.abc import Callable, Sequence
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

from ._arrays.csr import Csr

__all__ = [
    "MAX_CLUSTERS",
    "MAX_TRIALS",
    "DeviceArray",
    "DeviceBlock",
    "GpuError",
    "LogisticLoss",
    "MiniBatches",
    "Model",
    "NodeFormat",
    "NotFinite",
    "PinnedBlock",
    "Searcher",
    "Settings",
    "__version__",
    "centred_gram",
    "check_environment",
    "check_sparse",
    "column_magnitudes",
    "column_spreads",
    "configure_memory",
    "dbscan",
    "declines_linear_fit",
    "defaults",
    "describe",
    "eigenpairs",
    "find_not_finite",
    "fit_kmeans",
    "fit_kmeans_remotely",
    "fit_kmeans_sparse",
    "fit_linear",
    "fit_linear_sparse",
    "forget_last_call",
    "gpu_of",
    "label_rows",
    "label_rows_sparse",
    "last_call",
    "linear_statistics",
    "log_level",
    "may_use_gpu",
    "memory_info",
    "memory_snapshot",
    "merge_states",
    "merge_statistics",
    "minibatch_step_sparse",
    "multiply_by_column",
    "randomized_svd",
    "reduce_rows",
    "scale_entries",
    "seed_kmeans",
    "seed_kmeans_sparse",
    "set_defaults",
    "silhouettes",
    "solve_statistics",
    "sum_by_label",
    "sum_by_label_sparse",
    "swap_out_of_memory_callback",
    "take_rows",
    "trim",
    "with_logistic_loss",
]
__version__: str
MAX_CLUSTERS: int
MAX_TRIALS: int

class GpuError(RuntimeError): ...
class NotFinite(ValueError): ...

@final
class Settings:
    def __new__(cls, device: str | None, threads: int | None, outer: Settings | None) -> Self: ...

@final
class DeviceArray:
    @staticmethod
    def from_dlpack(array: object, ordinal: int) -> DeviceArray: ...
    @staticmethod
    def from_interface(
        array: object,
        ptr: int,
        typestr: str,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        producer: int,
        ordinal: int,
    ) -> DeviceArray: ...
    @staticmethod
    def on_their_stream(
        array: object,
        ptr: int,
        typestr: str,
        shape: Sequence[int],
        strides: Sequence[int],
        theirs: int,
        ordinal: int,
    ) -> DeviceArray: ...
    def on_same_stream(
        self, array: object, ptr: int, typestr: str, shape: tuple[int, ...]
    ) -> DeviceArray: ...
    def empty_beside(self, shape: Sequence[int], typestr: str) -> DeviceArray: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def typestr(self) -> str: ...
    @property
    def ordinal(self) -> int: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...
    def tobytes(self) -> bytes: ...

@final
class Model:
    @staticmethod
    def linear(
        coef: NDArray[Any], intercept: NDArray[Any], sources: Sequence[NDArray[Any]]
    ) -> Model: ...
    def with_link(self, name: str) -> Model: ...
    @staticmethod
    def leave_one_out(
        vectors: NDArray[Any], mean: NDArray[Any], factors: NDArray[Any], leverages: int
    ) -> Model: ...
    @staticmethod
    def kmeans(centers: NDArray[Any]) -> Model: ...
    @staticmethod
    def projection(components: NDArray[Any], mean: NDArray[Any]) -> Model: ...
    @staticmethod
    def rescale(
        divides: bool,
        shift: NDArray[Any],
        scale: NDArray[Any],
        clip: tuple[float, float] | None,
        double: bool,
    ) -> Model: ...
    @staticmethod
    def normalize(norm: str, features: int, double: bool) -> Model: ...
    @staticmethod
    def fill_missing(fill: NDArray[Any], double: bool) -> Model: ...
    @staticmethod
    def trees(
        members: list[Any],
        format: NodeFormat,
        input: tuple[int, bool, bool],
        sums: tuple[list[float], int | None, float, float],
    ) -> Model: ...
    @staticmethod
    def chain(steps: Sequence[tuple[Model, bool]]) -> Model: ...
    def matches(self, first: object, second: object, context: Settings | None) -> bool: ...
    def fill(
        self,
        x: NDArray[Any] | tuple[NDArray[Any], ...] | DeviceArray,
        out: NDArray[Any] | DeviceArray,
        transform: bool,
        double: bool,
        context: Settings | None,
        assume_finite: bool,
    ) -> None: ...
    def fill_squared_distances(
        self, x: NDArray[Any], out: NDArray[np.float64], double: bool, context: Settings | None
    ) -> None: ...
    def score(
        self,
        x: NDArray[Any] | tuple[NDArray[Any], ...] | DeviceArray,
        weights: NDArray[np.float64] | None,
        double: bool,
        context: Settings | None,
        assume_finite: bool,
    ) -> float: ...
    def map_sparse(
        self, x: Csr, transform: bool, double: bool, context: Settings | None
    ) -> NDArray[Any]: ...
    def score_sparse(
        self, x: Csr, weights: NDArray[np.float64] | None, context: Settings | None
    ) -> float: ...

@final
class PinnedBlock:
    def __new__(cls, bytes: int, context: Settings | None) -> Self: ...
    @property
    def ptr(self) -> int: ...

@final
class DeviceBlock:
    def __new__(cls, bytes: int, ordinal: int, stream: int, stream_owner: object) -> Self: ...
    @property
    def ptr(self) -> int: ...

def set_defaults(settings: Settings) -> None: ...
def defaults(context: Settings | None) -> tuple[str, int]: ...
def describe(context: Settings | None) -> dict[str, str]: ...
def log_level() -> int | None: ...
def forget_last_call() -> None: ...
def last_call() -> tuple[str, str] | None: ...
def memory_snapshot(context: Settings | None) -> str | None: ...
def configure_memory(preset: str | None, changes: Sequence[tuple[str, str]]) -> None: ...
def memory_info(ordinal: int) -> tuple[int, int]: ...
def trim() -> None: ...
def swap_out_of_memory_callback(
    callback: Callable[[int], object] | None,
) -> Callable[[int], object] | None: ...
def may_use_gpu(context: Settings | None) -> bool: ...
def check_environment() -> None: ...
def gpu_of(ptr: int, context: Settings | None) -> int: ...
def linear_statistics(
    x: object,
    y: NDArray[Any],
    weights: NDArray[np.float64] | None,
    intercept: bool,
    context: Settings | None,
) -> NDArray[np.float64]: ...
def merge_statistics(
    first: NDArray[np.float64], second: NDArray[np.float64]
) -> NDArray[np.float64]: ...
def solve_statistics(
    statistics: NDArray[np.float64],
    settings: tuple[bool, list[float], float | None],
    double: bool,
    context: Settings | None,
) -> tuple[NDArray[np.float64], NDArray[np.float64], tuple[int, NDArray[np.float64]] | None]: ...
def sum_by_label(
    x: object,
    labels: NDArray[np.int32],
    weights: NDArray[np.float64] | None,
    clusters: int,
    origin: NDArray[np.float64],
    context: Settings | None,
) -> NDArray[np.float64]: ...
def sum_by_label_sparse(
    x: Csr,
    labels: NDArray[np.int32],
    weights: NDArray[np.float64] | None,
    clusters: int,
    origin: NDArray[np.float64],
    context: Settings | None,
) -> NDArray[np.float64]: ...
def multiply_by_column(
    transposed: Csr, coef: NDArray[np.float64], context: Settings | None
) -> NDArray[np.float64]: ...
def declines_linear_fit(
    shape: tuple[int, int],
    targets: int,
    solver: str,
    settings: tuple[bool, list[float], float | None],
    double: bool,
    context: Settings | None,
) -> bool: ...
def fit_linear(
    x: object,
    y: NDArray[Any],
    weights: NDArray[np.float64] | None,
    solver: str,
    settings: tuple[bool, list[float], float | None],
    double: bool,
    context: Settings | None,
) -> (
    tuple[NDArray[np.float64], NDArray[np.float64], tuple[int, NDArray[np.float64]] | None] | None
): ...

_Clustered = tuple[NDArray[np.float64], NDArray[np.int32], float, int, float]

def fit_kmeans(
    x: NDArray[Any] | tuple[NDArray[Any], ...],
    weights: NDArray[np.float64] | None,
    job: tuple[Any, ...],
    choose_farthest: Callable[[NDArray[np.float64], NDArray[np.int32], int], list[int]] | None,
    context: Settings | None,
) -> _Clustered: ...
def fit_kmeans_remotely(
    passes: object, shape: tuple[int, int], job: tuple[Any, ...]
) -> _Clustered: ...
def seed_kmeans(
    x: object,
    weights: NDArray[np.float64] | None,
    start: tuple[int, NDArray[np.float64]],
    clusters: int,
    context: Settings | None,
) -> list[int]: ...
def centred_gram(
    x: object,
    first: int,
    y: NDArray[Any],
    weights: NDArray[np.float64] | None,
    context: Settings | None,
) -> tuple[float, list[NDArray[np.float64]]]: ...

@final
class NodeFormat:
    def __new__(
        cls,
        dtype: np.dtype[Any],
        has_categories: bool,
        offsets: Sequence[int],
        sample: tuple[object, NDArray[Any], NDArray[Any]] | None,
    ) -> Self: ...

@final
class LogisticLoss:
    def __call__(self, parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]: ...

def with_logistic_loss(
    problem: object, optimise: Callable[[LogisticLoss], Any], once: bool, context: Settings | None
) -> Any: ...
def take_rows(
    x: object, rows: NDArray[np.uintp], out: NDArray[Any], double: bool, context: Settings | None
) -> None: ...
def label_rows(
    x: object, weights: NDArray[np.float64] | None, centers: NDArray[Any], context: Settings | None
) -> tuple[NDArray[np.int32], float]: ...

@final
class MiniBatches:
    def __new__(cls) -> Self: ...
    def step(
        self,
        arrays: tuple[NDArray[Any], NDArray[Any], NDArray[Any]],
        weights: NDArray[np.float64] | None,
        context: Settings | None,
    ) -> float: ...

def find_not_finite(
    x: NDArray[Any] | tuple[NDArray[Any], ...] | DeviceArray, context: Settings | None
) -> tuple[bool, bool]: ...
def reduce_rows(
    name: str,
    x: NDArray[Any] | tuple[NDArray[Any], ...] | DeviceArray,
    weights: NDArray[np.float64] | None,
    context: Settings | None,
) -> NDArray[np.float64]: ...
def eigenpairs(
    lower: NDArray[np.float64], context: Settings | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
def merge_states(
    name: str, first: NDArray[np.float64], second: NDArray[np.float64]
) -> NDArray[np.float64]: ...
def check_sparse(x: Csr, context: Settings | None) -> None: ...
def fit_linear_sparse(
    x: Csr,
    y: NDArray[Any],
    weights: NDArray[np.float64] | None,
    tol: float,
    settings: tuple[bool, list[float], float | None],
    double: bool,
    context: Settings | None,
) -> tuple[NDArray[np.float64], NDArray[np.float64], None]: ...
def fit_kmeans_sparse(
    x: Csr, weights: NDArray[np.float64] | None, job: tuple[Any, ...], context: Settings | None
) -> _Clustered: ...
def seed_kmeans_sparse(
    x: Csr,
    weights: NDArray[np.float64] | None,
    start: tuple[int, NDArray[np.float64]],
    clusters: int,
    context: Settings | None,
) -> list[int]: ...
def randomized_svd(
    x: Csr, components: int, iterations: int, start: NDArray[np.float64], context: Settings | None
) -> tuple[list[NDArray[np.float64]], float]: ...
def label_rows_sparse(
    x: Csr, weights: NDArray[np.float64] | None, centers: NDArray[Any], context: Settings | None
) -> tuple[NDArray[np.int32], float]: ...
def minibatch_step_sparse(
    batch: Csr,
    model: tuple[NDArray[Any], NDArray[Any]],
    weights: NDArray[np.float64] | None,
    context: Settings | None,
) -> float: ...
def column_spreads(
    x: Csr, weights: NDArray[np.float64] | None, context: Settings | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
def column_magnitudes(x: Csr, context: Settings | None) -> NDArray[np.float64]: ...
def scale_entries(
    x: Csr, scaling: NDArray[np.float64] | str, context: Settings | None
) -> NDArray[Any]: ...

@final
class Searcher:
    def __new__(
        cls,
        train: NDArray[Any],
        source: NDArray[np.uint8],
        is_cosine: bool,
        context: Settings | None,
    ) -> Searcher: ...
    def matches(
        self, source: NDArray[np.uint8], queries: int, context: Settings | None
    ) -> bool: ...
    @property
    def is_indexed(self) -> bool: ...
    def nearest(
        self,
        train: NDArray[Any],
        queries: NDArray[Any] | None,
        count: int,
        context: Settings | None,
    ) -> tuple[NDArray[np.float64], NDArray[np.intp]]: ...
    def within(
        self,
        train: NDArray[Any],
        queries: NDArray[Any] | None,
        radius: float,
        by_distance: bool,
        context: Settings | None,
    ) -> tuple[NDArray[np.float64], NDArray[np.intp], NDArray[np.intp]]: ...

def dbscan(
    x: NDArray[Any],
    weights: NDArray[np.float64] | None,
    eps: float,
    min_samples: float,
    is_cosine: bool,
    context: Settings | None,
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]: ...
def silhouettes(
    x: NDArray[Any], labels: NDArray[np.uintp], is_cosine: bool, context: Settings | None
) -> NDArray[np.float64]: ...
