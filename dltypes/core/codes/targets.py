"""What a deployment target will not take."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "target-unsupported": Code(
        "error",
        "The target cannot run a node or the whole model, because it lacks the op, the dtype or "
        "the opset.",
        "Write a file for the target with `dltypes convert --target NAME@VERSION`, or change the "
        "node as the finding says.",
    ),
    "cpu-fallback": Code(
        "warning",
        "A node has no CUDA kernel, so its tensors are copied to the CPU and back on every run.",
        "Use a dtype or an opset that has a CUDA kernel, or accept the cost.",
    ),
    "target-risk": Code(
        "warning",
        "The target may accept the model, but it would compute in a less precise dtype, or the "
        "model needs more than the vendor documents.",
        "Change the model as the finding says, or build it and compare the results.",
    ),
    "target-unchecked": Code(
        "note",
        "All or part of the model could not be checked for the target. This fails `--strict`.",
        "Convert the model to ONNX and check that file, or load the model in the target.",
    ),
    "unbounded-dim": Code(
        "error",
        "A TensorRT profile needs a maximum for every dynamic axis, and this axis has none.",
        "State the axis's maximum in the contract's `require`.",
    ),
    "partial-profile": Code(
        "warning",
        "Several dims share a limit, so no single TensorRT profile covers every allowed input.",
        "Give each dim a range of its own in the contract, or build several profiles.",
    ),
}
