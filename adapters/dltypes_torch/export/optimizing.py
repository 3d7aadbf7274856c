"""onnxscript's optimizer, without those of its rewrites that change a result.

Its own takes a number within 1e-8 of 0 for 0, and so drops the epsilon of `norm + 1e-8`. It also
merges two clamps whose ranges do not meet, and forgets that a scatter to every row may add.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from dltypes.ir.builder import store

_ROUNDS, _SMALL = 2, 256
# Some depend on the order.
_SOUND_RULES = """dropout_zero dropout_inference two_reshapes_matmul_reshape
    one_reshape_matmul_reshape cast_constant_of_shape cast_constant_of_shape_without_value
    collapse_slice collapse_slice2 materialize_reshape_shape successive_relu no_op_cast no_op_expand
    flatten_to_reshape reshape_reshape slice_split no_op_transpose transpose_transpose
    unsqueeze_unsqueeze squeeze_reshape_1d no_op_dynamic_scatter_nd normalize_pad_format_conv
    fuse_pad_into_conv fuse_batchnorm_into_conv fuse_batchnorm_into_conv_transpose
    fuse_batchnorm_into_gemm remove_optional_bias_from_conv remove_optional_bias_from_conv_transpose
    remove_optional_bias_from_gemm""".split()
# op: the number that changes nothing, and the places where it may stand
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}


def optimize(model: ir.Model) -> None:
    passes.InlinePass()(model)
    passes.NameFixPass()(model)  # An older exporter may give a value the name of a weight.
    rewrite = rewriter.RewritePass([getattr(rules, f"{name}_rule") for name in _SOUND_RULES])
    for _ in range(_ROUNDS):
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
        _split_stacked_weights(model)
        _drop_neutral_operands(model)
        rewrite(model)
        passes.RemoveUnusedNodesPass()(model)
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def _should_fold(node: ir.Node) -> bool | None:
    """A tied weight is stored once, and not a second time transposed. None leaves it open."""
    weight = node.inputs[0] if node.op_type == "Transpose" else None
    if weight is None or weight.const_value is None or weight.const_value.size < _SMALL:
        return None
    return None if all(user.op_type == "Transpose" for user in weight.consumers()) else False


def _split_stacked_weights(model: ir.Model) -> None:
    """Give each expert of a mixture a weight of its own, which a runtime can pack or quantize."""
    graph = model.graph
    for stack in list(graph.initializers.values()):
        users, tensor = stack.consumers(), stack.const_value
        if tensor is None or len(tensor.shape) != 3 or len(users) != tensor.shape[0]:
            continue
        rows = [_row_taken(user, stack) for user in users]
        if set(rows) == set(range(len(users))):
            for user, row in zip(users, rows, strict=True):
                graph.register_initializer(
                    own := store(ir.Value(name=f"{stack.name}.{row}"), tensor.numpy()[row])
                )
                user.op_type = "Identity"
                user.attributes.clear()
                user.replace_input_with(0, own)
                user.resize_inputs(1)


def _row_taken(node: ir.Node, stack: ir.Value) -> int | None:
    if node.op_type != "Gather" or node.inputs[0] is not stack or node.attributes.get_int("axis"):
        return None
    index = None if node.inputs[1] is None else ir.convenience.get_const_tensor(node.inputs[1])
    return None if index is None or index.shape else int(index.numpy())


def _drop_neutral_operands(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        number, places = _NEUTRAL.get(node.op_type, (0, ()))
        for place in places:
            if not node.domain and _is_exactly(node.inputs[place], number):
                node.op_type = "Identity"
                node.replace_input_with(0, node.inputs[1 - place])
                node.resize_inputs(1)
                break


def _is_exactly(value: Any, number: int) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and not tensor.shape and tensor.numpy().item() == number
