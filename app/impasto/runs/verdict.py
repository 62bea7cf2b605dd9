"""Decides from the judged checkpoints which is the best, and what to do next.

`benchmarks/quality.py` checks these thresholds against an exact judge.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace

from impasto.runs.events import Judgement, Verdict
from impasto_system.text import counted

_FOLLOWS = 0.75
# With fewer scene pictures, a miss may be due to the seed, so prompt adherence is not judged.
_SCENES_TO_TELL = 3
_PICTURES_TO_PREFER = 4
_COPIES = 0.5
_LEAKS = 0.5
# Likeness is 0 before training, and 1 when samples are as like the photos as those are each other.
_FAINT, _HALF_WAY, _THE_GOAL = 0.3, 0.5, 1.0
# A smaller change in likeness is not worth more steps or another checkpoint, even if significant.
_LEAST_CHANGE = 0.05
_NOISE_CHECKPOINTS = 5
_LULL = 3


def decide(judgements: Sequence[Judgement], saved: Collection[int]) -> Verdict:
    """Give the verdict on judgements from step 0 on. Only a step in `saved` can be the best."""
    history = _History(judgements)
    verdict = _decided(history, saved)
    best = next(each for each in judgements if each.step == verdict.best)
    is_usable = history.is_sound(best) and not _is_copying(best)
    return replace(verdict, strength=1 if is_usable else None)


def at_strength(verdict: Verdict, strength: float, judged: Judgement) -> Verdict | None:
    """Suggest this lower LoRA strength, or return None if the best checkpoint is no good at it."""
    if _is_copying(judged) or not _follows(judged) or judged.likeness < _HALF_WAY:
        return None
    sentence = f"{verdict.sentence} Step {verdict.best:,} does better at strength {strength:g}."
    return replace(verdict, strength=strength, sentence=sentence)


def best_step(verdict: Verdict | None, latest: int) -> int:
    """Return the latest step, unless the run was past its best when it was judged."""
    return verdict.best if verdict and verdict.best < verdict.step else latest


def has_stopped_improving(judgements: Sequence[Judgement], verdict: Verdict) -> bool:
    """Tell whether the last few verdicts all say to stop. One is too few: learning is uneven."""
    steps = {each.step for each in judgements}
    earlier = (decide(judgements[:-back], steps) for back in range(1, _LULL))
    return len(judgements) > _LULL and all(
        each.verdict in ("good", "overtrained") for each in (verdict, *earlier)
    )


def judged_since_the_top(judgements: Sequence[Judgement]) -> int:
    """Count the judgements after the one with the highest likeness."""
    history = _History(judgements)
    sound = filter(history.is_sound, judgements)
    top = max(sound, key=lambda each: each.likeness, default=judgements[0])
    return sum(each.step > top.step for each in judgements)


class _History:
    def __init__(self, judgements: Sequence[Judgement]) -> None:
        self._all, self.trained, self.last = judgements, judgements[1:], judgements[-1]
        # Each picture keeps its seed, so the spread of the pictures' changes estimates the noise.
        variances = [
            statistics.variance(b - a for a, b in zip(early.gains, late.gains, strict=True))
            for early, late in itertools.pairwise(judgements[-_NOISE_CHECKPOINTS:])
            if len(late.gains) > 1
        ]
        # The standard error of a change in likeness.
        self.noise = math.sqrt(statistics.fmean(variances or [0]) / len(self.last.gains))
        self.margin = max(_LEAST_CHANGE, self.noise)

    def is_sound(self, judged: Judgement) -> bool:
        """Tell whether a checkpoint follows prompts, and is not clearly worse than step 0."""
        return _follows(judged) and judged.likeness > -max(_FAINT, 2 * self.noise)

    def rise(self, share: float) -> float:
        """Return the likeness gained over the last `share` of the steps, by linear regression."""
        late = [each for each in self._all if each.step >= (1 - share) * self.last.step]
        if len(late := max(late, list(self._all[-3:]), key=len)) < 3:
            return 0
        line = statistics.linear_regression([e.step for e in late], [e.likeness for e in late])
        return line.slope * (self.last.step - late[0].step)

    def is_learning(self) -> bool:
        likeness = self.last.likeness
        return (
            likeness + self.noise < _FAINT
            or (likeness < _HALF_WAY and self.rise(1) > self.margin)
            or self.rise(0.4) > 1.5 * self.margin
        )


def _decided(history: _History, saved: Collection[int]) -> Verdict:
    last = history.last
    if not last.step or len(last.gains) < 2:
        return cannot_tell(last.step, "too few pictures have been judged")
    choices = [each for each in history.trained if each.step in saved]
    sound = [each for each in choices if history.is_sound(each)]
    if not history.is_sound(last):
        return _burnt(last, sound, choices)
    top = max(sound, key=lambda each: each.likeness, default=last)
    as_good = [each for each in sound if top.likeness - each.likeness <= history.margin] or [last]
    # With few pictures, the highest of many scores is likely to be high by chance.
    has_few = len(last.gains) < _PICTURES_TO_PREFER
    if top.likeness >= _HALF_WAY and top.likeness - last.likeness > 2 * history.margin:
        if has_few:
            return cannot_tell(last.step, "it may have become less like your photos")
        return _use(last, top, "It has become less like your photos:")
    if _is_copying(last) and last.likeness > history.margin:
        return _copies(last, as_good[0])
    if last.following is not None and last.following < _FOLLOWS:
        return cannot_tell(last.step, "a picture no longer shows what its prompt asks for")
    if history.is_learning():
        return _train_on(history)
    if len(history.trained) < 2:
        return cannot_tell(last.step, "one checkpoint does not show whether it is still improving")
    if last.likeness < 2 * history.noise:
        return cannot_tell(last.step, "the changes are within the noise of these few pictures")
    return _good(last, as_good[0], last if has_few else as_good[-1])


def _is_copying(judged: Judgement) -> bool:
    return judged.copying >= _COPIES


def _follows(judged: Judgement) -> bool:
    return judged.scenes < _SCENES_TO_TELL or (judged.following or 0) >= _FOLLOWS


def _burnt(last: Judgement, sound: Sequence[Judgement], choices: Sequence[Judgement]) -> Verdict:
    harm = "Its pictures have broken down" if _follows(last) else "It no longer follows prompts"
    if sound:
        return _use(last, max(sound, key=lambda each: each.likeness), f"{harm}:")
    least_harmed = max(choices or [last], key=lambda each: (each.following or 0, each.likeness))
    sentence = f"{harm}, at every checkpoint: start again with a lower learning rate."
    return Verdict(
        step=last.step,
        verdict="overtrained",
        best=least_harmed.step,
        sentence=sentence,
        action="lower_rate",
    )


def _use(last: Judgement, best: Judgement, lead_in: str) -> Verdict:
    sentence = f"{lead_in} use step {best.step:,}."
    return Verdict(
        step=last.step, verdict="overtrained", best=best.step, sentence=sentence, action="export"
    )


def _copies(last: Judgement, first_as_good: Judgement) -> Verdict:
    if _is_copying(first_as_good):
        return _use(last, first_as_good, "It copies your photos, so add more of them, or")
    return _use(last, first_as_good, "It has begun to copy your photos:")


def _train_on(history: _History) -> Verdict:
    last = history.last
    pace = max(history.rise(0.5) / 0.5, 1e-9)
    more = last.step * min(1, max(0.25, (_THE_GOAL - last.likeness) / pace))
    unit = 10 ** max(0, min(2, len(str(int(more))) - 1))
    steps = unit * math.ceil(more / unit)
    is_rising = history.rise(0.5) > _LEAST_CHANGE
    state = "Still improving" if is_rising else "Not like your photos yet"
    return Verdict(
        step=last.step,
        verdict="undertrained",
        best=last.step,
        sentence=f"{state}: train {counted(steps, 'more step')}.",
        action="train_longer",
        more_steps=steps,
    )


def _good(last: Judgement, first: Judgement, best: Judgement) -> Verdict:
    sentence, leaks = f"Good from step {first.step:,} on", (last.leak or 0) >= _LEAKS
    if leaks:
        sentence += ", but everyone now looks like your subject: turn on 'Keep others unchanged'"
    return Verdict(
        step=last.step,
        verdict="good",
        best=best.step,
        sentence=f"{sentence}.",
        action="keep_others" if leaks else "export",
    )


def cannot_tell(step: int, why: str) -> Verdict:
    sentence = f"Cannot tell whether it is good: {why}."
    return Verdict(step=step, verdict="unknown", best=step, sentence=sentence, action="judge")
