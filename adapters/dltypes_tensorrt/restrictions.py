"""The forms of supported ops that TensorRT refuses, under the names that operators.txt has.

Each rule yields what a node has of them. `NAME:X` in the table gives the rule an input or an
attribute to look at.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from dltypes.formats.onnx.graph import Graph
from dltypes.inference.uses import Use
from dltypes.inference.values import Value
from dltypes.symbolic.constraint import FALSE
from dltypes.symbolic.dim import Dim

Rule = TypeVar("Rule", bound=Callable[..., Iterator[str]])
RULES: dict[str, Callable[..., Iterator[str]]] = {}

# The parser's source refuses these too, and no list says so.
UNLISTED = {"BatchNormalization": ("default:training_mode", "one-output")}
# TensorRT takes a node that breaks one of these, and computes something else.
IGNORED = ("no-seed",)

_LARGEST_K = 3840
_RESIZE_COORDINATES = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
)
# The place of each input that a list names. Any other is the second.
_PLACES = {
    **dict.fromkeys(("Q", "X", "past_cache"), 0),
    **dict.fromkeys(("V", "window", "training_mode"), 2),
    **dict.fromkeys(("attn_mask", "Pad.axes", "Slice.axes"), 3),
    "past_key": 4,
    "past_value": 5,
    "nonpad_kv_seqlen": 6,
}
_DEFAULTS = {
    **dict.fromkeys(("sparse_value", "value_string", "value_strings")),
    "keep_aspect_ratio_policy": "stretch",
    "reduction": "none",
    "sorted": 1,
}


def rule(name: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES[name] = function
        return function

    return register


def broken_by(use: Use, restrictions: Iterable[str]) -> list[str]:
    rules = (restriction.split(":") for restriction in restrictions)
    return list(dict.fromkeys(form for name, *rest in rules for form in RULES[name](use, *rest)))


def _input(use: Use, name: str) -> Value | None:
    return use.input(_PLACES.get(f"{use.op}.{name}", _PLACES.get(name, 1)))


def _dims(value: Value | None) -> Sequence[Dim]:
    return (value.dims if value else None) or ()


def _numbers(use: Use, index: int) -> list[float]:
    """Those of the input's elements that are known."""
    value = use.input(index)
    known = (value.items or value.extremes or ()) if value else ()
    return [item for item in known if isinstance(item, int | float)]


@rule("constant")
def _constant(use: Use, name: str) -> Iterator[str]:
    if (value := _input(use, name)) and value.from_data:
        yield f"`{name}` taken from an input's values"


@rule("initializer")
def _initializer(use: Use, name: str) -> Iterator[str]:
    yield from _constant(use, name)
    value = _input(use, name)
    if value and not value.from_data and value.producer and value.producer.op != "Constant":
        yield f"`{name}` that other nodes compute"


@rule("inference")
def _inference(use: Use) -> Iterator[str]:
    yield from _initializer(use, "training_mode")
    if (mode := use.input(2)) and not mode.from_data and mode.items not in (None, (FALSE,)):
        yield "`training_mode` on"


@rule("default")
def _default(use: Use, name: str) -> Iterator[str]:
    default = _DEFAULTS.get(name, 0)
    if (given := use.attributes.get(name, default)) != default:
        yield f"`{name}`" if default is None else f"`{name}` = {given}"


@rule("absent")
def _absent(use: Use, name: str) -> Iterator[str]:
    if _input(use, name):
        yield "a cache or its lengths as inputs"


def _ranked(value: Value | None, ranks: Sequence[int]) -> Iterator[str]:
    if value and value.dims is not None and value.rank not in ranks:
        yield f"an input of rank {value.rank}"


@rule("rank-4")
def _rank_4(use: Use, name: str) -> Iterator[str]:
    return _ranked(_input(use, name), (4,))


@rule("pool-rank")
def _pool_rank(use: Use) -> Iterator[str]:
    # The parser makes a 1D pool a 2D one.
    return _ranked(use.input(0), (3, 4, 5))


@rule("deform-rank")
def _deform_rank(use: Use) -> Iterator[str]:
    return _ranked(use.input(0), (3, 4))


@rule("one-output")
def _one_output(use: Use) -> Iterator[str]:
    if any(use.outputs[1:]):
        yield "more than one output"


@rule("dilations")
def _dilations(use: Use) -> Iterator[str]:
    if any(step != 1 for step in use.listed("dilations")):
        yield "`dilations`"


@rule("even-pads")
def _even_pads(use: Use) -> Iterator[str]:
    pads = use.listed("pads")
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        yield "uneven `pads`"


@rule("symmetric")
def _symmetric(use: Use) -> Iterator[str]:
    if any(_numbers(use, 2)):
        yield "a zero point other than 0"


def _terms(use: Use) -> list[str]:
    return use.attribute("equation", "").replace(" ", "").partition("->")[0].split(",")


@rule("plain-equation")
def _plain_equation(use: Use) -> Iterator[str]:
    if any("." in term for term in _terms(use)):
        yield "an ellipsis"
    elif any(len(set(term)) < len(term) for term in _terms(use)):
        yield "a diagonal"


