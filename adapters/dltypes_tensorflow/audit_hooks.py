"""Reports TensorFlow's ops to the audit. A `tf.function` runs eagerly meanwhile."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import CodeType, FrameType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops

from dltypes.promotion.calls import arguments, array_api_call, code_of, noting_defaults
from dltypes.promotion.ops import OPS
from dltypes.protocols import Array
from dltypes.protocols.audit import Call, Hook, Observer
from dltypes_tensorflow.defaults import READERS
from dltypes_tensorflow.dtypes import from_native
from dltypes_tensorflow.tensors import to_numpy

PACKAGES = ("tensorflow", "tf_keras")
PLUMBING = tuple(
    f"tensorflow.python.{name}"
    for name in """util.traceback_utils util.dispatch util.deprecation ops.weak_tensor_ops
    ops.tensor_math_operator_overrides ops.variables ops.array_ops.wrapped""".split()
)

# The functions whose name in `tf.math` is not the op's.
_FUNCTIONS = {
    "floor_divide": [tf.math.floordiv],
    "divide": [tf.math.divide, tf.math.truediv],
    "remainder": [tf.math.floormod],
    "where": [tf.where],
    "concat": [tf.concat, tf.stack],
    "matmul": [tf.matmul, tf.tensordot, tf.einsum],
    **{op: [getattr(tf, f"reduce_{op}")] for op in ("sum", "prod", "mean", "max", "min")},
    "var": [tf.math.reduce_variance],
    "std": [tf.math.reduce_std],
    "cumulative_sum": [tf.cumsum],
    "argsort": [tf.argsort],
    "asarray": [tf.constant, tf.convert_to_tensor],
    "full": [tf.fill],
    "arange": [tf.range],
    "zeros": [tf.zeros, tf.ones, tf.eye],
    "linspace": [tf.linspace],
    "bitwise_invert": [tf.Tensor.__invert__],
    "cast": [tf.cast],
}
_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "matmul": "matmul",
}
# A dtype that equals a parameter's default was not asked for.
_DEFAULTS = {"zeros": tf.float32, "argmax": tf.int64, "argmin": tf.int64, "count_nonzero": tf.int64}


def as_received(fn: Any, arguments: Any) -> Any:
    """A `tf.function` would have made tensors of NumPy's arrays, and to its input signature."""
    if not isinstance(fn, tf.types.experimental.PolymorphicFunction):
        return arguments
    (args, kwargs), specs = arguments, fn.input_signature or ()
    names = inspect.signature(fn.python_function).parameters
    by_name = dict(zip(names, specs, strict=False))
    return (
        tuple(map(_tensors, args, [*specs, *[None] * len(args)])),
        {name: _tensors(x, by_name.get(name)) for name, x in kwargs.items()},
    )


def _tensors(value: Any, spec: Any) -> Any:
    if isinstance(spec, tf.TensorSpec):
        with suppress(TypeError, ValueError):  # The function is about to refuse it.
            return tf.convert_to_tensor(value, dtype_hint=spec.dtype)
    return tf.nest.map_structure(
        lambda x: tf.constant(x) if isinstance(x, np.ndarray) else x, value
    )


def values(x: Any, result: Any) -> Array | None:
    is_dense = isinstance(x, tf.Tensor | tf.Variable)
    return to_numpy(x) if is_dense and not tf.is_symbolic_tensor(x) else None


@contextmanager
def reporting_to(observer: Observer) -> Iterator[Mapping[CodeType, Hook]]:
    named = {
        op: [getattr(tf.math, op)] for op in OPS if hasattr(tf.math, op) and OPS[op] != "layer"
    }
    hooks: dict[CodeType, Hook] = {
        code_of(function): partial(_function, op)
        for op, functions in (named | _FUNCTIONS).items()
        for function in functions
    }
    hooks[code_of(tf.Tensor.__add__)] = hooks[code_of(tf.Tensor.__radd__)] = _operator
    hooks[code_of(tf.Tensor.__eq__)] = partial(_function, "equal")
    hooks[code_of(tf.Tensor.__ne__)] = partial(_function, "not_equal")
    hooks[tf.Tensor.__lt__.__code__] = _ordering
    hooks[code_of(tf.GradientTape.__init__)] = _keep_tape
    hooks[code_of(tf.GradientTape.gradient)] = partial(_gradient, observer)
    # TensorFlow has no switch for one thread alone.
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*run_functions_eagerly")
            yield noting_defaults(hooks, observer, "tensorflow", READERS)
    finally:
        tf.config.run_functions_eagerly(was_eager)


def _mode() -> str:
    return "tensorflow-numpy" if ops.is_numpy_style_type_promotion() else "tensorflow"


def _function(op: str, frame: FrameType) -> Call:
    given, named = arguments(frame), dict(frame.f_locals)
    for key in ("dtype", "output_type"):
        if op in _DEFAULTS and named.get(key) is _DEFAULTS[op]:
            del named[key]
    call = array_api_call(_mode(), op, given, named)
    return (
        replace(call, operands=list(filter(tf.is_tensor, given))) if call.op == "matmul" else call
    )


def _operator(frame: FrameType) -> Call:
    local = frame.f_locals
    return array_api_call(_mode(), _OPERATORS[local["op_name"]], [local["x"], local["y"]], {})


def _ordering(frame: FrameType) -> Call:
    return array_api_call(_mode(), frame.f_locals["fn"].__name__, arguments(frame), {})


def _keep_tape(frame: FrameType) -> Callable[[Any], None]:
    """So that gradients can be taken again, at other scales."""
    tape = frame.f_locals["self"]
    return lambda _: setattr(tape, "_persistent", True)


def _gradient(observer: Observer, frame: FrameType) -> Callable[[Any], None] | None:
    tape, loss, sources, seed = arguments(frame)[:4]
    if seed is not None or not tf.is_tensor(loss):
        return None

    def gradients(scale: float) -> list[Array]:
        found = tape.gradient(loss, sources, tf.cast(tf.fill(tf.shape(loss), scale), loss.dtype))
        return [to_numpy(tf.convert_to_tensor(g)) for g in tf.nest.flatten(found) if g is not None]

    def finish(result: Any) -> None:
        if result is not None and (dtype := from_native(loss.dtype)):
            observer.backward(gradients, dtype, frame)

    return finish
