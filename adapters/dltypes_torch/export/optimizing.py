"""onnxscript's optimizer, without those of its rewrites that change a result.

Its own takes a number within 1e-8 of 0 for 0, and so drops the epsilon of `norm + 1e-8`. It also
merges two clamps whose ranges do not meet, and forgets that a scatter to every row may add.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from dltypes.ir.operands import drop_neutral_operands, split_stacked_weights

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


def optimize(model: ir.Model) -> None:
    passes.InlinePass()(model)
    passes.NameFixPass()(model)  # An older exporter may give a value the name of a weight.
    rewrite = rewriter.RewritePass([getattr(rules, f"{name}_rule") for name in _SOUND_RULES])
    for _ in range(_ROUNDS):
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
        split_stacked_weights(model)
        drop_neutral_operands(model)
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
