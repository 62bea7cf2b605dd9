"""Estimates how long a whole run takes: its start, its steps at each size, and its pauses."""

import math
import os
import statistics
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from impasto import __version__
from impasto.dataset.examples.split import validation_draws
from impasto.dataset.examples.training_set import TrainingSet, small_copy
from impasto.models.folder import RANDOM_WEIGHTS, ModelFolder
from impasto.models.guidance import uses_cfg
from impasto.planning import footprint
from impasto.planning.footprint import Speeds, Workload
from impasto.planning.forecast import (
    ExampleSize,
    describe_workload,
    example_size,
    stored_weights,
    with_stored_dtypes,
)
from impasto.planning.judge_prompts import judge_prompts, steps_between_judgements, with_triggers
from impasto.planning.plan import Plan
from impasto.planning.speed_records import Correction, read_record
from impasto.settings.resolved import ResolvedSettings

# What an estimate rests on: nothing measured, the card's speeds, or runs of this kind of model.
Basis = Literal["guess", "card", "runs"]
_Estimator = Callable[[Workload, Plan, Speeds], float]
UNCORRECTED = Correction(start=1, step=1)

# Importing torch, and testing the device.
_PROCESS_SECONDS = 15
# A SATA SSD is slower, and an NVMe drive faster.
_DISK_MEGABYTES_PER_SECOND = 1000
# Each shape runs eagerly, with its kernels still to be chosen, and is then captured.
_BATCHES_TO_WARM_UP = 6
# A host takes this long to launch a batch of even the smallest model.
_LEAST_BATCH_SECONDS = 0.02
# A VAE's pass takes about as long as this many of the denoiser's, and then comes the file.
_VAE_PASSES, _FILE_SECONDS = 2, 0.05
_TFLOPS_OF_A_CPU_THREAD, _RAM_SPEED = 0.04, 20


@dataclass(frozen=True, kw_only=True)
class Pace:
    """The seconds that each part of a run takes."""

    # Up to the first validation, without downloads or waiting in the queue.
    start: float
    # The mean over all sizes.
    step: float
    validation: float
    picture: float
    save: float
    # Reading an expert from the disk, when its turn comes.
    turn: float = 0

    def run_seconds(self, settings: ResolvedSettings) -> float:
        return self.start + self.step * settings.train.steps + self.pause_seconds(settings)

    def pause_seconds(self, settings: ResolvedSettings) -> float:
        """Return the time that the run spends validating, drawing, saving and changing experts."""
        steps, sample = settings.train.steps, settings.sample

        def times(every: int) -> int:
            return 1 + math.ceil(steps / (every or steps))

        prompts = sample.prompts or [""]
        pictures = times(sample.every) * len(prompts) * sample.count if sample.every else 0
        pictures *= len(settings.sample_strengths)
        if every := steps_between_judgements(settings):
            # The judge uses a sample of the same prompt and seed, where there is one.
            drawn = {with_triggers(prompt, ()) for prompt in prompts} if sample.every else ()
            wanted = judge_prompts(settings, ())
            extra = sum(each.round >= sample.count or each.prompt not in drawn for each in wanted)
            pictures += times(every) * extra
        validating = times(settings.validation.every) * self.validation
        saving = times(settings.save.every) * self.save
        # A validation or a round of samples needs the other expert, and then this one again.
        turn = settings.train.expert_turn
        turns = steps / turn + 2 * times(settings.validation.every) if turn else 0
        return validating + pictures * self.picture + saving + turns * self.turn


