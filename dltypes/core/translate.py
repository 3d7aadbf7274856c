"""What every adapter needs to put a spec in its framework's terms, and to say what that loses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from dltypes.core.dtype import DType
from dltypes.core.ports import nest
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec, Variadic, extra_fields
from dltypes.errors import SpecError, listing, warn_lost
from dltypes.symbolic.constraint import Constraint, describe
from dltypes.symbolic.dim import Dim, Expr


def one_dtype(spec: TensorSpec, target: str) -> DType:
    if spec.dtype is None:
        raise SpecError(f"{target} needs one dtype, and `{spec}` allows several", "choose one")
    return spec.dtype


def ranked_dims(spec: TensorSpec, target: str) -> list[Dim | None]:
    if spec.rank is None:
        raise SpecError(
            f"{target} needs the number of dims, and `{spec}` leaves it open", "list them"
        )
    return [axis for axis in spec.shape or () if not isinstance(axis, Variadic)]


def dims_or_unranked(spec: TensorSpec, target: str) -> list[Dim | None] | None:
    if spec.rank is None and spec.shape is not None:
        warn_lost(f"a partly known shape, so `{spec}` becomes any shape", target)
    return None if spec.rank is None else ranked_dims(spec, target)


def without_symbols(dims: Iterable[Dim | None], target: str) -> list[int | None]:
    dims = list(dims)
    if named := [dim for dim in dims if isinstance(dim, Expr)]:
        warn_lost(f"the names of dims or the ties between them: {listing(named)}", target)
    return [None if isinstance(dim, Expr) else dim for dim in dims]


def check_extras(spec: TensorSpec, target: str, *, supported: Iterable[str] = ()) -> None:
    """Refuse a sequence, and warn of any other extra field, unless the target supports it."""
    lost = [key for key in extra_fields(spec) if key not in supported]
    if "sequence" in lost:
        raise SpecError(f"{target} has no sequence type", "give each element its own spec")
    if lost:
        warn_lost(f"{listing(lost)} of `{spec}`", target)


def nested_without_limits(
    signature: Signature, target: str, translate: Callable[[TensorSpec, str], Any]
) -> dict[str, Any]:
    """The translated inputs, nested as they are passed, for a target that has no limits."""
    warn_lost_limits(signature.constraints, target)
    return nest((port.path, translate(port.spec, port.name)) for port in signature.inputs.entries)


def warn_lost_limits(constraints: Iterable[Constraint], target: str) -> None:
    if texts := describe(constraints):
        warn_lost(f"the limits {listing(texts)}", target)
