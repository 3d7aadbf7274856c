"""The core's one way out: the methods that need a framework find it here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dltypes.core.dtype import DType
    from dltypes.protocols.models import SpecAdapter


def native_dtype(dtype: DType, framework: str) -> Any:
    from dltypes.core.dtype_names import spelling
    from dltypes.protocols import registry

    if framework == "safetensors":  # It is a format, whose dtypes are only names.
        return spelling(dtype, framework)
    return registry.adapter(framework).dtypes().to_native(dtype)


def spec_adapter(framework: str) -> SpecAdapter:
    from dltypes.protocols import registry

    return registry.adapter(framework).specs()


def validated(wanted: Any, batches: Iterable[Any]) -> Iterator[Any]:
    from dltypes.annotations import signatures

    return signatures.validated(wanted, batches)
