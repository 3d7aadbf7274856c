"""The inputs on which two models are compared, each with what the first model returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dltypes.comparing.pairing import Pairing
from dltypes.comparing.saved import Saved
from dltypes.core.signature import Signature
from dltypes.core.sizes import sizes_from_shapes
from dltypes.errors import RunError, UsageError
from dltypes.protocols import Array, Feeds, Runnable
from dltypes.symbolic.constraint import Constraint
from dltypes.system.progress import progress
from dltypes.verify.data import fit, sources
from dltypes.verify.dataflow import Dataflow
from dltypes.verify.inputs import InputGenerator, Style
from dltypes.verify.plan import Planner
from dltypes.verify.samples import split


@dataclass(frozen=True)
class Case:
    sizes: Mapping[str, int]
    feeds: Feeds
    expected: Sequence[Array]
    # The name of the batch, unless it was generated.
    data: str | None = None
    style: Style | None = None
    # False where nothing says that both models take these sizes.
    is_promised: bool = True
    # The other side's outputs, where they were saved.
    saved: Sequence[Array] | None = None

    @property
    def where(self) -> str:
        if self.data:
            return f" on {self.data}"
        values = f" with {self.style.name}" if self.style else ""
        return sizes_text(self.sizes) + values


def sizes_text(sizes: Mapping[str, int]) -> str:
    return " at " + ", ".join(f"{name} = {size}" for name, size in sizes.items()) if sizes else ""


class Cases:
    """Each method raises RunError if the model fails on real inputs, or on all generated ones."""

    def __init__(self, model: Runnable, pairing: Pairing, dataflow: Dataflow) -> None:
        self._model, self._pairing, self._dataflow = model, pairing, dataflow
        self._signature = pairing.signature
        self.generator = InputGenerator(self._signature, model, None, dataflow)
        # The promised sizes at which the model failed.
        self.refusals: list[tuple[Mapping[str, int], RunError]] = []

    def of_data(self, data: Any, other: Signature) -> Iterator[Case]:
        """The arrays have the names and the layout of either side."""
        names, links = next(sources(data))[1].keys(), self._pairing.inputs
        is_theirs = not names >= self._signature.inputs.keys() and names >= {x.b for x in links}
        try:
            batches = split(data, other if is_theirs else self._signature)
        except UsageError:
            if not (is_theirs := any(link.perm and link.b in names for link in links)):
                raise
            batches = split(data, other)
        for batch in batches:
            feeds = self._pairing.feeds_for_a(batch.load()) if is_theirs else batch.load()
            yield self._real(batch.label, feeds)

    def of_saved(self, saved: Saved) -> Iterator[Case]:
        inputs, outputs = self._pairing.inputs, self._pairing.outputs
        for run in saved.runs():
            arrays = run.load([link.b for link in (*inputs, *outputs)])
            case = self._real(run.label, self._pairing.feeds_for_a(arrays))
            yield replace(case, saved=[link.from_b(arrays[link.b]) for link in outputs])

    def _real(self, label: str, batch: Feeds) -> Case:
        feeds, sizes = fit(label, batch, self._signature)
        progress(f"comparing on {label}")
        try:
            return Case(sizes, feeds, self._model.run(feeds), label)
        except RunError as error:
            raise RunError(f"on {label}: {error.message}", error.hint) from error

    def generated(self, limits: Sequence[Constraint], with_edges: bool) -> Iterator[Case]:
        """Verification's sizes, and then its values that are out of the ordinary."""
        signature, first = self._signature, None
        shapes = {name: array.shape for name, array in self.generator.samples.items()}
        within = replace(signature, constraints=(*signature.constraints, *limits))
        planner = Planner(within, sizes_from_shapes(signature.inputs, shapes), self._dataflow)
        taken: list[Mapping[str, int]] = []
        for case in planner.cases():
            progress(f"comparing{sizes_text(case.sizes)}")
            try:
                feeds, expected = self.generator.run_source(case.sizes)
            except RunError as error:
                first = first or error
                self.refusals += [(case.sizes, error)] if case.expected else []
                continue
            taken += [case.sizes] if case.expected or not taken else []
            yield Case(case.sizes, feeds, expected, is_promised=case.expected)
        if not taken:
            cause = first.message if first else "no sizes meet its limits"
            raise RunError(f"on every generated input: {cause}")
        if with_edges:
            sizes = min(taken, key=lambda each: (-min([3, *each.values()]), sum(each.values())))
            yield from self._at_edges(sizes)

    def _at_edges(self, sizes: Mapping[str, int]) -> Iterator[Case]:
        is_alike = all(x.a_spec.dtypes == x.b_spec.dtypes for x in self._pairing.inputs)
        # Runtimes differ in which float16 values they round, and so in where those overflow.
        is_half = str(self._dataflow.coarsest_float) == "float16"
        for style in self.generator.edge_styles(has_64_bits=is_alike):
            if (style.wide and is_half) or (style.integers_near and not is_alike):
                continue
            try:
                feeds, expected = self.generator.run_at_edge(sizes, style)
            except RunError:  # It need not take them.
                continue
            yield Case(sizes, feeds, expected, style=style)
