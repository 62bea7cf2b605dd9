"""Coming back to runs in the real window: what they were, comparing, changing and deleting."""

import itertools
from dataclasses import replace

import pytest

from impasto.runs import events, history
from impasto.runs.change_log import read_changes
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands
from impasto.runs.starting.start import start_training
from impasto.runs.state import read_state
from impasto.settings.config_file import write_config
from impasto.settings.overrides import changed, merge
from tests.support.toyland_run import copy_of, scene_at, scene_of
from tests.support.window.driver import PICTURE
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


def row(window, name):
    return window.until(lambda: [s for s in window.shown(name) if s.kind == "Canvas"], name)[0]


def retype(window, old, new):
    window.click(old)
    window.press("ctrl+a")
    window.type(new)


def with_rank_and_more_samples(run, rank):
    """Its last samples come again at every tenth step up to 170."""
    write_config(run.config, changed(run.settings(), {"adapter": {"rank": rank}}))
    last = [each for each in read_state(run).samples.values() if each.step == 4]
    with run.events.open("ab") as log:
        for step, sample in itertools.product(range(10, 180, 10), last):
            log.write(events.encode(replace(sample, step=step)))
    return run


def test_runs_are_read_compared_renamed_and_deleted(open_window, remember, toy, tmp_path):
    remember()
    cat = copy_of(toy, tmp_path / "cat")
    dog = with_rank_and_more_samples(copy_of(toy, tmp_path / "dog"), 8)
    window = open_window()
    window.click("Runs")
    window.click("Samples")
    window.see("Step 170")
    assert not window.shown("Step 0")
    window.click("All steps")
    window.until(lambda: len(window.shown(r"Step \d+")) == 20, "every step")

    window.click("About")
    window.see("LoRA, rank 8, alpha 3")
    window.click("Held out")
    window.see(r"\d+.png \(held out\): .*toy.*")
    window.click("Add a note")
    window.see("Notes on dog")
    window.type("fur too smooth")
    window.click("Save")
    window.see("Edit the notes")

    window.right_click(row(window, "cat"))
    window.click("Compare with dog")
    window.see("Rank")
    assert [each.text for each in window.shown("[48]")] == ["8", "4"]
    assert not window.shown("Learning rate")
    window.scroll(window.see("Rank"), 20)
    night = window.see("ohwx, a large toy on the right with night background, seed 0")
    ours, theirs = (each for each in window.shown(PICTURE) if each.y > night.y)
    side = 2 * (ours.y - window.shown("Step 4")[-1].y + 14)
    for each in (ours, theirs):
        window.until(lambda at=each: scene_at(window, at, side) == "right night", "the scene")

    window.click("Try it")
    window.see("Runs and LoRAs")
    window.click("Runs")
    window.click("Overview")
    window.click("Search runs")
    window.type("smooth")
    window.until(lambda: not window.shown("cat"), "the search")
    window.right_click(row(window, "dog"))
    window.click("Rename…")
    window.see("Rename this run")
    window.type("cat")
    window.press("Return")
    window.see("There is already a cat in .*")
    retype(window, "cat", "puppy")
    window.press("Return")
    row(window, "puppy")
    window.click("Test")
    window.see("puppy")
    window.click("Runs")
    window.right_click(row(window, "puppy"))
    window.click("Delete…")
    window.see(".*toy.safetensors, .*Checkpoints: 4 files.*Samples: 10 files.*")
    window.click("Keep only the LoRA")
    window.see("Deleted puppy.")
    assert history.known_runs() == [cat]
    left = sorted(file.name for file in (tmp_path / "puppy").iterdir())
    assert left == ["toy-best.safetensors", "toy.safetensors"]
    assert not dog.path.exists()


def test_a_changed_run_keeps_its_turn_and_goes_on_exactly(
    open_window, remember, impasto, toy, tmp_path
):
    remember()
    train = {"steps": 100_000, "learning_rate": 1e-3, "warmup_steps": 0, "schedule": "constant"}
    layer = merge(toy.stored(), {"train": train, "sample": {"every": 0}, "save": {"every": 7777}})
    run, twin = RunFolder.at(tmp_path / "run"), RunFolder.at(tmp_path / "twin")
    start_training(run, layer)
    window = open_window()

    def train_past(each, step):
        window.until(lambda: read_state(each).step > step + 3, "more steps", PATIENCE)

    window.see("Pause", PATIENCE)
    window.choose("More", "Change prompts or rate…")
    retype(window, "0.001", "fast")
    window.click("Apply")
    window.see("Learning rate cannot be 'fast'.*")
    retype(window, "fast", "0.001")
    retype(window, "0", "9000")
    retype(window, ".*forest background.*", "a large toy on the left with beach background")
    train_past(run, 0)
    start_training(twin, layer)
    window.click("Apply")
    window.see("run has its new settings.", PATIENCE)
    train_past(run, read_changes(run)[0].step)
    impasto("change", "run", "--set", "train.learning_rate=0.01")
    *_, faster = read_changes(run)
    train_past(run, faster.step)
    window.choose("More", "Sample now")
    drawn = window.until(lambda: [*run.samples.glob("step-*.png")], "a sample", PATIENCE)
    assert set(map(scene_of, drawn)) == {"left beach"}
    assert read_state(twin).step == 0
    commands.send(run, "pause")
    train_past(twin, faster.step)
    commands.send(twin, "pause")

    ours, theirs = (read_state(each).losses for each in (run, twin))
    # A step's loss is measured before its update.
    assert all(ours[step] == theirs[step] for step in range(1, faster.step + 2))
    assert ours[faster.step + 3] != theirs[faster.step + 3]
    steps = [e for e in events.EventReader(run.events).read() if isinstance(e, events.Step)]
    assert [each.step for each in steps] == list(range(1, len(steps) + 1))
    assert steps[faster.step].learning_rate == pytest.approx(0.01)
    window.click("About")
    window.see("After step .*: Sample every from 0 to 9000\n.*Learning rate from 0.001 to 0.01")
