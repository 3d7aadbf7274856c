"""A list of refused cases is exact, and excuses no wrong case."""

import pytest

from tests.support.refusals import Lists, read

TEXT = "# A suite.\n\n[jax torch]\na\n\n[torch]\nb\n"


@pytest.fixture
def check(tmp_path):
    (tmp_path / "suite.txt").write_text(TEXT)

    def check(variant, *, is_whole=True, journals=None, **verdicts):
        def is_refused(verdict):
            assert verdict != "wrong"
            return verdict == "refused"

        Lists(is_whole, journals, tmp_path).check("suite", variant, verdicts, is_refused)

    return check


def test_the_whole_suite_and_a_sample_are_held_to_one_list(check):
    check("torch", a="refused", b="refused", c="right")
    check("jax", a="refused", b="right", c="right")
    check("torch", is_whole=False, b="refused")


@pytest.mark.parametrize(
    ("verdicts", "message"),
    [
        ({"a": "refused", "b": "refused"}, "newly refused: b"),
        ({"a": "right"}, "no longer refused: a"),
        ({"b": "right"}, "no longer refused: a"),
        ({"a": "wrong"}, "1 wrong:\na"),
    ],
)
def test_any_difference_fails(check, verdicts, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        check("jax", **verdicts)


def test_a_rewrite_waits_until_no_case_is_wrong_and_then_resumes(check, tmp_path):
    with pytest.raises(pytest.fail.Exception):
        check("jax", journals=tmp_path, a="right", b="refused", c="wrong")
    assert (tmp_path / "suite.txt").read_text() == TEXT
    check("jax", journals=tmp_path, a="wrong", b="wrong", c="refused")
    assert read("suite", tmp_path) == {"jax": {"b", "c"}, "torch": {"a", "b"}}
    assert (tmp_path / "suite.txt").read_text().startswith("# A suite.\n")
