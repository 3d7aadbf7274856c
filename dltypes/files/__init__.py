"""Model files of any format: what a file is, what it holds, and where a result may be written."""

from __future__ import annotations

import os
from pathlib import Path

from dltypes.core.signature import Signature
from dltypes.errors import DLTypesError
from dltypes.files.detect import identify
from dltypes.formats import MALFORMED, UNREADABLE, ranked, reading
from dltypes.formats.blob import damaged


def read_signatures(path: str | os.PathLike[str]) -> list[Signature]:
    """Every signature in the file, the default one first."""
    with reading(path):
        format, entry = identify(Path(path))
        try:
            signatures = format.reader().read(entry)
        except DLTypesError as error:
            raise error.at(f"cannot read it as {format.title}") from None
        except MALFORMED as error:
            raise damaged(UNREADABLE).at(f"cannot read it as {format.title}") from error
    return ranked(signatures)
