"""What makes a node invalid whatever its sizes: a part that is missing, a setting of the wrong
rank, or an attribute out of range. The rules may take these to be in order."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from dltypes.formats.onnx.schemas import CONTRIB, signature_of
from dltypes.inference.node import Node
from dltypes.inference.values import Value, size_of

# A word for each input, with `?` if a contrib op can do without it. The schemas say that of the
# standard ops. Other than `_` for any shape, the words are:
#   vector  rank 1                 list    rank 0 or 1
#   single  a scalar, or [1]       one     one element, at any rank
#   scalar  one element, and rank 0 if ONNX Runtime sees the rank when it loads the model
_STANDARD_INPUTS = {
    "AffineGrid CenterCropPad Reshape Split Squeeze Tile TopK": "_ vector",
    "BlackmanWindow HammingWindow HannWindow": "scalar",
    "Clip": "_ single single",
    "Col2Im": "_ vector vector",
    "ConvInteger": "_ _ single list",
    "CumProd CumSum Trilu": "_ single",
    "DFT Dropout": "_ scalar scalar",
    "MelWeightMatrix": "scalar scalar one one one",
    "OneHot": "_ single vector",
    "Pad": "_ vector _ vector",
    "QLinearConv": "_ single single _ list list single single",
    "Range": "single single single",
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""": "_ vector",
    "Slice": "_ vector vector vector vector",
    "STFT": "_ scalar vector scalar",
    "Unsqueeze": "_ list",
}
_CONTRIB_INPUTS = {
    "Attention": "_ _ vector? _? _? _? _?",
    "BiasGelu": "_ vector",
    "DynamicQuantizeLSTM": "_ _ _ _? _? _? _? _? _ _ _ _",
    "DynamicQuantizeMatMul": "_ _ _ _? _?",
    "EmbedLayerNormalization": "_ _? _ _ _? vector vector _? _?",
    "FastGelu": "_ vector?",
    "FusedConv": "_ _ _? _?",
    "FusedGemm": "_ _ _?",
    "FusedMatMul": "_ _",
    "GatherBlockQuantized": "_ _ _ _?",
    "Gelu QuickGelu": "_",
    "GroupQueryAttention": "_ _? _? _? _? _ single _? _? _? _? vector? _? _? _? _? _?",
    "MatMulBnb4": "_ _ _",
    "MatMulIntegerToFloat": "_ _ _ _ single? _? _?",
    "MatMulNBits": "_ _ _ _? vector? vector?",
    "MultiHeadAttention": "_ _? _? vector? _? _? _? _? _? _?",
    "QAttention": "_ _ vector single _ _? single? _? _?",
    "QGemm": "_ single single _ list list _? single? single?",
    "QLinearAdd QLinearMul": "_ scalar scalar? _ scalar scalar? scalar scalar?",
    "QLinearGlobalAveragePool": "_ single single single single",
    "QLinearLeakyRelu QLinearSigmoid": "_ single single? single single?",
    "QLinearSoftmax": "_ _ _? _ _",
    "RotaryEmbedding": "_ _ _ _",
    "SkipLayerNormalization": "_ _ vector vector? vector?",
    "SkipSimplifiedLayerNormalization": "_ _ vector vector?",
}
_REQUIRED_ATTRIBUTES = {
    "AveragePool LpPool MaxPool MaxUnpool": "kernel_shape",
    "BitCast Cast": "to",
    "BitShift": "direction",
    "Concat QLinearConcat": "axis",
    "DepthToSpace SpaceToDepth": "blocksize",
    "FusedGemm": "activation",
    "GroupQueryAttention": "num_heads kv_num_heads",
    "LRN": "size",
    "MatMulBnb4": "K N block_size quant_type",
    "MatMulNBits": "K N block_size",
    "MultiHeadAttention QAttention": "num_heads",
    "QLinearSoftmax": "opset",
    "TfIdfVectorizer": """max_gram_length max_skip_count min_gram_length mode ngram_counts
    ngram_indexes""",
}
_WINDOWED = """AveragePool Col2Im Conv ConvInteger ConvTranspose DeformConv FusedConv LpPool MaxPool
MaxUnpool QLinearConv"""
# For some ops and some of their attributes, the least and the greatest number that they may hold.
_RANGES = [
    (_WINDOWED, "dilations group kernel_shape offset_group strides", 1, None),
    (_WINDOWED, "output_padding pads", 0, None),
    ("CumProd CumSum", "exclusive reverse", 0, 1),
    ("DepthToSpace SpaceToDepth", "blocksize", 1, None),
    ("DynamicQuantizeLSTM GRU LSTM RNN", "hidden_size", 1, None),
    ("GatherND", "batch_dims", 0, None),
    ("GroupNormalization", "num_groups", 1, None),
    ("GroupQueryAttention MultiHeadAttention QAttention", "kv_num_heads num_heads", 1, None),
    ("GroupQueryAttention", "causal", 0, 1),
    ("LinearAttention", "kv_num_heads q_num_heads", 1, None),
    ("LpNormalization", "p", 1, 2),
    ("LRN", "size", 1, None),
    ("MatMulBnb4", "quant_type", 0, 1),
    ("MatMulBnb4 MatMulNBits", "K N block_size", 1, None),
    ("MaxPool", "storage_order", 0, 1),
    ("Mod", "fmod", 0, 1),
    ("NonMaxSuppression", "center_point_box", 0, 1),
    ("RoiAlign", "output_height output_width", 1, None),
    ("RoiAlign", "sampling_ratio", 0, None),
    ("RotaryEmbedding", "num_heads rotary_embedding_dim", 0, None),
    ("Split", "num_outputs", 1, None),
    ("TfIdfVectorizer", "max_gram_length min_gram_length", 1, None),
    ("TfIdfVectorizer", "max_skip_count ngram_counts ngram_indexes", 0, None),
]
# Their first inputs are optional, though later ones are not.
_LOOPS = ("Loop", "Scan")
_VARIADIC = frozenset("Concat Einsum Max Mean Min QLinearConcat Sum".split())