@dataclass(frozen=True)
class PaceModel:
    """Predicts the pace of a run with this plan, from what was measured on this device."""

    model: ModelFolder
    data: TrainingSet
    plan: Plan
    # The device's name. None for one that is not in this machine.
    device: str | None

    @property
    def basis(self) -> Basis:
        if self._corrections():
            return "runs"
        return "card" if self.device and read_record(self.device).speeds else "guess"

    @property
    def kind(self) -> str:
        """The key of the corrections, which hold for one model and one release's formulas."""
        size = f"{self._scale():.1g}"
        if self.model.index.get(RANDOM_WEIGHTS):
            # A benchmark's model has no files to tell its size by.
            config = self.model.config(self.model.spec.components.denoiser)
            size = f"random {zlib.crc32(ascii(config).encode())}"
        return f"{self.model.spec.full_name} {size} {__version__}"

    def usual_correction(self) -> Correction:
        """Return the median correction of the latest runs of this kind of model."""
        if not (latest := self._corrections()):
            return UNCORRECTED
        pauses = [each.pauses for each in latest if each.pauses]
        return Correction(
            start=statistics.median(each.start for each in latest),
            step=statistics.median(each.step for each in latest),
            pauses=statistics.median(pauses) if pauses else None,
        )

    def pace(self, settings: ResolvedSettings, correction: Correction | None = None) -> Pace:
        """Predict the pace, with this correction or else the usual one."""
        correction, spec = correction or self.usual_correction(), self.model.spec
        train, sample, sizes = settings.train, settings.sample, self.step_sizes(settings)
        workload = with_stored_dtypes(describe_workload(spec, settings, self.data), self.model)
        speeds, scale = self._speeds(), self._scale()

        def seconds(estimate: _Estimator, size: ExampleSize, rows: int) -> float:
            sized = replace(workload, pixels=size.pixels, frames=size.frames, batch_size=rows)
            return correction.step * scale * estimate(sized, self.plan, speeds)

        # A slider trains both of its sides. Its prompts' target takes three frozen passes first.
        sides, frozen = 2 if train.method == "slider" else 1, 3 * settings.slider.has_prompts

        def batch(size: ExampleSize) -> float:
            computing = seconds(footprint.batch_seconds, size, train.batch_size)
            one_side = max(computing, correction.step * _LEAST_BATCH_SECONDS)
            return sides * one_side + frozen * forward(size, train.batch_size)

        def forward(size: ExampleSize, rows: int = 1) -> float:
            computing = seconds(footprint.prediction_seconds, size, rows)
            return max(computing, correction.step * _LEAST_BATCH_SECONDS / 3)

        mean_batch = sum(share * batch(size) for size, share in sizes.items())
        held = statistics.fmean(forward(example_size(spec, e)) for e in self.data.validation)
        pixels = sample.width * sample.height
        drawn = ExampleSize.of(spec, pixels, sample.frames, len(sample.pictures))
        is_distilled = bool(self.model.config(spec.components.denoiser).get("guidance_embeds"))
        rows = 2 if uses_cfg(sample.guidance or 0, is_distilled) else 1
        drawing = sample.steps * forward(drawn, rows)
        each = sample.steps * rows * held if self.data.is_drawn else _VAE_PASSES * held
        pictures = sum(2 if example.less else 1 for example in self.data.train)
        encoding = pictures * (each + _FILE_SECONDS)
        draws = validation_draws(len(self.data.validation), train.revision)
        warming = len(sizes) * _BATCHES_TO_WARM_UP * mean_batch if self.plan.graph else 0
        compiling = footprint.compile_seconds(workload, self.plan)
        denoiser = scale * _reading_seconds(spec.footprint.block_weights)
        loading = denoiser + scale * _reading_seconds(spec.footprint.text_weights)
        pauses = correction.pauses or 1
        return Pace(
            start=correction.start * (_PROCESS_SECONDS + loading + compiling + encoding + warming),
            step=train.accumulation * mean_batch,
            validation=pauses * held * draws * (sides + frozen),
            picture=pauses * (drawing + _VAE_PASSES * forward(drawn) + _FILE_SECONDS),
            save=pauses * (scale * _saving_seconds(workload) + _FILE_SECONDS),
            turn=pauses * denoiser,
        )

    def step_sizes(self, settings: ResolvedSettings) -> dict[ExampleSize, float]:
        """Return the share of the batches that has each size."""
        spec, data, small = self.model.spec, settings.data, settings.data.small_share or 0
        total = sum(example.repeats for example in self.data.train)
        shares: dict[ExampleSize, float] = defaultdict(float)
        for example in self.data.train:
            copy = small_copy(example, data.small_resolution)
            shares[example_size(spec, example)] += (1 - small) * example.repeats / total
            shares[example_size(spec, copy)] += small * example.repeats / total
        return shares

    def _corrections(self) -> list[Correction]:
        return read_record(self.device).corrections.get(self.kind, []) if self.device else []

    def _speeds(self) -> Speeds:
        if self.device == "CPU":
            tflops = _TFLOPS_OF_A_CPU_THREAD * (os.cpu_count() or 1)
            return Speeds(tflops=tflops, attention_tflops=tflops, vram_gib_per_second=_RAM_SPEED)
        return (read_record(self.device).speeds if self.device else None) or Speeds()

    def _scale(self) -> float:
        """Return the denoiser's size, as a share of the published one's if it is far smaller."""
        published = self.model.spec.footprint
        weights = stored_weights(self.model, self.model.spec.components.denoiser).total()
        share = weights / 1e6 / (published.block_weights + published.other_weights)
        return share if 0 < share < 0.4 else 1


def _reading_seconds(million_weights: float) -> float:
    return 2 * million_weights / _DISK_MEGABYTES_PER_SECOND


def _saving_seconds(workload: Workload) -> float:
    size = workload.spec.footprint
    whole = size.block_weights + size.other_weights
    weights = whole if workload.is_full else workload.adapter_weights
    return weights * (4 + workload.state_bytes) / _DISK_MEGABYTES_PER_SECOND
