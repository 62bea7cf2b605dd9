"""The bench draws what a run draws, with any adapter, and loads the model once."""

import math
import os
import shutil
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from impasto.adapters.merge import merge_adapter
from impasto.dataset.synthetic import paint_sunsets
from impasto.engine.testbench.frozen import FrozenModel
from impasto.engine.testbench.session import Session
from impasto.machine.capabilities import Capabilities
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.runs.outputs.reworking import rework
from impasto.runs.testbench.form import BenchForm, Entry
from impasto.runs.testbench.grid import lay_out
from impasto.runs.testbench.variants import find_variants
from impasto.settings.overrides import BadSetting
from impasto.settings.presets import write_preset
from impasto_backends.activation import activate
from impasto_system.progress import Noted
from tests.support.rig import Rig
from tests.support.training import change_weights

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]
PROMPT = "a [trigger] füx --n blurry --w 128 --d 7 --l 3 --s 2"
QUICK = ["train.steps=2", "train.learning_rate=0.05", "train.warmup_steps=0", "sample.every=2"]
QUICK += ["data.resolution=64", "data.trigger=ohwx", "device.backend=cpu"]


class Stages(Noted):
    def __init__(self):
        super().__init__()
        self.seen = []

    def progress(self, stage, done=0, total=None):
        self.seen.append(stage)


@pytest.fixture
def rig(tiny_model, tmp_path):
    paint_sunsets(tmp_path / "anna", 3, ((64, 64),))

    def make(family, *assignments, prompt=PROMPT):
        prompts = [f"sample.prompts={prompt}"] if prompt else []
        model, pictures = tiny_model(family), tmp_path / "anna"
        return Rig(tmp_path / "anna-run", model, pictures, [*QUICK, *prompts, *assignments])

    return make


@pytest.fixture
def draw():
    """Returns each column's first picture."""
    session = Session("cpu", None)

    def draw_form(*paths, reporter=None, blocks="", **fields):
        form = BenchForm(entries=[Entry(path=path, blocks=blocks) for path in paths], **fields)
        columns = lay_out(form)
        session.draw(columns, reporter or Noted(), lambda _: None)
        return [column.cells[0].file for column in columns]

    with mock.patch.dict(os.environ):
        activate("cpu", None)
        yield draw_form


def distance(first, second):
    one, other = (np.asarray(Image.open(file), float) for file in (first, second))
    return np.abs(one - other).mean()


def samples_of(trained):
    return [trained.run.samples / event.file for event in trained.events("sample")]


def exported(trained, path):
    export_checkpoint(find_checkpoint(trained.run), trained.settings, path)
    return path


@pytest.mark.parametrize(
    ("family", "assignment"),
    [
        ("sd15", "train.text_learning_rate=0.01"),
        ("flux1", "train.method=lokr"),
        ("wan/t2v-a14b", "train.expert_turn=1"),
    ],
)
def test_a_checkpoint_and_its_export_draw_the_runs_own_sample(
    rig, draw, tmp_path, family, assignment
):
    trained = rig(family, assignment, "save.dtype=fp32").train()
    before, after = samples_of(trained)
    base, of_checkpoint, of_file = draw(
        trained.run.path, exported(trained, tmp_path / "theirs.safetensors")
    )
    assert distance(before, after) > 0.2
    assert distance(base, before) < 0.02
    assert distance(of_checkpoint, after) < 0.02
    assert distance(of_file, after) < 0.02


@pytest.mark.parametrize("method", ["embedding", "full"])
def test_what_has_no_strength_is_drawn_too(rig, draw, method):
    trained = rig("sd15", f"train.method={method}", "train.learning_rate=0.01").train()
    base, own = draw(trained.run.path)
    assert distance(own, samples_of(trained)[-1]) < 0.02 < distance(own, base)
    with pytest.raises(BadSetting, match="no strength"):
        draw(trained.run.path, strengths="0.5")


def test_a_strength_draws_as_a_merge_at_that_strength_does(rig, draw, tmp_path):
    trained = rig("sd15", "train.method=dora", "save.dtype=fp32").train()
    file, merged = exported(trained, tmp_path / "a.safetensors"), tmp_path / "half.safetensors"
    merge_adapter(file, str(trained.model.path), merged, 0.5, overwrite=False)
    common = {"prompts": [PROMPT.replace("[trigger]", "")]}
    _, half, whole = draw(file, model=str(trained.model.path), strengths="0.5, 1", **common)
    of_merge, _ = draw(file, model=str(merged), **common)
    assert distance(half, of_merge) < 0.2 * distance(half, whole)


def test_later_tries_load_nothing_but_a_new_prompts_encoders(rig, draw):
    run = rig("flux1", "sample.every=0").train().run.path
    first, second, third = Stages(), Stages(), Stages()
    draw(run, reporter=first, prompts=["a fox"])
    draw(run, reporter=second, prompts=["a fox"], seeds="5", strengths="0.7")
    draw(run, reporter=third, prompts=["an owl"], negative="blurry")
    assert first.seen.count("Loading the model") == 1
    assert set(second.seen) == {"Checking the cache", "Drawing"}
    assert set(third.seen) == {"Checking the cache", "Encoding captions", "Drawing"}


def test_weights_that_are_replaced_in_the_folder_are_loaded_again(rig, draw, tmp_path):
    trained = rig("sd15", "sample.every=0").train()
    file, model = exported(trained, tmp_path / "a.safetensors"), tmp_path / "model"
    shutil.copytree(trained.model.path, model)
    asked = {"model": str(model), "prompts": [PROMPT], "shows_base": False}
    (before,) = draw(file, **asked)
    change_weights(model / "unet", lambda weights: weights["conv_out.weight"].neg_())
    (after,) = draw(file, **asked)
    assert distance(before, after) > 1


