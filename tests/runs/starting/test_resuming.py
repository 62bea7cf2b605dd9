"""The second day: a run is resumed, moved, made longer, or given other pictures."""

import json
import re
import shutil
import tomllib

import numpy as np
import pytest
from PIL import Image

from impasto.dataset.editing.picture_lists import set_split_choice
from impasto.dataset.synthetic import paint_sunsets
from impasto.engine.families import family_for
from impasto.engine.training.expert_schedule import expert_of_step
from impasto.engine.training.schedule import learning_rate
from impasto.models.folder import ModelFolder
from impasto.planning.resolve import resolve
from impasto.runs import events, history
from impasto.runs.checkpoints import keep, kept_steps, write_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.processes import launch, queue
from impasto.runs.processes.crash import explain_crash
from impasto.runs.starting.provenance import PicturesMissing, earlier_split, read_pictures
from impasto.runs.starting.relinking import Moved, missing_paths, relink, relink_with_neighbours
from impasto.runs.starting.resuming import read_choices
from impasto.runs.starting.start import start_training
from impasto.runs.state import read_state
from impasto.settings.overrides import merge, parse_assignments
from impasto.settings.schema import REVISION
from impasto_installers.engines import Engine
from impasto_system import files
from impasto_system.errors import Refused
from impasto_system.home import data_folder
from tests.support.recorded_runs import describe, lora


class Launched(Exception):
    """Stands in for the engine, and carries what it would have been told."""


@pytest.fixture
def start(monkeypatch, tmp_path):
    def spawn(run, command, argument, environ):
        raise Launched(argument.assignment)

    monkeypatch.setattr(launch, "_spawn", spawn)
    engine = Engine(tmp_path / "python", "cpu", None, "cpu", "CPU")

    def begin(run, layer=(), *assignments, **options):
        layer = merge(dict(layer), parse_assignments(assignments))
        with pytest.raises(Launched) as launched:
            start_training(run, layer, find_engine=lambda *_: engine, **options)
        return launched.value.args[0]

    return begin


@pytest.fixture
def resume(start, run):
    return lambda *assignments, **options: start(run, {}, *assignments, resume=True, **options)


@pytest.fixture
def layer(tmp_path, tiny_model):
    data = tmp_path / "old" / "cat"
    paint_sunsets(data, 20, ((64, 64),))
    (data / "reg").mkdir()
    for number in range(4):
        noise = np.random.default_rng(number).integers(0, 255, (64, 64, 3), "uint8")
        Image.fromarray(noise).save(data / "reg" / f"{number}.png")
    folders = [
        {"path": str(data), "trigger": "ohwx", "repeats": 3},
        {"path": str(data / "reg"), "regularisation": True},
    ]
    model = shutil.copytree(tiny_model("ddpm"), tmp_path / "old" / "model")
    return {"model": {"source": str(model)}, "data": {"folders": folders}, "train": {"steps": 100}}


def tell(run, *told):
    started = events.Started(task="train", pid=1, owner=None, backend="cpu", device="CPU")
    run.events.write_bytes(b"".join(map(events.encode, (started, *told))))


@pytest.fixture
def run(start, layer, tmp_path):
    """Paused at its last step."""
    run = RunFolder(tmp_path / "runs" / "cat")
    start(run, layer, "train.schedule=cosine")
    digests = resolve(layer).model.weight_digests()
    about = describe("ddpm", step=100, rank=8, alpha=8, pictures=18, base_weights=digests)
    write_checkpoint(run, about, lora(1), {"step": np.ones(1)})
    tell(run, events.CheckpointSaved(step=100, best_step=None), events.Ended(outcome="paused"))
    return run


def refused(run, attempt, match, kind=Refused):
    before = {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}
    with pytest.raises(kind, match=match):
        attempt()
    assert {file: file.read_bytes() for file in before} == before


def held_out(run):
    return {each.digest for each in read_pictures(run) if each.held_out}


def other_weights(model):
    (file,) = model.glob("unet/*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\x80\x3f")


@pytest.mark.parametrize("how", ["named", "replaced"])
def test_other_weights_are_refused(run, resume, tmp_path, how):
    model = tmp_path / "old" / "model"
    model = shutil.copytree(model, tmp_path / "other") if how == "named" else model
    other_weights(model)
    refused(run, lambda: resume(f"model.source={model}"), "not those that the run began with")


