"""The table of rules, and how they read an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from dltypes.protocols import Array
from dltypes_tensorflow.to_onnx.refusals import Unsupported
from dltypes_tensorflow.to_onnx.region import known

Op: TypeAlias = tf.Operation
Tensor: TypeAlias = tf.Tensor
Rule = Callable[..., Any]
RULES: dict[str, list[Rule]] = {}


def rule(*ops: str, is_first: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:
            own = RULES.setdefault(op, [])
            own.insert(0 if is_first else len(own), function)
        return function

    return register


def again(op: Op, *inputs: Tensor, **changes: Any) -> list[Tensor]:
    """Repeat an op on other operands. The attributes that name their dtypes follow from them."""
    typed = {each.type_attr for each in op.op_def.input_arg}
    attributes = {key: value for key, value in op.node_def.attr.items() if key not in typed}
    attributes |= {key: tf.compat.v1.AttrValue(**value) for key, value in changes.items()}
    return list(op.graph.create_op(op.type, list(inputs), attrs=attributes).outputs)


def setting(op: Op, name: str, default: Any = None) -> Any:
    """Read an attribute that some versions of the op lack."""
    return op.get_attr(name) if name in op.node_def.attr else default


def fixed(x: Tensor, what: str) -> Array:
    if (values := known(x)) is None:
        raise Unsupported(f"its {what} is not a constant")
    return values