def test_after_an_oom_the_next_plan_is_probed_with_no_model_loaded(rig, draw, monkeypatch):
    run = rig("sd15", "sample.every=0").train().run.path
    modules, loaded_when_probed, wear = weakref.WeakSet(), [], FrozenModel.wear
    # The first try works. The second fails with the model that it finds, and with the next one.
    failures = [False, True, True, False]

    def wear_or_fail(model, *arguments):
        modules.add(model.denoiser.module)
        if failures.pop(0):
            raise torch.OutOfMemoryError("CUDA out of memory")
        wear(model, *arguments)

    def confirm(_, budget, *__):
        loaded_when_probed.append(len(modules))
        return replace(budget, vram_gib=math.inf)

    monkeypatch.setattr(FrozenModel, "wear", wear_or_fail)
    monkeypatch.setattr(Capabilities, "confirm", confirm)
    draw(run, shows_base=False)
    (file,) = draw(run, shows_base=False, strengths="0.5")
    assert file.exists()
    assert loaded_when_probed == [0, 0, 0]


def test_other_weights_under_the_same_name_get_another_picture(rig, tmp_path):
    trained = rig("wan/t2v-a14b", "train.expert_turn=1", "sample.every=0").train()
    exported(trained, tmp_path / "v1" / "a.safetensors")
    shutil.copytree(tmp_path / "v1", tmp_path / "v2")
    high, low = sorted((tmp_path / "v1").iterdir())

    def picture_of(file):
        form = BenchForm(entries=[Entry(path=trained.run.path), Entry(path=file)])
        return lay_out(form)[-1].cells[0].file

    first = picture_of(high)
    assert picture_of(high) == first != picture_of(tmp_path / "v2" / high.name)
    os.utime(low, (1, 1))
    assert picture_of(high) != first


def test_a_runs_sample_obeys_its_options_and_tells_them_with_no_private_name(rig):
    trained = rig("sd15").train()
    file = samples_of(trained)[-1]
    with Image.open(file) as picture:
        assert picture.size == (128, 64)
        assert picture.info["parameters"] == (
            "a ohwx füx <lora:lora-step-000002:1>\nNegative prompt: blurry\n"
            "Steps: 2, Sampler: Euler, CFG scale: 3, Seed: 7, Size: 128x64, "
            f"Model: {trained.model.spec.title}"
        )
    assert "füx".encode() in file.read_bytes()


def test_a_picture_is_as_silent_about_names_as_an_export(rig, draw, tmp_path):
    trained = rig("sd15", "save.name=anna_rank-8").train()
    # The user chose it, but it holds the name of the photos' folder.
    write_preset(trained.run.choices, {"save": {"name": "anna_rank-8"}})
    private, public = (exported(trained, tmp_path / f"{n}.safetensors") for n in ("anna", "moon"))
    merged = tmp_path / "anna-merge.safetensors"
    merge_adapter(public, str(trained.model.path), merged, 0.5, overwrite=False)
    pictures = [
        *draw(trained.run.path, private, shows_base=False),
        *draw(public, model=str(merged), prompts=[PROMPT], shows_base=False),
    ]
    for file, name in zip(pictures, ("lora-step-000002", "lora", "moon"), strict=True):
        with Image.open(file) as picture:
            assert f"<lora:{name}:1>" in picture.info["parameters"]
            assert "anna" not in picture.info["parameters"]


def test_a_size_that_the_model_cannot_draw_is_refused_before_the_run(rig):
    with pytest.raises(BadSetting, match="--w must be a multiple of"):
        rig("sd15", prompt="a fox --w 101")


def test_options_in_captions_do_not_reach_the_default_prompts(rig, tmp_path):
    for caption in (tmp_path / "anna").glob("*.txt"):
        caption.write_text("a fox --ar 16:9 --s 750")
    prompts = rig("sd15", prompt=None).settings.sample.prompts
    assert "fox" in prompts[0]
    assert "--" not in " ".join(prompts)


@pytest.mark.parametrize(
    ("family", "assignment", "rules"),
    [
        ("sd15", "train.text_learning_rate=0.01", "down=0, up.1.0=2, text=0.5"),
        ("wan/t2v-a14b", "train.expert_turn=1", "block.0=0, block.1=-1"),
    ],
)
def test_strengths_by_block_are_saved_as_they_were_drawn(
    rig, draw, tmp_path, family, assignment, rules
):
    trained = rig(family, assignment, "sample.every=0").train()
    run, common = trained.run.path, {"shows_base": False, "strengths": "0.8"}
    file = exported(trained, tmp_path / "a.safetensors")
    plain, _ = draw(run, file, **common)
    drawn = draw(run, file, blocks=rules, **common)
    assert distance(plain, drawn[0]) > 0.2
    with Image.open(drawn[0]) as picture:
        assert f"LoRA blocks: {rules.replace(',', '')}" in picture.info["parameters"]
    entries = [Entry(path=path, blocks=rules) for path in (run, file)]
    variants = find_variants(BenchForm(entries=entries, **common))
    for index, variant in enumerate(variants):
        saved = tmp_path / f"saved{index}.safetensors"
        rework(replace(variant.order_to_save(), to=saved), Noted())
        _, of_saved = draw(run, saved, shows_base=False)
        assert distance(of_saved, drawn[index]) < 0.02
