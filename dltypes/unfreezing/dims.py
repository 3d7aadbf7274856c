"""Which dims are to be freed, and the sizes at which the graph was exported."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dltypes.core.declare import declare
from dltypes.core.matching import align, match_ports
from dltypes.core.ports import Port, map_specs
from dltypes.core.signature import Signature, input_domain, name_anonymous_dims
from dltypes.core.sizes import nearest_sizes
from dltypes.core.spec import TensorSpec
from dltypes.errors import SpecError, listing
from dltypes.formats.onnx.graph import Graph
from dltypes.formats.onnx.tensor import Tensor
from dltypes.inference.proof import Proof
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import FALSE, Constraint, all_of, any_of, bounds, equal, unequal
from dltypes.symbolic.dim import Expr, substitute, symbol, symbols_of
from dltypes.symbolic.solve import prove

_BATCH, _BATCH_IF_FIRST = re.compile(r"(?i)batch"), re.compile(r"(?i)b|bs|bsz|n")
# For the dims that are dynamic already. No constant is likely to equal one.
_STAND_INS = (211, 223, 227, 229, 233, 239, 241, 251)
_MAX_SOLUTIONS = 32


@dataclass(frozen=True)
class FreedDims:
    """`signature` has the inputs that are wanted, and `traced` the old size of each symbol."""

    signature: Signature
    traced: Mapping[str, int]
    names: frozenset[str]
    # The one whose rows are independent, if there is one.
    batch: str | None = None

    @property
    def lengths(self) -> list[str]:
        """All but the batch. A side of a picture is a length too."""
        return [name for name in self.signature.symbols if name in self.names - {self.batch}]

    @property
    def capped(self) -> list[str]:
        """The lengths that the caller keeps from growing."""
        stated = bounds(self.signature.constraints)
        highs = ((name, stated.get(name, (0, None))[1]) for name in self.lengths)
        return [name for name, high in highs if high is not None and high <= self.traced[name]]


def declare_freely(
    stored: Signature, declared: Signature | None, require: Sequence[Constraint]
) -> tuple[Signature, dict[str, int]]:
    """As `declare`, but a name may replace a fixed size. Also gives those names' old sizes."""
    fixed: dict[tuple[str, int], tuple[Expr, int]] = {}
    for want, have in match_ports(declared.inputs, stored.inputs).pairs if declared else ():
        aligned = align(want.spec.shape, have.spec.shape)
        for axis, new, own in aligned.dims if aligned else ():
            if isinstance(new, Expr) and isinstance(own, int):
                fixed[have.name, axis] = new, own

    def opened(port: Port) -> TensorSpec:
        shape = port.spec.shape
        axes = (None if (port.name, i) in fixed else dim for i, dim in enumerate(shape or ()))
        return replace(port.spec, shape=shape and tuple(axes))

    relaxed = name_anonymous_dims(replace(stored, inputs=map_specs(stored.inputs, opened)))
    signature = declare(relaxed, declared, require)
    sizes = {name: size for name, size in bind(fixed.values()).items() if isinstance(size, int)}
    for (name, axis), (dim, size) in fixed.items():
        place = f"axis {axis} of `{name}` is declared as `{dim}`, and was exported at {size}"
        if unknown := dim.symbols - sizes.keys():
            message = f"{place}, which gives no size to {listing(sorted(unknown))}"
            raise SpecError(message, "give that axis a name of its own")
        if (found := substitute(dim, sizes)) != size:
            message = f"{place}, but the other axes make it {found}"
            raise SpecError(message, "give axes of different sizes different names")
    return signature, sizes


def frozen_symbols(proof: Proof) -> list[str]:
    """Those that the file declares dynamic, though its graph does not let them vary."""
    limits = (limit for limit in proof.limits if limit.finding.code == "frozen-dim")
    frozen = all_of(part for limit in limits for part in limit.constraints).symbols
    return [name for name in proof.signature.symbols if name in frozen]


def readings(
    signature: Signature, fixed: Mapping[str, int], proof: Proof, graph: Graph
) -> Iterator[FreedDims]:
    """The ways to read the request, the likeliest first. `proof` is the source's, at `fixed`."""
    frozen, domain = frozen_symbols(proof), input_domain(proof.signature, with_assumed=False)
    dynamic = [name for name in proof.signature.symbols if name not in frozen]
    wanted = {name: _STAND_INS[i % len(_STAND_INS)] for i, name in enumerate(dynamic)}
    for solution in _traced_sizes(frozen, domain, graph):
        pins = [equal(symbol(name), size) for name, size in solution.items()]
        traced = {**(nearest_sizes(wanted, [*domain, *pins]) or wanted), **solution, **fixed}
        freed = FreedDims(signature, traced, frozenset((*fixed, *frozen)))
        yield from (replace(freed, batch=batch) for batch in _batches(freed))


def _traced_sizes(
    frozen: Sequence[str], domain: Sequence[Constraint], graph: Graph
) -> list[dict[str, int]]:
    """A graph that needs `batch*seq == 16` shows the two factors in the shape of a Reshape."""
    found: list[tuple[int, ...]] = [] if frozen else [()]
    while frozen and len(found) < _MAX_SOLUTIONS:
        others = (any_of(map(unequal, map(symbol, frozen), sizes)) for sizes in found)
        if (answer := prove(FALSE, [*domain, *others])).status != "refuted":
            break
        found.append(tuple(answer.witness[name] for name in frozen))
    shapes = _constant_shapes(graph)
    shown = [sizes for sizes in found if any(_is_within(sizes, shape) for shape in shapes)]
    likeliest = sorted(shown or found, reverse=True)
    return [dict(zip(frozen, sizes, strict=True)) for sizes in likeliest]


def _constant_shapes(graph: Graph) -> set[tuple[int, ...]]:
    values = {weight.name: weight.values for weight in graph.weights}
    for node in graph.nodes:
        if node.op == "Constant" and isinstance(tensor := node.attributes.get("value"), Tensor):
            values |= dict.fromkeys(node.outputs, tensor.values)
    return {values.get(node.inputs[-1]) or () for node in graph.nodes if node.op == "Reshape"}


def _is_within(sizes: Sequence[int], shape: Sequence[int]) -> bool:
    rest = iter(shape)
    return all(size in rest for size in sizes)


def _batches(freed: FreedDims) -> list[str | None]:
    """A dim is the batch by its name. Another that comes first in its inputs may be."""
    shapes = [spec.shape or () for spec in freed.signature.inputs.values()]

    def axes(name: str) -> list[int] | None:
        places = [[i for i, dim in enumerate(own) if name in symbols_of(dim)] for own in shapes]
        dims = {dim for own in shapes for dim in own if name in symbols_of(dim)}
        is_plain = dims == {symbol(name)} and all(len(own) < 2 for own in places)
        return [axis for own in places for axis in own] if is_plain else None

    plain = {name: own for name in freed.signature.symbols if (own := axes(name)) is not None}
    first = [name for name, own in plain.items() if not any(own)]
    named = [*filter(_BATCH.search, plain), *filter(_BATCH_IF_FIRST.fullmatch, first)]
    if named:
        return [named[0] if named[0] in freed.names else None]
    return [*(name for name in first[:1] if name in freed.names), None]
