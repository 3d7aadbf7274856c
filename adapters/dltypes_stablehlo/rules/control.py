"""Calls, branches and loops, and the ops that only instruct the compiler."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from dltypes.errors import RunError, excerpt
from dltypes.symbolic.constraint import FALSE, TRUE
from dltypes.symbolic.dim import Dim, Expr, symbol
from dltypes_stablehlo import control_flow
from dltypes_stablehlo.module import Region
from dltypes_stablehlo.refusals import Unsupported
from dltypes_stablehlo.rules.elementwise import FLOAT32_ONLY
from dltypes_stablehlo.rules.sorting import top_k
from dltypes_stablehlo.tensor import FLOAT64, INT32, INT64, Tensor, apply, cast, scalar, where
from dltypes_stablehlo.walk import Step, Walk, rule

_FLOOR_DIVISION = re.compile(r"(divmod|floor_divide|remainder)(_\d+)*")
_PROBES = [(7, 2), (-7, 2), (7, -3), (-6, 3), (-7, -4), (0, 5)]


@rule("func.call", elementwise=True)
def call(step: Step, *operands: Tensor) -> list[Tensor]:
    function = step.walk.module.function(step["callee"])
    found = _FLOOR_DIVISION.fullmatch(step["callee"])
    if found and (sizes := _divided_sizes(step, found[1], function, operands)):
        return sizes
    return step.walk.run(function, operands)


@rule("composite", elementwise=True)
def composite(step: Step, *operands: Tensor) -> Tensor | list[Tensor]:
    name = step["name"]
    if name in FLOAT32_ONLY and step.dtype != FLOAT64:
        return apply(FLOAT32_ONLY[name], *operands)
    if name == "chlo.top_k":
        return top_k(operands[0], step["composite_attributes"]["k"])
    return step.walk.run(step.walk.module.function(step["decomposition"]), operands)


@rule(
    *(name.replace("chlo", "@mhlo") for name in FLOAT32_ONLY if name != "chlo.atan"),
    elementwise=True,
)
def older_function(step: Step, x: Tensor) -> Tensor:
    """Older releases of JAX write a custom call, which has no definition to fall back on."""
    name = step.op.name.removeprefix("@")
    if x.dtype == FLOAT64:
        raise Unsupported(f"`{name}` of float64", "export it with a newer JAX, or in float32")
    return apply(FLOAT32_ONLY[name.replace("mhlo", "chlo")], x)


@rule("map")
def map_elements(step: Step, *operands: Tensor) -> list[Tensor]:
    return step.walk.map(step.body, operands)


@rule(
    *"""optimization_barrier sdy.sharding_constraint sdy.reshard builtin.unrealized_conversion_cast
    @Sharding @LayoutConstraint @annotate_device_placement @xla.sdy.FuncResultSharding""".split(),
    elementwise=True,
)
def unchanged(step: Step, *operands: Tensor) -> Sequence[Tensor]:
    return operands


@rule("@shape_assertion")
def shape_assertion(step: Step, condition: Tensor, *shown: Tensor) -> list[Tensor]:
    if len(step.builder.scopes) > 1 or condition.origin[0] != "claim":
        return []
    if (claim := condition.origin[1]) == FALSE or condition.uniform is False:
        message = excerpt(step.get("error_message", ""), 300)
        raise RunError(f"the inputs' shapes do not fit the module: {message}", "give other sizes")
    if claim != TRUE and all(step.builder.is_size(symbol(name)) for name in claim.symbols):
        step.builder.assume(claim)
        step.walk.limits.append(claim)
    return []


@rule("if")
def if_else(step: Step, condition: Tensor) -> list[Tensor]:
    first, second = step.op.regions
    walk = step.walk
    return control_flow.branch(condition, lambda: walk.run(first, []), lambda: walk.run(second, []))


@rule("case")
def case(step: Step, index: Tensor) -> list[Tensor]:
    """An index out of range takes the last branch."""
    regions, walk = step.op.regions, step.walk

    def from_branch(number: int) -> list[Tensor]:
        if number == len(regions) - 1:
            return walk.run(regions[number], [])
        return control_flow.branch(
            index.equals(number),
            lambda: walk.run(regions[number], []),
            lambda: from_branch(number + 1),
        )

    return from_branch(0)


@rule("while")
def while_loop(step: Step, *initial: Tensor) -> list[Tensor]:
    (condition, body), walk, builder = step.op.regions, step.walk, step.builder
    varying = [i for i, value in enumerate(body.arguments) if body.results[i] != value]
    counter, count = _counting(walk, condition, body, initial, varying) or (None, None)
    carried = [index for index in varying if index != counter]

    def whole(state: Sequence[Tensor], number: Dim | None = None) -> list[Tensor]:
        values = dict(enumerate(initial)) | dict(zip(carried, state, strict=True))
        if counter is not None and number is not None:
            values[counter] = initial[counter] + scalar(builder, number, initial[counter].dtype)
        return list(values.values())

    def advance(number: Dim, state: list[Tensor]) -> list[Tensor]:
        results = walk.run(body, whole(state, number))
        return [results[index] for index in carried]

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        return walk.run(condition, whole(state))[0]

    state = [initial[index] for index in carried]
    final = control_flow.loop(builder, state, advance, count, goes_on if count is None else None)
    return whole(final, count)


def _counting(
    walk: Walk, condition: Region, body: Region, initial: Sequence[Tensor], varying: list[int]
) -> tuple[int, Dim] | None:
    """For `while i < n: ...; i += 1`, return the position of `i` and the number of steps."""
    test = next((op for op in condition.ops if op.results == condition.results), None)
    if test is None or test.attributes.get("comparison_direction") != "LT":
        return None
    changing = {condition.arguments[index]: index for index in varying}
    if (counter := changing.get(test.operands[0])) is None:
        return None
    add = next((op for op in body.ops if op.results == (body.results[counter],)), None)
    if add is None or add.name != "add" or add.operands[0] != body.arguments[counter]:
        return None
    stride = _invariant(walk, body, add.operands[1], initial, varying)
    end = _invariant(walk, condition, test.operands[1], initial, varying)
    if stride is None or stride.uniform != 1 or end is None or end.dtype not in (INT32, INT64):
        return None
    start, stop = cast(initial[counter], INT64), cast(end, INT64)
    if start.uniform is not None and stop.uniform is not None:
        return counter, walk.builder.most(stop.uniform - start.uniform, 0)
    return counter, walk.builder.new_symbol(where(start < stop, stop - start, 0).value)


def _invariant(
    walk: Walk, region: Region, value: int, initial: Sequence[Tensor], varying: list[int]
) -> Tensor | None:
    """Compute a value of a loop's region, if it is the same at every step."""
    changing = {region.arguments[index] for index in varying}
    for op in region.ops:
        if op.regions or changing.intersection(op.operands):
            changing.update(op.results)
    if value in changing:
        return None
    needed, ops = {value}, []
    for op in reversed(region.ops):
        if needed.intersection(op.results):
            needed.update(op.operands)
            ops.append(op)
    return walk.run(Region(region.arguments, region.types, tuple(ops[::-1]), (value,)), initial)[0]


def _divided_sizes(
    step: Step, name: str, function: Region, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """JAX spells `//` and `%` of sizes with signs and selects, which hide the expression."""
    items: list[Any] = [
        x.uniform if x.rank == 0 and x.dtype.kind == "i" else None for x in operands
    ]
    if len(items) < 2 or None in items or not any(isinstance(i, Expr) for i in items[-2:]):
        return None

    def expected(a: Dim, b: Dim) -> list[Dim]:
        return {"divmod": [a // b, a % b], "floor_divide": [a // b], "remainder": [a % b]}[name]

    def found(*pair: int) -> list[Dim]:
        numbers = (scalar(x.builder, n, x.dtype) for n, x in zip(pair, operands[-2:], strict=True))
        return [x.uniform for x in step.walk.run(function, [*operands[:-2], *numbers])]

    # The name alone is not proof: a user's function can have it too.
    if not step.builder.ordered(1, items[-1]) or any(found(*p) != expected(*p) for p in _PROBES):
        return None
    return [scalar(step.builder, dim, step.dtype) for dim in expected(*items[-2:])]
