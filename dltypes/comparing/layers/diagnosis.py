"""Say why two regions differ on the same inputs: a weight, an attribute or an op.

Exporters fold and rearrange constants, so many that differ are harmless. A suspect is therefore
mended in B, from A, and it is the cause if the regions then agree.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from dltypes.comparing.layers.graph import Step, renamed
from dltypes.comparing.layers.layouts import layouts_between
from dltypes.comparing.layers.regions import Region
from dltypes.comparing.measures import is_float, relative_error, typical, widened
from dltypes.core.differences import Cause, Fault, Place
from dltypes.errors import excerpt
from dltypes.protocols import Array
from dltypes.verify.compare import distance

_MAX_REPAIRS, _MAX_OPS, _FEW = 80, 6, 8
_SAMPLES = 1 << 20
# A repair must take away all but this share of the error.
_LEFT = 0.02


class _Operand(NamedTuple):
    step: Step
    name: str


@dataclass(frozen=True)
class _Suspect:
    cause: Cause
    a: Step | None
    b: Step | None
    detail: Callable[[], str]
    repaired: Callable[[], Array | None]
    # Whether it is A's region that is changed, to be like B's.
    is_in_a: bool = False


class Diagnosis:
    """`error_of` measures how far a result of A's region and one of B's are apart."""

    def __init__(
        self,
        regions: tuple[Region, Region],
        labels: Sequence[str],
        tolerance: float,
        error_of: Callable[[Array, Array], float],
    ) -> None:
        (self._a, self._b), self._labels = regions, labels
        self._tolerance, self._error_of = tolerance, error_of

    def confirmed(self, error: float) -> Fault | None:
        allowed = max(self._tolerance, _LEFT * min(error, 1))
        want, have = self._a.run[self._a.end], self._b.run[self._b.end]
        kinds = self._suspects(), self._fused_settings(), self._extra_steps()
        for suspect in (each for kind in kinds for each in islice(kind, _MAX_REPAIRS)):
            if (result := suspect.repaired()) is None:
                continue
            if self._error_of(*(result, have) if suspect.is_in_a else (want, result)) <= allowed:
                detail = f"{suspect.detail()}, and with that mended the two agree here"
                return Fault(suspect.cause, *self._places(suspect), detail, error)
        return None

    def described(self, error: float) -> Fault:
        cause, a, b, detail = self._unconfirmed()
        if cause == "op":
            detail += ", and no single weight or attribute accounts for the difference"
        return Fault(cause, a, b, detail + self._remark(), error)

    def _places(self, suspect: _Suspect) -> tuple[Place, Place]:
        a, b = suspect.a, suspect.b
        return a.place if a else _chief(self._a, ()), b.place if b else _chief(self._b, ())

    def _fused_settings(self) -> Iterator[_Suspect]:
        """A fused op has as an attribute what was a constant, such as an epsilon or a scale."""
        for index, (fused, other) in enumerate(((self._b, self._a), (self._a, self._b))):
            numbers = list(_numbers(other))
            for step in fused.core:
                floats = (x for x in _attributes_of(fused, step).items() if isinstance(x[1], float))
                for (name, own), (source, number) in product(floats, numbers):
                    node = renamed(step.proto, {})
                    del node.attribute[:]
                    node.attribute.extend(x for x in step.proto.attribute if x.name != name)
                    node.attribute.append(helper.make_attribute(name, number))
                    values = (_text(own), _text(number)) if index else (_text(number), _text(own))
                    a, b = (step, source) if index else (source, step)
                    detail = partial(str, f"the attribute `{name}` is {self._both(*values)}")
                    repaired = partial(fused.replay, None, {step: node})
                    yield _Suspect("attribute", a, b, detail, repaired, bool(index))

    def _extra_steps(self) -> Iterator[_Suspect]:
        """A node that only one has, such as a bias or a residual connection, is passed over."""
        for index, region in enumerate((self._a, self._b)):
            graph, has, lacks = region.run.graph, self._labels[index], self._labels[1 - index]
            for step in region.steps:
                if len(step.outputs) > 1 or (step not in region.core and step.op != "Transpose"):
                    continue
                stored = [name for name in step.reads if name not in graph.live]
                weights = [name for name in stored if np.size(region.run[name]) > _FEW]
                what = f"the weight `{graph.origin(weights[0])}`" if weights else f"this {step.op}"
                detail = partial(str, f"{has} has {what}, which {lacks} lacks")
                a, b = (None, step) if index else (step, None)
                for name in (name for name in step.reads if name in graph.live):
                    node = helper.make_node("Identity", [name], step.outputs)
                    repaired = partial(region.replay, None, {step: node})
                    yield _Suspect("weight" if weights else "op", a, b, detail, repaired, not index)

    def _suspects(self) -> Iterator[_Suspect]:
        twins = _twins(self._a.steps, self._b.steps)
        for a, b in twins:
            yield from self._attributes(a, b)
        ours, theirs = _operands(self._a), _operands(self._b)
        tried = set()
        for a, b in twins:
            for x, y in zip(a.node.inputs, b.node.inputs, strict=False):
                if x in self._a.constants and y in self._b.constants:
                    tried.add((x, y))
                    yield from self._in_place(_Operand(a, x), _Operand(b, y))
        for other in theirs:
            for own in ours:
                if (own.name, other.name) not in tried:
                    yield from self._rearranged(own, other)
        for a, b in twins:  # They may differ in several at once, as in pads and strides.
            shared = _attributes_of(self._a, a).keys() & _attributes_of(self._b, b).keys()
            if len(names := [name for name in self._differing(a, b) if name in shared]) > 1:
                yield self._with_attributes(a, b, names)

    def _differing(self, a: Step, b: Step) -> list[str]:
        ours, theirs = _attributes_of(self._a, a), _attributes_of(self._b, b)
        return [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]

    def _attributes(self, a: Step, b: Step) -> Iterator[_Suspect]:
        return (self._with_attributes(a, b, [name]) for name in self._differing(a, b))

    def _with_attributes(self, a: Step, b: Step, names: Sequence[str]) -> _Suspect:
        ours, theirs = _attributes_of(self._a, a), _attributes_of(self._b, b)
        node = renamed(b.proto, {})
        del node.attribute[:]
        node.attribute.extend(each for each in b.proto.attribute if each.name not in names)
        node.attribute.extend(each for each in a.proto.attribute if each.name in names)
        parts = (
            f"the attribute `{key}` is {self._both(_text(ours.get(key)), _text(theirs.get(key)))}"
            for key in names
        )
        detail = partial(", ".join, list(parts))
        return _Suspect("attribute", a, b, detail, partial(self._b.replay, None, {b: node}))

    def _in_place(self, own: _Operand, other: _Operand) -> Iterator[_Suspect]:
        """For the same operand of the same op."""
        x, y = self._a.run[own.name], self._b.run[other.name]
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
            return
        if is_float(x) and x.size == y.size:
            yield from self._rearranged(own, other)
        elif is_float(x) == is_float(y) and relative_error(x, y) > self._tolerance:
            yield self._with_value(own, other, x.astype(y.dtype))

    def _rearranged(self, own: _Operand, other: _Operand) -> Iterator[_Suspect]:
        x, y = _matrix(self._a, own), _matrix(self._b, other)
        if not (is_float(x) and is_float(y)) or x.size != y.size or not x.size:
            return
        layouts = layouts_between(x.shape, y.shape)
        for layout in layouts.all[: min(layouts.likely, 2)]:
            value = np.asarray(layout.apply(x, y.shape), y.dtype)
            if not _differ(value, y, self._tolerance):
                return
            yield self._with_value(own, other, value.T if _is_transposed(other) else value)

    def _with_value(self, own: _Operand, other: _Operand, value: Array) -> _Suspect:
        is_setting = value.size == 1 or (not is_float(value) and value.size <= _FEW)
        return _Suspect(
            "attribute" if is_setting else "weight",
            own.step,
            other.step,
            lambda: self._weights_text(own, other, value, self._b.run[other.name]),
            partial(self._b.replay, {other.name: value}),
        )

    def _weights_text(self, own: _Operand, other: _Operand, x: Array, y: Array) -> str:
        names = self._a.run.graph.origin(own.name), self._b.run.graph.origin(other.name)
        if max(x.size, y.size) == 1 or (not is_float(x) and max(x.size, y.size) <= _FEW):
            values = (_text(each.item() if each.size == 1 else each.tolist()) for each in (x, y))
            return f"the constant `{names[0]}` is {self._both(*values)}"
        is_stored = names[0] in self._a.run.graph.constant
        title = f"the {'weight' if is_stored else 'table'} `{names[0]}`"
        title += f" (`{names[1]}` in {self._labels[1]})" if names[0] != names[1] else ""
        if x.shape != y.shape:
            return f"{title} has the shape {self._both(str([*x.shape]), str([*y.shape]))}"
        if x.ndim == 2 and not _differ(x.T, y, self._tolerance):
            return f"{title} is transposed"
        if not _differ(np.sort(widened(x), None), np.sort(widened(y), None), self._tolerance / 10):
            return f"{title} has the same values in another order"
        gaps = distance(x, y)
        count = int((gaps > self._tolerance * typical(x)).sum())
        return f"{title} differs in {count:,} of {x.size:,} values, by up to {gaps.max():.3g}"

    def _unconfirmed(self) -> tuple[Cause, Place, Place, str]:
        """No single repair helps: several things differ, or the graphs are built differently."""
        ours, theirs = self._a.core, self._b.core
        is_twin = [step.op for step in ours] == [step.op for step in theirs]
        twins = list(zip(ours, theirs, strict=True)) if is_twin else []
        suspects = (each for each in self._suspects() if (each.a, each.b) in twins)
        if first := next(filter(self._matters, islice(suspects, _MAX_REPAIRS)), None):
            return first.cause, *self._places(first), first.detail()
        if found := self._missing_weight():
            return found
        only_a, only_b = _beyond(ours, theirs), _beyond(theirs, ours)
        a, b = _chief(self._a, only_a or ours), _chief(self._b, only_b or theirs)
        if not only_a and not only_b:
            wiring = "the same ops are applied to other tensors, or in another order"
            return "op", a, b, wiring if ours else "the output is another tensor of the graph"
        has = [
            f"{label} has {_ops(steps)}"
            for label, steps in zip(self._labels, (only_a, only_b), strict=True)
            if steps
        ]
        lacking = self._labels[bool(only_a)]
        return (
            "op",
            a,
            b,
            " where ".join(has) if len(has) > 1 else f"{has[0]}, which {lacking} lacks",
        )

    def _matters(self, suspect: _Suspect) -> bool:
        """An axis of -1 may be the axis 2."""
        result = suspect.repaired()
        return result is None or relative_error(self._b.run[self._b.end], result) > self._tolerance

    def _missing_weight(self) -> tuple[Cause, Place, Place, str] | None:
        """Where one graph joins several weights into one, as for queries, keys and values."""
        regions = self._a, self._b
        for index, (parted, joined) in enumerate((regions, regions[::-1])):
            for whole in _operands(joined):
                if not is_float(stored := joined.run[whole.name]) or stored.size <= _FEW:
                    continue
                values = np.unique(widened(stored))
                shares = {
                    part: _share_in(x, values)
                    for part in (*_operands(parted), *_siblings(parted))
                    if is_float(x := parted.run[part.name]) and _is_part(x, stored)
                }
                missing = [x for x, share in shares.items() if share < 1 and x.step in parted.steps]
                if missing and 1 in shares.values():
                    part = max(missing, key=lambda each: (shares[each], each.step in parted.core))
                    names = parted.run.graph.origin(part.name), joined.run.graph.origin(whole.name)
                    detail = (
                        f"the weight `{names[0]}` of {self._labels[index]} differs from its part "
                        f"of `{names[1]}` in {self._labels[1 - index]}"
                    )
                    places = (part.step.place, whole.step.place)[:: 1 - 2 * index]
                    return "weight", places[0], places[1], detail
        return None

    def _remark(self) -> str:
        x, y = self._a.run[self._a.end], self._b.run[self._b.end]
        if x.size != y.size:
            return f"; the result has the shape {self._both(str([*x.shape]), str([*y.shape]))}"
        broken = [is_float(each) and not np.isfinite(widened(each)).all() for each in (x, y)]
        if broken[0] != broken[1]:
            return f"; only {self._labels[broken[1]]} gives NaN or infinity here"
        return ""

    def _both(self, a: str, b: str) -> str:
        return f"{a} in {self._labels[0]} and {b} in {self._labels[1]}"


def _twins(ours: Sequence[Step], theirs: Sequence[Step]) -> list[tuple[Step, Step]]:
    """The nodes of the same op: by name, or else in order, counted from the regions' ends."""
    named = {(step.op, step.node.name): step for step in ours if step.node.name}
    found = {step: named[key] for step in theirs if (key := (step.op, step.node.name)) in named}
    left = [step for step in ours if step not in found.values()]
    for b in reversed(theirs):
        if b not in found and (a := next((s for s in reversed(left) if s.op == b.op), None)):
            left.remove(a)
            found[b] = a
    return [(found[b], b) for b in theirs if b in found]


