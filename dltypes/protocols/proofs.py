"""What an adapter provides so that a graph that is not ONNX is proved, and its witnesses run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.protocols.tensors import Array, Feeds
from dltypes.symbolic.constraint import Constraint


class Operand(NamedTuple):
    """`value` is its name in the ONNX graph. `text` is shown where that has no known type."""

    value: str | None
    text: str
    # The order of its axes there, if that is another.
    order: Sequence[int] | None = None


class Origin(NamedTuple):
    """The node, in the model's own terms, that an ONNX node stands for or is a part of."""

    name: str
    op: str
    operands: Sequence[Operand] = ()
    # For a node that is there only to state what the model's own op requires.
    reason: str | None = None
    # For one that stands for an op with no ONNX form: why it has none.
    gap: str | None = None


class Translation(NamedTuple):
    """A serialized ONNX model without its large weights, and the origin of each node by name.

    Its inputs have the model's names. `outputs` are the model's names for its outputs, and `limits`
    are those that the model enforces and the graph does not.
    """

    model: bytes
    origins: Mapping[str, Origin]
    outputs: Sequence[str]
    limits: Sequence[Constraint] = ()


class Provable(Protocol):
    def runtime(self) -> str:
        """What runs it, as a message names that."""

    def translation(self) -> Translation:
        """Raises RunError."""

    def load(self) -> str | None:
        """Why its runtime does not take it. Raises MissingPackageError if that is not installed."""

    def dry_run(self, feeds: Feeds, /) -> list[Array]:
        """The outputs, in the translation's order. Raises RunError."""


class Provables(Protocol):
    def open_provable(
        self, model: Any, signature: Signature, trust: bool
    ) -> AbstractContextManager[Provable]:
        """`model` is a path, or else a live model. `signature` has a symbol for every input dim."""


class Deployments(Protocol):
    """A runtime that is asked about a file in its own format."""

    def unsupported(self, path: Path, signature: Signature) -> list[Finding]:
        """Called in a worker process."""
