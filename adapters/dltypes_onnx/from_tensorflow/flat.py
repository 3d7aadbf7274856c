"""Run tf2onnx on a graph that has no functions and no variables."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from tf2onnx import optimizer
from tf2onnx.tfonnx import process_tf_graph

from dltypes.core.errors import RunError, excerpt, root_cause
from dltypes_onnx.from_tensorflow.refusals import for_dtype, for_op
from dltypes_onnx.untranslatable import Refusal

# The newest that tf2onnx writes.
OPSET = 18

_PLAIN_DTYPES = frozenset(
    "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool string "
    "complex64 complex128".split()
)
# Its other passes write shapes that hold only where no size is 0, or fold weights into copies.
_PASSES = {
    "transposes": optimizer.TransposeOptimizer,
    "duplicates": optimizer.MergeDuplicatedNodesOptimizer,
    "identities": optimizer.IdentityOptimizer,
}


def convert_flat(
    graph: Any, given: Sequence[str], wanted: Sequence[str], refusals: list[Refusal]
) -> ir.Graph | None:
    """With an output for each wanted tensor. None, with the reasons added, if it cannot be."""
    with graph.as_default():
        outputs = [tf.identity(graph.get_tensor_by_name(name), "taken") for name in wanted]
    stored, needed = graph.as_graph_def(add_shapes=True), _ancestors(outputs)
    nodes = [node for node in stored.node if node.name in needed]
    pruned = tf.compat.v1.GraphDef(node=nodes, versions=stored.versions)
    inputs = [name for name in given if name.partition(":")[0] in needed]
    count = len(refusals)
    for op in needed.values():
        odd = {x.dtype.name for x in (*op.inputs, *op.outputs)} - _PLAIN_DTYPES
        if op.type != "Placeholder" and op not in (x.op for x in outputs):
            refusals += [for_dtype(name, op.name) for name in odd]

    def convert() -> Any:
        with tf.Graph().as_default() as fresh:
            tf.import_graph_def(pruned, name="")
            names = [x.name for x in outputs]
            return process_tf_graph(
                fresh, continue_on_error=True, opset=OPSET, input_names=inputs, output_names=names
            )

    with _failures(needed, refusals):
        try:
            converted = convert()
            if len(refusals) > count:
                return None
            try:
                converted = optimizer.optimize_graph(converted, False, _PASSES)
            except Exception:  # It is left half changed.
                converted = convert()
            return ir.serde.deserialize_graph(converted.make_graph("flat"))
        except Exception as error:
            if len(refusals) > count:
                return None
            hint = "convert parts of the model to find the op, and write it with others"
            raise RunError(f"tf2onnx failed: {root_cause(error)}", hint) from error


def _ancestors(tensors: Sequence[Any]) -> dict[str, Any]:
    found, waiting = {}, [x.op for x in tensors]
    while waiting:
        if (op := waiting.pop()).name not in found:
            found[op.name] = op
            waiting += [x.op for x in op.inputs]
    return dict(reversed(found.items()))


@contextmanager
def _failures(ops: dict[str, Any], refusals: list[Refusal]) -> Iterator[None]:
    """tf2onnx only logs what it cannot convert, and leaves the node as it was."""

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not str(record.msg).startswith(("Tensorflow op", "Failed to convert node")):
                return
            name = str(next(iter(record.args or ())))
            error = record.exc_info and record.exc_info[1]
            why = root_cause(error).removeprefix("make_sure failure: ") if error else ""
            op = ops[name].type if name in ops else "an op"
            refusals.append(for_op(op, name, excerpt(why, 120)))

    logger = logging.getLogger("tf2onnx")
    before = logger.handlers, logger.propagate, logger.level, logging.root.manager.disable
    logger.handlers, logger.propagate = [Listener()], False
    logger.setLevel(logging.ERROR)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
        logging.disable(before[3])
