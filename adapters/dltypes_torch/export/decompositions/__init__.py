"""The ops that torch's exporter gets wrong or lacks, each written in ops that it gets right."""

from dltypes_torch.export.decompositions import (  # noqa: F401  (They fill the table.)
    arithmetic,
    indexing,
    layers,
    ordering,
    pooling,
    random,
    reductions,
    resizing,
    special,
)
from dltypes_torch.export.decompositions.table import with_ours

__all__ = ["with_ours"]
