"""Each row of the table is held to the real frameworks, and the audit sees each call."""

import re
from itertools import permutations

import flax.linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F

import dltypes
from dltypes.promotion.namesakes import TOPICS

NAMES = {"np": np, "jnp": jnp, "F": F, **{m.__name__: m for m in (flax, jax, keras, torch)}}
NAMES |= {"tf": tf, "n": 12, "k": 2, "channels": 4, "groups": 2}
NAMES |= {"h": 3, "w": 4, "size": (3, 4), "shape": (1, 3, 4, 1)}
RANDOM = np.random.default_rng(0)
ROW, ROWS, IMAGE = (RANDOM.normal(size=s).astype("f4") for s in (12, (8, 4), (1, 8, 11, 1)))
# The setting's argument, which a call by default leaves out.
STATED = r"(, |(?<=\())((approximate|correction|ddof|eps|epsilon|antialias)=)[^,)]+|, 0\.(01|2)\b"


def call_of(topic, framework, code):
    """A function of no arguments, which gives the values in one row."""
    x = IMAGE if "resize" in topic else ROWS / 300 if "norm" in topic else ROW
    x = x.transpose(0, 3, 1, 2) if framework == "torch" and x.ndim == 4 else x
    x = dltypes.convert(x, "tensorflow" if framework == "keras" else framework)

    def call():
        found = eval(code, NAMES | {"x": x})
        if isinstance(found, flax.linen.Module):
            mode = {"use_running_average": False} if "Batch" in code else {}
            return found.init_with_output(jax.random.key(0), x, **mode)[0]
        if isinstance(found, keras.Layer):
            return found(x, training=True)
        return found(x).detach() if callable(found) else found

    return call


def values_of(call):
    found = call()
    return np.ravel(found[0] if isinstance(found, list | tuple) else found)


def by_default(namesake):
    return re.sub(STATED, "", namesake.spellings[namesake.default])


def agree(a, b):
    return a.shape == b.shape and np.allclose(a, b, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("topic", TOPICS)
def test_the_defaults_differ_as_stated_and_each_fix_agrees(topic):
    frameworks = TOPICS[topic].frameworks
    plain = {n: values_of(call_of(topic, n, by_default(own))) for n, own in frameworks.items()}
    for (source, here), (target, there) in permutations(frameworks.items(), 2):
        assert agree(plain[source], plain[target]) == (here.default == there.default)
        fixed = values_of(call_of(topic, target, there.spellings[here.default]))
        assert agree(plain[source], fixed), (source, target)


def defaults_found(call, to):
    return [f for f in dltypes.audit(call, to=to).findings if "by default" in f.message]


@pytest.mark.parametrize("topic", TOPICS)
def test_the_audit_names_a_default_and_no_stated_setting(topic):
    frameworks = TOPICS[topic].frameworks
    for source, here in frameworks.items():
        if source == "numpy" or ("norm" in topic and source == "tensorflow"):
            continue
        target, there = next(each for each in frameworks.items() if each[1].default != here.default)
        (finding,) = defaults_found(call_of(topic, source, by_default(here)), target)
        assert there.spellings[here.default] in finding.hint
        stated = here.spellings[there.default]
        if re.search(STATED, stated):
            assert defaults_found(call_of(topic, source, stated), target) == []


def test_a_default_that_cannot_matter_is_not_named():
    odd, image = torch.arange(9.0), torch.ones(1, 1, 2, 2)
    assert not defaults_found(lambda: (odd.median(), odd.split(3), F.interpolate(image, 4)), "jax")


@pytest.mark.parametrize(
    "positions",
    [
        lambda n: torch.arange(n).to(torch.bfloat16),
        lambda n: torch.arange(n, dtype=torch.bfloat16),
        lambda n: torch.arange(n) * torch.ones(n, dtype=torch.bfloat16),
        lambda n: jnp.arange(n).astype(jnp.bfloat16),
        lambda n: tf.cast(tf.range(n), tf.bfloat16),
    ],
)
def test_positions_that_bfloat16_merges_are_named(positions):
    def messages(count):
        return " ".join(f.message for f in dltypes.audit(positions, count, to="torch").findings)

    assert "cannot tell 256 from 257" in messages(300)
    assert "cannot tell" not in messages(257)


def test_promote_does_not_say_that_all_agree(run):
    shown = run("promote", "float32", "--op", "std", "--framework", "torch", "--framework", "jax")
    assert "the dtypes agree, and the values do not" in shown.stdout
    assert "torch  divides by n - 1" in shown.stdout
