"""One consistent smallest, tuned and largest shape for all inputs, as TensorRT wants them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dltypes.checking.judge import primed, shown
from dltypes.core.finding import Finding, Profile
from dltypes.core.matching import align, match_ports
from dltypes.core.signature import Signature, input_domain, limits_on_inputs, symbol_places
from dltypes.core.sizes import nearest_sizes
from dltypes.inference.limits import at_sizes
from dltypes.symbolic.bind import bind
from dltypes.symbolic.constraint import (
    FALSE,
    Constraint,
    at_least,
    at_most,
    bounds,
    equal,
    negate,
    substituted,
)
from dltypes.symbolic.dim import Dim, Expr, evaluate, substitute, symbol
from dltypes.symbolic.givens import Givens
from dltypes.symbolic.linear import Budget, OutOfBudget
from dltypes.symbolic.solve import DEFAULT_BUDGET, counterexample, prove

# A dim that may reach this has no maximum that anyone chose.
_ENDLESS = (1 << 31) - 1
_STEPS = 1024

_Point = dict[str, int]


def profile_of(
    model: Signature, contract: Signature | None
) -> tuple[Profile | None, list[Finding]]:
    """Both have a symbol for every input dim, and the model has the limits of its graph."""
    if any(spec.rank is None or spec.sequence for spec in model.inputs.values()):
        return None, []
    domain, values = _allowed(model, contract)
    shapes = {
        name: [substitute(dim, values) for dim in spec.shape or () if isinstance(dim, int | Expr)]
        for name, spec in model.inputs.items()
        if spec.symbols
    }
    # A dim such as `2*n + 1` gets a symbol too.
    varying = dict.fromkeys(d for shape in shapes.values() for d in shape if isinstance(d, Expr))
    names = {dim: dim.symbol or f"#{index}" for index, dim in enumerate(varying)}
    domain += (equal(symbol(name), dim) for dim, name in names.items())
    try:
        if (status := prove(FALSE, domain).status) != "refuted":
            # Where no input fits both, the contract's own findings say why.
            return None, [] if status == "proved" else [_undecided()]
        if endless := _unbounded(model, values, domain):
            return None, endless
        low, high = _corners(list(names.values()), domain)
    except OutOfBudget:
        return None, [_undecided()]
    within = [c for n in low for c in (at_least(symbol(n), low[n]), at_most(symbol(n), high[n]))]
    middle = nearest_sizes({n: (low[n] + high[n]) // 2 for n in low}, [*domain, *within]) or high

    def at(point: _Point) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(dim if isinstance(dim, int) else point[names[dim]] for dim in shape)
            for name, shape in shapes.items()
        }

    return Profile(at(low), at(middle), at(high)), _left_out(model, values, domain, within)


def _allowed(
    model: Signature, contract: Signature | None
) -> tuple[list[Constraint], dict[str, Dim]]:
    """The sizes that both allow, and what each of the model's symbols is among them."""
    # Against a contract, a limit that the exporter only assumed is a finding of its own.
    domain = input_domain(model, with_assumed=contract is None)
    values: dict[str, Dim] = {name: symbol(name) for name in model.symbols}
    if contract is None:
        return domain, values
    if not contract.inputs.known:
        return [*domain, *limits_on_inputs(model, contract.constraints)], values
    apart: dict[str, Dim] = {name: primed(name) for name in contract.symbols}
    pairs = [
        (taken, substitute(sent, apart))
        for want, have in match_ports(contract.inputs, model.inputs).pairs
        if (aligned := align(want.spec.shape, have.spec.shape))
        for _, sent, taken in aligned.dims
        if sent is not None and taken is not None
    ]
    # A cache has hundreds of dims, which the contract's few symbols stand for.
    values |= bind(pairs)
    return [
        *(substituted(part, values) for part in domain),
        *(substituted(part, apart) for part in input_domain(contract)),
        *(equal(substitute(taken, values), sent) for taken, sent in pairs),
    ], values


