"""What an adapter provides. The types that most packages pass around are named here too."""

from dltypes.protocols.models import Runnable, SourceModel, Tracing
from dltypes.protocols.runtimes import Session
from dltypes.protocols.tensors import Array, Feeds

__all__ = ["Array", "Feeds", "Runnable", "Session", "SourceModel", "Tracing"]
