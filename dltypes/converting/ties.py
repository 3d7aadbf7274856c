"""Dims that a graph needs to be equal become one symbol, as tracers need them to be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, limits_on_inputs, substitute_symbols
from dltypes.symbolic.constraint import Comparison, Constraint, Junction, conjuncts
from dltypes.symbolic.dim import Dim, split_linear


def tied(signature: Signature) -> tuple[Signature, list[Finding]]:
    """Where a broadcast lets two dims be equal or 1, they are taken to be equal."""
    findings = []
    while found := next(_solutions(signature), None):
        limit, chosen, values = found
        if limit is not chosen:
            message = f"the source needs only `{limit}`, and the result needs `{chosen}`"
            findings.append(Finding("hidden-tie", message, "give those dims one name with --input"))
        signature = substitute_symbols(signature, values)
    constraints = conjuncts(limits_on_inputs(signature, signature.constraints))
    return replace(signature, constraints=constraints), findings


def _solutions(signature: Signature) -> Iterator[tuple[Constraint, Constraint, dict[str, Dim]]]:
    for limit in limits_on_inputs(signature, signature.constraints):
        choices = limit.parts if isinstance(limit, Junction) else [limit]
        for part in choices:
            if not isinstance(part, Comparison) or part.relation != "==":
                continue
            if part is not limit and len(part.symbols) < 2:
                continue
            for name in (name for name in reversed(signature.symbols) if name in part.symbols):
                match split_linear(part.expr, name):
                    case (1 | -1 as factor, rest) if len(part.symbols) <= 2:
                        yield limit, part, {name: rest * -factor}
