import contextlib
import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from impasto.dataset.synthetic import paint_pairs
from impasto.engine.link import RunLink
from impasto.planning.forecast import describe_workload
from impasto.runs.starting.provenance import check_pictures, pictures_of, write_pictures
from tests.support import transformer_checks as checks
from tests.support.pictures import encoded, put, quarters
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy

KLEIN, PROMPT = "flux2-klein", "colour it"


@pytest.fixture
def model(tiny_model, tmp_path):
    """With latent statistics other than 0 and 1, which would hide their use."""
    folder = shutil.copytree(tiny_model(KLEIN), tmp_path / "model")
    (file,) = folder.glob("vae/*.safetensors")
    weights = {name: value.clone() for name, value in load_file(file).items()}
    weights["bn.running_mean"] = torch.linspace(-1, 1, 128)
    weights["bn.running_var"] = torch.linspace(3, 0.5, 128)
    save_file(weights, file)
    return folder


@pytest.mark.parametrize("is_edit", [False, True])
def test_a_step_can_be_captured(rig, is_edit):
    before = {"before": torch.zeros(128, 1, 4, 8)} if is_edit else {}
    before |= {"reference_0": torch.zeros(128, 1, 6, 4)} if is_edit else {}
    checks.check_capturable(rig(KLEIN), **before)


def test_lean_paths_agree_with_the_plain_one(rig, monkeypatch):
    checks.check_lean_paths(rig, KLEIN, monkeypatch)


@pytest.mark.parametrize(("is_distilled", "sizes"), [(False, []), (True, [(64, 128), (128, 64)])])
def test_an_edit_equals_the_stock_pipelines(rig, model, tmp_path, is_distilled, sizes):
    index = model / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": is_distilled}))
    picture = paint_pairs(tmp_path / "pairs", 1, ((128, 64),)) / "edit-00000.png"
    further = [
        str(put(tmp_path / f"{size[0]}.png", encoded(quarters(size=size)))) for size in sizes
    ]
    starts = f"sample.picture='{picture}'", f"sample.references={further}"
    rig = rig(KLEIN, *starts, "sample.width=128", model=model)
    stock, calls, stock_calls = stock_for(rig), [], []
    with contextlib.closing(RunLink(rig.run)) as link:
        sampler, _ = rig.sampler(PROMPT, link)
        stock.record_calls(rig.denoiser.module, calls)
        pixels = sampler.pixels(PROMPT, 5)

    pipeline = stock.pipeline()
    stock.record_calls(pipeline.transformer, stock_calls)
    expected = stock.draw(pipeline, PROMPT, list(map(Image.open, [picture, *further])), 5)

    assert calls[0]["hidden_states"].shape[:2] == (1 if is_distilled else 2, (2 + len(sizes)) * 32)
    stock.compare_calls(calls, stock_calls)
    frames = pixels[0].permute(1, 2, 3, 0).add(1).div(2).clamp(0, 1)
    torch.testing.assert_close(frames, expected, rtol=0, atol=2e-3)


def test_training_on_pairs_depends_on_the_before_pictures(rig, tmp_path):
    before = paint_pairs(tmp_path / "pairs", 3, ((128, 128),))
    folders = f"data.folders=[{{path='{tmp_path / 'pairs'}', before='{before}'}}]"
    first = rig(KLEIN, folders, "train.steps=1", "sample.every=1").train()
    assert first.events("sample")
    for file in before.iterdir():
        Image.new("RGB", (128, 128), "white").save(file)
    second = rig(KLEIN, folders, "train.steps=1", name="second").train()
    assert second.losses() != first.losses()


@pytest.mark.usefixtures("short_validation")
def test_each_mix_of_references_is_a_batch_of_its_own_and_all_are_trained_on(rig, tmp_path):
    before = paint_pairs(tmp_path / "pairs", 3, ((128, 128),))
    for name, size in {"0_0": (90, 360), "1": (64, 64), "2_1": (64, 64), "2_2": (64, 64)}.items():
        put(tmp_path / f"hats/edit-0000{name}.png", encoded(quarters(size=size)))
    folders = f"[{{path='{tmp_path / 'pairs'}', before='{before}', references=['../hats']}}]"
    options = f"data.folders={folders}", "data.resolution=128", "validation.pictures=0"
    first = rig(KLEIN, *options, "train.steps=3", "sample.every=3")
    shapes = [
        [batch.inputs[name].shape[3:] for name in batch.inputs if name.startswith("reference")]
        for batch in first.batches().one_of_each_shape()
    ]
    assert (shapes[0], sorted(shapes[1:])) == ([(8, 8), (8, 8)], [[(8, 8)], [(16, 4)]])
    assert describe_workload(first.model.spec, first.settings, first.data).frames == 4
    names = [file.name for file in first.settings.sample.pictures]
    assert names == ["edit-00002.png", "edit-00002_1.png", "edit-00002_2.png"]
    assert first.train().events("sample")

    Image.new("RGB", (64, 64), "white").save(tmp_path / "hats/edit-00002_2.png")
    second = rig(KLEIN, *options, "train.steps=3", name="second")
    now = pictures_of(second.settings, second.data)
    write_pictures(first.run, pictures_of(first.settings, first.data))
    assert "1 changed (edit-00002.png)" in check_pictures(first.run, now)
    assert second.train().losses() != first.losses()
