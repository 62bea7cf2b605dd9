"""Every family against stock diffusers and peft. A new family joins by having a spec."""

import contextlib

import peft
import pytest
import torch
from safetensors.torch import load_file

from impasto.engine.link import Interrupted, RunLink
from impasto.engine.loading.loader import load
from tests.support.rig import assert_near, assert_same, at_step
from tests.support.stock import stock_class, stock_for

PROMPT, WIDTH, HEIGHT, STEPS = "a red fox, oil on canvas", 128, 64, 4


def test_conditioning_arguments_predictions_and_picture_equal_the_stock_pipelines(rig, family):
    width, height = (WIDTH, HEIGHT) if family != "ddpm" else (32, 32)
    steps = stock_class(family).steps
    rig = rig(family, f"sample.width={width}", f"sample.height={height}", f"sample.steps={steps}")
    stock, components, calls, stock_calls = stock_for(rig), rig.model.spec.components, [], []
    with contextlib.closing(RunLink(rig.run)) as link:
        sampler, source = rig.sampler(PROMPT, link)
        stock.record_calls(rig.denoiser.module, calls)
        pixels = sampler.pixels(PROMPT, 5)

    pipeline = stock.pipeline()
    for name in components.experts.values() or [components.denoiser]:
        stock.record_calls(getattr(pipeline, name), stock_calls)
    expected = stock.draw(pipeline, PROMPT, source, 5)

    stock.compare_calls(calls, stock_calls)
    frames = pixels[0].permute(1, 2, 3, 0).add(1).div(2).clamp(0, 1)
    torch.testing.assert_close(frames, expected, rtol=0, atol=2e-3)


def test_encoding_is_undone_by_decoding(rig, family):
    """Decoding is held against the pipeline above, so this fixes the scale and the shift."""
    rig, generator = rig(family), torch.Generator().manual_seed(0)
    stock = stock_for(rig)
    pixels = torch.rand(1, 3, stock.frames, HEIGHT, WIDTH, generator=generator) * 2 - 1
    name, autoencoder, expected = rig.model.spec.components.autoencoder, None, pixels
    if name:
        autoencoder = load(rig.model, name, rig.device, rig.dtype)
        expected = stock.reconstruct(autoencoder, pixels)
    latents = rig.family.encode_media(autoencoder, pixels)
    assert latents.shape[1:] == rig.family.latent_shape(WIDTH, HEIGHT, stock.frames)
    assert_near(rig.family.decode_media(autoencoder, latents), expected)


@pytest.mark.usefixtures("shared_encodings")
def test_trial_shapes_are_those_of_a_real_batch(rig, family):
    """But for the number of text tokens, which may follow the caption."""
    rig = rig(family)
    ((batch,), subject) = rig.batches().training(1), rig.family
    example = next(
        e
        for e in rig.data.train
        if subject.latent_shape(*e.framing.bucket, e.frames) == batch.inputs["noisy"].shape[1:]
    )
    shapes = subject.text_shapes() | subject.source_shapes(*example.framing.bucket, example.frames)
    own = batch.inputs.keys() - {"noisy", "timestep", "text_mask"}
    assert shapes.keys() == own - subject.picture_conditioning(example.framing).keys()
    for name, shape in shapes.items():
        assert batch.inputs[name].shape[2 if name == "text" else 1 :] == shape[name == "text" :]


@pytest.mark.parametrize(
    "variant",
    [(), ("model.prediction=v",), ("model.prediction=v", "model.zero_terminal_snr=true")],
    ids=["usual", "v", "v-zero-snr"],
)
def test_the_stock_scheduler_fed_our_targets_ends_on_the_clean_latent(rig, family, variant):
    is_diffusion = rig(family).model.spec.objective == "diffusion"
    subject = rig(family, *variant if is_diffusion else ()).family
    shape, generator = subject.latent_shape(WIDTH, HEIGHT), torch.Generator().manual_seed(0)
    clean = torch.rand(shape, generator=generator) - 0.5
    noise = torch.randn(shape, generator=generator)
    scheduler = subject.process.scheduler(STEPS, shape)
    rescale = getattr(scheduler, "scale_model_input", lambda latent, _: latent)
    latent = None
    for timestep in scheduler.timesteps:
        noised = subject.process.add_noise(clean, noise, float(timestep))
        if latent is None:
            latent = noised.latent / rescale(torch.ones(()), timestep)
        assert_near(rescale(latent, timestep), noised.latent, 2e-3)
        latent = scheduler.step(noised.target, timestep, latent).prev_sample
    assert_near(latent, clean, 2e-3)


