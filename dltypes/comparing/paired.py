"""Each side as a model that takes A's inputs, and returns the paired outputs in one form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dltypes.comparing.pairing import Pairing
from dltypes.comparing.sides import OnnxSide, Runtime, Side
from dltypes.core.dtype import DType
from dltypes.core.spec import with_symbols
from dltypes.errors import RunError
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.verify.dataflow import Dataflow, dataflow_of


class Paired(Runnable):
    def __init__(self, side: Side, pairing: Pairing, is_b: bool, runtime: Runtime) -> None:
        self.side, self.is_b, self._pairing, self._runtime = side, is_b, pairing, runtime
        places = {name: place for place, name in enumerate(side.signature.outputs)}
        self._places = [places[link.b if is_b else link.a] for link in pairing.outputs]

    def samples(self) -> Feeds:
        samples = self.side.model.samples()
        return {name: x for name, x in samples.items() if self._fits(name, x)}

    def index_limits(self) -> Mapping[str, int]:
        return self.side.model.index_limits()

    def sorts_unstably(self) -> bool:
        return self.side.model.sorts_unstably()

    def states(self) -> Feeds:
        return self.side.model.states()

    def run(self, feeds: Feeds, /) -> list[Array]:
        return self._paired(self.side.model.run(self._own(feeds)))

    def run_exactly(self, feeds: Feeds, /) -> list[Array] | None:
        outputs = self.side.model.run_exactly(self._own(feeds))
        return outputs and self._paired(outputs)

    def leeway(self, feeds: Feeds, outputs: Sequence[Array], /) -> Sequence[float] | None:
        if self.side.signature.format != "tflite":  # It costs another run, and no other has any.
            return None
        allowed = self.side.model.leeway(feeds, self.side.model.run(feeds))
        pairs = zip(self._places, self._pairing.outputs, strict=True)
        return allowed and [allowed[place] * link.step_of_a for place, link in pairs]

    def run_nudged(self, feeds: Feeds, by: float, seed: int) -> Sequence[Array]:
        sessions = self._runtime.sessions
        return self._paired(sessions.run_nudged(self.side.graph, self._own(feeds), by, seed))

    def run_rounded(self, feeds: Feeds, by: float) -> Sequence[Array]:
        sessions = self._runtime.sessions
        return self._paired(sessions.run_rounded(self.side.graph, self._own(feeds), by))

    def dataflow(self) -> Dataflow:
        """Of its graph, in A's names. Raises RunError."""
        found, dims = dataflow_of(self.side.graph, self.side.proof), self._pairing.dims[self.is_b]
        inputs, outputs = (
            {link.b if self.is_b else link.a: link.a for link in links}
            for links in (self._pairing.inputs, self._pairing.outputs)
        )
        return replace(
            found,
            tables={inputs[name]: rows for name, rows in found.tables.items() if name in inputs},
            structural=frozenset(inputs[name] for name in found.structural if name in inputs),
            ranked=frozenset(outputs[name] for name in found.ranked if name in outputs),
            rounded=frozenset(outputs[name] for name in found.rounded if name in outputs),
            tensors={name: with_symbols(spec, dims) for name, spec in found.tensors.items()},
            producers={},
        )

    def _own(self, feeds: Feeds) -> Feeds:
        return self._pairing.feeds_for_b(feeds) if self.is_b else feeds

    def _paired(self, outputs: Sequence[Array]) -> list[Array]:
        pairs = zip(self._pairing.outputs, (outputs[at] for at in self._places), strict=True)
        return [link.from_b(x) if self.is_b else link.from_a(x) for link, x in pairs]

    def _fits(self, name: str, sample: Array) -> bool:
        inputs = self._pairing.signature.inputs
        return name in inputs and inputs[name].rank == sample.ndim


def guide_among(sides: Sequence[Paired], pairing: Pairing) -> tuple[Paired | None, Dataflow]:
    """The side whose graph is soonest to be had, and what that says of the inputs to try.

    The tolerance is that of A and of the ports. A stray cast inside B must not widen it.
    """
    a = sides[0].side
    specs = [spec for link in pairing.outputs for spec in (link.a_spec, link.b_spec)]
    specs += [spec for link in pairing.inputs for spec in (link.a_spec, link.b_spec)]
    dtypes: list[DType | None] = [spec.dtype for spec in specs]
    guide, dataflow = None, Dataflow(structural=frozenset(pairing.signature.inputs))
    for each in sorted(sides, key=lambda each: each.side.cost):
        with suppress(RunError):
            guide, dataflow = each, each.dataflow()
            break
    if isinstance(a, OnnxSide):
        dtypes.append(dataflow.coarsest_float)
    elif a.signature.format != "tflite":  # LiteRT computes in float32 from narrower weights.
        dtypes += [spec.dtype for spec in a.signature.parameters.values()]
    floats = (each for each in dtypes if each and each.eps and (each.bits or 0) >= 16)
    coarsest = max(floats, key=lambda each: each.eps or 0, default=None)
    return guide, replace(dataflow, coarsest_float=coarsest)