@pytest.mark.parametrize("change", ["train.purpose=style", "validation.pictures=5"])
def test_a_change_that_could_not_take_effect_is_refused(run, resume, change):
    refused(run, lambda: resume(change), f"{change.partition('=')[0]} cannot")


def test_added_changed_and_missing_pictures_are_counted_and_named(run, resume, tmp_path):
    data = tmp_path / "old" / "cat"
    (data / "sunset-00000.png").unlink()
    (data / "sunset-00001.txt").write_text("another caption")
    for ending in (".png", ".txt"):
        (data / f"sunset-00002{ending}").rename(data / f"renamed{ending}")
    Image.new("RGB", (64, 64), "teal").save(data / "new.png")
    assert resume().news == (
        "The run had 24 pictures and now has 24: 1 missing (sunset-00000.png); "
        "1 added (new.png); 1 changed (sunset-00001.png)."
    )
    assert resume().news is None


def test_losing_many_pictures_needs_consent(run, resume, tmp_path):
    for file in sorted((tmp_path / "old" / "cat").glob("*.png"))[:17]:
        file.unlink()
    refused(run, resume, "24 pictures and now has 7: 17 missing", PicturesMissing)
    assert "17 missing" in resume(allow_missing=True).news


def test_a_trained_picture_is_never_held_out(run, resume, tmp_path):
    data, first = tmp_path / "old" / "cat", held_out(run)
    assert len(first) == 2
    for number in range(30):
        noise = np.random.default_rng(100 + number).integers(0, 255, (8, 8, 3), "uint8")
        Image.fromarray(noise).resize((64, 64)).save(data / f"new{number}.png")
    resume()
    assert held_out(run) == first
    gone = next(each for each in read_pictures(run) if each.held_out)
    (data / gone.path).unlink()
    resume()
    assert held_out(run) == first - {gone.digest}


def test_only_a_new_number_releases_held_out_pictures(start, layer, tmp_path):
    data, run = tmp_path / "old" / "cat", RunFolder(tmp_path / "runs" / "chosen")
    names = [f"sunset-0000{number}.png" for number in range(4)]
    set_split_choice(data, names, "hold_out")
    start(run, layer, "validation.pictures=1")
    about = describe("ddpm", step=50, rank=8, alpha=8, pictures=16)
    write_checkpoint(run, about, lora(1), {"step": np.ones(1)})
    tell(run, events.CheckpointSaved(step=50, best_step=None), events.Ended(outcome="paused"))
    set_split_choice(data, names, None)

    def held_after(*changes):
        start(run, {}, *changes, resume=True)
        as_the_engine_reads = resolve(run.stored(), earlier=earlier_split(run)).data.withheld
        assert {example.digest for example in as_the_engine_reads} == held_out(run)
        return sorted(example.file.name for example in as_the_engine_reads)

    assert held_after() == held_after("validation.pictures=1") == names
    assert len(held_after("validation.pictures=2")) == 2
    assert held_after("validation.pictures=0") == []


def test_a_flawed_picture_is_not_the_one_held_out(tmp_path, tiny_model):
    (tmp_path / "data").mkdir()
    for number in range(10):
        noise = np.random.default_rng(number).integers(0, 2, (16, 16, 3), "uint8") * 255
        side = 128 if number == 7 else 48
        Image.fromarray(noise).resize((side, side), 0).save(tmp_path / "data" / f"{number}.png")
    data = {"folders": [tmp_path / "data"], "resolution": 128}
    job = resolve({"model": {"source": str(tiny_model("ddpm"))}, "data": data})
    assert [example.file.name for example in job.data.withheld] == ["7.png"]


