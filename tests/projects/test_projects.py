"""Projects are made, moved, copied and damaged."""

import json
import shutil
from pathlib import Path

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.projects.claims import claim_project
from impasto.projects.creating import create_project, named_project
from impasto.projects.editing import change_form
from impasto.projects.project import Project, find_project, recent_projects, runs_of
from impasto.projects.work import Work
from impasto.runs import history
from impasto.runs.batches import batch_of, mark_batch
from impasto.runs.folder import RunFolder
from impasto.runs.housekeeping import rename_run
from impasto.runs.starting.relinking import missing_paths, relink
from impasto.settings.form import FolderForm
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from impasto_system.errors import Refused
from impasto_system.progress import Cancelled, Silent
from tests.support.recorded_runs import record_run


@pytest.fixture
def work(tmp_path):
    """Pictures with a folder of masks beside them, and a model."""
    paint_sunsets(photos := tmp_path / "outside" / "2_cat", 4, ((64, 64),))
    shutil.copytree(photos, photos.with_name("masks"), ignore=shutil.ignore_patterns("*.txt"))
    model = write_random_model(family_spec("ddpm"), "tiny", tmp_path / "tiny").path
    work = Work()
    work.train.folders = [FolderForm(path=str(photos), options={"masks": "../masks"})]
    work.train.values = {"model.source": str(model), "data.resolution": "32"}
    return work


@pytest.fixture
def project(work, tmp_path):
    create_project(project := Project(tmp_path / "Cat"), work, copies_pictures=True)
    work = project.read()
    run = record_run(project.runs_folder / "first", work.train.overrides(), 2)
    work.bench.add(run.path)
    project.save(work)
    return project


def places(settings):
    (folder,) = settings.data.folders
    return folder.path, folder.masks


@pytest.mark.parametrize("take", [shutil.move, shutil.copytree])
def test_all_paths_within_follow_the_folder_and_those_outside_stay(project, tmp_path, take):
    (tmp_path / "drive").mkdir()
    other = Project(Path(take(project.folder, tmp_path / "drive" / "Kätzchen")))
    other.remember()
    (run,), work = runs_of(other), other.read()
    inside = other.folder / "pictures" / "2_cat", other.folder / "pictures" / "masks"
    assert places(build_settings(work.train.overrides())) == places(run.settings()) == inside
    assert work.train.get("model.source") == run.settings().model.source == str(tmp_path / "tiny")
    assert [entry.path for entry in work.bench.entries] == [other.runs_folder / "first"]
    assert (missing_paths(run), runs_of(None)) == ([], [])
    assert places(rename_run(run, "second").settings()) == inside


def test_a_relinked_run_still_moves_with_its_project(project, tmp_path):
    model = Path(shutil.move(tmp_path / "tiny", project.folder / "tiny"))
    relink(runs_of(project)[0], str(tmp_path / "tiny"), model)
    moved = project.folder.rename(tmp_path / "moved")
    settings = RunFolder(moved / "runs" / "first").settings()
    assert settings.model.source == str(moved / "tiny")
    assert places(settings)[0] == moved / "pictures" / "2_cat"


def test_a_run_that_is_taken_out_finds_its_pictures_in_the_project(project, tmp_path):
    run = RunFolder((project.runs_folder / "first").rename(tmp_path / "alone"))
    assert places(run.settings())[0] == project.folder / "pictures" / "2_cat"


def test_a_path_that_only_passes_through_the_project_does_not_depend_on_it(project, tmp_path):
    work = project.read()
    work.train.folders = [FolderForm(path=str(project.folder / ".." / "outside" / "2_cat"))]
    project.save(work)
    moved = Project(project.folder.rename(tmp_path / "moved"))
    assert moved.read().train.folders[0].path == str(tmp_path / "outside" / "2_cat")


