"""Each TensorFlow op that converts to ONNX is right at its edges, or is refused by name."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from tf2onnx import handler

import dltypes
from dltypes.system.worker import Worker
from dltypes_tensorflow.to_onnx import flat, rules
from dltypes_tensorflow.to_onnx.walk import RULES as WALKED
from tests.support.releases import at_least
from tests.sweeps.tensorflow_cases import BY_OP, sweep_op, sweep_sample
from tests.sweeps.tensorflow_cases.lists import (
    NOT_SWEPT,
    REFUSED,
    REFUSED_DTYPES,
    REFUSED_USES,
    SAMPLE,
)

REFUSED_PAIRS = {(op, dtype) for dtype, ops in REFUSED_DTYPES.items() for op in ops.split()}


@pytest.fixture(scope="module")
def own_kernels():
    """A process without oneDNN, whose kernels replace TensorFlow's own on some CPUs.

    They give other results for NaN, infinities and empty tensors, by the CPU's instructions.
    """
    with Worker("the sweep") as worker:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
            worker.call(int)
        yield worker


def assert_right(found):
    assert found.wrong == {}
    assert found.refused.keys() == REFUSED_PAIRS & found.tried, found.refused


def converted(function, *specs):
    model = dltypes.convert_model(tf.function(function, specs), to="onnx", verify=False).model
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.full
@pytest.mark.parametrize("op", sorted(BY_OP))
def test_an_op_is_right_at_its_edges(op, own_kernels):
    assert_right(own_kernels.call(sweep_op, op))


def test_the_ops_that_tf2onnx_gets_wrong_are_right(own_kernels):
    # An older runtime mishandles these on a tensor with no rows.
    left_out = () if at_least("onnxruntime", "1.32") else ("Max", "Sum", "TopKV2")
    assert_right(own_kernels.call(sweep_sample, [op for op in SAMPLE if op not in left_out]))


def test_every_op_that_tf2onnx_or_a_rule_handles_is_swept_or_refused():
    registered = handler.tf_op.create_mapping(flat.OPSET, None)
    handled = {*flat.HANDLED, *flat.UNCHANGED, *rules.RULES, *WALKED}
    ops = {op for op in registered if hasattr(tf.raw_ops, op)} | handled
    assert ops - {*BY_OP, *NOT_SWEPT} == REFUSED
    assert not REFUSED & handled


@pytest.mark.parametrize("words", REFUSED_USES)
def test_a_use_that_has_no_translation_is_refused_by_name(words):
    function, *specs = REFUSED_USES[words]
    with pytest.raises(dltypes.DLTypesError, match=words):
        converted(function, *specs)


def test_random_ops_draw_apart_and_from_their_distributions():
    def draws(x):
        shape, logits = tf.shape(x), tf.math.log([[0.25, 0.0, 0.75]])
        return (
            tf.random.uniform(shape),
            tf.random.uniform(shape),
            tf.random.normal(shape, 3.0, 2.0),
            tf.random.uniform(shape, 2**60, 2**60 + 4, tf.int64) - 2**60,
            tf.random.categorical(logits, shape[0])[0],
            tf.random.shuffle(tf.range(shape[0])),
        )

    count = 20_000
    session = converted(draws, tf.TensorSpec([None], name="x"))
    a, b, normal, whole, classes, order = session.run(None, {"x": np.zeros(count, np.float32)})
    # Each bound is over six standard errors.
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.05
    np.testing.assert_allclose([a.mean(), a.var()], [1 / 2, 1 / 12], atol=0.015)
    np.testing.assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.1)
    np.testing.assert_allclose(np.bincount(whole) / count, [0.25] * 4, atol=0.02)
    np.testing.assert_allclose(np.bincount(classes) / count, [0.25, 0, 0.75], atol=0.02)
    assert sorted(order) == list(range(count))
    assert abs(np.corrcoef(order, np.arange(count))[0, 1]) < 0.05
