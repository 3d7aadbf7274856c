"""Find the line of a torch function that breaks in JAX, fix it, and compare the port."""

import jax.numpy as jnp
import torch

import dltypes
from dltypes.testing import assert_close


def masked(scores, mask):
    return scores + (1 - mask) * -1e9


def masked_portably(scores, mask):
    return scores + (1 - mask) * torch.finfo(scores.dtype).min


def masked_in_jax(scores, mask):
    return scores + (1 - mask) * jnp.finfo(scores.dtype).min


def main() -> None:
    scores = torch.tensor([0.5, 1.5, 2.5], dtype=torch.float16)
    mask = torch.tensor([1, 1, 0], dtype=torch.float16)

    for function in (masked, masked_portably):
        report = dltypes.audit(function, scores, mask, to="jax")
        print(f"{function.__name__}: {'ok' if report.ok else 'failed'}")
        for finding in report.findings:
            print(f"  line {finding.line}, {finding.code}: {finding.message}")
            print(f"  fix: {finding.hint}")

    ported = masked_in_jax(*dltypes.convert((scores, mask), "jax"))
    assert_close(ported, masked_portably(scores, mask))
    print("the JAX port matches torch:", ported.tolist())


if __name__ == "__main__":
    main()
