"""Read a spec such as `float16|bfloat16[*lead, 2*seq + 1, ?]`."""

from __future__ import annotations

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import parse_dtype
from dltypes.core.spec import DTYPE_KINDS, Axis, TensorSpec, Variadic
from dltypes.errors import SpecError, excerpt
from dltypes.symbolic.dim import MAX_TEXT
from dltypes.symbolic.expression import is_symbol_name, parse_dim


def parse_spec(text: str, framework: str | None = None) -> TensorSpec:
    try:
        return _parse(text.strip(), framework)
    except SpecError as error:
        raise error.at(f"bad spec `{excerpt(text)}`") from None


def _parse(text: str, framework: str | None) -> TensorSpec:
    if len(text) > 4 * MAX_TEXT:
        raise SpecError(f"it is longer than {4 * MAX_TEXT} characters")
    head, bracket, tail = text.partition("[")
    if not head.strip():
        raise SpecError("it has no dtype", "start with one, such as `float32`, or with `any`")
    if bracket and not tail.endswith("]"):
        raise SpecError("it does not end with `]`")
    dtypes = frozenset().union(*(_dtypes(name, framework) for name in head.split("|")))
    return TensorSpec(dtypes, tuple(map(parse_axis, _split(tail[:-1]))) if bracket else None)


def _dtypes(name: str, framework: str | None) -> frozenset[DType]:
    return DTYPE_KINDS.get(name.strip().lower()) or frozenset((parse_dtype(name, framework),))


def _split(text: str) -> list[str]:
    """Split at the commas outside parentheses. A trailing comma is allowed."""
    parts, depth, start = [], 0, 0
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append(text[start:index].strip())
            start = index + 1
    last = text[start:].strip()
    return [*parts, last] if last else parts


def parse_axis(text: str) -> Axis:
    if text in ("?", "_", "None", "null"):
        return None
    if text in ("...", "\N{HORIZONTAL ELLIPSIS}"):
        return Variadic()
    if text.startswith("*") and is_symbol_name(text[1:].strip()):
        return Variadic(text[1:].strip())
    if not text:
        raise SpecError("a dim is empty", "write `?` for a dim of any size")
    return parse_dim(text)
