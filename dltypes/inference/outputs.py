"""Hold a graph's declared outputs to the inferred ones."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dltypes.core.finding import Finding
from dltypes.core.ports import Port, Ports, map_specs
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.core.spec import Axis, TensorSpec
from dltypes.inference.analysis import Case
from dltypes.inference.limits import at_sizes
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import equal
from dltypes.symbolic.dim import Dim, Expr, substitute, symbol, symbols_of
from dltypes.symbolic.solve import prove, smallest_sizes

_FIX = "`dltypes convert` to another ONNX file writes the inferred types"
# The TorchScript exporter makes up such names, and gives one of them to dims that differ.
_GENERATED = re.compile(r".+_dim_\d+")


def false_declarations(model: Signature, cases: Sequence[Case]) -> list[Finding]:
    """One finding for each false claim, however many outputs repeat it."""
    found: dict[object, tuple[Finding, set[str]]] = {}
    for case in cases:
        for claim, name, finding in _check_case(model, case):
            found.setdefault(claim, (finding, set()))[1].add(name)
    return [
        replace(finding, message=f"{finding.message} (in {len(names)} outputs)")
        if len(names) > 1
        else finding
        for finding, names in found.values()
    ]


def _check_case(model: Signature, case: Case) -> Iterator[tuple[object, str, Finding]]:
    def false(name: str, message: str, sizes: dict[str, int] | None) -> Finding:
        site = case.producers.get(name)
        finding = Finding("false-declaration", message, _FIX, name)
        if site:
            finding = replace(site.finding(finding.code, message, _FIX), where=name)
        return finding if sizes is None else at_sizes(finding, model, sizes)

    inputs = {name: symbol(name) for name in model.symbols}
    stored = model.provenance.stored_names
    pairs: list[tuple[str, int, Dim, Dim]] = []
    for name, declared in model.outputs.items():
        real = case.outputs[name]
        # A node's output was held to its declared dtype when it was made.
        is_retyped = name not in case.producers and declared.dtypes.isdisjoint(real.dtypes)
        if is_retyped or len({declared.rank, real.rank} - {None}) > 1:
            message = f"output `{name}` is declared as {declared}, but the graph gives {real}"
            yield (declared.rank, real.rank), name, false(name, message, smallest_sizes(case.known))
        elif not declared.sequence:
            for axis, dims in enumerate(zip(declared.shape or (), real.shape or (), strict=False)):
                text = stored.get(str(dims[0]), str(dims[0]))
                if _GENERATED.fullmatch(text) and str(dims[0]) not in inputs:
                    continue
                if isinstance(dims[0], int | Expr) and isinstance(dims[1], int | Expr):
                    pairs.append((name, axis, dims[0], dims[1]))
    meanings = bind(((want, have) for _, _, want, have in pairs), inputs)
    given = [*case.known, *case.ordinary, *limits_on_inputs(model, model.assumed)]
    for name, axis, want, have in pairs:
        claim = equal(substitute(want, meanings), have)
        answer = prove(claim, given)
        place = f"axis {axis} of output `{name}` is declared as `{want}`"
        if answer.status == "refuted" and claim.symbols <= inputs.keys():
            if not symbols_of(want) <= inputs.keys():
                place += f", which elsewhere is `{substitute(want, meanings)}`"
            message = f"{place}, but the graph gives `{have}`"
            yield (want, have), name, false(name, message, answer.witness)
        elif answer.status != "proved":
            code = "graph-unchecked" if claim.symbols <= inputs.keys() else "value-dependent"
            message = f"{place}, and the graph gives `{have}`, which could not be proved the same"
            yield code, name, Finding(code, message, "test it on real data", name)


def inferred_outputs(model: Signature, cases: Sequence[Case]) -> Ports:
    """What the graph gives in every case. Where inference lost track, the declaration."""
    inputs = set(model.symbols)

    def dim(declared: Axis, found: Sequence[Axis]) -> Axis:
        known = [d for d in found if isinstance(d, int | Expr) and symbols_of(d) <= inputs]
        if None in found:
            return declared
        if len(known) < len(found):  # Values decide it, so only a name of its own is true of it.
            return None if symbols_of(declared) <= inputs else declared
        for guess in dict.fromkeys([declared, *known]):
            if isinstance(guess, int | Expr) and symbols_of(guess) <= inputs:
                answers = (
                    prove(equal(guess, d), c.known) for d, c in zip(known, cases, strict=True)
                )
                if all(answer.status == "proved" for answer in answers):
                    return guess
        return None

    def rewrite(port: Port) -> TensorSpec:
        declared, found = port.spec, [case.outputs[port.name] for case in cases]
        if found[0].dtype:
            declared = replace(declared, dtypes=found[0].dtypes)
        ranks = {spec.rank for spec in found}
        if None in ranks or declared.sequence:
            return declared
        if (
            ranks != {declared.rank}
            and declared.quantization
            and declared.quantization.axis is not None
        ):
            declared = replace(declared, quantization=None)
        if len(ranks) > 1:
            return replace(declared, shape=None)
        stated = declared.shape if declared.rank in ranks else None
        columns = enumerate(zip(*(spec.shape or () for spec in found), strict=True))
        shape = tuple(dim(stated[axis] if stated else None, column) for axis, column in columns)
        return replace(declared, shape=shape)

    return map_specs(model.outputs, rewrite) if cases else model.outputs
