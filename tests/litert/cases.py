"""A small file for each builtin op, in each of its forms. `CASES` has what writes it, by name."""

from itertools import product

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.litert.files import NONE, Constant, File, Input, Result, state

CASES = {}
R = Result
RANDOM = np.random.default_rng(0)


def x(*dims, **settings):
    """A negative dim is dynamic."""
    return Input(tuple((-dim,) if dim < 0 else dim for dim in dims), **settings)


def ids(*dims, high=3, low=0, dtype="int32"):
    return x(*dims, dtype=dtype, low=low, high=high)


def flags(*dims):
    return ids(*dims, high=2, dtype="bool")


def bytes_(*dims, dtype="int8"):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    zero = {"int8": -3, "uint8": 120, "int16": 0}[dtype]
    return x(*dims, dtype=dtype, scale=4 / (high - low), zero=zero, low=low, high=high)


def w(*sizes):
    return RANDOM.uniform(-1, 1, sizes).astype("f4")


def quantized(*sizes, axis=0, most=127, **settings):
    values = RANDOM.integers(-most, most + 1, sizes).astype("i1")
    scale = RANDOM.uniform(0.5, 1, sizes[axis]) / most
    return Constant(values, None if "blocks" in settings else scale, axis=axis, **settings)


def bias_for(weights, source):
    values = RANDOM.integers(-900, 900, len(weights.scale)).astype("i4")
    return Constant(values, weights.scale * source.scale)


def i32(number):
    return np.int32(number)


def graph(name):
    """The function gets the main graph and the file, and returns the outputs."""

    def register(build):
        def made():
            file = File()
            outputs = build(main := file.graph(), file)
            main.returns(*outputs if isinstance(outputs, list) else [outputs])
            return file

        count = sum(other.partition(" ")[0] == name for other in CASES)
        CASES[f"{name} {count}"] = made

    return register


def case(op, inputs, results, kind=None, **options):
    graph(op)(lambda main, _: main.op(op, inputs, results, kind, **options))


def conv(main, source, channels=3):
    """Its result is held channels-first."""
    inputs = [source, w(channels, 1, 1, 2), w(channels)]
    return main.op("CONV_2D", inputs, R(4), "Conv2D", strideW=1, strideH=1)


def after_conv(op, others, results, kind=None, at=0, **options):
    @graph(op)
    def _(main, file):
        inputs = [*others[:at], conv(main, x(-2, -4, -6, 2), 4), *others[at:]]
        return main.op(op, inputs, results, kind, **options)


for op in """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1
        ROUND SIGN SIN SQUARE TANH ZEROS_LIKE LOG_SOFTMAX""".split():
    case(op, [x(-2, 5, low=-8, high=8)], R(2))
for op in ("LOG", "RSQRT", "SQRT"):
    case(op, [x(-2, 5, low=0.1)], R(2))
for op in "ADD ATAN2 DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB".split():
    case(op, [x(-3, 4), x(-3, 4)] if op != "ATAN2" else [x(3, 4), x(3, 4)], R(2))
for op in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"):
    case(op, [ids(-3, 2, low=-9, high=9), [3, -4]], R(2, "int32"))
for op in "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL".split():
    case(op, [ids(-3, 4), ids(4)], R(2, "bool"))
for op in ("LOGICAL_AND", "LOGICAL_OR"):
    case(op, [flags(-3, 4), flags(4)], R(2, "bool"))
for code in range(1, 4):
    case("ADD", [x(-3, 4, low=-8, high=8), w(4)], R(2), "Add", fusedActivationFunction=code)
for dtype in ("int8", "uint8", "int16"):
    case("ADD", [bytes_(-3, 4, dtype=dtype)] * 2, R(2, dtype, 0.03), "Add", potScaleInt16=False)
    case("QUANTIZE", [x(-3, 4)], R(2, dtype, 0.01))
    case("DEQUANTIZE", [bytes_(-3, 4, dtype=dtype)], R(2))
