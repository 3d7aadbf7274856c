"""Find the nodes that must stay in float32, without trying the model in a narrower dtype."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from dltypes.errors import UsageError
from dltypes.ir.dtypes import dtype_of, floats
from dltypes.ir.nodes import nodes_of, op_of, subgraphs_of
from dltypes.precision.calibration import Range, sum_of
from dltypes.precision.casts import Converter
from dltypes.precision.graph import DATA_MOVEMENT, SHAPE_OPS, data_dependent, original_name, readers
from dltypes.precision.masks import HugeConstants, peak_of
from dltypes.precision.weights import constants_of, float_constants, is_weight

# Values may be this many times larger or smaller than the calibrated ones. A mask does not vary.
_MARGIN, _MASK_MARGIN = 4, 2

UNREACHED = "no sample reached it"

# node: why it stays in float32
BlockList = dict[str, str]


def kept_by_user(model: ir.Model, globs: Sequence[str]) -> BlockList:
    """A weight stands for the nodes that compute with it, and a node for those inside it."""
    blocked, from_data = BlockList(), data_dependent(model)
    for glob in globs:
        tensors = [x for x in constants_of(model) if _matches(str(x.name), glob)]
        nodes = [node for node in nodes_of(model.graph) if _matches(str(node.name), glob)]
        for x in tensors:
            nodes += readers(x)
            # No input's value has come in yet, so this is still the weight.
            moved = (y for node in readers(x) if op_of(node) in DATA_MOVEMENT for y in node.outputs)
            tensors += [y for y in moved if y not in from_data and y not in tensors]
        if not nodes:
            raise UsageError(f"--keep {glob} matches no node and no weight", "correct it")
        inner = (each for node in nodes for g in subgraphs_of(node) for each in nodes_of(g))
        blocked |= {str(node.name): f"--keep {glob}" for node in (*nodes, *inner)}
    return blocked


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def out_of_range(
    converter: Converter, ranges: Mapping[str, Range], huge: HugeConstants
) -> BlockList:
    """Block the nodes at each tensor that would overflow or underflow, or that never ran."""
    model, dtype = converter.model, converter.dtype
    assert dtype.layout is not None
    largest, blocked = float(dtype.max or 0), BlockList()
    normal, least = 2.0**dtype.layout.min_exponent, 2.0**dtype.layout.subnormal_exponent

    def block(x: ir.Value, reason: str) -> None:
        for owner in filter(None, converter.owners(x)):
            blocked.setdefault(owner, reason)

    for x, end in converter.made.items():
        observed, total = (ranges.get(key, Range()) for key in (str(x.name), sum_of(str(x.name))))
        margin = _MASK_MARGIN if x.name in huge.masked else _MARGIN
        if not observed.is_observed:
            blocked |= {end.owner: UNREACHED} if end.owner else {}
        elif observed.peak * margin > largest:
            block(x, f"`{original_name(x)}` reaches {observed.peak:.3g}")
        elif 0 < observed.peak < normal * _MARGIN:
            block(x, f"`{original_name(x)}` stays below {observed.peak:.3g}")
        elif total.peak * _MARGIN > largest and end.owner:
            blocked[end.owner] = f"its sum reaches {total.peak:.3g}"
    for x, array in float_constants(model).items():
        if (peak := peak_of(array)) > largest and x.name not in huge.bounds:
            block(x, f"`{x.name}` reaches {peak:.3g}")
        elif 0 < peak < 2 * least * _MARGIN:
            # An epsilon is all that is left where its other operand is 0.
            for y in _with_results(x):
                block(y, f"`{x.name}` is only {peak:.3g}")
    return blocked


def _with_results(constant: ir.Value) -> list[ir.Value]:
    """Return a constant, the results of the nodes that read it, and wherever those are moved."""
    found = [constant, *(y for node in readers(constant) for y in node.outputs)]
    for x in found:
        moved = (node.outputs[0] for node in readers(x) if op_of(node) in DATA_MOVEMENT)
        found += [y for y in moved if y not in found]
    return found


def index_arithmetic(converter: Converter, ranges: Mapping[str, Range]) -> BlockList:
    """Block floats that stand for sizes or positions, which grow with inputs that no sample had."""
    model = converter.model
    from_data, counts = data_dependent(model), set[ir.Value]()

    def is_count(node: ir.Node) -> bool:
        source = dtype_of(node.inputs[0]) if op_of(node) == "Cast" else None
        if source and source.kind == "integer":
            peak = ranges.get(str(node.outputs[0].name), Range()).peak
            is_flag = node.inputs[0] in from_data and peak <= 1
            return (source.bits or 0) > 16 and not is_flag
        others = [x for x in floats(node.inputs) if x not in counts]
        is_plain = not any(x in from_data or is_weight(x) for x in others)
        return op_of(node) == "Range" or (is_plain and not counts.isdisjoint(node.inputs))

    nodes = []
    for node in filter(is_count, nodes_of(model.graph)):
        nodes.append(node)
        counts.update(() if op_of(node) in ("Sin", "Cos") else floats(node.outputs))
    # So do the constants on their way to a size.
    exact = [
        x for x, reading in converter.read.items() if any(end.owner is None for end in reading)
    ]
    nodes += ancestors([x for x in (*exact, *cast_to_integers(model)) if x not in from_data])
    return {str(node.name): "it computes with sizes or positions" for node in nodes}


def cast_to_integers(model: ir.Model) -> list[ir.Value]:
    """Return the floats that a Cast turns into something else."""
    casts = (node for node in nodes_of(model.graph) if op_of(node) == "Cast")
    return floats(node.inputs[0] for node in casts if not floats(node.outputs))


def ancestors(values: Collection[ir.Value], through_shapes: bool = False) -> Iterator[ir.Node]:
    """Yield the nodes whose values flow into those tensors."""
    pending, visited = list(values), set(values)
    while pending:
        if node := pending.pop().producer():
            yield node
            if through_shapes or op_of(node) not in SHAPE_OPS:
                pending += [x for x in node.inputs if x and x not in visited]
                visited.update(filter(None, node.inputs))
