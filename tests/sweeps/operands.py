"""The operands of a sweep's case, and the edge values that fill them."""

from typing import NamedTuple

import numpy as np

from tests.sweeps import edges


class Data(NamedTuple):
    """An input of the swept dtype, unless it names another. The `fixed` axes are never dynamic."""

    shape: tuple
    fixed: tuple = ()
    dtype: str | None = None

    @property
    def dims(self):
        fixed = {axis % len(self.shape) for axis in self.fixed}
        return [size if axis in fixed else None for axis, size in enumerate(self.shape)]


# An operand of an elementwise op. It meets each edge value of the others with each of its own.
EVERY = Data((0,))


def data(*shape, dtype=None):
    return Data(shape, (), dtype)


def mask(*shape):
    return Data(shape, (), "bool")


def channels(*shape, axis=-1):
    return Data(shape, (axis,))


def weights(*shape, dtype=None):
    return Data(shape, tuple(range(len(shape))), dtype)


def feeds_of(operands, dtype, may_be_empty=False):
    """Each kind of values, with an array for each operand. The first kind is a tame one."""
    if count := sum(operand is EVERY for operand in operands):
        grids = iter(np.meshgrid(*[edges.every_edge(dtype)] * count, indexing="ij"))
        yield "every edge", [next(grids).ravel() if x is EVERY else x for x in operands]
        return
    kinds = edges.FLOAT_KINDS if np.dtype(dtype).kind == "f" else edges.WHOLE_KINDS
    for kind in ("tame", *kinds):
        random = np.random.default_rng(0)
        yield kind, [_filled(operand, dtype, kind, random) for operand in operands]
    if may_be_empty and isinstance(first := operands[0], Data) and first.dims[:1] == [None]:
        arrays = [_filled(operand, dtype, "tame", random) for operand in operands]
        pairs = zip(operands, arrays, strict=True)
        yield "no rows", [x[:0] if _has_rows_of(first, own) else x for own, x in pairs]


def _has_rows_of(first, operand):
    is_free = isinstance(operand, Data) and operand.dims[:1] == [None]
    return is_free and operand.shape[0] == first.shape[0]


def _filled(operand, dtype, kind, random):
    if not isinstance(operand, Data):
        return operand
    like = np.empty(operand.shape, operand.dtype or dtype)
    is_float = like.dtype.kind == "f"
    if like.dtype.kind == "b" or kind in (edges.FLOAT_KINDS if is_float else edges.WHOLE_KINDS):
        return edges.filled(like, kind, random)
    if is_float:
        return np.asarray(random.standard_normal(like.shape), like.dtype)
    return np.asarray(random.integers(1, 9, like.shape), like.dtype)


def first_fault(run, arrays, expected, actual):
    """`run` is the reference. Where it has no float64 form, only moving its inputs shows noise."""
    if len(expected) != len(actual):
        return f"{len(actual)} outputs for {len(expected)}"
    if not any(map(edges.fault, expected, actual)):
        return None

    def in_own_dtypes(wide):
        return run([x.astype(own.dtype) for x, own in zip(wide, arrays, strict=True)])

    with np.errstate(all="ignore"):
        try:
            noises, exact = edges.rounding_noise(run, arrays, expected)
        except Exception:
            try:
                noises, exact = edges.rounding_noise(in_own_dtypes, arrays, expected)
            except Exception:  # The moved inputs are out of its range.
                noises, exact = [0.0] * len(expected), expected
    faults = enumerate(map(edges.fault, expected, actual, noises, exact))
    return next((f"output {index}: {fault}" for index, fault in faults if fault), None)


def dividing(x, y):
    """An integer has no quotient by 0."""
    return x, y if y.dtype.kind == "f" else np.where(y == 0, y.dtype.type(1), y)


def fitting(dtype):
    """It is left open what a float gives in an integer type that cannot hold it."""

    def defined(x):
        if x.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
            return (x,)
        wide, limits = x.astype(np.float64), np.iinfo(dtype)
        return (np.where((wide > limits.min - 1) & (wide < limits.max), x, x.dtype.type(0)),)

    return defined
