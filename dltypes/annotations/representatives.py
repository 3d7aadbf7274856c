"""One dtype and one rank for each input whose spec allows several, so that a call can be made."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.ports import Port, Ports, map_specs, unique_name
from dltypes.core.signature import symbols_in
from dltypes.core.spec import Axis, TensorSpec, Variadic
from dltypes.symbolic.dim import symbol

_FLOATS = [DTYPES[name] for name in ("float32", "bfloat16", "float16", "float64")]
_OTHERS = [DTYPES[name] for name in ("int32", "int64", "uint8", "complex64", "bool")]


def usual_dtypes(framework: str, weights: Iterable[TensorSpec]) -> list[DType]:
    """The likeliest first. A model takes the floats of its weights, and torch indexes in int64."""
    own = Counter(spec.dtype for spec in weights if spec.dtype in _FLOATS)
    if framework == "jax" and (jax := sys.modules.get("jax")) and not jax.config.jax_enable_x64:
        del own[DTYPES["float64"]]  # It computes with such weights in float32.
    index = [DTYPES["int64"]] if framework == "torch" else []
    return [*sorted(_FLOATS, key=lambda dtype: -own[dtype]), *index, *_OTHERS]


def with_one_dtype(inputs: Ports, usual: list[DType], seen: Mapping[str, TensorSpec]) -> Ports:
    """`seen` has real inputs. Their floats do not count, since NumPy saves float64 unasked."""

    def chosen(port: Port) -> TensorSpec:
        real = seen[port.name].dtype if port.name in seen else None
        first = [real] if real is not None and real.kind != "floating" else []
        ranked = (*first, *usual, *DTYPES.values())
        dtype = next(each for each in ranked if each in port.spec.dtypes)
        return replace(port.spec, dtypes=frozenset([dtype]))

    return map_specs(inputs, chosen)


def with_one_rank(inputs: Ports, seen: Mapping[str, TensorSpec], count: int = 1) -> Ports:
    """`*batch` and `...` stand for as many dims as a real input has there, or else for `count`."""
    counts: dict[str | None, int] = {}
    for name, spec in inputs.items():
        if spec.rank is None and name in seen and (rank := seen[name].rank) is not None:
            counts.setdefault(_span(spec).name, max(0, rank + 1 - len(spec.shape or [None])))
    taken = set(symbols_in(inputs))
    names: dict[tuple[str | None, int], str] = {}

    def dims(span: Variadic, length: int) -> Iterable[Axis]:
        for place in range(length):
            if (key := (span.name, place)) not in names:
                stem = (span.name or "batch") + (f"_{place}" if place else "")
                names[key] = unique_name(stem, taken, "_")
            yield symbol(names[key])

    def ranked(port: Port) -> TensorSpec:
        if port.spec.rank is not None:
            return port.spec
        span, shape = _span(port.spec), list(port.spec.shape or [Variadic()])
        length, real = counts.get(span.name, count), seen.get(port.name)
        if span.name is None and real is not None and real.rank is not None:
            length = max(0, real.rank + 1 - len(shape))
        place = shape.index(span)
        shape[place : place + 1] = dims(span, length)
        return replace(port.spec, shape=tuple(shape))

    return map_specs(inputs, ranked)


def _span(spec: TensorSpec) -> Variadic:
    return next((axis for axis in spec.shape or () if isinstance(axis, Variadic)), Variadic())
