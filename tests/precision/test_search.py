"""Models whose error in float16 has no single cause."""

from tests.precision.nets import evaluated, model_of, narrowed, normal, worst_cosine

X, UNSEEN = {"x": normal(32, 48)}, {"x": normal(200, 48, seed=5)}


def test_what_decides_a_count_stays_wide_and_the_rest_does_not(tmp_path):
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
    result, measured = narrowed(model, X, tmp_path)
    reasons = {layer.name: layer.reason for layer in measured.precision.kept}
    assert (reasons["MatMul_h"], "MatMul_y" in reasons) == ("it decides `up`", False)
    assert worst_cosine(evaluated(model, UNSEEN)[0], evaluated(result, UNSEEN)[0]) > 0.9999


def test_the_default_budget_is_as_strict_as_a_stated_one_and_its_hint_works(tmp_path):
    model = model_of(
        "g (float[n, 48] x) => (float[n, 48] y) { h = MatMul(x, w)  y = Sin(h) }",
        w=normal(48, 48) * 10,
    )
    result, ((finding,), _) = narrowed(model, X, tmp_path)
    assert (result, finding.code) == (None, "budget-missed")
    assert "the budget is a cosine of 0.9999" in finding.message
    assert "--min-cosine" in finding.hint
    result, measured = narrowed(model, X, tmp_path, min_cosine=0.99)
    cosine = worst_cosine(evaluated(model, UNSEEN)[0], evaluated(result, UNSEEN)[0])
    assert (measured.findings, 0.99 < cosine < 0.9999) == ([], True)
