"""Where the caller gave no inputs, a live model is traced with those in its annotations."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dltypes.annotations import fitting, representatives
from dltypes.annotations.holdings import Holdings, holdings_of
from dltypes.annotations.signatures import AnnotatedCall, Inexpressible, annotated_call
from dltypes.core.matching import align
from dltypes.core.ports import Ports, map_specs
from dltypes.core.signature import Signature, name_anonymous_dims, substitute_symbols
from dltypes.core.sizes import sizes_from_shapes
from dltypes.core.spec import TensorSpec, with_symbols
from dltypes.errors import DLTypesError, UsageError, listing
from dltypes.protocols import Tracing, registry
from dltypes.system.worker import in_process

_PASS_INPUTS = "pass `inputs` or --input, which take the place of the annotations"


def with_hints(
    model: Any,
    tracing: Tracing,
    seen: Mapping[str, TensorSpec] | None = None,
    *,
    required: bool = False,
) -> Tracing:
    """`seen` has real inputs. If hints are `required`, those that cannot be used are an error."""
    framework = _framework(model) if tracing.declared is tracing.examples is None else None
    if framework is None:
        return tracing
    function, skipped = annotated_function(model), list(tracing.kwargs or ())
    if tracing.params is not None and function is model:
        skipped += list(inspect.signature(model).parameters)[:1]
    try:
        call = annotated_call(function, skipped)
    except DLTypesError as error:
        is_meant = hasattr(function, "__dltypes_checker__")
        if is_meant or (required and isinstance(error, Inexpressible)):
            raise
        return tracing  # Its hints are for some other tool.
    if call is None or (call.frameworks - {"numpy"} and framework not in call.frameworks):
        return tracing
    seen = seen or {}
    if call.is_loose and not required:
        unhinted = (seen.keys() & inspect.signature(function).parameters) - call.inputs.keys()
        if call.unannotated or unhinted:
            return tracing
    given = seen if call.is_loose else {}
    ports = (port for port in call.inputs.entries if not port.spec.optional or port.name in given)
    call = call._replace(inputs=Ports(ports))
    try:
        declared = _declared(call, model, framework, tracing, seen)
    except UsageError:
        if required:
            raise
        return tracing
    return replace(tracing, declared=declared, is_annotated=True)


def annotated_function(model: Any) -> Any:
    """The function whose hints say what the model takes."""
    linen = sys.modules.get("flax.linen")
    if linen and isinstance(owner := getattr(model, "__self__", None), linen.Module):
        model = owner if model.__name__ == "apply" else model
    model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    if inspect.isroutine(model) or hasattr(model, "__wrapped__"):
        return model
    methods = (getattr(model, name, None) for name in ("forward", "call", "__call__"))
    return next((method for method in methods if callable(method)), model)


def _framework(model: Any) -> str | None:
    if not callable(model):
        return None
    if owner := next(registry.owners(model, "sources"), None):
        return owner if registry.provides(owner, "trials") else None
    return "jax" if sys.modules.get("jax") else None  # Only JAX's models are plain functions.


def _declared(
    call: AnnotatedCall,
    model: Any,
    framework: str,
    tracing: Tracing,
    seen: Mapping[str, TensorSpec],
) -> Signature:
    hinted = call.inputs
    if not call.is_loose and all(s.dtype and s.rank is not None for s in hinted.values()):
        return Signature(hinted)
    for name, spec in hinted.items():
        if spec.shape is None and name not in seen:
            raise UsageError(f"the annotation of `{name}` does not give its dims", _PASS_INPUTS)
    held = holdings_of(model, tracing.params)
    typed = representatives.with_one_dtype(
        hinted, representatives.usual_dtypes(framework, held.weights), seen
    )
    # A model that maps itself over a batch may take one sample, and so no dims for `*batch`.
    ranked = (representatives.with_one_rank(typed, seen, count) for count in (1, 2, 0))
    choices = list({str(list(inputs.values())): inputs for inputs in ranked}.values())
    if not call.is_loose or call.unannotated:
        return Signature(choices[0], notes=tuple(_notes(call, choices[0])))
    causes = []
    with in_process, registry.adapter(framework).trials().trying(model, tracing) as refusal:
        for inputs in choices:
            if isinstance(fitted := _fitted(inputs, held, refusal, seen), Ports):
                return Signature(fitted, notes=tuple(_notes(call, fitted)))
            causes.append(fitted)
    specs = listing(f"{name} = {spec}" for name, spec in choices[0].items())
    message = f"the model ran at none of the sizes tried for {specs}: {causes[0]}"
    raise UsageError(message, _PASS_INPUTS)


def _fitted(
    inputs: Ports,
    held: Holdings,
    refusal: Callable[[Ports], str | None],
    seen: Mapping[str, TensorSpec],
) -> Ports | str:
    """With a number for each dim that the weights fix, or why the model first did not run."""
    named = name_anonymous_dims(Signature(inputs)).inputs
    shapes = {name: spec.sizes or () for name, spec in seen.items() if name in named}
    # A whole data set is more than one call should take.
    real = {n: size for n, size in sizes_from_shapes(named, shapes).items() if not _leads(n, named)}
    causes: list[str | None] = []

    def at(sizes: Mapping[str, int]) -> Ports:
        return map_specs(named, lambda port: with_symbols(port.spec, sizes))

    def runs(sizes: Mapping[str, int]) -> bool:
        causes.append(refusal(at(sizes)))
        return causes[-1] is None

    if (working := fitting.working_sizes(named, held, runs, real)) is None:
        return next(filter(None, causes), "they are too large to try")
    return at(fitting.fixed_sizes(named, held, runs, working))


def _leads(name: str, inputs: Ports) -> bool:
    return any(str(spec.shape[0]) == name for spec in inputs.values() if spec.shape)


def _notes(call: AnnotatedCall, inputs: Ports) -> Iterator[str]:
    for name, spec in inputs.items():
        hinted = call.inputs[name]
        stated = zip(hinted.shape or (), spec.shape or (), strict=False)
        is_same = hinted.rank == spec.rank and all(
            a == b or (a is None and not isinstance(b, int)) for a, b in stated
        )
        if not is_same or hinted.dtypes != spec.dtypes or name in call.broadcasting:
            whole = ", which does not broadcast" if name in call.broadcasting else ""
            yield f"`{name}` is annotated as {hinted}, and was traced as {spec}{whole}"


def as_contract(function: Any, annotated: Signature) -> Signature:
    """A function's hints, with the sizes that its model's weights give to the named dims."""
    model = getattr(function, "__self__", function)
    if not annotated.provenance.is_loose or annotated_function(model) != function:
        return annotated
    traced = with_hints(model, Tracing()).declared
    if traced is None:
        return annotated
    pairs = (
        align(annotated.inputs[name].shape, spec.shape) for name, spec in traced.inputs.items()
    )
    sizes = {
        str(dim): size
        for aligned in filter(None, pairs)
        for _, dim, size in aligned.dims
        if isinstance(size, int) and str(dim) in annotated.symbols
    }
    return substitute_symbols(annotated, sizes)
