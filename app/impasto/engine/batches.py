"""Builds batches on the CPU. Each is a function of the seed and its place in the run alone."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch

from impasto.dataset.order import Draw, Order
from impasto.dataset.training_set import Example, TrainingSet
from impasto.engine.encoding import Latents, Texts
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors, stack
from impasto.runs.resolve import resolved

VALIDATION_LEVELS = 4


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
    ) -> None:
        self._family, self._data, self._texts, self._latents = family, data, texts, latents
        self._settings, self._dtype, self._same_size = family.settings, dtype, same_size
        self._size = resolved(self._settings.train.batch_size)
        self._order = Order(data.train, self._size, self._settings.train.seed)
        captions = [caption for example in data.train for caption in example.captions]
        captions += [""] if self._settings.data.caption_dropout else []
        self._has_masks = any(example.mask for example in (*data.train, *data.validation))
        self._unmasked_weight = self._settings.data.unmasked_weight
        self._text_length = texts.padded_length(captions)

    def epoch(self, step: int) -> int:
        return (step * self._settings.train.accumulation - 1) // self._order.batches_per_epoch + 1

    def training(self, step: int) -> list[Tensors]:
        """The batches of the step that is numbered `step`, from 1. Their losses sum to its mean."""
        count = self._settings.train.accumulation
        groups = [self._order.batch(index) for index in range((step - 1) * count, step * count)]
        share = 1 / sum(map(len, groups))
        return [
            self._batch([self._training_row(draw) for draw in group], share) for group in groups
        ]

    def one_of_each_shape(self) -> Iterator[Tensors]:
        """A full batch of each bucket, the largest first."""
        examples = {example.framing.bucket: example for example in self._data.train}
        for bucket in sorted(examples, key=math.prod, reverse=True):
            row = self._training_row(Draw(examples[bucket], 0, 0))
            yield self._batch([row] * self._size, 1 / self._size)

    def validation(self) -> Iterator[Tensors]:
        """Every picture at a few noise levels, which together cover the range evenly.

        No seed, offset or min-SNR weight enters, so runs on the same pictures can be compared.
        """
        examples = sorted(self._data.validation, key=lambda example: example.digest)
        length = self._texts.padded_length(example.captions[0] for example in examples)
        count = VALIDATION_LEVELS * len(examples)
        cases = [(index, examples[index % len(examples)]) for index in range(count)]
        cases.sort(key=lambda case: case[1].framing.bucket)
        for _, group in itertools.groupby(cases, key=lambda case: case[1].framing.bucket):
            while chunk := list(itertools.islice(group, self._size)):
                rows = [self._validation_row(*case, count, length) for case in chunk]
                yield self._batch(rows, 1 / count)

    def _training_row(self, draw: Draw) -> Tensors:
        settings, example = self._settings, draw.example
        # Always drawn in this order, so that turning one option on leaves the rest as it was.
        dice = random.Random(f"{settings.train.seed} {draw.epoch} {draw.slot}")
        quantile, mirror, dropout, variant, seed = (dice.random() for _ in range(5))
        mirrored = settings.data.flip and mirror < 0.5
        caption = example.captions[int(variant * len(example.captions))]
        encoded = self._latents.get(example, mirrored)
        latent = encoded["latent"]
        generator = torch.Generator().manual_seed(int(seed * 2**53))
        noise = torch.randn(latent.shape, generator=generator)
        if settings.noise.offset:
            noise += settings.noise.offset * torch.randn(len(latent), 1, 1, 1, generator=generator)
        is_dropped = dropout < settings.data.caption_dropout
        text = self._texts.get(None if is_dropped else caption, self._text_length)
        return self._row(example, encoded, noise, quantile) | text

    def _validation_row(
        self, index: int, example: Example, count: int, text_length: int | None
    ) -> Tensors:
        encoded = self._latents.get(example, mirrored=False)
        noise = torch.randn(encoded["latent"].shape, generator=torch.Generator().manual_seed(index))
        row = self._row(example, encoded, noise, (index + 0.5) / count)
        return row | self._texts.get(example.captions[0], text_length) | {"weight": torch.ones(())}

    def _row(
        self, example: Example, encoded: Tensors, noise: torch.Tensor, quantile: float
    ) -> Tensors:
        process, latent = self._family.process, encoded["latent"]
        timestep = process.timestep(quantile, latent.shape)
        noised = process.add_noise(latent, noise, timestep)
        row = self._family.picture_conditioning(example.framing)
        if self._has_masks:
            mask, rest = encoded.get("mask", torch.ones_like(latent[:1])), self._unmasked_weight
            row["pixel_weight"] = rest + (1 - rest) * mask
        return row | {
            "noisy": noised.latent.to(self._dtype),
            "timestep": torch.tensor(float(timestep)),
            "target": noised.target,
            "weight": torch.tensor(noised.weight),
        }

    def _batch(self, rows: Sequence[Tensors], share: float) -> Tensors:
        filler = rows[0] | {"weight": torch.zeros(())}
        batch = stack([*rows, *[filler] * (self._size - len(rows) if self._same_size else 0)])
        batch["weight"] *= share
        return {name: t.pin_memory() for name, t in batch.items()} if self._pins else batch

    @property
    def _pins(self) -> bool:
        return self._same_size and torch.cuda.is_available()
