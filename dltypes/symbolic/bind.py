"""Work out a pattern's symbols from the dims that stand in their places."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dltypes.symbolic.dim import Dim, split_linear, substitute, symbols_of


def bind(
    pairs: Iterable[tuple[Dim, Dim]], known: Mapping[str, Dim] | None = None
) -> dict[str, Dim]:
    """For `(pattern, actual)` pairs, the only values of the patterns' symbols that could fit.

    The caller still has to check that they do: `2*n` against 7 gives n = 3. The order of the pairs
    does not decide what is found. A symbol that no pattern pins down, as in `a*b`, is left out.
    """
    values = dict(known or {})
    # Bare symbols first, so that `n` is preferred to `2*n`.
    waiting = sorted(pairs, key=lambda pair: str(pair[0]) not in symbols_of(pair[0]))
    while True:
        count = len(values)
        for pattern, actual in waiting:
            unknown = [name for name in symbols_of(pattern) if name not in values]
            if len(unknown) == 1 and (parts := split_linear(pattern, name := min(unknown))):
                coefficient, rest = parts
                try:
                    values[name] = (actual - substitute(rest, values)) // coefficient
                except ZeroDivisionError:
                    continue
        if len(values) == count:
            return values
