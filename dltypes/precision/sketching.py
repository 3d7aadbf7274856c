"""A few values of each tensor, by which two nets can be compared layer by layer."""

from __future__ import annotations

from dltypes.core.dtype import DTYPES
from dltypes.errors import RunError
from dltypes.precision.net import FLOAT32, Net, Writer, add_output
from dltypes.precision.running import Runner
from dltypes.protocols import Array, Feeds

# How many values of a tensor stand for it, at least, when two nets are compared.
_SKETCH = 1024


def sketches(net: Net, feeds: Feeds) -> dict[str, tuple[int, Array]]:
    """The size and evenly spaced values of each float tensor of the main graph, if it runs."""
    names = net.floats([name for node in net.graph.node for name in node.output])
    outputs: dict[str, tuple[str, str]] = {}

    def extend(wide: Net, _: dict[str, str]) -> None:
        writer = Writer(wide)
        flat, zero, one, two, end, share = map(writer.integers, (-1, 0, 1, 2, 1 << 62, 2 * _SKETCH))
        for name in names:
            values = writer.add("Reshape", [name, flat])
            size = writer.add("Shape", [values])
            # An odd step does not stay in one channel.
            step = writer.add(
                "Add", [writer.add("Mul", [writer.add("Div", [size, share]), two]), one]
            )
            picked = writer.cast(writer.add("Slice", [values, zero, end, zero, step]), FLOAT32)
            outputs[name] = size, add_output(wide.graph, picked, [None])
            add_output(wide.graph, size, [1], DTYPES["int64"])
        wide.graph.node.extend(writer.nodes)

    try:
        found = Runner(net, extend)(feeds)
    except RunError:
        return {}
    return {name: (int(found[size][0]), found[values]) for name, (size, values) in outputs.items()}
