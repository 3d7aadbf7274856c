"""What an adapter provides for the promotion probe and the audit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol

from dltypes.core.dtype import DType
from dltypes.protocols.tensors import Array

if TYPE_CHECKING:
    from dltypes.promotion.calls import Hook, Observer


class PromotionProbe(Protocol):
    """The module `probe`: the framework's real ops. It is used in a child process only."""

    def enter(self, mode: str, device: str) -> None:
        """Set the process to the mode, and to compute on the device."""

    def tensor(self, array: Array, weak: bool) -> Any: ...

    def function(self, op: str) -> Callable[..., Any]:
        """Of the operands alone. A sum also takes `axis`."""

    def run(self, op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
        """The result, or something with its dtype, and whether it is weak."""


class Watcher(Protocol):
    """The module `watching`: it tells the audit of each op that runs in this thread."""

    # The top-level packages whose code is not the user's.
    PACKAGES: Sequence[str]
    # The modules, or `module.function`s, that only pass a user's call on to the op.
    PLUMBING: Sequence[str]

    def watching(self, observer: Observer) -> AbstractContextManager[Mapping[CodeType, Hook]]: ...

    def as_received(self, fn: Any, arguments: Any) -> Any:
        """The arguments as the body of `fn` would get them if it were not watched."""

    def values(self, x: Any, result: Any) -> Array | None:
        """Of an op's operand or result. None where they cannot be read. Axes that the op was
        mapped over come first."""
