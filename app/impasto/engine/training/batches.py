"""Builds batches on the CPU. Each is a function of the seed and its place in the run alone."""

import itertools
import math
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from impasto.dataset.examples.sampler import BatchSampler, SampledExample
from impasto.dataset.examples.training_set import Example, TrainingSet
from impasto.engine.device.host_memory import pinned_if_possible
from impasto.engine.encoding.conditioning import ConditioningImage, source_of, with_known_frames
from impasto.engine.encoding.stages import Latents, Prompt, Texts
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors, stack
from impasto.engine.training.expert_schedule import expert_of_step, timestep_for
from impasto.runs.noise_mix import BANDS, FOLLOWING_SHARE, NoiseMix

_DRAWS_A_BAND = 4
_BATCHES_AVERAGED = 1000


def prompts_of(family: Family, examples: Iterable[Example], empty_too: bool) -> Iterator[Prompt]:
    """All that training on these examples can ask for."""
    for example in examples:
        for mirrored in {False, example.flip}:
            source = source_of(family, example, mirrored)
            dropped = [example.dropped_caption] if empty_too or example.dropped_caption else []
            for caption in (*example.captions, *dropped):
                yield Prompt(caption, source)


class _Case(NamedTuple):
    """One draw of the validation loss."""

    example: Example
    seed: int
    timestep: float
    band: int
    share: float


