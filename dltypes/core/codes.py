"""Every finding code. Codes are stable: one is never renamed or given another meaning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("note", "warning", "error")


@dataclass(frozen=True)
class Code:
    severity: Severity
    meaning: str
    fix: str


CODES = {
    "missing-input": Code(
        "error",
        "The contract passes an input that the model does not have.",
        "Export the model with that input name, or correct the contract.",
    ),
    "extra-input": Code(
        "error",
        "The model needs an input that the contract does not pass, or passes only sometimes.",
        "Add the input to the contract, or export the model without it.",
    ),
    "missing-output": Code(
        "error",
        "The contract promises an output that the model does not have, or may leave out.",
        "Export the model with that output name, or correct the contract.",
    ),
    "missing-parameter": Code(
        "error",
        "The contract lists a parameter that the file does not have.",
        "Save the tensor under that name, or correct the contract.",
    ),
    "missing-signature": Code(
        "error",
        "The contract names a signature, or the older model has one, that the model lacks.",
        "Export the model with that signature, or correct the contract's `signature`.",
    ),
    "changed-argument": Code(
        "error",
        "An argument that is not a tensor is fixed to another value than in the older model.",
        "Export the model with the value that callers pass.",
    ),
    "missing-weights": Code(
        "error",
        "A file that holds the model's weights is absent or too short.",
        "Ship the weights file with the model, in the same folder and under the same name.",
    ),
    "dtype-mismatch": Code(
        "error",
        "The model refuses a dtype that the contract allows, or returns one that it does not.",
        "Cast inside the model and export it again, or correct the contract.",
    ),
    "rank-mismatch": Code(
        "error",
        "A tensor has another number of dims than the contract says.",
        "Reshape inside the model and export it again, or correct the contract.",
    ),
    "dim-mismatch": Code(
        "error",
        "For some input that the contract allows, the model needs or returns another size of a "
        "dim than the contract says.",
        "Export the model with the right size, or correct the contract.",
    ),
    "static-dim": Code(
        "error",
        "The contract lets an input dim vary, but the model was exported for one size.",
        "Export the model with that dim dynamic, or fix the size in the contract.",
    ),
    "dim-range": Code(
        "error",
        "The contract allows sizes that the model refuses: too large, too small or not divisible.",
        "Export the model for a wider range, or state the limit in the contract's `require`.",
    ),
    "sequence-mismatch": Code(
        "error",
        "One side has a single tensor where the other has a sequence of tensors.",
        "Export the model with the other type, or set `sequence` in the contract.",
    ),
    "quantization-mismatch": Code(
        "error",
        "A tensor's scale, zero point or axis is not the one that the contract pins.",
        "Use the model's values in the calling code and in the contract.",
    ),
    "frozen-dim": Code(
        "error",
        "A dim is declared dynamic, but the graph runs at only one or two sizes of it.",
        "Export with the dim dynamic throughout, or declare its size.",
    ),
    "hidden-limit": Code(
        "warning",
        "The graph has a maximum, a minimum or a divisibility on its dims that nothing declares.",
        "Keep inputs within it, and state it in the contract's `require`.",
    ),
    "hidden-tie": Code(
        "warning",
        "The graph needs several dims to be equal or related, and nothing declares that.",
        "Give dims that agree one name, or state the relation in the contract's `require`.",
    ),
    "shape-conflict": Code(
        "error",
        "A node fails at every input size that reaches it.",
        "Fix the shapes that reach the node, or correct the declared inputs.",
    ),
    "false-declaration": Code(
        "error",
        "The file declares a dtype, a rank or a dim that the graph does not produce.",
        "Correct it; `dltypes convert` to another ONNX file writes the inferred output shapes.",
    ),
    "mixed-types": Code(
        "error",
        "A node gets two dtypes where its op takes one.",
        "Cast one input, or convert the weight that was left behind.",
    ),
    "stale-cast": Code(
        "error",
        "A Cast gives another dtype than the graph around it has, as after a change to float16.",
        "Set the Cast's `to` to the new dtype.",
    ),
    "unsupported-dtype": Code(
        "error",
        "An op does not admit a dtype at the model's opset.",
        "Export at a later opset, or cast around the node.",
    ),
    "invalid-graph": Code(
        "error",
        "The graph has an op that its opset lacks, or reads a value that nothing provides.",
        "Export the model again, at an opset that has its ops.",
    ),
    "too-new": Code(
        "error",
        "The model's opset or IR version is newer than dltypes or the installed onnx knows.",
        "Export with an older one, or upgrade dltypes.",
    ),
    "float64": Code(
        "warning",
        "A model with narrower inputs and outputs computes on its data in float64.",
        "Remove the float64 constant or cast from the source model.",
    ),
    "runtime-unsupported": Code(
        "warning",
        "The installed ONNX Runtime cannot load the model on the CPU, as where it lacks a kernel.",
        "Change the node or its dtype, or make sure that your own runtime supports it.",
    ),
    "value-dependent": Code(
        "note",
        "Whether some nodes run, or how large an output is, depends on the inputs' values.",
        "Test the model on real data.",
    ),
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
    "out-of-range": Code(
        "warning",
        "Weights beyond the dtype's range were clamped by `--casting saturate`, or became infinite "
        "or NaN by `--casting native`.",
        "Leave those tensors alone with `--keep`.",
    ),
    "not-carried": Code(
        "warning",
        "The checkpoint has metadata, ties or other entries that the result has no place for.",
        "Write safetensors, or keep the source.",
    ),
    "untested-size": Code(
        "warning",
        "A dynamic dim was compared at fewer sizes than planned, as where the source failed.",
        "Pass inputs of those sizes with `--data`, or narrow the dim's range in the export.",
    ),
    "inconclusive": Code(
        "warning",
        "An output matched only weakly: its values are smaller than the tolerance, or it holds "
        "indices that agree only where no sorted values tie.",
        "State a tolerance with `--max-error`, or do not rely on the order of ties.",
    ),
    "unproved": Code(
        "note",
        "A clause of the contract could be neither proved nor refuted from what the file stores. "
        "This fails `--strict`.",
        "Export the model with full shapes, or loosen the clause with `?` or `any`.",
    ),
    "graph-unchecked": Code(
        "note",
        "The graph, or a part of it, was not held to the declared signature. "
        "It may accept fewer sizes, or return other types.",
        "Run the model at the smallest and largest sizes that you need.",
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
