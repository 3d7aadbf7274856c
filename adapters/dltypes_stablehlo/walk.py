"""Run a module's ops through their rules, and collect every op that has none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from dltypes.errors import RunError
from dltypes.ir.untranslatable import Refusal
from dltypes.symbolic.constraint import FALSE, Constraint, at_least
from dltypes.symbolic.dim import Dim
from dltypes_stablehlo.builder import Builder
from dltypes_stablehlo.control_flow import measured
from dltypes_stablehlo.module import Module, Op, Region, Type
from dltypes_stablehlo.refusals import Unsupported, for_op, for_type
from dltypes_stablehlo.tensor import FLOAT32, DType, Tensor, broadcast, common_shape, constant

Rule = TypeVar("Rule", bound=Callable[..., Any])
# A region's result as a tree: an argument's position, or an op's name and its operands.
Tree = int | tuple[Any, ...]

RULES: dict[str, Callable[..., Any]] = {}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
_ELEMENTWISE: set[str] = set()
# Ops whose results hold the indices that their operands hold, or those plus a table's length.
_PASSES_INDICES = frozenset(
    """add broadcast_in_dim concatenate convert dynamic_broadcast_in_dim dynamic_reshape
    dynamic_slice real_dynamic_slice reshape reverse select slice transpose""".split()
)


def rule(*names: str, elementwise: bool = False) -> Callable[[Rule], Rule]:
    """A rule takes a `Step` and the operands. An elementwise one must not read the op's shapes."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        _ELEMENTWISE.update(names if elementwise else ())
        return function

    return register


def complex_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for an op that takes or gives complex numbers."""

    def register(function: Rule) -> Rule:
        COMPLEX_RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Walk:
    def __init__(self, module: Module, builder: Builder) -> None:
        self.module, self.builder = module, builder
        # Functions do not recurse, so one table serves every call.
        self.values: dict[int, Tensor] = {}
        self.refusals: dict[Refusal, None] = {}
        self.limits: list[Constraint] = []
        self.index_limits: dict[str, int] = {}
        self.index_inputs: dict[Tensor, frozenset[str]] = {}
        # The op that made each tensor, and its operands.
        self.history: dict[Tensor, tuple[Op, list[Tensor]]] = {}
        # For `refine`: each GELU with its operand, and each Max or Min of floats with its dtype.
        self.gelus: dict[ir.Value, Tensor] = {}
        self.extremes: dict[ir.Value, DType] = {}
        self._stack: list[Op] = []
        self._is_mapped = False

    def run(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            outer = self.builder.label
            self.builder.label = op.label or outer
            self._stack.append(op)
            self.values.update(zip(op.results, self._results(op), strict=True))
            self._stack.pop()
            self.builder.label = outer
        return [self.values[result] for result in region.results]

    def map(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Apply a function of scalars to each element."""
        was_mapped, self._is_mapped = self._is_mapped, True
        results = self.run(region, arguments)
        self._is_mapped = was_mapped
        return [broadcast(x, common_shape(*arguments)) for x in results]

    def operands_of(self, x: Tensor, *names: str) -> list[Tensor]:
        """Return the operands of the op that made `x`, if it has one of the names."""
        op, operands = self.history.get(x, (None, []))
        return operands if op and op.name in names else []

    def trees(self, region: Region) -> dict[int, Tree]:
        """Return what each of the region's values computes. Equal trees are equal values."""
        found: dict[int, Tree] = {value: i for i, value in enumerate(region.arguments)}
        for op in region.ops:
            name = op.attributes.get("comparison_direction", op.name)
            details = (f"{op.attributes}{op.types}",) if name in ("constant", "func.call") else ()
            operands = [found.get(value, ("outer", value)) for value in op.operands]
            for index, result in enumerate(op.results):
                which = [("result", index)] if index else []
                found[result] = (name, *operands, *details, *which)
        return found | {value: ("outer", value) for value in region.results if value not in found}

    def stand_in(self, declared: Type) -> Tensor:
        """Make up a value for one that was refused, so that the ops after it are looked at too."""
        value = self.builder.value("refused")
        x = measured(self.builder, value, declared.dtype or FLOAT32, declared.shape)
        if x.dtype.kind != "c":
            return x
        part = replace(x, dtype=np.finfo(x.dtype).dtype)
        return replace(x, parts=(part, part))

    def _results(self, op: Op) -> Sequence[Tensor]:
        operands = [self.values[value] for value in op.operands]
        try:
            results = self._translate(op, operands)
        except Unsupported as error:
            source = next(filter(None, (each.source for each in reversed(self._stack))), None)
            self.refusals[Refusal(error.what, source, error.hint)] = None
            return [self.stand_in(declared) for declared in op.types]
        except Exception:
            if not self.refusals:  # After a refusal, a stand-in may not be what a rule expects.
                raise
            return [self.stand_in(declared) for declared in op.types]
        if len(results) == 1 and results[0] not in operands and op.name != "func.call":
            self.history.setdefault(results[0], (op, operands))
        if op.name in _PASSES_INDICES and results[0].dtype.kind in "iu":
            names = (self.index_inputs.get(x, ()) for x in operands)
            self.index_inputs[results[0]] = frozenset().union(*names)
        return results

    def _translate(self, op: Op, operands: list[Tensor]) -> Sequence[Tensor]:
        dtypes = [x.dtype for x in operands] + [each.dtype or FLOAT32 for each in op.types]
        is_complex = any(dtype.kind == "c" for dtype in dtypes)
        function = RULES.get(op.name) or COMPLEX_RULES.get(op.name)
        if function is None:
            raise for_op(op.name)
        if is_complex and (self._is_mapped or not (function := COMPLEX_RULES.get(op.name))):
            raise Unsupported(f"`{op.name}` of complex numbers", for_type("complex").hint)
        for declared in op.types:
            if declared.dtype is None and op.name not in ("func.call", "while", "case", "if"):
                raise for_type(declared.element)
        step = Step(self, op)
        if self._is_mapped and op.name not in _ELEMENTWISE and any(x.rank for x in operands):
            if op.name in ("broadcast_in_dim", "reshape") and op.types[0].shape == ():
                return operands
            what = f"`{op.name}` inside a reducer or a comparator"
            raise Unsupported(what, "use only elementwise ops there")
        shape = op.types[0].shape if len(op.types) == 1 and not is_complex else ()
        if 0 in shape and None not in shape:
            return [broadcast(constant(self.builder, np.zeros((), step.dtype)), step.shape)]
        result = function(step, *operands)
        results = [result] if isinstance(result, Tensor) else result
        if not self._is_mapped and not self.refusals:
            for x, declared in zip(results, op.types, strict=True):
                _check(op, x, declared)
        return results


