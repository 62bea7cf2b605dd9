"""A slider's two objectives, its signed strength, and the pictures that it draws for itself."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import mse_loss

from impasto.engine import jobs
from impasto.engine.link import Interrupted
from impasto.engine.loading.loader import load
from impasto.models.specs import family_spec
from impasto.planning.forecast import needs_pairs
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.testbench.form import BenchForm, Entry
from impasto.runs.testbench.variants import find_variants
from impasto_system.home import cache_folder
from impasto_system.progress import SILENT
from tests.support.rig import assert_near, assert_same, assert_static, at_step
from tests.support.sliders import NO_PICTURES, PROMPTS, pairs_of
from tests.support.stock import families_and_variants, stock_for

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

SMALL = "data.resolution=64", "sample.guidance=1"
PICTURE_FAMILIES = [
    name
    for name in families_and_variants()
    if not (family_spec(name).frame_step or needs_pairs(family_spec(name)) or "/" in name)
]


@pytest.fixture(autouse=True)
def few_drawn(monkeypatch):
    monkeypatch.setattr("impasto.dataset.examples.training_set._DRAWN_PICTURES", 3)


@pytest.fixture(params=["prompts", "pairs"])
def source(request, pictures):
    return (*PROMPTS, *NO_PICTURES) if request.param == "prompts" else pairs_of(pictures)


def prepared(rig):
    """The run's batches, and its trainer with an adapter that is no longer zero."""
    _, batches, rig.training = jobs.prepare(
        rig.family, rig.data, rig.plan, rig.device, SILENT, 0, None
    )
    return batches, rig.disturb_adapter().training


def plain(inputs):
    return {name: t for name, t in inputs.items() if "." not in name and name != "strength"}


def merged_prediction(rig, inputs, strength):
    """The prediction of a fresh model with the adapter merged in, differentiable in the adapter."""
    module = load(rig.model, rig.family.components.denoiser, rig.device, rig.dtype)
    factors = rig.denoiser.adapter.parameters
    for path in rig.denoiser.adapter.layers:
        layer = module.get_submodule(path)
        weight = layer.weight.detach()
        change = factors[f"{path}.up"].flatten(1) @ factors[f"{path}.down"].flatten(1)
        del layer.weight
        layer.weight = weight + strength * 3 / 4 * change.view_as(weight)
    return rig.family.predict(module, inputs)


def assert_trains_on(rig, batch, loss):
    adapter = rig.denoiser.adapter
    adapter.add_gradient_of(loss)
    expected = adapter.gradient.clone()
    adapter.gradient.zero_()
    assert_near(rig.training.evaluate(batch)[0], loss.detach(), 1e-3)
    assert_near(rig.training._accumulate(batch.pack())[0], loss.detach(), 1e-3)
    assert_near(adapter.gradient, expected, 1e-2)


@pytest.mark.parametrize("family", [name for name in PICTURE_FAMILIES if name != "ddpm"])
def test_prompts_move_the_frozen_prediction_along_their_difference(rig, family):
    rig = rig(family, *PROMPTS, *NO_PICTURES, *SMALL, "slider.guidance=2", recompute=1)
    batches, trainer = prepared(rig)
    (batch,) = batches.training(1)
    own, texts = plain(batch.inputs), rig.texts("a pale sky", "a dark red sky")
    frozen = load(rig.model, rig.family.components.denoiser, rig.device, rig.dtype)

    def frozen_with(prompt):
        text = {name: torch.stack([t] * len(batch.weight)) for name, t in texts.get(prompt).items()}
        unmasked = {name: t for name, t in own.items() if name != "text_mask"}
        return rig.family.predict(frozen, unmasked | text)

    with torch.no_grad():
        middle = rig.family.predict(frozen, own)
        change = 2 * (frozen_with("a dark red sky") - frozen_with("a pale sky"))
    more, less = trainer.denoiser.sides(batch)
    assert_near(more.target - middle, change, 1e-2)
    assert_near(less.target - middle, -change, 1e-2)
    assert [side.inputs["strength"][0] for side in (more, less)] == [1, -1]
    assert_static(lambda: trainer._accumulate(batch.pack()))


def test_each_side_of_the_prompts_loss_is_the_merged_models_at_its_strength(rig):
    rig = rig("sd15", *PROMPTS, *NO_PICTURES, *SMALL, recompute=1)
    batches, trainer = prepared(rig)
    (batch,) = batches.training(1)
    errors = [
        mse_loss(merged_prediction(rig, plain(batch.inputs), strength), side.target)
        for strength, side in zip((1, -1), trainer.denoiser.sides(batch), strict=True)
    ]
    assert_trains_on(rig, batch, batches.step_weight(1) * sum(errors) / 2)


