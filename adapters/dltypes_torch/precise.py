"""Run a module in float64 without changing it, or holding a second copy of its weights."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_AT_A_TIME = 1 << 22


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class InFloat64(TorchDispatchMode):  # type: ignore[misc]
    """Each op gets its floats in float64, so the module's own `.float()` narrows nothing either."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if op is torch.ops.aten.view.dtype:
            raise RuntimeError("it reads the bits of its floats")
        # These only select values, so a table is not widened whole.
        if op.is_view:
            return op(*args, **kwargs or {})
        if op is torch.ops.aten.embedding.default:
            return widened(op(*args, **kwargs or {}))
        if op is torch.ops.aten.mm.default and args[1].numel() > _AT_A_TIME:
            columns = args[1].split(max(1, _AT_A_TIME // len(args[1])), 1)
            return torch.cat([widened(args[0]) @ widened(part) for part in columns], 1)
        args, kwargs = pytree.tree_map(widened, (args, kwargs or {}))
        return pytree.tree_map(widened, op(*args, **kwargs))
