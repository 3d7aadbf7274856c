"""The judge of a narrow model, on arrays whose damage is known."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from dltypes import signature
from dltypes.core.precision import Precision
from dltypes.verify.budget import Budget
from dltypes.verify.budgeted import Budgeted
from dltypes.verify.fidelity import of_output, of_outputs, total
from dltypes.verify.fidelity.baseline import Origin, measure_baseline
from dltypes.verify.fidelity.logits import Head

PLAIN, SCORES = Origin(), Origin(lowest_score=0)


@dataclass
class Rows:
    feeds: dict
    label: str = "the samples"
    count: int = 1

    def load(self):
        return self.feeds


@dataclass
class Identity:
    """A model that returns its inputs."""

    origins: dict

    def run(self, feeds):
        return feeds

    def run_with_margins(self, batch):
        return batch.load(), {}


def parts(array, step=16):
    return [array[at : at + step] for at in range(0, len(array), step)]


def budget_for(want, dtype="int8", name="y", origin=PLAIN, step=16):
    budget, batches = Budget.usual(dtype), [Rows({name: part}) for part in parts(want, step)]
    return replace(
        budget, baseline=measure_baseline(Identity({name: origin}), batches, budget.limits)
    )


def judge(want, have, dtype="int8", name="y", origin=PLAIN, step=16):
    """Whether it is within the default budget, and the figures."""
    budget = budget_for(want, dtype, name, origin, step)
    pairs = zip(parts(want, step), parts(have, step), strict=True)
    found = total(of_outputs({name: a}, {name: b}, {}, (), budget.baseline) for a, b in pairs)
    return budget.spent(found) <= 1, found.stated_in(Precision(dtype, 0, 0))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("seed", range(30))
def test_a_small_channel_that_is_lost_is_found_on_any_axis(seed):
    random = np.random.default_rng(seed)
    shape = (random.integers(24, 70), *random.integers(5, 9, random.integers(1, 4)))
    axis, index = random.integers(1, len(shape)), random.integers(5)
    want = random.standard_normal(shape) * 300
    np.moveaxis(want, axis, 0)[index] /= 10 ** random.uniform(3, 5)
    have = want * (1 + 0.01 * random.standard_normal(shape))
    assert judge(want, have)[0]
    np.moveaxis(have, axis, 0)[index] = 0
    assert not judge(want, have)[0]


def test_the_channel_error_is_the_rms_error_over_the_deviation_of_all_batches():
    want = normal(4000, 3) * [1000, 1, 50] + [0, 5e4, 7]
    have = want + normal(4000, 3, seed=1) * [1, 0.1, 1]
    expected = (np.sqrt(np.mean((want - have) ** 2, 0)) / want.std(0)).max()
    for step in (50, 4000):
        # The spread is taken at the top of its confidence interval.
        assert 0.94 * expected < judge(want, have, step=step)[1].channel_error <= expected


@pytest.mark.parametrize("shape", [(64, 32), (64, 1), (64,), (64, 4, 8)])
@pytest.mark.parametrize("step", [1, 16])
def test_a_shared_offset_hides_nothing(shape, step):
    want = normal(*shape) + 4000
    is_met, figures = judge(want, want.astype("f2"), "float16", step=step)
    assert (is_met, figures.worst_cosine > 0.9999) == (False, True)
    assert judge(want - 4000, (want - 4000).astype("f2"), "float16", step=step)[0]


def test_a_column_far_below_the_others_is_not_taken_for_a_mask():
    want = normal(64, 3) * [100, 1, 1] - [1e5, 0, 0]
    assert not judge(want, want + np.array([500, 0, 0]))[0]


@pytest.mark.parametrize("seed", range(40))
def test_idle_channels_and_few_samples_give_no_false_alarm(seed):
    random = np.random.default_rng(seed)
    count, size = random.choice([1, 2, 3, 5, 16, 100]), 10 ** random.uniform(-2, 3)
    before = random.standard_normal((count, 200)) + random.uniform(-3.5, 1, 200)
    noise = 0.02 * random.standard_normal(before.shape)
    want, have = np.maximum(before, 0), np.maximum(before + noise, 0)
    want[:, :4] = before[:, :4] * [0, 0, 1e-30, 1e-5] + [0, 7, 0, 5]
    have[:, :4] = want[:, :4] + noise[:, :4]
    assert judge(want * size, have * size)[0]


def test_rare_scores_are_judged_each_and_those_that_never_fire_are_left_alone():
    logits = normal(32, 500, 3) - 9
    logits[[3, 20], [7, 400], 0] = 2
    want = np.concatenate([normal(32, 500, 4) * 200, 1 / (1 + np.exp(-logits))], -1)
    have = np.round(want * 256) / 256
    assert judge(want, have, origin=SCORES)[0]
    have[20, 400, 4] = 0.3
    assert not judge(want, have, origin=SCORES)[0]


def test_scores_that_are_all_small_keep_their_own_spread():
    want = np.concatenate([normal(64, 4) * 200, np.exp(normal(64, 2) / 2 - 6)], -1)
    assert not judge(want, np.round(want * 64) / 64, origin=SCORES)[0]


def test_logits_get_the_divergence_and_the_agreement_of_their_softmax():
    want = normal(200, 30) * 3
    have = want + 0.3 * normal(200, 30, seed=1)
    p, q, figures = softmax(want), softmax(have), judge(want, have, name="logits")[1]
    assert figures.kl_divergence == pytest.approx((p * np.log(p / q)).sum(1).mean())
    assert figures.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).mean())


LOGITS = normal(64, 10) * 2


@pytest.mark.parametrize(
    ("values", "name", "origin", "expected"),
    [
        (LOGITS, "y", PLAIN, False),
        (LOGITS * 50, "lm_logits", PLAIN, True),
        (LOGITS, "y", Origin(Head(10, False)), True),
        (LOGITS * 50, "y", Origin(Head(10, False)), False),
        (LOGITS.reshape(16, 10, 2, 2), "y", Origin(Head(10, True)), True),
        (softmax(LOGITS), "y", PLAIN, True),
        (np.log(softmax(LOGITS)), "y", PLAIN, True),
        (softmax(LOGITS.reshape(16, 4, 10)).swapaxes(1, 2), "y", PLAIN, True),
        (np.ones((64, 1)), "logits", PLAIN, False),
    ],
)
def test_logits_are_told_by_their_values_their_layer_or_their_name(values, name, origin, expected):
    assert (
        judge(values, values, name=name, origin=origin)[1].kl_divergence is not None
    ) == expected


def with_offsets(logits):
    """As in GPT-2, where each token's logits have a level of their own."""
    return logits + 40 * normal(len(logits), 1, seed=9) - 200


