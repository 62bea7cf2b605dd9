"""Adapter dropout against kohya's and LyCORIS's formulas, and within a step."""

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d

from impasto.engine.adapters.dropout import Draws, LayerDropout
from impasto.engine.adapters.layers import project
from impasto.settings.adapter import AdapterSettings
from tests.support.adapted import adapted, gradient_of
from tests.support.rig import assert_near, assert_same

pytestmark = pytest.mark.heavy

ALL = {"dropout": 0.2, "rank_dropout": 0.25, "module_dropout": 0.3}
IN_A_RUN = [f"adapter.{name}={share}" for name, share in ALL.items()]
KINDS = ["lora", "dora", "loha", "lokr"]


def masks(seed, shape=(64, 50, 16), layers=8, **shares):
    draws = Draws(torch.tensor(seed), AdapterSettings(**shares), layers, shape[-1])
    return torch.stack([LayerDropout(draws, n).on_hidden(torch.ones(shape)) for n in range(layers)])


def assert_independent(kept, share):
    """Along every axis, neighbours are dropped together only as often as chance has it."""
    dropped = kept == 0
    assert dropped.float().mean() == pytest.approx(share, abs=0.02)
    for axis, size in enumerate(dropped.shape):
        both = dropped.narrow(axis, 0, size - 1) & dropped.narrow(axis, 1, size - 1)
        assert both.float().mean() == pytest.approx(share**2, abs=0.015)


def test_network_dropout_drops_single_values_and_keeps_the_mean():
    kept = torch.stack([masks(seed, dropout=0.2) for seed in range(3)])
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.8])
    assert_independent(kept, 0.2)


def test_rank_dropout_drops_a_rank_for_a_whole_picture_and_keeps_the_mean():
    kept = torch.stack([masks(seed, rank_dropout=0.25) for seed in range(3)])
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert_same(kept, kept[:, :, :, :1].expand_as(kept))
    assert_independent(kept[:, :, :, 0], 0.25)


def test_module_dropout_drops_whole_layers_and_scales_nothing():
    kept = torch.stack([masks(seed, (2, 3), 100, module_dropout=0.3) for seed in range(60)])
    assert kept.unique().tolist() == [0, 1]
    assert_same(kept, kept[..., :1, :1].expand_as(kept))
    assert_independent(kept[..., 0, 0], 0.3)


def test_loras_of_one_input_equal_the_formula_forward_and_backward():
    module, adapter = adapted([nn.Linear(8, 6) for _ in range(5)], **ALL)
    x = torch.randn(3, 5, 8, requires_grad=True)
    wanted = [x, *adapter.parameters.values()]
    expected = torch.cat(
        [
            layer.base(x) + 3 / 4 * (x @ layer.down.T * mask) @ layer.up.T
            for layer, mask in zip(module, masks(7, (3, 5, 4), 5, **ALL), strict=True)
        ]
    )
    with adapter.dropping(torch.tensor(7)):
        ours = torch.cat(project(x, *module))
        gradients = torch.autograd.grad(ours.square().sum(), wanted)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.square().sum(), wanted))
    assert not torch.allclose(torch.cat(project(x, *module)), ours)


def test_a_convolution_drops_channels_of_its_hidden_layer():
    (layer,), adapter = adapted([nn.Conv2d(8, 6, 3, 1, 1)], dropout=0.2, rank_dropout=0.25)
    x, (mask,) = torch.randn(3, 8, 5, 7), masks(7, (3, 5, 7, 4), 1, dropout=0.2, rank_dropout=0.25)
    hidden = conv2d(x, layer.down, padding=1) * mask.permute(0, 3, 1, 2)
    with adapter.dropping(torch.tensor(7)):
        assert_near(layer(x) - layer.base(x), 3 / 4 * conv2d(hidden, layer.up))


@pytest.mark.parametrize("method", ["loha", "lokr"])
@pytest.mark.parametrize("base", [nn.Linear(8, 400), nn.Conv2d(8, 400, 3)], ids=["linear", "conv"])
def test_lycoris_rank_dropout_zeroes_rows_of_the_change_unscaled(method, base):
    (layer,), adapter = adapted([base], method, rank_dropout=0.25)
    x = torch.randn(2, 8, *([4, 4] if isinstance(base, nn.Conv2d) else []))
    whole = layer(x) - base(x)
    with adapter.dropping(torch.tensor(7)):
        change = layer(x) - base(x)
    kept = change.transpose(0, 1).flatten(1).any(1)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.06)
    assert_same(change[:, kept], whole[:, kept])


@pytest.mark.parametrize("method", KINDS)
def test_a_dropped_layer_is_the_frozen_one_and_learns_nothing(method):
    (layer,), adapter = adapted([nn.Linear(8, 6)], method, module_dropout=0.5)
    x, outcomes = torch.randn(3, 8), set()
    whole = layer(x)
    for seed in range(8):
        with adapter.dropping(torch.tensor(seed)):
            is_kept = bool(gradient_of(adapter, layer(x)).any())
            torch.testing.assert_close(layer(x), whole if is_kept else layer.base(x))
        outcomes.add(is_kept)
    assert outcomes == {True, False}


@pytest.mark.parametrize("method", KINDS)
def test_it_neither_draws_nor_waits_for_a_value(method):
    """A graph could capture neither. Reading a value raises on the meta device."""
    module, adapter = adapted([nn.Conv2d(8, 6, 3), nn.Linear(4, 4)], method, **ALL)
    x, random_state = torch.randn(2, 8, 6, 6), torch.get_rng_state()
    with adapter.dropping(torch.tensor(7)):
        gradient_of(adapter, module(x))
    assert_same(torch.get_rng_state(), random_state)
    with adapter.dropping(torch.tensor(7, device="meta")):
        module.to("meta")(x.to("meta")).sum().backward()


@pytest.mark.usefixtures("shared_encodings")
@pytest.mark.parametrize("family", ["sd15", "flux1"])
def test_steps_drop_the_same_when_recomputed_and_evaluation_drops_nothing(rig, family):
    plain = rig(family).disturb_adapter()
    kept, recomputed = (rig(family, *IN_A_RUN, recompute=n).disturb_adapter() for n in (0, 1))
    batches = kept.batches()
    (batch,), (later,), (usual,) = *map(batches.training, (1, 2)), plain.batches().training(1)
    gradient = kept.training.warm_up(batch)["gradient"]
    assert_near(recomputed.training.warm_up(batch)["gradient"], gradient)
    assert torch.dist(plain.training.warm_up(usual)["gradient"], gradient) > 0.2 * gradient.norm()
    assert batch.inputs["dropout_seed"][0] != later.inputs["dropout_seed"][0]
    assert_same(kept.training.evaluate(batch), plain.training.evaluate(usual))
