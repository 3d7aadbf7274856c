"""Hold one tensor of a model against the contract's entry for it, in all but its dims."""

from __future__ import annotations

import struct
from dataclasses import dataclass, replace
from typing import Literal

from dltypes.checking.judge import NOT_STORED, Judge, shown
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.matching import align
from dltypes.core.ports import Port
from dltypes.core.spec import Quantization, Shape, TensorSpec, Variadic
from dltypes.symbolic.constraint import all_of, equal
from dltypes.symbolic.dim import Dim

Role = Literal["input", "output", "parameter"]

_CONTAINERS = {False: "a single tensor", True: "a sequence"}
_NO_RANK = "its rank is not known"


@dataclass(frozen=True)
class DimClause:
    """The model's dim `have` must be the contract's dim `want`."""

    place: str
    port: str
    want: Dim
    have: Dim


class TensorPair:
    """An input must take all that is sent, and a result must be within what is promised."""

    def __init__(self, judge: Judge, role: Role, want: Port, have: Port) -> None:
        self.judge = judge
        self.want = want
        self.have = have
        self.subject = f"{role} `{have.name}`"
        if want.name != have.name:
            self.subject += f" (paired with `{want.name}`)"
        self.is_input = role == "input"
        self.inner, self.outer = (want.spec, have.spec) if self.is_input else (have.spec, want.spec)

    def check(self, spans: dict[str, Shape]) -> list[DimClause]:
        """Returns what the dims must meet. `spans` gathers what each `*name` stands for."""
        self._check_dtype()
        self._check_container()
        self._check_quantization()
        aligned = align(self.outer.shape, self.inner.shape)
        if aligned is None:
            self._report_rank()
            return []
        if aligned.span:
            self._check_span(*aligned.span, spans)
        return [
            DimClause(
                f"axis {axis} of {self.subject}",
                self.have.name,
                *((inner, outer) if self.is_input else (outer, inner)),
            )
            for axis, outer, inner in aligned.dims
            if outer is not None and inner is not None
        ]

    def _check_dtype(self) -> None:
        outside = self.inner.dtypes - self.outer.dtypes
        actual, expected = self.have.spec.dtype_text, self.want.spec.dtype_text
        if outside and (self.is_input or outside == self.inner.dtypes):
            sent = replace(self.inner, dtypes=frozenset([min(outside, key=_familiar_first)]))
            self._mismatch("dtype-mismatch", actual, expected, sent)
        elif outside:
            self._unproved(f"is {expected}", NOT_STORED)

    def _check_container(self) -> None:
        if self.inner.sequence != self.outer.sequence:
            actual, expected = (_CONTAINERS[port.spec.sequence] for port in (self.have, self.want))
            self._mismatch("sequence-mismatch", actual, expected, self.inner)
        if not self.is_input and self.inner.optional and not self.outer.optional:
            message = f"{self.subject} is optional, but {self.judge.other} promises it always"
            hint = "mark it `optional` in the contract"
            self.judge.findings.append(Finding("missing-output", message, hint, self.have.name))

    def _check_quantization(self) -> None:
        actual, pinned = self.have.spec.quantization, self.want.spec.quantization
        if pinned and not actual:
            self._unproved("has the stated quantization", NOT_STORED)
        elif pinned and actual and (key := _differing_field(actual, pinned, self.have.spec.rank)):
            stored = f"quantized with {key} = {actual.fields().get(key)}"
            expected = f"{key} = {pinned.fields()[key]}"
            self._mismatch("quantization-mismatch", stored, expected, self.inner)
        schemes = self.have.spec.scheme, self.want.spec.scheme
        if schemes[1] and schemes[0] != schemes[1]:
            stored = f"in {schemes[0]}" if schemes[0] else "not quantized"
            self._mismatch("quantization-mismatch", stored, str(schemes[1]), self.inner)

    def _report_rank(self) -> None:
        if self.inner.rank is None and (not self.is_input or self.outer.rank is None):
            self._unproved(f"fits {self.want.spec}", _NO_RANK)
        else:
            actual, expected = _with_rank(self.have.spec), _with_rank(self.want.spec)
            self._mismatch(
                "rank-mismatch", actual, expected, _of_other_rank(self.inner, self.outer)
            )

    def _check_span(self, name: str, span: Shape, spans: dict[str, Shape]) -> None:
        if name not in spans:
            spans[name] = span
            return
        earlier = spans[name]
        failure = Finding(
            "dim-mismatch",
            f"`*{name}` stands for {shown(list(span))} in {self.subject}, "
            f"but for {shown(list(earlier))} elsewhere",
            "write `...` for dims that need not be the same",
            self.have.name,
        )
        if any(isinstance(axis, Variadic) for axis in (*earlier, *span)):
            if earlier != span or Variadic() in span:
                self._unproved(f"has the dims `*{name}`", _NO_RANK)
        elif (aligned := align(earlier, span)) is None:
            self.judge.fail(replace(failure, code="rank-mismatch"))
        else:
            claim = all_of(equal(a or 0, b or 0) for _, a, b in aligned.dims)
            self.judge.decide(claim, failure, f"{self.subject} has the dims `*{name}`")

    def _mismatch(self, code: str, actual: str, expected: str, sent: TensorSpec) -> None:
        verb = "allows" if self.is_input else "promises"
        message = f"{self.subject} is {actual}, but {self.judge.other} {verb} {expected}"
        hint = f"export the model to match, or change the contract and its callers to {actual}"
        failure = Finding(code, message, hint, self.have.name)
        self.judge.fail(failure, {self.want.name: sent} if self.is_input else None)

    def _unproved(self, predicate: str, reason: str) -> None:
        self.judge.unproved(self.have.name, f"{self.subject} {predicate}", reason)


def _familiar_first(dtype: DType) -> tuple[bool, str]:
    return dtype.name not in ("float16", "float32", "float64", "int32", "int64"), dtype.name


def _with_rank(spec: TensorSpec) -> str:
    return f"{shown(spec)} ({'any rank' if spec.rank is None else f'rank {spec.rank}'})"


def _of_other_rank(sent: TensorSpec, taken: TensorSpec) -> TensorSpec:
    """A spec within `sent` whose rank is not that of `taken`."""
    shape = (Variadic(),) if sent.shape is None else sent.shape
    filler = (1,) if len(shape) - 1 == taken.rank else ()
    axes = (dim for axis in shape for dim in (filler if isinstance(axis, Variadic) else (axis,)))
    return replace(sent, shape=tuple(axes), quantization=None)


def _differing_field(actual: Quantization, pinned: Quantization, rank: int | None) -> str | None:
    def comparable(key: str, value: object) -> object:
        if key == "axis":
            return value % rank if isinstance(value, int) and rank else value
        # Scales are stored as float32, and one value may stand for every channel.
        values = value if isinstance(value, list) else [value]
        values = [struct.pack("f", v) if key == "scale" and v else v for v in values]
        return values[0] if len(set(values)) == 1 else values

    stored = actual.fields()
    fields = pinned.fields().items()
    return next((k for k, v in fields if comparable(k, stored.get(k)) != comparable(k, v)), None)
