"""What an adapter provides for the promotion probe and the audit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeAlias

from dltypes.core.dtype import DType
from dltypes.protocols.tensors import Array


@dataclass(frozen=True)
class Call:
    """One op, with the framework's own tensors and scalars.

    Besides the ops that have rules there are `cast`, for any op whose dtype the caller stated,
    `update`, for one of some elements, and `other`.
    `concat` and `matmul` may have any number of operands.
    """

    mode: str
    op: str
    operands: Sequence[Any]
    # What `values.exact` needs to compute the same. None where it would compute something else.
    options: Mapping[str, Any] | None = field(default_factory=dict)
    in_place: bool = False
    mixed: DType | None = None
    # The framework's name for the op or the layer, where that says more.
    label: str = ""


class Default(NamedTuple):
    """The setting of a call, for one of the topics in `namesakes`."""

    framework: str
    topic: str
    setting: str | float
    # Where it depends on the values whether the setting matters.
    operands: Sequence[Any] = ()


class Pad(NamedTuple):
    """A call that pads, in NumPy's terms."""

    framework: str
    widths: Sequence[tuple[int, int]]
    mode: str
    value: float = 0


class Window(NamedTuple):
    """A `conv`, a `max_pool` or an `avg_pool`, along its spatial axes."""

    framework: str
    op: str
    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # On each side. None stands for SAME.
    padding: tuple[int, ...] | None = None
    counts_padding: bool = False

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))


Convention: TypeAlias = Default | Pad | Window


# The gradients of a loss that was multiplied by a scale.
Gradients: TypeAlias = "Callable[[float], list[Array]]"


class Observer(Protocol):
    """No method raises. `frame` is that of the op, or of anything that it calls."""

    def op(self, call: Call, result: Any, frame: FrameType) -> None: ...

    def default(self, used: Convention, frame: FrameType) -> None: ...

    def backward(self, gradients: Gradients, loss: DType, frame: FrameType) -> None: ...


# Given a function's frame on entry. It returns the op, whose insides are then not reported, or what
# to call with the function's result.
Hook: TypeAlias = Callable[[FrameType], Call | Callable[[Any], None] | None]


class PromotionProbe(Protocol):
    """The framework's real ops. It is used in a child process only."""

    def enter(self, mode: str, device: str) -> None:
        """Set the process to the mode, and to compute on the device."""

    def tensor(self, array: Array, weak: bool) -> Any: ...

    def function(self, op: str) -> Callable[..., Any]:
        """Of the operands alone. A sum also takes `axis`."""

    def run(self, op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
        """The result, or something with its dtype, and whether it is weak."""


class AuditHooks(Protocol):
    """Tells the audit of each op that runs in this thread."""

    @property
    def PACKAGES(self) -> Sequence[str]:
        """The top-level packages whose code is not the user's."""

    @property
    def PLUMBING(self) -> Sequence[str]:
        """The modules, or `module.function`s, that only pass a user's call on to the op."""

    def reporting_to(
        self, observer: Observer
    ) -> AbstractContextManager[Mapping[CodeType, Hook]]: ...

    def as_received(self, fn: Any, arguments: Any) -> Any:
        """The arguments as the body of `fn` would get them if it were not audited."""

    def values(self, x: Any, result: Any) -> Array | None:
        """Of an op's operand or result. None where they cannot be read. Axes that the op was
        mapped over come first."""
