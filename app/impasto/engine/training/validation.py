"""Measures the validation loss by noise band, and adapts the noise mix to it."""

import math

from impasto.engine.link import RunLink
from impasto.engine.training.batches import Batches
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.trainer import Diverged, Trainer
from impasto.runs import events
from impasto.runs.noise_mix import BANDS


def validate(
    trainer: Trainer, batches: Batches, link: RunLink, step: int, reports: bool
) -> float | None:
    """Measure the loss, and review the noise mix if that is due.

    With `reports`, record the loss, and return it if it is finite.
    """
    losses, sums = [], [0.0] * len(BANDS)
    for expert in range(expert_count(trainer.family)):
        with trainer.eval_weights(expert):
            for band, batch in batches.validation(expert):
                link.progress("Validating")
                losses.append(trainer.evaluate(batch).item())
                sums[band] += losses[-1]
    loss = sum(sums)
    means = (each / (high - low) for each, (low, high) in zip(sums, BANDS, strict=True))
    bands = tuple(means) if batches.has_bands and math.isfinite(loss) else ()
    if trainer.family.settings.noise.mix == "adaptive":
        batches.noise_mix = batches.noise_mix.after_validation(step, bands)
    if not reports:
        return None
    link.emit(events.Validation(step=step, loss=loss, bands=bands))
    if math.isfinite(loss):
        return loss
    # One picture can overflow in fp16 while the weights are sound.
    if not any(map(math.isfinite, losses)):
        raise Diverged(f"The validation loss at step {step} is not finite")
    link.notice(f"The validation loss at step {step} is not finite for some pictures.")
    return None
