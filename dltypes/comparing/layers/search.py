"""Go along both graphs, and tell each fault from rounding."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dltypes.comparing.layers.alignment import Alignment, Pair
from dltypes.comparing.layers.diagnosis import Diagnosis
from dltypes.comparing.layers.graph import Graph, Step
from dltypes.comparing.layers.layouts import Layout
from dltypes.comparing.layers.reduction import Source, write_reduced
from dltypes.comparing.layers.regions import Region
from dltypes.comparing.layers.rejoining import rejoin
from dltypes.comparing.layers.rounding import ROUNDING, narrowest
from dltypes.comparing.layers.stepping import Run, along_branches
from dltypes.comparing.layers.task import Outcome, Task
from dltypes.comparing.measures import is_float, relative_error, widened
from dltypes.comparing.pairing import Link
from dltypes.core.differences import Fault, LayerError
from dltypes.errors import RunError
from dltypes.protocols import Array
from dltypes.system.progress import progress

# A pair may be off by the tolerance on either side of a layer, so a fault must be beyond that.
_BEYOND_TOLERANCE, _BEYOND_NOISE = 3, 8
_MAX_FAULTS, _MAX_REJOINS = 4, 48
_RECOGNIZABLE = 0.5


@dataclass(frozen=True)
class _Output:
    """A paired output, by the names that the two graphs have for it."""

    a: str
    b: str
    link: Link

    def error(self, a: Array, b: Array) -> float:
        want, have = self.link.from_a(a), self.link.from_b(b)
        error = relative_error(want, have)
        is_exact = not is_float(want) and not is_float(have) and not self.link.a_spec.quantization
        return max(error, 1) if error and is_exact else error


def _error_in(layout: Layout, a: Array, b: Array) -> float:
    is_alike = a.size == b.size == math.prod(layout.shape)
    return relative_error(layout.apply(a, b.shape), b) if is_alike else math.inf


def search(task: Task) -> Outcome:
    """Raises RunError if a graph does not run node by node."""
    progress("reading both graphs")
    graphs = [
        along_branches(Graph.load(path), feeds, task.scratch)
        for path, feeds in zip(task.graphs, task.feeds, strict=True)
    ]
    with Run(graphs[0], task.feeds[0], task.scratch) as a:
        with Run(graphs[1], task.feeds[1], task.scratch) as b:
            found = _Search(task, Alignment(a, b))
            found.run()
        return found.outcome()


class _Search:
    def __init__(self, task: Task, alignment: Alignment) -> None:
        self._task, self._alignment = task, alignment
        self._a, self._b = alignment.a, alignment.b
        names = [
            {name: graph.outputs[place] for place, name in enumerate(own)}
            for graph, own in zip((self._a.graph, self._b.graph), task.output_names, strict=True)
        ]
        self._outputs = [_Output(names[0][x.a], names[1][x.b], x) for x in task.outputs]
        self._precision = narrowest([self._a.graph, self._b.graph], task.weight_dtypes)
        alignment.tolerance = ROUNDING[self._precision]
        self._faults: dict[str, Fault] = {}
        self._blamed: set[Step] = set()
        # The outputs that have been taken as the end of a region.
        self._ends: dict[str, tuple[_Output, float]] = {}
        self._is_whole = True
        self._not_reduced: str | None = None

    def run(self) -> None:
        alignment, (a, b) = self._alignment, self._task.labels
        progress(f"running {a} node by node")
        alignment.run_a()
        progress(f"running {b} node by node")
        alignment.run_b(self._b.graph.steps)
        for _ in range(_MAX_REJOINS):
            if not (outputs := self._differing()):
                return
            if len(self._faults) == _MAX_FAULTS:
                break
            progress("looking for the layer at which they part")
            if pair := rejoin(alignment, [(each.a, each.b) for each in outputs]):
                self._settle_pair(pair)
            else:
                self._settle_output(min(outputs, key=self._distance))
        self._is_whole = False

    def _differing(self) -> list[_Output]:
        left = (each for each in self._outputs if each.b not in self._ends)
        return [x for x in left if x.error(self._a[x.a], self._b[x.b]) > self._alignment.tolerance]

    def _distance(self, output: _Output) -> int:
        return len(self._b.graph.behind([output.b], self._alignment.pairs.__contains__))

    def _settle_pair(self, pair: Pair) -> None:
        wanted = self._alignment.value_for(pair, self._b[pair.b])
        error = self._judge(pair.a, pair.b, pair.layout, partial(_error_in, pair.layout))
        self._alignment.pin(pair._replace(error=error), wanted)

    def _settle_output(self, output: _Output) -> None:
        want, have = self._a[output.a], self._b[output.b]
        layout = None
        if output.link.from_b(have).shape == want.shape:
            layout = Layout(want.shape, output.link.perm or tuple(range(want.ndim)))
        error = self._judge(output.a, output.b, layout, output.error)
        self._ends[output.b] = output, error

    def _judge(
        self, a: str, b: str, layout: Layout | None, error_of: Callable[[Array, Array], float]
    ) -> float:
        """The error of the two regions that end there. A fault is recorded."""
        alignment, error = self._alignment, error_of(self._a[a], self._b[b])
        regions = Region(self._a, a, alignment.paired_in_a), Region(self._b, b, alignment.pairs)
        if error <= _BEYOND_TOLERANCE * alignment.tolerance:
            return error
        if error < math.inf and error <= _BEYOND_NOISE * min(max(x.noise() for x in regions), 1):
            return error
        # One fault may reach several tensors before the graphs agree again.
        if any(step in self._blamed for region in regions for step in region.steps):
            return error
        diagnosis = Diagnosis(regions, self._task.labels, alignment.tolerance, error_of)
        fault = diagnosis.confirmed(error)
        if fault is None and self._is_quantization_loss(a, b, layout):
            return error
        self._faults[b] = fault or diagnosis.described(error)
        self._blamed.update(step for region in regions for step in region.core)
        if len(self._faults) == 1 and self._task.reduce_into:
            self._reduce(regions, layout, self._task.reduce_into)
        return error

    def _is_quantization_loss(self, a: str, b: str, layout: Layout | None) -> bool:
        """An outlier can cost a quantized layer far more than usual, but leaves it recognizable."""
        want, have = self._a[a], self._b[b]
        if not self._precision.startswith("int") or layout is None:
            return False
        if not is_float(want) or not is_float(have):
            return False
        want, have = widened(layout.apply(want, have.shape)), widened(have)
        with np.errstate(all="ignore"):
            return bool(np.linalg.norm(want - have) < _RECOGNIZABLE * np.linalg.norm(want))

    def _reduce(self, regions: tuple[Region, Region], layout: Layout | None, folder: Path) -> None:
        sources = {b: Source(pair.a, pair.layout) for b, pair in self._alignment.pairs.items()}
        for link in self._task.inputs:
            shape = self._a[link.a].shape
            sources[link.b] = Source(link.a, Layout(shape, link.perm or tuple(range(len(shape)))))
        try:
            write_reduced(*regions, sources, layout, folder)
        except RunError as error:
            self._not_reduced = error.message

    def outcome(self) -> Outcome:
        """B is run once more, by itself, to show how the error grows."""
        a, graph, task = self._a, self._b.graph, self._task
        progress("measuring the error along the graph")
        layers = []
        with Run(graph, task.feeds[1], task.scratch) as b:
            b.advance(graph.steps)
            for name in (name for step in graph.steps for name in step.outputs):
                if name in self._ends:
                    output, own = self._ends[name]
                    other, error = output.a, output.error(a[output.a], b[name])
                elif (pair := self._alignment.pairs.get(name)) and b[name].size == a[pair.a].size:
                    other, own = pair.a, pair.error
                    error = _error_in(pair.layout, a[other], b[name])
                else:
                    continue
                places = a.graph.place(a.graph.origin(other)), graph.place(graph.origin(name))
                layers.append(LayerError(*places, error, own, name in self._faults))
            results = [
                (np.array(x.link.from_a(a[x.a])), np.array(x.link.from_b(b[x.b])))
                for x in (self._outputs[place] for place in task.shown)
            ]
        return Outcome(
            tuple(self._faults.values()),
            tuple(layers),
            self._precision,
            self._alignment.tolerance,
            self._is_whole,
            results,
            self._not_reduced,
        )
