"""The public functions on tensors that nothing inside builds on."""

from __future__ import annotations

from typing import Any

from dltypes.core.spec import TensorSpec, extra_fields, with_extra_fields
from dltypes.exchange.specs import as_spec, is_tensor


def spec(
    text: Any,
    framework: str | None = None,
    *,
    scale: Any = None,
    zero_point: Any = None,
    axis: int | None = None,
) -> TensorSpec:
    """A spec from text such as `float32[batch, 3]`, or from a framework's own kind of spec.

    `scale` and `zero_point` are numbers, or lists or tensors with one for each index of `axis`.
    """
    found = as_spec(text, framework)
    given = {"scale": scale, "zero_point": zero_point, "axis": axis}
    stated = {key: _plain(value) for key, value in given.items() if value is not None}
    return with_extra_fields(found, extra_fields(found) | stated) if stated else found


def _plain(numbers: Any) -> Any:
    """As Python's own numbers, or a list of those."""
    if isinstance(numbers, list | tuple):
        return list(map(_plain, numbers))
    if not is_tensor(numbers):
        return numbers
    from dltypes.exchange.converter import convert

    return convert(numbers, "numpy").tolist()
