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


def judge_checkpoints(judge: Judge, training: Trainer, saves: Sequence[Checkpoint]) -> Verdict:
    """`training` is as it was before the first step."""
    judge.draw_before_training(is_trained=False)
    for saved in saves:
        if not judge.has_drawn(saved.step):
            training.restore(
                saved if saved.about.method == "full" else _Result(saved.path, saved.about)
            )
            judge.draw(saved.step)
    verdict = judge.verdict({saved.step for saved in saves}, saves[-1].step)
    best = best_of(saves, verdict.best)
    for strength in _STRENGTHS if not verdict.strength and best.about.method == "lora" else ():
        training.restore(_Result(best.path, best.about, strength))
        if mended := at_strength(verdict, strength, judge.look(best.step)):
            return mended
    return verdict


@dataclass(frozen=True)
class _Result(Checkpoint):
    """An adapter as it would be exported. An optimizer's state would bring its average along."""

    strength: float = 1

    def weights(self) -> Arrays:
        weights = super().weights()
        return {n: w * self.strength if n.endswith(".up") else w for n, w in weights.items()}

    def optimizer(self) -> None:
        return None
