"""What ONNX Runtime's kernels require beyond the standard, and indices that ops hand on."""

import itertools

import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from dltypes.inference.forms import form_of
from dltypes.inference.walk import RULES
from tests.mutation.trials import trials
from tests.support.graphs import parsed
from tests.support.proofs import assert_exact, prove, session_of
from tests.support.releases import since


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.full) for n in (2, 3))])
@since("onnxruntime", "1.32", "its ops and its checks of their shapes")
def test_each_mutant_has_the_verdict_of_a_real_run(seed, sample_size):
    # By default, a third of the ops have their turn.
    turns = itertools.count(seed)
    found = list(trials(seed, sample_size(1, 15), lambda op: next(turns) % sample_size(3, 1) == 0))
    assert "\n".join(trial.fault for trial in found if trial.fault) == ""
    assert len(found) > sample_size(50, 4000)
    assert sum(trial.verdict == "unchecked" for trial in found) < len(found) * sample_size(
        0.1, 0.04
    )


@since("onnxruntime", "1.32", "its ops and its checks of their shapes")
def test_the_required_parts_of_contrib_ops_are_those_of_the_runtime():
    for schema in get_all_operator_schema():
        form = form_of(schema.domain, schema.name, 1) if schema.domain == "com.microsoft" else None
        if form and form.most:
            places = (i for i, port in enumerate(schema.inputs) if port.option.name == "Single")
            assert form.needed == tuple(places), schema.name
            assert ("com.microsoft", schema.name) in RULES
            required = {name for name, each in schema.attributes.items() if each.required}
            assert required <= {*form.attributes, "num_heads"}, schema.name


def test_no_attribute_is_demanded_that_onnx_makes_optional():
    for schema in onnx.defs.get_all_schemas_with_history():
        is_replaced = (schema.name, schema.since_version) in (("LpPool", 1), ("Concat", 1))
        if not schema.domain and not is_replaced:
            form = form_of("", schema.name, schema.since_version)
            assert all(schema.attributes[name].required for name in form.attributes), schema.name


@pytest.mark.parametrize("cache", ["c, c", ", "])
@since("onnxruntime", "1.32", "its ops and its checks of their shapes")
def test_grouped_attention_runs_at_just_the_lengths_that_its_limits_allow(cache):
    body = f"""n = ReduceSum(mask, [1]) e = Sub(n, 1) lasts = Cast<to=6>(e)
        s = Shape<start=1>(mask) total = Cast<to=6>(s)
        y, ks, vs = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>
        (q, k, k, {cache}, lasts, total, W(4, 8), W(4, 8))"""
    inputs = "float[b, n, 32] q, float[b, n, 16] k, float[b, 1, p, 16] c, int64[b, t] mask"
    grid = {"b": [1, 2], "n": [1, 2, 3], "p": range(6), "t": range(1, 6)}
    assert_exact(parsed(inputs, body), grid, from_zero=["p"])


POOL = "<kernel_shape=[2], strides=[2]>"


NON_ZERO, TOP = "i = NonZero(x)", "y, i = TopK(x, [1])"
BOXES = "k = NonMaxSuppression(x, W(1, 2, 5), [2]) r = Gather<axis=1>(k, [2])"


@pytest.mark.parametrize(
    ("body", "x", "fitting", "short"),
    [
        ("i = ArgMax<axis=1>(x) z = Gather(w, i)", "b, n", "n", "m"),
        (f"{TOP} z = GatherElements<axis=1>(w, i)", "b, 5", "b, 5", "b, 4"),
        (f"{TOP} r = Div(i, 4) z = Gather(w, r)", "b, 13", "4", "3"),
        (f"{TOP} r = Mod(i, 4) z = Gather(w, r)", "b, n", "4", "3"),
        (f"{NON_ZERO} t = Transpose(i) z = GatherND(w, t)", "b, n", "b, n", "n, b"),
        (f"{NON_ZERO} r = Gather(i, 1) z = Gather(w, r)", "b, n", "n", "b"),
        (f"{NON_ZERO} r, c = Split<num_outputs=2>(i) z = Gather(w, c)", "b, n", "n", "b"),
        (f"{NON_ZERO} r = Slice(i, [1], [2]) z = Gather(w, r)", "b, n", "n", "b"),
        (f"{BOXES} z = Gather(w, r)", "1, 5, 4", "5", "4"),
        (f"y, i = MaxPool{POOL}(x) s = Shape(w) z = MaxUnpool{POOL}(y, i, s)",
         "b, 2, 7", "b, 2, 7", "b, 2, 6"),
    ],
)  # fmt: skip
def test_indices_from_the_data_are_proved_to_fit_or_reported(body, x, fitting, short):
    assert_exact(parsed(f"float[{x}] x, float[{fitting}] w", body), [1, 2, 3])
    (finding,) = prove(parsed(f"float[{x}] x, float[{short}] w", body)).findings
    assert (finding.code, "its indices are found among" in finding.message) == (
        "value-dependent",
        True,
    )


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        ("z = Conv<strides=[0, 1]>(x, W(1, 1, 1, 1))", "invalid-graph", "`strides` must be"),
        ("z = LRN(x)", "invalid-graph", "lacks the attribute `size`"),
        ("z = LRN<size=2>(x)", "runtime-unsupported", "an even size"),
        ('z = Resize<mode="linear">(x, , [1.0, 2.0, 2.0, 2.0])', "runtime-unsupported", "axes"),
        ("z = com.microsoft.BiasGelu(x)", "invalid-graph", "lacks its input 1"),
    ],
)  # fmt: skip
def test_a_node_that_no_size_can_mend_has_its_cause_named(body, code, cause):
    model = parsed("float[1, 1, n, 2] x", body)
    (finding,) = prove(model).findings
    assert (finding.code, cause in finding.message) == (code, True)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session_of(model).run(None, {"x": [[[[1.0, 2.0]]]]})
