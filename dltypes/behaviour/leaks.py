"""Run a trial, tell a leak from rounding, and find the node where it starts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dltypes.behaviour.trials import Trial
from dltypes.errors import RunError
from dltypes.exchange.specs import dtype
from dltypes.formats.onnx.graph import Node, names_read
from dltypes.protocols import Array, Feeds
from dltypes.verify.compare import compare, distance, largest, tolerance
from dltypes.verify.dataflow import Dataflow
from dltypes.verify.noise import Noise, leeway
from dltypes.verify.onnx_file import OnnxFile

# At one shape, kernels round a row alike whatever stands beside it. Only sums over all rows that
# cancel again, as in an FFT, leave a trace, and it stays below this share of the values.
_TRACE = 1e-3
# op: how many of its operands hold values. The others say where those go.
_VALUE_OPERANDS = {
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Slice", "Tile"), 1),
    **dict.fromkeys(("ConstantOfShape", "Range", "Shape", "Size"), 0),
}


class Leak(NamedTuple):
    """`other` is the run that differs from the trial's whole."""

    output: str
    how: str
    error: float
    trial: Trial
    other: Feeds


@dataclass
class Outcome:
    leak: Leak | None = None
    compared: set[str] = field(default_factory=set)
    # output: why it could not be compared
    open: dict[str, str] = field(default_factory=dict)


class LeakFinder:
    """It goes by the file's own names. ONNX Runtime can abort, so use it in a worker."""

    def __init__(self, path: Path, outputs: Collection[str], dataflow: Dataflow) -> None:
        self._file, self._outputs, self._flow = OnnxFile(path), list(outputs), dataflow

    def run(self, feeds: Feeds) -> dict[str, Array]:
        return dict(zip(self._outputs, self._file.run(feeds), strict=True))

    def judge(self, trial: Trial, names: Collection[str], all_count: bool, found: Outcome) -> None:
        """Unless `all_count`, an output with no axis for the dim belongs to no row."""
        whole, part = self.run(trial.whole), self.run(trial.part)
        again = self.run(trial.whole) if self._flow.is_random else whole
        found.open |= {n: "it is random" for n in names if compare(whole[n], again[n]).problem}
        names = [
            n
            for n in names
            if n not in found.open and (all_count or whole[n].shape != part[n].shape)
        ]
        runs = list(trial.varied.items())
        for how, feeds in runs + [(trial.how, trial.part)] * bool(trial.how):
            is_part = feeds is trial.part
            try:
                other = part if is_part else self.run(feeds)
            except RunError:
                continue
            noise = Noise(self._file, feeds, list(other.values()), self._file.perturbed)
            for name in names:
                estimates = noise.estimates(self._outputs.index(name))
                error = self._error(trial, whole[name], other[name], part[name].shape, estimates)
                if error is None:
                    found.open[name] = "its axes do not say which row each value belongs to"
                elif error:
                    found.leak = Leak(name, how, error, trial, feeds)
                    return
                else:
                    found.compared.add(name)

    def _error(
        self,
        trial: Trial,
        whole: Array,
        other: Array,
        shape: tuple[int, ...],
        noises: Iterator[Array] | None = None,
    ) -> float | None:
        """By how much the part's values differ beyond rounding. None if they cannot be found."""
        if whole.ndim != len(shape) or any(b > a for a, b in zip(whole.shape, shape, strict=True)):
            return None
        if other.shape not in (whole.shape, shape):
            return None
        kept, computed_in = trial.kept(whole, shape), self._flow.coarsest_float
        difference = compare(own := trial.kept(other, shape), kept, computed_in=computed_in)
        if not difference.problem:
            return 0.0
        is_varied = other.shape == whole.shape != shape
        if any(a - b not in (0, trial.cut) for a, b in zip(whole.shape, shape, strict=True)):
            # Rows that were merged or strided may lie anywhere, but so many must stay as they were.
            errors = distance(whole, other) if is_varied else np.zeros(0)
            changed = errors > _TRACE * largest(whole)
            is_leak = is_varied and changed.sum() > whole.size - 0.5 * kept.size
            return float(errors.max()) if is_leak else None
        is_faint = dtype(own).eps and difference.error < _TRACE * largest(own)
        for noise in noises if noises and (is_faint or not is_varied) else ():
            allowed = leeway(trial.kept(noise, shape), tolerance(own, computed_in))
            if not compare(own, kept, computed_in=computed_in, leeway=allowed).problem:
                return 0.0
        return difference.error

    def first_tensor(self, leak: Leak) -> str | None:
        """The earliest from which the leak can be followed to the output."""
        trial, tensors = leak.trial, self._file.tensors
        with suppress(RunError):
            whole, other = tensors(trial.whole), tensors(leak.other)
            part = other if leak.other is trial.part else tensors(trial.part)

            def error_of(name: str) -> float | None:
                if name not in whole:
                    return None
                return self._error(trial, whole[name], other[name], part[name].shape)

            leaking = set(_followed(leak.output, self._flow.producers, trial.whole, error_of))
            return next((name for name in self._flow.producers if name in leaking), None)
        return None


def _followed(
    output: str,
    producers: Mapping[str, Node],
    inputs: Collection[str],
    error_of: Callable[[str], float | None],
) -> Iterator[str]:
    """The tensors that leak, on the ways back from an output that pass no tensor that does not."""
    from_values = set(inputs)
    for name, node in producers.items():
        if not from_values.isdisjoint(_value_operands(node)):
            from_values.add(name)
    pending, seen = [output], {output}
    while pending:
        if (name := pending.pop()) not in from_values or name in inputs:
            continue
        if error := error_of(name):
            yield name
        if error != 0:
            pending += (earlier := set(_value_operands(producers[name])) - seen)
            seen |= earlier


def _value_operands(node: Node) -> list[str]:
    return names_read(node)[: _VALUE_OPERANDS.get(node.op)]
