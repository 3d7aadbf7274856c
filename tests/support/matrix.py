"""Run every dtype in every layout in one direction. `python -m tests.support.matrix` prints the
table of docs/exchange-matrix.md."""

import itertools
from functools import cache

import numpy as np

from dltypes import DLTypesError, convert
from tests.support import tensors
from tests.support.tensors import (
    FRAMEWORKS,
    HELD,
    TOO_NEW,
    assert_same_bits,
    make,
    pointer,
    random_bits,
    torch,
)

DIRECTIONS = list(itertools.permutations(FRAMEWORKS, 2))
SHAPES = {"plain": (4, 6), "empty": (0, 2), "0-d": (), "rank 5": (2, 1, 3, 1, 2)}


def layouts(framework, name, device):
    """A label, a tensor, and the values that it stands for."""
    for label, shape in SHAPES.items():
        if not is_shape_refused(framework, name, shape):
            array = random_bits(name, shape)
            yield label, make(framework, array, device), array
    array = random_bits(name, (4, 6))
    x = make(framework, array, device)
    if framework == "numpy":
        yield from _numpy_layouts(x)
    elif framework == "torch":
        yield from _torch_layouts(x, array, name)
    elif framework == "tensorflow" and name in ("uint8", "float32"):
        yield "slice", x[1:], array[1:]


def _numpy_layouts(x):
    views = {
        "transposed": x.T,
        "reversed": x[::-1, ::-1],
        "reversed unit axis": x[:1][::-1],
        "stepped": x[::2, ::3],
        "broadcast": np.broadcast_to(x[:1], (3, 6)),
        "offset": x[1:],
        "read-only": x.view(),
    }
    views["read-only"].flags.writeable = False
    yield from ((label, view, view.copy()) for label, view in views.items())
    if x.dtype.kind == "T":
        yield "objects", x.astype(object), x
        return
    yield "scalar", x[0, 0], x[0, 0, ...]
    odd = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    odd[...] = x
    yield "misaligned", odd, x
    field = np.zeros(x.shape, [("value", x.dtype), ("pad", "u1")])["value"]
    field[...] = x
    yield "field", field, x
    if x.itemsize > 1:
        yield "big-endian", x.byteswap().view(x.dtype.newbyteorder()), x


def _torch_layouts(x, array, name):
    yield "offset", x[1:], array[1:]
    yield "stepped rows", x[::2], array[::2]
    yield "broadcast", x[:1].expand(3, -1), np.broadcast_to(array[:1], (3, 6))
    if name != "float4_e2m1fn":
        yield "transposed", x.T, array.T
        yield "stepped", x[:, ::3], array[:, ::3]
    if name in ("complex64", "complex128"):
        finite = np.arange(6).astype(name) * (1 + 2j) + 1j
        lazy = make("torch", finite, x.device).conj()
        yield "conjugate", lazy, finite.conj()
    if name in ("float32", "float64"):
        finite = np.arange(1, 7).astype(name)
        lazy = torch.complex(*[make("torch", finite, x.device)] * 2).conj().imag
        yield "negated", lazy, -finite
        yield "parameter", torch.nn.Parameter(x), array


def is_shape_refused(framework, name, shape):
    """The limits, beyond dtypes, that the docs list."""
    if (framework, name) == ("torch", "float4_e2m1fn"):
        return not shape or shape[-1] % 2
    return (framework, name) == ("jax", "string") and 0 in shape


def attempt(x, target, **options):
    try:
        return convert(x, "jax-x64" if target == "jax" else target, **options)
    except DLTypesError as error:
        assert error.hint, error
        return error


def check_dtype(source, target, name, device="cpu"):
    """Raises unless each layout arrives with the same bits, or is refused for a listed reason."""
    for label, x, expected in layouts(source, name, device):
        for copy in (None, True, False):
            note = f"{name}, {label}, copy={copy}"
            result = attempt(x, target, copy=copy)
            if name not in HELD[target] or is_shape_refused(target, name, expected.shape):
                assert isinstance(result, DLTypesError), note
                if name in TOO_NEW[target]:
                    assert f"has no {name}" in result.message and "upgrade" in result.hint, note
            elif isinstance(result, DLTypesError):
                assert copy is False and "a copy is needed" in str(result), f"{note}: {result}"
            else:
                assert isinstance(result, tensors.CLASSES[target]), note
                assert_same_bits(result, expected, note)
                assert tensors.device_of(result) == ("cpu" if target == "numpy" else device), note
                if copy is not None and name != "string" and expected.ndim and expected.size:
                    assert (pointer(result) == pointer(x)) != copy, note
        assert_same_bits(x, expected, f"{name}, {label}: the source changed")


def sharing(source, target, name):
    if name not in HELD[source]:
        return ""
    x = make(source, random_bits(name, (4, 6)))
    result = attempt(x, target)
    if isinstance(result, DLTypesError):
        return "no"
    if isinstance(attempt(x, target, copy=False), DLTypesError):
        return "copy"
    return "share" if pointer(result) == pointer(x) else "opt-in"


@cache
def table():
    groups = {}
    for name in HELD["numpy"]:
        column = tuple(sharing(source, target, name) for source, target in DIRECTIONS)
        groups.setdefault(column, []).append(name)
    rows = [["from", "to", *(names[0] for names in groups.values())], ["---"] * (len(groups) + 2)]
    rows += [[*pair, *(column[row] for column in groups)] for row, pair in enumerate(DIRECTIONS)]
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    alike = [f"- as {first}: {', '.join(rest)}" for first, *rest in groups.values() if rest]
    return "\n".join([*lines, "", *alike]) + "\n"


if __name__ == "__main__":
    print(table(), end="")
