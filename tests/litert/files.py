"""Write `.tflite` files op by op, with LiteRT's own schema classes."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

NONE = -1


@dataclass
class Input:
    """A dim is a size, or a `(size,)` for one that is dynamic and has that size by default."""

    dims: tuple
    dtype: str = "float32"
    scale: float | None = None
    zero: int = 0
    # The range of its test values.
    low: float = -2
    high: float = 2

    @property
    def sizes(self):
        return [dim[0] if isinstance(dim, tuple) else dim for dim in self.dims]


@dataclass
class Result:
    rank: int
    dtype: str = "float32"
    scale: float | None = None
    zero: int = 0
    sizes: list | None = None


@dataclass
class Constant:
    """`dtype` is for elements of under a byte, and `blocks` has a scale for each block."""

    values: np.ndarray
    scale: object = None
    zero: object = 0
    axis: int = 0
    dtype: str | None = None
    blocks: np.ndarray | None = None
    is_variable: bool = False


def state(*sizes):
    return Constant(np.zeros(sizes, "f4"), is_variable=True)


class File:
    def __init__(self):
        self.model, self.graphs = schema.ModelT(), []
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.operatorCodes, self.model.subgraphs = [], []

    def graph(self):
        self.graphs.append(Graph(self.model))
        return self.graphs[-1]

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


class Graph:
    def __init__(self, model):
        self.model, self.stored, self.index = model, schema.SubGraphT(), len(model.subgraphs)
        self.stored.tensors, self.stored.operators, self.stored.inputs = [], [], []
        self.inputs = {}
        model.subgraphs.append(self.stored)

    def tensor(self, given, name=None):
        """An int is a tensor that was made before, and a list a constant of int32."""
        if type(given) is int:
            return given
        if isinstance(given, list | np.ndarray | np.generic):
            given = Constant(np.asarray(given, np.int32 if isinstance(given, list) else None))
        made = schema.TensorT()
        made.name, made.hasRank = name or f"t{self.index}_{len(self.stored.tensors)}", True
        dtype = given.dtype or given.values.dtype.name
        made.type = getattr(schema.TensorType, dtype.upper())
        if given.scale is not None:
            made.quantization = found = schema.QuantizationParametersT()
            found.scale = np.ravel(given.scale).tolist()
            found.zeroPoint = np.broadcast_to(given.zero, len(found.scale)).tolist()
            found.quantizedDimension = getattr(given, "axis", 0)
        if isinstance(given, Constant):
            self._fill(made, given)
        elif isinstance(given, Input):
            made.shape = given.sizes
            made.shapeSignature = [-1 if isinstance(dim, tuple) else dim for dim in given.dims]
            self.stored.inputs.append(len(self.stored.tensors))
            self.inputs[made.name] = given
        elif given.sizes is not None:
            made.shape = given.sizes
        else:
            made.shape, made.shapeSignature = [1] * given.rank, [-1] * given.rank
        self.stored.tensors.append(made)
        return len(self.stored.tensors) - 1

    def _fill(self, made, given):
        made.shape, made.isVariable = list(given.values.shape), given.is_variable
        if given.is_variable:
            return
        data = np.frombuffer(given.values.tobytes(), np.uint8)
        if given.dtype == "int4":
            data = data[::2] & 15 | data[1::2] << 4
        made.buffer, buffer = len(self.model.buffers), schema.BufferT()
        buffer.data = data
        self.model.buffers.append(buffer)
        if given.blocks is not None:
            made.quantization = found = schema.QuantizationParametersT()
            found.detailsType = schema.QuantizationDetails.BlockwiseQuantization
            found.details = details = schema.BlockwiseQuantizationT()
            details.scales, details.zeroPoints = self.tensor(given.blocks), NONE
            details.blockSize = given.values.shape[-1] // given.blocks.shape[-1]

    def op(self, name, inputs, results, kind=None, /, called=None, **options):
        """`kind` names its table of options, and `called` its first result."""
        code, made = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        code.version = 2 if name == "BROADCAST_TO" else 1
        made.opcodeIndex = len(self.model.operatorCodes)
        self.model.operatorCodes.append(code)
        made.inputs = [self.tensor(x) for x in inputs]
        listed = results if isinstance(results, list) else [results]
        made.outputs = [self.tensor(x, None if i else called) for i, x in enumerate(listed)]
        if kind:
            table, field = getattr(schema, f"{kind}OptionsT")(), "builtinOptions"
            assert options.keys() <= vars(table).keys()
            vars(table).update(options)
            union = schema.BuiltinOptions
            if not hasattr(union, f"{kind}Options"):
                union, field = schema.BuiltinOptions2, "builtinOptions2"
            setattr(made, field, table)
            setattr(made, f"{field}Type", getattr(union, f"{kind}Options"))
        self.stored.operators.append(made)
        return made.outputs if isinstance(results, list) else made.outputs[0]

    def returns(self, *outputs):
        self.stored.outputs = list(outputs)
