"""The type of a model: its inputs, outputs and parameters, and the sizes that it accepts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dltypes.core import bridge
from dltypes.core.clauses import Clause
from dltypes.core.ports import UNKNOWN_PORTS, Port, Ports, axis_symbol, map_specs
from dltypes.core.spec import TensorSpec, map_dims, with_symbols
from dltypes.symbolic.constraint import (
    Constraint,
    all_of,
    at_least,
    comparisons_in,
    conjuncts,
    simple_bound,
    substituted,
)
from dltypes.symbolic.dim import Dim, Expr, symbol, symbols_of

TRACED_MINIMUM = 2


@dataclass(frozen=True)
class Provenance:
    """What a reader learned about a model beyond its type. For dltypes' own use."""

    # What the file calls each symbol that had to be renamed.
    stored_names: Mapping[str, str] = field(default_factory=dict)
    # Parameters that share their memory with an earlier one, and ones that a caller may feed.
    tied: frozenset[str] = frozenset()
    overridable: frozenset[str] = frozenset()
    # Whether the signature was derived from the computation, not merely declared next to it.
    derived: bool = False
    # Whether that was by a tracer that takes every size to be at least TRACED_MINIMUM.
    skipped_small_sizes: bool = False
    # The arguments that are not tensors, with the values that they were fixed to.
    fixed: Mapping[str, str] = field(default_factory=dict)
    # Limits that the model enforces, in a form that dltypes cannot read.
    unread_limits: tuple[str, ...] = ()
    # What is wrong with each weights file that the model refers to.
    missing_weights: tuple[str, ...] = ()
    # Of a quantized checkpoint: its tensors as they are stored.
    stored: Ports = UNKNOWN_PORTS
    # Of a contract: whether its format has no way to tie or limit a dynamic axis.
    cannot_relate_dims: bool = False
    # Of jaxtyping's hints: a family such as `Float` asks for one of its dtypes, and not for all.
    is_loose: bool = False


@dataclass(frozen=True)
class Signature:
    """What a model takes and returns. A contract is a signature too.

    `constraints` are the limits on the symbols that the model enforces. `assumed` are limits that
    its exporter took for granted and nothing enforces: outside them it may or may not work.
    """

    inputs: Ports = UNKNOWN_PORTS
    outputs: Ports = UNKNOWN_PORTS
    parameters: Ports = UNKNOWN_PORTS
    constraints: tuple[Constraint, ...] = ()
    assumed: tuple[Constraint, ...] = ()
    format: str | None = None
    # Which of a file's several signatures this is, and the names of them all.
    name: str | None = None
    available: tuple[str, ...] = ()
    notes: tuple[str, ...] = field(default=(), compare=False)
    provenance: Provenance = field(default=Provenance(), compare=False, repr=False)
    # What a contract promises of the values, or what a model met when it was written.
    behaviour: tuple[Clause, ...] = ()

    @property
    def symbols(self) -> tuple[str, ...]:
        """The symbols of the inputs, in order of appearance."""
        return symbols_in(self.inputs)

    def to(self, framework: str) -> Any:
        """The inputs in a framework's own terms. Warns with `LossWarning` of what that drops."""
        return bridge.spec_adapter(framework).inputs_to_native(self, framework)

    def validate(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield each batch once it is found to fit the inputs and their limits."""
        return bridge.validated(self, batches)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `schemas/signature.schema.json` describes."""
        from dltypes.core.signature_json import to_dict

        return to_dict(self)


def symbols_in(ports: Ports) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for spec in ports.values() for name in spec.symbols))


def all_symbols(signature: Signature) -> tuple[str, ...]:
    sections = (signature.inputs, signature.outputs, signature.parameters)
    return tuple(dict.fromkeys(name for ports in sections for name in symbols_in(ports)))


def is_contract(signature: Signature) -> bool:
    return signature.format in ("contract", None)


def is_weights_only(signature: Signature) -> bool:
    return signature.format in ("safetensors", "gguf", "npz", "npy", "state-dict")


def limits_on_inputs(signature: Signature, constraints: Iterable[Constraint]) -> list[Constraint]:
    names = set(signature.symbols)
    return [part for part in conjuncts(constraints) if part.symbols <= names]


