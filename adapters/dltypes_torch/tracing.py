"""Trace a live module with `torch.export`, from example tensors or from specs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dltypes.core.ports import nest, require_inputs
from dltypes.core.signature import Signature, input_domain, name_anonymous_dims
from dltypes.core.sizes import nearest_sizes, sizes_from_shapes
from dltypes.core.spec import with_symbols
from dltypes.core.translate import one_dtype, ranked_dims
from dltypes.errors import RunError, SpecError, UsageError, listing, root_cause
from dltypes.protocols import Tracing
from dltypes.symbolic.constraint import bounds
from dltypes_torch.isolation import (
    forgetting_attributes,
    quietly,
    restoring,
    without_fused_attention,
)
from dltypes_torch.recurrence import dynamic_recurrence
from dltypes_torch.tensors import from_numpy

# Example sizes are multiples of one of these. Strided nets need the first; short tables, the last.
_STEPS = (32, 4, 2)
_FROZEN = re.compile(
    r"You marked L\['(\w+)'\]\.size\(\)\[(\d+)\] as dynamic but your code specialized"
)


def trace(module: torch.nn.Module, tracing: Tracing) -> Any:
    device = next((t.device for t in (*module.parameters(), *module.buffers())), "cpu")
    if tracing.declared is not None:
        return _trace_from_specs(module, tracing.declared, tracing, device)
    examples = tracing.examples
    if examples is None and tracing.batch is not None:
        examples = nest(
            (tuple(name.split(".")), _as_module_takes(from_numpy(array, device), module))
            for name, array in tracing.batch.items()
        )
    if examples is None:
        raise UsageError(
            "a module has to be traced, and nothing says what it takes",
            'pass inputs={"x": "float32[batch, 4]"}, or example tensors',
        )
    examples = dict(examples) if isinstance(examples, Mapping) else examples
    examples = pytree.tree_map_only(np.ndarray, lambda array: from_numpy(array, device), examples)
    return _export(module, *call_of(module, examples, tracing), tracing.dynamic_shapes)


def _as_module_takes(tensor: torch.Tensor, module: torch.nn.Module) -> Any:
    """NumPy saves float64 unless it is told otherwise, and few modules compute in that."""
    weights = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    return tensor.to(next(weights, tensor.dtype)) if tensor.dtype == torch.float64 else tensor


def call_of(
    module: torch.nn.Module, examples: Any, tracing: Tracing
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters = inspect.signature(module.forward)
    kwargs: dict[str, Any] = {}
    if not isinstance(examples, dict):
        args = tuple(examples) if isinstance(examples, list | tuple) else (examples,)
    elif all(p.kind is p.VAR_POSITIONAL for p in parameters.parameters.values()):
        args = tuple(examples.values())
    else:
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.parameters.values()):
            require_inputs(examples, parameters.parameters)
        # In the order of the parameters, which the converted model's inputs then follow.
        args, kwargs = (
            (),
            {k: examples[k] for k in parameters.parameters if k in examples} | examples,
        )
    if twice := kwargs.keys() & (tracing.kwargs or {}):
        raise UsageError(f"{listing(twice)} is in both `inputs` and `kwargs`", "leave out one")
    kwargs |= tracing.kwargs or {}
    try:
        parameters.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"`inputs` do not fit forward{parameters}: {error}") from None
    return args, kwargs


def _export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> Any:
    # torch takes one tensor that is passed twice for one input, and ignores the other.
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> Any:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if repeated else tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, distinct, (args, kwargs))
    try:
        with (
            quietly(),
            dynamic_recurrence(),
            restoring(module, parameters=False),
            forgetting_attributes(module),
            without_fused_attention(),
        ):
            return torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
    except Exception as error:
        cause = root_cause(error)
        hint = "make it exportable with torch.export.export, or fix the dims that it cannot vary"
        if "not a known type" in cause:
            hint = (
                "return only tensors; for a transformers model, leave out `inputs` to get its "
                'cache as tensors, or pass kwargs={"use_cache": False}'
            )
        if frozen := _FROZEN.findall(str(error)):
            axes = listing(f"{name}.shape[{axis}]" for name, axis in dict.fromkeys(frozen))
            cause, hint = (
                f"its code works only for one size of {axes}",
                "give that size as a number",
            )
        raise RunError(f"torch.export cannot trace the module: {cause}", hint) from error


def _trace_from_specs(
    module: torch.nn.Module, declared: Signature, tracing: Tracing, device: Any
) -> Any:
    declared = name_anonymous_dims(declared)
    limits = [limit for limit in tracing.require if limit.symbols <= set(declared.symbols)]
    domain = [*input_domain(declared), *limits]
    fixed = {name: low for name, (low, high) in bounds(domain).items() if low and low == high}
    batch = {n: a.shape for n, a in (tracing.batch or {}).items() if n in declared.inputs}
    real = sizes_from_shapes(declared.inputs, batch)
    failure: RunError | None = None
    tried = []
    for step in _STEPS:
        wanted = {name: step * (index % 4 + 1) for index, name in enumerate(declared.symbols)}
        # An example size of 1 would fix the dim at 1.
        sizes = nearest_sizes(wanted | {n: size for n, size in real.items() if size > 1}, domain)
        if sizes is None:
            raise SpecError("no sizes were found that meet the limits")
        if sizes in tried:
            continue
        tried.append(sizes)
        examples, marks = [], torch.export.ShapesCollection()
        for port in declared.inputs.entries:
            dims = ranked_dims(with_symbols(port.spec, fixed), "tracing")
            dtype = one_dtype(port.spec, "tracing").to("torch")
            tensor = torch.empty(with_symbols(port.spec, sizes).sizes, dtype=dtype, device=device)
            dynamic = (axis for axis, dim in enumerate(dims) if not isinstance(dim, int))
            marks[tensor] = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
            examples.append((nested_path(port.path), tensor))
        tree = nest(examples)
        by_name = all(port.named for port in declared.inputs.entries)
        args, kwargs = call_of(module, tree if by_name else list(tree.values()), tracing)
        try:
            return _export(module, args, kwargs, marks)
        except RunError as error:
            failure = failure or error
    assert failure is not None
    raise failure


def nested_path(path: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """No parameter has a dot in its name, so `past.0` is the first item of `past`."""
    parts = (part for key in path for part in str(key).split("."))
    return tuple(int(part) if part.isdecimal() else part for part in parts)
