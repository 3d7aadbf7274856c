"""How data is cut into batches, and how outputs are compared by their rows."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from dltypes import DLTypesError, signature
from dltypes.verify.samples import split
from tests.precision.nets import model_of, normal


def shapes(inputs, data, output="float[?, 4]"):
    model = model_of(f"g ({inputs}) => ({output} y) {{ y = Relu(x) }}")
    return [batch.load()["x"].shape for batch in split(data, signature(model))]


X = normal(8, 4)


@pytest.mark.parametrize(
    ("inputs", "data", "expected"),
    [
        ("float[n, 4] x", {"x": X}, [(2, 4)] * 4),
        ("float[4, 4] x", {"x": X}, [(4, 4)] * 2),
        ("float[n, 4] x", {"x": X.reshape(2, 4, 4)}, [(4, 4)] * 2),
        ("float[seq, 4] x", {"x": X}, [(8, 4)]),
        ("float[n, 4] x, int64[2, e] edges", {"x": X, "edges": np.full((2, 5), 7)}, [(8, 4)]),
        ("float[n, 4] x, float[n, p] past", {"x": X, "past": normal(8, 0)}, [(2, 4)] * 4),
    ],
)
def test_only_samples_are_cut_apart(inputs, data, expected):
    assert shapes(inputs, data) == expected


def test_samples_that_do_not_fill_a_fixed_batch_are_refused():
    with pytest.raises(DLTypesError, match="8 samples, and the model takes 3 at a time"):
        shapes("float[3, 4] x", {"x": X})


def test_data_with_no_samples_is_refused():
    with pytest.raises(DLTypesError, match="n = 0"):
        shapes("float[n, 4] x", {"x": X[:0]})


def test_the_rows_of_a_folder_come_back_in_order(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.asfortranarray(X))
    save_file({"other": X * 3, "x": X * 2}, tmp_path / "b.safetensors")
    model = model_of("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }")
    rows = [batch.load()["x"] for batch in split(tmp_path, signature(model))]
    np.testing.assert_array_equal(np.concatenate(rows), np.concatenate([X, X * 2]))