class Batches:
    """With `same_size`, short batches are filled with rows of weight 0: a bucket has one shape."""

    def __init__(
        self,
        family: Family,
        data: TrainingSet,
        texts: Texts,
        latents: Latents,
        dtype: torch.dtype,
        same_size: bool,
        replica: int = 0,
    ) -> None:
        self._family, self._data, self._texts, self._latents = family, data, texts, latents
        self._settings, self._dtype, self._same_size = family.settings, dtype, same_size
        self._size = self._settings.train.batch_size
        self._replica, self._replicas = replica, self._settings.device.replicas
        self._order = BatchSampler(
            data.train, self._size * self._replicas, self._settings.train.seed
        )
        first = range(min(self._order.batches_per_epoch, _BATCHES_AVERAGED))
        self._mean_batch = statistics.fmean(len(self._order.batch(index)) for index in first)
        self.mix = NoiseMix()
        # A lone expert lacks some bands, and a run of 0.1.0 keeps its curve.
        self.has_bands = self._settings.train.revision > 1 and len(family.components.experts) != 1
        self._has_masks = any(example.mask for example in (*data.train, *data.validation))
        self._unmasked_weight = self._settings.data.unmasked_weight
        is_dropped = any(example.caption_dropout for example in data.train)
        self._text_length = texts.padded_length(prompts_of(family, data.train, is_dropped))

    def epoch(self, step: int) -> int:
        return (self._batches_in(step) - 1) // self._order.batches_per_epoch + 1

    def training(self, step: int) -> list[Tensors]:
        """The batches of the step that is numbered `step`, from 1.

        Their losses sum to its mean loss times its `step_weight`.
        """
        groups, expert = self._groups(step), expert_of_step(self._family, step)
        share = 1 / (self._usual_rows(groups) * self._settings.device.sequence_split)
        batches = []
        for group in groups:
            # A replica that a short batch leaves without a row still has to keep step.
            own = group[self._replica :: self._replicas]
            rows = [self._training_row(draw, expert, step) for draw in own or group[:1]]
            batches.append(self._batch(rows, share if own else 0))
        return batches

    def step_weight(self, step: int) -> float:
        """Return how much a step counts: less if its batches are short, so pictures count alike."""
        groups = self._groups(step)
        return sum(map(len, groups)) / self._usual_rows(groups)

    def own_rows(self, batch: Tensors) -> Tensors:
        """This rank's part of a validation batch."""
        is_idle = self._replica >= len(batch["weight"])
        rows = slice(1) if is_idle else slice(self._replica, None, self._replicas)
        own = {name: tensor[rows].contiguous() for name, tensor in batch.items()}
        share = 0 if is_idle else 1 / self._settings.device.sequence_split
        return own | {"weight": own["weight"] * share}

    def one_of_each_shape(self) -> Iterator[Tensors]:
        """A full batch of each kind, the largest first."""

        def size(example: Example) -> int:
            pictures = example.frames + (example.before is not None)
            return pictures * math.prod(example.framing.bucket)

        examples = {example.kind: example for example in self._data.train}
        for example in sorted(examples.values(), key=size, reverse=True):
            row = self._training_row(SampledExample(example, 0, 0), 0, 0)
            yield self._batch([row] * self._size, 1 / self._size)

    def validation(self, expert: int = 0) -> Iterator[tuple[int, Tensors]]:
        """Yield each batch with its band of noise. Their losses sum to the validation loss.

        No seed, offset or min-SNR weight enters, so runs on the same pictures can be compared.
        """
        family = self._family
        examples = sorted(self._data.validation, key=lambda example: example.digest)
        length = self._texts.padded_length(
            Prompt(example.captions[0], source_of(family, example, False)) for example in examples
        )
        cases = self._in_bands(examples) if self.has_bands else self._as_trained(examples)
        own = [case for case in cases if family.expert_for(case.timestep) == expert]
        own.sort(key=lambda case: (case.band, case.example.kind))
        for _, group in itertools.groupby(own, key=lambda case: (case.band, case.example.kind)):
            while chunk := list(itertools.islice(group, self._size * self._replicas)):
                rows = [self._validation_row(case, length) for case in chunk]
                yield chunk[0].band, self._batch(rows, chunk[0].share, self._replicas)

    def _in_bands(self, examples: Sequence[Example]) -> Iterator[_Case]:
        for index in range(len(BANDS) * _DRAWS_A_BAND):
            band, place = divmod(index, _DRAWS_A_BAND)
            low, high = BANDS[band]
            share = (high - low) / _DRAWS_A_BAND
            timestep = self._family.process.at_level(low + (place + 0.5) * share)
            yield _Case(examples[index % len(examples)], index, timestep, band, share)

    def _as_trained(self, examples: Sequence[Example]) -> Iterator[_Case]:
        """Each picture four times, at noise levels that cover the training distribution."""
        family, count = self._family, 4 * len(examples)
        for index in range(count):
            example, quantile = examples[index % len(examples)], (index + 0.5) / count
            shape = family.latent_shape(*example.framing.bucket, example.frames)
            if len(family.components.experts) == 1:
                timestep = timestep_for(family, 0, quantile, shape)
            else:
                timestep = family.process.timestep(quantile, shape)
            yield _Case(example, index, timestep, 0, 1 / count)

    def _groups(self, step: int) -> list[tuple[SampledExample, ...]]:
        places = range(self._batches_in(step - 1), self._batches_in(step))
        return list(map(self._order.batch, places))

    def _usual_rows(self, groups: Sequence[Sequence[SampledExample]]) -> float:
        if self._settings.train.revision == 1:
            return sum(map(len, groups))
        return len(groups) * self._mean_batch

    def _batches_in(self, steps: int) -> int:
        return steps * self._settings.train.accumulation + self._settings.train.order_shift

    def _training_row(self, draw: SampledExample, expert: int, step: int) -> Tensors:
        settings, example = self._settings, draw.example
        # Always drawn in this order, so that turning one option on leaves the rest as it was.
        dice = random.Random(f"{settings.train.seed} {draw.epoch} {draw.slot}")
        quantile, mirror, dropout, variant, seed, follows = (dice.random() for _ in range(6))
        mirrored = example.flip and mirror < 0.5
        caption = example.captions[int(variant * len(example.captions))]
        encoded = self._latents.get(example, mirrored)
        latent = encoded["latent"]
        generator = torch.Generator().manual_seed(int(seed * 2**53))
        noise = torch.randn(latent.shape, generator=generator)
        if settings.noise.offset:
            noise += settings.noise.offset * torch.randn(len(latent), 1, 1, 1, generator=generator)
        source = source_of(self._family, example, mirrored)
        is_dropped = dropout < example.caption_dropout
        prompt = Prompt((example.dropped_caption or None) if is_dropped else caption, source)
        if follows < FOLLOWING_SHARE and (level := self.mix.level(step, quantile)) is not None:
            timestep = self._family.process.at_level(level)
        else:
            timestep = timestep_for(self._family, expert, quantile, latent.shape)
        row = self._row(example, encoded, source, noise, timestep)
        if example.is_prior:
            row["weight"] *= settings.prior.weight
            if settings.prior.target == "model":
                del row["target"]
        return row | self._texts.get(prompt, self._text_length)

    def _validation_row(self, case: _Case, text_length: int | None) -> Tensors:
        example, index, timestep = case.example, case.seed, case.timestep
        encoded = self._latents.get(example, mirrored=False)
        source = source_of(self._family, example, mirrored=False)
        noise = torch.randn(encoded["latent"].shape, generator=torch.Generator().manual_seed(index))
        text = self._texts.get(Prompt(example.captions[0], source), text_length)
        row = self._row(example, encoded, source, noise, timestep)
        return row | text | {"weight": torch.ones(())}

    def _row(
        self,
        example: Example,
        encoded: Tensors,
        source: ConditioningImage | None,
        noise: torch.Tensor,
        timestep: float,
    ) -> Tensors:
        latent = encoded["latent"]
        noised = self._family.process.add_noise(latent, noise, timestep)
        row = self._family.picture_conditioning(example.framing)
        row |= self._latents.conditioning(source)
        if self._has_masks:
            mask, rest = encoded.get("mask", torch.ones_like(latent[:1, :1])), self._unmasked_weight
            row["pixel_weight"] = rest + (1 - rest) * mask
        if (known := row.get("known")) is not None:
            is_made = (torch.arange(latent.shape[1]) >= known.shape[1]).float().view(1, -1, 1, 1)
            row["pixel_weight"] = row.get("pixel_weight", 1) * is_made
        return row | {
            "noisy": with_known_frames(noised.latent, known).to(self._dtype),
            "timestep": torch.tensor(float(timestep)),
            "target": noised.target,
            "weight": torch.tensor(noised.weight),
        }

    def _batch(self, rows: Sequence[Tensors], share: float, replicas: int = 1) -> Tensors:
        filler = rows[0] | {"weight": torch.zeros(())}
        missing = self._size * replicas - len(rows) if self._same_size else 0
        batch = stack([*rows, *[filler] * missing])
        batch["weight"] *= share
        return {name: pinned_if_possible(t) for name, t in batch.items()} if self._pins else batch

    @property
    def _pins(self) -> bool:
        return self._same_size and torch.cuda.is_available()
