import json
import random

import pytest

import dltypes
from dltypes import DLTypesError, dtype, signature, spec
from tests.support.models import texts


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("float32[batch, 3, h, w]", None),
        ("int64[]", None),
        ("float32", None),
        ("float32[?, 4]", None),
        ("floating[..., d]", None),
        ("float16|bfloat16[*lead, d]", None),
        ("any[min(n, 512), h//2]", None),
        ("bf16[batch,2*seq+1,]", "bfloat16[batch, 2*seq + 1]"),
        (" Float32 [ None , N ] ", "float32[?, N]"),
        ("bool | integer[...]", "integer|bool"),
        ("floating|float16[größe]", "floating[größe]"),
    ],
)
def test_a_spec_prints_in_a_form_that_reads_back(text, canonical):
    assert str(spec(text)) == (canonical or text)
    assert spec(str(spec(text))) == spec(text)


def test_a_spec_shows_its_parts():
    parsed = spec("bf16[batch, 2*seq + 1, 3, ?]")
    assert (parsed.dtype, parsed.rank, parsed.symbols) == (dtype("bfloat16"), 4, ("batch", "seq"))
    assert parsed.shape[1].evaluate({"seq": 4}) == 9
    assert parsed.shape[2:] == (3, None)
    assert (spec("int64[]").rank, spec("int64").rank) == (0, None)


def test_a_kind_includes_the_narrow_floats():
    assert {dtype("bfloat16"), dtype("float8_e5m2")} < spec("floating").dtypes
    assert dtype("bool") not in spec("integer").dtypes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("float[3]", "ambiguous"),
        ("[3]", "no dtype"),
        ("float32[3", "does not end"),
        ("float32[3][4]", "not an expression"),
        ("float32[3,,4]", "empty"),
        ("float32[-1]", r"write `\?`"),
        ("float32[..., *rest]", "only one"),
        ("float32[batch size]", "not an expression"),
        ("float32[" + "1," * 65 + "]", "limit is 64"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(text, cause):
    with pytest.raises(DLTypesError, match=cause):
        spec(text)


def test_a_framework_settles_a_bare_float():
    assert str(spec("float[3]", framework="numpy")) == "float64[3]"


def test_random_text_is_a_spec_or_an_error(sample_size):
    pieces = "f32[ any[ ] , ( ) + - * // % ** min( max( n m 0 1 7 ? ... | ' \\ \0 . if or".split()
    rng, parsed = random.Random(0), 0
    for _ in range(sample_size(5000, 200_000)):
        text = "f32[" + "".join(rng.choices(pieces, k=rng.randint(0, 7))) + "]"
        try:
            made = spec(text)
        except DLTypesError:
            continue
        parsed += 1
        assert spec(str(made)) == made
    assert parsed > 100


def test_nested_inputs_get_dotted_names():
    made = signature(
        inputs={"batch": {"x": "f32[n]", "past": ["f16[n]", "f16[n]"]}}, outputs="i8[n]"
    )
    assert list(made.inputs) == ["batch.x", "batch.past.0", "batch.past.1"]
    assert texts(made.outputs) == {"output_0": "int8[n]"}


def test_a_signature_reads_back_from_its_json(write, validate):
    quantized = dltypes.TensorSpec(
        frozenset([dtype("int8")]), (2, 3), dltypes.Quantization((0.5, 0.25), (0, 1), 0), True, True
    )
    made = signature(
        inputs={"x": "floating[*lead, 2*n, ?]", "q": quantized}, outputs=["any"], require="n <= 4"
    )
    stored = write("stored.json", json.dumps(validate("signature", made.to_dict())))
    read = signature(stored)
    assert (read.inputs, read.outputs, read.constraints) == (
        made.inputs,
        made.outputs,
        made.constraints,
    )