def test_a_distribution_that_moved_is_found_where_rows_and_channels_look_right():
    want = with_offsets(normal(64, 200))
    want[:, 0] = want.max(1) + 3
    have = want.copy()
    have[:, 0] += 2
    is_met, figures = judge(want, have, name="logits")
    assert (is_met, figures.top1_agreement, judge(want, have)[0]) == (False, 1, True)


@pytest.mark.parametrize(("margin", "expected"), [(0.1, True), (0.8, False)])
def test_only_a_near_tie_may_flip(margin, expected):
    want = with_offsets(normal(64, 200))
    want[:3, :2] = want[:3].max(1, keepdims=True) + np.array([1 + margin, 1])
    have = want.copy()
    have[:3, :2] = want[:3, 1::-1]
    is_met, figures = judge(want, have, name="logits")
    assert (is_met, figures.top1_agreement) == (expected, pytest.approx(61 / 64))


def test_a_masked_logit_does_not_hide_the_error_of_the_others():
    want, have = normal(8, 9), normal(8, 9, seed=2)
    a, b = (x[:, 1:] / np.linalg.norm(x[:, 1:], axis=1, keepdims=True) for x in (want, have))
    want[:, 0] = have[:, 0] = -1e9
    assert of_output("y", want, have, {}).worst_cosine == pytest.approx((a * b).sum(1).min())
    assert of_output("y", want, np.maximum(want, -5), {}).loss > 0.1
    want[:, 0] = -np.inf
    assert judge(want, want + 1e-3, name="logits")[0]


@pytest.mark.parametrize(
    ("count", "angle", "expected"), [(10, 0.03, True), (11, 0.03, False), (1, 0.15, False)]
)
def test_one_row_in_a_hundred_may_be_an_outlier_and_none_may_be_far(count, angle, expected):
    want = normal(1000, 64)
    have = want.copy()
    have[:count] = want[:count] * np.cos(angle) + np.sin(angle) * np.roll(
        want[:count], 1, 1
    ) * np.tile([1, -1], 32)
    assert judge(want, have, "float16")[0] == expected


def test_a_short_row_of_two_values_is_no_alarm():
    want = normal(64, 2)
    want[5] = 0.02, -0.01
    assert judge(want, want + 1e-3, "float16")[0]


def test_a_large_output_does_not_dilute_a_small_one():
    want = {"y": normal(8, 4), "ids": np.arange(9000), "label": np.arange(8)}
    have = want | {"y": want["y"] + 0.01, "label": np.arange(8) % 7}
    (finding,) = Budget.usual("int8").findings(of_outputs(want, have, {}), "int8")
    assert finding.code == "budget-missed"
    assert "`label` has 1 of 8 integers changed" in finding.message


def test_infinite_outputs_are_no_perfect_score():
    assert budget_for(np.full((4, 4), np.inf)).baseline.code == "no-reference"


def test_another_target_gets_the_same_judge():
    want = (normal(64, 6) * [300, 300, 300, 300, 0.2, 0.2]).astype("f4")
    ports = signature(inputs={"x": "float32[n]"}, outputs={"y": "float32[n, 6]"})

    def findings(have, is_real=True):
        budgeted = Budgeted(budget_for(want), ports)
        for a, b in zip(parts(want), parts(have), strict=True):
            assert budgeted.compare("y", a, b, {}, is_real).problem is None
        return [finding.code for finding in budgeted.findings()]

    assert (findings(want * 1.01), findings(want.round())) == ([], ["budget-missed"])
    assert findings(want.round(), is_real=False) == []
    lost = want * np.nan
    assert "NaN" in Budgeted(budget_for(want), ports).compare("y", lost, lost, {}, True).problem
