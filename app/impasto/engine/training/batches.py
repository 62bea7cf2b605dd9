"""Builds batches on the CPU. Each is a function of the seed and its place in the run alone."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from impasto.dataset.examples.buckets import MAX_BUCKETS
from impasto.dataset.examples.sampler import BatchSampler, SampledExample
from impasto.dataset.examples.split import validation_draws
from impasto.dataset.examples.training_set import Example, TrainingSet, small_copy
from impasto.engine.adapters.dropout import DROPOUT_SEED
from impasto.engine.device.host_memory import pinned_if_possible
from impasto.engine.encoding.conditioning import source_of, with_known_frames
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.encoding.texts import Prompt, prompts_of
from impasto.engine.random_bits import WORD
from impasto.engine.tensors import Tensors
from impasto.engine.training.expert_schedule import expert_of_step, timestep_for
from impasto.engine.training.loss import Batch, for_training, pixel_weight
from impasto.engine.training.noise import Noised
from impasto.engine.training.row_draws import RowDraw, RowDraws
from impasto.engine.training.row_noise import noised_for_training
from impasto.runs.events import RowLoss, picture_key
from impasto.runs.noise_mix import BANDS, NoiseMix

_BATCHES_AVERAGED = 1000


class ValidationDraw(NamedTuple):
    example: Example
    seed: int
    timestep: float
    band: int
    share: float


class Batches:
    """A run's batches, as one replica sees them.

    With `same_size`, short batches are filled with rows of weight 0, so a bucket has one shape.
    """

    def __init__(self, inputs: Inputs, data: TrainingSet, same_size: bool, replica: int) -> None:
        self._inputs, self._data, self._same_size = inputs, data, same_size
        self._family = family = inputs.family
        self._settings, self._train = family.settings, family.settings.train
        self._size = self._train.batch_size
        self._replica, self._replicas = replica, self._settings.device.replicas
        self._sampler = BatchSampler(data.train, self._size * self._replicas, self._train.seed)
        first = range(min(self._sampler.batches_per_epoch, _BATCHES_AVERAGED))
        self._mean_batch = statistics.fmean(len(self._sampler.batch(index)) for index in first)
        # Validation updates the noise mix, and checkpoints store it.
        self.noise_mix = NoiseMix()
        # Validate by noise band, except for a lone expert, which lacks some, and runs from 0.1.0.
        self.has_bands = self._train.revision > 1 and len(family.components.experts) != 1
        self._has_masks = any(example.mask for example in (*data.train, *data.validation))
        has_dropout = any(example.caption_dropout for example in data.train)
        length = inputs.texts.padded_length(prompts_of(family, data.train, has_dropout))
        self._text_length = length if inputs.plan.pad_text else None
        # Too many for graphs: each length of caption is a shape, and so is each mix of references.
        mixes = {example.kind for example in data.train if example.references}
        self.has_too_many_shapes = length != self._text_length or len(mixes) > MAX_BUCKETS
        self._draws = RowDraws(family)
        # An example for each kind of batch, and whether that kind is its small copy's.
        self._shapes = {
            self._at_size(example, is_small).kind: (example, is_small)
            for is_small in (True, False)
            for example in {each.kind: each for each in data.train}.values()
        }

    def epoch(self, step: int) -> int:
        return (self._batches_in(step) - 1) // self._sampler.batches_per_epoch + 1

    def training(self, step: int) -> list[Batch]:
        """Build a step's batches. Their losses sum to its mean loss times its `step_weight`."""
        groups, expert = self._groups(step), expert_of_step(self._family, step)
        share = 1 / (self._usual_rows(groups) * self._settings.device.sequence_split)
        batches = []
        for group in groups:
            draws, is_small = self._draws.draw(group, expert, self.noise_mix, step)
            # A replica left without a row by a short batch runs one of weight 0, to stay in sync.
            own = draws[self._replica :: self._replicas]
            rows = [self._training_row(draw, is_small) for draw in own or draws[:1]]
            batches.append(self._batch(rows, share if own else 0, self._size))
        return batches

    def row_losses(self, step: int, losses: list[list[list[float]]]) -> Iterator[RowLoss]:
        """Draw a step's rows again, to name its `losses`, which are by rank, batch and row.

        Priors, and rows whose caption was dropped, say nothing of a picture's caption.
        """
        expert = expert_of_step(self._family, step)
        by_replica = losses[:: self._settings.device.sequence_split]
        for batch, group in enumerate(self._groups(step)):
            draws, _ = self._draws.draw(group, expert, self.noise_mix, step)
            for place, (example, _, caption, _, timestep) in enumerate(draws):
                row, replica = divmod(place, self._replicas)
                loss = by_replica[replica][batch][row]
                if not example.is_prior and caption in example.captions and math.isfinite(loss):
                    key = picture_key(example.content_digest, example.captions[0])
                    yield RowLoss(key, round(timestep), float(f"{loss:.4g}"))

    def step_weight(self, step: int) -> float:
        """Return a step's weight: less for short batches, so that all images count equally."""
        groups = self._groups(step)
        return sum(map(len, groups)) / self._usual_rows(groups)

    def one_of_each_shape(self) -> Iterator[Batch]:
        """Yield a full batch of each kind, the largest first."""

        def size(shape: tuple[Example, bool]) -> int:
            example = self._at_size(*shape)
            pictures = example.frames + len(example.source_digests)
            return pictures * math.prod(example.framing.bucket)

        for example, is_small in sorted(self._shapes.values(), key=size, reverse=True):
            (draw,), _ = self._draws.draw([SampledExample(example, 0, 0)], 0, self.noise_mix, 0)
            row = self._training_row(draw, is_small)
            yield self._batch([row] * self._size, 1 / self._size, self._size)

    def trial(self) -> Batch:
        """Return a batch of one picture, with its rows spread evenly over the noise levels."""
        example, rows = self._data.train[0], []
        shape = self._family.latent_shape(*example.framing.bucket, example.frames)
        for index in range(self._size):
            timestep = timestep_for(self._family, 0, (index + 0.5) / self._size, shape)
            draw = ValidationDraw(example, index, timestep, band=0, share=1)
            rows.append(self._validation_row(draw, self._text_length))
        return self._batch(rows, 1 / self._size, self._size)

    def validation(self, expert: int = 0) -> Iterator[tuple[int, Batch]]:
        """Yield each batch with its band of noise. Their losses sum to the validation loss.

        No seed, loss function, weight, range of timesteps or change to the noise enters, so runs
        on the same pictures can be compared.
        """
        family, size = self._family, self._size * self._replicas
        examples = sorted(self._data.validation, key=lambda example: example.digest)
        length = self._inputs.texts.padded_length(map(self._validation_prompt, examples))
        length = length if self._inputs.plan.pad_text else None
        draws = self._in_bands(examples) if self.has_bands else self._as_trained(examples)
        own = [draw for draw in draws if family.expert_for(draw.timestep) == expert]
        own.sort(key=lambda draw: (draw.band, draw.example.kind))
        for _, group in itertools.groupby(own, key=lambda draw: (draw.band, draw.example.kind)):
            while chunk := list(itertools.islice(group, size)):
                rows = [self._validation_row(draw, length) for draw in chunk]
                yield chunk[0].band, self._batch(rows, chunk[0].share, size)

    def own_rows(self, batch: Batch) -> Batch:
        """Return this rank's part of a validation batch."""
        is_idle = self._replica >= len(batch.weight)
        rows = slice(1) if is_idle else slice(self._replica, None, self._replicas)
        share = 0 if is_idle else 1 / self._settings.device.sequence_split
        return batch.map(lambda tensor: tensor[rows].contiguous()).scaled(share)

    def _in_bands(self, examples: Sequence[Example]) -> Iterator[ValidationDraw]:
        count = math.ceil(validation_draws(len(examples), self._train.revision) / len(BANDS))
        for index in range(len(BANDS) * count):
            band, place = divmod(index, count)
            low, high = BANDS[band]
            share = (high - low) / count
            timestep = self._family.process.at_level(low + (place + 0.5) * share)
            yield ValidationDraw(examples[index % len(examples)], index, timestep, band, share)

    def _as_trained(self, examples: Sequence[Example]) -> Iterator[ValidationDraw]:
        """Draw each picture four times, at noise levels that cover the training distribution."""
        family, count = self._family, 4 * len(examples)
        for index in range(count):
            example, quantile = examples[index % len(examples)], (index + 0.5) / count
            shape = family.latent_shape(*example.framing.bucket, example.frames)
            if len(family.components.experts) == 1:
                timestep = timestep_for(family, 0, quantile, shape)
            else:
                timestep = family.process.timestep(quantile, shape)
            yield ValidationDraw(example, index, timestep, band=0, share=1 / count)

    def _groups(self, step: int) -> list[tuple[SampledExample, ...]]:
        places = range(self._batches_in(step - 1), self._batches_in(step))
        return list(map(self._sampler.batch, places))

    def _usual_rows(self, groups: Sequence[Sequence[SampledExample]]) -> float:
        if self._train.revision == 1:
            return sum(map(len, groups))
        return len(groups) * self._mean_batch

    def _batches_in(self, steps: int) -> int:
        return steps * self._train.accumulation + self._train.order_shift

    def _at_size(self, example: Example, is_small: bool) -> Example:
        return small_copy(example, self._settings.data.small_resolution) if is_small else example

    def _training_row(self, draw: RowDraw, is_small: bool) -> Batch:
        family = self._family
        example = self._at_size(draw.example, is_small)
        # A text encoder that sees the source sees it at full size, so it is encoded only once.
        prompt = Prompt(draw.caption, source_of(family, draw.example, draw.mirrored))
        encoded = self._inputs.latents.get(example, draw.mirrored)
        noised = noised_for_training(
            encoded["latent"], draw.timestep, draw.seed, family.process, self._settings.noise
        )
        text = self._inputs.texts.get(prompt, self._text_length)
        row = self._row(example, draw.mirrored, encoded, text, noised, draw.timestep)
        if self._settings.adapter.has_dropout:
            row.inputs[DROPOUT_SEED] = torch.tensor(draw.seed & WORD)
        return for_training(row, family, example, draw.timestep)

    def _validation_prompt(self, example: Example) -> Prompt:
        return Prompt(example.captions[0], source_of(self._family, example, mirrored=False))

    def _validation_row(self, draw: ValidationDraw, text_length: int | None) -> Batch:
        encoded = self._inputs.latents.get(draw.example, mirrored=False)
        generator = torch.Generator().manual_seed(draw.seed)
        noise = torch.randn(encoded["latent"].shape, generator=generator)
        noised = self._family.process.add_noise(encoded["latent"], noise, draw.timestep)
        text = self._inputs.texts.get(self._validation_prompt(draw.example), text_length)
        return self._row(draw.example, False, encoded, text, noised, draw.timestep)

    def _row(
        self,
        example: Example,
        mirrored: bool,
        encoded: Tensors,
        text: Tensors,
        noised: Noised,
        timestep: float,
    ) -> Batch:
        latent, unmasked = encoded["latent"], self._settings.data.unmasked_weight
        inputs = self._family.picture_conditioning(example.framing)
        inputs |= self._inputs.latents.conditioning(source_of(self._family, example, mirrored))
        inputs |= text
        known = inputs.get("known")
        inputs["noisy"] = with_known_frames(noised.latent, known).to(self._inputs.dtype)
        inputs["timestep"] = torch.tensor(float(timestep))
        # The rows of a batch must be alike, so with any mask in the data each has one.
        mask = encoded.get("mask", torch.ones_like(latent[:1, :1])) if self._has_masks else None
        pixels = pixel_weight(mask, unmasked, latent.shape[1], known)
        return Batch(
            inputs=inputs, target=noised.target, weight=torch.ones(()), pixel_weight=pixels
        )

    def _batch(self, rows: Sequence[Batch], share: float, full_size: int) -> Batch:
        if not self._same_size:
            return Batch.of_rows(rows, share, len(rows))
        batch = Batch.of_rows(rows, share, full_size)
        return batch.map(pinned_if_possible) if torch.cuda.is_available() else batch
