"""The form and the runs of a release without projects are the default project."""

import pytest

from impasto.gui.state.workspace import Workspace
from impasto.projects.creating import create_project
from impasto.projects.project import Project, runs_of
from impasto.runs.folder import RunFolder
from impasto.runs.starting.resuming import resumed
from impasto_system.progress import SILENT


@pytest.fixture
def workspace(stored):
    workspace = Workspace()
    yield workspace
    workspace.release()


def test_they_open_as_they_are_and_can_be_saved_as_a_project(stored, workspace, tmp_path):
    form, runs = workspace.work.train, runs_of(None)
    assert (workspace.project, workspace.runs_folder, runs) == (
        None,
        stored,
        [RunFolder(stored / "run")],
    )
    assert (form.values, form.folders[0].path) == (
        {"train.learning_rate": "0,0002"},
        str(stored / "pictures"),
    )
    before = resumed(runs[0], {}, SILENT)

    create_project(Project(tmp_path / "Sunsets"), workspace.work, copies_pictures=True, runs=runs)
    project = Project((tmp_path / "Sunsets").rename(tmp_path / "Moved"))
    (stored / "pictures").rename(stored / "gone")
    project.remember()
    after = resumed(*runs_of(project), {}, SILENT)
    assert project.read().train.values == form.values
    assert after.data.fingerprint == before.data.fingerprint
    assert after.settings.model_dump(exclude={"data"}) == before.settings.model_dump(
        exclude={"data"}
    )
