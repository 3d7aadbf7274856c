"""What is refused, what has no cases, and the sample that every test run takes."""

import numpy as np
import tensorflow as tf

# Ops that tf2onnx has a handler for, and that a conversion refuses.
REFUSED = frozenset(
    """CudnnRNN FIFOQueueV2 HashTableV2 IteratorGetNext IteratorV2 LookupTableFindV2
    LookupTableSizeV2 QueueDequeueManyV2 QueueDequeueUpToV2 QueueDequeueV2 RaggedTensorFromVariant
    RaggedTensorToVariant SampleDistortedBoundingBox SampleDistortedBoundingBoxV2 StringLower
    StringUpper TensorListResize""".split()
)
NOT_SWEPT = {
    "NoOp": "it has no result",
    "PlaceholderV2": "TensorFlow no longer makes it",
    "XlaCallModule": "the StableHLO translator has its own sweep",
}
# dtype: the ops with a use that is refused in it, or that ONNX Runtime has no kernel for.
REFUSED_DTYPES = {
    "bool": "AsString DepthToSpace SpaceToDepth",
    "float32": "AsString",
    "float64": """Acos Acosh Asin Asinh Atan Atan2 Atanh AvgPool Conv2D Conv2DBackpropInput
        Conv3D Cosh DepthwiseConv2dNative Erf MatrixDeterminant Sinh Tan""",
    "int16": "BatchToSpaceND DepthToSpace SpaceToBatchND SpaceToDepth",
    "int32": "Conv2D Conv2DBackpropInput",
    "int64": "BatchToSpaceND DepthToSpace SpaceToBatchND SpaceToDepth",
}

_ROWS, _IMAGE = tf.TensorSpec([None, 4]), tf.TensorSpec([1, 4, 4, 4])
_TEXT, _AXIS = tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.int32)
# The words of the refusal: a function, and the specs of its inputs.
REFUSED_USES = {
    "`StringLower`": (tf.strings.lower, _TEXT),
    "`Equal` .it compares strings": (lambda x: tf.equal(x, "1"), _TEXT),
    "`AsString` .ONNX spells only plain integers": (tf.as_string, _ROWS),
    "`Conv2D` .ONNX convolves only floats": (
        lambda x: tf.nn.conv2d(tf.cast(x, tf.int32), np.ones((2, 2, 4, 1), np.int32), 1, "SAME"),
        _IMAGE,
    ),
    "`MaxPool` .it pools over the batch or the channels": (
        lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
        _IMAGE,
    ),
    "`NonMaxSuppressionV5` .ONNX has no soft suppression": (
        lambda x: tf.image.non_max_suppression_with_scores(x, x[:, 0], 3, soft_nms_sigma=0.5),
        _ROWS,
    ),
    "`ReverseV2` .its .* is not a constant": (lambda x, at: tf.reverse(x, [at]), _ROWS, _AXIS),
}

# op: the number of its case, and a dtype.
SAMPLE = {
    "Atan2": (0, "float32"),
    "BiasAdd": (1, "float32"),
    "Bincount": (1, "float32"),
    "Conv2D": (7, "float32"),
    "Erfc": (0, "float32"),
    "FakeQuantWithMinMaxArgs": (0, "float32"),
    "FloorDiv": (0, "int32"),
    "Greater": (0, "int32"),
    "LeftShift": (0, "int32"),
    "Max": (0, "float32"),
    "Mul": (1, "float32"),
    "Pow": (1, "int32"),
    "ResizeArea": (0, "float32"),
    "SparseSegmentMean": (0, "float32"),
    "StridedSlice": (3, "float32"),
    "Sum": (0, "int32"),
    "TopKV2": (0, "int32"),
    "Unique": (0, "float32"),
    "keras.gelu": (0, "float32"),
}
