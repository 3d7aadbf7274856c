"""Keep a framework's remarks on its own internals from the user."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_logging(up_to: int = logging.CRITICAL) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, up_to))
    try:
        yield
    finally:
        logging.disable(before)