def test_saving_as_copies_runs_and_batches_and_changes_no_original(work, tmp_path):
    layer = work.train.overrides()
    mark_batch(tmp_path / "a" / "sweep")
    runs = [record_run(tmp_path / name, layer, 2) for name in ("a/cat", "b/cat", "a/sweep/rank-2")]
    work.bench.add(runs[1].path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    create_project(project := Project(tmp_path / "Cat"), work, copies_pictures=True, runs=runs)
    assert before == {file: file.read_bytes() for file in before}
    assert set(runs_of(None)) == set(runs)
    moved = Project(project.folder.rename(tmp_path / "moved"))
    moved.remember()
    copies = runs_of(moved)
    found = {(run.path.name, batch_of(run)) for run in copies}
    assert found == {("cat", None), ("cat-2", None), ("rank-2", "sweep")}
    inside = moved.folder / "pictures" / "2_cat", moved.folder / "pictures" / "masks"
    assert {places(run.settings()) for run in copies} == {inside}
    assert moved.read().bench.entries[0].path == moved.runs_folder / "cat-2"
    with pytest.raises(Refused, match="Several runs are called cat"):
        history.find_run(Path("cat"))


def test_a_copy_that_is_cancelled_or_has_no_room_leaves_nothing(work, tmp_path, monkeypatch):
    class Impatient(Silent):
        def progress(self, stage, done=0, total=None):
            if total and done > total / 2:
                raise Cancelled

    with pytest.raises(Cancelled):
        create_project(Project(tmp_path / "Cat"), work, True, reporter=Impatient())
    monkeypatch.setattr("impasto_system.copying.free_bytes", lambda _: 10)
    with pytest.raises(Refused, match="That needs"):
        create_project(Project(tmp_path / "Cat"), work, True)
    assert not (tmp_path / "Cat").exists()
    assert recent_projects() == []


@pytest.mark.parametrize(
    ("name", "place", "key"),
    [
        (" ", ".", "name"),
        ("a/b", ".", "name"),
        ("Cat", ".", "name"),
        ("Dog", "outside/2_cat", "place"),
        ("Dog", "Cat/project.json", "place"),
    ],
)
def test_a_bad_name_or_place_names_its_field(project, work, tmp_path, name, place, key):
    with pytest.raises(BadSetting) as refusal:
        create_project(named_project(name, str(tmp_path / place)), work)
    assert refusal.value.key == key


def test_a_damaged_project_is_left_alone_and_can_be_made_again(project):
    project.file.write_text('{"format": 1, "train": [')
    with pytest.raises(Refused, match="is damaged"):
        project.read()
    with pytest.raises(Refused, match="is a project already"):
        create_project(project, Work())
    project.file.rename(project.file.with_suffix(".bad"))
    create_project(project, Work())
    assert missing_paths(*runs_of(project)) == []


def test_a_project_that_has_gone_is_not_made_again_by_saving(project, tmp_path):
    work = project.read()
    project.folder.rename(tmp_path / "moved")
    with pytest.raises(Refused, match="There is no project in"):
        project.save(work)
    assert not project.folder.exists()


def test_a_name_finds_only_one_project(project, tmp_path):
    assert find_project(Path("Cat")) == find_project(project.file) == project
    Project(shutil.copytree(project.folder, tmp_path / "copy" / "Cat")).remember()
    with pytest.raises(Refused, match="Several projects"):
        find_project(Path("Cat"))


def test_a_change_keeps_folder_options_and_replaces_its_alternative(work, tmp_path):
    form, photos = work.train, work.train.folders[0].path
    change_form(form, parse_assignments(["train.epochs=3", "sample.prompts=['a', 'b']"]))
    change_form(form, parse_assignments(["train.steps=9", f"data.folders={photos}"]))
    settings = build_settings(form.overrides())
    assert (settings.train.steps, settings.train.epochs) == (9, None)
    assert (settings.sample.prompts, places(settings)[1]) == (("a", "b"), Path("../masks"))
    with pytest.raises(BadSetting, match="There is no folder"):
        change_form(form, {"data": {"folders": [tmp_path / "typo"]}})


@pytest.mark.slow
def test_the_commands(impasto, work, tmp_path):
    def run(*arguments, **options):
        return json.loads(impasto("project", *arguments, "--json", cwd=tmp_path, **options).stdout)

    made = run("new", "Cat", "--data", "outside/2_cat", "--trigger", "ohwx", "--model", "tiny")
    assert made["settings"]["model.source"] == str(tmp_path / "tiny")
    photos = (tmp_path / "outside").rename(tmp_path / "elsewhere") / "2_cat"
    claim = claim_project(Project(tmp_path / "Cat"))
    assert "is open in" in run("set", "Cat", "--trigger", "x", status=2)["error"]["cause"]
    claim.release()
    changes = "--set", "adapter.rank=3", "--unset", "data.trigger"
    changed = run("set", "Cat", "--relink", "outside", "elsewhere", *changes)
    assert changed["data"] == [{"path": str(photos)}]
    assert (changed["settings"]["adapter.rank"], changed["settings"].get("data.trigger")) == (
        "3",
        None,
    )
    copy = run("save-as", "Dog", "--from", "Cat", "--copy-pictures")
    assert copy["data"] == [{"path": str(tmp_path / "Dog" / "pictures" / "2_cat")}]
    assert [each["name"] for each in run("forget", "Cat")["projects"]] == ["Dog"]
