"""Read jaxtyping's hints, such as `Float[Tensor, "batch seq d"]`, without importing jaxtyping."""

from __future__ import annotations

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.spec import ANY_DTYPE, DTYPE_KINDS, Axis, TensorSpec, Variadic
from dltypes.errors import SpecError
from dltypes.symbolic.expression import is_symbol_name, parse_dim

_FLOAT, _INTEGER, _COMPLEX = (DTYPE_KINDS[kind] for kind in ("floating", "integer", "complex"))
_KEYS = frozenset(dtype for name, dtype in DTYPES.items() if name.startswith("key_"))
# By jaxtyping's name in lower case.
_FAMILIES: dict[str, frozenset[DType]] = {
    **{name.replace("_", ""): frozenset([dtype]) for name, dtype in DTYPES.items()},
    "shaped": ANY_DTYPE,
    "key": _KEYS,
    "float": _FLOAT,
    "complex": _COMPLEX,
    "integer": _INTEGER,
    "int": frozenset(DTYPES[f"int{bits}"] for bits in (2, 4, 8, 16, 32, 64)),
    "uint": frozenset(DTYPES[f"uint{bits}"] for bits in (2, 4, 8, 16, 32, 64)),
    "inexact": _FLOAT | _COMPLEX,
    "real": _FLOAT | _INTEGER,
    "num": _FLOAT | _INTEGER | _COMPLEX,
}
# Marks, and labels such as the `rows=` of `rows=3`, may come in any order before a dim.
_PREFIX = re.compile(r"(?:[#*_?]|[^=#*_?][^=]*=(?!.*=))*")


class ShapeHint(NamedTuple):
    """What a hint says, as it was written."""

    dtypes: frozenset[DType]
    dims: str


class Reading(NamedTuple):
    """`broadcasts` has the places of the dims marked `#`. `lost` is what no spec can say."""

    spec: TensorSpec
    broadcasts: frozenset[int]
    lost: str


def _is_jaxtyping(hint: Any, attribute: str) -> bool:
    package = type(hint).__module__.partition(".")[0]
    return isinstance(hint, type) and package == "jaxtyping" and hasattr(hint, attribute)


def array_hint(hint: Any) -> tuple[Any, ShapeHint] | None:
    """The array class and the rest of a hint that jaxtyping made."""
    if not _is_jaxtyping(hint, "dim_str"):
        return None
    family = hint.dtype
    is_stock = family.__module__ in ("jaxtyping", "builtins") and hint.dtypes == family.dtypes
    dtypes = family_named(family.__name__) if is_stock else None
    return hint.array_type, ShapeHint(dtypes or _listed(hint.dtypes), hint.dim_str)


def tree_leaf_hint(hint: Any) -> Any:
    """The `T` of `PyTree[T]`."""
    return hint.leaftype if _is_jaxtyping(hint, "leaftype") else None


def family_named(name: str) -> frozenset[DType] | None:
    return _FAMILIES.get(name.lower()) if name[:1].isupper() else None


def _listed(names: Any) -> frozenset[DType]:
    """A project's own family lists names and regular expressions."""
    if not isinstance(names, Iterable):
        return ANY_DTYPE
    patterns = [re.compile(re.escape(n) + "$") if isinstance(n, str) else n for n in names]
    return frozenset(
        dtype
        for name, dtype in DTYPES.items()
        if any(pattern.match("prng_key" if dtype in _KEYS else name) for pattern in patterns)
    )


def read_hint(hint: ShapeHint, instance: Any = None) -> Reading:
    """`instance` is the `self` of a dim such as `{self.width}`."""
    axes: list[Axis] = []
    broadcasts, lost = set(), [] if hint.dtypes else ["its dtype is not one that dltypes knows"]
    for place, word in enumerate(hint.dims.split()):
        text = word[_PREFIX.match(word).end() :]  # type: ignore[union-attr]
        marks = re.sub(r"[^#*_?][^=]*=", "", word.removesuffix(text))
        if "#" in marks:
            broadcasts.add(place)
        try:
            axes.append(_axis(text, marks, instance))
        except SpecError as error:
            axes.append(Variadic() if "*" in marks else None)
            lost.append(f"`{word}` cannot be a dim of a spec: {error.message}")
    spec = TensorSpec(hint.dtypes or ANY_DTYPE, tuple(axes))
    return Reading(spec, frozenset(broadcasts), lost[0] if lost else "")


def _axis(text: str, marks: str, instance: Any) -> Axis:
    if "?" in marks:
        raise SpecError("it depends on the place in a tree")
    if text == "..." or "*" in marks:
        return Variadic(_symbol(text) if text.isidentifier() and "_" not in marks else None)
    if "_" in marks or not text:
        return None
    text = re.sub(r"\{([^{}]*)\}", lambda field: str(_attribute(field[1], instance)), text)
    return parse_dim(re.sub(r"\b[^\W\d]\w*\b(?!\()", lambda name: _symbol(name[0]), text))


def _symbol(name: str) -> str:
    """`in` is a usual name for a dim, and a keyword."""
    return name if is_symbol_name(name) else f"{name}_"


def _attribute(path: str, instance: Any) -> int:
    first, *names = path.split(".")
    value = instance if first == "self" else None
    for name in names:
        value = getattr(value, name, None) if name.isidentifier() else None
    if not isinstance(value, Integral):
        raise SpecError("its size is known only during a call")
    return int(value)
