"""Draws samples at fixed seeds, with the adapter as it stands."""

import functools
import hashlib
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from impasto.engine.device.oom import surviving_oom
from impasto.engine.device.policy import DTYPES
from impasto.engine.encoding.conditioning import ConditioningImage
from impasto.engine.encoding.route import Route
from impasto.engine.encoding.stages import Prompt, Texts
from impasto.engine.link import RunLink
from impasto.engine.loading.loader import load, release_memory
from impasto.engine.loading.stored_dtypes import load_frozen
from impasto.engine.sampling.denoising import Denoising
from impasto.engine.tensors import Tensors, as_bytes, stack
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.trainer import Predictor
from impasto.planning.plan import Plan
from impasto.runs import events
from impasto.runs.outputs.samples import write_grid, write_sample
from impasto_system.errors import ImpastoError
from impasto_system.files import WriteFailed


class NoRoom(ImpastoError):
    def __init__(self) -> None:
        super().__init__(
            "The card ran out of memory for drawing.", "Lower sample.width and sample.height."
        )


@dataclass(frozen=True)
class Column:
    name: str
    prompt: str
    seed: int
    steps: int


class Sampler:
    """`source` is the picture that samples start from, and `conditioning` its encoding."""

    def __init__(
        self,
        denoiser: Predictor,
        texts: Texts,
        prompts: Sequence[str],
        plan: Plan,
        link: RunLink,
        source: ConditioningImage | None = None,
        conditioning: Tensors | None = None,
        showing: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._denoiser, self._texts, self._link = denoiser, texts, link
        self._source, self._conditioning, self._showing = source, conditioning or {}, showing
        self._family, self._device = denoiser.family, denoiser.runner.device
        self._settings = settings = self._family.settings.sample
        self._size = settings.width, settings.height
        seeds = range(settings.seed, settings.seed + settings.count)
        self._columns = [self.column(prompt, seed) for prompt in prompts for seed in seeds]
        self._autoencoder: Any = None
        self._dtype, self._route = DTYPES[plan.precision], Route.of_vae(plan, self._device)
        self._is_short_of_memory = False

    def draw(self, step: int, again: bool = False) -> None:
        """Whatever goes wrong here for want of memory or disk, training goes on unchanged."""
        state = self._link.state()
        wanted = [c for c in self._columns if again or (step, c.name) not in state.samples]
        try:
            report = functools.partial(self._link.progress, "Drawing samples")
            with closing(self._latents(wanted, report)) as latents:
                for column, latent in zip(wanted, latents, strict=True):
                    self._write(step, column, latent)
            self.write_grid()
        except WriteFailed as error:
            self._link.notice(str(error))
        except NoRoom:
            self._link.notice(
                f"Samples at step {step} were skipped: the card ran out of memory. "
                "Lower sample.width and sample.height."
            )

    def write_grid(self) -> None:
        run, state = self._link.folder_to_save_in(), self._link.state()
        try:
            if state.samples:
                write_grid(run, state, run.samples / "grid.png")
        except WriteFailed as error:
            self._link.notice(str(error))

    def pictures(self, columns: Sequence[Column], stage: str) -> list[Image.Image]:
        """Draw each as a picture, or a clip's first frame, and write nothing."""
        report = functools.partial(self._link.progress, stage)
        with closing(self._latents(columns, report)) as latents:
            return [self.picture_of(latent) for latent in latents]

    def picture_of(self, latent: torch.Tensor) -> Image.Image:
        return Image.fromarray(self._frames(latent)[0])

    def denoise(self, prompt: str, seed: int, on_step: Callable[[], None]) -> torch.Tensor:
        (latent,) = self._latents([self.column(prompt, seed)], lambda *_: on_step())
        return latent

    def _latents(
        self, columns: Sequence[Column], on_step: Callable[[int, int], None]
    ) -> Generator[torch.Tensor]:
        """Each expert does its part of all of them, so that it is loaded once."""
        family, last = self._family, expert_count(self._family) - 1
        samples = [
            Denoising(
                family,
                self._texts,
                Prompt(c.prompt, self._source),
                self._conditioning,
                c.seed,
                c.steps,
            )
            for c in columns
        ]
        for expert in range(last + 1 if columns else 0):
            with self._showing(expert):
                for done, sample in enumerate(samples):
                    report = functools.partial(on_step, done, len(samples))
                    predict = functools.partial(self._predict, report)
                    latent = self._in_the_room_there_is(
                        functools.partial(sample.advance, expert, predict, self._dtype)
                    )
                    if expert == last:
                        yield latent

    def _predict(self, report: Callable[[], None], rows: list[Tensors]) -> torch.Tensor:
        report()
        batches = [[row] for row in rows] if self._is_short_of_memory else [rows]
        return torch.cat([self._denoiser.predict(stack(batch)).cpu() for batch in batches])

    def column(self, prompt: str, seed: int, steps: int | None = None) -> Column:
        settings = self._settings
        steps = steps or settings.steps
        recipe = ascii((prompt, seed, self._size, steps, settings.guidance))
        recipe += f"{settings.frames or ''}{self._source.key if self._source else ''}"
        words = re.findall(r"[a-z0-9]+", prompt.lower()[:32])
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:6]
        return Column("-".join([*words, f"seed{seed}", digest]), prompt, seed, steps)

    def _frames(self, latent: torch.Tensor) -> NDArray[np.uint8]:
        pixels = self._in_the_room_there_is(lambda: self.decode(latent))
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

    @torch.no_grad()
    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        family, route, cpu = self._family, self._route, torch.device("cpu")
        if (name := family.components.autoencoder) is None:
            return family.decode_media(None, latent[None])
        if self._autoencoder is None:
            # A card gets it in its working type.
            loader = load_frozen if route.device == cpu else load
            self._autoencoder = loader(family.model, name, cpu, route.dtype)
        if self._is_short_of_memory:
            family.use_small_tiles(self._autoencoder)
        try:
            self._autoencoder.to(route.device)
            with route.kernels():
                pixels = family.decode_media(self._autoencoder, latent[None].to(route.device)).cpu()
        finally:
            self._autoencoder.to(cpu)
        has_overflowed = latent.isfinite().all() and not pixels.isfinite().all()
        if has_overflowed and route.dtype != torch.float32:
            self._autoencoder, self._route = None, replace(route, dtype=torch.float32)
            return self.decode(latent)
        return pixels.nan_to_num()

    def _in_the_room_there_is(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        with surviving_oom():
            return work()
        self._is_short_of_memory = True
        self._free_memory()
        with surviving_oom():
            return work()
        self._free_memory()
        raise NoRoom

    def _free_memory(self) -> None:
        self._denoiser.runner.drop_graphs()
        release_memory(self._device)
