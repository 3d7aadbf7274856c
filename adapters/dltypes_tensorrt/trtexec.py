"""The `trtexec` command that builds an engine."""

from __future__ import annotations

import shlex
from pathlib import PurePath

from dltypes.core.finding import Finding, Profile
from dltypes.errors import listing


def command(file: str, profile: Profile) -> str | Finding:
    """For a POSIX shell. trtexec refuses shapes for a model that has no dynamic input."""
    # It splits at commas and at single quotes, and has no way to escape either.
    if odd := [n for n in profile.max if "," in n or "'" in n or not n.isprintable()]:
        message = f"trtexec cannot be given the shapes of {listing(odd)}, because of the name"
        hint = "rename the input, or pass the JSON report's profile to TensorRT's own API"
        return Finding("target-risk", message, hint, odd[0])
    words = ["trtexec", f"--onnx={file}", f"--saveEngine={PurePath(file).with_suffix('.engine')}"]
    for point, shapes in profile.to_dict().items() if profile.max else ():
        listed = (f"{_quoted(name)}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
        words.append(f"--{point}Shapes={','.join(listed)}")
    return shlex.join(words)


def _quoted(name: str) -> str:
    return f"'{name}'" if ":" in name else name