@rule("equal-labels")
def _equal_labels(use: Use) -> Iterator[str]:
    sizes: dict[str, set[Dim]] = {}
    for term, value in zip(_terms(use), use.inputs, strict=False):
        for label, dim in zip("" if "." in term else term, _dims(value), strict=False):
            sizes.setdefault(label, set()).add(dim)
    if any(1 in dims and len(dims) > 1 for dims in sizes.values()):
        yield "inputs that broadcast"


@rule("static-input")
def _static_input(use: Use) -> Iterator[str]:
    if not all(isinstance(dim, int) for dim in _dims(use.input(0))):
        yield "an input whose shape varies"


@rule("static-axis")
def _static_axis(use: Use) -> Iterator[str]:
    dims, axis = _dims(use.input(0)), use.attribute("axis", -1 if use.opset >= 13 else 1)
    if -len(dims) <= axis < len(dims) and not isinstance(dims[axis], int):
        yield "an axis whose size varies"


@rule("same-activations")
def _same_activations(use: Use) -> Iterator[str]:
    names = use.listed("activations")
    half = len(names) // 2
    if use.attributes.get("direction") == "bidirectional" and names[:half] != names[half:]:
        yield "other activations in each direction"


@rule("no-seed")
def _no_seed(use: Use) -> Iterator[str]:
    if "seed" in use.attributes:
        yield "`seed`"


@rule("coordinates")
def _coordinates(use: Use) -> Iterator[str]:
    mode = use.attribute("coordinate_transformation_mode", "half_pixel")
    if mode not in _RESIZE_COORDINATES:
        yield f"`coordinate_transformation_mode` = {mode}"


@rule("all-axes")
def _all_axes(use: Use) -> Iterator[str]:
    axes, rank, scales = use.listed("axes"), len(_dims(use.input(0))), use.input(2)
    is_computed = scales and not use.fixed[2] and 0 not in _dims(scales)
    if is_computed and axes and rank and axes != tuple(range(rank)):
        yield "computed `scales` for some `axes`"


@rule("real")
def _real(use: Use) -> Iterator[str]:
    if len(dims := _dims(use.input(0))) == 3 and dims[-1] == 2:
        yield "a complex signal"


@rule("sequence-axis")
def _sequence_axis(use: Use) -> Iterator[str]:
    if (axis := use.attribute("axis", -2)) not in (-2, 2):
        yield f"`axis` = {axis}"


@rule("small-k")
def _small_k(use: Use) -> Iterator[str]:
    if max([use.attribute("k", 0), *_numbers(use, 1)]) > _LARGEST_K:
        yield f"`k` above {_LARGEST_K}"


def _ports(use: Use, attribute: str, side: str) -> list[Value | None]:
    """The values at a subgraph's inputs or outputs, as its nodes have them."""
    if not isinstance(graph := use.attributes.get(attribute), Graph):
        return []
    values: dict[str, Value | None] = {}
    for inner in filter(None, map(use.in_subgraphs.get, graph.nodes)):
        values |= zip(inner.stored.inputs, inner.inputs, strict=False)
        values |= zip(inner.stored.outputs, inner.outputs, strict=False)
    return [values.get(port.name) for port in getattr(graph, side)]


def _shapes(*sides: Sequence[Value | None]) -> Iterator[tuple[Sequence[Dim], Sequence[Dim]]]:
    for a, b in zip(*sides, strict=False):
        if a and b and a.dims is not None and b.dims is not None:
            yield a.dims, b.dims


def _branches(use: Use) -> Iterator[tuple[Sequence[Dim], Sequence[Dim]]]:
    return _shapes(*(_ports(use, name, "outputs") for name in ("then_branch", "else_branch")))


@rule("same-ranks")
def _same_ranks(use: Use) -> Iterator[str]:
    if any(len(a) != len(b) for a, b in _branches(use)):
        yield "branches whose results differ in rank"


@rule("broadcastable")
def _broadcastable(use: Use) -> Iterator[str]:
    pairs = (pair for a, b in _branches(use) for pair in zip(a[::-1], b[::-1], strict=False))
    if any(a != b and all(isinstance(d, int) and d != 1 for d in (a, b)) for a, b in pairs):
        yield "branches whose results do not broadcast"


@rule("own-names")
def _own_names(use: Use) -> Iterator[str]:
    graphs = [each for each in use.attributes.values() if isinstance(each, Graph)]
    names = [{port.name for port in graph.outputs} for graph in graphs]
    if len(names) == 2 and names[0] & names[1]:
        yield "one name for the results of both branches"


@rule("static-trips")
def _static_trips(use: Use) -> Iterator[str]:
    stacked = use.outputs[max(len(use.inputs) - 2, 0) :]
    if any(not isinstance(dim, int) for value in stacked for dim in _dims(value)[:1]):
        yield "a scan output whose length varies"


@rule("same-state")
def _same_state(use: Use) -> Iterator[str]:
    before, after = _ports(use, "body", "inputs")[2:], _ports(use, "body", "outputs")[1:]
    for a, b in _shapes(before, after):
        steps = (new - old for old, new in zip(a, b, strict=False))
        if len(a) != len(b) or any(isinstance(step, int) and step for step in steps):
            yield "a state whose shape changes"
