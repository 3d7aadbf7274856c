"""The start of a file, by which its format is told, and what must not be read any further."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path

from dltypes.errors import FileError
from dltypes.formats.blob import Blob, damaged

_EXPORT_FROM_TORCH = "save the model with torch.export.save, or convert its weights to safetensors"


class Header:
    """`head` has the first 64 bytes of an open file."""

    def __init__(self, path: Path, blob: Blob) -> None:
        self.path, self.blob, self.head = path, blob, blob.peek(0, 64)

    @cached_property
    def members(self) -> list[str] | None:
        """The names in a zip archive. None for any other file."""
        if not self.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return None
        from dltypes.formats.archive import open_archive

        with open_archive(self.path) as archive:
            return list(archive.names)

    def has_nested(self, name: str) -> bool:
        """Whether it is a zip archive with that member in a top-level folder, as torch writes."""
        return any(member.partition("/")[2] == name for member in self.members or ())


class PickledWeights(FileError):
    """A `torch.save` file: it has no signature to read, but its weights can be converted."""


class TorchScript(FileError):
    """It has no signature to read, but it can be converted."""


def refuse_placeholder(head: bytes) -> None:
    """Refuse what a failed checkout or download leaves in a file's place."""
    if not head:
        raise damaged("the file is empty")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(
            "it is a Git LFS pointer, not the file itself",
            "run `git lfs pull`; in GitHub Actions, check out with `lfs: true`",
        )
    if re.match(rb"\s*<(!doctype html|html|\?xml)", head, re.IGNORECASE):
        raise FileError("it is a web page, not a model", "download the raw file")


def refuse_pickle(header: Header) -> None:
    """Refuse what `torch.save`, `torch.jit.save` or `pickle` wrote."""
    if re.match(rb"\x80[\x02-\x05][\x8a\x95}\]c(]", header.head):
        raise PickledWeights("it is a pickle, which cannot be read safely", _EXPORT_FROM_TORCH)
    if header.has_nested("data.pkl") and header.has_nested("constants.pkl"):
        hint = "`dltypes convert` takes it with --trust and --input; or use torch.export.save"
        raise TorchScript("it is a TorchScript model, which stores no types", hint)
    if header.has_nested("data.pkl"):
        raise PickledWeights("it is a torch.save pickle, not an export", _EXPORT_FROM_TORCH)
