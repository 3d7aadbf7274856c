"""What each op's constants mean. A node's rules run in the order in which they are imported."""

# isort: off
from dltypes.unfreezing.rules import (  # noqa: F401
    stretching,
    indices,
    batches,
    reshapes,
    sizes,
    slices,
    scalars,
)
