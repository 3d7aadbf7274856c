"""The builtin ops by number, and where each keeps its options."""

from __future__ import annotations

from typing import Any

from dltypes.formats.flatbuffer import Table

BUILTINS = tuple(
    """ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU
    RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH
    CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD
    UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN
    SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN
    EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN
    TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE
    POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND
    LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD
    RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V
    UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG
    QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4
    NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
    PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL
    COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS
    RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE
    RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC
    STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE
    STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION
    STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND
    STABLEHLO_COSINE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM
    STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT
    STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE
    STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD
    STABLEHLO_IOTA STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT
    STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR
    REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT STABLEHLO_CASE""".split()
)

# The fields in slot order, as `name:type=default`. A type is a code of `struct`, `s` for text, or
# a code in brackets for a list. It is `i` if it is left out.
_WINDOW = "padding:b stride_w stride_h"
_CELL = "activation:b cell_clip:f proj_clip:f"
_LAYOUTS = {
    "ADD DIV L2_NORMALIZATION MUL RNN SUB": "activation:b",
    "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D": f"{_WINDOW} filter_w filter_h activation:b",
    "BATCH_MATMUL": "adj_x:? adj_y:?",
    "BIDIRECTIONAL_SEQUENCE_LSTM": f"{_CELL} merge_outputs:? time_major:?=1",
    "BUCKETIZE": "boundaries:[f]",
    "CALL_ONCE": "init",
    "CONCATENATION": "axis activation:b",
    "CONV_2D": f"{_WINDOW} activation:b dilation_w=1 dilation_h=1",
    "CONV_3D CONV_3D_TRANSPOSE": (
        "padding:b stride_d stride_w stride_h activation:b dilation_d=1 dilation_w=1 dilation_h=1"
    ),
    "CUMSUM": "exclusive:? reverse:?",
    "DEPTHWISE_CONV_2D": f"{_WINDOW} depth_multiplier activation:b dilation_w=1 dilation_h=1",
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": "block_size",
    "FAKE_QUANT": "min:f max:f num_bits narrow_range:?",
    "FULLY_CONNECTED": "activation:b weights_format:b keep_num_dims:?",
    "GATHER": "axis batch_dims",
    "GELU": "approximate:?",
    "IF": "then otherwise",
    "LEAKY_RELU": "alpha:f",
    "LOCAL_RESPONSE_NORMALIZATION": "radius bias:f alpha:f beta:f",
    "LSTM": f"{_CELL} kernel_type:b",
    "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM": "keep_dims:?",
    "MIRROR_PAD": "is_symmetric:b",
    "ONE_HOT": "axis",
    "PACK UNPACK": "count axis",
    "RESHAPE": "new_shape:[i]",
    "RESIZE_BILINEAR": "_ _ align_corners:? half_pixel_centers:?",
    "RESIZE_NEAREST_NEIGHBOR": "align_corners:? half_pixel_centers:?",
    "REVERSE_SEQUENCE": "seq_dim batch_dim",
    "SOFTMAX": "beta:f",
    "SQUEEZE": "squeeze_dims:[i]",
    "STABLEHLO_COMPOSITE": "name:s decomposition",
    "STRIDED_SLICE": "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset:?",
    "SVDF": "rank activation:b",
    "TRANSPOSE_CONV": f"{_WINDOW} activation:b",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": f"{_CELL} time_major:? _ is_diagonal:?",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "time_major:? activation:b",
    "VAR_HANDLE": "container:s shared_name:s",
    "WHILE": "cond body",
}
_FIELDS = {op: layout.split() for ops, layout in _LAYOUTS.items() for op in ops.split()}


def read_options(op: str, table: Table | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for slot, field in enumerate(_FIELDS.get(op, ())):
        typed, _, default = field.partition("=")
        name, _, code = typed.partition(":")
        if code == "s":
            options[name] = table.text(slot) if table else ""
        elif code.startswith("["):
            options[name] = table.numbers(slot, code[1]) if table else []
        elif name != "_":
            usual = int(default or 0)
            options[name] = table.number(slot, code or "i", usual) if table else usual
    return options
