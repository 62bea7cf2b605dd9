import json
import math

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.resolve import resolve
from impasto.runs import events
from impasto.runs.picture_losses import picture_losses
from impasto.runs.starting.provenance import read_pictures, write_pictures
from impasto_system.errors import Refused
from tests.support.losses import log, log_step, record_losses


@pytest.fixture
def settings(tmp_path):
    paint_sunsets(tmp_path / "data", 12, ((64, 64),))
    model = write_random_model(family_spec("ddpm"), "tiny", tmp_path / "tiny").path
    data = {"folders": [str(tmp_path / "data")], "resolution": 32}
    return resolve({"model": {"source": str(model)}, "data": data}).settings


@pytest.fixture
def names(settings):
    return sorted(file.name for file in settings.data.folders[0].path.glob("*.png"))


def test_the_noise_level_that_was_drawn_does_not_count(impasto, tmp_path, settings, names):
    unlucky, wrong = names[2], names[7]

    def timestep(name, rng):
        return rng.randrange(500 if name == unlucky else 1000)

    run = record_losses(tmp_path / "run", settings, {wrong: 1.5}, timestep)
    worst, *others = json.loads(impasto("losses", run.path, "--json").stdout)["pictures"]
    assert (worst["name"], worst["seen"]) == (wrong, 100)
    assert worst["loss"] == pytest.approx(1.5 ** (11 / 12), rel=0.05)
    assert [each["loss"] for each in others] == pytest.approx([0.97] * 11, abs=0.03)
    assert wrong in impasto("losses", "run").stdout.splitlines()[1]


def test_redone_steps_damage_and_a_former_caption_do_not_count(tmp_path, settings, names):
    run = record_losses(tmp_path / "run", settings, {names[0]: 3})
    mended, second, *others = read_pictures(run)
    write_pictures(run, [mended.model_copy(update={"caption": "new"}), second, *others])
    log(run, events.TrainingBegan(step=60, total=100, plan={}))
    key = events.picture_key(second.digest, second.caption)
    log_step(run, 61, [events.RowLoss(key, 900, loss) for loss in (math.nan, math.inf, -1)])
    found = {each.picture.name: (each.loss, each.seen) for each in picture_losses(run)}
    assert found == dict.fromkeys(names[1:], (pytest.approx(1, abs=0.02), 60))
    log(run, events.TrainingBegan(step=0, total=100, plan={}))
    with pytest.raises(Refused, match="recorded no picture's loss"):
        picture_losses(run)
