"""Keep the length of an LSTM or GRU dynamic while it is traced.

The op stays whole in the program, but torch finds its result's shape by unrolling it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextmanager
def dynamic_recurrence() -> Iterator[None]:
    with ExitStack() as stack:
        for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            kernel = _shapes_or(decomposition_table[op])
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {_COMPOSITE: kernel}))
            # Not `patch.dict`, which would drop what is registered meanwhile.
            stack.callback(decomposition_table.__setitem__, op, decomposition_table[op])
            decomposition_table[op] = kernel
            op._dispatch_cache.clear()
        yield


def _shapes_or(unrolled: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(x: Any, state: Any, *rest: Any) -> Any:
        # Where values are computed or the steps are recorded, the real ones are needed.
        if not isinstance(x, FakeTensor) or get_proxy_mode() is not None:
            return unrolled(x, state, *rest)
        *_, is_bidirectional, is_batch_first = rest
        states = [state] if torch.is_tensor(state) else state
        width = states[0].shape[-1] * (2 if is_bidirectional else 1)
        # Time is outermost in memory either way, as in the real result.
        steps = x.transpose(0, 1) if is_batch_first else x
        result = x.new_empty(*steps.shape[:2], width)
        return (
            result.transpose(0, 1) if is_batch_first else result,
            *(each.new_empty(each.shape) for each in states),
        )

    return kernel
