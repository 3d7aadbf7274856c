"""The share of ONNX's node tests that convert to a saved file with dynamic axes, in each target.

python -m benchmarks.saved_coverage [SAMPLE_SIZE]
"""

import itertools
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import onnx
import tensorflow as tf
import torch

import dltypes
from tests.support.node_cases import as_array, node_cases, variant

SAMPLE_SIZE = 250
# target: the name of its file
TARGETS = {"torch": "model.pt2", "jax-x64": "model.jaxexp", "tensorflow": "saved_model"}
OUTCOMES = ("right", "lost a dynamic axis", "refused", "random", "wrong")
# Their expected values are one draw of NumPy's generator.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero))")
# dtype: the relative and the absolute error that the node tests allow
TOLERANCES = {"float16": (1e-2, 1e-3), "bfloat16": (5e-2, 1e-2)}


def has_strings(case):
    ports = (*case.model.graph.input, *case.model.graph.output)
    return any(port.type.tensor_type.elem_type == onnx.TensorProto.STRING for port in ports)


def dynamic_dims(model):
    shapes = (port.type.tensor_type.shape for port in model.graph.input)
    return [dim for shape in shapes for dim in shape.dim if dim.dim_param]


def frozen_symbols(model):
    """The symbols that the graph itself holds to one size, as a constant operand does."""
    try:
        dltypes.convert_model(model, to="onnx", verify=False)
    except dltypes.ConversionError as error:
        frozen = (
            finding.message for finding in error.report.errors if finding.code == "frozen-dim"
        )
        return {message.split("`")[1] for message in frozen}
    except dltypes.DLTypesError:
        pass  # Each target refuses it too, and counts it.
    return set()


def with_dynamic_axes(case):
    """Small settings such as axes become constants, and each other size that can vary a symbol."""
    model, sizes = variant(case, "symbolic")
    for output, own in zip(model.graph.output, case.model.graph.output, strict=True):
        output.CopyFrom(own)
        if own.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    while dynamic_dims(model) and (frozen := frozen_symbols(model) & sizes.keys()):
        for dim in dynamic_dims(model):
            if dim.dim_param in frozen:
                dim.dim_value = sizes[dim.dim_param]
    return model


def sample(size):
    """Node tests that have a dynamic axis, each with its model."""
    cases = [case for case in node_cases() if not has_strings(case)]
    random.Random(0).shuffle(cases)
    pairs = ((case, with_dynamic_axes(case)) for case in cases)
    found = list(itertools.islice((pair for pair in pairs if dynamic_dims(pair[1])), size))
    drawn = 1 + [case.name for case in cases].index(found[-1][0].name)
    print(f"{len(found)} of the first {drawn} node tests have a dynamic axis.\n")
    return found


def run_file(target, path, inputs, outputs):
    """Load the file with its framework alone. The results are in the order of `outputs`."""
    if target == "torch":
        tensors = dltypes.convert(list(inputs.values()), "torch", copy=True)
        results = torch.export.load(path).module()(*tensors)
    elif target == "jax-x64":
        with jax.enable_x64():
            results = jax.export.deserialize(bytearray(path.read_bytes())).call(*inputs.values())
    else:
        model = tf.saved_model.load(str(path))
        results = dict(zip(outputs, model(*map(tf.constant, inputs.values())), strict=True))
    return [dltypes.convert(results[name], "numpy") for name in outputs]


def matches(expected, actual, name):
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return False
    if dltypes.dtype(expected).eps is None:
        return np.array_equal(expected, actual)
    expected, actual, dtype = expected.astype("f8"), actual.astype("f8"), expected.dtype.name
    scale = np.abs(expected).max() if name.startswith(("test_dft", "test_stft")) else 1
    tolerances = TOLERANCES.get(dtype, (1e-3, 1e-6 * scale))
    return np.allclose(actual, expected, *tolerances, equal_nan=True)


def outcome(case, model, target):
    """One of OUTCOMES, and the reason for a refusal or a failure."""
    given, expected = case.data_sets[0]
    constants = {tensor.name for tensor in model.graph.initializer}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, TARGETS[target])
        try:
            result = dltypes.convert_model(model, path, to=target, verify=False)
        except dltypes.DLTypesError as error:
            return "refused", error.message
        pairs = zip(model.graph.input, given, strict=False)
        inputs = {p.name: np.asarray(as_array(x)) for p, x in pairs if p.name not in constants}
        try:
            actual = run_file(target, path, inputs, [port.name for port in model.graph.output])
        except Exception as error:  # Each framework raises its own kinds.
            return "wrong", repr(error)
    if RANDOM.match(case.name):
        return "random", ""
    pairs = zip(expected, actual, strict=True)
    if not all(matches(np.asarray(as_array(want)), have, case.name) for want, have in pairs):
        return "wrong", ""
    dims = (dim for spec in result.signature.inputs.values() for dim in spec.shape)
    kept = sum(not isinstance(dim, int) for dim in dims)
    return "right" if kept >= len(dynamic_dims(model)) else "lost a dynamic axis", ""


def main():
    warnings.simplefilter("ignore")
    chosen = sample(int(sys.argv[1]) if sys.argv[1:] else SAMPLE_SIZE)
    print("| file |", " | ".join(OUTCOMES), "|\n" + "| --- " * (1 + len(OUTCOMES)) + "|")
    for target, name in TARGETS.items():
        counts = Counter()
        for case, model in chosen:
            found, reason = outcome(case, model, target)
            counts[found] += 1
            if found != "right":
                print(target, case.name, found, reason, file=sys.stderr)
        print(f"| {name} |", " | ".join(str(counts[each]) for each in OUTCOMES), "|", flush=True)


if __name__ == "__main__":
    main()