case("QUANTIZE", [bytes_(-3, 4, dtype="int16")], R(2, "int32", 1e-5))
case("LOGICAL_NOT", [flags(-3)], R(1, "bool"))
case("POW", [x(-3, 4, low=0.1), w(4)], R(2))
case("RIGHT_SHIFT", [ids(-3, 4, low=-99, high=99), [0, 1, 3, 40]], R(2, "int32"))
case("LEAKY_RELU", [x(-3, 4)], R(2), "LeakyRelu", alpha=0.3)
case("GELU", [x(-3, 4)], R(2), "Gelu")
case("GELU", [x(-3, 4)], R(2), "Gelu", approximate=True)
case("PRELU", [x(-2, 3, 4), w(3, 1)], R(3))
case("ADD_N", [x(-3, 2)] * 3, R(2))
case("SELECT", [flags(3), x(3, -4), x(3, -4)], R(2))
case("SELECT_V2", [flags(4), x(-3, 4), w(1)], R(2))
case("CAST", [x(-3, 4, low=-9, high=9)], R(2, "int32"))
case("CAST", [bytes_(-3, 4, dtype="uint8")], R(2))
case("BITCAST", [ids(-3, low=-9)], R(1, "uint32"))
case("FAKE_QUANT", [x(-3, 9)], R(2), "FakeQuant", min=-1.3, max=0.9, numBits=4)
case("BUCKETIZE", [ids(-9)], R(1, "int32"), "Bucketize", boundaries=[0.0, 1.0, 1.5])
after_conv("MUL", [w(6, 1)], R(4))
after_conv("PRELU", [w(1, 1, 4)], R(4))
after_conv("ADD", [x(4)], R(4))

case("RESHAPE", [x(-2, -6), [-1, 4]], R(2))
case("RESHAPE", [x(-2, 6)], R(2), "Reshape", newShape=[3, 4])
case("SHAPE", [x(-2, -6)], R(1, "int64"), "Shape", outType=4)
after_conv("SHAPE", [], R(1, "int32"), "Shape", outType=2)
case("RANK", [x(-2, -6)], R(0, "int32"))
case("SQUEEZE", [x(-2, -1, 1)], R(2), "Squeeze", squeezeDims=[-2])
case("EXPAND_DIMS", [x(-2, 3), [-1]], R(3))
case("TRANSPOSE", [x(-2, 3, -4), [2, 0, 1]], R(3))
case("CONCATENATION", [x(-2, -3), x(-2, -4)], R(2), "Concatenation", axis=-1)
after_conv("CONCATENATION", [x(-2, -4, -6, 1)], R(4), "Concatenation", axis=3)
case("PACK", [x(-2, 3)] * 2, R(3), "Pack", valuesCount=2, axis=-1)
case("UNPACK", [x(-2, -3)], [R(1)] * 3, "Unpack", num=3, axis=1)
case("SPLIT", [i32(-1), x(2, -6)], [R(2)] * 3, "Split", numSplits=3)
after_conv("SPLIT", [i32(2)], [R(4)] * 2, "Split", at=1, numSplits=2)
case("SPLIT_V", [x(2, -6), [2, -1, 1], i32(1)], [R(2)] * 3, "SplitV", numSplits=3)
case("PAD", [x(-2, 3), [[1, 0], [2, 3]]], R(2))
case("PAD", [bytes_(-2, 3), [[1, 0], [2, 3]]], R(2, "int8", 4 / 255, -3))
after_conv("PADV2", [[[0, 0], [1, 0], [2, 3], [0, 1]], np.float32(7)], R(4))
for mode in (0, 1):
    case("MIRROR_PAD", [x(-3, -4), [[1, 0], [2, 3]]], R(2), "MirrorPad", mode=mode)
