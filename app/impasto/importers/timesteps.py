"""Turns another trainer's range of timesteps into ours, which cuts the shifted distribution."""

import math
from statistics import NormalDist

from impasto.importers.conversion import Conversion
from impasto.importers.section import Section
from impasto.settings.noise import TIMESTEPS

_SQUEEZED = "The timesteps are cut to this range, not squeezed into it."


def put_range(section: Section, levels: tuple[float, float], *keys: str, is_cut: bool) -> None:
    """Choose the lowest and highest noise level, from 0 to 1. Choose the distribution first.

    Without `is_cut`, the other trainer squeezes its whole distribution into the range.
    """
    section.idle(*keys)
    is_even = section.conversion.value("noise.distribution", "uniform") == "uniform"
    note = "" if is_cut or is_even else _SQUEEZED
    low, high = (round(TIMESTEPS * min(max(level, 0), 1)) for level in levels)
    if low > 0:
        section.put("noise.min_timestep", low, *keys, note=note)
    if high < TIMESTEPS:
        section.put("noise.max_timestep", high, *keys, note=note)


def shifted(conversion: Conversion, level: float) -> float:
    """Return where the run's flow shift moves a noise level to."""
    shift = conversion.value("noise.shift", 1)
    return shift * level / (1 + (shift - 1) * level) if 0 < level < 1 and shift > 0 else level


def level_at(conversion: Conversion, quantile: float) -> float:
    """Return the level that this share of a uniform or a plain logit-normal run lies below."""
    if conversion.value("noise.distribution") == "logit_normal" and 0 < quantile < 1:
        quantile = 1 / (1 + math.exp(-NormalDist().inv_cdf(quantile)))
    return shifted(conversion, quantile)
