"""Whether a module takes inputs of some type, found by calling it on zeros."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dltypes.core.ports import Ports, nest
from dltypes.core.translate import one_dtype
from dltypes.errors import root_cause
from dltypes.protocols import Tracing
from dltypes_torch.isolation import evaluating, own_random_state, quietly, restoring
from dltypes_torch.tracing import call_of, nested_path


@contextmanager
def trying(model: Any, tracing: Tracing) -> Iterator[Callable[[Ports], str | None]]:
    module = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    device = next((t.device for t in (*module.parameters(), *module.buffers())), "cpu")

    def refusal(inputs: Ports) -> str | None:
        def zeros(name: str) -> torch.Tensor:
            dtype = one_dtype(inputs[name], "tracing").to("torch")
            return torch.zeros(inputs[name].sizes, dtype=dtype, device=device)

        tree = nest((nested_path(port.path), zeros(port.name)) for port in inputs.entries)
        args, kwargs = call_of(module, tree, tracing)
        try:
            with restoring(module, parameters=False):
                module(*args, **kwargs)
        except Exception as error:
            return root_cause(error)
        return None

    with evaluating(module), torch.no_grad(), quietly(), own_random_state():
        yield refusal
