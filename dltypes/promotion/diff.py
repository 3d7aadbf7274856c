"""`promote` and `promotion_diff`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dltypes.core.dtype import HALVES, DType
from dltypes.errors import PromotionError, UsageError
from dltypes.exchange import specs
from dltypes.promotion import advice, namesakes, rules
from dltypes.promotion.operands import Operand, Outcome, Refusal
from dltypes.promotion.ops import expression, find_op
from dltypes.promotion.reading import read_operand
from dltypes.promotion.rules.mixed import POLICIES

if TYPE_CHECKING:
    from dltypes.promotion.witness import Witness


@dataclass(frozen=True)
class PromotionDiff:
    """One expression in several frameworks.

    `results` has None for a framework that refuses, and `refusals` its reason. Where values can
    differ, `witness` has one for each operand, and `values` what each framework then returns.
    After casting the tensors to `cast`, all give one dtype. `defaults` says what each framework
    does, where calls of this name compute something else in the same dtype.
    """

    expression: str
    results: Mapping[str, DType | None]
    refusals: Mapping[str, str]
    witness: tuple[Any, ...] | None
    values: Mapping[str, Any]
    cast: DType | None
    defaults: Mapping[str, str] = field(default_factory=dict)

    @property
    def agree(self) -> bool:
        return len(set(self.results.values())) == 1 and self.witness is None


@dataclass(frozen=True)
class Question:
    op: str
    operands: tuple[Operand, ...]
    mixed: DType | None

    def __str__(self) -> str:
        return expression(self.op, *self.operands)

    def outcome(self, mode: str) -> Outcome | Refusal:
        return rules.outcome(rules.find_mode(mode, self.mixed), self.op, self.operands, self.mixed)


def promote(
    a: Any = None, b: Any = None, *, op: str = "add", framework: str, mixed: Any = None
) -> DType:
    """The dtype that the op returns in the framework, which need not be installed.

    An operand is a dtype, a spec, a tensor or a scalar. `mixed` is the 16-bit type of torch's
    autocast or of a Keras policy. Raises where the framework refuses.
    """
    question = ask((a, b), op, mixed)
    result = question.outcome(framework)
    if isinstance(result, Outcome):
        return result.dtype
    cast = None if mixed else advice.agreeing_cast(question.op, question.operands, [framework])
    hint = f"cast to {cast}, with {advice.cast_in(framework, cast)}" if cast else ""
    raise PromotionError(f"`{question}`: {framework} {result.reason}", hint)


def promotion_diff(
    a: Any = None,
    b: Any = None,
    *,
    op: str = "add",
    frameworks: Iterable[str] | None = None,
    mixed: Any = None,
) -> PromotionDiff:
    """What `promote` says in each of the frameworks, or in all, and where that matters."""
    question = ask((a, b), op, mixed)
    return compare(question, modes_of(frameworks, question.mixed))[0]


def ask(given: Iterable[Any], op: str, mixed: Any) -> Question:
    operands = tuple(read_operand(value) for value in given if value is not None)
    question = Question(find_op(op), operands, read_mixed(mixed))
    if reason := rules.uncovered(question.op, operands, question.mixed):
        raise UsageError(f"`{question}` has no answer: {reason}")
    return question


def read_mixed(mixed: Any) -> DType | None:
    dtype = None if mixed is None else specs.dtype(mixed)
    if dtype is not None and dtype not in HALVES:
        raise UsageError(f"there is no mixed precision in {dtype}", "use float16 or bfloat16")
    return dtype


def modes_of(frameworks: Iterable[str] | None, mixed: DType | None) -> list[str]:
    named = [frameworks] if isinstance(frameworks, str) else list(frameworks or ())
    everyone = POLICIES if mixed else rules.RULES
    return [rules.find_mode(name, mixed) for name in dict.fromkeys(named or everyone)]


def compare(question: Question, modes: list[str]) -> tuple[PromotionDiff, Witness | None]:
    from dltypes.promotion import witness

    found = {mode: question.outcome(mode) for mode in modes}
    accepted = {mode: result for mode, result in found.items() if isinstance(result, Outcome)}
    results = {mode: accepted[mode].dtype if mode in accepted else None for mode in modes}
    shown = None if question.mixed else witness.find(question.op, question.operands, accepted)
    needs_cast = (shown or len(set(results.values())) > 1) and not question.mixed
    diff = PromotionDiff(
        str(question),
        results,
        {mode: result.reason for mode, result in found.items() if isinstance(result, Refusal)},
        shown and tuple(map(_plain, shown.inputs)),
        {mode: _plain(array) for mode, array in shown.results.items()} if shown else {},
        advice.agreeing_cast(question.op, question.operands, modes) if needs_cast else None,
        namesakes.defaults_of(question.op, modes, (result.dtype for result in accepted.values())),
    )
    return diff, shown


def _plain(array: Any) -> Any:
    return array.item() if array.size == 1 else array.tolist()
