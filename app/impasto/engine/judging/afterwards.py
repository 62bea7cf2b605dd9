"""Judges all of a run's checkpoints, and looks for a strength that mends a flawed best one."""

from collections.abc import Sequence
from dataclasses import dataclass

from impasto.engine.judging.judge import Judge
from impasto.engine.training.trainer import Trainer
from impasto.models.tensors import Arrays
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.events import Verdict
from impasto.runs.outputs.choosing import best_of
from impasto.runs.verdict import at_strength

_STRENGTHS = 0.8, 0.6


def judge_checkpoints(judge: Judge, trainer: Trainer, checkpoints: Sequence[Checkpoint]) -> Verdict:
    """Judge them all, with a `trainer` that is as it was before the first step."""
    judge.draw_before_training(is_trained=False)
    for each in checkpoints:
        if not judge.has_drawn(each.step):
            is_full = each.metadata.method == "full"
            trainer.restore(each if is_full else _Exported(each.path, each.metadata))
            judge.draw(each.step)
    verdict = judge.verdict({each.step for each in checkpoints}, checkpoints[-1].step)
    best = best_of(checkpoints, verdict.best)
    if verdict.strength or best.metadata.method != "lora":
        return verdict
    for strength in _STRENGTHS:
        trainer.restore(_Exported(best.path, best.metadata, strength))
        if mended := at_strength(verdict, strength, judge.look(best.step)):
            return mended
    return verdict


@dataclass(frozen=True)
class _Exported(Checkpoint):
    """An adapter as it would be exported. An optimizer's state would bring its average along."""

    strength: float = 1

    def weights(self) -> Arrays:
        weights = super().weights()
        return {n: w * self.strength if n.endswith(".up") else w for n, w in weights.items()}

    def optimizer(self) -> None:
        return None
