"""Published models in low precision, judged on inputs that the conversions never saw."""

import numpy as np
import onnx
import onnxruntime
import pytest

from dltypes import check, convert_model
from tests.precision.nets import evaluated, worst_cosine
from tests.support import published

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

SEEN, UNSEEN = published.sentences()[:64], published.sentences()[256:]


def ran(path, feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def worst_token(a, b, feeds):
    real = feeds["attention_mask"].astype(bool)
    return worst_cosine(a[real], b[real])


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return published.write_t5_encoder(tmp_path_factory.mktemp("t5") / "t5.onnx")


def test_the_t5_that_onnx_runtime_converts_is_flagged_at_its_first_overflow(t5):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = convert_float_to_float16(onnx.load(t5), keep_io_types=True)
    feeds = published.tokens(published.T5, SEEN[:1])
    with np.errstate(all="ignore"):
        tensors = onnx.reference.ReferenceEvaluator(half).run(None, feeds, intermediate=True)
    first = next(node for node in half.graph.node if np.isposinf(tensors[node.output[0]]).any())
    (error,) = check(half, data=feeds).errors
    assert (error.code, error.where) == ("precision-overflow", first.name)


def test_t5_holds_in_true_float16(t5, tmp_path):
    path = tmp_path / "half.onnx"
    convert_model(t5, path, dtype="float16", data=published.tokens(published.T5, SEEN))
    assert path.stat().st_size <= 0.6 * t5.stat().st_size
    feeds = published.tokens(published.T5, UNSEEN[:8])
    assert worst_token(ran(t5, feeds), evaluated(onnx.load(path), feeds)[0], feeds) >= 0.9999


def minilm(_):
    return published.minilm(), published.tokens(published.MINILM, SEEN)


def resnet18(folder):
    return published.write_resnet18(folder / "m.onnx"), {"pixel_values": published.images(8, 0)}


def piper(_):
    return published.piper(), None


@pytest.mark.parametrize("build", [minilm, resnet18, piper])
def test_a_model_converts_to_float16_and_loads(build, tmp_path):
    (source, data), path = build(tmp_path), tmp_path / "half.onnx"
    measured = convert_model(source, path, dtype="float16", data=data).report.models[0].precision
    onnx.checker.check_model(path, full_check=True)
    onnxruntime.InferenceSession(path)
    assert measured.bytes_after < (0.8 if build is piper else 0.51) * measured.bytes_before


def test_minilm_holds_in_int8(tmp_path):
    (source, data), path = minilm(tmp_path), tmp_path / "int8.onnx"
    result = convert_model(source, path, dtype="int8", data=data)
    measured, feeds = (
        result.report.models[0].precision,
        published.tokens(published.MINILM, UNSEEN[:64]),
    )
    assert measured.bytes_after <= 0.4 * measured.bytes_before
    assert sum(node.op_type == "MatMulInteger" for node in result.model.graph.node) >= 18
    assert worst_token(ran(source, feeds), ran(path, feeds), feeds) >= 0.99
    alone = {name: x[:1] for name, x in feeds.items()}
    assert worst_token(ran(path, alone), ran(path, feeds)[:1], alone) >= 0.9999
