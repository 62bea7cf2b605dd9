import pytest

pytestmark = [pytest.mark.wine, pytest.mark.xdist_group("wine")]


def test_sets_up_once_and_runs_from_a_path_with_spaces_and_other_scripts(start_bat):
    assert start_bat("--version").stdout.startswith("Impasto ")
    assert "Setting up" not in start_bat("--version").stderr
