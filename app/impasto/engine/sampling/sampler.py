"""Draws samples at fixed seeds, with the adapter as it stands."""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from impasto.dataset.examples.buckets import Framing
from impasto.engine.device.oom import is_oom
from impasto.engine.encoding.conditioning import with_known_frames
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.encoding.route import Route
from impasto.engine.encoding.texts import Prompt
from impasto.engine.link import RunLink
from impasto.engine.loading.loader import load, load_frozen, release_memory
from impasto.engine.tensors import Tensors, as_bytes, stack
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.trainer import Trainer
from impasto.runs import events
from impasto.runs.outputs.samples import write_grid, write_sample
from impasto_system.errors import ImpastoError
from impasto_system.files import WriteFailed


class SamplingOom(ImpastoError):
    """Not even one row at a time, with tiles and without graphs, fits in VRAM."""


class Column(NamedTuple):
    """A prompt and seed that are drawn at every sampling step: one column of the sample grid."""

    name: str
    prompt: str
    seed: int
    steps: int


class Sampler:
    def __init__(
        self, trainer: Trainer, inputs: Inputs, prompts: Sequence[str], link: RunLink
    ) -> None:
        self._trainer, self._inputs, self._link = trainer, inputs, link
        self._family, self._runner = trainer.family, trainer.denoiser.runner
        self._settings = settings = self._family.settings.sample
        seeds = range(settings.seed, settings.seed + settings.count)
        self._columns = [self.column(p, seed, settings.steps) for p in prompts for seed in seeds]
        self._vae: Any = None
        self._route, self._has_had_oom = Route.of_vae(inputs.plan, self._runner.device), False

    def column(self, prompt: str, seed: int, steps: int) -> Column:
        settings, source = self._settings, self._inputs.source
        recipe = ascii((prompt, seed, (settings.width, settings.height), steps, settings.guidance))
        recipe += f"{settings.frames or ''}{source.key if source else ''}"
        words = re.findall(r"[a-z0-9]+", prompt.lower()[:32])
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:6]
        return Column("-".join([*words, f"seed{seed}", digest]), prompt, seed, steps)

    def draw(self, step: int, again: bool) -> None:
        """Draw and save a step's samples. An OOM or a failed write only gives a notice."""
        state = self._link.state()
        wanted = [c for c in self._columns if again or (step, c.name) not in state.samples]
        try:
            with closing(self.latents(wanted, "Drawing samples")) as latents:
                for column, latent in zip(wanted, latents, strict=True):
                    self._write(step, column, latent)
            self.write_grid()
        except WriteFailed as error:
            self._link.notice(str(error))
        except SamplingOom as error:
            skipped = f"Samples at step {step} were skipped: the card ran out of memory."
            self._link.notice(f"{skipped} {error.advice}")

    def write_grid(self) -> None:
        run, state = self._link.folder_to_save_in(), self._link.state()
        try:
            if state.samples:
                write_grid(run, state, run.grid)
        except WriteFailed as error:
            self._link.notice(str(error))

    def pictures(self, columns: Sequence[Column], stage: str) -> list[Image.Image]:
        """Draw each as a picture, or a clip's first frame, and write nothing."""
        with closing(self.latents(columns, stage)) as latents:
            return [self.picture_of(latent) for latent in latents]

    def picture_of(self, latent: torch.Tensor) -> Image.Image:
        return Image.fromarray(self._frames(latent)[0])

    def latents(self, columns: Sequence[Column], stage: str) -> Generator[torch.Tensor]:
        """Denoise the columns. Each expert runs on all of them, so that it loads only once."""
        if not columns:
            return
        inputs, experts = self._inputs, expert_count(self._family)
        source = inputs.latents.conditioning(inputs.source)
        samples = [_Denoising(inputs, source, c.prompt, c.seed, c.steps) for c in columns]
        for expert in range(experts):
            with self._trainer.eval_weights(expert):
                for done, sample in enumerate(samples):
                    report = partial(self._link.progress, stage, done, len(samples))
                    advance = partial(sample.advance, expert, partial(self._predict, report))
                    latent = self._retry_on_oom(advance)
                    if expert == experts - 1:
                        yield latent

    @torch.no_grad()
    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        """Return a latent's pixels. The VAE waits in RAM, and is upcast if it overflows."""
        family, route, cpu = self._family, self._route, torch.device("cpu")
        if (name := family.components.autoencoder) is None:
            return family.decode_media(None, latent[None])
        if self._vae is None:
            # For a GPU, the VAE is loaded in its compute dtype, and not as stored.
            loader = load_frozen if route.device == cpu else load
            self._vae = loader(family.model, name, cpu, route.dtype)
        # Running out of RAM kills the process, so on the CPU there is no OOM to wait for.
        if self._has_had_oom or (route.device == cpu and self._inputs.plan.tile_autoencoder):
            family.use_small_tiles(self._vae)
        try:
            self._vae.to(route.device)
            with route.kernels():
                pixels = family.decode_media(self._vae, latent[None].to(route.device)).cpu()
        finally:
            self._vae.to(cpu)
        has_overflowed = latent.isfinite().all() and not pixels.isfinite().all()
        if has_overflowed and route.dtype != torch.float32:
            self._vae, self._route = None, replace(route, dtype=torch.float32)
            return self.decode(latent)
        return pixels.nan_to_num()

    def _predict(self, report: Callable[[], None], rows: list[Tensors]) -> torch.Tensor:
        report()
        batches = [[row] for row in rows] if self._has_had_oom else [rows]
        return torch.cat([self._trainer.predict(stack(batch)).cpu() for batch in batches])

    def _frames(self, latent: torch.Tensor) -> NDArray[np.uint8]:
        pixels = self._retry_on_oom(lambda: self.decode(latent))
        return as_bytes(pixels[0]).permute(1, 2, 3, 0).contiguous().numpy()

    def _write(self, step: int, column: Column, latent: torch.Tensor) -> None:
        frames = self._frames(latent)
        stem, fps = f"step-{step:06}-{column.name}", self._family.settings.data.fps
        files = write_sample(self._link.folder_to_save_in().samples, stem, frames, fps)
        self._link.emit(
            events.Sample(
                step=step,
                column=column.name,
                prompt=column.prompt,
                seed=column.seed,
                file=files.picture,
                video=files.video,
            )
        )

    def _retry_on_oom(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        for _ in range(2):
            try:
                return compute()
            except RuntimeError as error:
                if not is_oom(error):
                    raise
            # Clean up outside `except`, where the error no longer holds its tensors.
            self._has_had_oom = True
            self._runner.drop_graphs()
            release_memory(self._runner.device)
        raise SamplingOom(
            "The card ran out of memory for drawing.", "Lower sample.width and sample.height."
        )


class _Denoising:
    """A sample's scheduler and latent, which outlast a change of expert or an OOM."""

    def __init__(self, inputs: Inputs, source: Tensors, prompt: str, seed: int, steps: int) -> None:
        family, settings = inputs.family, inputs.family.settings.sample
        size = settings.width, settings.height
        self._family, self._dtype, self._scale = family, inputs.dtype, settings.guidance or 0
        uses_cfg = self._scale > 1 and not family.has_distilled_guidance
        prompts = [
            Prompt(each, inputs.source) for each in ([prompt, None] if uses_cfg else [prompt])
        ]
        length = inputs.texts.padded_length(prompts)
        shared = family.picture_conditioning(Framing(size, size, (0, 0))) | source
        if family.has_distilled_guidance:
            shared["guidance"] = torch.tensor(float(self._scale))
        self._conditions = [inputs.texts.get(each, length) | shared for each in prompts]
        self._known = source.get("known")
        shape = family.latent_shape(*size, settings.frames or 1)
        self._scheduler = family.process.scheduler(steps, shape)
        self._timesteps = deque(self._scheduler.timesteps)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        noise *= getattr(self._scheduler, "init_noise_sigma", 1)
        self._latent = with_known_frames(noise, self._known)

    def advance(
        self, expert: int, predict: Callable[[list[Tensors]], torch.Tensor]
    ) -> torch.Tensor:
        """Take all the steps that are this expert's, and return the latent."""
        rescale = getattr(self._scheduler, "scale_model_input", lambda latent, _: latent)
        while self._timesteps and self._family.expert_for(float(self._timesteps[0])) == expert:
            timestep = self._timesteps[0]
            noisy = rescale(self._latent, timestep).to(self._dtype)
            row = {"noisy": noisy, "timestep": timestep.float()}
            guess, *plain = predict([row | condition for condition in self._conditions])
            guess = self._family.guide(guess, plain[0], self._scale) if plain else guess
            stepped = self._scheduler.step(guess, self._timesteps.popleft(), self._latent)
            self._latent = with_known_frames(stepped.prev_sample, self._known)
        return self._latent
