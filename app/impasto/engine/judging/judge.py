"""Draws a checkpoint's probes, measures them, and tells the run's events the verdict."""

import io
import re
import traceback
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import get_args

from PIL import Image

from impasto.dataset.examples.training_set import TrainingSet
from impasto.engine.adapters.adapter import Adapter
from impasto.engine.encoding.stages import Latents
from impasto.engine.judging.features import SIDE, Describer
from impasto.engine.judging.measures import Drawn, Measurer
from impasto.engine.link import RunLink
from impasto.engine.sampling.sampler import Column, Sampler
from impasto.engine.training.trainer import Denoiser, Predictor
from impasto.models.hub.pinned import fetch_judge_model
from impasto.planning.judge_prompts import (
    JudgePrompt,
    PromptKind,
    judge_prompts,
    steps_between_judgements,
)
from impasto.runs import events
from impasto.runs.verdict import cannot_tell, decide
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_system.errors import ImpastoError
from impasto_system.files import write_atomically

_DRAWING = "Drawing pictures to judge"
_MOST_PHOTOS = 16
# The most denoising steps for a probe that is not also a sample, to keep extra rounds cheap.
_DRAFT_STEPS = 12


class Judge:
    """Keeps each probe as a thumbnail, so that it can be measured again against other photos."""

    def __init__(
        self,
        settings: ResolvedSettings,
        data: TrainingSet,
        latents: Latents,
        sampler: Sampler,
        link: RunLink,
        denoiser: Predictor,
    ) -> None:
        self._denoiser = denoiser
        self._settings, self._data, self._latents = settings, data, latents
        self._sampler, self._link = sampler, link
        self._columns = {
            probe: self._column(probe) for probe in judge_prompts(settings, data.triggers)
        }
        self._judgements: dict[int, events.Judgement] = {}
        # Whether it judges the run as that trains.
        self.is_working = steps_between_judgements(settings) > 0

    def try_to_judge(self, step: int, saved: Collection[int]) -> events.Verdict | None:
        """Judge the weights as they stand. Whatever goes wrong, training goes on unchanged."""
        try:
            if not self.draw_before_training(is_trained=step > 0):
                self._give_up(step, "There are no pictures from before training to compare with.")
            elif step:
                self.draw(step)
                return self.verdict(saved, step)
        except ImpastoError as error:
            self._link.notice(f"Step {step} was not judged. {error.cause}")
        except Exception as error:
            traceback.print_exc()
            self._give_up(
                step, f"Judging failed with {type(error).__name__}: see {self._link.run.log}."
            )
        return None

    def has_drawn(self, step: int) -> bool:
        return all(_is_whole(self._file(step, column)) for column in self._columns.values())

    def draw_before_training(self, is_trained: bool) -> bool:
        """Draw the base model's probes if need be. False if only trained weights are at hand."""
        denoiser = self._denoiser
        if self.has_drawn(0):
            return True
        if not (is_trained or self._settings.adapter.start):
            self.draw(0)
        elif isinstance(denoiser, Denoiser) and isinstance(denoiser.adapter, Adapter):
            with denoiser.as_base_model():
                self.draw(0, reads_samples=False)
        return self.has_drawn(0)

    def draw(self, step: int, reads_samples: bool = True) -> None:
        """Draw the probes that are not there yet. One that is a sample too is read back."""
        samples, wanted = self._link.state().samples if reads_samples else {}, []
        for column in dict.fromkeys(self._columns.values()):
            if _is_whole(self._file(step, column)):
                continue
            sample = samples.get((step, column.name))
            if sample and _is_whole(file := self._link.run.samples / sample.file):
                self._keep(step, column, _read(file))
            else:
                wanted.append(column)
        pictures = self._sampler.pictures(wanted, _DRAWING)
        for column, picture in zip(wanted, pictures, strict=True):
            self._keep(step, column, picture)

    def withdraw_verdict(self, step: int) -> None:
        """A verdict on earlier steps must not choose the best of a run that goes on unjudged."""
        if self._link.state().verdict:
            self._link.emit(cannot_tell(step, "its later steps have not been judged"))

    def forget_after(self, step: int) -> None:
        """Delete the probes of steps that are about to be trained again."""
        for file in self._link.run.judging.glob("step-*.png"):
            if (number := _step_of(file)) is not None and number > step:
                file.unlink(missing_ok=True)

    def verdict(self, saved: Collection[int], up_to: int) -> events.Verdict:
        """Measure what has been drawn and is not yet measured, and decide. It emits no verdict."""
        found = set(map(_step_of, self._link.run.judging.glob("step-*.png")))
        steps = sorted(n for n in found if n is not None and n <= up_to)
        new = [n for n in steps if n not in self._judgements and self.has_drawn(n)]
        for done, step in enumerate(new):
            self._link.progress("Judging", done, len(new))
            self._judgements[step] = self._measure(step, self._features(step))
            self._link.emit(self._judgements[step])
        verdict = decide(self.judgements, saved)
        verdict.by_colour_alone = self._model_folder is None
        return verdict

    def look(self, step: int) -> events.Judgement:
        """Measure the weights as they stand, and keep nothing of it."""
        columns = list(dict.fromkeys(self._columns.values()))
        pictures = dict(zip(columns, self._sampler.pictures(columns, _DRAWING), strict=True))
        return self._measure(step, self._described(lambda column: _shrunk(pictures[column])))

    @property
    def judgements(self) -> list[events.Judgement]:
        return [self._judgements[step] for step in sorted(self._judgements)]

    @cached_property
    def _model_folder(self) -> Path | None:
        name = self._settings.judge.model
        try:
            return fetch_judge_model(name, self._link)
        except Exception:  # The hub's transports share no base class.
            traceback.print_exc()
            self._link.notice(
                f"{name} could not be downloaded, so likeness is judged by colours and shapes "
                f"alone. With a connection, `{self._link.run.command_line('judge')}` does better."
            )
            return None

    @cached_property
    def _describe(self) -> Describer:
        return Describer(self._model_folder)

    @cached_property
    def _measure(self) -> Measurer:
        """The photos go through the VAE, or the judge would see mostly its blur in the samples."""
        examples = {example.digest: example for example in reversed(self._data.own)}
        first = list(dict.fromkeys(example.digest for example in self._data.own))[:_MOST_PHOTOS]
        photos = []
        for digest in first:
            self._link.progress("Judging")
            latent = self._latents.get(examples[digest], mirrored=False)["latent"]
            photos.append(self._describe(_shrunk(self._sampler.picture_of(latent))))
        return Measurer(photos, self._features(0), self._settings.train.purpose == "style")

    def _features(self, step: int) -> Drawn:
        return self._described(lambda column: _read(self._file(step, column)))

    def _described(self, picture_of: Callable[[Column], Image.Image]) -> Drawn:
        return {
            kind: [
                self._describe(picture_of(column))
                for probe, column in self._columns.items()
                if probe.kind == kind
            ]
            for kind in get_args(PromptKind)
        }

    def _column(self, probe: JudgePrompt) -> Column:
        sample = self._settings.sample
        steps = sample.steps
        if probe.round >= sample.count:
            steps = min(steps, _DRAFT_STEPS)
        return self._sampler.column(probe.prompt, sample.seed + probe.round, steps)

    def _file(self, step: int, column: Column) -> Path:
        return self._link.run.judging / f"step-{step:06}-{column.name}.png"

    def _keep(self, step: int, column: Column, picture: Image.Image) -> None:
        content = io.BytesIO()
        _shrunk(picture).save(content, "PNG")
        self._link.folder_to_save_in()
        write_atomically(self._file(step, column), content.getvalue())

    def _give_up(self, step: int, why: str) -> None:
        self.is_working = False
        self.withdraw_verdict(step)
        later = self._link.run.command_line("judge")
        self._link.notice(f"{why} The run goes on unjudged; `{later}` judges it afterwards.")


def _is_whole(file: Path) -> bool:
    try:
        with Image.open(file, formats=["PNG"]) as picture:
            picture.verify()
    except (OSError, SyntaxError):
        return False
    return True


def _read(file: Path) -> Image.Image:
    with Image.open(file, formats=["PNG"]) as picture:
        return picture.convert("RGB")


def _shrunk(picture: Image.Image) -> Image.Image:
    size = min(picture.width, SIDE), min(picture.height, SIDE)
    return picture.resize(size, Image.Resampling.BICUBIC)


def _step_of(file: Path) -> int | None:
    found = re.match(r"step-(\d+)-", file.name)
    return int(found[1]) if found else None
