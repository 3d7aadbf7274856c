"""Why arrays do not have the shapes that a model takes."""

from __future__ import annotations

from collections.abc import Mapping

from dltypes.core.matching import align
from dltypes.core.spec import TensorSpec
from dltypes.errors import UsageError
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import equal
from dltypes.symbolic.dim import Expr, evaluate, substitute, symbols_of
from dltypes.symbolic.solve import smallest_sizes


class WrongShape(UsageError):
    """An array has another rank, or another size where the model fixes one."""


def sizes_of(taken: Mapping[str, TensorSpec], given: Mapping[str, TensorSpec]) -> dict[str, int]:
    """The sizes that the arrays give to the model's symbols. Raises UsageError with the cause."""

    def mismatch(name: str, cause: str) -> str:
        return f"`{name}` is {given[name]}, but the model takes {taken[name]}: {cause}"

    dims: list[tuple[str, int, Expr, int]] = []
    for name, spec in taken.items():
        shape = given[name].sizes or ()
        if (aligned := align(spec.shape, shape)) is None:
            cause, hint = _wrong_rank(spec, shape)
            raise WrongShape(mismatch(name, cause), hint)
        for axis, dim, _ in aligned.dims:
            if isinstance(dim, Expr):
                dims.append((name, axis, dim, shape[axis]))
            elif isinstance(dim, int) and dim != shape[axis]:
                cause = f"axis {axis} has size {shape[axis]}, not {dim}"
                raise WrongShape(mismatch(name, cause), _layout_hint(spec, shape))
    bound = bind((dim, size) for _, _, dim, size in dims)
    sizes = {symbol: size for symbol, size in bound.items() if isinstance(size, int)}
    # No one dim settles the symbols of `h*w`, and any sizes that give it will do.
    if unsettled := [(dim, size) for _, _, dim, size in dims if not dim.symbols <= sizes.keys()]:
        symbols = {symbol for dim, _ in unsettled for symbol in dim.symbols}
        found = smallest_sizes([equal(substitute(dim, sizes), size) for dim, size in unsettled])
        sizes = dict.fromkeys(symbols, 1) | (found or {}) | sizes
    for name, axis, dim, size in dims:
        if evaluate(dim, sizes) == size and min(sizes[symbol] for symbol in dim.symbols) >= 0:
            continue
        others = [
            f"`{other}` has {other_dim} = {other_size} on axis {other_axis}"
            for other, other_axis, other_dim, other_size in dims
            if symbols_of(other_dim) & dim.symbols and (other_dim, other_size) != (dim, size)
        ]
        cause = f"it has {dim} = {size} on axis {axis}"
        if others:
            hint = "equal names mean equal sizes, so pad or cut the arrays to agree"
            raise UsageError(mismatch(name, f"{cause}, and {others[0]}"), hint)
        raise UsageError(mismatch(name, f"{cause}, which no size gives"), "pad or cut that axis")
    return sizes


def _wrong_rank(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[str, str]:
    wanted = spec.shape or ()
    if spec.rank == len(shape) + 1 and _fits(wanted[1:], shape) and _may_be_one(wanted[0]):
        return "it has no batch axis", "add one with array[None], or stack several samples"
    if not wanted:
        return "it is not a single number", "save it as np.array(value)"
    count = len(wanted) if spec.rank is not None else f"at least {len(wanted) - 1}"
    return f"its rank is {len(shape)}, not {count}", "reshape it"


def _layout_hint(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    if len(shape) > 2 and spec.rank is not None:
        between = range(2, len(shape))
        for order in ((0, len(shape) - 1, *range(1, len(shape) - 1)), (0, *between, 1)):
            if _fits(spec.shape or (), tuple(shape[axis] for axis in order)):
                return f"its channels are on another axis: save array.transpose{order}"
    return "resize, pad or cut it to that size"


def _fits(dims: tuple[object, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(dims, shape, strict=True)
    return all(dim == size or not isinstance(dim, int) for dim, size in pairs)


def _may_be_one(dim: object) -> bool:
    return dim == 1 or not isinstance(dim, int)
