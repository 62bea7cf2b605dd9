"""Draws all that is random in a batch's rows, and from their noise levels the batch's size."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from impasto.dataset.examples.sampler import SampledExample
from impasto.dataset.examples.training_set import Example, small_copy
from impasto.engine.families.base import Family
from impasto.engine.training.expert_schedule import expert_count, timestep_for
from impasto.runs.noise_mix import FOLLOWING_SHARE, NoiseMix

# The noise levels' distribution is approximated on this many quantiles.
_QUANTILES = 256


class RowDraw(NamedTuple):
    example: Example
    mirrored: bool
    caption: str | None
    # The noise's seed.
    seed: int
    timestep: float


class RowDraws:
    """Draws rows. Noise levels are always those of the full size, whose flow shift samples use."""

    def __init__(self, family: Family) -> None:
        self._family, self._settings = family, family.settings
        self._thresholds: dict[object, float] = {}

    def draw(
        self, group: Sequence[SampledExample], expert: int, mix: NoiseMix, step: int
    ) -> tuple[list[RowDraw], bool]:
        """Draw the rows of all ranks, and tell whether they use their small copies.

        The first row's noise level decides. Each other row draws until its level is on the same
        side of the threshold, which leaves the distribution of every row's level as it was.
        """
        first = group[0].example
        shape = self._family.latent_shape(*first.framing.bucket, first.frames)
        rows = [self._attempts(sampled, shape, expert, mix, step) for sampled in group]
        if small_copy(first, self._settings.data.small_resolution) is first:
            return list(map(next, rows)), False
        leader, threshold = next(rows[0]), self._threshold(shape, mix, step)
        is_small = leader.timestep >= threshold
        others = (
            next(draw for draw in row if (draw.timestep >= threshold) == is_small)
            for row in rows[1:]
        )
        return [leader, *others], is_small

    def _attempts(
        self, sampled: SampledExample, shape: torch.Size, expert: int, mix: NoiseMix, step: int
    ) -> Iterator[RowDraw]:
        """Yield a row again and again, each time with another noise level."""
        example = sampled.example
        # Always drawn in this order, so that turning one option on leaves the rest as it was.
        rng = random.Random(f"{self._settings.train.seed} {sampled.epoch} {sampled.slot}")
        quantile, flip, dropout, variant, seed, mixing = (rng.random() for _ in range(6))
        caption: str | None = example.captions[int(variant * len(example.captions))]
        if dropout < example.caption_dropout:
            caption = example.dropped_caption or None
        while True:
            timestep = self._timestep(quantile, mixing, shape, expert, mix, step)
            yield RowDraw(
                example, example.flip and flip < 0.5, caption, int(seed * 2**53), timestep
            )
            quantile, mixing = rng.random(), rng.random()

    def _timestep(
        self,
        quantile: float,
        mixing: float,
        shape: torch.Size,
        expert: int,
        mix: NoiseMix,
        step: int,
    ) -> float:
        noise = self._settings.noise
        follows_mix = noise.mix == "adaptive" and mixing < FOLLOWING_SHARE
        if follows_mix and (level := mix.level(step, quantile, noise.levels)) is not None:
            timestep = self._family.process.at_level(level)
            # A model that knows only a few levels moves to one of them, which may be out of range.
            if noise.trains(timestep / self._family.process.length):
                return timestep
        return timestep_for(self._family, expert, quantile, shape, noise.levels)

    def _threshold(self, shape: torch.Size, mix: NoiseMix, step: int) -> float:
        """Return the timestep that data.small_share of all experts' steps reach."""
        key = shape, mix.weights_at(step)
        if key not in self._thresholds:
            points = itertools.product(range(expert_count(self._family)), range(_QUANTILES))
            timesteps = sorted(
                self._timestep((n + 0.5) / _QUANTILES, (n % 4 + 0.5) / 4, shape, expert, mix, step)
                for expert, n in points
            )
            share = self._settings.data.small_share or 0
            self._thresholds[key] = timesteps[-max(1, round(share * len(timesteps)))]
        return self._thresholds[key]
