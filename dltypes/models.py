"""The public functions on models. Each imports its machinery when it is first called."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dltypes import formats
from dltypes.annotations.tracing import with_hints
from dltypes.converting.request import Conversion, Request
from dltypes.core.declare import declare
from dltypes.core.finding import Report, merge
from dltypes.core.signature import Signature
from dltypes.errors import UsageError
from dltypes.inference.signatures import all_signatures, from_parts, tracing_from
from dltypes.protocols import registry
from dltypes.system import debug


def signature(
    model: Any = None,
    *,
    name: str | None = None,
    inputs: Any = None,
    outputs: Any = None,
    require: str | Iterable[str] = (),
    dynamic_shapes: Any = None,
) -> Signature:
    """The signature of a model file, a contract, a live model, a state dict or a typed function.

    `name` picks one of several. `inputs` holds specs or example tensors, by name or in order: a
    live model that needs tracing is traced with them, and any other takes its dim names from them.
    With no model, the signature is made of `inputs`, `outputs` and `require` alone.
    """
    if model is None:
        return from_parts(inputs, outputs, require, dynamic_shapes)
    if outputs is not None:
        raise UsageError("a model has its own outputs", "pass `outputs` only without a model")
    tracing = tracing_from(inputs, require, dynamic_shapes)
    if any(registry.owners(model, "models")):  # A plain function is not traced.
        tracing = with_hints(model, tracing)
    found = all_signatures(model, tracing)
    with formats.about(model):
        return declare(formats.pick(found, name), tracing.declared, tracing.require)


@debug.timing_steps()
def check(
    model: Any,
    *,
    against: Any = None,
    target: str | Iterable[str] | None = None,
    data: Any = None,
    dtype: Any = None,
    strict: bool = False,
    trust: bool = False,
) -> Report:
    """Check a model file or a live model, by itself or against a contract or an older model.

    `target` names one runtime or several that must take it, such as "tensorrt@10.16".
    With `data`, the model is run in its own arithmetic, or as it would be in `dtype`.
    With `strict`, a warning or an unproved clause also makes the report not `ok`. `trust` allows a
    file that could run code to be run, where a question can only be settled by running it.
    """
    from dltypes.checking.checker import Options, check_against, real_signatures
    from dltypes.checking.targets import target_names

    options = Options(data, dtype, trust, target_names(target))
    expected = None if against is None else real_signatures(against)
    return merge([check_against(model, expected, options)], strict=strict)


@debug.timing_steps()
def compare(
    a: Any,
    b: Any,
    *,
    inputs: Any = None,
    data: Any = None,
    max_error: float | None = None,
    min_cosine: float | None = None,
    trust: bool = False,
) -> Report:
    """Run two models on the same inputs, and name the first layer at which they part.

    Each is a file or a live model, and one may be a folder of saved inputs and outputs. `inputs`
    holds specs, which narrow the dims, and `data` holds real inputs. The report is not `ok` if an
    output differs beyond the tolerance, which `max_error` and `min_cosine` replace.
    """
    from dltypes.comparing.comparison import compare_models
    from dltypes.comparing.request import Request as Comparison

    tracing = tracing_from(inputs, (), None)
    return compare_models(Comparison(a, b, tracing, data, max_error, min_cosine, trust))


def convert_model(
    source: Any,
    destination: str | os.PathLike[str] | None = None,
    *,
    to: str | None = None,
    dtype: Any = None,
    device: str | None = None,
    data: Any = None,
    inputs: Any = None,
    require: str | Iterable[str] = (),
    dynamic_shapes: Any = None,
    params: Any = None,
    signature: str | None = None,
    max_error: float | None = None,
    min_cosine: float | None = None,
    keep: str | Iterable[str] = (),
    cast_io: bool = False,
    int32_inputs: bool = False,
    verify: bool = True,
    force: bool = False,
    trust: bool = False,
    task: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    opset: int | None = None,
    target: str | None = None,
    channels_last: str | Iterable[str] = (),
    unfreeze: bool = False,
) -> Conversion:
    """Convert a model of torch, JAX, TensorFlow or ONNX to another of them, or for a runtime.

    `inputs` holds specs, which name the dims, or example tensors; `require` narrows the sizes;
    `data` holds real inputs to compare on. Raises ConversionError, and writes nothing, if the
    result does not match the source. With `dtype`, as much as can be computes in that, within the
    budget of `min_cosine` and `max_error`. A Hugging Face model needs no `inputs`, and `task` picks
    its head. `kwargs` are a torch module's arguments that are no tensors. An ONNX file is
    written at `opset`, or for `target`, such as "onnxruntime-cpu@1.16". The inputs and outputs that
    `channels_last` names get that layout. `unfreeze` frees the fixed dims of an ONNX model that
    `inputs` names.
    """
    from dltypes.converting.conversion import convert
    from dltypes.converting.form_options import deployment_from, names_from
    from dltypes.converting.precision_options import narrowing_from

    tracing = tracing_from(inputs, require, dynamic_shapes)
    if not isinstance(kwargs, Mapping | None):
        raise UsageError("`kwargs` is not a dict", 'pass one such as {"use_cache": False}')
    tracing = replace(tracing, params=params, name=signature, task=task, kwargs=kwargs)
    narrowing = narrowing_from(dtype, min_cosine, max_error, keep, cast_io, int32_inputs)
    request = Request(
        source, destination, to, tracing, data, max_error, verify, force, trust, device, narrowing
    )
    names = names_from(channels_last)
    request = replace(request, opset=opset, deployment=deployment_from(target), channels_last=names)
    return convert(replace(request, unfreeze=bool(unfreeze)), load=True)
