"""Which TensorFlow node each node of the ONNX graph is a part of."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from dltypes.protocols.proofs import Origin
from dltypes_tensorflow.to_onnx.programs import Site

_ADDITIONS = ("Add", "AddV2", "BiasAdd")


def origins_of(
    graph: ir.Graph, sites: Mapping[str, Site], by_site: Mapping[str, Origin]
) -> dict[str, Origin]:
    """A node that makes none of the source's tensors belongs to its first consumer."""
    found: dict[str, Origin] = {}
    for node in reversed(graph):
        own = (by_site.get(sites[str(v.name)].name) for v in node.outputs if v.name in sites)
        later = (found.get(str(each.name)) for each in node.successors())
        if (origin := next(filter(None, (*own, *later)), None)) is None:
            continue
        if node.op_type == "Conv" and origin.op in _ADDITIONS:  # Its bias was fused into it.
            origin = by_site.get(origin.operands[0].value or "", origin)
        held = ((x, sites.get(x.value or "")) for x in origin.operands)
        operands = [x._replace(order=site.order) if site else x for x, site in held]
        found[str(node.name)] = origin._replace(operands=operands)
    return found
