"""scikit-learn's fitted trees as native ensembles, which read their own arrays for one call."""

from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
from sklearn import tree
from sklearn.dummy import DummyClassifier, DummyRegressor

from .._ferrolane import Model, NodeFormat
from .._handover import HandOver, Reason
from .._patching.proxies import native_method

_PLAIN = (
    *(tree.DecisionTreeClassifier, tree.DecisionTreeRegressor),
    *(tree.ExtraTreeClassifier, tree.ExtraTreeRegressor),
)

# The children, the feature, the threshold and the side for NaN; the kind of split and its set of
# categories; and a histogram tree's mark of a leaf, and its value. `NodeFormat` has this order.
_FIELDS = {
    False: "left_child right_child feature threshold missing_go_to_left split_kind left_cat_bitset",
    True: "left right feature_idx num_threshold missing_go_to_left is_categorical bitset_idx "
    "is_leaf value",
}
_TYPES = {False: "q q q d B", True: "I I q d B B I B d"}

# A process has few kinds of model, so a cache that passes this many entries just starts again.
_REMEMBERED = 256


class Sums(NamedTuple):
    """How leaves become a row's results."""

    start: list[float]
    width: int | None
    """The values of a leaf. With None, a leaf gives its own number."""
    scale: float = 1.0
    divisor: float = 1.0


class Ensemble(NamedTuple):
    members: list[Any]
    form: NodeFormat
    features: int
    rounds: bool
    """Whether the trees read float32, and so refuse what is infinite in it."""
    allows_nan: bool
    sums: Sums

    @property
    def outputs(self) -> int:
        return len(self.sums.start)

    def native(self) -> Model:
        try:
            return Model.trees(
                self.members, self.form, (self.features, self.rounds, self.allows_nan), self.sums
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            raise HandOver(Reason.TREES) from None


def _format(record: np.dtype[Any], has_categories: bool, sample: Any = None) -> NodeFormat:
    is_histogram = sample is None
    known: Any = record.fields or {}
    fields = [known.get(name) for name in _FIELDS[is_histogram].split()]
    types = zip(fields, _TYPES[is_histogram].split(), strict=False)
    if not all(each and each[0] == kind for each, kind in types) or (
        has_categories and not all(fields)
    ):
        raise HandOver(Reason.HOOK)
    offsets = [each[1] if each else 0 for each in fields]
    try:
        return NodeFormat(record, has_categories, [*offsets, 0, 0][:9], sample)
    except ValueError:
        raise HandOver(Reason.HOOK) from None


_ordinary_formats: dict[bool, NodeFormat] = {}


def _ordinary_format(member: Any, has_categories: bool) -> NodeFormat:
    """The first fitted tree that a process sees shows how all are stored."""
    if has_categories not in _ordinary_formats:
        sample: Any = getattr(member, "tree_", None)
        if type(sample) is not tree._tree.Tree:
            raise HandOver(Reason.TREES)
        nodes = sample.__getstate__()["nodes"]
        arrays = sample, nodes, sample.value
        _ordinary_formats[has_categories] = _format(nodes.dtype, has_categories, arrays)
    return _ordinary_formats[has_categories]


# Hashing a type of record is slow, so only the last one's format is kept.
_histogram_formats: dict[bool, tuple[np.dtype[Any], NodeFormat]] = {}


def _histogram_format(record: np.dtype[Any], has_categories: bool) -> NodeFormat:
    last = _histogram_formats.get(has_categories)
    if last is None or not (last[0] is record or last[0] == record):
        last = _histogram_formats[has_categories] = record, _format(record, has_categories)
    return last[1]


def has_categories(model: Any) -> bool:
    return getattr(model, "is_categorical_", None) is not None


_nan_rules: dict[object, bool] = {}


def allows_nan(member: Any) -> bool:
    """scikit-learn's answer comes from the tags, which take longer to make than a prediction."""
    key = type(member), member.splitter, member.criterion, member.monotonic_cst is None
    if key not in _nan_rules:
        if len(_nan_rules) > _REMEMBERED:
            _nan_rules.clear()
        _nan_rules[key] = member._support_missing_values(None)
    return _nan_rules[key]


def members_of(model: Any) -> list[Any]:
    """A tree itself, or the trees of a forest or of boosting, in the order that they are added."""
    members = getattr(model, "estimators_", None)
    if members is None and hasattr(model, "tree_"):
        return [model]
    members = members.ravel().tolist() if type(members) is np.ndarray else members
    if type(members) is not list or not members or type(members[0]) not in _PLAIN:
        raise HandOver(Reason.TREES)
    return members


def _of_members(model: Any, members: list[Any], nan: bool, sums: Sums) -> Ensemble:
    form = _ordinary_format(members[0], has_categories(model))
    return Ensemble(members, form, getattr(model, "n_features_in_", 0), True, nan, sums)


def _bypassed_members(model: Any, method: str) -> list[Any]:
    """`members_of`, unless a wrapper waits for the `method` that a forest would call on each."""
    members = members_of(model)
    if members[0] is not model and native_method(members[0], method) is None:
        raise HandOver(Reason.WRAPPED)
    return members


def mean_of_leaves(model: Any, width: int, method: str) -> Ensemble:
    """The ensemble that averages the leaves of a tree or a forest, each of `width` values."""
    members = _bypassed_members(model, method)
    sums = Sums([0.0] * width, width, divisor=len(members))
    return _of_members(model, members, allows_nan(members[0]), sums)


def leaf_numbers(model: Any) -> Ensemble:
    members = _bypassed_members(model, "apply")
    return _of_members(model, members, allows_nan(members[0]), Sums([0.0] * len(members), None))


_baselines: dict[object, list[float]] = {}


def boosted_scores(model: Any) -> Ensemble:
    """The raw scores of GradientBoosting."""
    members, init = members_of(model), model.init_
    if type(init) is DummyRegressor:
        constant = init.constant_.tobytes()
    elif type(init) is DummyClassifier and init.strategy == "prior":
        constant = init.class_prior_.tobytes()
    elif isinstance(init, str):
        constant = model.n_trees_per_iteration_
    else:
        raise HandOver(Reason.BOOSTING_INIT)
    if (start := _baselines.get(key := (type(model._loss), type(init), constant))) is None:
        if len(_baselines) > _REMEMBERED:
            _baselines.clear()
        row = np.zeros((1, model.n_features_in_), np.float32)
        start = _baselines[key] = model._raw_predict_init(row)[0].tolist()
    if np.shape(model.estimators_)[1:] != (len(start),):
        raise HandOver(Reason.TREES)
    return _of_members(model, members, False, Sums(start, 1, model.learning_rate))


def histogram_scores(model: Any) -> Ensemble:
    """The raw scores of HistGradientBoosting, from input whose categories have been encoded."""
    stages = getattr(model, "_predictors", None)
    # During a fit, the scorer is given binned rows.
    if not stages or getattr(model, "_in_fit", False):
        raise HandOver(Reason.TREES)
    members: list[Any] = reduce(iadd, stages, [])
    start = model._baseline_prediction.ravel().tolist()
    if len(members) != len(stages) * len(start):
        raise HandOver(Reason.TREES)
    form = _histogram_format(members[0].nodes.dtype, has_categories(model))
    return Ensemble(members, form, model.n_features_in_, False, True, Sums(start, 1))
