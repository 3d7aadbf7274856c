"""What goes wrong in float16, bfloat16, int8 and int4."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "precision-overflow": Code(
        "error",
        "On the data, a node's values overflow their dtype, and an output is wrong.",
        "Keep that node in float32. `dltypes convert --dtype` does so if you pass the same data.",
    ),
    "precision-nan": Code(
        "error",
        "On the data, a node returns NaN in 16 bits where it returns a number in float32.",
        "Keep that node and the nodes before it in float32, as `dltypes convert --dtype` does.",
    ),
    "precision-collapse": Code(
        "error",
        "On the data, all of a node's values become zero in 16 bits, and an output is wrong.",
        "Keep that node in float32. `dltypes convert --dtype` does so if you pass the same data.",
    ),
    "constant-overflow": Code(
        "error",
        "A weight, or a constant other than a mask value, is infinite or NaN in the "
        "lower-precision dtype.",
        "Convert the float32 model with `dltypes convert --dtype`, which keeps that tensor in "
        "float32.",
    ),
    "infinite-mask": Code(
        "error",
        "A mask value is infinite in 16 bits and gets multiplied, and 0 times infinity is NaN.",
        "Use a finite value such as -10000, as `dltypes convert --dtype` does.",
    ),
    "precision-risk": Code(
        "warning",
        "A node overflows or becomes all zeros, but only on generated inputs, or without harming "
        "the outputs.",
        "Check with `--data`, or keep the node in float32.",
    ),
    "precision-loss": Code(
        "warning",
        "Some integers in an output changed, but no more than the accuracy budget allows.",
        "To allow fewer changes, convert with a higher `--min-cosine`.",
    ),
    "not-finite": Code(
        "warning",
        "On the data, an output has NaN even in float32.",
        "Correct the data, or guard the node that the message names.",
    ),
    "no-reference": Code(
        "error",
        "The data or the source's own output contains NaN, so the loss of accuracy cannot be "
        "measured.",
        "Fill in or drop those samples, or guard the node that produces the NaN.",
    ),
    "budget-missed": Code(
        "error",
        "The model misses its accuracy budget in the requested dtype. For a conversion, it misses "
        "the budget even with only a quarter of its weights in that dtype.",
        "Lower `--min-cosine`, raise `--max-error`, or choose a more precise dtype.",
    ),
    "mostly-wide": Code(
        "warning",
        "Over half of the weights had to stay in float32.",
        "Allow more error, or choose bfloat16 if the values are out of float16's range.",
    ),
    "slower-than-source": Code(
        "warning",
        "The quantized model is smaller, and clearly slower than its source on this machine's CPU.",
        "If speed matters more than size, time both on the machine that will run them.",
    ),
    "few-samples": Code(
        "warning",
        "Calibration used generated inputs, or had too few samples to hold some out for "
        "validation.",
        "Pass real calibration data with `--data`.",
    ),
    "precision-unchecked": Code(
        "note",
        "The model was not run in 16-bit arithmetic, or was run only on generated inputs.",
        "Pass real inputs with `--data`, and install onnxruntime.",
    ),
    "wide-interface": Code(
        "note",
        "The model now computes in float32, but an input or an output is still float64.",
        "Pass `--cast-io` to change the inputs and outputs too.",
    ),
}
