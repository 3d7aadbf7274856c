"""Make a net's random nodes draw the same numbers on every run."""

from __future__ import annotations

import numpy as np

from dltypes.inference.walk import RANDOM_OPS
from dltypes.precision.net import Node, Writer, attribute, op_of

_NOISE_SIZE = 65_521
_NOISY = RANDOM_OPS - {"Multinomial"}


def fix_noise(node: Node, writer: Writer) -> bool:
    """Read the numbers from a table, so that two nets can be compared value by value."""
    op, net = op_of(node), writer.net
    if op not in _NOISY or node.output[0] not in net.dtypes:
        return False
    random = np.random.default_rng(list(node.name.encode()))
    if "Normal" in op:
        drawn = random.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), _NOISE_SIZE)
    else:
        drawn = random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _NOISE_SIZE)
    dtype = net.dtypes[node.input[0] if op == "Bernoulli" else node.output[0]]
    table = net.constant("noise", drawn.astype(dtype.to("numpy")))
    zero, one, size = (net.constant("count", np.array(n, np.int64)) for n in (0, 1, _NOISE_SIZE))
    shape = (
        writer.add("Shape", node.input)
        if node.input
        else writer.integers(*attribute(node, "shape"))
    )
    count = writer.add("ReduceProd", [shape], keepdims=0)
    places = writer.add("Mod", [writer.add("Range", [zero, count, one]), size])
    noise = writer.add("Reshape", [writer.add("Gather", [table, places]), shape])
    if op == "Bernoulli":
        noise = writer.add("Less", [noise, node.input[0]])
    writer.cast(noise, net.dtypes[node.output[0]], node.output[0])
    return True
