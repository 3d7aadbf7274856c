"""Elementwise ops."""

from functools import partial

import tensorflow as tf

from tests.sweeps.operands import EVERY, data, dividing, fitting, mask
from tests.sweeps.tensorflow_cases.table import (
    ALL,
    FLOAT32,
    FLOATS,
    INDICES,
    INTEGERS,
    NUMBERS,
    SOME,
    USUAL,
    by_position,
    case,
)

for op in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Invert
    IsFinite IsInf IsNan LeakyRelu Log Log1p LogicalNot Neg OnesLike Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square Tan Tanh
    ZerosLike""".split():
    case(op, ALL, by_position(op), EVERY)
for op in """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor DivNoNan Equal Greater GreaterEqual
    Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan NotEqual SquaredDifference Sub
    Xdivy Xlogy""".split():
    case(op, ALL, by_position(op), EVERY, EVERY)
for op in "Div FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod".split():
    case(op, NUMBERS, by_position(op), EVERY, EVERY, defined=dividing)
for op in ("LeftShift", "RightShift"):
    case(op, INTEGERS, by_position(op), EVERY, EVERY)
for to in ALL:
    case("Cast", ALL, partial(by_position("Cast", DstT=to)), EVERY, defined=fitting(to))
case("Cast", ("float64", "float32"), by_position("Cast", DstT="float16", Truncate=True), EVERY)
case("Pow", FLOATS, tf.pow, EVERY, EVERY)
case("Pow", INTEGERS, tf.pow, EVERY, EVERY, defined=lambda x, y: (x, y % 70))
case("Pow", FLOAT32, lambda x: [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1)], EVERY)
case("Pow", INDICES, lambda x: [x**n for n in (0, 1, 2, 3)], EVERY)
case("LeakyRelu", FLOAT32, lambda x: [tf.nn.leaky_relu(x, a) for a in (0, 0.01, -1, 3)], EVERY)
case("Equal", FLOAT32, lambda x: (tf.equal(x, x), tf.not_equal(x, x)), EVERY)
case("Equal", FLOAT32, by_position("Equal", incompatible_shape_error=False), data(3), data(3))


case("AddN", NUMBERS, lambda *x: tf.add_n(x), data(4, 5), data(4, 5), data(4, 5))
case("ClipByValue", NUMBERS, by_position("ClipByValue"), data(4, 5), data(4, 5), data(4, 5))
case("ClipByValue", NUMBERS, by_position("ClipByValue"), data(4, 5), data(), data())
case("Select", SOME, by_position("Select"), mask(4), data(4, 5), data(4, 5))
case("SelectV2", ALL, tf.where, mask(4, 5), data(4, 5), data(5))
case("Where", ALL, tf.where, data(4, 5))
case("Reciprocal", FLOAT32, lambda x: [1 / y for y in (-x, abs(x), tf.round(x), x * 0)], EVERY)

# What tf2onnx takes for one op of ONNX's.

case("Maximum", USUAL, lambda x: [tf.maximum(x * a, x) for a in (0, -2)], EVERY)
case("Mul", USUAL, lambda x: x * tf.cast(x > 1, x.dtype), EVERY)
case("Reshape", FLOAT32, lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), data(4, 3, 2))
case("Reshape", FLOAT32, lambda x, y: tf.reshape(x, [tf.shape(y)[0], -1]), data(4, 3), data(2))
case("MatrixDiagV3", FLOAT32, lambda x: tf.eye(tf.shape(x)[0], batch_shape=[2]), data(4))
case("MatrixSetDiagV3", FLOAT32, lambda x: tf.eye(tf.shape(x)[0], 3, batch_shape=[2]), data(4))
