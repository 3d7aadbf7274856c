"""ONNX's node tests at other opsets: the values that they store, or a refusal that names a node."""

import random
import re
import warnings
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from dltypes.converting.retargeting import retarget
from dltypes.core.signature import name_anonymous_dims
from dltypes.formats.onnx.reader import read_model
from dltypes.formats.protobuf import Message
from dltypes.protocols import registry
from tests.support.node_cases import as_array, by_name, node_cases, variant
from tests.support.releases import since

# The lists are of this release's cases, and older ones have wrong values for some ops.
pytestmark = since("onnx", "1.24", "its node tests")

# Their expected values are one draw of NumPy's generator.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero))")
TOLERANCES = {"float16": (1e-2, 1e-3), "bfloat16": (5e-2, 1e-2)}


def in_runtime(model, feeds):
    session = registry.runtime().open_model(model.SerializeToString())
    return list(session.run(feeds).values())


def in_reference(model, feeds):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(model).run(None, feeds)


def matches(expected, actual):
    want, have = np.asarray(as_array(expected)), np.asarray(actual)
    if want.dtype.kind in "OUS":
        return want.tolist() == have.tolist()
    if (want.dtype, want.shape) != (have.dtype, have.shape):
        return False
    relative, absolute = TOLERANCES.get(want.dtype.name, (1e-3, 1e-5))
    if want.dtype.kind in "iub":
        return np.array_equal(want, have)
    return np.allclose(have.astype("f8"), want.astype("f8"), relative, absolute, equal_nan=True)


def is_right(model, case):
    """In either implementation, since each lacks some ops and is wrong about others."""
    given, expected = case.data_sets[0]
    weights = {tensor.name for tensor in model.graph.initializer}
    names = (port.name for port in case.model.graph.input)
    feeds = {n: np.asarray(as_array(x)) for n, x in zip(names, given, strict=True)}
    feeds = {name: array for name, array in feeds.items() if name not in weights}
    for run in (in_runtime, in_reference):
        with suppress(Exception):
            if all(matches(*pair) for pair in zip(expected, run(model, feeds), strict=True)):
                return True
    return False


def has_only_tensors(case):
    ports = (*case.model.graph.input, *case.model.graph.output)
    return all(port.type.HasField("tensor_type") for port in ports)


def exported_form(case):
    """With constant settings and symbolic dims, as an exporter would write it."""
    model, _ = variant(case, "symbolic")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [port for port in model.graph.input if port.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    for output, stated in zip(model.graph.output, case.model.graph.output, strict=True):
        rank, kind = len(stated.type.tensor_type.shape.dim), stated.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * rank))
    return model


@pytest.mark.listed
@pytest.mark.parametrize("opset", [11, 13, 17, 19, 21, 28])
def test_each_case_is_right_or_refused_at_a_node(opset, refusals, sample_size):
    cases = [c for c in node_cases() if has_only_tensors(c) and not RANDOM.match(c.name)]
    cases = [case for case in cases if "_expanded" not in case.name]

    def is_refused(case):
        source = exported_form(case)
        signature = name_anonymous_dims(read_model(Message(source.SerializeToString())))
        model, findings, *_ = retarget(ir.from_proto(source), signature, opset, None)
        if findings:
            assert all(f.code == "opset-unsupported" and f.node for f in findings)
            return True
        result = ir.to_proto(model)
        assert {entry.domain: entry.version for entry in result.opset_import}[""] == opset
        onnx.checker.check_model(result)
        onnx.shape_inference.infer_shapes(result, check_type=True)
        assert is_right(result, case) or not is_right(source, case), "it gives other values"
        return False

    sample = random.Random(opset).sample(cases, sample_size(15, len(cases)))
    refusals.check("opsets", f"opset-{opset}", by_name(sample), is_refused)
