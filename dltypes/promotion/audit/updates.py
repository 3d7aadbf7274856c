"""An indexed update, such as JAX's `x.at[i].add(value)`, whose result keeps the dtype of `x`."""

from __future__ import annotations

import numpy as np

from dltypes.core.dtype import HALVES
from dltypes.promotion import advice, values
from dltypes.promotion.audit import hazards
from dltypes.promotion.audit.lines import Remark
from dltypes.promotion.audit.observations import OpEvent


def lost_update(event: OpEvent) -> Remark | None:
    """The options have the result in float64, and for a sum that of the terms' magnitudes."""
    true = event.read(event.options["exact"])
    wrong = values.far_apart(event.actual, true) & np.isfinite(true)
    if wrong.any():
        got, right = (values.shown(array[wrong][0]) for array in (event.actual, true))
        is_whole = event.dtype.eps is None and (true[wrong] % 1 == 0).all()
        wider = ("int32" if abs(true[wrong]).max() < 2**31 else "int64") if is_whole else "float32"
        return Remark(
            "narrowing",
            f"`{event}` keeps the dtype {event.dtype}, and gives {got} in place of {right}",
            advice.cast_first(event.framework, wider),
        )
    if event.dtype not in HALVES or "magnitudes" not in event.options:
        return None
    size, terms = (event.read(event.options[key]) for key in ("magnitudes", "counts"))
    return hazards.inaccurate(event, f"`{event}` adds up", int(terms.max(initial=0)), true, size)