def test_relink_keeps_every_option(run, resume, impasto, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new place"
    before = {file: file.read_text() for file in (run.config, run.choices)}
    old.rename(new)
    refused(run, resume, "no longer at .*`impasto relink", Moved)
    refused(run, lambda: relink(run, str(tmp_path / "ol"), new), "No path of")
    refused(run, lambda: relink(run, str(old), tmp_path / "typo"), "does not exist")
    said = json.loads(impasto("relink", "cat", f"{old}/", new, "--json").stdout)
    assert len(said["changed"]) == 3
    for file, text in before.items():
        assert tomllib.loads(file.read_text()) == tomllib.loads(text.replace(str(old), str(new)))
    assert resume().news is None


def test_a_run_from_windows_is_relinked(run, resume, tmp_path):
    for file in (run.config, run.choices):
        text = file.read_text().replace(f"{tmp_path}/old/", r"D:\\My Files\\")
        file.write_text(text.replace("cat/reg", r"cat\\reg"))
    refused(run, resume, r"no longer at D:\\My Files", Moved)
    relink(run, "d:/my files", tmp_path / "old")
    assert resume().news is None


def test_locating_one_path_finds_those_that_moved_with_it(run, tmp_path):
    (tmp_path / "old").rename(tmp_path / "new")
    assert len(missing_paths(run)) == 3
    relink_with_neighbours(run, str(tmp_path / "old" / "cat"), tmp_path / "new" / "cat")
    assert missing_paths(run) == []


def test_a_moved_run_is_listed_again(run, impasto, tmp_path):
    (tmp_path / "runs").rename(tmp_path / "moved")
    assert history.known_runs() == []
    impasto("relink", "cat", tmp_path / "runs", tmp_path / "moved")
    moved = RunFolder(tmp_path / "moved" / "cat")
    assert history.known_runs() == [moved]
    history.forget(moved)
    assert history.add_runs_in(tmp_path / "moved", forgotten_too=False) == []
    assert history.add_runs_in(tmp_path / "moved") == history.known_runs() == [moved]


def test_a_folder_that_is_only_named_keeps_its_options(run, resume, tmp_path):
    before = run.settings().data.folders
    (tmp_path / "old" / "cat").rename(moved := tmp_path / "kitten")
    assert resume(f"data.folders={moved}").news is None
    assert run.settings().data.folders == tuple(
        folder.model_copy(update={"path": path})
        for folder, path in zip(before, (moved, moved / "reg"), strict=True)
    )
    assert read_choices(run)["data"]["folders"][0]["trigger"] == "ohwx"


def test_a_longer_run_warms_up_again(run, resume):
    ended_on = learning_rate(run.settings().train, 100)
    resume("train.steps=300")
    train = run.settings().train
    rates = [learning_rate(train, step) for step in range(101, 301)]
    plain = [learning_rate(train.model_copy(update={"extended_at": 0}), n) for n in range(101, 301)]
    assert ended_on < rates[0] < plain[0] / 15
    assert rates[:20] == sorted(rates[:20])
    assert rates[19:] == plain[19:]


def test_a_file_under_a_new_name_is_not_overwritten(run, resume):
    run.adapter("dog").write_bytes(b"someone's")
    refused(run, lambda: resume("save.name=dog"), "holds dog.safetensors")


def test_an_output_folder_among_the_pictures_is_refused(start, layer, tmp_path):
    data = tmp_path / "old" / "cat"
    for taken in (data, data / "reg"):
        with pytest.raises(Refused, match="is a folder of pictures"):
            start(RunFolder(taken), layer)
    start(RunFolder(data / "run"), layer)


def test_a_paused_run_with_no_save_is_not_started_over(start, layer, tmp_path):
    start(run := RunFolder(tmp_path / "run"), layer)
    tell(run, events.Ended(outcome="paused"))
    refused(run, lambda: start(run, layer, "train.seed=1"), "paused run with other settings")


def test_listing_needs_no_room(run, home, monkeypatch):
    entries = [{"run": str(run.path), "device": "cpu"}]
    (home / "queue.json").write_text(json.dumps({"format": 1, "entries": entries}))
    monkeypatch.setattr(files, "replacing", lambda *_, **__: pytest.fail("It wrote."))
    assert (queue.places(), history.known_runs()) == ([], [run])


def test_a_run_with_no_negative_prompt_gains_none(start, tiny_model, tmp_path):
    pictures = tmp_path / "pictures"
    paint_sunsets(pictures, 6, ((64, 64),))
    model = shutil.copytree(tiny_model("sdxl"), tmp_path / "myIllustriousMix")
    run = RunFolder.at(tmp_path / "anime")
    layer = {"model": {"source": str(model)}, "data": {"folders": [str(pictures)]}}
    start(run, layer, "data.resolution=64", "sample.guidance=5", "sample.prompts=a fox")
    assert run.settings().sample.negative.startswith("worst quality")
    run.config.write_text(re.sub(r"(?m)^negative = .*\n", "", run.config.read_text()))
    before = run.settings().sample
    write_checkpoint(run, describe("sdxl", step=1, rank=16, alpha=16), lora(1), {"a": np.ones(1)})
    for _ in range(2):
        start(run, resume=True)
        after = run.settings().sample
        assert not after.negative
        assert after.model_copy(update={"negative": None}) == before


def as_0_1_0_left_it(run, *told):
    run.pictures.unlink()
    config = run.config.read_text().replace(f"revision = {REVISION}\n", "")
    run.config.write_text(config.replace('mix = "adaptive"\n', ""))
    about = describe("ddpm", step=100, rank=8, alpha=8, pictures=18)
    write_checkpoint(run, about, lora(1), {"step": np.ones(1)})
    tell(
        run,
        *told,
        events.CheckpointSaved(step=100, best_step=None),
        events.Ended(outcome="finished"),
    )


def test_a_run_of_0_1_0_keeps_its_result_its_arithmetic_and_its_held_out_pictures(run, resume):
    names = [each.path for each in read_pictures(run) if not each.regularisation][3:5]
    named = f"Held out of training, to measure progress: {', '.join(names)}. To train on"
    as_0_1_0_left_it(run, events.Notice(message=named))
    resume("train.steps=200")
    assert (kept_steps(run), run.settings().train.revision) == ({100}, 1)
    assert [each.path for each in read_pictures(run) if each.held_out] == names


def test_a_run_of_0_1_0_is_held_to_its_model_and_its_count_of_pictures(run, resume, tmp_path):
    as_0_1_0_left_it(run)
    other_weights(other := shutil.copytree(tmp_path / "old" / "model", tmp_path / "other"))
    refused(run, lambda: resume(f"model.source={other}"), "not those that the run began with")
    for file in sorted((tmp_path / "old" / "cat").glob("*.png"))[:17]:
        file.unlink()
    refused(run, resume, "trained on 18 pictures and now has 3", PicturesMissing)


def test_a_picture_list_from_a_later_release_is_refused(run, resume):
    run.pictures.write_text(run.pictures.read_text().replace('"format": 1', '"format": 9'))
    refused(run, resume, "has format 9")


def test_other_pictures_under_the_same_names_need_consent(run, resume, tmp_path):
    paint_sunsets(tmp_path / "others", 20, ((64, 64),), seed=9)
    shutil.copytree(tmp_path / "others", tmp_path / "old" / "cat", dirs_exist_ok=True)
    refused(run, resume, "20 changed", PicturesMissing)


def test_a_run_without_digests_is_not_relinked_to_other_weights(run, tmp_path):
    write_checkpoint(run, describe("ddpm", step=100), lora(1), {"step": np.ones(1)})
    model = tmp_path / "old" / "model"
    other_weights(other := shutil.copytree(model, tmp_path / "other"))
    refused(run, lambda: relink(run, str(model), other), "not those that the run began with")


def test_a_new_run_from_a_longer_ones_config_has_the_plain_schedule(run, resume, start, tmp_path):
    resume("train.steps=200")
    assert run.settings().train.extended_at == 100
    start(new := RunFolder(tmp_path / "runs" / "new"), run.stored())
    assert new.settings().train.extended_at == 0


def test_the_steps_added_to_a_run_are_shared_by_its_experts(start, layer, tiny_model, tmp_path):
    run, source = RunFolder(tmp_path / "wan"), tiny_model("wan/t2v-a14b")
    start(run, layer, f"model.source={source}", "data.resolution=64")
    about = describe(
        "wan/t2v-a14b", step=100, rank=16, alpha=16, experts=("high_noise", "low_noise")
    )
    write_checkpoint(run, about, lora(1), {"step": np.ones(1)})
    start(run, {}, "train.steps=150", resume=True)
    family = family_for(ModelFolder.open(source), run.settings())
    assert [expert_of_step(family, step) for step in range(101, 151)] == [0] * 25 + [1] * 25


def test_a_kept_checkpoint_does_not_make_another_file_the_runs_own(run, resume):
    tell(run, events.TrainingBegan(step=0, total=200, plan={}), events.Ended(outcome="paused"))
    keep(run, 100)
    run.adapter("cat").write_text("someone else's")
    refused(run, resume, "will not overwrite")


def test_a_run_that_was_copied_away_names_where_its_engine_saved(run, home):
    tell(run, events.CheckpointSaved(step=100, best_step=None))
    rescued = shutil.copytree(run.path, data_folder() / "runs" / "cat-rescued")
    assert f"later steps are in {rescued}" in read_state(run).ended.cause
    # An engine that dies before its first event has nothing to do with that copy.
    run.events.write_bytes(b"")
    assert "ended unexpectedly" in explain_crash(run).cause
