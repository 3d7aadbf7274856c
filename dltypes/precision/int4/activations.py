"""What each product is given on the samples: the Hessian that GPTQ needs, and rows to judge by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from dltypes.ir.builder import Builder
from dltypes.ir.nodes import operand, values_of
from dltypes.precision.graph import add_output
from dltypes.precision.int4.matrices import Matrix
from dltypes.precision.runner import Runner, running_on
from dltypes.protocols import Array
from dltypes.protocols.precision import Batch
from dltypes.system.progress import progress

# The Hessians of one pass over the samples.
_WINDOW_BYTES = 1 << 30
_JUDGED_ROWS = 512


def input_of(model: ir.Model, matrix: Matrix) -> str | None:
    """The left factor of its first product. One inside a subgraph cannot be looked at."""
    nodes = (node for node in matrix.products if node.graph is model.graph)
    return next((str(operand(node).name) for node in nodes), None)


def sampled_rows(
    model: ir.Model, matrices: Sequence[Matrix], batches: Sequence[Batch]
) -> dict[str, Array]:
    parts: dict[str, list[Array]] = {}
    random, each = np.random.default_rng(0), -(-_JUDGED_ROWS // len(batches))
    for name, rows in _activations(model, matrices, batches, "sampling each product's inputs"):
        # The few tokens with huge values matter most, and a random sample would often miss them.
        peak = np.abs(rows).max(1).argsort()[-1:]
        share = min(each / max(len(rows), 1), 1) ** 0.5
        others = np.setdiff1d(random.permutation(len(rows))[:each], peak)
        parts.setdefault(name, []).extend([rows[others], rows[peak] * share])
    return {name: np.concatenate(rows) for name, rows in parts.items()}


def windows(model: ir.Model, matrices: Sequence[Matrix]) -> Iterator[list[Matrix]]:
    """Runs of matrices whose Hessians fit in memory together."""
    window: list[Matrix] = []
    sizes: dict[str | None, int] = {}
    for matrix in matrices:
        name, size = input_of(model, matrix), 4 * len(matrix.array) ** 2
        if name not in sizes and window and sum(sizes.values()) + size > _WINDOW_BYTES:
            yield window
            window, sizes = [], {}
        window.append(matrix)
        sizes[name] = size
    if window:
        yield window


def hessians(
    model: ir.Model, matrices: Sequence[Matrix], batches: Sequence[Batch]
) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for name, rows in _activations(model, matrices, batches, "calibrating"):
        found[name] = found.get(name, 0) + rows.T @ rows
    return {name: sums for name, sums in found.items() if np.isfinite(sums).all()}


def _activations(
    model: ir.Model, matrices: Sequence[Matrix], batches: Sequence[Batch], step: str
) -> Iterator[tuple[str, Array]]:
    names = [*dict.fromkeys(filter(None, (input_of(model, matrix) for matrix in matrices)))]

    def instrument(new: Builder, _: object) -> None:
        tensors = values_of(new.graph)
        for name in names:
            add_output(new.graph, tensors[name])

    run = Runner(model, instrument)
    for number, batch in enumerate(batches if names else ()):
        progress(f"{step}: batch {number + 1} of {len(batches)}", number / len(batches))
        with running_on(batch):
            tensors = run(batch.load())
        for name in names:
            yield name, tensors[name].reshape(-1, tensors[name].shape[-1])
