"""Draws test images (probes) for a checkpoint, measures them, and reaches a verdict."""

import contextlib
import io
import re
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

import torch
from PIL import Image

from impasto.dataset.examples.training_set import Example, TrainingSet
from impasto.engine.adapters.adapter import Adapter
from impasto.engine.backlog import Outcome
from impasto.engine.encoding.latents import Latents
from impasto.engine.judging.measures import SIDE, Describer, Drawn, Measurer
from impasto.engine.link import RunLink
from impasto.engine.sampling.sampler import Column, Sampler
from impasto.engine.training.denoiser import Denoiser
from impasto.engine.training.trainer import AdapterTrainer, Trainer
from impasto.models.hub.pinned import fetch_judge_model
from impasto.planning.judge_prompts import (
    JudgePrompt,
    PromptKind,
    judge_prompts,
    steps_between_judgements,
)
from impasto.runs import events
from impasto.runs.checkpoints import Checkpoint, list_checkpoints
from impasto.runs.outputs.choosing import best_of
from impasto.runs.verdict import at_strength, cannot_tell, decide
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import ImpastoError
from impasto_system.files import write_atomically

_DRAWING = "Drawing pictures to judge"
_MOST_PHOTOS = 16
# The most denoising steps for a probe that is not also a sample, to keep extra rounds cheap.
_PROBE_STEPS = 12
# LoRA strengths to try in turn, when the best checkpoint has a flaw.
_STRENGTHS = 0.8, 0.6
# Pictures, or the samples that hold them, by the file to keep their thumbnails in.
_Probes = Mapping[Path, Image.Image | Path]
# The new judgements, and the steps that have a checkpoint.
_Findings = tuple[list[events.Judgement], set[int]]