case("TILE", [x(-2, 3), [2, 3]], R(2))
case("FILL", [[2, 3], x()], R(2))
case("BROADCAST_TO", [x(-1, 3), [2, 4, 3]], R(3))
case("RANGE", [i32(7), i32(1), i32(-2)], R(1, "int32"))
case("REVERSE_V2", [x(-2, -3), [1]], R(2))
case("REVERSE_SEQUENCE", [x(2, -4, 3), [1, 3, 2]], R(3), "ReverseSequence", seqDim=1, batchDim=2)
case("DEPTH_TO_SPACE", [x(1, -2, 3, -8)], R(4), "DepthToSpace", blockSize=2)
case("SPACE_TO_DEPTH", [x(1, -4, 6, 3)], R(4), "SpaceToDepth", blockSize=2)
case("SPACE_TO_BATCH_ND", [x(-2, -5, 4, 2), [2, 3], [[1, 0], [1, 1]]], R(4))
case("BATCH_TO_SPACE_ND", [x(-12, -3, 2, 2), [2, 3], [[1, 0], [1, 1]]], R(4))
case("MATRIX_DIAG", [x(2, -3)], R(3))
case("MATRIX_SET_DIAG", [x(-2, 4, 3), w(2, 3)], R(3))
case("MATRIX_SET_DIAG", [x(2, 3, 4), w(2, 3)], R(3))
case("RANDOM_UNIFORM", [[2, 3]], R(2), "Random")
case("RANDOM_STANDARD_NORMAL", [[2, 3]], R(2), "Random")

case("SLICE", [x(-3, -5), [1, 2], [-1, 2]], R(2))
for begin, end, steps, rank, masks in [
    ([1, -3, 0], [3, -1, 9], [1, 1, 2], 3, {}),
    ([0, -1, 3], [0, 0, 0], [1, -2, -1], 3, {"beginMask": 1, "endMask": 3}),
    ([0, 0], [0, 0], [-1, 1], 3, {"beginMask": 3, "endMask": 3}),
    ([-1, 2], [0, 3], [1, 1], 1, {"shrinkAxisMask": 3}),
    (
        [1, 0, 0, -1],
        [2, 0, 0, 0],
        [1] * 4,
        2,
        {"ellipsisMask": 2, "newAxisMask": 4, "shrinkAxisMask": 9},
    ),
    ([0, 1], [0, 3], [1, 1], 4, {"newAxisMask": 1}),
]:
    case("STRIDED_SLICE", [x(3, 5, -4), begin, end, steps], R(rank), "StridedSlice", **masks)
case("DYNAMIC_UPDATE_SLICE", [x(-4, 5), x(-2, 3), ids(2, low=-1, high=5)], R(2))

case("GATHER", [x(-2, 3, 4), ids(-5, 2)], R(4), "Gather", axis=1)
case("GATHER", [x(-2, 4, 3, 2), ids(-2, 5)], R(4), "Gather", axis=2, batchDims=1)
case("GATHER_ND", [x(3, 4, -2), ids(-5, 2)], R(2))
case("SCATTER_ND", [ids(5, 1), x(5, 2), [3, 2]], R(2))
case("SPARSE_TO_DENSE", [[[0, 1], [2, 0]], [3, 2], x(2), np.float32(5)], R(2), "SparseToDense")
for table in (w(3, 4), quantized(3, 4), quantized(3, 4, most=7, dtype="int4")):
    case("EMBEDDING_LOOKUP", [ids(-5), table], R(2))
BLOCKS = {"most": 7, "dtype": "int4", "blocks": RANDOM.uniform(0.1, 0.2, (16, 2)).astype("f2")}
case("EMBEDDING_LOOKUP", [ids(-5, high=16), quantized(16, 64, **BLOCKS)], R(2))
case("SEGMENT_SUM", [x(-4, 2), [0, 0, 1, 1]], R(2))
for kind in ("MAX", "MIN", "PROD", "SUM"):
    case(f"UNSORTED_SEGMENT_{kind}", [x(5, -2), ids(5, low=-1), i32(4)], R(2))
for axis in (-1, 0, 1):
    inputs = [ids(-4, 2, low=-1, high=4), i32(3), np.float32(2), np.float32(-1)]
    case("ONE_HOT", inputs, R(3), "OneHot", axis=axis)
