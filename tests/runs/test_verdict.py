"""What a series of judgements adds up to."""

import pytest

from impasto.runs import events
from impasto.runs.state import RunState
from impasto.runs.verdict import decide, has_stopped_improving, judged_since_the_top

RISEN = [0.3, 0.6, 0.8, 0.9, 0.9, 0.91, 0.9, 0.9, 0.89, 0.9]


def series(likeness, spread=0.02, pictures=12, **measures):
    """Judgements every 100 steps from 0. A measure is a list, or one value for all."""
    measures = {"following": 1, "copying": 0, "leak": 0, "scenes": pictures // 2} | measures
    found = [events.Judgement(step=0, gains=(0,) * pictures, **_at(measures, 0))]
    for index, value in enumerate(likeness):
        gains = tuple(value + spread * (-1) ** (index + n) for n in range(pictures))
        found.append(events.Judgement(step=100 * (index + 1), gains=gains, **_at(measures, index)))
    return found


def _at(measures, index):
    return {k: v[index] if isinstance(v, list) else v for k, v in measures.items()}


def said(judgements, saved=range(100, 2000, 100)):
    verdict = decide(judgements, saved)
    return verdict.verdict, verdict.best, verdict.sentence


@pytest.mark.parametrize(
    ("judgements", "expected"),
    [
        (series(RISEN), ("good", 1000, "Good from step 400 on.")),
        (
            series([0.06 * n for n in range(1, 11)]),
            ("undertrained", 1000, "Still improving: train 700 more steps."),
        ),
        (
            series([0.0] * 10),
            ("undertrained", 1000, "Not like your photos yet: train 1,000 more steps."),
        ),
        (
            series(RISEN, following=[1] * 7 + [0.5] * 3),
            ("overtrained", 600, "It no longer follows prompts: use step 600."),
        ),
        (
            series([*RISEN[:6], 0.8, 0.7, 0.6, 0.5]),
            ("overtrained", 600, "It has become less like your photos: use step 600."),
        ),
        (
            series(RISEN, copying=[0] * 6 + [1] * 4),
            ("overtrained", 400, "It has begun to copy your photos: use step 400."),
        ),
    ],
)
def test_each_course_has_its_verdict(judgements, expected):
    assert said(judgements) == expected


@pytest.mark.parametrize("burnt", [series(RISEN, following=0.3), series([-2.0] * 10)])
def test_a_run_that_burnt_at_once_needs_a_lower_rate(burnt):
    verdict = decide(burnt, range(2000))
    assert (verdict.verdict, verdict.action) == ("overtrained", "lower_rate")


def test_a_good_run_that_leaks_says_so():
    verdict = decide(series(RISEN, leak=0.9), range(2000))
    assert (verdict.verdict, verdict.action) == ("good", "keep_others")
    assert "'Keep others unchanged'" in verdict.sentence


@pytest.mark.parametrize(
    "unclear",
    [
        series([0.5, 0.9, 0.3, 0.6], spread=0.5, pictures=2),
        series([0.9]),
        series([*RISEN[:8], 0.6], pictures=2),
        series(RISEN, pictures=2, following=[1] * 9 + [0]),
    ],
)
def test_within_the_noise_the_last_step_is_the_best(unclear):
    assert said(unclear)[:2] == ("unknown", unclear[-1].step)


def test_a_checkpoint_that_is_gone_is_never_the_best():
    assert said(series(RISEN, following=[1] * 7 + [0.5] * 3), {300, 1000})[1] == 300


def test_a_lull_has_to_last_to_end_a_run():
    judgements = series(RISEN)
    ends = [
        has_stopped_improving(judgements[:n], decide(judgements[:n], range(2000)))
        for n in range(2, 12)
    ]
    assert ends == [False] * 7 + [True] * 3
    assert judged_since_the_top(judgements) == 4


@pytest.mark.parametrize(("best", "expected"), [(100, 100), (200, 250)])
def test_later_steps_are_best_unless_the_run_was_past_its_best(best, expected):
    state = RunState(saved_step=250)
    state.apply(events.Verdict(step=200, verdict="good", best=best, sentence="", action="export"))
    assert state.best_step == expected


def test_a_chance_peak_in_a_run_that_learned_nothing_is_not_its_best():
    assert said(series([0, 0.2, 0.02, 0.03, 0.04]))[:2] == ("undertrained", 500)
