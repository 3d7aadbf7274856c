"""Run tf2onnx on a graph that has no functions and no variables."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from tf2onnx import handler, tf_utils, tfonnx
from tf2onnx.graph import Graph

from dltypes.errors import RunError, excerpt, root_cause
from dltypes.ir.untranslatable import Refusal
from dltypes_tensorflow.to_onnx.refusals import for_dtype, for_op

# The newest that tf2onnx writes.
OPSET = 18

_PLAIN_DTYPES = frozenset(
    "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool string "
    "complex64 complex128".split()
)
# tf2onnx's handlers that are right for every use that the rules leave to them.
HANDLED = frozenset(
    """Abs Acos Acosh Add AddN AddV2 All Any AsString Asin Asinh Atan Atanh BatchToSpaceND
    Cast Ceil Concat ConcatV2 Const Cos Cosh Cumsum DepthToSpace Div DynamicPartition
    Equal Erf Exp ExpandDims Floor Gather GatherNd GatherV2 GreaterEqual Identity IsFinite
    IsInf IsNan LeakyRelu LessEqual LogSoftmax LogicalAnd LogicalNot LogicalOr
    MatrixDeterminant Maximum Minimum Mul Neg NonMaxSuppressionV3 NonMaxSuppressionV4
    NonMaxSuppressionV5 NotEqual Pack Placeholder Pow RaggedGather RaggedRange
    RaggedTensorToSparse RaggedTensorToTensor Range RealDiv Reciprocal Relu Relu6
    ReverseSequence Rint Round Rsqrt Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus
    Softsign SpaceToBatchND SpaceToDepth SparseReshape Split SplitV Sqrt Square
    SquaredDifference Squeeze StridedSlice StringToNumber Sub Tan Tanh TensorScatterUpdate
    Tile Transpose TruncateDiv Unpack Where""".split()
)
# ONNX has these under the same names. tf2onnx would compute them in float32.
UNCHANGED = frozenset(["Greater", "Less", "Log"])


def convert_flat(
    graph: tf.Graph, given: Sequence[str], wanted: Sequence[str], refusals: list[Refusal]
) -> ir.Graph | None:
    """Convert what the wanted tensors need. If it cannot, add the reasons and return None."""
    with graph.as_default():
        outputs = [tf.identity(graph.get_tensor_by_name(name), "taken") for name in wanted]
    stored, needed = graph.as_graph_def(add_shapes=True), ancestors(outputs)
    nodes = [node for node in stored.node if node.name in needed]
    pruned = tf.compat.v1.GraphDef(node=nodes, versions=stored.versions)
    inputs = [name for name in given if name.partition(":")[0] in needed]
    count = len(refusals)
    for op in needed.values():
        odd = {x.dtype.name for x in (*op.inputs, *op.outputs)} - _PLAIN_DTYPES
        if op.type not in ("Placeholder", "Identity"):
            refusals += [for_dtype(name, op.name) for name in odd]
    with _failures(needed, refusals):
        try:
            converted = _mapped(pruned, inputs, [x.name for x in outputs])
            if len(refusals) > count:
                return None
            converted.update_proto()
            return ir.serde.deserialize_graph(converted.make_graph("flat"))
        except Exception as error:
            if len(refusals) > count:
                return None
            hint = "convert parts of the model to find the op, and write it with others"
            raise RunError(f"tf2onnx failed: {root_cause(error)}", hint) from error


def _mapped(stored: Any, inputs: list[str], outputs: list[str]) -> Graph:
    """Convert op by op. tf2onnx's rewriters and optimizers match too loosely, so none is run."""
    with tf.Graph().as_default() as fresh:
        tf.import_graph_def(stored, name="")
        constants, _ = tf_utils.compute_const_folding_using_tf(fresh, None, outputs)
        nodes, _, _, shapes, dtypes, _ = tf_utils.tensorflow_to_onnx(fresh, {})
    graph = Graph(nodes, shapes, dtypes, opset=OPSET, input_names=inputs, output_names=[])
    graph.outputs = outputs  # Given to the constructor, each would cost a pass over the graph.
    tfonnx.fold_constants_using_tf(graph, constants)
    graph.delete_unused_nodes(graph.outputs)
    graph.topological_sort(graph.get_nodes())
    known = handler.tf_op.create_mapping(OPSET, None)
    handlers = {op: known[op] for op in HANDLED}
    handlers |= {op: (lambda *_, **__: None, {}) for op in UNCHANGED}
    tfonnx.tensorflow_onnx_mapping(graph, handlers)
    return graph


def ancestors(tensors: Sequence[tf.Tensor]) -> dict[str, tf.Operation]:
    """Return the ops that the tensors come from, by name."""
    found, waiting = {}, [x.op for x in tensors]
    while waiting:
        if (op := waiting.pop()).name not in found:
            found[op.name] = op
            waiting += [x.op for x in op.inputs]
    return dict(reversed(found.items()))


@contextmanager
def _failures(ops: dict[str, tf.Operation], refusals: list[Refusal]) -> Iterator[None]:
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
