"""What goes wrong in float16, bfloat16 and int8."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "precision-overflow": Code(
        "error",
        "On the data, a node's values pass the largest of their dtype, and an output is wrong.",
        "Keep that node in float32, as `dltypes convert --dtype` does with the same data.",
    ),
    "precision-nan": Code(
        "error",
        "On the data, a node gives NaN in its narrow dtype and a number in float32.",
        "Keep that node and those before it in float32, as `dltypes convert --dtype` does.",
    ),
    "precision-collapse": Code(
        "error",
        "On the data, all of a node's values become zero, and an output is wrong.",
        "Keep that node in float32, as `dltypes convert --dtype` does with the same data.",
    ),
    "constant-overflow": Code(
        "error",
        "A weight or a constant that is no mask is infinite or NaN in the narrow dtype.",
        "Convert from float32 with `dltypes convert --dtype`, which keeps it wide.",
    ),
    "infinite-mask": Code(
        "error",
        "A mask value is infinite in the narrow dtype and gets multiplied, so that 0 gives NaN.",
        "Use a finite value such as -10000, as `dltypes convert --dtype` does.",
    ),
    "precision-risk": Code(
        "warning",
        "Something overflows or collapses, but on generated inputs or with no harm to the outputs.",
        "Check with `--data`, or keep the node in float32.",
    ),
    "precision-loss": Code(
        "warning",
        "Some integers of an output changed, as few as the fidelity budget allows.",
        "To allow fewer, convert with a higher `--min-cosine`.",
    ),
    "not-finite": Code(
        "warning",
        "On the data, an output has NaN even in float32.",
        "Correct the data, or guard the node that the message names.",
    ),
    "no-reference": Code(
        "error",
        "The data or the source's own output has NaN, so no loss of precision can be measured.",
        "Fill in or drop those samples, or guard the node that makes the NaN.",
    ),
    "budget-missed": Code(
        "error",
        "In the dtype, or with a fair share of its weights in it, a model misses its budget.",
        "Lower `--min-cosine`, raise `--max-error`, or choose a wider dtype.",
    ),
    "mostly-wide": Code(
        "warning",
        "Over half of the weights had to stay in float32.",
        "Allow more error, or choose bfloat16 where the range is the cause.",
    ),
    "few-samples": Code(
        "warning",
        "The precision was chosen on generated inputs, or on too few samples to hold some out.",
        "Pass real inputs with `--data`.",
    ),
    "precision-unchecked": Code(
        "note",
        "The narrow arithmetic was not run, or only on generated inputs.",
        "Pass real inputs with `--data`, and install onnxruntime.",
    ),
    "wide-interface": Code(
        "note",
        "The model computes in float32, and an input or an output is still float64.",
        "Pass `--cast-io` to change those too.",
    ),
}
