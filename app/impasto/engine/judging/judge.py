"""Draws test images (probes) for a checkpoint, measures them, and reaches a verdict."""

import io
import re
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import get_args

from PIL import Image

from impasto.dataset.examples.training_set import Example, TrainingSet
from impasto.engine.adapters.adapter import Adapter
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

    def try_to_judge(self, step: int) -> events.Verdict | None:
        """Judge the weights as they stand. Whatever goes wrong, training goes on unchanged."""
        try:
            if not self._draw_before_training(is_trained=step > 0):
                self._give_up(step, "There are no pictures from before training to compare with.")
            elif step:
                self._draw(step)
                saved = {each.step for each in list_checkpoints(self._link.run)}
                return self._verdict(saved | {step}, step)
        except ImpastoError as error:
            self._link.notice(f"Step {step} was not judged. {error.cause}")
        except Exception as error:
            traceback.print_exc()
            self._give_up(
                step, f"Judging failed with {type(error).__name__}: see {self._link.run.log}."
            )
        return None

    def judge_all(self, checkpoints: Sequence[Checkpoint]) -> events.Verdict:
        """Judge a run afterwards. The trainer must be as it was before the first step."""
        self._draw_before_training(is_trained=False)
        for checkpoint in checkpoints:
            if not self._has_drawn(checkpoint.step):
                self._load(checkpoint, strength=1)
                self._draw(checkpoint.step)
        verdict = self._verdict({each.step for each in checkpoints}, checkpoints[-1].step)
        best = best_of(checkpoints, verdict.best)
        if verdict.strength or best.metadata.method != "lora":
            return verdict
        for strength in _STRENGTHS:
            self._load(best, strength)
            if mended := at_strength(verdict, strength, self.look(best.step)):
                return mended
        return verdict

    def look(self, step: int) -> events.Judgement:
        """Measure the current weights, without saving probes or emitting a judgement."""
        columns = list(dict.fromkeys(self._columns.values()))
        pictures = dict(zip(columns, self._sampler.pictures(columns, _DRAWING), strict=True))
        return self._measure(step, self._described(lambda column: _shrunk(pictures[column])))

    def _has_drawn(self, step: int) -> bool:
        return all(_is_intact(self._file(step, column)) for column in self._columns.values())

    def _draw_before_training(self, is_trained: bool) -> bool:
        """Draw the base model's probes if missing. Return False if its weights are not at hand."""
        denoiser = self._trainer.denoiser
        if self._has_drawn(0):
            return True
        if not (is_trained or self._settings.adapter.start):
            self._draw(0)
        elif isinstance(denoiser, Denoiser) and isinstance(denoiser.adapter, Adapter):
            with denoiser.as_base_model():
                self._draw(0, reads_samples=False)
        return self._has_drawn(0)

    def _draw(self, step: int, reads_samples: bool = True) -> None:
        """Draw the missing probes. One that was already drawn as a sample is read from its file."""
        samples, wanted = self._link.state().samples if reads_samples else {}, []
        for column in dict.fromkeys(self._columns.values()):
            if _is_intact(self._file(step, column)):
                continue
            sample = samples.get((step, column.name))
            if sample and _is_intact(file := self._link.run.samples / sample.file):
                self._keep(step, column, _read(file))
            else:
                wanted.append(column)
        pictures = self._sampler.pictures(wanted, _DRAWING)
        for column, picture in zip(wanted, pictures, strict=True):
            self._keep(step, column, picture)

    def _verdict(self, saved: Collection[int], up_to: int) -> events.Verdict:
        """Measure what has been drawn and is not yet measured, and decide. It emits no verdict."""
        steps = sorted({step for step, _ in self._probe_files() if step <= up_to})
        new = [n for n in steps if n not in self._judgements and self._has_drawn(n)]
        for done, step in enumerate(new):
            self._link.progress("Judging", done, len(new))
            self._judgements[step] = self._measure(step, self._features(step))
            self._link.emit(self._judgements[step])
        verdict = decide(self.judgements, saved)
        verdict.by_colour_alone = self._model_folder is None
        return verdict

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
    def _describe(self) -> Describer:
        return Describer(self._model_folder)

    @cached_property
    def _measure(self) -> Measurer:
        examples: dict[str, Example] = {}
        for example in self._data.own:
            examples.setdefault(example.digest, example)
        photos = []
        for example in list(examples.values())[:_MOST_PHOTOS]:
            self._link.progress("Judging")
            # Pass the photos through the VAE, or its blur would dominate the comparison.
            latent = self._latents.get(example, mirrored=False)["latent"]
            photos.append(self._describe(_shrunk(self._sampler.picture_of(latent))))
        return Measurer(photos, self._features(0), self._settings.train.purpose == "style")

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

    def _keep(self, step: int, column: Column, picture: Image.Image) -> None:
        content = io.BytesIO()
        _shrunk(picture).save(content, "PNG")
        self._link.folder_to_save_in()
        write_atomically(self._file(step, column), content.getvalue())

    def _probe_files(self) -> list[tuple[int, Path]]:
        files = self._link.run.judging.glob("step-*.png")
        return [(int(m[1]), file) for file in files if (m := re.match(r"step-(\d+)-", file.name))]

    def _give_up(self, step: int, why: str) -> None:
        self.is_active = False
        self._withdraw_verdict(step)
        self._link.notice(f"{why} The run goes on unjudged, and can be judged afterwards.")

    def _withdraw_verdict(self, step: int) -> None:
        # A verdict on earlier steps must not choose the best of a run that goes on unjudged.
        if self._link.state().verdict:
            self._link.emit(cannot_tell(step, "its later steps have not been judged"))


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