def _operands(region: Region) -> list[_Operand]:
    constants = set(region.constants)
    read = ((step, name) for step in region.steps for name in step.reads if name in constants)
    return [_Operand(*each) for each in read]


def _siblings(region: Region) -> list[_Operand]:
    """The weights that other nodes apply to the region's inputs."""
    graph = region.run.graph
    steps = (step for step in graph.steps if not set(region.inputs).isdisjoint(step.values_read))
    return [_Operand(step, name) for step in steps for name in step.reads if name in graph.constant]


def _numbers(region: Region) -> Iterator[tuple[Step, float]]:
    """Its single floats. A divisor counts as the factor that it stands for."""
    for step, name in _operands(region):
        if step in region.core and is_float(x := region.run[name]) and x.size == 1:
            number = float(widened(x).item())
            yield step, 1 / number if step.op == "Div" and number else number
    for step in region.core:
        yield from (
            (step, x) for x in _attributes_of(region, step).values() if isinstance(x, float)
        )


def _is_transposed(operand: _Operand) -> bool:
    node = operand.step.node
    is_second = node.inputs[1:2] == [operand.name]
    return is_second and node.op.endswith("Gemm") and bool(node.attributes.get("transB"))


def _matrix(region: Region, operand: _Operand) -> Any:
    """As MatMul would take it."""
    value = region.run[operand.name]
    return value.T if _is_transposed(operand) else value


