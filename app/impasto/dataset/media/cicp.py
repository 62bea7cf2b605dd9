"""Converts colour that is stated by ITU-T H.273 code points (CICP) to sRGB, tone-mapping HDR."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LINEAR, PQ, HLG = 8, 16, 18
_BT2020 = 9

Primaries = tuple[float, ...]  # x and y of red, green and blue.
_SRGB: Primaries = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_P3: Primaries = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# SD television's primaries are read as sRGB: they are close, and often tagged only by default.
_WIDE_PRIMARIES = {_BT2020: (0.708, 0.292, 0.17, 0.797, 0.131, 0.046), 11: _P3, 12: _P3}
_D65 = (0.3127, 0.3290)
# SDR video's transfer curves are not converted: players show them unchanged on an sRGB screen.
_GAMMAS = {LINEAR: 1.0, 17: 2.6}

_WHITE_NITS = 203  # HDR reference white, from ITU-R BT.2408.
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
# Tone mapping keeps light up to this fraction of white, and compresses the rest above it.
_KNEE = 0.75
_LIGHT_STEPS = 2**16 - 1
_STRIP_PIXELS = 2**18


class ColourSpace(NamedTuple):
    primaries: Primaries = _SRGB
    hdr_curve: int | None = None  # PQ or HLG.
    gamma: float | None = None  # With neither, the curve is sRGB's.
    full_range: bool = True


def from_code_points(primaries: int, transfer: int, full_range: bool = True) -> ColourSpace | None:
    """Look up a colour space, or return None where the samples can be taken as sRGB."""
    hdr_curve = transfer if transfer in (PQ, HLG) else None
    unstated = _WIDE_PRIMARIES[_BT2020] if hdr_curve and primaries != 1 else _SRGB
    gamut = _WIDE_PRIMARIES.get(primaries, unstated)
    space = ColourSpace(gamut, hdr_curve, _GAMMAS.get(transfer), full_range)
    return None if space == ColourSpace() else space


def from_gamma(gamma: float | None, primaries: Primaries | None) -> ColourSpace | None:
    """Read a PNG's gAMA and cHRM. Values near sRGB's mean sRGB, and absurd ones are ignored."""
    is_stated = gamma and 0.25 <= gamma <= 1.25 and abs(2.2 * gamma - 1) > 0.05
    if not primaries or np.allclose(primaries, _SRGB, atol=0.02) or not _holds_white(primaries):
        primaries = _SRGB
    space = ColourSpace(primaries, gamma=1 / gamma if gamma and is_stated else None)
    return None if space == ColourSpace() else space


def converted(samples: NDArray[Any], space: ColourSpace) -> NDArray[np.uint8]:
    """Convert `H, W, 3` samples of 8 or 16 bits to 8-bit sRGB."""
    to_light = _light_table(space, np.iinfo(samples.dtype).max)
    matrix = np.linalg.solve(_to_xyz(_SRGB), _to_xyz(space.primaries)).T.astype(np.float32)
    result = np.empty(samples.shape, np.uint8)
    # Convert in strips, since a large picture would take gigabytes in floats.
    rows = max(1, _STRIP_PIXELS // samples.shape[1])
    for top in range(0, len(samples), rows):
        light = to_light[samples[top : top + rows]]
        if space.hdr_curve == HLG:
            gain = (light @ _BT2020_LUMINANCE) ** (_HLG_GAMMA - 1) * _HLG_PEAK_NITS / _WHITE_NITS
            light *= gain[..., None]
        light = light @ matrix
        if space.hdr_curve:
            light *= _highlight_gain(light)[..., None]
        steps = (light.clip(0, 1) * _LIGHT_STEPS + 0.5).astype(np.uint16)
        result[top : top + rows] = _srgb_table()[steps]
    return result


def _highlight_gain(light: NDArray[np.float32]) -> NDArray[Any]:
    """Compress highlights with one gain for all three channels, which keeps the hue."""
    brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(_KNEE)
    over = (brightest - _KNEE) / (1 - _KNEE)
    return np.asarray((_KNEE + (1 - _KNEE) * over / (1 + over)) / brightest)


@functools.lru_cache(maxsize=8)
def _light_table(space: ColourSpace, largest: int) -> NDArray[np.float32]:
    """Map each sample to linear light: 1 is white, or for HLG the scene's peak."""
    signal = np.linspace(0, 1, largest + 1)
    if not space.full_range:
        signal = ((255 * signal - 16) / 219).clip(0, 1)
    if space.hdr_curve == PQ:  # The constants of both HDR curves are those of ITU-R BT.2100.
        root = signal ** (1 / 78.84375)
        share = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        light = share * 10_000 / _WHITE_NITS
    elif space.hdr_curve == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    elif space.gamma:
        light = signal**space.gamma
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@functools.cache
def _srgb_table() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, _LIGHT_STEPS + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray((255 * signal).round(), np.uint8)


def _to_xyz(primaries: Primaries) -> NDArray[Any]:
    x, y = np.array(primaries[0::2]), np.array(primaries[1::2])
    columns = np.array([x, y, 1 - x - y])
    white = np.array([*_D65, 1 - sum(_D65)]) / _D65[1]
    return np.asarray(columns * np.linalg.solve(columns, white))


def _holds_white(primaries: Primaries) -> bool:
    try:
        return len(primaries) == len(_SRGB) and bool((_to_xyz(primaries).sum(0) > 0).all())
    except np.linalg.LinAlgError:
        return False
