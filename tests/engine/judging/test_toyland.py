"""Short seeded runs on Toyland, whose pictures stock diffusers draws and the exact judge marks."""

import pytest

from benchmarks.toyland.trial import MODEL, Scorer, write_photos
from impasto.runs.state import read_state
from tests.support.rig import Rig

pytestmark = pytest.mark.slow
SUBJECT = 7


def train(folder, photos, steps, rate, *more):
    settings = [
        *("data.resolution=64", "data.trigger=ohwx", "adapter.rank=16", "adapter.alpha=16"),
        *(f"train.steps={steps}", f"train.learning_rate={rate}", "train.batch_size=1"),
        *(f"sample.every={steps // 2}", "sample.steps=6", "judge.rounds=3"),
        *("validation.pictures=auto", *more),
    ]
    pictures = write_photos(folder / "photos", SUBJECT, photos)
    return Rig(folder / "run", MODEL, pictures, settings).train().run


def test_three_photos_are_learned_leaked_and_copied(tmp_path):
    run = train(tmp_path, 3, 500, 1e-3, "judge.model=facebook/dinov2-small")
    state, truth = read_state(run), Scorer()(run.adapter("tiny"), SUBJECT)
    assert min(truth.likeness, truth.leak) > 0.6
    assert truth.following > 0.9
    last = state.judgements[500]
    assert min(last.likeness, last.leak, last.copying) > 0.5
    assert last.following == 1
    assert (state.verdict.verdict, " cop" in state.verdict.sentence) == ("overtrained", True)


@pytest.mark.parametrize(("rate", "verdict"), [(1e-5, "undertrained"), (3e-2, "overtrained")])
def test_a_rate_that_is_far_off_is_told_by_colours_alone(tmp_path, rate, verdict):
    said = read_state(train(tmp_path, 8, 40, rate)).verdict
    assert (said.verdict, said.by_colour_alone) == (verdict, True)
