"""Give an exported graph its source's names and dims."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from dltypes.core.dtype_names import ONNX_CODES
from dltypes.core.finding import Finding
from dltypes.core.ports import Ports
from dltypes.core.signature import Signature
from dltypes.errors import RunError
from dltypes.symbolic.bind import bind
from dltypes.symbolic.dim import Dim, Expr, substitute
from dltypes.symbolic.expression import parse_exported_dim


def conform(model: ir.Model, signature: Signature) -> list[Finding]:
    graph = model.graph
    _check_interface("input", graph.inputs, signature.inputs)
    _check_interface("output", graph.outputs, signature.outputs)
    _separate_outputs(graph)
    _restore_dims(model, signature)
    findings = []
    names = list(signature.inputs)
    for name in signature.outputs:
        names.append(_unused(name, {*names, *(signature.outputs if name in names else ())}, "_out"))
        if names[-1] != name:
            message = f"output `{name}` is called `{names[-1]}`, because an input has its name"
            findings.append(Finding("renamed-output", message, "give it another key", name))
    _rename(model, dict(zip([*graph.inputs, *graph.outputs], names, strict=True)))
    return findings


def _check_interface(role: str, values: Sequence[ir.Value], ports: Ports) -> None:
    if len(values) != len(ports):
        raise RunError(f"the exporter gave {len(values)} {role}s, and the source has {len(ports)}")
    for value, (name, spec) in zip(values, ports.items(), strict=True):
        found = ONNX_CODES.get(value.dtype or 0)
        if found is not None and found not in spec.dtypes:
            raise RunError(
                f"the exporter turns {role} `{name}` from {spec.dtype_text} into {found}",
                "convert it inside the model, so that callers see the change; "
                "for a complex tensor, use torch.view_as_real and torch.view_as_complex",
            )


def _separate_outputs(graph: ir.Graph) -> None:
    """An output needs a value of its own, to carry a name of its own."""
    seen = set()
    for index, value in enumerate(graph.outputs):
        if value in seen or value.producer() is None:
            graph.append(copy := ir.node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[index] = copy.outputs[0]
        seen.add(value)


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def _restore_dims(model: ir.Model, signature: Signature) -> None:
    """The exporter's symbols (`s77`) become the signature's, throughout the graph."""
    interface = [
        *zip(model.graph.inputs, signature.inputs.values(), strict=True),
        *zip(model.graph.outputs, signature.outputs.values(), strict=True),
    ]
    meanings = bind(
        (exported, dim)
        for value, spec in interface
        for own, dim in zip(value.shape or (), spec.shape or (), strict=False)
        if isinstance(exported := _read(own), Expr) and isinstance(dim, int | Expr)
    )
    for value in dict.fromkeys(_values(model)):
        if value.shape is not None and value.shape.is_dynamic():
            value.shape = ir.Shape([_translated(dim, meanings) for dim in value.shape])
    # The interface is stated as the source has it; verification then holds the graph to that.
    for value, spec in interface:
        if spec.dtype and spec.rank is not None:
            value.dtype = ir.DataType(spec.dtype.to("onnx"))
            value.shape = ir.Shape(
                [d if isinstance(d, int | None) else str(d) for d in spec.shape or ()]
            )


def _read(dim: int | ir.SymbolicDim) -> Dim | None:
    return dim if isinstance(dim, int) else parse_exported_dim(str(dim.value))


def _translated(dim: int | ir.SymbolicDim, meanings: Mapping[str, Dim]) -> int | str | None:
    found = _read(dim)
    if not isinstance(found, Expr):
        return found
    if not found.symbols <= meanings.keys():
        return None
    result = substitute(found, meanings)
    return result if isinstance(result, int) else str(result)


def _rename(model: ir.Model, names: Mapping[ir.Value, str]) -> None:
    values = list(_values(model))
    wanted = set(names.values())
    taken = wanted | {value.name or "" for value in values}
    for value in values:
        if value not in names and value.name in wanted:
            value.name = _unused(value.name, taken, "_")
            taken.add(value.name)
    for value, name in names.items():
        value.name = name


def _unused(name: str, taken: set[str], suffix: str) -> str:
    while name in taken:
        name += suffix
    return name
