import pytest

from impasto.gui.state.preferences import load_preferences
from impasto.gui.state.workspace import Workspace
from impasto.projects.creating import create_project
from impasto.projects.project import Project
from impasto.projects.work import Work
from impasto_system.errors import Refused


@pytest.fixture
def cat(tmp_path):
    create_project(project := Project(tmp_path / "Cat"), Work())
    return project


def test_two_windows_save_a_project_each_and_only_the_first_the_preferences(cat, tmp_path):
    create_project(dog := Project(tmp_path / "Dog"), Work())
    (first := Workspace()).open(cat)
    first.saver()()
    second = Workspace()
    assert (first.is_second, second.is_second, second.project) == (False, True, None)
    with pytest.raises(Refused, match="Cat is open in another window"):
        second.open(cat)
    second.open(dog)
    for workspace, word in ((first, "cat"), (second, "dog")):
        workspace.work.train.set("data.trigger", word)
        workspace.saver()()
    assert [each.read().train.get("data.trigger") for each in (cat, dog)] == ["cat", "dog"]
    assert (load_preferences()[0].project, load_preferences()[0].draft.values) == (cat.folder, {})
    first.open(None)
    second.open(cat)


@pytest.mark.parametrize("content", ["{", '{"format": 99}', '{"name": "another program"}'])
def test_a_project_that_cannot_be_read_is_reported_and_never_written(cat, content):
    (yesterday := Workspace()).open(cat)
    yesterday.saver()()
    yesterday.release()
    cat.file.write_text(content)
    today = Workspace()
    today.work.train.set("data.trigger", "ohwx")
    today.saver()()
    assert (today.project, today.failure[0], cat.file.read_text()) == (None, cat, content)
    assert str(cat.file) in today.failure[1].cause
