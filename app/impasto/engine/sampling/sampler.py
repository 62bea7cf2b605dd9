"""Draws a run's samples at fixed seeds, with the adapter as it stands, and saves them."""

import contextlib
import hashlib
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from impasto.engine.backlog import Outcome
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.link import RunLink
from impasto.engine.sampling.decoder import Decoder
from impasto.engine.sampling.denoising import Request, SamplingOom, denoise
from impasto.engine.sampling.parameters import parameters_of
from impasto.engine.training.trainer import Trainer
from impasto.runs import events
from impasto.runs.outputs.samples import SampleFiles, shareable_name, write_grid, write_sample
from impasto.settings.prompts import PromptLine, run_prompts
from impasto_system.files import WriteFailed


class Column(NamedTuple):
    """A request that is drawn at every sampling step: one column of the sample grid."""

    name: str
    request: Request


class Sampler:
    def __init__(
        self, trainer: Trainer, inputs: Inputs, prompts: Sequence[str], link: RunLink
    ) -> None:
        self._trainer, self._inputs, self._link = trainer, inputs, link
        self._settings = settings = trainer.family.settings.sample
        self._columns = [
            self._column_of(line, (settings.seed if line.seed is None else line.seed) + number)
            for line in run_prompts(prompts, trainer.family.settings)
            for number in range(settings.count)
        ]
        if trainer.family.settings.train.method == "slider":
            strengths = trainer.family.settings.sample_strengths
            self._columns = [
                Column(f"{name}-x{strength:g}", request._replace(strength=strength))
                for name, request in self._columns
                for strength in strengths
            ]
        self.decode = Decoder(trainer.family, inputs.plan, trainer.denoiser.runner)
        # The pictures that the backlog has yet to write, by step and column.
        self._unwritten: dict[tuple[int, str], Path] = {}
        self._has_failed_to_write = False

    def column(self, prompt: str, seed: int, steps: int) -> Column:
        return self._column_of(PromptLine(prompt, steps=steps), seed)

    def _column_of(self, line: PromptLine, seed: int) -> Column:
        settings, source = self._settings, self._inputs.source
        prompt, steps = line.text, line.steps or settings.steps
        size = line.width or settings.width, line.height or settings.height
        guidance = settings.guidance if line.guidance is None else line.guidance
        negative = line.negative or settings.negative or None
        recipe = ascii((prompt, seed, size, steps, guidance))
        recipe += f"{settings.frames or ''}{source.whole_key if source else ''}"
        recipe += ascii(negative) if negative else ""
        recipe += ascii(settings.speed_lora.name) if settings.speed_lora else ""
        words = re.findall(r"[a-z0-9]+", prompt.lower()[:32])
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:6]
        request = Request(prompt, seed, steps, size, settings.frames or 1, guidance or 0, negative)
        return Column("-".join([*words, f"seed{seed}", digest]), request)

    def draw(self, step: int, again: bool) -> None:
        """Draw and save a step's samples. An OOM or a failed write only gives a notice."""
        state, self._has_failed_to_write = self._link.state(), False
        wanted = [c for c in self._columns if again or (step, c.name) not in state.samples]
        try:
            with contextlib.closing(self.latents(wanted, "Drawing samples")) as latents:
                for column, latent in zip(wanted, latents, strict=True):
                    self._write(step, column, self.decode.frames(latent))
                    if self._has_failed_to_write:
                        return
            self._link.backlog.after(self.write_grid)
        except SamplingOom as error:
            skipped = f"Samples at step {step} were skipped: the card ran out of memory."
            self._link.notice(f"{skipped} {error.advice}")

    def file_of(self, step: int, column: Column) -> Path | None:
        """Return a sample's picture, if it was drawn. Work that joins the backlog can read it."""
        sample = self._link.state().samples.get((step, column.name))
        recorded = self._link.run.samples / sample.file if sample else None
        return self._unwritten.get((step, column.name), recorded)

    def is_unwritten(self, file: Path) -> bool:
        return file in self._unwritten.values()

    def write_grid(self) -> None:
        def check(outcome: Outcome[None]) -> None:
            with self._noticing_failure():
                outcome()

        with self._noticing_failure():
            run, state = self._link.folder_to_save_in(), self._link.state().snapshot()
            if state.samples:
                self._link.backlog.add(partial(write_grid, run, state, run.grid), check)

    def pictures(self, columns: Sequence[Column], stage: str) -> list[Image.Image]:
        """Draw each as a picture, or a clip's first frame, and write nothing."""
        with contextlib.closing(self.latents(columns, stage)) as latents:
            return list(self.pictures_of(latents))

    def pictures_of(self, latents: Iterable[torch.Tensor]) -> Generator[Image.Image]:
        try:
            for latent in latents:
                yield Image.fromarray(self.decode.frames(latent)[0])
        finally:
            self.decode.unload()

    def latents(self, columns: Sequence[Column], stage: str) -> Generator[torch.Tensor]:
        def before_step(share_done: float) -> None:
            self.decode.unload()
            self._link.backlog.poll()
            self._link.progress(stage, int(share_done * len(columns)), len(columns))

        requests = [column.request for column in columns]
        try:
            yield from denoise(self._trainer, self._inputs, requests, before_step)
        finally:
            self.decode.unload()

    def _write(self, step: int, column: Column, frames: NDArray[np.uint8]) -> None:
        def announce(outcome: Outcome[SampleFiles]) -> None:
            self._unwritten.pop((step, column.name), None)
            with self._noticing_failure():
                files = outcome()
                self._link.emit(
                    events.Sample(
                        step=step,
                        column=column.name,
                        prompt=column.request.prompt,
                        seed=column.request.seed,
                        file=files.picture,
                        video=files.video,
                        strength=column.request.strength,
                    )
                )

        stem, fps = f"step-{step:06}-{column.name}", self._trainer.family.settings.data.fps
        with self._noticing_failure():
            run, family = self._link.folder_to_save_in(), self._trainer.family
            folder, adapter = run.samples, shareable_name(run, family.settings, step)
            strength = column.request.strength
            text = parameters_of(
                family, column.request, adapter, 1 if strength is None else strength
            )
            self._unwritten[step, column.name] = folder / f"{stem}.png"
            self._link.backlog.add(partial(write_sample, folder, stem, frames, fps, text), announce)

    @contextlib.contextmanager
    def _noticing_failure(self) -> Iterator[None]:
        try:
            yield
        except WriteFailed as error:
            if not self._has_failed_to_write:
                self._link.notice(str(error))
            self._has_failed_to_write = True
