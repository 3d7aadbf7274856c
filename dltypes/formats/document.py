"""Load a TOML or JSON file that people write: a contract, or a project's settings."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from dltypes.core.ports import MAX_NESTING
from dltypes.errors import FileError, excerpt
from dltypes.formats.blob import open_blob, parse_json
from dltypes.formats.header import refuse_placeholder

MAX_SIZE = 64 << 20
# The time and memory that tomllib takes grow with the square of a key's number of parts.
_LONG_KEY = re.compile(
    r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){200}""", re.M
)


def load_document(path: Path, kind: str, may_be_empty: bool = False) -> dict[str, Any]:
    text = read_text(path, kind, may_be_empty)
    document: dict[str, Any] = (
        parse_json(text, "it") if text.lstrip().startswith("{") else _toml(text, kind)
    )
    return document


def read_text(path: Path, kind: str, may_be_empty: bool = False) -> str:
    """`kind` names such a file in an error."""
    with open_blob(path) as blob:
        if blob.size or not may_be_empty:
            refuse_placeholder(blob.peek(0, 64))
        if blob.size > MAX_SIZE:
            raise FileError(
                f"it has {blob.size:,} bytes, and the limit for a {kind} is {MAX_SIZE:,}"
            )
        data = blob.read()
    not_text = FileError(f"it is not UTF-8 text, so it is not a {kind}", "save it as UTF-8")
    try:
        # PowerShell's `>` writes UTF-16, which this knows as well as UTF-8.
        text = re.sub(r"\r+\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text


def _toml(text: str, kind: str) -> dict[str, Any]:
    import tomllib

    if _LONG_KEY.search(text):
        raise FileError(f"a key is nested more than {MAX_NESTING} levels deep")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else ""
        hint = f"correct the line `{excerpt(line.strip())}`" if line.strip() else ""
        if odd := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d\ufeff]", line):
            hint += f", which has U+{ord(odd[0]):04X} in place of a plain space or quote"
        message = f"the {kind} is not valid TOML: {excerpt(str(error), 200)}"
        raise FileError(message, hint) from None
