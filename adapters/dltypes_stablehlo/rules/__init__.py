"""One module for each family of StableHLO ops. Importing one registers its rules.

Where the specification leaves a result to the implementation, a rule follows XLA.
"""

from dltypes_stablehlo.rules import (  # noqa: F401
    bits,
    complex,
    control,
    convolution,
    elementwise,
    indexing,
    products,
    reductions,
    shaping,
    sorting,
    windows,
)