def _differ(x: Array, y: Array, tolerance: float) -> bool:
    """A small constant, such as an epsilon, may matter however little it differs."""
    return relative_error(x, y) > tolerance / 10


def _is_part(x: Array, whole: Array) -> bool:
    is_varied = x.size > _FEW and widened(x).min() < widened(x).max()
    return bool(is_varied and x.size < whole.size and x.ndim == whole.ndim)


def _share_in(x: Array, values: Array) -> float:
    own = widened(x).ravel()
    own = own[:: math.ceil(own.size / _SAMPLES)]
    places = np.searchsorted(values, own).clip(max=values.size - 1)
    return float((values[places] == own).mean())


def _attributes_of(region: Region, step: Step) -> dict[str, Any]:
    """With the defaults of those that are not set."""
    found = []
    opsets = {each.domain: each.version for each in region.run.graph.model.opset_import}
    with suppress(onnx.defs.SchemaError):
        domain = step.node.domain
        schema = onnx.defs.get_schema(step.op, opsets.get(domain, 1), domain)
        found = [each.default_value for each in schema.attributes.values()]
    stated = (
        each for each in (*found, *step.proto.attribute) if each.type and each.type != each.GRAPH
    )
    return {each.name: helper.get_attribute_value(each) for each in stated}


def _text(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, bytes):
        return f'"{excerpt(value.decode(errors="replace"))}"'
    return f"{value:.6g}" if isinstance(value, float) else excerpt(" ".join(str(value).split()))


def _beyond(steps: Sequence[Step], others: Sequence[Step]) -> list[Step]:
    """Those whose op the others have less often."""
    counts, found = Counter(step.op for step in others), []
    for step in reversed(steps):
        counts[step.op] -= 1
        found += [step] if counts[step.op] < 0 else []
    return found[::-1]


def _ops(steps: Sequence[Step]) -> str:
    names = list(dict.fromkeys(step.op for step in steps))
    return ", ".join(names[:_MAX_OPS]) + (" and more" if len(names) > _MAX_OPS else "")


def _chief(region: Region, steps: Sequence[Step]) -> Place:
    """The node to name, where no single one is known to be the cause."""
    if not steps:
        return region.run.graph.place(region.run.graph.origin(region.end))
    return steps[0].place
