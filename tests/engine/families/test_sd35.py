import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import transformer_checks as checks
from tests.support.rig import assert_near
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy


def test_a_step_can_be_captured(rig):
    checks.check_capturable(rig("sd35"))


def test_lean_paths_agree_with_the_plain_one(rig, monkeypatch):
    checks.check_lean_paths(rig, "sd35", monkeypatch, kinds_of_block=2)


def test_a_long_caption_is_cut_where_the_stock_pipeline_cuts_it(rig):
    rig, caption = rig("sd35"), ", ".join(f"fox {number}" for number in range(150))
    ours = rig.texts(caption).get(caption)
    with torch.no_grad():
        text, _, pooled, _ = stock_for(rig).pipeline().encode_prompt(caption, None, None)
    assert_near(ours["text"], text[0])
    assert_near(ours["pooled"], pooled[0])


def test_a_streamed_model_uses_the_position_table_in_its_file(rig, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("sd35"), tmp_path / "model")
    (file,) = model.glob("transformer/*.safetensors")
    weights = {name: value.clone() for name, value in load_file(file).items()}
    table = weights["pos_embed.pos_embed"].neg_()
    save_file(weights, file)
    assert_near(rig("sd35", model=model, stream=1).denoiser.module.pos_embed.pos_embed, table)
