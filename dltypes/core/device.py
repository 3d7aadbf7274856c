"""One name for a device, whichever framework's it is."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from dltypes.errors import UsageError, excerpt

# torch calls AMD's GPUs `cuda` too.
_KINDS = {"gpu": "cuda", "rocm": "cuda", "metal": "mps", "xla": "tpu"}
# TensorFlow's full names start with this.
_LOCAL_PREFIX = r"(?:/job:localhost)?(?:/replica:0)?(?:/task:0)?/?(?:(?:physical_)?device:)?"


class Device(NamedTuple):
    """With no `number`, it stands for any device of the kind."""

    kind: str
    number: int | None = None

    def includes(self, other: Device | None) -> bool:
        return other is not None and self.kind == other.kind and self.number in (None, other.number)

    def __str__(self) -> str:
        return self.kind if self.number is None else f"{self.kind}:{self.number}"


CPU = Device("cpu", 0)


def device_named(kind: str, number: int | None) -> Device:
    return Device(_KINDS.get(kind.lower(), kind.lower()), number)


def parse_device(text: str) -> Device:
    found = re.fullmatch(_LOCAL_PREFIX + r"([a-z]+)(?::(\d{1,9}))?", text.strip().lower())
    if found is None:
        raise UsageError(
            f"`{excerpt(text)}` is not a device of this machine", "write cpu, cuda:1, mps or tpu"
        )
    return device_named(found[1], None if found[2] is None else int(found[2]))


def choose(wanted: Device, present: Iterable[Device], framework: str) -> Device:
    """The first present device that fits. There is no fallback."""
    present = list(present)
    for device in present:
        if wanted.includes(device):
            return device
    raise UsageError(
        f"{framework} has no device {wanted} here, only {', '.join(map(str, present))}",
        "name one of those with `device=`; `dltypes doctor` shows what each framework finds",
    )
