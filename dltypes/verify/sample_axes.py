"""Along which axis each input counts samples: the first as a rule, the second in an RNN's state."""

from __future__ import annotations

import re
from collections.abc import Mapping

from dltypes.core.signature import Signature
from dltypes.symbolic.dim import Expr, symbols_of
from dltypes.verify.columns import Column

_BATCH = re.compile("batch(_?size|_?dim)?", re.IGNORECASE)
_LENGTH = re.compile("seq|time|len|frame|token|node", re.IGNORECASE)
# What exporters call a dim that has no name.
_MADE_UP = re.compile(r"\?|unk__\d+|s\d+")


def sample_axes(columns: Mapping[str, Column], signature: Signature) -> dict[str, int]:
    """For the inputs that differ from sample to sample. Empty where the data must stay whole."""
    found = {name: _own_axis(name, column, signature) for name, column in columns.items()}
    axes = {name: axis for name, axis in found.items() if axis is not None}
    if not axes:
        return {}
    lead = next(iter(axes))
    total = columns[lead].shape[axes[lead]]
    others = {name: axis for name, axis in axes.items() if columns[name].shape[axis] != total}
    axes = {name: axis for name, axis in axes.items() if name not in others}
    if any(len(columns[name].shape) != signature.inputs[name].rank for name in axes):
        return axes
    # A state of [layers, batch, size] that comes first, and whose dims have no names.
    for name, axis in others.items():
        if any(
            _is_unnamed(_dims(cut, signature)[place], signature)
            for cut in axes
            for place in _matching(cut, columns[cut], columns[name].shape[axis], signature)
        ):
            return {}
    batch = _dims(lead, signature)[axes[lead]]
    is_plain = all(len(_matching(name, columns[name], total, signature)) == 1 for name in axes)
    for name in [name for name in columns if name not in axes]:
        dims, places = _dims(name, signature), _matching(name, columns[name], total, signature)
        if len(tied := [place for place in places if dims[place] == batch]) == 1:
            axes[name] = tied[0]
        elif len(places) == 1 and is_plain and _is_state(columns[name], dims[places[0]], signature):
            axes[name] = places[0]
        elif places and total > 1:
            return {}  # It may follow the samples, and as it was saved it runs either way.
    return axes


def _own_axis(name: str, column: Column, signature: Signature) -> int | None:
    """None where the model reduces over the samples, or calls the first axis a length."""
    shape = signature.inputs[name].shape
    if not column.shape or signature.inputs[name].rank is None or shape is None:
        return None
    if len(column.shape) != len(shape):
        return 0
    named = [axis for axis, dim in enumerate(shape) if _BATCH.fullmatch(str(dim))]
    if not named and not isinstance(shape[0], Expr):
        return 0 if column.shape[0] != shape[0] else None
    outputs = (spec.shape for spec in signature.outputs.values() if spec.shape is not None)
    if any(all(isinstance(dim, int) for dim in output) for output in outputs):
        return None
    if named:
        return named[0] if len(named) == 1 else None
    if any("batch" in symbol.lower() for dim in shape[1:] for symbol in symbols_of(dim)):
        return None
    is_length = any(
        _LENGTH.search(symbol) and "batch" not in symbol.lower()
        for symbol in symbols_of(shape[0])
        if not symbol.endswith("_0")
    )
    return None if is_length else 0


def _dims(name: str, signature: Signature) -> tuple[object, ...]:
    return signature.inputs[name].shape or ()


def _matching(name: str, column: Column, size: int, signature: Signature) -> list[int]:
    """The axes that have this size, though the model does not fix them at it."""
    if len(column.shape) != signature.inputs[name].rank:
        return []
    pairs = enumerate(zip(_dims(name, signature), column.shape, strict=True))
    return [axis for axis, (dim, own) in pairs if own == size and dim != size]


def _is_state(column: Column, dim: object, signature: Signature) -> bool:
    # Integers may be indices, such as the edges of a graph.
    return column.dtype.kind not in "iu" and _is_unnamed(dim, signature)


def _is_unnamed(dim: object, signature: Signature) -> bool:
    text = signature.provenance.stored_names.get(str(dim), str(dim))
    return dim is None or _MADE_UP.fullmatch(text) is not None
