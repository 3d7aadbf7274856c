"""Which nodes must stay in float32."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from dltypes.core.dtype import DType
from dltypes.errors import UsageError
from dltypes.precision.constants import Extremes, peak_of
from dltypes.precision.narrowing import Ends
from dltypes.precision.net import (
    MEASURERS,
    MOVERS,
    Node,
    Wiring,
    nodes_of,
    op_of,
    shown,
    subgraphs_of,
)
from dltypes.precision.watching import Range, sum_of

# Values may be this many times larger or smaller than any that was seen. A mask does not vary.
MARGIN, _MASK_MARGIN = 4, 2

UNREACHED = "no sample reached it"

# node: why it stays in float32
Reasons = dict[str, str]


def asked_to_keep(wiring: Wiring, globs: Sequence[str]) -> Reasons:
    """A weight stands for the nodes that compute with it, and a node for those inside it."""
    reasons: Reasons = {}
    for glob in globs:
        tensors = [name for name in wiring.net.weights if _matches(name, glob)]
        nodes = [node for node in wiring.nodes if _matches(node.name, glob)]
        for name in tensors:
            readers = wiring.readers[name]
            nodes += readers
            # No input's value has come in yet, so this is still the weight.
            made = (out for node in readers if op_of(node) in MOVERS for out in node.output)
            tensors += [out for out in made if out not in wiring.from_values and out not in tensors]
        inner = (each for node in nodes for g in subgraphs_of(node) for each in nodes_of(g))
        found = [node.name for node in (*nodes, *inner)]
        if not found:
            raise UsageError(f"--keep {glob} matches no node and no weight", "correct it")
        reasons |= dict.fromkeys(found, f"--keep {glob}")
    return reasons


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def out_of_range(
    wiring: Wiring, ends: Ends, ranges: Mapping[str, Range], extremes: Extremes, dtype: DType
) -> Reasons:
    assert dtype.layout is not None
    net, largest, reasons = wiring.net, float(dtype.max or 0), Reasons()
    normal, least = 2.0**dtype.layout.min_exponent, 2.0**dtype.layout.subnormal_exponent

    def keep(name: str, reason: str) -> None:
        reasons.update(
            {leader: reason for leader in ends.leaders(name) if leader and leader not in reasons}
        )

    for name, end in ends.made.items():
        seen, total = ranges.get(name, Range()), ranges.get(sum_of(name), Range()).peak
        margin = _MASK_MARGIN if name in extremes.masked else MARGIN
        if not seen.is_seen:
            reasons |= {end.leader: UNREACHED} if end.leader else {}
        elif seen.peak * margin > largest:
            keep(name, f"`{shown(name)}` reaches {seen.peak:.3g}")
        elif 0 < seen.peak < normal * MARGIN:
            keep(name, f"`{shown(name)}` stays below {seen.peak:.3g}")
        elif total * MARGIN > largest and end.leader:
            reasons[end.leader] = f"its sum reaches {total:.3g}"
    for name in net.floats(list(net.weights)):
        peak = peak_of(net.weights[name])
        if peak > largest and name not in extremes.bounds:
            keep(name, f"`{name}` reaches {peak:.3g}")
        elif 0 < peak < 2 * least * MARGIN:
            # An epsilon is all that is left where its other operand is 0.
            for tensor in _with_copies(wiring, [name]):
                keep(tensor, f"`{name}` is only {peak:.3g}")
    return reasons


def _with_copies(wiring: Wiring, names: list[str]) -> list[str]:
    """With the results of the nodes that read them, and wherever those are moved."""
    found = [*names, *(out for name in names for n in wiring.readers[name] for out in n.output)]
    for name in found:
        found += [
            n.output[0]
            for n in wiring.readers[name]
            if op_of(n) in MOVERS and n.output[0] not in found
        ]
    return found


def counting(wiring: Wiring, ends: Ends, ranges: Mapping[str, Range]) -> Reasons:
    """Floats that stand for sizes or positions grow with inputs that no sample had."""
    net, counts = wiring.net, set[str]()

    def is_count(node: Node) -> bool:
        if (
            op_of(node) == "Cast"
            and (source := net.dtypes.get(node.input[0]))
            and source.kind == "integer"
        ):
            is_flag = (
                node.input[0] in wiring.from_values
                and ranges.get(node.output[0], Range()).peak <= 1
            )
            return (source.bits or 0) > 16 and not is_flag
        others = [name for name in net.floats(node.input) if name not in counts]
        is_plain = all(n not in wiring.from_values and not wiring.net.is_weight(n) for n in others)
        return op_of(node) == "Range" or (is_plain and not counts.isdisjoint(node.input))

    nodes = []
    for node in wiring.nodes:
        if is_count(node):
            nodes.append(node.name)
            counts.update(() if op_of(node) in ("Sin", "Cos") else net.floats(node.output))
    # So do the constants on their way to a size.
    exact = [name for name, readers in ends.read.items() if any(e.leader is None for e in readers)]
    exact += [n.input[0] for n in wiring.nodes if op_of(n) == "Cast" and not net.floats(n.output)]
    fixed = [name for name in net.floats(exact) if name not in wiring.from_values]
    nodes += [node.name for node in ancestors(wiring, fixed)]
    return dict.fromkeys(nodes, "it computes with sizes or positions")


def ancestors(
    wiring: Wiring, names: Collection[str], through_shapes: bool = False
) -> Iterator[Node]:
    """The nodes whose values flow into those tensors."""
    open_, seen = list(names), set(names)
    while open_:
        if node := wiring.producer.get(open_.pop()):
            yield node
            inputs = node.input if through_shapes or op_of(node) not in MEASURERS else ()
            open_ += [name for name in inputs if name not in seen]
            seen.update(inputs)