def input_domain(signature: Signature, *, with_assumed: bool = True) -> list[Constraint]:
    """The input sizes that the signature speaks of: from 1 up, unless a limit names 0."""
    limits = (*signature.constraints, *(signature.assumed if with_assumed else ()))
    stated = limits_on_inputs(signature, limits)
    lower_bounds = filter(None, map(simple_bound, comparisons_in(all_of(stated))))
    from_zero = {name for name, low, _ in lower_bounds if low is not None and low <= 0}
    dims = (dim for spec in signature.inputs.values() for dim in spec.shape or ())
    return [
        *(at_least(symbol(name), int(name not in from_zero)) for name in signature.symbols),
        *stated,
        *(at_least(dim, 0) for dim in dims if isinstance(dim, Expr) and not dim.symbol),
    ]


def worth_stating(constraints: Iterable[Constraint]) -> list[Constraint]:
    """Without `n >= 1`, which goes without saying."""
    return [part for part in conjuncts(constraints) if (simple_bound(part) or ())[1:] != (1, None)]


def substitute_symbols(signature: Signature, values: Mapping[str, Dim]) -> Signature:
    def rewrite(port: Port) -> TensorSpec:
        return with_symbols(port.spec, values)

    stored = signature.provenance.stored_names
    renamed = {str(values.get(name, name)): text for name, text in stored.items()}
    return replace(
        _with_stored_names(signature, renamed),
        inputs=map_specs(signature.inputs, rewrite),
        outputs=map_specs(signature.outputs, rewrite),
        parameters=map_specs(signature.parameters, rewrite),
        constraints=conjuncts(substituted(part, values) for part in signature.constraints),
        assumed=conjuncts(substituted(part, values) for part in signature.assumed),
    )


def _with_stored_names(signature: Signature, stored: Mapping[str, str]) -> Signature:
    return replace(signature, provenance=replace(signature.provenance, stored_names=stored))


def name_by_position(signature: Signature, stored: Mapping[str, str]) -> Signature:
    """Rename each symbol in `stored` after the first axis that it measures."""
    taken = set(all_symbols(signature)) - stored.keys()
    renames: dict[str, Dim] = {}
    for ports in (signature.inputs, signature.outputs):
        for name, (port, axis) in _first_places(ports).items():
            if name in stored and name not in renames:
                renames[name] = symbol(axis_symbol(port, axis, taken))
    return substitute_symbols(_with_stored_names(signature, stored), renames)


def name_anonymous_dims(signature: Signature) -> Signature:
    """Give every `?` of the inputs a symbol, so that a witness can give it a size."""
    taken = set(all_symbols(signature))
    stored = dict(signature.provenance.stored_names)

    def fresh(port: Port, axis: int) -> Expr:
        name = axis_symbol(port.name, axis, taken)
        stored[name] = "?"
        return symbol(name)

    def rewrite(port: Port) -> TensorSpec:
        if port.spec.shape is None:
            return port.spec
        axes = enumerate(port.spec.shape)
        return replace(port.spec, shape=tuple(fresh(port, i) if d is None else d for i, d in axes))

    inputs = map_specs(signature.inputs, rewrite)
    return replace(_with_stored_names(signature, stored), inputs=inputs)


def without_unused_names(signature: Signature) -> Signature:
    """Undo `name_anonymous_dims` for each symbol that no output or limit has come to use."""
    used = {*symbols_in(signature.outputs), *all_of(signature.constraints).symbols}
    stored = signature.provenance.stored_names
    unused = {name for name, text in stored.items() if text == "?"} - used

    def rewrite(port: Port) -> TensorSpec:
        return map_dims(port.spec, lambda dim: None if dim.symbol in unused else dim)

    kept = {name: text for name, text in stored.items() if name not in unused}
    return replace(_with_stored_names(signature, kept), inputs=map_specs(signature.inputs, rewrite))


def symbol_places(signature: Signature) -> dict[str, dict[str, Any]]:
    """For each input symbol, the axis that it measures and the file's own text for it."""
    stored = signature.provenance.stored_names
    return {
        name: {"input": port, "axis": axis, "text": stored.get(name, name)}
        for name, (port, axis) in _first_places(signature.inputs).items()
    }


def _first_places(ports: Ports) -> dict[str, tuple[str, int]]:
    """Where each symbol first stands alone, or else where it first appears."""
    alone: dict[str, tuple[str, int]] = {}
    anywhere: dict[str, tuple[str, int]] = {}
    for port, spec in ports.items():
        for axis, dim in enumerate(spec.shape or ()):
            for name in sorted(symbols_of(dim)):
                anywhere.setdefault(name, (port, axis))
                if str(dim) == name:
                    alone.setdefault(name, (port, axis))
    return anywhere | alone
