"""Denoises latents from prompts, in batches and on the device. It knows no files or events."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch

from impasto.dataset.examples.buckets import Framing
from impasto.engine.device.batch_limit import split_evenly
from impasto.engine.device.oom import is_oom
from impasto.engine.encoding.conditioning import with_known_frames
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.encoding.texts import Prompt
from impasto.engine.loading.loader import release_memory
from impasto.engine.tensors import Tensors, layout_of, stack, to_device
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.trainer import Evaluator
from impasto.models.guidance import uses_cfg
from impasto_system.errors import ImpastoError


class SamplingOom(ImpastoError):
    """Not even one row at a time, with tiles and without graphs, fits in VRAM."""

    def __init__(self) -> None:
        super().__init__(
            "The card ran out of memory for drawing.", "Lower sample.width and sample.height."
        )


class Request(NamedTuple):
    """A picture or clip to draw. Its prompts must have been encoded."""

    prompt: str
    seed: int
    steps: int
    size: tuple[int, int]
    frames: int
    guidance: float
    # What CFG steers away from. None is the model's unconditional embedding.
    negative: str | None = None
    # Set for a slider that is being trained. Other adapters are drawn as they were put on.
    strength: float | None = None


def denoise(
    trainer: Evaluator, inputs: Inputs, requests: Sequence[Request], report: Callable[[float], None]
) -> Generator[torch.Tensor]:
    """Yield each request's latent, in order. Neighbours that are alike share passes.

    Before each denoising step, `report` is told the share of the work that is done.
    """
    family, batches = trainer.family, list[_Batch]()
    for _, group in itertools.groupby(requests, attrgetter("size", "frames", "steps", "strength")):
        alike = list(group)
        shape = family.latent_shape(*alike[0].size, alike[0].frames)
        rows = max(len(_prompts(inputs, each)) for each in alike)
        most = max(1, trainer.batch_limit.rows(shape) // rows)
        batches += [_Batch(trainer, inputs, part) for part in split_evenly(alike, most)]
    done, total = 0, sum(each.steps for each in requests)
    # Each expert runs on all the batches, so that it loads only once.
    for expert in range(expert_count(family) if batches else 0):
        with trainer.eval_weights(expert):
            for batch in batches:
                while batch.next_expert() == expert:
                    report(done / total)
                    batch.step()
                    done += len(batch.samples)
                batch.free_conditioning()
                if expert == expert_count(family) - 1:
                    yield from batch.take_latents()


def _prompts(inputs: Inputs, request: Request) -> list[Prompt]:
    """Return a prompt for each of a request's rows: its own, and with CFG the negative one."""
    has_cfg = uses_cfg(request.guidance, inputs.family.has_distilled_guidance)
    captions = [request.prompt, request.negative] if has_cfg else [request.prompt]
    return [Prompt(caption, inputs.source) for caption in captions]


class _Sample:
    """A request's scheduler and latent. The scheduler's numbers stay on the CPU: none syncs."""

    def __init__(self, inputs: Inputs, request: Request, known: torch.Tensor | None) -> None:
        self.request, self.prompts = request, _prompts(inputs, request)
        self._family, self._known = inputs.family, known
        shape = self._family.latent_shape(*request.size, request.frames)
        self.scheduler = self._family.process.scheduler(request.steps, shape)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(request.seed))
        noise *= getattr(self.scheduler, "init_noise_sigma", 1)
        self.latent = with_known_frames(noise, known)

    def move_to(self, device: torch.device) -> None:
        self.latent = self.latent.to(device)
        self._known = None if self._known is None else self._known.to(device)

    def model_input(self, timestep: torch.Tensor) -> torch.Tensor:
        rescale = getattr(self.scheduler, "scale_model_input", lambda latent, _: latent)
        scaled: torch.Tensor = rescale(self.latent, timestep)
        return scaled

    def step(self, predictions: Sequence[torch.Tensor], timestep: torch.Tensor) -> None:
        guess, *plain = predictions
        guess = self._family.guide(guess, plain[0], self.request.guidance) if plain else guess
        stepped = self.scheduler.step(guess, timestep, self.latent)
        self.latent = with_known_frames(stepped.prev_sample, self._known)


class _Pass(NamedTuple):
    """Rows that go through the denoiser together, by their places in the batch."""

    rows: Sequence[int]
    conditioning: Tensors


