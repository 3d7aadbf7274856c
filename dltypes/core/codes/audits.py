"""What an audit finds."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "refused-op": Code(
        "error",
        "In the target framework, the op on this line does not accept these dtypes.",
        "Cast the operands to one dtype that the target's op accepts.",
    ),
    "other-value": Code(
        "error",
        "On these inputs, the target framework's result differs by more than rounding explains.",
        "Cast the operands to the dtype that the source computes in.",
    ),
    "other-dtype": Code(
        "warning",
        "In the target framework, this line returns a different dtype.",
        "Cast the operands or the result, or state the dtype.",
    ),
    "other-default": Code(
        "warning",
        "The target's call of the same name computes something else by default.",
        "Write the call with the argument that the finding gives.",
    ),
    "other-accumulator": Code(
        "warning",
        "The source accumulates a long sum in float32, and the target may accumulate it in 16 "
        "bits.",
        "Cast to float32 before the sum.",
    ),
    "narrower-integer": Code(
        "note",
        "An integer has 64 bits in the source and 32 in the target. On these inputs, its values "
        "fit in 32 bits.",
        "Keep the values within 32 bits, or request a 64-bit dtype in the target.",
    ),
    "narrowing": Code(
        "error",
        "On these inputs, a dtype is too small: a value overflows or wraps, or a fraction or an "
        "epsilon is lost.",
        "Cast to a wider dtype first.",
    ),
    "merged-integers": Code(
        "warning",
        "On these inputs, different integers become the same 16-bit float, as positions do.",
        "Compute with them in float32, and cast only the result.",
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
        "On these inputs, a sum that is accumulated in 16 bits is off by more than a few rounding "
        "errors.",
        "Cast to float32 before the sum.",
    ),
    "gradient-underflow": Code(
        "warning",
        "In a float16 training step, gradients underflow to zero.",
        "Use the loss scale that the finding gives, or train in bfloat16.",
    ),
    "audit-unchecked": Code(
        "note",
        "The audit has no rule for an op, could not read an op's values, or saw no op at all.",
        "Run that line in the target framework, and compare the results.",
    ),
}
