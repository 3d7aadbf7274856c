"""Hold a proof to ONNX Runtime: the same sizes run, and every inferred shape is the real one."""

import itertools

import numpy as np
import onnx
import onnxruntime

from dltypes import signature
from dltypes.core.signature import name_anonymous_dims
from dltypes.core.spec import with_symbols
from dltypes.inference.proof import prove_graph
from dltypes.symbolic.bind import bind
from dltypes.symbolic.dim import substitute


def prove(model, from_zero=()):
    declared = name_anonymous_dims(signature(model))
    return prove_graph(model, declared, [name for name in from_zero if name in declared.symbols])


def session_of(model, every_tensor=False):
    if every_tensor:
        model = onnx.ModelProto.FromString(model.SerializeToString())
        listed = {output.name for output in model.graph.output}
        names = (name for node in model.graph.node for name in node.output)
        model.graph.output.extend(
            onnx.ValueInfoProto(name=n) for n in names if n and n not in listed
        )
        del model.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def feeds_at(proof, sizes):
    random = np.random.default_rng(0)
    specs = {name: with_symbols(spec, sizes) for name, spec in proof.signature.inputs.items()}
    return {
        name: np.asarray(
            random.standard_normal(spec.sizes)
            if spec.dtype.kind == "floating"
            else np.ones(spec.sizes),
            spec.dtype.to("numpy"),
        )
        for name, spec in specs.items()
    }


def assert_types(specs, arrays, sizes, note=""):
    """A size that values decide may be any, but must be the same wherever its symbol stands."""
    pairs = []
    for name, array in arrays.items():
        spec = specs[name]
        for member in array if isinstance(array, list) else [array]:
            member = np.asarray(member)
            is_text = member.dtype.kind in "OU"
            assert spec.dtype is None or spec.dtype.name == (
                "string" if is_text else member.dtype.name
            ), (name, spec, note)
            assert spec.rank in (None, member.ndim), (name, spec, member.shape, note)
            dims = zip(spec.shape or (), member.shape, strict=False)
            pairs += [(name, dim, size) for dim, size in dims if dim is not None]
    values = bind(((dim, size) for _, dim, size in pairs), sizes)
    for name, dim, size in pairs:
        found = substitute(dim, values)
        assert found == size or not isinstance(found, int), (name, specs[name], size, sizes, note)


_ALWAYS_EMPTY = "ConvTranspose is not checked: its input cannot be empty"


def _transposes_nothing(model, arrays):
    """torch refuses this. ONNX Runtime does not test for it, and with three axes it may crash."""
    inputs = (node.input[0] for node in model.graph.node if node.op_type == "ConvTranspose")
    return any(0 in arrays[name].shape[2:] for name in inputs if name in arrays)


def assert_exact(model, grid, from_zero=(), whole=True):
    """`grid` has the sizes to try for each symbol, or for all. Returns the proof."""
    proof = prove(model, from_zero)
    note = "\n".join(map(onnx.helper.printable_node, model.graph.node[:30]))
    note = f"{proof.signature.constraints} {proof.findings}\n{note}"
    is_undefined = any(_ALWAYS_EMPTY in finding.message for finding in proof.findings)
    assert proof.is_whole or not whole or is_undefined, note
    names = proof.signature.symbols
    never = any(finding.code == "shape-conflict" for finding in proof.findings)
    try:
        session = session_of(model, every_tensor=True)
    except Exception as error:
        assert never, f"it does not load: {error}\n{note}"
        return proof
    outputs = [output.name for output in session.get_outputs()]
    for point in itertools.product(*(grid[n] if isinstance(grid, dict) else grid for n in names)):
        sizes = dict(zip(names, point, strict=True))
        should_run = not never and all(part.holds(sizes) for part in proof.signature.constraints)
        try:
            arrays = dict(zip(outputs, session.run(None, feeds_at(proof, sizes)), strict=True))
        except Exception as error:
            assert not (should_run and proof.is_whole), f"{sizes} fails: {error}\n{note}"
            continue
        if _transposes_nothing(model, arrays):
            assert not (should_run and proof.is_whole), f"{sizes} is not ruled out\n{note}"
            continue
        assert should_run, f"{sizes} runs\n{note}"
        cases = [case for case in proof.analysis.cases if case.condition.holds(sizes)]
        assert len(cases) == 1, note
        made = {name: array for name, array in arrays.items() if name in cases[0].tensors}
        assert_types(cases[0].tensors, made, sizes, note)
    return proof
