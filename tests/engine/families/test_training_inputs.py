"""Clip skip and distilled guidance, against diffusers."""

import pytest
import torch
from safetensors import safe_open

from impasto.engine.families import clip
from impasto.runs.starting.provenance import loss_basis
from tests.support import transformer_checks as checks
from tests.support.rig import assert_near
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy

SKIP = "model.clip_skip=2"


def test_clip_skip_reads_the_layer_that_diffusers_does_and_has_its_own_cache(rig):
    plain, skipping = rig("sd15"), rig("sd15", SKIP)
    pipeline = stock_for(plain).pipeline()
    # diffusers counts the layers that are skipped, and expects an older transformers' CLIP.
    vars(pipeline.text_encoder).setdefault("text_model", clip.tower(pipeline.text_encoder))
    for subject, skipped in ((plain, None), (skipping, 1)):
        with torch.no_grad():
            theirs, _ = pipeline.encode_prompt("a fox", "cpu", 1, False, clip_skip=skipped)
        assert_near(subject.texts("a fox").get("a fox")["text"], theirs[0])
    assert loss_basis(skipping.settings, plain.data, "") != loss_basis(
        plain.settings, plain.data, ""
    )


@pytest.mark.usefixtures("short_validation")
def test_a_trained_encoder_is_read_at_the_same_layer_and_the_file_says_so(rig):
    options = "sd15", SKIP, "train.steps=2", "data.resolution=64"
    cached, live = rig(*options), rig(*options, "train.text_learning_rate=0.001")
    assert_near(*(r.denoiser.predict(r.batches().training(1)[0].inputs) for r in (live, cached)))
    with safe_open(live.train().run.path / "tiny.safetensors", "pt") as file:
        assert file.metadata()["ss_clip_skip"] == "2"


def test_flux_trains_at_the_guidance_that_is_set(rig):
    plain, guided = rig("flux1"), rig("flux1", "train.guidance=3.5")
    batch = checks.batch_of(plain, checks.SHORT)
    as_in_samples = plain.denoiser.predict(batch | {"guidance": torch.tensor([3.5])})
    assert_near(guided.denoiser.predict(batch), as_in_samples, 1e-6)
    assert not torch.allclose(plain.denoiser.predict(batch), as_in_samples, atol=1e-4)
    checks.check_capturable(guided)
