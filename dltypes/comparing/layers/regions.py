"""The nodes of one graph between the tensors on which both agree and one on which they do not."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from dltypes.comparing.layers.graph import Step
from dltypes.comparing.layers.stepping import Run
from dltypes.comparing.measures import is_float, relative_error, widened
from dltypes.errors import RunError
from dltypes.exchange.specs import dtype
from dltypes.protocols import Array

_DRAWS = 2


class Region:
    """`steps` compute `end` from `inputs`, which are paired or are the model's, and `constants`,
    which do not depend on the values of the model's inputs."""

    def __init__(self, run: Run, end: str, paired: Collection[str]) -> None:
        graph = run.graph
        self.run, self.end = run, end
        names = graph.behind([end], lambda name: name in paired or name not in graph.live)
        made = {name for name in names - {*paired, *graph.inputs} if name in graph.live}
        self.steps = [step for step in graph.steps if not made.isdisjoint(step.outputs)]
        made = {name for step in self.steps for name in step.outputs if name not in paired}
        read = dict.fromkeys([*(name for step in self.steps for name in step.reads), end])
        self.inputs = [name for name in read if name not in made and name in graph.live]
        self.constants = [name for name in read if name not in graph.live]
        # An attention mask is prepared far from the layer, and other layers show that it is right.
        cleared = graph.behind(set(paired) - graph.ahead(end), lambda _: False)
        loose = [step for step in self.steps if not cleared.issuperset(step.outputs)]
        self.core = [step for step in loose if not step.is_moving]

    def replay(
        self,
        values: Mapping[str, Any] | None = None,
        nodes: Mapping[Step, onnx.NodeProto] | None = None,
    ) -> Array | None:
        """Its result with other values or other nodes; None if it does not run so."""
        with self.run.fork() as run:
            for name, value in (values or {}).items():
                run[name] = value
            try:
                for step in self.steps:
                    for name, value in run.compute(step, (nodes or {}).get(step)).items():
                        if name not in self.inputs:
                            run[name] = value
            except RunError:
                return None
            return np.array(run[self.end])

    def noise(self) -> float:
        """How far its result moves when the last bits of its inputs do."""
        random, own, errors = np.random.default_rng(0), self.run[self.end], [0.0]
        floats = [name for name in self.inputs if is_float(self.run[name])]
        for _ in range(_DRAWS):
            moved = {name: _nudged(self.run[name], random) for name in floats}
            if (result := self.replay(moved)) is not None:
                errors.append(relative_error(own, result))
        return max(errors)


def _nudged(x: Array, random: np.random.Generator) -> Array:
    """Whole numbers stay, since they may be masks, ids or counts."""
    values = widened(x)
    with np.errstate(all="ignore"):
        shares = random.integers(-1, 2, x.shape, np.int8) * values.dtype.type(dtype(x).eps or 0)
        moved = np.where(values == np.round(values), values, values + values * shares)
        return np.asarray(moved, x.dtype)
