"""What a transformer family's `predict` owes the fast and lean paths."""

import functools
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from impasto.engine.device import attention
from impasto.engine.device.fusion import use_fusion
from impasto.engine.device.policy import apply_policy
from impasto.engine.loading.loader import empty_model
from impasto.engine.tensors import stack, to_device
from impasto.engine.training.loss import Batch
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from tests.support.rig import assert_near

SHORT, LONG = "a fox", "a red fox asleep in deep snow under a pine, oil on canvas"


class NothingFromTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor)
        result = function(*args, **kwargs or {})
        for value in tree_leaves((args, kwargs, result)):
            assert not torch.is_tensor(value) or value.is_meta, function
        return result


def batch_of(rig, *captions, size=(128, 64)):
    """A row's noise and source follow from its caption, whatever batch it is in."""
    family, texts = rig.family, rig.texts(*captions)
    frames = rig.model.spec.first_frames + (rig.model.spec.frame_step or 0)
    shapes = dict.fromkeys(("noisy", "target"), family.latent_shape(*size, frames))
    shapes |= family.source_shapes(*size, frames)
    rows = []
    for caption in captions:
        generator = torch.manual_seed(len(caption))
        row = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        row |= {name: row[name].to(rig.dtype) for name in shapes.keys() - {"target"}}
        row["weight"] = torch.ones(())
        # Both are exact in bf16, to which diffusers' models round them.
        row["timestep"] = torch.tensor(500.0 if caption == SHORT else 250.0)
        rows.append(row | texts.get(caption, texts.padded_length(captions)))
    return stack(rows)


def check_capturable(rig, **extra):
    """Reading a value raises on the meta device, and the mode catches what comes from the CPU."""
    model = empty_model(rig.model, "transformer").to("meta")
    for captions in ([SHORT], [SHORT, LONG]):
        batch = batch_of(rig, *captions)
        batch |= {name: torch.stack([value] * len(captions)) for name, value in extra.items()}
        batch = to_device(batch, torch.device("meta"))
        with NothingFromTheHost():
            prediction = rig.family.predict(model, batch)
        assert prediction.shape == batch["noisy"].shape
        prediction.sum().backward()


def check_padding_changes_nothing(rig, monkeypatch):
    padded, rows = batch_of(rig, SHORT, LONG), [batch_of(rig, each) for each in (SHORT, LONG)]
    assert not padded["text_mask"].all()
    together = rig.denoiser.predict(padded)
    attend = torch.nn.functional.scaled_dot_product_attention

    def unmasked(query, key, value, attn_mask=None, **options):
        assert attn_mask is None
        return attend(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", unmasked)
    for prediction, row in zip(together, rows, strict=True):
        assert_near(prediction, rig.denoiser.predict(row)[0], 1e-5)


def check_kept_attention(rig, family, monkeypatch):
    """Checkpointed blocks that keep attention's output give the same gradient, for less work."""
    stock = attention._stock_attention
    kernel, batch = mock.Mock(wraps=stock), Batch.unpack(batch_of(rig(family), SHORT, LONG))
    monkeypatch.setattr(functional, "scaled_dot_product_attention", stock)
    monkeypatch.setattr(attention, "_stock_attention", kernel)
    # An earlier test may have left only math attention allowed, which keeps nothing.
    apply_policy(get_backend("cpu").policy(Host(), None))
    attention.use_attention("flash")

    def run(**plan):
        kernel.reset_mock()
        return rig(family, **plan).disturb_adapter().loss_and_gradient(batch)[1], kernel.call_count

    (exact, once), (_, twice) = run(), run(stream=1)
    gradient, calls = run(stream=1, keep_attention=True)
    assert_near(gradient, exact, 1e-5)
    assert calls < twice
    return calls - once


def check_lean_paths(rig, family, monkeypatch, *settings):
    """Streamed, quantized and compiled at once, in bf16, against the plain path.

    Another bucket, with another length of caption, must compile nothing more.
    """
    graphs, counts = [], []
    counting = functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g.forward)
    monkeypatch.setattr(torch, "compile", counting)
    torch.compiler.reset()
    plain = rig(family, *settings).disturb_adapter()
    lean = rig(family, *settings, precision="bf16", weights="int8", stream=1, stream_text=True)
    lean.disturb_adapter()
    for size, caption in (((128, 64), LONG), ((128, 192), f"{LONG}, at dusk, seen from afar")):
        exact, rounded = (
            Batch.unpack(batch_of(each, SHORT, caption, size=size)) for each in (plain, lean)
        )
        use_fusion(False)
        wanted = plain.loss_and_gradient(exact)[1]
        use_fusion(True)
        gradient = lean.loss_and_gradient(rounded)[1]
        counts.append(len(graphs))
        assert_near(gradient, wanted, 0.1)
        assert all(part.any() for part in plain.denoiser.adapter.split(wanted).values())
    assert counts[0] == counts[1] > 0