@dataclass(frozen=True)
class Step:
    """An op as its rule sees it."""

    walk: Walk
    op: Op

    def __getitem__(self, name: str) -> Any:
        return self.op.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        found = self.op.attributes.get(name)
        return default if found is None else found

    def window_count(self, length: Dim, span: Dim, stride: Dim) -> Dim:
        """Count the windows. Where none fits, XLA gives an empty result, and Conv and pools fail or
        make up a value, so that one fits becomes a limit of the model."""
        builder, fits = self.builder, at_least(length - span, 0)
        if fits != FALSE and builder.is_size(length - span) and not builder.holds(fits):
            builder.assume(fits)
            self.walk.limits.append(fits)
        return builder.most((length - span) // stride + 1, 0)

    @property
    def builder(self) -> Builder:
        return self.walk.builder

    @property
    def dtype(self) -> DType:
        """Return the dtype of the first result."""
        return self.op.types[0].dtype or FLOAT32

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the first result, for an op in which that is fixed."""
        sizes = tuple(dim for dim in self.op.types[0].shape if dim is not None)
        if len(sizes) < len(self.op.types[0].shape):
            raise Unsupported(f"`{self.op.name}` to a bounded size", "export it with jax.export")
        return sizes

    @property
    def body(self) -> Region:
        """Return the op's region, or the function that a custom call has in its place."""
        if self.op.regions:
            return self.op.regions[0]
        return self.walk.module.function(self["called_computations"][0])


def _check(op: Op, x: Tensor, declared: Type) -> None:
    if not declared.admits(x.dtype, x.shape):
        raise RunError(
            f"`{op.name}` at {op.source or op.label} should give {declared.dtype}"
            f"{list(declared.shape)}, but was translated to {x.dtype}{list(x.shape)}",
            "check the inputs' shapes; if they are right, report this as a bug in dltypes",
        )