def _can(claim: Constraint, domain: Sequence[Constraint]) -> bool:
    return counterexample(negate(claim), domain, Budget(DEFAULT_BUDGET)) is not None


def _furthest(name: str, domain: Sequence[Constraint], start: int, end: int) -> int:
    """The size nearest to `end` that the dim can have. It has one from `start` to there."""
    reaches, step = (at_least, 1) if end > start else (at_most, -1)
    if _can(reaches(symbol(name), end), domain):
        return end
    while abs(end - start) > 1:
        middle = start + step * (abs(end - start) // 2)
        start, end = (
            (middle, end) if _can(reaches(symbol(name), middle), domain) else (start, middle)
        )
    return start


def _corners(names: Sequence[str], domain: Sequence[Constraint]) -> tuple[_Point, _Point]:
    """Two inputs that are allowed, as far apart as they can be."""
    stated = bounds(domain)
    most = {n: _furthest(n, domain, 0, stated.get(n, (0, None))[1] or 1 << 62) for n in names}
    least = {name: _furthest(name, domain, most[name], 0) for name in names}
    high = _toward(least, most, domain)
    below = [*domain, *(at_most(symbol(name), high[name]) for name in names)]
    return _toward(high, least, below), high


def _toward(start: _Point, end: _Point, domain: Sequence[Constraint]) -> _Point:
    """Where dims share a limit, as in `past + seq <= 1024`, each first gets an equal share."""

    def reached(share: int) -> list[Constraint]:
        return [
            (at_least if end[name] >= size else at_most)(
                symbol(name), size + int((end[name] - size) * share / _STEPS)
            )
            for name, size in start.items()
        ]

    if prove(FALSE, [*domain, *(equal(symbol(n), end[n]) for n in end)]).status == "refuted":
        return end
    share, beyond = 0, _STEPS
    while beyond - share > 1:
        middle = (share + beyond) // 2
        is_possible = prove(FALSE, [*domain, *reached(middle)]).status == "refuted"
        share, beyond = (middle, beyond) if is_possible else (share, middle)
    settled, point = [*domain, *reached(share)], {}
    for name in start:
        point[name] = _furthest(name, settled, start[name], end[name])
        settled.append(equal(symbol(name), point[name]))
    return point


def _unbounded(
    model: Signature, values: Mapping[str, Dim], domain: Sequence[Constraint]
) -> list[Finding]:
    findings: dict[Dim, Finding] = {}
    for name, place in symbol_places(model).items():
        if (dim := values[name]) not in findings and _can(at_least(dim, _ENDLESS), domain):
            called, axis = shown(dim), f"axis {place['axis']} of `{place['input']}`"
            message = f"`{called}`, {axis}, has no maximum, and a TensorRT profile needs one"
            hint = f"state one in the contract's `require`, as in `{called} <= 64`"
            findings[dim] = Finding("unbounded-dim", message, hint, place["input"])
    return list(findings.values())


def _left_out(
    model: Signature,
    values: Mapping[str, Dim],
    domain: Sequence[Constraint],
    within: Sequence[Constraint],
) -> list[Finding]:
    # One bound at a time: all at once would tie dims that are independent.
    answers = [*map(Givens(domain).prove, within)]
    if (outside := next((each for each in answers if each.status == "refuted"), None)) is None:
        return [] if all(each.status == "proved" for each in answers) else [_undecided()]
    message = "the dims limit each other, so the profile leaves out some inputs that are allowed"
    hint = "give each dim a range of its own in the contract, or build several profiles"
    sizes = {name: evaluate(dim, outside.witness) for name, dim in values.items()}
    return [at_sizes(Finding("partial-profile", message, hint), model, sizes)]


def _undecided() -> Finding:
    message = "the solver could not settle a profile that holds all the sizes which are allowed"
    return Finding("target-unchecked", message, "give each dim a plain range in the contract")
