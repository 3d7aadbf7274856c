"""What inference learned about a graph, in terms that name no framework."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dltypes.core.finding import Finding
from dltypes.core.spec import TensorSpec
from dltypes.symbolic.constraint import Constraint

# Exporters write "to the end" as a bound this large. No dim is.
ENDLESS = 10**9


@dataclass(frozen=True)
class Site:
    """A node: its name, what it does to which tensors, and the line that it was exported from."""

    name: str
    action: str
    source: str | None = None

    def finding(self, code: str, message: str, hint: str) -> Finding:
        node = f"{self.name}: {self.action}"
        return Finding(code, message, hint, self.name, node=node, source=self.source)


@dataclass(frozen=True)
class Need:
    """A node runs exactly where this holds, among the input sizes that meet the earlier needs."""

    constraint: Constraint
    site: Site
    reason: str


@dataclass(frozen=True)
class Case:
    """The input sizes for which the graph takes one path, such as one branch of an If.

    A symbol that is not an input's stands for a size that depends on values, or is not known.
    `known` holds at every size at which this case runs, and `ordinary` wherever each pooling
    window fits its input, as exporters assume.
    """

    condition: Constraint
    known: tuple[Constraint, ...]
    ordinary: tuple[Constraint, ...]
    outputs: Mapping[str, TensorSpec]
    tensors: Mapping[str, TensorSpec]
    producers: Mapping[str, Site]
    # Of the small integer tensors, such as shapes.
    elements: Mapping[str, tuple[object, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Analysis:
    """`cases` leaves out those that never run. `findings` are the ones that no size decides."""

    needs: tuple[Need, ...] = ()
    cases: tuple[Case, ...] = ()
    findings: tuple[Finding, ...] = ()
    # How many tensors the nodes make, and of how many every dim is known.
    coverage: tuple[int, int] | None = None
    is_random: bool = False
