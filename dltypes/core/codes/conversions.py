"""What a conversion of a model or of weights finds."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "export-failed": Code(
        "error",
        "The framework's exporter cannot express the model in the target format.",
        "Replace the op that the message names, or decompose it into supported ones.",
    ),
    "run-failed": Code(
        "error",
        "The source or the converted model could not be run, so the two were not compared.",
        "Pass valid inputs with `--data`, or change the op that the runtime refuses.",
    ),
    "output-mismatch": Code(
        "error",
        "The converted model returned a different dtype, shape or value than its source.",
        "Find the op that differs. If the difference is acceptable, allow it with `--max-error`.",
    ),
    "cannot-unfreeze": Code(
        "error",
        "A weight, an unrolled loop or another node fixes a dim that `--unfreeze` was to free.",
        "Leave that dim fixed, or export the model again with it dynamic.",
    ),
    "unfreeze-assumed": Code(
        "warning",
        "The graph does not show whether a number stands for a freed dim, so `--unfreeze` took the "
        "usual meaning.",
        "Look at the node, or compare the result with the original model at another size.",
    ),
    "lost-state": Code(
        "error",
        "The model changes its own buffers or parameters when it is called, which ONNX cannot do.",
        "Export in eval mode, or pass the state in as an input and return the new state.",
    ),
    "reset-state": Code(
        "warning",
        "A recurrent op of a TFLite model keeps its state between calls, and the result does not.",
        "Pass whole sequences. For streaming, convert the model that the file was made from.",
    ),
    "overflow": Code(
        "error",
        "A weight is outside the range of the requested dtype.",
        "Exclude the tensor with `--keep`, choose a wider dtype, or use `--casting saturate`.",
    ),
    "inexact": Code(
        "error",
        "A weight would be rounded, which `--casting exact` forbids.",
        "Exclude the tensor with `--keep`, or use `--casting checked`.",
    ),
    "quantized-weight": Code(
        "error",
        "A cast would change a weight or its scales, and no known scheme says how they belong "
        "together.",
        "Put the checkpoint's `config.json` beside it, or exclude the weight and its scales with "
        "`--keep`.",
    ),
    "out-of-range": Code(
        "warning",
        "Weights outside the dtype's range were clamped by `--casting saturate`, or became "
        "infinite or NaN with `--casting native`.",
        "Exclude those tensors with `--keep`.",
    ),
    "not-carried": Code(
        "warning",
        "The checkpoint has metadata, tied weights or other entries that the result's format "
        "cannot hold.",
        "Convert to the source's own format, or keep the source file.",
    ),
    "untested-size": Code(
        "warning",
        "A dynamic axis was compared at fewer sizes than planned, for example because the source "
        "failed or a run would be too large.",
        "Pass inputs of those sizes with `--data`, or export with a smaller range for that axis.",
    ),
    "inconclusive": Code(
        "warning",
        "An output matched, but the match means little. Its values are smaller than the tolerance "
        "or than their own rounding noise, or it matches only away from ties and near ties.",
        "State a tolerance with `--max-error`, or do not rely on the order of ties.",
    ),
    "lost-limit": Code(
        "note",
        "The source enforces limits on its dims, and the target format cannot.",
        "Keep callers within the limits. `dltypes inspect` shows the limits that the converted "
        "file records.",
    ),
    "narrowed-annotation": Code(
        "note",
        "An annotation allows several dtypes, ranks or sizes, and the model was traced with one.",
        "To choose another, pass `inputs`.",
    ),
    "fixed-argument": Code(
        "note",
        "A non-tensor argument was fixed at export, so it is not an input of the result.",
        "To keep the argument variable, pass it as a tensor and export again.",
    ),
    "fixed-size": Code(
        "warning",
        "A Hugging Face model does not convert with the size of its pictures or audio free, so the "
        "result takes only the size that its processor gives.",
        "For another size, pass `--input`.",
    ),
    "no-cache": Code(
        "warning",
        "A decoder keeps a state that is not only keys and values, so the result has no KV cache.",
        "Pass the whole sequence at each step.",
    ),
    "text-only": Code(
        "warning",
        "A language model also takes pictures or audio, and the result takes only text.",
        "Convert the encoder of those inputs by itself.",
    ),
    "unused-weights": Code(
        "warning",
        "A Hugging Face checkpoint has weights inside its base model that the model's class does "
        "not use, so the result may not be the model that was trained.",
        "Check that the config describes the weights, and that transformers supports its options.",
    ),
    "unused-code": Code(
        "note",
        "A Hugging Face repository has code of its own, and transformers' class of the same name "
        "was converted.",
        "Pass `--trust` to run the repository's code.",
    ),
    "widened-weights": Code(
        "note",
        "A Hugging Face checkpoint is stored in 16 bits. It was converted in float32, which holds "
        "the same values and runs on every CPU.",
        "For a smaller file, pass `--dtype float16`.",
    ),
    "renamed-output": Code(
        "warning",
        "An output was renamed because it had the name of an input, which ONNX does not allow.",
        "Give the output another key in the model.",
    ),
    "opset-unsupported": Code(
        "error",
        "A node has no equivalent at the opset that `--opset` or `--target` asks for.",
        "Choose the opset that the finding names, or change the model at that node.",
    ),
    "layout-kept": Code(
        "note",
        "An input or output that `--channels-last` names has that layout already.",
        "Leave out the option.",
    ),
    "layout-assumed": Code(
        "warning",
        "No op shows which axis of an input or output has the channels, so `--channels-last` moved "
        "axis 1.",
        "Make sure that the source has its channels there.",
    ),
    "eval-mode": Code(
        "note",
        "The module was in training mode. It was converted in eval mode and then switched back.",
        "Call `.eval()` on the module first.",
    ),
    "unverified": Code(
        "note",
        "The result was not compared with its source, because `verify=False` was passed.",
        "Leave verification on.",
    ),
    "no-lowering": Code(
        "error",
        "The model has an op, a dtype or a kind of value that cannot be built in the target.",
        "Replace it in the model, or give the op a lowering with `register_lowering`.",
    ),
    "value-shaped": Code(
        "error",
        "A shape or an axis depends on a tensor's values, which the target's file format cannot "
        "express.",
        "Compute it from constants and shapes, or convert to a model in memory, which runs "
        "eagerly.",
    ),
    "eager-only": Code(
        "warning",
        "The converted model runs eagerly, but cannot be traced, compiled or saved.",
        "If you need `jit` or a file, change the part of the model that the message names.",
    ),
    "narrowed": Code(
        "warning",
        "Tensors that have 64 bits in the source have 32 bits in the result, because that is "
        "JAX's default.",
        "Convert to `jax-x64`, or keep the values within 32 bits.",
    ),
    "lost-name": Code(
        "note",
        "The target format cannot hold the name of an input, an output or a dim.",
        "Use the name that the message gives, or refer to the tensor or axis by its position.",
    ),
    "random-output": Code(
        "warning",
        "An output depends on random numbers, so only its dtype and shape were compared.",
        "To compare its values, pass the random numbers in as an input.",
    ),
}
