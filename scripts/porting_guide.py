"""Write the tables of docs/porting.md again from the promotion rules."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from dltypes.promotion import diff, matrix, rules
from dltypes.promotion.operands import Outcome
from dltypes.promotion.rules.mixed import POLICIES

PAGE = Path(__file__).parents[1] / "docs" / "porting.md"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def by_mode(
    questions: str,
    modes: Sequence[str] = tuple(rules.RULES),
    mixed: str | None = None,
    field: str = "dtype",
) -> Callable[[], str]:
    """A row for each question. These are separated by `;`, and each is an op and its operands."""

    def row(op: str, *operands: str) -> list[str]:
        question = diff.ask(operands, op, mixed)
        found = map(question.outcome, modes)
        dtypes = (getattr(o, field) if isinstance(o, Outcome) else None for o in found)
        return [f"`{question}`", *map(matrix.short, dtypes)]

    return lambda: table(["", *modes], (row(*text.split()) for text in questions.split(";")))


TABLES = {
    "tensors": by_mode(
        """+ int32 float16; + int32 float32; + int64 float32; + int32 int64; + uint8 int8;
        + uint32 int32; + float16 bfloat16; + float32 float64; * float32 bool; + bool bool;
        matmul float16 float32; matmul int8 int8; concat int32 float32; where int32 float32"""
    ),
    "scalars": by_mode(
        """* int32 0.5; + int8 300; + int32 3000000000; + bool 1; * float16 0.5;
        * bfloat16 np.float64(2); * int32 np.float32(0.5); + float16 float32[]; + int8 int32[];
        maximum float32 0"""
    ),
    "division": by_mode(
        """/ int8 int8; / int32 int32; / int64 2; // int32 int32; // int32 0.5; ** int32 2;
        ** int32 -1; ** float16 int32; sqrt int8; sqrt int32; sqrt 2.0; floor int32"""
    ),
    "reductions": by_mode(
        """sum bool; sum uint8; sum int32; cumulative_sum int8; mean int32; mean bool; var int32;
        argmax float32; argsort float32; nonzero float32"""
    ),
    "accumulators": by_mode(
        """sum float16; sum bfloat16; mean float16; mean bfloat16; cumulative_sum float16;
        cumulative_sum bfloat16""",
        ("numpy", "torch", "jax", "tensorflow", "keras"),
        field="accumulator",
    ),
    "creation": by_mode(
        "asarray 1; asarray 0.5; asarray 1j; asarray float64; arange 3; full 1; zeros"
    ),
    "float8": by_mode(
        """+ float8_e5m2 float8_e5m2; * float8_e5m2 float8_e5m2; * float8_e5m2 0.5;
        + float8_e5m2 int32; + float8_e5m2 bfloat16; + float8_e5m2 float8_e4m3fn;
        matmul float8_e5m2 float8_e5m2; sum float8_e5m2"""
    ),
    "mixed": by_mode(
        """linear float32; conv float32; attention float32; embedding float32; layer_norm float32;
        layer_norm float16; batch_norm float16; softmax float32; softmax float16; gelu float32;
        cross_entropy float16; matmul float32 float32; sum float16; prod float16; exp float16;
        ** float16 2; + float16 float32""",
        tuple(POLICIES),
        "float16",
    ),
}


def refreshed(page: str) -> str:
    pattern = r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda found: found[1] + TABLES[found[2]](), page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