@pytest.mark.parametrize("family", ["sd15", "ddpm", "flux2-klein"])
def test_a_pair_is_two_plain_losses_with_one_noise_and_opposite_strengths(rig, pictures, family):
    """FLUX.2 klein can edit, and must not be shown the other picture."""
    options = "validation.pictures=0", "train.batch_size=1", "data.flip=true"
    pairs, less = pairs_of(pictures), pictures.with_name("less")
    subject = rig(family, *pairs, *options, "data.resolution=32", recompute=1)
    batches, _ = prepared(subject)
    for caption in pictures.glob("*.txt"):
        shutil.copy(caption, less)
    same = "data.resolution=32", "noise.mix=fixed", *options
    same += ("noise.distribution=uniform", "noise.shift=3") if family == "flux2-klein" else ()
    loss = 0
    for strength, folder in ((1, pictures), (-1, less)):
        (alone,) = (
            rig(family, f"data.folders=['{folder}']", *same, name="one").batches().training(1)
        )
        loss += mse_loss(merged_prediction(subject, alone.inputs, strength), alone.target) / 2
    assert_trains_on(subject, batches.training(1)[0], loss)


def test_a_paused_slider_ends_on_the_weights_of_an_unbroken_one(rig, source):
    options = *source, *SMALL, "adapter.dropout=0.1"
    unbroken = rig("sd15", *options, name="unbroken").train()
    paused = rig("sd15", *options, "sample.every=2", "slider.strengths=[-1, 0.5]")
    with pytest.raises(Interrupted):
        paused.train(at_step(2, "pause"))
    # The pictures are drawn again, and not by the adapter as it then stands.
    shutil.rmtree(cache_folder() / "encoded" / "drawn", ignore_errors=True)
    assert_same(paused.train().weights(), unbroken.weights())
    assert not paused.events("judgement")
    assert not paused.events("verdict")


def test_samples_are_what_stock_diffusers_draws_at_each_strength(rig):
    options = "sample.every=4", "slider.strengths=[-2, 0, 1]", "train.learning_rate=0.03"
    rig = rig("sd15", *PROMPTS, *NO_PICTURES, "data.resolution=64", *options).train()
    samples = [each for each in rig.events("sample") if each.step == 4]
    assert [each.title for each in samples] == ["-2: a sky", "0: a sky", "+1: a sky"]
    assert find_checkpoint(rig.run).metadata.method == "lora"
    as_file = BenchForm(entries=[Entry(path=rig.run.adapter("tiny"))], model=str(rig.model.path))
    assert [each.strength for each in find_variants(as_file)] == [-1, -0.5, 0, 0.5, 1]
    stock = stock_for(rig)
    pipeline, pictures = stock.pipeline(), []
    pipeline.load_lora_weights(rig.run.path, weight_name="tiny.safetensors", adapter_name="ours")
    for sample in samples:
        pipeline.set_adapters("ours", sample.strength)
        with Image.open(rig.run.samples / sample.file) as file:
            pictures.append(torch.tensor(np.array(file)) / 255)
            assert (f":{sample.strength:g}>" in file.info["parameters"]) == bool(sample.strength)
        expected = stock.draw(pipeline, "a sky", None, sample.seed)[0]
        torch.testing.assert_close(pictures[-1], expected, rtol=0, atol=0.01)
    assert min((pictures[1] - other).abs().max() for other in pictures[::2]) > 0.05


def test_pictures_that_were_drawn_at_another_clip_skip_are_not_used(rig):
    def drawn(*options):
        subject = rig("sd15", *PROMPTS, *NO_PICTURES, *SMALL, *options)
        inputs, *_ = jobs.prepare(
            subject.family, subject.data, subject.plan, subject.device, SILENT, 0, None
        )
        return inputs.latents.get(subject.data.train[0], mirrored=False)["latent"]

    assert not torch.equal(drawn(), drawn("model.clip_skip=2"))


def test_block_swap_changes_neither_the_drawn_pictures_nor_the_gradient(rig):
    def gradient(**plan):
        shutil.rmtree(cache_folder() / "encoded" / "drawn", ignore_errors=True)
        batches, trainer = prepared(rig("chroma", *PROMPTS, *NO_PICTURES, *SMALL, **plan))
        return trainer.warm_up(*batches.training(1))["gradient"]

    assert_near(gradient(stream=1), gradient())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("stream", [0, 1])
def test_a_graph_captures_both_sides_and_every_sample_strength(rig, source, stream):
    options = *source, *SMALL, "train.steps=12", "sample.every=12"
    plan = {"device": "cuda", "stream": stream}
    eager = rig("flux1", *options, name="eager", **plan).train()
    captured = rig("flux1", *options, graph=True, **plan).train()
    assert "capture failed" not in captured.notices()
    assert captured.losses() == pytest.approx(eager.losses(), rel=2e-3)
    for sample in captured.events("sample"):
        ours, theirs = (
            np.array(Image.open(r.run.samples / sample.file)) for r in (captured, eager)
        )
        assert np.abs(ours.astype(int) - theirs).max() <= 4
