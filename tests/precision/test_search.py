"""Models whose error in float16 has no single cause."""

import pytest

from dltypes import ConversionError, convert_model
from tests.precision.nets import evaluated, model_of, normal, worst_cosine
from tests.support.reports import codes

X, UNSEEN = {"x": normal(32, 48)}, {"x": normal(200, 48, seed=5)}


def test_what_decides_a_count_stays_wide_and_the_rest_does_not():
    model = model_of(
        """g (float[n, 48] x) => (float[n, 48] y) {
            h = MatMul(x, w1)  far = Mul(h, k)  up = Ceil(far)  count = Cast<to = 7>(up)
            place = Mod(count, rows)  picked = Gather(table, place)  y = MatMul(picked, w2) }""",
        w1=normal(48) / 7,
        k=900.0,
        rows=50,
        table=(50, 48),
        w2=(48, 48),
    )
    result = convert_model(model, to="onnx", dtype="float16", data=X)
    reasons = {layer.name: layer.reason for layer in result.report.models[0].precision.kept}
    assert (reasons["MatMul_h"], "MatMul_y" in reasons) == ("it decides `up`", False)
    assert worst_cosine(evaluated(model, UNSEEN)[0], evaluated(result.model, UNSEEN)[0]) > 0.9999


def test_the_usual_budget_gives_way_with_a_warning_and_a_stated_one_does_not():
    model = model_of(
        "g (float[n, 48] x) => (float[n, 48] y) { h = MatMul(x, w)  y = Sin(h) }",
        w=normal(48, 48) * 10,
    )
    result = convert_model(model, to="onnx", dtype="float16", data=X)
    cosine = worst_cosine(evaluated(model, UNSEEN)[0], evaluated(result.model, UNSEEN)[0])
    assert (codes(result.report), 0.99 < cosine < 0.9999) == (["precision-loss"], True)
    with pytest.raises(ConversionError, match="the budget is a cosine of 0.9999"):
        convert_model(model, to="onnx", dtype="float16", data=X, min_cosine=0.9999)
