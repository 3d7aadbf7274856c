"""What an adapter provides. The types that most packages pass around are named here too."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Array", "Feeds", "Runnable", "Session", "SourceModel", "Tracing"]

if TYPE_CHECKING:
    from dltypes.protocols.models import Runnable, SourceModel, Tracing
    from dltypes.protocols.runtimes import Session
    from dltypes.protocols.tensors import Array, Feeds
else:
    # The registry is in this package, and `dltypes.spec` would otherwise wait for them all.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = {"Array": "tensors", "Feeds": "tensors", "Session": "runtimes"}.get(name, "models")
        return getattr(import_module(f"{__name__}.{home}"), name)