case("TOPK_V2", [ids(2, -6), i32(3)], [R(2, "int32")] * 2)
case("ARG_MAX", [ids(-2, -6), [1]], R(1, "int32"), "ArgMax", outputType=2)
case("ARG_MIN", [x(-2, -6), [0]], R(1, "int64"), "ArgMin", outputType=4)
case("WHERE", [flags(-3, 4)], R(2, "int64"))
case("UNIQUE", [ids(-9, high=5)], [R(1, "int32")] * 2, "Unique")
BOXES = [x(-9, 4, low=0), x(-9, low=0), i32(6), np.float32(0.1), np.float32(0.4)]
case("NON_MAX_SUPPRESSION_V4", BOXES, [R(1, "int32"), R(0, "int32")])
case("NON_MAX_SUPPRESSION_V5", [*BOXES, np.float32(0)], [R(1, "int32"), R(1), R(0, "int32")])

for padding, (stride, dilation, size) in product(
    (0, 1), [(1, 2, 2), (2, 1, 3), (2, 2, 3), (4, 1, 2)]
):
    window = {"padding": padding, "strideW": stride, "strideH": stride}
    spread = {**window, "dilationWFactor": dilation, "dilationHFactor": dilation}
    picture = x(2, -9, 8, 4)
    case("CONV_2D", [picture, w(6, size, size, 4 // dilation), w(6)], R(4), "Conv2D", **spread)
    inputs = [picture, w(1, size, size, 8), w(8)]
    case("DEPTHWISE_CONV_2D", inputs, R(4), "DepthwiseConv2D", depthMultiplier=2, **spread)
    for op in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")[:: 3 if dilation > 1 else 1]:
        case(op, [picture], R(4), "Pool2D", filterWidth=size, filterHeight=size + 1, **window)
    if dilation == 1:
        sizes = [-(-(side - padding * (size - 1)) // stride) for side in (9, 8)]
        inputs = [[2, 9, 8, 3], w(3, size, size, 4), x(2, -sizes[0], sizes[1], 4), w(3)]
        case("TRANSPOSE_CONV", inputs, R(4), "TransposeConv", **window)

        @graph("TRANSPOSE_CONV")
        def _(main, file, inputs=inputs, window=window):
            shape = main.op("SHAPE", [x(2, -9, 8, 3)], R(1, "int32"), "Shape", outType=2)
            return main.op("TRANSPOSE_CONV", [shape, *inputs[1:]], R(4), "TransposeConv", **window)


VOLUME = {"strideD": 2, "strideW": 1, "strideH": 2}
case("CONV_3D", [x(1, -5, 4, 3, 2), w(3, 2, 1, 2, 4), w(4)], R(5), "Conv3D", padding=1, **VOLUME)
SPREAD = [[1, 6, 4, 3, 4], w(3, 2, 1, 4, 2), x(1, 3, 2, 3, 2), w(4)]
case("CONV_3D_TRANSPOSE", SPREAD, R(5), "Conv3D", **VOLUME)
for op, kind, weights, options in [
    ("CONV_2D", "Conv2D", quantized(6, 3, 3, 4), {}),
    ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", quantized(1, 3, 3, 4, axis=3), {"depthMultiplier": 1}),
]:
    inputs = [source := bytes_(1, -5, 5, 4), weights, bias_for(weights, source)]
    case(op, inputs, R(4, "int8", 0.05, 7), kind, strideW=1, strideH=1, **options)
for aligned, centred in ((False, False), (True, False), (False, True)):
    options = {"alignCorners": aligned, "halfPixelCenters": centred}
    case("RESIZE_BILINEAR", [x(2, -3, 6, 2), [7, 4]], R(4), "ResizeBilinear", **options)
    for source, sizes in ((x(2, -3, 6, 2), [9, 4]), (x(-2, 3, 6, 2), [6, 24])):
        case("RESIZE_NEAREST_NEIGHBOR", [source, sizes], R(4), "ResizeNearestNeighbor", **options)

case("FULLY_CONNECTED", [x(-2, 3, 4), w(5, 6), w(5)], R(2), "FullyConnected")
case("FULLY_CONNECTED", [x(-2, 3, -4), w(5, 4), NONE], R(3), "FullyConnected", keepNumDims=True)
case("FULLY_CONNECTED", [x(-2, 64), quantized(16, 64), w(16)], R(2), "FullyConnected")
case("FULLY_CONNECTED", [x(2, 64), quantized(16, 64, **BLOCKS), w(16)], R(2), "FullyConnected")
ROWS = [source := bytes_(-2, 3, 16), weights := quantized(5, 16), bias_for(weights, source)]
case("FULLY_CONNECTED", ROWS, R(3, "int8", 0.05, 7), "FullyConnected", keepNumDims=True)
case("BATCH_MATMUL", [x(-2, -4, 3), x(5, -4)], R(3), "BatchMatMul", adjX=True, adjY=True)
case("SOFTMAX", [x(-2, 5)], R(2), "Softmax", beta=0.5)
case("L2_NORMALIZATION", [x(-2, 5)], R(2), "L2Norm")
LOCAL = {"radius": 1, "bias": 2.0, "alpha": 0.3, "beta": 0.6}
case("LOCAL_RESPONSE_NORMALIZATION", [x(1, -2, 2, 5)], R(4), "LocalResponseNormalization", **LOCAL)
for op in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"):
    case(op, [x(-2, 3, -4), [-1, 0, 2]], R(1), "Reducer")
for axes, keeps, rank in (
    ([1, 2], False, 2),
    ([3], True, 4),
    ([1], False, 3),
    ([0, 1, 2], False, 1),
):
    after_conv("MEAN", [axes], R(rank), "Reducer", keepDims=keeps)
for op in ("REDUCE_ALL", "REDUCE_ANY"):
    case(op, [flags(-6, 2), [1]], R(2, "bool"), "Reducer", keepDims=True)
case("CUMSUM", [x(-2, 4), i32(1)], R(2), "Cumsum", exclusive=True, reverse=True)

for op, lengths in (("REAL", [4, 8]), ("IMAG", [2, 4]), ("COMPLEX_ABS", [1, 8])):

    @graph(op)
    def _(main, file, op=op, lengths=lengths):
        spectrum = main.op("RFFT2D", [x(-2, 3, 6), lengths], R(3, "complex64"))
        return main.op(op, [main.op("RESHAPE", [spectrum, [-1]], R(1, "complex64"))], R(1))


@graph("BROADCAST_ARGS")
def _(main, file):
    shape = main.op("SHAPE", [x(-2, 1)], R(1, "int32"), "Shape", outType=2)
    return main.op("BROADCAST_ARGS", [shape, [5, 1, 3]], R(1, "int32"))


def lstm_weights(is_full):
    """A full one has peepholes and a projection. The other couples its input and forget gates."""
    width = 2 if is_full else 4
    gates = [[w(4, 3) for _ in range(4)], [w(4, width) for _ in range(4)]]
    gates += [[w(4) if is_full else NONE for _ in range(3)], [w(4) for _ in range(4)]]
    listed = [each if is_full or i else NONE for group in gates for i, each in enumerate(group)]
    return [*listed, *([w(2, 4), w(2)] if is_full else [NONE] * 2)], [state(2, width), state(2, 4)]


for is_full in (True, False):
    (weights, states), cell = lstm_weights(is_full), {"fusedActivationFunction": 4, "cellClip": 0.7}
    norms = [w(4) if is_full else NONE for _ in range(4)]
    case("LSTM", [x(2, 3), *weights, *states, *norms], R(2), "LSTM", **cell)
    sequence = x(-5, -2, 3) if is_full else x(-2, -5, 3)
    cell |= {"timeMajor": is_full, "projClip": 0.9}
    inputs = [sequence, *weights, *states, *norms]
    case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, R(3), "UnidirectionalSequenceLSTM", **cell)
    inputs = [sequence, *weights, *lstm_weights(is_full)[0], *states, *states, *[NONE] * 9]
    results, kind = [R(3)] * (1 if is_full else 2), "BidirectionalSequenceLSTM"
    case("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, results, kind, mergeOutputs=is_full, **cell)
CELL = [w(4, 3), w(4, 4), w(4), state(2, 4)]
case("RNN", [x(-2, 3), *CELL], R(2), "RNN", fusedActivationFunction=1)
case("UNIDIRECTIONAL_SEQUENCE_RNN", [x(-2, -5, 3), *CELL], R(3), "SequenceRNN")
case("SVDF", [x(-2, 3), w(4, 3), w(4, 5), w(2), state(2, 20)], R(2), "SVDF", rank=2)


def unary_graph(file, op):
    inner = file.graph()
    inner.returns(inner.op(op, [x(-2, 3)], R(2)))
    return inner.index


@graph("IF")
def _(main, file):
    branches = {"thenSubgraphIndex": unary_graph(file, "SIN")}
    branches["elseSubgraphIndex"] = unary_graph(file, "NEG")
    return main.op("IF", [flags(1), x(-2, 3)], R(2), "If", **branches)


@graph("STABLEHLO_COMPOSITE")
def _(main, file):
    options = {"name": "own.sine", "decompositionSubgraphIndex": unary_graph(file, "SIN")}
    options["compositeAttributes"] = list(flexbuffers.Dumps({}))
    return main.op("STABLEHLO_COMPOSITE", [x(-2, 3)], R(2), "StableHLOComposite", **options)


for stride in (1, 2):

    @graph("WHILE")
    def _(main, file, stride=stride):
        """It sums the rows of its input."""
        test, body, carried = file.graph(), file.graph(), [ids(), ids(), x(-4, 3), x(3)]
        step, count, *_ = map(test.tensor, carried)
        test.returns(test.op("LESS", [step, count], R(0, "bool")))
        step, count, rows, total = map(body.tensor, carried)
        total = body.op("ADD", [total, body.op("GATHER", [rows, step], R(1), "Gather")], R(1))
        body.returns(body.op("ADD", [step, i32(stride)], R(0, "int32")), count, rows, total)
        shape = main.op("SHAPE", [rows := main.tensor(x(-4, 3))], R(1, "int32"), "Shape", outType=2)
        inputs = [i32(0), main.op("GATHER", [shape, i32(0)], R(0, "int32"), "Gather"), rows, w(3)]
        results = [R(0, "int32"), R(0, "int32"), R(2), R(1)]
        graphs = {"condSubgraphIndex": test.index, "bodySubgraphIndex": body.index}
        return main.op("WHILE", inputs, results, "While", **graphs)[::3]


@graph("ASSIGN_VARIABLE")
def _(main, file):
    first = file.graph()
    handles = [
        g.op("VAR_HANDLE", [], R(0, "resource"), "VarHandle", sharedName="sum")
        for g in (first, main)
    ]
    first.op("ASSIGN_VARIABLE", [handles[0], w(3)], [])
    first.returns()
    main.op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=first.index)
    total = main.op("ADD", [main.op("READ_VARIABLE", [handles[1]], R(1, sizes=[3])), x(3)], R(1))
    main.op("ASSIGN_VARIABLE", [handles[1], total], [])
    return total


@graph("DENSIFY")
def _(main, file):
    """Of a 4 by 4 matrix in blocks of 2 by 2, three are stored."""
    sparse = main.stored.tensors[index := main.tensor(w(12))]
    sparse.shape, sparse.sparsity = [4, 4], schema.SparsityParametersT()
    levels = [schema.DimensionMetadataT(denseSize=2) for _ in range(4)]
    vector = schema.Int32VectorT
    levels[1] = schema.DimensionMetadataT(1, 0, 1, vector([0, 1, 3]), 1, vector([1, 0, 1]))
    vars(sparse.sparsity).update(traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=levels)
    return main.op("ADD", [main.op("DENSIFY", [index], R(2, sizes=[4, 4])), x(-1, 4)], R(2))
