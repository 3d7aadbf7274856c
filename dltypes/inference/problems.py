"""Collect what is wrong at every size. A cause that many nodes repeat is one finding."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from dltypes.core.finding import Finding
from dltypes.formats.onnx import graph
from dltypes.inference.analysis import Site
from dltypes.inference.node import Node

_EXPORT_AGAIN = "export the model again; a tool that edited the graph may have broken it"


class Problems:
    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[Finding, set[object]]] = {}
        # Whether some node was left unchecked only because its inputs are not known.
        self.has_gaps = False

    def add(self, cause: Hashable, node: Node, code: str, message: str, hint: str) -> None:
        if cause not in self._found:
            self._found[cause] = node.site().finding(code, message, hint), set()
        self._found[cause][1].add((node.scope.caller or node).stored)

    def add_at(self, cause: Hashable, site: Site, code: str, message: str, hint: str) -> None:
        self._found.setdefault(cause, (site.finding(code, message, hint), set()))[1].add(site)

    def unchecked(self, node: Node, reason: str | None) -> None:
        if reason is None:
            message = "whether it runs depends on the inputs' values, and not on their sizes alone"
            self.add("values", node, "value-dependent", message, "test it on real data")
        elif reason:
            hint = "run the model at the smallest and largest sizes that you need"
            message = f"{node.op} is not checked: {reason}"
            self.add((node.op, reason.partition("`")[0]), node, "graph-unchecked", message, hint)
        else:
            self.has_gaps = True

    def invalid(self, node: Node, reason: str) -> None:
        message = f"{node.op} is not valid: {reason}"
        self.add((node.op, reason), node, "invalid-graph", message, _EXPORT_AGAIN)

    def missing_input(self, stored: graph.Node, name: str) -> None:
        site = Site(stored.label, stored.op, stored.source_line())
        message = f"it reads `{name}`, which nothing before it provides"
        self.add_at("input", site, "invalid-graph", message, _EXPORT_AGAIN)

    def missing_output(self, name: str) -> None:
        finding = Finding("invalid-graph", f"nothing produces the output `{name}`", _EXPORT_AGAIN)
        self._found.setdefault("output", (replace(finding, where=name), set()))

    def short_weight(self, name: str) -> None:
        message = f"the weight `{name}` has fewer bytes than its shape needs"
        finding = Finding("missing-weights", message, _EXPORT_AGAIN, name)
        self._found.setdefault("weight", (finding, set()))

    def findings(self) -> list[Finding]:
        return [
            replace(finding, message=f"{finding.message} (at {len(nodes):,} nodes)")
            if len(nodes) > 1
            else finding
            for finding, nodes in self._found.values()
        ]
