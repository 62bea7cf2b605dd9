import sys
from pathlib import Path

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.resolve import resolve
from impasto.runs.folder import RunFolder
from impasto.runs.starting.resuming import read_choices
from impasto.runs.starting.start import start_training, terminal_run
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import parse_assignments
from impasto_installers.engines import Engine
from impasto_system.errors import ImpastoError


@pytest.fixture
def start(tmp_path, monkeypatch):
    """As far as the engine, whose Python is gone. Every path is relative."""
    monkeypatch.chdir(tmp_path)
    paint_sunsets(Path("pictures"), 2, ((64, 64),))
    engine = Engine(tmp_path / "python", "cpu", None, "cpu", "CPU")

    def begin(family, *assignments):
        write_random_model(family_spec(family), "full", Path("model"))
        run = RunFolder.at(Path("run"))
        layer = parse_assignments(["model.source=model", "data.folders=pictures", *assignments])
        with pytest.raises(ImpastoError, match=r"Could not start .*python.* `impasto setup`"):
            start_training(run, layer, find_engine=lambda *_: engine)
        return run

    return begin


@pytest.mark.parametrize(
    ("family", "assignments"),
    [
        ("sd15", ["train.optimizer=lion"]),
        ("sd15", ["train.method=full"]),
        (
            "wan/ti2v-5b",
            ["model.image_to_video=yes", "sample.picture=pictures/sunset-00000.png"],
        ),
    ],
)
def test_a_duplicate_has_the_settings_of_its_run(start, monkeypatch, family, assignments):
    run = start(family, "save.name=cat", *assignments)
    monkeypatch.chdir(run.path)
    assert resolve(SettingsForm.of(read_choices(run)).overrides()).settings == run.settings()


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("here", ["Impasto", "Impasto/_internal", "pictures"])
def test_runs_are_kept_out_of_a_bundles_folder(tmp_path, home, monkeypatch, is_frozen, here):
    (tmp_path / here).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / here)
    monkeypatch.setattr(sys, "frozen", is_frozen, raising=False)
    monkeypatch.setattr(sys, "_MEIPASS", str(tmp_path / "Impasto/_internal"), raising=False)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "Impasto/impasto-cli.exe"))
    parent = home if is_frozen and here != "pictures" else tmp_path / here
    assert terminal_run(None, "cat").path == parent / "runs" / "cat"
