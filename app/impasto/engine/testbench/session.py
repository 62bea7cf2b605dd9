"""Draws a bench's columns, and keeps the model loaded for the next ones."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from impasto.engine.device.oom import is_oom
from impasto.engine.device.replan import REPLANNED, Replanner
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.families import family_for
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import release_memory
from impasto.engine.process import DeviceStart, MeasuredDevice
from impasto.engine.sampling.decoder import Decoder
from impasto.engine.sampling.denoising import Request, SamplingOom, denoise
from impasto.engine.sampling.parameters import parameters_of
from impasto.engine.testbench.frozen import FrozenModel
from impasto.engine.training.build import load_trainer
from impasto.engine.training.trainer import Evaluator, Trainer
from impasto.models.folder import ModelFolder
from impasto.models.guidance import uses_cfg
from impasto.models.lookup import fetch_model
from impasto.planning.footprint import Workload
from impasto.planning.forecast import ExampleSize, describe_workload, with_stored_dtypes
from impasto.planning.plan import Plan
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.samples import write_sample
from impasto.runs.starting.provenance import check_weights, weights_of
from impasto.runs.testbench.grid import Cell, Column
from impasto.runs.testbench.variants import Variant, model_stamps, stamp_of
from impasto.settings.overrides import changed
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter


@dataclass
class _Loaded:
    evaluator: Evaluator
    decoder: Decoder
    plan: Plan
    # The fine-tune's or the embedding's checkpoint that it holds.
    restored: object = None


@dataclass
class _Order:
    """Columns that one loaded model can draw."""

    columns: Sequence[Column]
    settings: ResolvedSettings
    reporter: Reporter
    drawn: Callable[[Path], None]


class Session:
    def __init__(self, backend: str, gpu: int | None) -> None:
        self._backend, self._gpu = backend, gpu
        self._key: object = None
        self._started: tuple[ModelFolder, MeasuredDevice] | None = None
        self._loaded: _Loaded | None = None
        self._done = self._total = 0

    def draw(
        self, columns: Sequence[Column], reporter: Reporter, drawn: Callable[[Path], None]
    ) -> None:
        """Draw each cell into its file, and tell `drawn` of it."""

        def note(file: Path) -> None:
            self._done += 1
            drawn(file)

        self._done, self._total = 0, sum(len(column.cells) for column in columns)
        keys = [_model_key(column.variant) for column in columns]
        # The model that is loaded goes first.
        for key in sorted(dict.fromkeys(keys), key=lambda key: key != self._key):
            if key != self._key:
                self.unload()
                self._key, self._started = key, None
            own = list(itertools.compress(columns, (each == key for each in keys)))
            try:
                self._fill(_Order(own, _settings_of(own[0].variant), reporter, note))
            except SamplingOom as error:
                raise ImpastoError(error.cause, "Lower the width and the height.") from None

    def unload(self) -> None:
        if self._loaded:
            device, self._loaded = self._loaded.evaluator.denoiser.runner.device, None
            release_memory(device)

    def _fill(self, order: _Order) -> None:
        model, measured = self._started = self._started or self._start(order)
        workload = with_stored_dtypes(_workload(order), model)
        if self._loaded and measured.budget.fits(workload, self._loaded.plan):
            try:
                return self._draw_with_loaded(order, self._loaded)
            except RuntimeError as error:
                if not is_oom(error):
                    raise

        def load_and_draw(plan: Plan, device: torch.device) -> None:
            family = family_for(model, order.settings)
            inputs = _encode(family, plan, device, order)
            self._loaded = _load(family, plan, device, order)
            try:
                self._draw_columns(order, self._loaded, inputs)
            except REPLANNED:
                self._loaded = None
                raise

        # Planning may start a probe, which needs the card empty, and whose results are cached.
        self.unload()
        budget, capabilities, hardware = measured
        planner = Replanner(budget, capabilities, hardware, order.settings, order.reporter, model)
        return planner.run(load_and_draw, workload)

    def _start(self, order: _Order) -> tuple[ModelFolder, MeasuredDevice]:
        settings, spec = order.settings, order.columns[0].variant.spec
        start = DeviceStart(self._backend, self._gpu, spec, settings, _workload(order))
        with contextlib.closing(start):
            model = fetch_model(settings.model.source, order.reporter, settings.model)
            start.provide(model, order.reporter)
            return model, start.finish(order.reporter)

    def _draw_with_loaded(self, order: _Order, loaded: _Loaded) -> None:
        family, device = loaded.evaluator.family, loaded.evaluator.denoiser.runner.device
        family.settings = order.settings
        # A new prompt's encoders pass through a block at a time, so they fit beside the denoiser.
        inputs = _encode(family, replace(loaded.plan, stream_text=True), device, order)
        self._draw_columns(order, loaded, inputs)

    def _draw_columns(self, order: _Order, loaded: _Loaded, inputs: Inputs) -> None:
        is_distilled = loaded.evaluator.family.has_distilled_guidance
        asked = (cell for column in order.columns for cell in column.cells if cell.negative)
        if not all(uses_cfg(cell.guidance, is_distilled) for cell in asked):
            why = "takes none" if is_distilled else "needs a CFG above 1 for one"
            order.reporter.notice(f"The negative prompt was not used: this model {why}.")
        for column in order.columns:
            # After an OOM, some are there already.
            if cells := [cell for cell in column.cells if not cell.file.exists()]:
                _choose_weights(loaded, column.variant, order.reporter)
                self._draw_cells(order, loaded, inputs, column.variant, cells)

    def _draw_cells(
        self, order: _Order, loaded: _Loaded, inputs: Inputs, variant: Variant, cells: list[Cell]
    ) -> None:
        requests, before = [Request(**c.model_dump(exclude={"file"})) for c in cells], self._done

        def before_step(share_done: float) -> None:
            loaded.decoder.unload()
            percent = int(100 * (before + share_done * len(cells)) / self._total)
            order.reporter.progress("Drawing", percent, 100)

        with contextlib.ExitStack() as after:
            after.callback(loaded.decoder.unload)
            latents = denoise(loaded.evaluator, inputs, requests, before_step)
            after.enter_context(contextlib.closing(latents))
            for cell, request, latent in zip(cells, requests, latents, strict=True):
                adapter = variant.public_name, variant.strength, variant.blocks
                text = parameters_of(inputs.family, request, *adapter)
                frames, fps = loaded.decoder.frames(latent), variant.settings.data.fps
                write_sample(cell.file.parent, cell.file.stem, frames, fps, text)
                order.drawn(cell.file)


def _model_key(variant: Variant) -> str:
    """Describe all that decides how a model is loaded. Variants that agree on it share one."""
    settings = variant.settings
    train = settings.train
    own = variant.adapts_text if variant.is_adapter else (train.method, variant.run)
    shared = settings.model, settings.memory, settings.device, train.precision, train.revision
    return repr((own, *shared, settings.sample.speed_lora, model_stamps(settings)))


def _settings_of(variant: Variant) -> ResolvedSettings:
    # Graphs and compiled code would have to be made anew for each adapter.
    plain = {"memory": {"graph": False, "compile": False}}
    # Any rate above 0 has the text encoders run in the denoiser's pass.
    rate = {"text_learning_rate": int(variant.adapts_text)} if variant.is_adapter else {}
    return changed(variant.settings, plain | {"train": rate})


def _workload(order: _Order) -> Workload:
    spec, sample = order.columns[0].variant.spec, order.settings.sample
    largest = max(math.prod(cell.size) for column in order.columns for cell in column.cells)
    pixels, frames = ExampleSize.of(spec, largest, sample.frames, len(sample.pictures))
    one_picture = replace(describe_workload(spec, order.settings), pixels=pixels, frames=frames)
    return replace(one_picture, batch_size=1, batches=1, shards=1, split=1, replicas=1)


def _encode(family: Family, plan: Plan, device: torch.device, order: _Order) -> Inputs:
    cells = [cell for column in order.columns for cell in column.cells]
    texts = [cell.prompt for cell in cells] + [cell.negative for cell in cells if cell.negative]
    inputs = Inputs(family, plan, device, order.columns[0].variant.triggers)
    inputs.encode(texts, None, order.reporter)
    return inputs


def _load(family: Family, plan: Plan, device: torch.device, order: _Order) -> _Loaded:
    first = order.columns[0].variant
    evaluator: Evaluator
    if first.is_adapter:
        evaluator = FrozenModel(family, plan, device, order.reporter)
    else:
        evaluator = load_trainer(
            family, plan, device, order.reporter, first.triggers, is_new=False, only_draws=True
        )
    return _Loaded(evaluator, Decoder(family, plan, evaluator.denoiser.runner), plan)


def _choose_weights(loaded: _Loaded, variant: Variant, reporter: Reporter) -> None:
    evaluator, wanted = loaded.evaluator, (variant.file, stamp_of(variant.file))
    checkpoint = find_checkpoint(RunFolder(variant.run), str(variant.step)) if variant.run else None
    if checkpoint and (digests := checkpoint.metadata.base_weights):
        check_weights(digests, weights_of(evaluator.family.model, variant.settings))
    if isinstance(evaluator, FrozenModel):
        evaluator.wear(checkpoint or variant.file, variant.strength, reporter, variant.blocks)
    elif isinstance(evaluator, Trainer) and checkpoint and loaded.restored != wanted:
        loaded.restored = None
        evaluator.restore(checkpoint)
        loaded.restored = wanted
