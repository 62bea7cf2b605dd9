import numpy as np
import pytest

from impasto.runs.noise_mix import NoiseMix, describe_change

FIRST = NoiseMix(first_losses=(1.0,) * 8)


def test_the_mix_is_in_proportion_to_what_each_band_has_gained():
    mix = FIRST.after_validation(50, [1.5, 0.9, 1, 1, 1, 1, 1, 0.7])
    levels = np.array([mix.level(60, (n + 0.5) / 1000) for n in range(1000)])
    assert np.histogram(levels, [0, 0.2, 0.3, 0.4, 0.95, 1])[0].tolist() == [0, 125, 125, 0, 750]
    assert mix.level(59, 0.5) is None


def test_a_range_keeps_of_each_band_the_part_that_is_inside_it():
    mix = FIRST.after_validation(50, [0.5, 0.9, 1, 1, 1, 1, 1, 0.7])
    levels = np.array([mix.level(60, (n + 0.5) / 1000, (0.3, 0.975)) for n in range(1000)])
    assert np.histogram(levels, [0, 0.3, 0.4, 0.95, 0.975, 1])[0].tolist() == [0, 250, 0, 750, 0]
    assert mix.level(60, 0.5, (0.4, 0.95)) is None


def test_with_no_gain_the_familys_own_mix_stays():
    assert FIRST.after_validation(50, [1.1] * 7 + [0.9998]).level(100, 0.5) is None


def test_it_is_reviewed_once_at_doubling_steps():
    mix = FIRST.after_validation(100, [1] * 8)
    assert [step for step in range(500) if mix.is_due(step)] == [50, 200, 400]


@pytest.mark.parametrize(
    ("now", "text"),
    [([2, 2, 1, 1, 1, 0.5, 0.5, 0.5], "low noise +100 %, middle +0 %, high -50 %"), ([], "")],
)
def test_the_change_is_told_by_noise_level(now, text):
    assert describe_change([1] * 8, now) == text