class _Batch:
    """Samples that take each denoising step together, in as few passes as fit."""

    def __init__(self, trainer: Evaluator, inputs: Inputs, requests: Sequence[Request]) -> None:
        self._trainer, self._inputs, self._device = trainer, inputs, trainer.denoiser.runner.device
        self._source = inputs.latents.conditioning(inputs.source)
        self.samples = [_Sample(inputs, each, self._source.get("known")) for each in requests]
        self._timesteps: torch.Tensor = self.samples[0].scheduler.timesteps
        self._shape, self._steps_done = self.samples[0].latent.shape, 0
        self._passes: list[_Pass] = []
        self._in_flight: torch.cuda.Event | None = None

    def next_expert(self) -> int | None:
        """Return the expert of the next step, or None after the last."""
        if self._steps_done == len(self._timesteps):
            return None
        return self._trainer.family.expert_for(float(self._timesteps[self._steps_done]))

    def step(self) -> None:
        timestep = self._timesteps[self._steps_done]
        predictions = iter(self._predict_what_fits(timestep))
        for sample in self.samples:
            sample.step([next(predictions) for _ in sample.prompts], timestep)
        self._steps_done += 1
        self._wait_for_previous_step()

    def free_conditioning(self) -> None:
        self._passes = []

    def take_latents(self) -> list[torch.Tensor]:
        latents, self.samples = [sample.latent for sample in self.samples], []
        return latents

    def _predict_what_fits(self, timestep: torch.Tensor) -> list[torch.Tensor]:
        """Predict every row. After an OOM, try again without the graphs and with fewer rows."""
        is_last_try = False
        while True:
            try:
                self._passes = self._passes or self._plan_passes()
                return self._predict(timestep)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
            # Clean up outside `except`, where the error no longer holds its tensors.
            rows = max((len(each.rows) for each in self._passes), default=1)
            self._trainer.batch_limit.halve(self._shape, rows)
            self.free_conditioning()
            self._trainer.denoiser.runner.drop_graphs()
            release_memory(self._device)
            if is_last_try:
                raise SamplingOom
            is_last_try = rows <= 2

    def _predict(self, timestep: torch.Tensor) -> list[torch.Tensor]:
        noisy: list[torch.Tensor] = []
        for sample in self.samples:
            noisy += [sample.model_input(timestep).to(self._inputs.dtype)] * len(sample.prompts)
        predictions: dict[int, torch.Tensor] = {}
        for rows, conditioning in self._passes:
            changing = {
                "noisy": torch.stack([noisy[row] for row in rows]),
                "timestep": torch.full((len(rows),), float(timestep), device=self._device),
            }
            predicted = self._trainer.predict(changing | conditioning)
            predictions.update(zip(rows, predicted, strict=True))
        return [predictions[row] for row in range(len(noisy))]

    def _plan_passes(self) -> list[_Pass]:
        """Move the samples and their conditioning to the device, where they stay for all steps."""
        conditions, alike = self._conditions(), defaultdict(list)
        for row, condition in enumerate(conditions):
            alike[layout_of(condition)].append(row)
        for sample in self.samples:
            sample.move_to(self._device)
        most = self._trainer.batch_limit.rows(self._shape, usual=2)
        return [
            _Pass(rows, to_device(stack([conditions[row] for row in rows]), self._device))
            for group in alike.values()
            for rows in split_evenly(group, most)
        ]

    def _conditions(self) -> list[Tensors]:
        family, texts, plan = self._inputs.family, self._inputs.texts, self._inputs.plan
        prompts = [prompt for sample in self.samples for prompt in sample.prompts]
        # A mask rules out the flash kernel, but another pass of swapped weights costs more.
        length = texts.padded_length(prompts) if plan.pad_text or plan.stream else None
        conditions = []
        for sample in self.samples:
            size = sample.request.size
            shared = family.picture_conditioning(Framing(size, size, (0, 0))) | self._source
            if family.has_distilled_guidance:
                shared["guidance"] = torch.tensor(float(sample.request.guidance))
            if sample.request.strength is not None:
                shared["strength"] = torch.tensor(float(sample.request.strength))
            conditions += [texts.get(prompt, length) | shared for prompt in sample.prompts]
        return conditions

    def _wait_for_previous_step(self) -> None:
        """Stay one step ahead of the GPU: it never idles, and a pause still comes promptly."""
        if self._device.type == "cuda":
            previous, self._in_flight = self._in_flight, torch.cuda.current_stream().record_event()
            if previous is not None:
                previous.synchronize()
