"""Builds a slider's batches, whose rows also hold what each of its two ends needs."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from impasto.engine.encoding.texts import Prompt
from impasto.engine.training.batches import Batches, ValidationDraw
from impasto.engine.training.loss import Batch
from impasto.engine.training.row_draws import RowDraw
from impasto.engine.training.slider import LESS, MORE
from impasto.runs.events import RowLoss


class SliderBatches(Batches):
    """A pair's second picture is built from the same draw, and so has the same noise."""

    def row_losses(self, step: int, losses: list[list[list[float]]]) -> Iterator[RowLoss]:
        """Name the losses of pairs alone. A loss between prompts says nothing of a picture."""
        return iter(()) if self._settings.slider.has_prompts else super().row_losses(step, losses)

    def _training_row(self, draw: RowDraw, is_small: bool) -> Batch:
        less = draw.example.less_side
        other = super()._training_row(draw._replace(example=less), is_small) if less else None
        return self._with_ends(super()._training_row(draw, is_small), other)

    def _validation_row(self, draw: ValidationDraw, text_length: int | None) -> Batch:
        less = draw.example.less_side
        other = super()._validation_row(draw._replace(example=less), text_length) if less else None
        return self._with_ends(super()._validation_row(draw, text_length), other)

    def _with_ends(self, row: Batch, less: Batch | None) -> Batch:
        ends, slider = {"strength": torch.ones(())}, self._settings.slider
        if less:
            ends |= {LESS + name: less.pack()[name] for name in ("noisy", "target")}
        else:
            for prefix, prompt in ((LESS, slider.less), (MORE, slider.more)):
                entry = self._inputs.texts.get(Prompt(prompt), None)
                ends |= {prefix + name: tensor for name, tensor in entry.items()}
        return replace(row, inputs=row.inputs | ends)
