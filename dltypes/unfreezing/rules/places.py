"""What a fixed place on a freed axis means, for the ops that slice and those that index."""

from __future__ import annotations

from dltypes.inference.node import Node
from dltypes.inference.values import Shape
from dltypes.symbolic.dim import Dim, symbol, symbols_of, terms_of
from dltypes.unfreezing.tracking import Tracking

TAKES_ROWS = "it takes only some rows of the batch"
UNROLLED = "a loop over it was unrolled, with nodes of its own for each step"
KEEP_THE_LOOP = "leave that dim fixed, or export the model again with a Loop or a Scan"
_MIN_STEPS = 3


def from_either_end(tracking: Tracking, node: Node, dim: Dim, place: int) -> int:
    """The last place stays the last. Another keeps its distance from the start."""
    size = tracking.facts.old(dim) or 0
    if place == size - 1 and place > 1:
        tracking.took(node, place, dim - 1)
        return -1
    if size <= 2 * place < 2 * size:
        tracking.kept(node, place, tracking.facts.freed_in(dim))
    return place


def note_span(tracking: Tracking, node: Node, dim: Dim, start: int, end: int) -> None:
    """Refuse a length from which one span after another is taken."""
    size, spans = tracking.facts.old(dim) or 0, tracking.spans[tracking.facts.settled(dim)]
    spans.add((start, end))
    steps = max(sum(b - a == width for a, b in spans) for width in {b - a for a, b in spans})
    if steps >= min(_MIN_STEPS, size) and 2 * max(b for _, b in spans) > size:
        raise tracking.conflict(node, (dim,), UNROLLED, KEEP_THE_LOOP)


def require_line(tracking: Tracking, node: Node, dims: Shape) -> None:
    """A table's first rows are the first positions of a sequence, but not those of a picture."""
    facts = tracking.facts
    for dim in filter(facts.freed_in, dims):
        factors = (facts.factors(symbol(name)) for name in symbols_of(facts.current(dim)))
        is_merged = any(sum(not facts.has_batch(part) for part in own) > 1 for own in factors)
        is_product = any(len(monomial) > 1 for monomial in terms_of(facts.settled(dim)))
        if is_merged or (is_product and not facts.has_batch(dim)):
            cause = "a table has one row for each place of a grid of the old size"
            raise tracking.conflict(node, (dim,), cause)
