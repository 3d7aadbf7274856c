from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.errors import UsageError
from dltypes.promotion.array_api import array_api_op
from dltypes.protocols import Array


def enter(mode: str, device: str) -> None:
    if device != "cpu":
        raise UsageError(f"NumPy cannot run on {device}")


def tensor(array: Array, weak: bool) -> Any:
    return array


def function(op: str) -> Callable[..., Any]:
    return array_api_op(np, op)


def run(op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
    result = function(op)(*operands)
    # Before NumPy 2.3, `count_nonzero` returns Python's int.
    return np.intp(result) if op == "count_nonzero" else result, False