class Judge:
    """Judges a run by probes: pictures of fixed prompts and seeds.

    Each is kept as a thumbnail, so that it can be measured again against other photos.
    """

    def __init__(
        self,
        settings: ResolvedSettings,
        data: TrainingSet,
        latents: Latents,
        trainer: Trainer,
        sampler: Sampler,
        link: RunLink,
    ) -> None:
        self._settings, self._data, self._latents = settings, data, latents
        self._trainer, self._sampler, self._link = trainer, sampler, link
        self._columns = {
            probe: self._column(probe) for probe in judge_prompts(settings, data.triggers)
        }
        self._judgements: dict[int, events.Judgement] = {}
        self._photos: list[Image.Image] = []
        self._describe = Describer(None)
        # Whether the run is judged while it trains.
        self.is_active = steps_between_judgements(settings) > 0

    @property
    def judgements(self) -> list[events.Judgement]:
        return [self._judgements[step] for step in sorted(self._judgements)]

    def resume_at(self, step: int) -> None:
        """Forget what was judged of the steps that are about to be trained again."""
        if not self.is_active and step < self._settings.train.steps:
            self._withdraw_verdict(step)
        for drawn, file in self._probe_files():
            # A run that starts over may have other settings, so even its step 0 is drawn again.
            if drawn > step or not step:
                file.unlink(missing_ok=True)

    def try_to_judge(self, step: int, then: Callable[[events.Verdict], None]) -> None:
        """Draw with the weights as they stand, and leave the measuring to the backlog.

        `then` gets the verdict, if there is one. Whatever goes wrong, training goes on unchanged.
        """

        def measure(probes: _Probes) -> _Findings:
            _keep(probes)
            new = [self._judgement(each) for each in self._unjudged(step)] if step else []
            return new, {each.step for each in list_checkpoints(self._link.run)}

        def conclude(outcome: Outcome[_Findings]) -> None:
            with self._harmless(step):
                new, saved = outcome()
                for judgement in new:
                    self._record(judgement)
                if step:
                    then(self.verdict(saved | {step}))

        with self._harmless(step):
            if (probes := self._draw_before_training(is_trained=step > 0)) is None:
                self._give_up(step, "There are no pictures from before training to compare with.")
                return
            if step:
                probes = {**probes, **self._draw(step)}
                self._prepare()
            self._link.backlog.add(partial(measure, probes), conclude)

    def judge_all(self, checkpoints: Sequence[Checkpoint]) -> events.Verdict:
        """Judge a run afterwards. The trainer must be as it was before the first step."""
        _keep(self._draw_before_training(is_trained=False) or {})
        for checkpoint in checkpoints:
            if not self._has_drawn(checkpoint.step):
                self._load(checkpoint, strength=1)
                _keep(self._draw(checkpoint.step))
        self._prepare()
        new = self._unjudged(checkpoints[-1].step)
        for done, step in enumerate(new):
            self._link.progress("Judging", done, len(new))
            self._record(self._judgement(step))
        verdict = self.verdict({each.step for each in checkpoints})
        best = best_of(checkpoints, verdict.best)
        if verdict.strength or best.metadata.method != "lora":
            return verdict
        for strength in _STRENGTHS:
            self._load(best, strength)
            if mended := at_strength(verdict, strength, self.look(best.step)):
                return mended
        return verdict

    def verdict(self, saved: Collection[int]) -> events.Verdict:
        """Decide on what has been judged, preferring the `saved` steps. It emits nothing."""
        verdict = decide(self.judgements, saved)
        verdict.by_colour_alone = self._model_folder is None
        return verdict

    def look(self, step: int) -> events.Judgement:
        """Measure the current weights, without saving probes or emitting a judgement."""
        columns = list(dict.fromkeys(self._columns.values()))
        pictures = dict(zip(columns, self._sampler.pictures(columns, _DRAWING), strict=True))
        return self._measure(step, self._described(lambda column: _shrunk(pictures[column])))

    def _has_drawn(self, step: int) -> bool:
        return all(_is_intact(self._file(step, column)) for column in self._columns.values())

    def _draw_before_training(self, is_trained: bool) -> _Probes | None:
        """Draw the base model's missing probes. Return None if its weights are not at hand."""
        denoiser = self._trainer.denoiser
        if 0 in self._judgements or self._has_drawn(0):
            return {}
        if not (is_trained or self._settings.adapter.start):
            return self._draw(0)
        if isinstance(denoiser, Denoiser) and isinstance(denoiser.adapter, Adapter):
            with denoiser.as_base_model():
                return self._draw(0, reads_samples=False)
        return None

    def _draw(self, step: int, reads_samples: bool = True) -> _Probes:
        """Draw the missing probes, but for those that were already drawn as samples."""
        found: dict[Column, Image.Image | Path] = {}
        columns = dict.fromkeys(self._columns.values())
        missing = [column for column in columns if not _is_intact(self._file(step, column))]
        for column in missing if reads_samples else ():
            file = self._sampler.file_of(step, column)
            if file and (self._sampler.is_unwritten(file) or _is_intact(file)):
                found[column] = file
        wanted = [column for column in missing if column not in found]
        found.update(zip(wanted, self._sampler.pictures(wanted, _DRAWING), strict=True))
        self._link.folder_to_save_in()
        return {self._file(step, column): picture for column, picture in found.items()}

    def _prepare(self) -> None:
        """Do the parts of measuring that need the GPU or report progress, once."""
        if self._photos:
            return
        examples: dict[str, Example] = {}
        for example in self._data.own:
            examples.setdefault(example.content_digest, example)

        def latents() -> Iterator[torch.Tensor]:
            for example in list(examples.values())[:_MOST_PHOTOS]:
                self._link.progress("Judging")
                yield self._latents.get(example, mirrored=False)["latent"]

        # Loading patches torch for the whole process, so it cannot be left to another thread.
        self._describe = Describer(self._model_folder)
        # Pass the photos through the VAE, or its blur would dominate the comparison.
        self._photos = list(map(_shrunk, self._sampler.pictures_of(latents())))

    def _unjudged(self, up_to: int) -> list[int]:
        steps = sorted({step for step, _ in self._probe_files() if step <= up_to})
        return [step for step in steps if step not in self._judgements and self._has_drawn(step)]

    def _judgement(self, step: int) -> events.Judgement:
        return self._measure(step, self._features(step) if step else self._before)

    def _record(self, judgement: events.Judgement) -> None:
        self._judgements[judgement.step] = judgement
        self._link.emit(replace(judgement, time=time.time()))

    @cached_property
    def _model_folder(self) -> Path | None:
        name = self._settings.judge.model
        try:
            return fetch_judge_model(name, self._link)
        except Exception:  # The hub's transports share no base class.
            traceback.print_exc()
            self._link.notice(
                f"{name} could not be downloaded, so likeness is judged by colours and shapes "
                "alone. With a connection, judging the run again does better."
            )
            return None

    @cached_property
    def _before(self) -> Drawn:
        return self._features(0)

    @cached_property
    def _measure(self) -> Measurer:
        photos = list(map(self._describe, self._photos))
        return Measurer(photos, self._before, self._settings.train.purpose == "style")

    def _load(self, checkpoint: Checkpoint, strength: float) -> None:
        if not isinstance(self._trainer, AdapterTrainer):
            self._trainer.restore(checkpoint)
            return
        weights = checkpoint.weights()
        weights |= {name: up * strength for name, up in weights.items() if name.endswith(".up")}
        # Load the weights as exported. An optimizer's state would bring its average along.
        self._trainer.load(weights, {})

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
        steps = sample.steps if probe.round < sample.count else min(sample.steps, _PROBE_STEPS)
        return self._sampler.column(probe.prompt, sample.seed + probe.round, steps)

    def _file(self, step: int, column: Column) -> Path:
        return self._link.run.judging / f"step-{step:06}-{column.name}.png"

    def _probe_files(self) -> list[tuple[int, Path]]:
        files = self._link.run.judging.glob("step-*.png")
        return [(int(m[1]), file) for file in files if (m := re.match(r"step-(\d+)-", file.name))]

    @contextlib.contextmanager
    def _harmless(self, step: int) -> Iterator[None]:
        try:
            yield
        except ImpastoError as error:
            self._link.notice(f"Step {step} was not judged. {error.cause}")
        except Exception as error:
            traceback.print_exc()
            log = self._link.run.log
            self._give_up(step, f"Judging failed with {type(error).__name__}: see {log}.")

    def _give_up(self, step: int, why: str) -> None:
        self.is_active = False
        self._withdraw_verdict(step)
        self._link.notice(f"{why} The run goes on unjudged, and can be judged afterwards.")

    def _withdraw_verdict(self, step: int) -> None:
        # A verdict on earlier steps must not choose the best of a run that goes on unjudged.
        if self._link.state().verdict:
            self._link.emit(cannot_tell(step, "its later steps have not been judged"))


def _keep(probes: _Probes) -> None:
    for file, picture in probes.items():
        if isinstance(picture, Path) and not picture.exists():
            raise ImpastoError("One of its samples could not be saved.", "Check the run's drive.")
        content = io.BytesIO()
        _shrunk(_read(picture) if isinstance(picture, Path) else picture).save(content, "PNG")
        write_atomically(file, content.getvalue())


def _is_intact(file: Path) -> bool:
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
