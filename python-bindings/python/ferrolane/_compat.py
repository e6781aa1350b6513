"""scikit-learn's private functions that Ferrolane calls, and the versions that it knows."""

import re
import warnings
from importlib import import_module
from typing import Any

import sklearn

NEWEST_KNOWN = (1, 10)


def version_of(package: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", package.__version__)[:2]))


VERSION = version_of(sklearn)

DRAWS_BY_WEIGHT = VERSION >= (1, 9)
"""Whether MiniBatchKMeans draws its batches in proportion to the weights, or else evenly."""


def _private(module: str, name: str) -> Any:
    """None if it is gone, and then whatever needs it is left to scikit-learn."""
    try:
        return getattr(import_module(module), name, None)
    except ImportError:
        return None


check_sample_weight = _private("sklearn.utils.validation", "_check_sample_weight")
fit_context = _private("sklearn.base", "_fit_context")
openmp_threads = _private("sklearn.utils._openmp_helpers", "_openmp_effective_n_threads")
wrap_method_output = _private("sklearn.utils._set_output", "_wrap_method_output")
check_optimize_result = _private("sklearn.utils.optimize", "_check_optimize_result")


# These two are found late, since importing the linear models is slow.
def descend_on_gram() -> Any:
    return _private("sklearn.linear_model._cd_fast", "enet_coordinate_descent_gram")


def logistic_advice() -> Any:
    return _private("sklearn.linear_model._logistic", "_LOGISTIC_SOLVER_CONVERGENCE_MSG")


if VERSION > NEWEST_KNOWN:
    warnings.warn(
        f"Ferrolane knows scikit-learn up to {NEWEST_KNOWN[0]}.{NEWEST_KNOWN[1]}, and this is "
        f"{sklearn.__version__}. Methods whose private hooks have changed are not accelerated.",
        stacklevel=1,
    )