@pytest.mark.usefixtures("shared_encodings")
def test_loss_and_gradients_equal_pefts(rig, family):
    rig = rig(family).disturb_adapter()
    batches, adapter = rig.batches(), rig.denoiser.adapter
    (batch,) = batches.training(1)
    loss, gradient = (each / batches.step_weight(1) for each in rig.loss_and_gradient(batch))

    stock = load(rig.model, rig.model.spec.components.denoiser, rig.device, rig.dtype)
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules="|".join(adapter.layers))
    peft.inject_adapter_in_model(config, stock)
    twins = {}
    for name, value in adapter.split(adapter.master).items():
        layer, factor = name.rsplit(".", 1)
        twin = {"down": "lora_A", "up": "lora_B"}[factor]
        twins[name] = stock.get_parameter(f"{layer}.{twin}.default.weight")
        twins[name].data.copy_(value)
    expected = torch.nn.functional.mse_loss(rig.family.predict(stock, batch.inputs), batch.target)
    expected.backward()

    assert_near(loss, expected.detach())
    assert_near(gradient, torch.cat([twin.grad.flatten() for twin in twins.values()]))
    for name, part in adapter.split(gradient).items():
        torch.testing.assert_close(part, twins[name].grad, rtol=1e-3, atol=1e-6, msg=name)


@pytest.mark.usefixtures("shared_encodings")
def test_recomputing_blocks_changes_nothing_and_keeps_less(rig, family):
    def run(share):
        subject, kept = rig(family, recompute=share).disturb_adapter(), []
        batches = subject.batches().training(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            return subject.loss_and_gradient(*batches)[1], len(kept)

    (plain, all_kept), (half, some_kept), (whole, few_kept) = run(0), run(0.5), run(1)
    assert_near(half, plain, 1e-6)
    assert_near(whole, plain, 1e-6)
    assert few_kept < some_kept < all_kept


@pytest.mark.usefixtures("shared_encodings")
def test_all_attention_goes_through_the_function_that_the_engine_replaces(rig, family, monkeypatch):
    """Or it would miss the chunks on cards with no fused kernel, and the guard on cuDNN."""
    rig, calls, stock = rig(family), [], torch.nn.functional.scaled_dot_product_attention
    (batch,) = rig.batches().training(1)
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *inputs, **options: calls.append(1) or stock(*inputs, **options),
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        rig.loss_and_gradient(batch)
    names = [event.name for event in profile.events()]
    assert len(calls) == names.count("aten::scaled_dot_product_attention") > 0


@pytest.mark.usefixtures("shared_encodings")
def test_filling_a_short_batch_changes_nothing(rig, family):
    rig = rig(family, "train.batch_size=9").disturb_adapter()
    (short,), (filled,) = rig.batches().training(1), rig.batches(same_size=True).training(1)
    assert len(short.inputs["noisy"]) < len(filled.inputs["noisy"]) == 9
    for ours, plain in zip(
        rig.loss_and_gradient(filled), rig.loss_and_gradient(short), strict=True
    ):
        assert_near(ours, plain)


@pytest.mark.usefixtures("shared_encodings")
def test_stock_diffusers_reproduces_the_trained_weight_change(rig, family):
    rig = rig(family, "train.steps=2").train()
    weights, exported = rig.weights(), set(rig.run.path.glob("tiny*.safetensors"))
    loaded = {
        prefix + name: layer
        for prefix, module in stock_for(rig).load_adapter().items()
        for name, layer in module.named_modules()
        if hasattr(layer, "lora_A")
    }
    assert loaded.keys() == {name.rsplit(".", 1)[0] for name in weights}
    keys = [key for path in exported if "best" not in path.name for key in load_file(path)]
    factors = [key for key in keys if not key.endswith(".alpha")]
    assert sum(3 if ".qkv" in key else 1 for key in factors) == len(weights)
    for name, layer in loaded.items():
        trained = 3 / 4 * weights[f"{name}.up"].flatten(1) @ weights[f"{name}.down"].flatten(1)
        change = layer.get_delta_weight("ours").flatten(1)
        # A layer that sees a single token has next to no gradient, and its change underflows.
        assert (change - trained).norm() <= 2e-3 * trained.norm() + 1e-6
    assert max(layer.get_delta_weight("ours").abs().max() for layer in loaded.values()) > 1e-4


@pytest.mark.usefixtures("short_validation")
def test_a_paused_run_with_samples_ends_on_the_weights_of_an_unbroken_one(rig, family):
    variety = ["data.flip=true", "noise.offset=0.1", "train.schedule=cosine", "train.steps=7"]
    if family != "ddpm":
        variety += ["data.caption_dropout=0.3", "data.shuffle_tags=true"]
    unbroken = rig(family, *variety, name="unbroken").train()
    broken = rig(family, *variety, "sample.every=4")
    for step in (2, 6):
        with pytest.raises(Interrupted):
            broken.train(at_step(step, "pause"))
    broken.train()
    assert_same(broken.weights(), unbroken.weights())
    assert broken.losses() == unbroken.losses()
    assert {event.step for event in broken.events("sample")} == {0, 4, 7}
