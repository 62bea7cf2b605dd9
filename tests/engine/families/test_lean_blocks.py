"""Every family's lean forward against diffusers' own, backward as well as forward."""

import copy
import functools

import pytest
import torch
from diffusers import Ideogram4Pipeline
from torch.nn.functional import mse_loss, pad

from impasto.engine.loading.loader import load
from impasto.engine.training.loss import Batch
from tests.support import transformer_checks as checks
from tests.support.rig import assert_near
from tests.support.stock import minimax_h3, minimax_h3_image, qwen_image21
from tests.support.stock.anima import without_torchvision
from tests.support.stock.ltx2 import without_sound

pytestmark = pytest.mark.heavy


# Each of these calls diffusers' forward, given the arguments that a family has for its lean one.
def as_it_is(forward, *args, **named):
    return forward(*args, **named, return_dict=False)


def z_image(forward, latents, time, text, text_mask):
    return torch.stack(forward(list(latents), time, [row[row.any(-1)] for row in text]).sample)


def qwen_image(forward, img_shapes, **named):
    return forward(**named, img_shapes=[[(1, *grid) for grid in img_shapes]])


def anima(forward, latent, timestep, text):
    with without_torchvision():
        return forward(latent, timestep, text, padding_mask=torch.zeros_like(latent[:1, 0, :1]))


def ideogram4(forward, patches, time, text, places, text_mask):
    length = text.shape[1]
    # One picture of 128 x 64.
    layout = Ideogram4Pipeline._prepare_ids([length], 4, 8, length, "cpu")
    patches, text = pad(patches, (0, 0, length, 0)), pad(text, (0, 0, 0, len(places)))
    return forward(patches, time, text, *layout).sample[:, length:]


def wan(forward, timestep, **named):
    if timestep.ndim == 2:
        timestep = timestep.repeat_interleave(named["hidden_states"][0, 0, 0].numel() // 4, dim=1)
    return forward(timestep=timestep, **named)


STOCK_CALLS = {"z-image": z_image, "qwen-image": qwen_image, "anima": anima, "wan": wan}
STOCK_CALLS["ltx2"] = without_sound
FAMILIES = ["flux1", "chroma", "z-image", "flux2-klein", "qwen-image", "krea2", "sd35", "anima"]
STOCK_CALLS["qwen-image21"] = qwen_image21.stock_forward
FAMILIES += ["qwen-image21", "wan", "flux3-klein"]
STOCK_CALLS["ideogram4"] = ideogram4
FAMILIES += ["ideogram4", "ltx2"]
STOCK_CALLS["minimax-h3"] = minimax_h3.stock_forward
STOCK_CALLS["minimax-h3-image"] = minimax_h3_image.stock_forward
FAMILIES += ["minimax-h3", "minimax-h3-image"]
VARIANTS = ["qwen-image/edit", "wan/i2v-14b", "wan/ti2v-5b model.image_to_video=true"]
VARIANTS += ["qwen-image/edit-2511", "ltx2/2.5"]
# It outgrows the padding of FLUX.1 and SD3.5, so they need a mask too.
CAPTIONS = checks.SHORT, ", ".join(["a red fox"] * 70)


def disturbed_model(rig):
    """Load the model, and give it and the rig's the same norm weights, which all start alike."""
    model = load(rig.model, "transformer", rig.device, rig.dtype)
    ours = {name.replace(".base", ""): w for name, w in rig.denoiser.module.named_parameters()}
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or name.endswith("table"):
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
            # Ours lacks the layers that it never runs.
            ours.get(name, weight).copy_(weight)
    return model


def merge_adapter(model, adapter):
    factors = adapter.split(adapter.master)
    for layer in adapter.layers:
        change = factors[f"{layer}.up"] @ factors[f"{layer}.down"]
        model.get_submodule(layer).weight += adapter.scales[layer] * change
    return factors


def predict_and_backward(family, model, batch):
    prediction = family.predict(model, batch)
    mse_loss(prediction, batch["target"]).backward()
    return prediction.detach()


@pytest.mark.parametrize("case", FAMILIES + VARIANTS)
def test_predictions_and_gradients_equal_stock_diffusers(rig, case):
    """For a LoRA and for every weight. Ours get a padded batch, and diffusers gets its rows."""
    rig = rig(*case.split()).disturb_adapter()
    family, adapter, stock = rig.family, rig.denoiser.adapter, disturbed_model(rig)
    factors = merge_adapter(stock, adapter)
    full = copy.deepcopy(stock.requires_grad_())
    # A model with a forward of its own is not made lean.
    stock.forward = functools.partial(STOCK_CALLS.get(rig.model.spec.name, as_it_is), stock.forward)
    rows = [checks.batch_of(rig, caption) for caption in CAPTIONS]
    expected = torch.cat([predict_and_backward(family, stock, row) for row in rows])
    assert not any("forward" in vars(block) for block in family.blocks(stock))
    wanted = {
        name: w.grad / len(rows) for name, w in stock.named_parameters() if w.grad is not None
    }

    batch = checks.batch_of(rig, *CAPTIONS)
    assert_near(predict_and_backward(family, full, batch), expected)
    gradients = {name: w.grad for name, w in full.named_parameters() if w.grad is not None}
    assert gradients.keys() == wanted.keys()
    # Some are zero but for rounding, such as that of a key's bias.
    least = 1e-6 * max(each.norm() for each in wanted.values())
    for name, gradient in gradients.items():
        assert (gradient - wanted[name]).norm() <= 1e-3 * wanted[name].norm() + least, name

    assert_near(rig.denoiser.predict(batch), expected)
    gradients = adapter.split(rig.loss_and_gradient(Batch.unpack(batch))[1] / len(rows))
    for layer in adapter.layers:
        of_weight = adapter.scales[layer] * wanted[f"{layer}.weight"]
        assert_near(gradients[f"{layer}.up"], of_weight @ factors[f"{layer}.down"].T, 1e-3)
        assert_near(gradients[f"{layer}.down"], factors[f"{layer}.up"].T @ of_weight, 1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_is_kept_under_gradient_checkpointing(rig, name, monkeypatch):
    assert checks.check_kept_attention(rig, name, monkeypatch) == 0
