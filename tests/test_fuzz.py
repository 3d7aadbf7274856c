"""A seeded sample of what `python -m scripts.fuzz` does for as long as it is asked."""

import pytest

from scripts.fuzz.campaign import Limits, campaign
from scripts.fuzz.seeds import PARSERS, write_seeds


@pytest.mark.parametrize("parser", PARSERS)
def test_a_damaged_file_is_read_or_refused(parser, files, tmp_path, sample_size):
    write_seeds(parser, tmp_path / "seeds", thorough=False, made=files)
    result = campaign(parser, tmp_path, range(sample_size(100, 800)), Limits())
    assert not result.faults, "\n\n".join(result.faults.values())
    assert result.outcomes.keys() == {"read", "refused"}


@pytest.mark.parametrize(
    ("limits", "fault"), [(Limits(seconds=1e-3), "TooSlow"), (Limits(memory=1), "Error|process")]
)
def test_a_case_beyond_a_limit_is_reported_and_kept(limits, fault, tmp_path):
    write_seeds("contracts", tmp_path / "seeds", thorough=False)
    result = campaign("contracts", tmp_path, [0], limits)
    assert any(word in "".join(result.faults) for word in fault.split("|"))
    assert (tmp_path / "fault-0-0").is_dir()
