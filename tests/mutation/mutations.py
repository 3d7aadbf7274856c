"""Random changes to a specimen's shapes, settings and attributes.

Each takes a random generator, the specimen, and the other seeds of its op. It returns the changed
specimen, or None if it finds nothing to change.
"""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper


def _near(random, number):
    return random.choice([number + 1, number - 1, number * 2, number // 2, 1, 2, 3])


def _other_size(random, size):
    return 0 if random.random() < 0.04 else max(_near(random, size), 1)


def _with_shapes(specimen, shapes):
    def refilled(x, shape):
        return np.resize(x if x.size else np.ones(1, x.dtype), shape)

    changed = {name: refilled(specimen.tensors[name], shape) for name, shape in shapes.items()}
    return replace(specimen, tensors=specimen.tensors | changed)


def _some_tensor(random, specimen, is_wanted=lambda name, x: True):
    found = [(name, x) for name, x in specimen.tensors.items() if is_wanted(name, x)]
    return random.choice(found) if found else (None, None)


def one_dim(random, specimen, kin):
    name, x = _some_tensor(random, specimen, lambda name, x: x.ndim)
    if name is None:
        return None
    shape, axis = list(x.shape), random.randrange(x.ndim)
    shape[axis] = _other_size(random, shape[axis])
    return _with_shapes(specimen, {name: shape})


def equal_dims(random, specimen, kin):
    """All dims of one size change together, which often keeps the node valid."""
    name, x = _some_tensor(random, specimen, lambda name, x: x.ndim)
    if name is None:
        return None
    old = random.choice(x.shape)
    new = _other_size(random, old)
    tensors = specimen.tensors if name in specimen.constants else specimen.feeds
    return _with_shapes(
        specimen,
        {n: [new if size == old else size for size in x.shape] for n, x in tensors.items()},
    )


def rank(random, specimen, kin):
    name, x = _some_tensor(random, specimen)
    if name is None:
        return None
    shape = list(x.shape)
    if shape and random.random() < 0.5:
        del shape[random.randrange(x.ndim)]
    else:
        shape.insert(random.randrange(x.ndim + 1), random.choice([1, 1, 2]))
    return _with_shapes(specimen, {name: shape})


def _other_number(random, number):
    number = int(number) if abs(number) < 1000 else 0
    return random.choice([_near(random, number), _near(random, number), 0, -1, -number - 1])


def setting(random, specimen, kin):
    """One element of a constant that holds sizes, axes or indices."""
    name, x = _some_tensor(
        random,
        specimen,
        lambda name, x: (
            name in specimen.constants and x.size and x.dtype.name in ("int32", "int64")
        ),
    )
    if name is None:
        return None
    changed, place = x.copy(), random.randrange(x.size)
    changed.flat[place] = _other_number(random, x.flat[place])
    return replace(specimen, tensors=specimen.tensors | {name: changed})


def _editing(change):
    """For a mutation that edits a copy of one node in place, and says whether it did."""

    def mutation(random, specimen, kin):
        place = random.randrange(len(specimen.nodes))
        node = onnx.NodeProto.FromString(specimen.nodes[place].SerializeToString())
        if not change(random, node, random.choice(kin).nodes[place]):
            return None
        return replace(
            specimen, nodes=(*specimen.nodes[:place], node, *specimen.nodes[place + 1 :])
        )

    return mutation


@_editing
def attribute(random, node, other):
    # A dtype's code is no size, and ONNX Runtime's kernels for each dtype are a table elsewhere.
    names = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "softmax_precision")
    found = [a for a in node.attribute if a.type in (a.INT, a.INTS) and a.name not in names]
    if not found:
        return False
    chosen = random.choice(found)
    if chosen.type == chosen.INT:
        chosen.i = _other_number(random, chosen.i)
    elif not chosen.ints or random.random() < 0.1:
        chosen.ints.append(1)
    elif random.random() < 0.1:
        chosen.ints.pop()
    else:
        place = random.randrange(len(chosen.ints))
        chosen.ints[place] = _other_number(random, chosen.ints[place])
    return True


@_editing
def borrowed_attribute(random, node, other):
    own = {a.name: a for a in node.attribute}
    found = [a for a in other.attribute if own.get(a.name) != a]
    if found:
        chosen = random.choice(found)
        kept = [a for a in own.values() if a.name != chosen.name]
        node.CopyFrom(helper.make_node(node.op_type, node.input, node.output, domain=node.domain))
        node.attribute.extend([*kept, chosen])
    return bool(found)


@_editing
def no_attribute(random, node, other):
    if count := len(node.attribute):
        del node.attribute[random.randrange(count)]
    return bool(count)


@_editing
def no_input(random, node, other):
    if (count := len(node.input)) > 1:
        node.input[random.randrange(1, count)] = ""
        while not node.input[-1]:
            node.input.pop()
    return count > 1


_MUTATIONS = {
    one_dim: 6,
    equal_dims: 4,
    rank: 2,
    setting: 3,
    attribute: 4,
    borrowed_attribute: 2,
    no_attribute: 1,
    no_input: 1,
}


def mutated(random, kin):
    """One of the seeds, with one to three changes. None if nothing about it can change."""
    seed = specimen = random.choice(kin)
    kin = [other for other in kin if other.opset == seed.opset]
    left = random.choice([1, 1, 1, 2, 2, 3])
    for mutation in random.choices(list(_MUTATIONS), list(_MUTATIONS.values()), k=30):
        if left and (changed := mutation(random, specimen, kin)):
            specimen, left = changed, left - 1
    return None if specimen is seed else specimen
