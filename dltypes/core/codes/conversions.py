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
        "The converted model returned another dtype, shape or value than its source.",
        "Find the op that differs; if the difference is acceptable, state it with `--max-error`.",
    ),
    "lost-state": Code(
        "error",
        "The model changes its own buffers or parameters when it is called, which ONNX cannot do.",
        "Export in eval mode, or pass the state in as an input and return the new state.",
    ),
    "overflow": Code(
        "error",
        "A weight is beyond the range of the dtype that it was to be cast to.",
        "Leave the tensor alone with `--keep`, choose a wider dtype, or use `--casting saturate`.",
    ),
    "inexact": Code(
        "error",
        "With `--casting exact`, a weight would be rounded.",
        "Leave the tensor alone with `--keep`, or use `--casting checked`.",
    ),
    "quantized-weight": Code(
        "error",
        "A cast would change a quantized weight or its scales, which have meaning only together.",
        "Leave out `--dtype`, dequantize the checkpoint first, or leave both alone with `--keep`.",
    ),
    "out-of-range": Code(
        "warning",
        "Weights beyond the dtype's range were clamped by `--casting saturate`, or became infinite "
        "or NaN by `--casting native`.",
        "Leave those tensors alone with `--keep`.",
    ),
    "not-carried": Code(
        "warning",
        "The checkpoint has metadata, ties or other entries that the result has no place for.",
        "Write the source's own format, or keep the source.",
    ),
    "untested-size": Code(
        "warning",
        "A dynamic dim was compared at fewer sizes than planned, as where the source failed "
        "or a run would be too large.",
        "Pass inputs of those sizes with `--data`, or narrow the dim's range in the export.",
    ),
    "inconclusive": Code(
        "warning",
        "An output matched only weakly: its values are smaller than the tolerance or than their "
        "own rounding noise, or it agrees only where no values tie, or nearly.",
        "State a tolerance with `--max-error`, or do not rely on the order of ties.",
    ),
    "lost-limit": Code(
        "note",
        "The source enforces limits on its dims, and the target format cannot.",
        "Keep callers inside the limits; `dltypes inspect` shows them for the converted file.",
    ),
    "fixed-argument": Code(
        "note",
        "An argument that is not a tensor was fixed at export, and is not an input of the result.",
        "To keep it variable, pass it as a tensor and export again.",
    ),
    "renamed-output": Code(
        "warning",
        "An output has the name of an input, which ONNX does not allow, so it was renamed.",
        "Give the output another key in the model.",
    ),
    "eval-mode": Code(
        "note",
        "The module was in training mode. It was converted in eval mode and then put back.",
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
        "A shape or an axis depends on a tensor's values, which the target's file cannot hold.",
        "Compute it from constants and shapes, or convert to a live model, which runs eagerly.",
    ),
    "eager-only": Code(
        "warning",
        "The converted model runs eagerly, and cannot be traced, compiled or saved.",
        "Change what the message names, if you need `jit` or a file.",
    ),
    "narrowed": Code(
        "warning",
        "64-bit tensors have 32 bits in the result, as JAX has them by default.",
        "Convert to `jax-x64`, or keep the values within 32 bits.",
    ),
    "lost-name": Code(
        "note",
        "The target format cannot hold the name of an input, an output or a dim.",
        "Use the name that the message gives, or go by position.",
    ),
    "random-output": Code(
        "warning",
        "An output depends on random numbers, so only its dtype and shape were compared.",
        "To compare its values, pass the random numbers in as an input.",
    ),
}
