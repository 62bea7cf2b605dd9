"""Clips, pairs and the long lists, in the real window."""

import os

import numpy as np
import pytest

from impasto.dataset.synthetic import paint_clips, paint_pairs
from impasto.gui.pages.train.models import catalog_items
from impasto.gui.state.preferences import load_preferences
from impasto.gui.widgets.controls import Submenu
from impasto.models.specs import catalog_models
from impasto.runs import events
from impasto.runs.checkpoints import list_checkpoints, write_checkpoint
from impasto.runs.outputs.samples import write_sample
from impasto.settings.overrides import build_settings
from tests.support.recorded_runs import record_run
from tests.support.train_page import choose_model
from tests.support.window.driver import PICTURE

pytestmark = pytest.mark.heavy


def test_every_catalog_model_is_in_the_menu():
    chosen = []
    for line in catalog_items(chosen.append):
        for _, choose in line.items if isinstance(line, Submenu) else [line]:
            choose()
    assert sorted(chosen) == sorted(catalog_models())


def test_pairs_a_video_model_and_a_method_are_chosen(open_window, remember, tmp_path):
    before = paint_pairs(tmp_path / "edits", 3, [(64, 64)])
    (before / "edit-00002.png").unlink()
    paint_clips(tmp_path / "edits", 1, (64, 64), 8)
    remember(tmp_path / "edits")
    window = open_window()
    window.see("3 pictures and 1 clip in edits")
    window.see(r"0\.5 s")
    window.choose("Folders", "Options for edits…")
    window.see("Repeats")
    window.type("0")
    window.click("Save")
    window.see("Repeats cannot be '0'.*")
    window.click("0")
    window.press("BackSpace")
    window.click("not an edit or a slider")
    window.type(str(before))
    hats = paint_pairs(tmp_path / "hats", 3, [(64, 128)])
    window.click("Add…")
    window.give_path(hats)
    window.see(f".*{hats.name}.*")
    window.click("Save")
    window.see("2 pictures in edits")
    window.see(".*Insets: before the edit, and 1 further reference")

    window.click("Next: Train")
    choose_model(window, "ti2v")
    window.choose("LoRA", "LoKr")
    window.see("A very small add-on.*")
    window.close()
    settings = build_settings(load_preferences()[0].draft.overrides())
    assert (settings.model.source, settings.train.method) == ("wan2.2-ti2v-5b", "lokr")
    (folder,) = settings.data.folders
    assert (folder.before, folder.references) == (before, (hats,))


def test_a_video_run_is_planned_with_no_network(open_window, remember, tmp_path):
    paint_clips(tmp_path / "films", 2, (64, 64), 8)
    remember(tmp_path / "films", {"model.source": "wan2.2-ti2v-5b", "device.memory_gib": 1})
    window = open_window(HF_HOME=str(tmp_path / "hf"))
    window.click("Train")
    window.see("This run does not fit")
    window.see("Try anyway")
    assert not window.shown("About .* GiB|Start training|Start picture")
    window.see(".*needs the network.*")
    window.see(".*2 clips at .*")
    window.see(".*15 to 40 clips in.*")
    window.choose("LoRA", "Full fine-tune")
    window.see("For the run and its model file.")
    window.scroll(window.see("Method"), 20)
    window.click("auto: 49")
    window.type("9")
    window.close()
    assert build_settings(load_preferences()[0].draft.overrides()).data.frames == 9


def test_a_sample_clip_plays_and_opens(open_window, remember, pictures, model, tmp_path):
    layer = {"model": {"source": str(model)}, "data": {"folders": [str(pictures)]}}
    run = record_run(tmp_path / "run", layer, 4)
    frames = np.stack([np.full((64, 64, 3), 50 * n, np.uint8) for n in range(5)])
    files = write_sample(run.samples, "a", frames, 8)
    sample = events.Sample(
        step=4, column="a", prompt="dusk", seed=0, file=files.picture, video=files.video
    )
    run.events.write_bytes(run.events.read_bytes() + events.encode(sample))
    opener = tmp_path / "xdg-open"
    opener.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    opener.chmod(0o755)
    remember()
    window = open_window(PATH=f"{tmp_path}:{os.environ['PATH']}")
    window.click("Runs")
    window.click("Clip")
    window.see("Pause clip")
    pane, levels = window.see(PICTURE), set()

    def has_played():
        levels.add(window.screenshot().getpixel((pane.x, pane.y)))
        return len(levels) > 2

    window.until(has_played, "three frames")
    window.click("Pause clip")
    window.see("Play")
    window.click("Open in a player")
    window.until(lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text())
    assert (tmp_path / "opened").read_text().strip() == str(run.samples / "a.mp4")
    window.click("Play")
    window.click("Close")
    window.see("Clip")


def test_an_experts_file_is_not_replaced_unasked(open_window, remember, pictures, model, tmp_path):
    layer = {"model": {"source": str(model)}, "data": {"folders": [str(pictures)]}}
    run = record_run(tmp_path / "run", layer, 4)
    about = list_checkpoints(run)[0].metadata.model_copy(update={"experts": ("high", "low")})
    write_checkpoint(run, about, {}, {})
    saved = events.CheckpointSaved(step=4, best_step=None)
    run.events.write_bytes(run.events.read_bytes() + events.encode(saved))
    (tmp_path / "loras").mkdir()
    (tmp_path / "loras/run-step-000004-low.safetensors").touch()
    remember(comfyui_folder=tmp_path / "loras")
    window = open_window()
    window.click("Runs")
    window.click("Export")
    window.click("Send to ComfyUI")
    window.see(r".*-low\.safetensors exists already\.")
