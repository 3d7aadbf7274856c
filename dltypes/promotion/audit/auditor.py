"""Takes each op from the adapters, and puts it to the checks."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.ports import leaves
from dltypes.errors import root_cause
from dltypes.exchange import specs
from dltypes.promotion.audit import defaults, gradients, hazards, porting, updates
from dltypes.promotion.audit.lines import Libraries, Line, Remark, Remarks, shortened
from dltypes.promotion.audit.observations import OpEvent, Unreadable
from dltypes.promotion.operands import FLOAT16, UNSIGNED, Operand, number
from dltypes.promotion.reading import of_value
from dltypes.protocols import Array, registry
from dltypes.protocols.audit import AuditHooks, Call, Convention, Gradients


class Auditor:
    def __init__(self, target: str, adapters: Mapping[str, AuditHooks], top: FrameType) -> None:
        self._target = target
        self._adapters = adapters
        self._libraries = Libraries(
            (package for adapter in adapters.values() for package in adapter.PACKAGES),
            {module for adapter in adapters.values() for module in adapter.PLUMBING},
            top,
        )
        self._remarks = Remarks()
        self._widening, self._sums = hazards.Widening(), hazards.Sums()
        self._saw_op = self._saw_float16 = False

    def op(self, call: Call, result: Any, frame: FrameType) -> None:
        line, is_direct = self._libraries.caller(frame)
        line = line or Line(call.label or call.op, None)
        self._run(line, lambda: self._judge(call, result, line, is_direct))

    def default(self, used: Convention, frame: FrameType) -> None:
        # Keras has conventions of its own, whichever backend it runs on.
        if used.framework != "keras" and self._libraries.is_under(frame, "keras"):
            return
        line, is_direct = self._libraries.caller(frame)
        check = partial(
            defaults.other_convention, used, self._target, is_direct, lambda x: self._read(x, x)
        )
        name = getattr(used, "topic", getattr(used, "op", "pad"))
        self._run(line or Line(name, None), check)

    def backward(self, compute: Gradients, loss: DType, frame: FrameType) -> None:
        if self._saw_float16:
            line = self._libraries.caller(frame)[0] or Line("the backward pass", None)
            self._run(line, partial(gradients.underflow, compute, loss))

    def findings(self) -> tuple[Finding, ...]:
        if not self._saw_op:
            message = "no op of torch, JAX, TensorFlow or Keras was seen"
            hint = "import the framework first, and pass a Python function, not a saved one"
            self._remarks.add(Line("the function", None), Remark("audit-unchecked", message, hint))
        return self._remarks.findings()

    def place_of(self, error: BaseException) -> str:
        """The user's innermost line in an error's traceback, to begin a message."""
        places = [
            f"{shortened(frame.f_code.co_filename)}:{number}: "
            for frame, number in traceback.walk_tb(error.__traceback__)
            if not self._libraries.has(frame)
        ]
        return places[-1] if places else ""

    def _run(self, line: Line, check: Callable[[], Remark | None]) -> None:
        """A check that fails must not change what the user's code does."""
        try:
            with np.errstate(all="ignore"):
                self._remarks.add(line, check())
        except Unreadable:
            message = "its values cannot be read, so overflow was not looked for"
            hint = "call it on dense tensors that have values, outside any tracing"
            self._remarks.add(line, Remark("audit-unchecked", message, hint))
        except Exception as error:
            message = f"it could not be examined: {root_cause(error)}"
            self._remarks.add(line, Remark("audit-unchecked", message, "check this line by hand"))

    def _judge(self, call: Call, result: Any, line: Line, is_direct: bool) -> None:
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not specs.is_tensor(first):
            return
        dtype = specs.dtype(first)
        self._saw_op, self._saw_float16 = True, self._saw_float16 or dtype is FLOAT16
        found = [_operand(call, value) for value in call.operands]
        operands = tuple(filter(None, found))
        if len(operands) < len(found) or any(o.dtype.max is None for o in operands):
            return
        if dtype.max is None or (call.op in ("concat", "other") and not operands):
            return
        if call.op == "cast" and not is_direct and _takes_bits(operands, dtype):
            return
        event = OpEvent(call, operands, dtype, first, partial(self._read, first))
        if call.op == "update":
            self._run(line, partial(updates.lost_update, event))
            return
        checks: list[Callable[[], Remark | None]] = [
            partial(hazards.narrowing, event),
            partial(hazards.merged_integers, event),
            partial(hazards.zero_division, event),
            partial(self._widening.check, event),
            partial(self._sums.check, event, line),
        ]
        # What a library does inside is not ported line by line, but mixed precision acts there.
        if self._target != call.mode and (is_direct or event.family == "layer"):
            compared = porting.difference, porting.other_value, defaults.other_rounding
            checks += [partial(check, event, self._target) for check in compared]
        for check in checks:
            self._run(line, check)

    def _read(self, result: Any, value: Any) -> Array:
        for owner in registry.owners(value, "audit_hooks"):
            array = self._adapters[owner].values(value, result)
            if array is None:
                raise Unreadable
            return array
        return np.asarray(value)


def _takes_bits(operands: tuple[Operand, ...], dtype: DType) -> bool:
    """As a library's random generator does."""
    return dtype in UNSIGNED and any(operand.dtype in UNSIGNED for operand in operands)


def _operand(call: Call, value: Any) -> Operand | None:
    if call.op in ("asarray", "cast") and isinstance(value, list | tuple):
        # A list of numbers counts as its widest one.
        items = [leaf for _, leaf in leaves(value)]
        kinds = (bool, int, float, complex)
        if not items or not all(type(item) in kinds for item in items):
            return None
        return number(max(items, key=lambda item: (kinds.index(type(item)), abs(item))))
    return of_value(value)
