"""Run in true float32. By default cuDNN rounds operands to 10 bits, which no comparison survives.

From 2.9 torch has two sets of switches, and reading an older one raises unless the newer ones
agree with it. So both are set, and only while an op runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn


class WithoutTF32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """For each op anew, since `cudnn.flags` in a model turns TF32 on again."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu = on_gpu

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_tf32(self._on_gpu):
            return op(*args, **(kwargs or {}))


@contextmanager
def without_tf32(on_gpu: bool) -> Iterator[None]:
    """A lower precision for products lets a CPU compute them in bfloat16, too."""
    with ExitStack() as stack:
        products = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
        newer = [cuda.matmul, getattr(mkldnn, "matmul", None)]
        stack.enter_context(_switched(*products, "highest", newer))
        if on_gpu:
            # Assigning to the attribute raises once `torch.backends` has frozen its flags.
            older = torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32
            newer = [getattr(cudnn, name, None) for name in ("conv", "rnn")]
            stack.enter_context(_switched(*older, False, newer))
        yield


@contextmanager
def _switched(
    read: Callable[[], object], write: Callable[[Any], None], off: object, newer: Sequence[Any]
) -> Iterator[None]:
    before = [(each, each.fp32_precision) for each in newer] if hasattr(cudnn, "conv") else []
    try:
        older = read()
    except RuntimeError:  # The caller uses the newer switches.
        older = off
    if older == off and all(precision in ("ieee", "none") for _, precision in before):
        yield
        return
    try:
        if older != off:
            write(off)
        for switch, _ in before:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, _ in before:
            switch.fp32_precision = "none"  # It follows its backend's switch again.
        if older != off:
            write(older)
        for switch, precision in before:
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision
