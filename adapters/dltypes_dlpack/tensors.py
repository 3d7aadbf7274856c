from __future__ import annotations

from typing import Any

from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import SpecError, failing_as
from dltypes.exchange.capsules import export


def spec_of(value: Any) -> TensorSpec | None:
    with failing_as(SpecError):
        exported = export(value)
    return tensor_spec(exported.dtype, exported.shape)


def devices() -> list[str]:
    return []
