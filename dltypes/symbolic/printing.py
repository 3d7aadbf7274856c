"""Write a comparison with 0 as a person would. The text parses back to the same comparison."""

from __future__ import annotations

from dltypes.symbolic.dim import Dim, Expr, calls_in, from_terms, product, split_linear, symbol


def comparison_text(expr: Expr, relation: str) -> str:
    if text := _as_product(expr, relation) or _as_definition(expr, relation):
        return text
    plus = from_terms({m: v for m, v in expr.terms.items() if m and v > 0})
    minus = plus - expr
    if plus == 0:
        constant = expr.terms.get((), 0)
        return f"{minus + constant} <= {constant}"
    taken = {m: -v for m, v in expr.terms.items() if m and v < 0}
    if relation != ">=" and len(taken) == 1 < sum(v > 0 for m, v in expr.terms.items() if m):
        single = from_terms(taken)
        return f"{single} {relation} {expr + single}"
    return f"{plus} {relation} {minus}"


def _as_definition(expr: Expr, relation: str) -> str | None:
    """`frames == n//320 - 1`, where one dim is a function of others."""
    if relation == ">=" or next(calls_in(expr), None) is None:
        return None
    for name in sorted(expr.symbols):
        match split_linear(expr, name):
            case (1 | -1 as sign, rest):
                return f"{symbol(name)} {relation} {-sign * rest}"
    return None


def _as_product(expr: Expr, relation: str) -> str | None:
    """`(h - 4)*(w - 4) == 36`, which the normal form has multiplied out."""
    top = max(expr.terms, key=len)
    if len(top) < 2 or len(set(top)) < len(top):
        return None
    scale, factors = expr.terms[top], list[Dim]()
    for atom in top:
        others = tuple(other for other in top if other != atom)
        factors.append(from_terms({(atom,): 1}) + expr.terms.get(others, 0) // scale)
    rest = expr - scale * product(factors)
    if not isinstance(rest, int) or abs(scale) != 1 or product(factors) == from_terms({top: 1}):
        return None
    texts = (str(x) if isinstance(x, Expr) and x.symbol else f"({x})" for x in factors)
    flipped = "<=" if relation == ">=" and scale < 0 else relation
    return f"{'*'.join(texts)} {flipped} {-rest * scale}"
