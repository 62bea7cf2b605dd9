"""Draws sample pictures at fixed seeds, with the adapter as it stands."""

import hashlib
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from impasto.dataset.buckets import Framing
from impasto.engine.encoding import Texts
from impasto.engine.link import RunLink
from impasto.engine.loading import load, release_memory
from impasto.engine.memory.shortage import surviving_shortage
from impasto.engine.step import Denoiser
from impasto.engine.tensors import stack
from impasto.runs import events
from impasto.runs.grid import write_grid
from impasto.runs.resolve import resolved
from impasto_common.files import WriteFailed, write_atomically


class _NoRoom(Exception):
    pass


@dataclass(frozen=True)
class Column:
    name: str
    prompt: str
    seed: int


class Sampler:
    def __init__(
        self,
        denoiser: Denoiser,
        texts: Texts,
        prompts: Sequence[str],
        dtype: torch.dtype,
        link: RunLink,
    ) -> None:
        self._denoiser, self._texts, self._dtype, self._link = denoiser, texts, dtype, link
        self._family, self._device = denoiser.family, denoiser.runner.device
        self._settings = settings = self._family.settings.sample
        self._size = resolved(settings.width), resolved(settings.height)
        seeds = range(settings.seed, settings.seed + resolved(settings.count))
        self._columns = [self._column(prompt, seed) for prompt in prompts for seed in seeds]
        self._autoencoder: Any = None
        self._autoencoder_dtype = dtype
        self._is_short_of_memory = False

    def draw(self, step: int, again: bool = False) -> None:
        """Whatever goes wrong here for want of memory or disk, training goes on unchanged."""
        state = self._link.state()
        wanted = [c for c in self._columns if again or (step, c.name) not in state.samples]
        try:
            for done, column in enumerate(wanted):
                self._draw_one(step, column, done, len(wanted))
            write_grid(self._link.run, self._link.state(), self._link.run.samples / "grid.png")
        except WriteFailed as error:
            self._link.notice(str(error))
        except _NoRoom:
            self._free_memory()
            self._link.notice(
                f"Samples at step {step} were skipped: the card ran out of memory. "
                "Lower sample.width and sample.height."
            )

    def denoise(self, prompt: str, seed: int, on_step: Callable[[], None]) -> torch.Tensor:
        family, scale = self._family, self._settings.guidance or 0
        captions = [prompt] if family.has_distilled_guidance or scale <= 1 else [prompt, None]
        length = self._texts.padded_length(captions)
        shared = family.picture_conditioning(Framing(self._size, self._size, (0, 0)))
        if family.has_distilled_guidance:
            shared["guidance"] = torch.tensor(float(scale))
        conditions = [self._texts.get(caption, length) | shared for caption in captions]
        shape = family.latent_shape(*self._size)
        scheduler = family.process.scheduler(resolved(self._settings.steps), shape)
        latent = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        latent *= getattr(scheduler, "init_noise_sigma", 1)
        rescale = getattr(scheduler, "scale_model_input", lambda latent, _: latent)
        for timestep in scheduler.timesteps:
            on_step()
            row = {"noisy": rescale(latent, timestep).to(self._dtype), "timestep": timestep.float()}
            guess, *plain = self._denoiser.predict(stack([row | c for c in conditions])).cpu()
            guess = family.guide(guess, plain[0], scale) if plain else guess
            latent = scheduler.step(guess, timestep, latent).prev_sample
        return latent

    def _column(self, prompt: str, seed: int) -> Column:
        settings = self._settings
        recipe = ascii((prompt, seed, self._size, settings.steps, settings.guidance))
        words = re.findall(r"[a-z0-9]+", prompt.lower()[:32])
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:6]
        return Column("-".join([*words, f"seed{seed}", digest]), prompt, seed)

    def _draw_one(self, step: int, column: Column, done: int, total: int) -> None:
        def report() -> None:
            self._link.progress("Drawing samples", done, total)

        latent = self._in_the_room_there_is(
            lambda: self.denoise(column.prompt, column.seed, report)
        )
        pixels = self._in_the_room_there_is(lambda: self.decode(latent))
        values = pixels[0, :, 0].add(1).mul(127.5).round().clamp(0, 255).byte()
        content = io.BytesIO()
        Image.fromarray(values.permute(1, 2, 0).numpy()).save(content, "PNG", compress_level=3)
        name = f"step-{step:06}-{column.name}.png"
        write_atomically(self._link.run.samples / name, content.getvalue())
        self._link.emit(
            events.Sample(
                step=step, column=column.name, prompt=column.prompt, seed=column.seed, file=name
            )
        )

    @torch.no_grad()
    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        family, cpu = self._family, torch.device("cpu")
        if (name := family.components.autoencoder) is None:
            return family.decode_media(None, latent[None])
        if self._autoencoder is None:
            self._autoencoder = load(family.model, name, cpu, self._autoencoder_dtype)
        if self._is_short_of_memory:
            family.use_small_tiles(self._autoencoder)
        try:
            self._autoencoder.to(self._device)
            pixels = family.decode_media(self._autoencoder, latent[None].to(self._device)).cpu()
        finally:
            self._autoencoder.to(cpu)
        has_overflowed = latent.isfinite().all() and not pixels.isfinite().all()
        if has_overflowed and self._autoencoder_dtype != torch.float32:
            self._autoencoder, self._autoencoder_dtype = None, torch.float32
            return self.decode(latent)
        return pixels.nan_to_num()

    def _in_the_room_there_is(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        with surviving_shortage():
            return work()
        self._is_short_of_memory = True
        self._free_memory()
        with surviving_shortage():
            return work()
        raise _NoRoom

    def _free_memory(self) -> None:
        self._denoiser.runner.drop_graphs()
        release_memory(self._device)
