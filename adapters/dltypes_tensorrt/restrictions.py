"""The forms of supported ops that TensorRT refuses. Each rule yields what a node has of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from dltypes.inference.uses import Use

Rule = Callable[[Use], Iterator[str]]
RULES: dict[str, list[Rule]] = {}

_LARGEST_K = 3840
_RESIZE_COORDINATES = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
)
# op: the inputs whose values the builder has to know
_NEEDED_EARLY = {
    "CumSum": {1: "axis"},
    "Dropout": {2: "training_mode"},
    "OneHot": {1: "depth"},
    "STFT": {1: "frame_step", 2: "window"},
    **{op: {1: "axes"} for op in ("Squeeze", "Unsqueeze")},
    **{
        f"Reduce{kind}": {1: "axes"}
        for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
    },
}
# op: the attributes that have to keep their default
_DEFAULTS: dict[str, dict[str, object]] = {
    "Attention": {"qk_matmul_output_mode": 0, "softcap": 0},
    "BatchNormalization": {"training_mode": 0},
    "Constant": dict.fromkeys(("sparse_value", "value_string", "value_strings")),
    "LSTM": {"input_forget": 0, "layout": 0},
    "Resize": {"antialias": 0, "keep_aspect_ratio_policy": "stretch"},
    "ScatterND": {"reduction": "none"},
    "TopK": {"sorted": 1},
}
# op: the ranks that its first input may have
_RANKS = {
    "Attention": (4,),
    "AveragePool": (3, 4, 5),
    "DeformConv": (3, 4),
    "GridSample": (4,),
    "MaxPool": (3, 4, 5),
    "TensorScatter": (4,),
}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops:
            RULES.setdefault(op, []).append(function)
        return function

    return register


def broken_by(use: Use) -> list[str]:
    return [form for check in RULES.get(use.op, ()) for form in check(use)]


def _numbers(use: Use, index: int) -> list[float]:
    """Those of the input's elements that are known."""
    value = use.input(index)
    known = (value.items or value.extremes or ()) if value else ()
    return [item for item in known if isinstance(item, int | float)]


@rule(*_NEEDED_EARLY)
def _needed_early(use: Use) -> Iterator[str]:
    for index, name in _NEEDED_EARLY[use.op].items():
        if (value := use.input(index)) and value.from_data:
            yield f"`{name}` taken from an input's values"


@rule(*_DEFAULTS)
def _defaults(use: Use) -> Iterator[str]:
    for name, default in _DEFAULTS[use.op].items():
        if (given := use.attributes.get(name, default)) != default:
            yield f"`{name}`" if default is None else f"`{name}` = {given}"


@rule(*_RANKS)
def _ranks(use: Use) -> Iterator[str]:
    if (x := use.input(0)) and x.dims is not None and x.rank not in _RANKS[use.op]:
        yield f"an input of rank {x.rank}"


@rule("Attention", "BatchNormalization", "LayerNormalization", "MaxPool")
def _one_output(use: Use) -> Iterator[str]:
    if any(use.outputs[1:]):
        yield "more than one output"


@rule("Attention")
def _cache(use: Use) -> Iterator[str]:
    if any(use.inputs[4:]):
        yield "a cache or its lengths as inputs"


@rule("AveragePool", "LpPool", "MaxPool")
def _dilations(use: Use) -> Iterator[str]:
    if any(step != 1 for step in use.listed("dilations")):
        yield "`dilations`"


@rule("DeformConv")
def _even_pads(use: Use) -> Iterator[str]:
    pads = use.listed("pads")
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        yield "uneven `pads`"


@rule("DequantizeLinear", "QuantizeLinear")
def _symmetric(use: Use) -> Iterator[str]:
    if any(_numbers(use, 2)):
        yield "a zero point other than 0"


@rule("EyeLike")
def _static(use: Use) -> Iterator[str]:
    if (x := use.input(0)) and not all(isinstance(dim, int) for dim in x.dims or ()):
        yield "an input whose shape varies"


@rule("GRU", "LSTM", "RNN")
def _same_both_ways(use: Use) -> Iterator[str]:
    names = use.listed("activations")
    half = len(names) // 2
    if use.attributes.get("direction") == "bidirectional" and names[:half] != names[half:]:
        yield "other activations in each direction"


@rule("Resize")
def _coordinates(use: Use) -> Iterator[str]:
    mode = use.attribute("coordinate_transformation_mode", "half_pixel")
    if mode not in _RESIZE_COORDINATES:
        yield f"`coordinate_transformation_mode` = {mode}"


@rule("TopK")
def _small_k(use: Use) -> Iterator[str]:
    if max([use.attribute("k", 0), *_numbers(use, 1)]) > _LARGEST_K:
        yield f"`k` above {_LARGEST_K}"
