"""ColumnTransformer's `transform` of a few rows, which makes no frame for any of its parts.

It takes the steps that a pipeline fuses, the encoders, and pipelines of those. The names of every
part's columns are checked. Whatever would raise or warn is handed over.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import check_array

from .._arrays.few_rows import Table, read_table
from .._arrays.inputs import run_stage
from .._handover import HandOver, Reason
from .._patching.chains import stock_owner
from .._patching.conditional import is_accelerated
from .._patching.proxies import native_method
from . import encoders, impute
from .encoders import Entries
from .models import gives_arrays
from .pipeline import steps_of

Block = NDArray[Any] | Entries | Table


def transform(self: Any, X: Any) -> Any:
    table, usual = read_table(X), get_config()["transform_output"]
    if not hasattr(self, "transformers_") or not gives_arrays(self, usual):
        raise HandOver(Reason.TABLE)
    if self.transformer_weights:
        raise HandOver(Reason.TABLE)
    places, blocks = _places(self, table), []
    for name, step, selection in self.transformers_:
        indices = self._transformer_to_input_indices[name]
        if step == "drop" or not indices:
            continue
        # A single name or number gives its step one dimension.
        if np.isscalar(selection) or -1 in (chosen := [places[index] for index in indices]):
            raise HandOver(Reason.TABLE)
        block = _transformed(step, table.take(chosen), usual)
        blocks.append(block.numbers() if type(block) is Table else block)
    if not blocks:
        raise HandOver(Reason.TABLE)
    if self.sparse_output_:
        return _side_by_side(blocks).sparse()
    return np.concatenate([each.dense() if type(each) is Entries else each for each in blocks], 1)


def _places(self: Any, table: Table) -> Any:
    """Where each of the fitted columns is, or -1. Named columns may come in any order."""
    if table.names is None or not hasattr(self, "feature_names_in_"):
        table.require_features_of(self)
        return range(len(table.columns))
    places = {name: place for place, name in enumerate(table.names)}
    return [places.get(name, -1) for name in self.feature_names_in_.tolist()]


def _transformed(step: Any, table: Table, usual: str) -> Block:
    if type(step) is FunctionTransformer and gives_arrays(step, usual):
        return _passed_through(step, table)
    if not is_accelerated(step, "transform"):
        return _by_one_step(step, table, usual)
    if not (steps := steps_of(step)):
        raise HandOver(Reason.TABLE)
    block: Block = table
    for each in steps:
        if isinstance(block, Entries):
            raise HandOver(Reason.TABLE)
        given = block if isinstance(block, Table) else Table([*block.T], None)
        block = _transformed(each, given, usual)
    return block


def _passed_through(step: Any, table: Table) -> Block:
    """The identity; or the conversion that trees with categories give their other columns."""
    function: Any = step.func
    options: Any = step.kw_args or {}
    if type(function) is partial and not function.args:
        options, function = function.keywords | options, function.func
    if "transform" in vars(step) or not stock_owner(type(step).transform, type(step), "transform"):
        raise HandOver(Reason.WRAPPED)
    if function is None and not step.validate:
        return table
    if function is not check_array or step.validate or options.get("ensure_all_finite", True):
        raise HandOver(Reason.TABLE)
    types = np.atleast_1d(options.get("dtype"))
    if options.keys() != {"dtype", "ensure_all_finite"} or len(types) > 1:
        raise HandOver(Reason.TABLE)
    return table.numbers().astype(types[0])


def _by_one_step(step: Any, table: Table, usual: str) -> Block:
    native = native_method(step, "transform")
    if native is None or not gives_arrays(step, usual):
        raise HandOver(Reason.TABLE)
    if (kind := native.cls.__name__) == "OneHotEncoder":
        entries = encoders.one_hot(step, table)
        return entries if step.sparse_output else entries.dense()
    if kind == "OrdinalEncoder":
        return encoders.ordinal(step, table)
    table.require_features_of(step)
    if kind == "SimpleImputer" and step._fit_dtype.kind == "O":
        return _with_filled_names(step, table)
    if native.stage is None:
        raise HandOver(Reason.TABLE)
    values = table.numbers()
    try:
        for stage in native.stage(step, values.dtype):
            values = run_stage(step, stage, values)
    except ValueError:
        raise HandOver(Reason.TABLE) from None
    return values


def _with_filled_names(imputer: Any, table: Table) -> Table:
    columns = []
    for column, filling in zip(table.columns, impute.fill_values(imputer), strict=True):
        if column.dtype != object or not set(map(type, values := column.tolist())) <= {str, float}:
            raise HandOver(Reason.TABLE)
        columns.append(np.array([filling if each != each else each for each in values], object))
    return Table(columns, None)


def _side_by_side(blocks: list[Any]) -> Entries:
    columns, values, width = [], [], 0
    for block in blocks:
        if type(block) is not Entries:
            places = np.arange(block.shape[1]) + np.zeros((len(block), 1), np.intp)
            block = Entries(places, block, block.shape[1])
        columns.append(block.columns + width)
        values.append(block.values)
        width += block.width
    return Entries(np.concatenate(columns, 1), np.concatenate(values, 1), width)
