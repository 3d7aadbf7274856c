"""Run a `.tflite` file in LiteRT. It can abort its process, so call this in a worker."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dltypes.errors import RunError, excerpt
from dltypes.protocols import Array, Feeds
from dltypes.system import packages

BUILTIN, REFERENCE = "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF"
# What LiteRT says of an op that it lacks.
_MISSING_OP = ("unresolved custom op", "Select TensorFlow op", "Didn't find op")
# Its Python interface fails in this way to return a tensor that has no elements.
_EMPTY_RESULT = "Invalid tensor size"


class Interpreter:
    """`name` is that of a signature, which calls `subgraph`. `kernels` names an op resolver."""

    def __init__(
        self, path: Path, name: str | None, subgraph: int = 0, kernels: str = "AUTO"
    ) -> None:
        packages.require(("ai_edge_litert",), "running a TFLite model")
        self._path, self._name, self._kernels = path, name, kernels
        self._subgraph = subgraph

    def refusal(self, is_static: bool) -> str | None:
        """Why it does not load. It is prepared with 1 for each dynamic dim, which may not fit."""
        interpreter = None
        try:
            interpreter = self._new()
            interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            if is_static or interpreter is None or any(text in str(error) for text in _MISSING_OP):
                return _cause(error)
        return None

    def run(self, feeds: Feeds, outputs: Iterable[str]) -> list[Array]:
        given = {name: np.asarray(x, order="C") for name, x in feeds.items()}
        try:
            # A new one has no state, and no stale shapes from a call that failed.
            interpreter = self._new()
            if self._name is None:
                results = _by_tensor_names(interpreter, given)
            else:
                results = _by_signature(interpreter, self._name, self._subgraph, given)
        except (RuntimeError, ValueError) as error:
            raise RunError(_cause(error)) from error
        return [results[name] for name in outputs]

    def _new(self) -> Any:
        from ai_edge_litert import interpreter as litert

        resolver = litert.OpResolverType[self._kernels]
        return litert.Interpreter(
            model_path=str(self._path), experimental_op_resolver_type=resolver
        )


def _by_tensor_names(interpreter: Any, feeds: Feeds) -> Feeds:
    inputs = {each["index"]: feeds[each["name"]] for each in interpreter.get_input_details()}
    for index, x in inputs.items():
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    for index, x in inputs.items():
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    return {each["name"]: _fetched(interpreter, each) for each in interpreter.get_output_details()}


def _by_signature(interpreter: Any, name: str, subgraph: int, feeds: Feeds) -> Feeds:
    runner = interpreter.get_signature_runner(name)
    try:
        return {name: np.array(x) for name, x in runner(**feeds).items()}
    except ValueError as error:
        if _EMPTY_RESULT not in str(error):
            raise
    results = runner.get_output_details().items()
    return {name: _fetched(interpreter, each, subgraph) for name, each in results}


def _fetched(interpreter: Any, details: Any, subgraph: int = 0) -> Array:
    if not details["shape"].all():
        return np.zeros(details["shape"], details["dtype"])
    return np.array(interpreter.get_tensor(details["index"], subgraph))


def _cause(error: Exception) -> str:
    return excerpt(" ".join(str(error).split()), 400)
