"""What `check` finds against a contract, and in a graph."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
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
    "runtime-aborted": Code(
        "warning",
        "ONNX Runtime ended its process while it ran the model on a made-up input.",
        "Keep such inputs from it, as a divisor of 0, and try another version of the runtime.",
    ),
    "not-checked": Code(
        "error",
        "A model or a contract could not be read, or its check needs a package that is missing.",
        "Correct the file or install the package; the other models are still checked.",
    ),
    "value-dependent": Code(
        "note",
        "Whether some nodes run, or how large an output is, depends on the inputs' values.",
        "Test the model on real data.",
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
}
