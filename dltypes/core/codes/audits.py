"""What an audit finds."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "refused-op": Code(
        "error",
        "The target framework refuses an op with the dtypes that it has on this line.",
        "Cast the operands to one dtype that the op takes there.",
    ),
    "other-value": Code(
        "error",
        "On these inputs the target framework gives a result that rounding does not explain.",
        "Cast the operands to the dtype that the source computes in.",
    ),
    "other-dtype": Code(
        "warning",
        "The target framework gives this line another dtype.",
        "Cast the operands or the result, or state the dtype.",
    ),
    "other-accumulator": Code(
        "warning",
        "A long sum is kept in float32 in the source, and may be kept in 16 bits in the target.",
        "Cast to float32 before the sum.",
    ),
    "narrower-integer": Code(
        "note",
        "An integer has 64 bits in the source and 32 in the target, which these inputs fit.",
        "Keep the values within 32 bits, or ask the target for 64.",
    ),
    "narrowing": Code(
        "error",
        "On these inputs a narrow dtype overflows, wraps, or drops a fraction or an epsilon.",
        "Cast to a wider dtype first.",
    ),
    "zero-division": Code(
        "error",
        "An integer is divided by zero, and the framework returns a number.",
        "Replace zeros in the divisor first.",
    ),
    "widening": Code(
        "warning",
        "An op silently widens to float64, or a NumPy scalar widens a tensor.",
        "Cast the wide operand, or pass the scalar as a Python number.",
    ),
    "narrow-sum": Code(
        "warning",
        "A sum that is kept in 16 bits is off by more than a few roundings on these inputs.",
        "Cast to float32 before the sum.",
    ),
    "gradient-underflow": Code(
        "warning",
        "In a float16 training step, gradients are rounded to zero.",
        "Scale the loss as the finding says, or train in bfloat16.",
    ),
    "audit-unchecked": Code(
        "note",
        "The audit has no rule for an op, could not read its values, or saw no op at all.",
        "Run that line in the target framework.",
    ),
}