class Form(NamedTuple):
    """`kinds` and `needed` are by an input's place. `most` is None where the schema bounds it."""

    kinds: Mapping[int, str]
    needed: tuple[int, ...]
    most: int | None
    attributes: tuple[str, ...]
    ranges: Mapping[str, tuple[int, int | None]]


def _words(table: Mapping[str, str], op: str) -> list[str]:
    return next((words.split() for ops, words in table.items() if op in ops.split()), [])


@cache
def form_of(domain: str, op: str, opset: int) -> Form | None:
    if domain == CONTRIB:
        words = _words(_CONTRIB_INPUTS, op)
        needed = tuple(place for place, word in enumerate(words) if not word.endswith("?"))
    elif (domain, op) == ("", "SimplifiedLayerNormalization"):  # ONNX has no schema for it.
        words, needed = [], (0, 1)
    elif not domain and (signature := signature_of(domain, op, opset)):
        words = _words(_STANDARD_INPUTS, op)
        needed = () if op in _LOOPS else tuple(range(signature.min_inputs))
    else:
        return None
    kinds = {place: word.rstrip("?") for place, word in enumerate(words) if word[0] != "_"}
    ranges = {
        name: (low, high)
        for ops, names, low, high in _RANGES
        if op in ops.split()
        for name in names.split()
    }
    most = len(words) if domain and words else None
    return Form(kinds, needed, most, tuple(_words(_REQUIRED_ATTRIBUTES, op)), ranges)


def check_form(node: Node) -> None:
    if (form := form_of(node.stored.domain, node.op, node.opset)) is None:
        return
    inputs = node.inputs
    for place in form.needed:
        if place >= len(inputs) or inputs[place] is None:
            node.invalid(f"it lacks its input {place}")
    if node.op in _VARIADIC and None in inputs:
        node.invalid(f"it lacks its input {inputs.index(None)}")
    for name in form.attributes:
        if name not in node.attributes:
            node.invalid(f"it lacks the attribute `{name}`")
    for name, (low, high) in form.ranges.items():
        given = node.get(name, ())
        for number in given if isinstance(given, tuple) else (given,):
            if number < low or (high is not None and number > high):
                wanted = f"at least {low}" if high is None else f"{low} or {high}"
                node.invalid(f"`{name}` must be {wanted}, and it has {number}")
    if form.most is not None and len(inputs) > form.most:
        node.unchecked("it has more inputs than dltypes knows of")
    for place, kind in form.kinds.items():
        if place < len(inputs) and (value := inputs[place]) and value.dims is not None:
            _check_kind(node, place, value, kind)


def _check_kind(node: Node, place: int, value: Value, kind: str) -> None:
    if kind == "vector":
        if value.rank != 1:
            node.fail(f"its input {place} must have rank 1")
        return
    most = {"list": 1, "single": 1, "scalar": 0 if value.is_stored else value.rank}.get(
        kind, value.rank
    )
    if value.rank > most:
        node.fail(f"its input {place} must have rank {'0 or 1' if most else 0}")
    if kind != "list":
        node.match(size_of(value.shape), 1, f"its input {place} must be a single number")
