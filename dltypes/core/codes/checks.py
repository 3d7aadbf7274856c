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
        "A non-tensor argument was fixed at a different value than in the older model.",
        "Export the model with the value that callers pass.",
    ),
    "missing-weights": Code(
        "error",
        "A file that holds the model's weights is absent or too short.",
        "Ship the weights file with the model, in the same folder and under the same name.",
    ),
    "dtype-mismatch": Code(
        "error",
        "The model refuses an input dtype that the contract allows, or returns a dtype that the "
        "contract does not allow.",
        "Cast inside the model and export it again, or correct the contract.",
    ),
    "rank-mismatch": Code(
        "error",
        "A tensor has a different number of axes than the contract says.",
        "Reshape inside the model and export it again, or correct the contract.",
    ),
    "dim-mismatch": Code(
        "error",
        "For some input that the contract allows, the model needs or returns a different size for "
        "a dim than the contract says.",
        "Export the model with the right size, or correct the contract.",
    ),
    "static-dim": Code(
        "error",
        "The contract has a dynamic axis where the model was exported for one size.",
        "Export the model with that axis dynamic, or give its size in the contract.",
    ),
    "dim-range": Code(
        "error",
        "The contract allows sizes that the model refuses: too large, too small or not divisible.",
        "Export the model for a wider range, or state the limit in the contract's `require`.",
    ),
    "sequence-mismatch": Code(
        "error",
        "Either the model or the contract has a single tensor where the other has a sequence of "
        "tensors.",
        "Export the model with the other type, or set `sequence` in the contract.",
    ),
    "quantization-mismatch": Code(
        "error",
        "A tensor's quantization scale, zero point or axis differs from the contract's.",
        "Use the model's values in the calling code and in the contract.",
    ),
    "frozen-dim": Code(
        "error",
        "An axis is declared dynamic, but the graph runs at only one or two sizes of that axis.",
        "Free it with `convert --unfreeze`, export so that it stays dynamic in every node, or "
        "declare its size.",
    ),
    "hidden-limit": Code(
        "warning",
        "The graph needs a dim to be below a maximum, above a minimum or a multiple of a number, "
        "and the model does not declare that limit.",
        "Keep inputs within the limit, and state the limit in the contract's `require`.",
    ),
    "hidden-tie": Code(
        "warning",
        "The graph needs several dims to be equal or related, and the model does not declare that.",
        "Give equal dims the same name, or state the relation in the contract's `require`.",
    ),
    "shape-conflict": Code(
        "error",
        "A node fails at every input size that reaches it.",
        "Fix the shapes that reach the node, or correct the declared inputs.",
    ),
    "false-declaration": Code(
        "error",
        "The file declares a dtype, a rank or a dim that the graph does not produce.",
        "Correct the declaration. Converting to another ONNX file with `dltypes convert` writes "
        "the inferred output shapes.",
    ),
    "mixed-types": Code(
        "error",
        "A node's inputs have two different dtypes, but its op needs them to be the same.",
        "Cast one input, or convert the weight that still has the old dtype.",
    ),
    "stale-cast": Code(
        "error",
        "A Cast produces a different dtype than the nodes around it use, as can happen after a "
        "conversion to float16.",
        "Set the Cast's `to` to the new dtype.",
    ),
    "unsupported-dtype": Code(
        "error",
        "At the model's opset, an op does not accept the dtype that it is given.",
        "Export at a later opset, or add casts around the node.",
    ),
    "invalid-graph": Code(
        "error",
        "The graph uses an op that its opset lacks, or reads a value that no node, input or "
        "weight provides.",
        "Export the model again, at an opset that has all its ops.",
    ),
    "too-new": Code(
        "error",
        "The model's opset or IR version is newer than dltypes or the installed onnx knows.",
        "Convert the source model with `--opset` or `--target`, or upgrade dltypes.",
    ),
    "float64": Code(
        "warning",
        "The model computes on its data in float64, although its inputs and outputs are less "
        "precise.",
        "Remove the float64 constant or cast from the source model.",
    ),
    "runtime-unsupported": Code(
        "warning",
        "ONNX Runtime cannot load or run the model on the CPU, for example because it "
        "lacks a kernel.",
        "Change the node or its dtype, or make sure that the runtime you deploy to supports it.",
    ),
    "runtime-aborted": Code(
        "warning",
        "ONNX Runtime crashed while it ran the model on a generated input.",
        "Keep such inputs, like a divisor of 0, away from the model, and try another version of "
        "the runtime.",
    ),
    "weak-verdict": Code(
        "error",
        "No other error was found, but the model's verdict is weaker than `--min-verdict` asks.",
        "Settle what the notes leave open, for example with a contract or `--data`.",
    ),
    "not-checked": Code(
        "error",
        "A model or a contract could not be read, or its check needs a package that is missing.",
        "Correct the file, or install the package. The other models are still checked.",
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
        "All or part of the graph was not checked against the declared signature. The model may "
        "accept fewer sizes, or return other types, than it declares.",
        "Run the model at the smallest and largest sizes that you need.",
    ),
}
