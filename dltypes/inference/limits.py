"""From what each node needs to the few limits that a person would state, each with its cause."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dltypes.core.finding import Finding
from dltypes.core.signature import Signature, input_domain
from dltypes.core.sizes import elements_at
from dltypes.core.spec import with_symbols
from dltypes.errors import listing
from dltypes.inference.analysis import ENDLESS, Need, Site
from dltypes.symbolic.constraint import (
    FALSE,
    TRUE,
    Comparison,
    Constraint,
    all_of,
    at_most,
    comparisons_in,
    conjuncts,
    describe,
    map_comparisons,
    unequal,
)
from dltypes.symbolic.dim import symbol
from dltypes.symbolic.simplify import implies, simplest
from dltypes.symbolic.solve import DEFAULT_BUDGET, is_impossible, prove, smallest_sizes

_REQUIRE = "state it in the contract's `require`"
_MAX_ELEMENTS = 1 << 40
_FROZEN_FIX = "a size was traced into the graph as a number: export with that dim dynamic"


@dataclass(frozen=True)
class Limit:
    """Constraints that one node causes, and the finding if nothing declares them."""

    constraints: tuple[Constraint, ...]
    finding: Finding


def limits_of(needs: Sequence[Need], model: Signature, domain: Sequence[Constraint]) -> list[Limit]:
    if needs and is_impossible([*domain, *(need.constraint for need in needs)]):
        return [Limit((FALSE,), _conflict(needs, model, domain))]
    constraints = _restated(needs, tuple(domain))
    by_cause: dict[tuple[Site, bool], list[tuple[Constraint, Need, dict[str, int]]]] = {}
    limits = []
    # The questions share one budget, since each is about all the limits and every symbol.
    budget = DEFAULT_BUDGET // max(1, len(constraints) * len(model.symbols) // 8)
    for part in constraints:
        others = [other for other in constraints if other != part]
        answer = prove(part, [*domain, *others], budget)
        answer = answer if answer.status == "refuted" else prove(part, domain)
        if answer.status == "refuted" and _is_out_of_reach(model, answer.witness):
            continue
        if answer.status == "refuted":
            broken = [need for need in needs if not need.constraint.holds(answer.witness)]
            need = next((n for n in broken if n.constraint.symbols & part.symbols), broken[0])
            group = [other for other in constraints if other.symbols == part.symbols]
            cause = need.site, _is_frozen(group, domain)
            by_cause.setdefault(cause, []).append((part, need, answer.witness))
        elif answer.status == "unknown":
            message = f"the graph needs `{part}`, and the solver could not decide when that holds"
            hint = "run the model at the sizes that you need"
            limits.append(Limit((part,), Finding("graph-unchecked", message, hint)))
    for (_, is_frozen), found in by_cause.items():
        parts, (_, need, witness) = tuple(part for part, _, _ in found), found[0]
        code, message, hint = _wording(parts, is_frozen)
        limits.append(Limit(parts, at_sizes(_blamed(need, code, message, hint), model, witness)))
    return limits


def _is_out_of_reach(model: Signature, sizes: Mapping[str, int]) -> bool:
    """Whether the smallest input that breaks a limit is larger than any real tensor."""
    with suppress(ZeroDivisionError):
        return elements_at(model.inputs.values(), sizes) >= _MAX_ELEMENTS
    return False


def undeclared(limits: Sequence[Limit], declared: Signature) -> list[Finding]:
    domain = input_domain(declared)
    return [
        limit.finding
        for limit in limits
        if prove(all_of(limit.constraints), domain).status != "proved"
    ]


def at_sizes(finding: Finding, model: Signature, sizes: Mapping[str, int]) -> Finding:
    witness = {name: sizes.get(name, 1) for name in model.symbols}
    example = {name: str(with_symbols(spec, witness)) for name, spec in model.inputs.items()}
    return replace(finding, witness=witness, example=example or None)


def has_few_sizes(name: str, constraints: Sequence[Constraint]) -> bool:
    """One or two."""
    for _ in range(3):
        answer = prove(FALSE, constraints)
        if answer.status != "refuted":
            return answer.status == "proved"
        constraints = [*constraints, unequal(symbol(name), answer.witness[name])]
    return False


def _restated(needs: Sequence[Need], domain: tuple[Constraint, ...]) -> tuple[Constraint, ...]:
    """The needs on the same symbols are often one limit, as the halvings of a U-Net are."""
    groups: dict[frozenset[str], list[Constraint]] = {}
    for part in conjuncts(need.constraint for need in needs):
        groups.setdefault(part.symbols, []).append(part)
    found: tuple[Constraint, ...] = ()
    for symbols in sorted(groups, key=len):
        given = (*domain, *found)
        found += conjuncts([_within_reach(simplest(all_of(groups[symbols]), given), given)])
    kept = list(found)
    for part in found:
        if implies([*domain, *(other for other in kept if other != part)], part):
            kept.remove(part)
    return tuple(kept)


def _within_reach(limit: Constraint, given: tuple[Constraint, ...]) -> Constraint:
    """Without the bounds that only an endless dim meets, which come from "to the end"."""

    def settled(comparison: Comparison) -> Constraint:
        if abs(comparison.expr.terms.get((), 0)) < ENDLESS // 2:
            return comparison
        return TRUE if comparison.holds(dict.fromkeys(comparison.symbols, 1)) else FALSE

    if (plain := map_comparisons(limit, settled)) == limit:
        return limit
    real = [*given, *(at_most(symbol(name), ENDLESS - 1) for name in limit.symbols)]
    is_same = implies([*real, plain], limit) and implies([*real, limit], plain)
    return simplest(plain, given) if is_same else limit


def _is_frozen(group: Sequence[Constraint], domain: Sequence[Constraint]) -> bool:
    """A symbol has one or two sizes, or several symbols have a fixed product."""
    for part in group:
        if isinstance(part, Comparison) and part.relation == "==" and len(part.symbols) > 1:
            constant, terms = part.expr.terms.get((), 0), list(part.expr.terms)
            if constant and len(terms) == 2 and all(isinstance(a, str) for a in terms[0]):
                return True
    return len(group[0].symbols) <= 2 and any(
        has_few_sizes(name, [*domain, *group]) and not has_few_sizes(name, domain)
        for name in group[0].symbols
    )


def _wording(parts: Sequence[Constraint], is_frozen: bool) -> tuple[str, str, str]:
    text, names = " and ".join(_grouped(describe(parts))), sorted(all_of(parts).symbols)
    if is_frozen:
        subject = f"{listing(names)} {'is' if len(names) == 1 else 'are'} declared dynamic"
        message = f"{subject}, but the graph only runs at `{text}`"
        return "frozen-dim", message, f"{_FROZEN_FIX}, or declare its size"
    message = f"the graph only runs where `{text}`, which nothing declares"
    if any(map(_relates, comparisons_in(all_of(parts)))):
        return "hidden-tie", message, f"give dims that agree one name, or {_REQUIRE}"
    is_range = "%" not in text
    return (
        "hidden-limit",
        message,
        f"{'keep inputs within it' if is_range else 'pad inputs to fit'}, and {_REQUIRE}",
    )


def _relates(comparison: Comparison) -> bool:
    """`total >= past + seq` does, and `past + seq <= 1024` does not."""
    signs = {value > 0 for monomial, value in comparison.expr.terms.items() if monomial}
    return len(comparison.symbols) > 1 and (len(signs) > 1 or comparison.relation != ">=")


def _grouped(texts: list[str]) -> list[str]:
    return [f"({text})" if " or " in text and len(texts) > 1 else text for text in texts]


def _blamed(need: Need, code: str, message: str, hint: str) -> Finding:
    site = replace(need.site, action=f"{need.site.action}: {need.reason}")
    return site.finding(code, message, hint)


def _conflict(needs: Sequence[Need], model: Signature, domain: Sequence[Constraint]) -> Finding:
    met = list(domain)
    for need in needs:
        if is_impossible([*met, need.constraint]):
            break
        met.append(need.constraint)
    hint = "fix the shapes that reach that node, or correct the declared inputs"
    finding = _blamed(need, "shape-conflict", "the graph runs at no input size", hint)
    sizes = smallest_sizes(met)
    return finding if sizes is None else at_sizes(finding, model, sizes)
