"""Pass tensors among torch, NumPy and JAX, without copies and without silent changes."""

import numpy as np
import torch

import dltypes


def main() -> None:
    # Tensor.numpy() refuses bfloat16. `convert` shares the memory.
    tensor = torch.tensor([1.0, 2.0, 3.0], dtype=torch.bfloat16)
    array = dltypes.convert(tensor, "numpy", copy=False)
    tensor[0] = 7
    print(f"NumPy sees torch's write: {array.dtype} {array.tolist()}")

    # A state dict converts as a whole. Its counter is int64, which JAX lacks by default.
    state = torch.nn.BatchNorm1d(2).state_dict()
    params = dltypes.convert(state, "jax", dtype={"floating": "bfloat16", "int64": "int32"})
    for name in ("weight", "num_batches_tracked"):
        print(f"in JAX, {name} is {dltypes.spec_of(params[name])}")

    # A cast that would overflow is an error, unless you ask for clamping.
    values = np.float32([1, 70000])
    try:
        dltypes.convert(values, "torch", dtype="float16")
    except dltypes.DLTypesError as error:
        print("refused:", error.message)
    clamped = dltypes.convert(values, "torch", dtype="float16", casting="saturate")
    print("clamped:", clamped.tolist())


if __name__ == "__main__":
    main()
