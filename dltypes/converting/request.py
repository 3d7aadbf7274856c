"""What a caller asks of a conversion, and what it gets."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dltypes.core.finding import Report
from dltypes.core.signature import Signature
from dltypes.protocols import Tracing
from dltypes.protocols.runtimes import Deployment

if TYPE_CHECKING:
    from dltypes.inference.proof import Proof
    from dltypes.precision.options import Narrowing


@dataclass(frozen=True)
class Request:
    source: Any
    destination: str | os.PathLike[str] | None
    to: str | None
    tracing: Tracing
    data: Any = None
    max_error: float | None = None
    verify: bool = True
    force: bool = False
    trust: bool = False
    device: str | None = None
    narrowing: Narrowing | None = None
    # Of an ONNX source, by its own signature, where the caller has one already.
    proof: Proof | None = None
    # The opset to write, and the release of a runtime that must take the file.
    opset: int | None = None
    deployment: Deployment | None = None
    channels_last: tuple[str, ...] = ()
    unfreeze: bool = False


@dataclass(frozen=True)
class Conversion:
    """The converted model, its signature, and what was found. A JAX function has `params`."""

    model: Any
    signature: Signature
    report: Report
    params: Any = None
