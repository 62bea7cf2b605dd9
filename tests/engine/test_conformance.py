"""Every family against stock diffusers and peft. A new family joins by having a spec."""

import contextlib
import inspect

import diffusers
import peft
import pytest
import torch
from diffusers.loaders import PeftAdapterMixin
from safetensors.torch import load_file

from impasto.engine.link import Interrupted, RunLink
from impasto.engine.loading import load
from impasto.engine.sampling import Sampler
from tests.engine.rig import assert_near, assert_same, at_step

PROMPT, WIDTH, HEIGHT, STEPS = "a red fox, oil on canvas", 128, 64, 4


def stock_pipeline(rig):
    """With the scheduler that our samples use, as a user would swap it in."""
    spec = rig.model.spec
    absent = {name: None for name, entry in rig.model.index.items() if isinstance(entry, list)}
    absent = {name: None for name in absent if name not in spec.components.names()}
    cls = getattr(diffusers, spec.pipelines[-1])
    pipeline = cls.from_pretrained(rig.model.path, **absent)
    ours = rig.family.process.scheduler(STEPS, rig.family.latent_shape(WIDTH, HEIGHT))
    pipeline.scheduler = type(ours).from_config(rig.model.config("scheduler"))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def record_calls(module):
    calls = []

    def record(_, args, kwargs, output):
        named = inspect.signature(type(module).forward).bind(module, *args, **kwargs).arguments
        named |= named.pop("added_cond_kwargs", None) or {}
        tensors = {name: value for name, value in named.items() if torch.is_tensor(value)}
        calls.append(tensors | {"prediction": output[0]})

    module.register_forward_hook(record, with_kwargs=True)
    return calls


def test_conditioning_arguments_predictions_and_picture_equal_the_stock_pipelines(rig, family):
    has_text = family != "ddpm"
    width, height = (WIDTH, HEIGHT) if has_text else (32, 32)
    rig = rig(family, f"sample.width={width}", f"sample.height={height}", f"sample.steps={STEPS}")
    pipeline, components = stock_pipeline(rig), rig.model.spec.components
    stock_calls = record_calls(getattr(pipeline, components.denoiser))
    request = {"prompt": PROMPT, "width": width, "height": height}
    request["guidance_scale"] = rig.settings.sample.guidance
    (expected,) = pipeline(
        **request if has_text else {},
        num_inference_steps=STEPS,
        generator=torch.Generator().manual_seed(5),
        output_type="np",
    ).images

    calls = record_calls(rig.denoiser.module)
    with contextlib.closing(RunLink(rig.run)) as link:
        sampler = Sampler(rig.denoiser, rig.texts(PROMPT), [PROMPT], rig.dtype, link)
        pixels = sampler.decode(sampler.denoise(PROMPT, 5, lambda: None))

    assert len(calls) == len(stock_calls) == STEPS
    for ours, stock in zip(calls, stock_calls, strict=True):
        assert ours.keys() == stock.keys()
        for name, value in ours.items():
            # With guidance, the stock batch has the empty prompt first and ours has it last.
            value = value.flip(0) if len(value) == 2 else value
            wanted = stock[name].float().expand_as(value)
            scale = wanted.abs().max().item()
            torch.testing.assert_close(value, wanted, rtol=0, atol=1e-4 * scale, msg=name)
    picture = pixels[0, :, 0].permute(1, 2, 0).add(1).div(2).clamp(0, 1)
    torch.testing.assert_close(picture, torch.tensor(expected), rtol=0, atol=2e-3)


def test_encoding_is_undone_by_decoding(rig, family):
    """Decoding is held against the pipeline above, so this fixes the scale and the shift."""
    rig = rig(family)
    pixels = torch.rand(1, 3, 1, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0)) * 2 - 1
    name, autoencoder, expected = rig.model.spec.components.autoencoder, None, pixels
    if name:
        autoencoder = load(rig.model, name, rig.device, rig.dtype)
        expected = autoencoder(pixels[:, :, 0]).sample.unsqueeze(2)
    latents = rig.family.encode_media(autoencoder, pixels)
    assert latents.shape[1:] == rig.family.latent_shape(WIDTH, HEIGHT)
    assert_near(rig.family.decode_media(autoencoder, latents), expected)


def test_trial_shapes_are_those_of_a_real_caption(rig, family):
    rig = rig(family)
    shapes = {name: tensor.shape for name, tensor in rig.texts(PROMPT).get(PROMPT).items()}
    assert shapes == rig.family.text_shapes()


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


def test_loss_and_gradients_equal_pefts(rig, family):
    rig = rig(family).disturb_adapter()
    (batch,), adapter = rig.batches().training(1), rig.denoiser.adapter
    loss, gradient = rig.loss_and_gradient(batch)

    stock = load(rig.model, rig.model.spec.components.denoiser, rig.device, rig.dtype)
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules="|".join(adapter.layers))
    peft.inject_adapter_in_model(config, stock)
    twins = {}
    for name, value in adapter.split(adapter.master).items():
        layer, factor = name.rsplit(".", 1)
        twin = {"down": "lora_A", "up": "lora_B"}[factor]
        twins[name] = stock.get_parameter(f"{layer}.{twin}.default.weight")
        twins[name].data.copy_(value)
    expected = torch.nn.functional.mse_loss(rig.family.predict(stock, batch), batch["target"])
    expected.backward()

    assert_near(loss, expected.detach())
    assert_near(gradient, torch.cat([twin.grad.flatten() for twin in twins.values()]))
    for name, part in adapter.split(gradient).items():
        torch.testing.assert_close(part, twins[name].grad, rtol=1e-3, atol=1e-6, msg=name)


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


def test_filling_a_short_batch_changes_nothing(rig, family):
    rig = rig(family, "train.batch_size=9").disturb_adapter()
    (short,), (filled,) = rig.batches().training(1), rig.batches(same_size=True).training(1)
    assert len(short["noisy"]) < len(filled["noisy"]) == 9
    for ours, plain in zip(
        rig.loss_and_gradient(filled), rig.loss_and_gradient(short), strict=True
    ):
        assert_near(ours, plain)


class _DdpmWithAdapters(diffusers.UNet2DModel, PeftAdapterMixin):
    pass


def test_stock_diffusers_reproduces_the_trained_weight_change(rig, family):
    rig = rig(family, "train.steps=2").train()
    path, name = rig.run.adapter("tiny"), rig.model.spec.components.denoiser
    if family == "ddpm":
        module = _DdpmWithAdapters.from_pretrained(rig.model.folder_of(name))
        module.load_lora_adapter(load_file(path), prefix=name, adapter_name="ours")
    else:
        pipeline = stock_pipeline(rig)
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name="ours")
        module = getattr(pipeline, name)

    weights = rig.weights()
    loaded = {n: layer for n, layer in module.named_modules() if hasattr(layer, "lora_A")}
    assert loaded.keys() == {name.rsplit(".", 1)[0] for name in weights}
    assert sum(not key.endswith(".alpha") for key in load_file(path)) == len(weights)
    for name, layer in loaded.items():
        trained = 3 / 4 * weights[f"{name}.up"].flatten(1) @ weights[f"{name}.down"].flatten(1)
        change = layer.get_delta_weight("ours").flatten(1)
        # A layer that sees a single token has next to no gradient, and its change underflows.
        assert (change - trained).norm() <= 2e-3 * trained.norm() + 1e-6
    assert max(layer.get_delta_weight("ours").abs().max() for layer in loaded.values()) > 1e-4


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
