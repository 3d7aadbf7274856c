"""A function or a Flax module, as one function of its weights and its inputs."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dltypes.core.finding import Finding
from dltypes.core.ports import Path, require_inputs
from dltypes.errors import UsageError
from dltypes_jax.trees import dotted, jax_leaves

_Parameter = inspect.Parameter
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


@dataclass(frozen=True)
class Model:
    # It takes `params` and then the inputs, which `parameters` describes.
    function: Callable[..., Any]
    params: Any
    parameters: inspect.Signature
    findings: list[Finding] = field(default_factory=list)
    written: list[str] = field(default_factory=list)


def as_model(source: Any, params: Any) -> Model:
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
    if nnx and isinstance(source, nnx.Module):
        if params is not None:
            raise UsageError("an nnx module holds its own parameters", "leave out `params`")
        return _nnx_model(nnx, source)
    if not callable(source):
        raise UsageError(f"a {type(source).__name__} is not a model", "pass a function")
    if linen and isinstance(source, linen.Module):
        source = source.apply
    owner = getattr(source, "__self__", None)
    if linen and isinstance(owner, linen.Module) and source.__name__ == "apply":
        if params is None:
            raise UsageError("a linen module holds no parameters", "pass `params=model.init(...)`")
        return Model(source, params, _parameters_of(owner.__call__))
    parameters = _parameters_of(source)
    if params is None:
        return Model(lambda _, /, *args, **kwargs: source(*args, **kwargs), None, parameters)
    listed = list(parameters.parameters.values())
    if not listed:
        raise UsageError("the function takes no parameters", "leave out `params`")
    rest = listed if listed[0].kind is _Parameter.VAR_POSITIONAL else listed[1:]
    return Model(source, params, parameters.replace(parameters=rest))


def _nnx_model(nnx: Any, module: Any) -> Model:
    copy, findings = nnx.clone(module), []
    copy.eval()
    structure, state = nnx.split(copy)
    written: list[str] = []
    if structure != nnx.graphdef(module):
        message = "the module is in training mode, and was converted in eval mode"
        findings.append(Finding("eval-mode", message, "call .eval() on it first"))

    def function(values: Any, /, *args: Any, **kwargs: Any) -> Any:
        live = nnx.merge(structure, values, copy=True)
        before = dict(jax_leaves(nnx.to_pure_dict(nnx.state(live))))
        result = live(*args, **kwargs)
        after = dict(jax_leaves(nnx.to_pure_dict(nnx.state(live))))
        written[:] = [dotted(path) for path, x in before.items() if after.get(path) is not x]
        return result

    return Model(function, state, _parameters_of(module), findings, written)


def _parameters_of(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return _ANY_ARGUMENTS


def arguments(parameters: inspect.Signature, tree: Any) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(tree, dict):
        return tree, {}
    kinds = [parameter.kind for parameter in parameters.parameters.values()]
    # A wrapper such as `nnx.Sequential` has no name for what it passes on.
    if kinds[:1] == [_Parameter.VAR_POSITIONAL] and 1 in (len(kinds), len(tree)):
        return list(tree.values()), {}
    if _Parameter.VAR_KEYWORD in kinds:
        return [], tree
    require_inputs(tree, parameters.parameters)
    first = [
        n for n, p in parameters.parameters.items() if p.kind is p.POSITIONAL_ONLY and n in tree
    ]
    return [tree[name] for name in first], {k: v for k, v in tree.items() if k not in first}


def name_inputs(parameters: inspect.Signature, tree: Any, paths: list[Path]) -> dict[Path, Path]:
    """An input that was given by position gets the name of the function's parameter."""
    args, kwargs = arguments(parameters, tree)
    try:
        parameters.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(parameters.parameters)
        hint = "if its first argument is its weights, pass them as `params`"
        raise UsageError(f"`inputs` do not fit the arguments ({names}): {error}", hint) from None
    positional = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
    known: dict[str | int, str] = dict(
        enumerate(n for n, p in parameters.parameters.items() if p.kind in positional)
    )
    return {path: (known.get(path[0], path[0]), *path[1:]) for path in paths}
