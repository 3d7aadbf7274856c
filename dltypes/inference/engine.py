"""Infer a graph's dtypes and symbolic shapes, and what it requires of its inputs' sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dltypes.core.dtype import DTYPES
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.core.spec import TensorSpec, map_dims
from dltypes.formats.onnx import graph as onnx_graph
from dltypes.formats.onnx import schemas
from dltypes.formats.onnx.graph import Model
from dltypes.inference.analysis import Analysis, Case, Need, Site
from dltypes.inference.facts import Allowance, Facts
from dltypes.inference.problems import Problems
from dltypes.inference.values import Value
from dltypes.inference.walk import Scope, Walk
from dltypes.symbolic.constraint import Constraint, all_of
from dltypes.symbolic.dim import Dim, Expr

# Before this, elementwise ops broadcast by other rules.
_OLDEST_OPSET = 7
_FORKED_NODES = 300_000
_FLOAT64 = DTYPES["float64"]


def analyse(model: Model, signature: Signature, domain: Sequence[Constraint]) -> Analysis:
    """The signature has a symbol for every input dim, and `domain` says which sizes can come."""
    if finding := _check_versions(model):
        return Analysis(findings=(finding,))
    count = len(model.graph.nodes) + 1
    allowance, problems = Allowance(), Problems()
    allowance.forks = min(allowance.forks, _FORKED_NODES // count)
    allowance.nodes = (allowance.forks + 2) * count + _FORKED_NODES
    needs: dict[Need, None] = {}
    resolved: dict[object, bool] = {}
    recorded = limits_on_inputs(signature, signature.assumed)
    cases, is_random = [], False
    paths: list[list[tuple[Constraint, bool]]] = [[]]
    while paths:
        path = paths.pop()
        walk = Walk(model, Facts(signature.symbols, domain, allowance, path), problems, recorded)
        scope = Scope({n: _input(s, walk.facts) for n, s in signature.inputs.items()}, model.opsets)
        outputs = walk.run_graph(model.graph, scope)
        taken = walk.facts.path
        paths += [[*taken[:fork], (taken[fork][0], True)] for fork in range(len(path), len(taken))]
        needs |= dict.fromkeys(walk.needs)
        is_random |= walk.is_random
        if not walk.has_failed:
            cases.append(_case(walk, outputs, scope))
            _check_float64(walk, signature)
            for key, is_resolved in _resolutions(walk):
                resolved[key] = resolved.get(key, True) and is_resolved
    findings = problems.findings()
    if problems.has_gaps and all(f.code in ("value-dependent", "float64") for f in findings):
        message = "the rank of an input or of a result is not known, so some nodes are not checked"
        findings.append(Finding("graph-unchecked", message, "declare a shape for every input"))
    coverage = len(resolved), sum(resolved.values())
    return Analysis(tuple(needs), tuple(cases), tuple(findings), coverage, is_random)


def _check_versions(model: Model) -> Finding | None:
    versions: list[tuple[str, int, int, str | None]] = []
    versions.append(("IR version", model.ir_version, schemas.newest_ir_version(), None))
    for domain, newest in schemas.newest_opsets().items():
        versions.append((f"{domain} opset".strip(), model.opsets.get(domain, 0), newest, domain))
    for name, used, newest, which in versions:
        if used > newest:
            message = f"it uses {name} {used}, and the newest that dltypes knows is {newest}"
            if used <= _installed_version(which):
                return Finding("graph-unchecked", message, "upgrade dltypes")
            hint = "convert its source with `--opset N`; if ONNX has that one, upgrade dltypes"
            return Finding("too-new", message, hint)
    if model.opsets.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        message = f"graphs before opset {_OLDEST_OPSET} are not checked"
        return Finding("graph-unchecked", message, "upgrade it with `onnx.version_converter`")
    return None


def _installed_version(domain: str | None) -> int:
    try:
        import onnx
    except ImportError:
        return 0
    if domain is None:
        return int(onnx.IR_VERSION)
    return onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()


def _input(spec: TensorSpec, facts: Facts) -> Value:
    dims = None
    if spec.rank is not None:
        dims = tuple(dim for dim in spec.shape or () if isinstance(dim, int | Expr))
    if spec.sequence:
        # Its members may differ in any dim that is not fixed.
        shared = None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)
        length = facts.fresh("length", lost=False)
        return Value(spec.dtype, length=length, shared=shared, from_data=True)
    return Value(spec.dtype, dims, from_data=True)


def _case(walk: Walk, outputs: Sequence[Value], scope: Scope) -> Case:
    facts, graph = walk.facts, walk.model.graph
    named = {port.name: value for port, value in zip(graph.outputs, outputs, strict=True)}

    def final(dim: Dim) -> Dim | None:
        return None if facts.is_lost(dim := facts.simplified(dim)) else dim

    specs: dict[object, TensorSpec] = {}

    def spec(value: Value) -> TensorSpec:
        key = value.dtype, value.dims, value.length, value.shared
        return specs.get(key) or specs.setdefault(key, value.spec())

    return Case(
        all_of(facts.choices),
        facts.known,
        tuple(walk.ordinary),
        {name: map_dims(value.spec(), final) for name, value in named.items()},
        {name: spec(value) for name, value in scope.values.items() if value.producer},
        {name: _site(value.producer) for name, value in named.items() if value.producer},
        {name: x.items for name, x in scope.values.items() if x.items and x.is_index},
    )


def _site(stored: onnx_graph.Node, action: str = "") -> Site:
    return Site(stored.label, stored.op + action, stored.source_line())


def _resolutions(walk: Walk) -> Iterator[tuple[object, bool]]:
    facts = walk.facts
    for stored, values in walk.results.items():
        for index, value in enumerate(values):
            dims = value.dims if value.length is None else value.shared
            is_known = dims is not None and None not in dims
            lost = facts.lost and any(facts.is_lost(facts.current(d or 0)) for d in dims or ())
            yield (stored, index), (is_known or value.members is not None) and not lost


def _check_float64(walk: Walk, signature: Signature) -> None:
    interface = {spec.dtype for spec in (*signature.inputs.values(), *signature.outputs.values())}
    floats = [dtype for dtype in DTYPES.values() if dtype in interface and dtype.kind == "floating"]
    if not floats or _FLOAT64 in floats:
        return
    # Exporters compute scales from sizes in float64. Those cost nothing and are folded away.
    wide = [
        stored
        for stored, values in walk.results.items()
        if any(value.dtype is _FLOAT64 and value.from_data for value in values)
    ]
    if wide:
        message = f"it computes in float64, though its inputs and outputs are {floats[-1]}"
        hint = "look for a NumPy array or a `.double()`; some runtimes have no float64"
        for stored in wide:
            walk.problems.add_at("float64", _site(stored, " to float64"), "float64", message, hint)
