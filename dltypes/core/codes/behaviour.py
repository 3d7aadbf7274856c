"""What breaks a contract's clauses on behaviour."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "not-independent": Code(
        "error",
        "A row's outputs depend on the other rows of its batch, or on its place among them.",
        "Correct the axis of the node that is named, or serve the model without batching.",
    ),
    "not-causal": Code(
        "error",
        "A position's outputs depend on later positions.",
        "Mask the later positions before the node that is named, or pad it only on the left.",
    ),
    "padding-leak": Code(
        "error",
        "What a mask hides, or how much of it there is, changes another output.",
        "Apply the mask at the node that is named, and divide by the mask's sum, not the length.",
    ),
    "cache-drift": Code(
        "error",
        "Step by step on its own cache, the model gives other outputs than for the whole sequence.",
        "Check that the positions and the mask at the node that is named count the cached tokens.",
    ),
    "batch-leak": Code(
        "warning",
        "On the data, a row's outputs depend on the other rows along the dim `batch`.",
        "Correct the node that is named, or run one row at a time.",
    ),
}
