import contextlib

import pytest
import torch
from PIL import Image

from impasto.engine.link import RunLink
from impasto.engine.loading.loader import load
from tests.support import transformer_checks as checks
from tests.support.pictures import encoded, put, quarters
from tests.support.rig import assert_near
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy


def test_predicting_can_be_captured(rig):
    checks.check_capturable(rig("qwen-image"))


def test_editing_can_be_captured(rig):
    checks.check_capturable(rig("qwen-image/edit"))


@pytest.mark.parametrize("version", ["2509", "2511"])
def test_an_edit_from_several_pictures_equals_the_stock_pipelines(rig, tmp_path, version):
    sizes = (128, 128), (64, 256), (256, 64)
    files = [str(put(tmp_path / f"{s[0]}.png", encoded(quarters(size=s)))) for s in sizes]
    starts = f"sample.picture='{files[0]}'", f"sample.references={files[1:]}", "sample.steps=2"
    rig = rig(f"qwen-image/edit-{version}", *starts, "sample.width=128", "sample.height=128")
    stock, calls, stock_calls = stock_for(rig), [], []
    with contextlib.closing(RunLink(rig.run)) as link:
        sampler, _ = rig.sampler("mix them", link)
        stock.record_calls(rig.denoiser.module, calls)
        sampler.pixels("mix them", 5)
    pipeline = stock.pipeline()
    assert pipeline.transformer.zero_cond_t == (version == "2511")
    stock.record_calls(pipeline.transformer, stock_calls)
    stock.draw(pipeline, "mix them", list(map(Image.open, files)), 5)
    stock.compare_calls(calls, stock_calls)
    checks.check_capturable(rig, reference_0=torch.zeros(16, 1, 12, 4))


def test_padding_changes_nothing(rig, monkeypatch):
    checks.check_padding_changes_nothing(rig("qwen-image"), monkeypatch)


def test_the_lean_paths_learn_the_same(rig, monkeypatch):
    checks.check_lean_paths(rig, "qwen-image", monkeypatch)


def test_a_long_caption_is_cut_where_the_stock_pipeline_cuts_it(rig):
    rig, caption = rig("qwen-image"), "x" * 515
    pipeline = stock_for(rig).pipeline()
    expected, _ = pipeline.encode_prompt(caption, max_sequence_length=512)
    assert_near(rig.family.encode_text(pipeline.components, caption)["text"], expected[0])
    assert rig.family.tokens_cut(pipeline.components, caption) == 3


def test_an_instruction_may_hold_the_mark_of_a_picture(rig):
    rig, source = rig("qwen-image/edit"), torch.zeros(1, 3, 1, 64, 64)
    parts = {
        name: load(rig.model, name, rig.device, rig.dtype) for name in rig.family.components.text
    }
    marked, plain = (
        rig.family.encode_instruction(parts, caption, source)["text"]
        for caption in ("add<|image_pad|>snow", "add snow")
    )
    assert_near(marked, plain)
