"""What `compare` finds."""

from dltypes.core.codes.code import Code

CODES: dict[str, Code] = {
    "outputs-differ": Code(
        "error",
        "On the same inputs, an output of two models differs by more than the tolerance.",
        "Mend the layer that the next finding names, or allow the difference with `--max-error` "
        "or `--min-cosine`.",
    ),
    "layer-differs": Code(
        "error",
        "A layer gives different results in two models even when both are fed the same inputs "
        "there, because of a weight, an attribute or an op.",
        "Export that layer again from the right weights and code. `--reduce` writes it out alone.",
    ),
    "rounding-grows": Code(
        "note",
        "The outputs differ, but no layer does by more than its rounding. Small errors grow on "
        "their way through the model.",
        "Compute the named layer in a wider dtype, or allow the difference.",
    ),
    "not-located": Code(
        "note",
        "The outputs differ, but no layer can be named, because a side has no graph that runs "
        "node by node, or the difference arises only in its runtime.",
        "Compare two models with graphs, or look at the runtime's options.",
    ),
    "unpaired-output": Code(
        "warning",
        "Only one of two models has this output, so it was not compared.",
        "If the other model has it too, give both the same name.",
    ),
    "adapted-port": Code(
        "note",
        "An input or output was paired with one of another name, layout or dtype.",
        "If the pairing is wrong, give the ports that belong together the same name.",
    ),
}
