"""Ops whose work depends on their data, on random data and against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import dltypes
from tests.lowering.graphs import RANDOM, ints, model_of
from tests.support.releases import since

f32 = np.float32
FILES = {"torch": "m.pt2", "tensorflow": "m", "jax-x64": "m.jaxexp"}


def normal(*shape):
    return RANDOM.standard_normal(shape, f32)


def suppression(attributes, settings):
    model = model_of(
        "g (float[b, n, 4] boxes, float[b, 3, n] scores) => (int64[?, 3] y) {"
        f"y = NonMaxSuppression{attributes}(boxes, scores, {settings}) }}",
        most=ints(7), overlap=f32([0.2]), least=f32([0.5]),
    )  # fmt: skip
    return model, lambda n: [abs(normal(2, n * 9, 4)), normal(2, 3, n * 9).round(1)]


def alignment(attributes):
    model = model_of(
        "g (float[2, 3, h, w] x, float[r, 4] rois, int64[r] images) => (float[r, 3, 2, 3] y) {"
        f"y = RoiAlign<output_height = 2, output_width = 3, {attributes}>(x, rois, images) }}"
    )

    def inputs(n):
        low = normal(n, 2) * 4
        rois = np.concatenate([low, low + abs(normal(n, 2)) * 9], 1)
        return [normal(2, 3, n + 4, 9), rois, RANDOM.integers(0, 2, n)]

    return model, inputs


def unique(attributes, rank):
    model = model_of(
        f"g (float[n, 2] x) => (float[{', '.join('?' * rank)}] y, int64[?] i, int64[?] j,"
        f" int64[?] k) {{ y, i, j, k = Unique{attributes}(x) }}"
    )
    return model, lambda n: [normal(n * 4, 2).round() + 0]


DEFORMED = model_of(
    "g (float[n, 4, 7, 6] x, float[n, 24, 4, 4] offsets, float[n, 12, 4, 4] mask)"
    " => (float[n, 6, 4, 4] y) { y = DeformConv<group = 2, offset_group = 2, strides = [2, 1],"
    " dilations = [1, 2], pads = [1, 0, 1, 0]>(x, w, offsets, b, mask) }",
    w=(6, 2, 3, 2), b=(6,),
)  # fmt: skip
# name: a model, and its inputs at a size
CASES = {
    "suppression": suppression("", "most, overlap, least"),
    "suppression by centres": suppression("<center_point_box = 1>", "most, overlap"),
    "suppression of any overlap": suppression("", "most"),
    "unique": unique("", 1),
    "unique rows in their order": unique("<axis = 0, sorted = 0>", 2),
    "alignment": alignment("spatial_scale = 0.7"),
    "alignment by a ratio": alignment("sampling_ratio = 2"),
    "alignment by the maximum": alignment(
        'mode = "max", coordinate_transformation_mode = "output_half_pixel"'
    ),
    "deformed": (
        DEFORMED,
        lambda n: [normal(n, 4, 7, 6), normal(n, 24, 4, 4) * 2, normal(n, 12, 4, 4)],
    ),
}
QUICK = [("suppression", "tensorflow"), ("alignment", "tensorflow"), ("deformed", "torch")]
NEEDS = {"deformed": [since("onnxruntime", "1.32", "DeformConv")]}
PAIRS = [
    pytest.param(
        name, to, marks=[*NEEDS.get(name, ()), *([] if (name, to) in QUICK else [pytest.mark.full])]
    )
    for name in CASES
    for to in FILES
]


@pytest.mark.parametrize(("name", "to"), PAIRS)
def test_a_traced_model_is_right_at_each_size(name, to):
    model, inputs_at = CASES[name]
    result = dltypes.convert_model(model, to=to, verify=False)
    is_eager = any(finding.code == "eager-only" for finding in result.report.findings)
    assert is_eager == (to == "jax-x64" and name.startswith(("suppression", "unique")))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for inputs in map(inputs_at, (1, 6)):
        expected = session.run(None, dict(zip(result.signature.inputs, inputs, strict=True)))
        actual = result.model(*(inputs if to == "jax-x64" else dltypes.convert(inputs, to)))
        for have, want in zip(dltypes.convert(list(actual), "numpy"), expected, strict=True):
            np.testing.assert_allclose(have, want, 1e-4, 1e-5, strict=True)


@pytest.mark.full
@pytest.mark.parametrize("to", ["torch", "tensorflow"])
@pytest.mark.parametrize("name", ["suppression", "unique", "alignment", "deformed"])
def test_a_saved_file_passes_verification(name, to, tmp_path):
    model, inputs_at = CASES[name]
    data = dict(zip(dltypes.signature(model).inputs, inputs_at(5), strict=True))
    assert dltypes.convert_model(model, tmp_path / FILES[to], to=to, data=data).report.ok
