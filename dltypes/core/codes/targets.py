"""What a deployment target will not take."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "target-unsupported": Code(
        "error",
        "The target cannot run a node, or the model: it lacks the op, the dtype or the opset.",
        "Change the node as the finding says, or choose another target.",
    ),
    "cpu-fallback": Code(
        "warning",
        "A node has no CUDA kernel, so its tensors are copied to the CPU and back on every run.",
        "Use a dtype or an opset that has a CUDA kernel, or accept the cost.",
    ),
    "target-risk": Code(
        "warning",
        "The target may take the model, but narrows a dtype or goes beyond what its vendor lists.",
        "Change the model as the finding says, or build it and compare the results.",
    ),
    "target-unchecked": Code(
        "note",
        "The model, or a part of it, could not be held to the target. This fails `--strict`.",
        "Convert the model to ONNX and check that, or load it in the target.",
    ),
    "unbounded-dim": Code(
        "error",
        "A TensorRT profile needs a largest size for every dim, and nothing gives this one any.",
        "State its maximum in the contract's `require`.",
    ),
    "partial-profile": Code(
        "warning",
        "The dims limit each other, so no one TensorRT profile holds every input that is allowed.",
        "Give each dim a range of its own in the contract, or build several profiles.",
    ),
}
