"""The cache, long captions, and the variety that must survive caching."""

import shutil

import pytest
import torch
from PIL import Image

from impasto.engine.encoding import encoders
from impasto.engine.encoding.cache import CacheEntryLost
from impasto.engine.encoding.encoders import Encoders
from impasto.engine.encoding.latents import Latents
from impasto.engine.families import clip
from impasto.engine.loading.loader import load, load_frozen
from impasto_system.errors import ImpastoError, Refused
from impasto_system.home import cache_folder
from tests.support.rig import assert_near, assert_same
from tests.support.training import change_weights, scale_all

pytestmark = pytest.mark.heavy

LONG = ", ".join(f"detail {number}" for number in range(30))


@pytest.fixture
def encoded(monkeypatch):
    """How many captions and pictures were encoded since the last call."""
    kinds, run = [], Encoders._run_together

    def counted(*arguments):
        entries = run(*arguments)
        kinds.extend("latent" in entry for entry in entries)
        return entries

    def take():
        counts = kinds.count(False), kinds.count(True)
        kinds.clear()
        return counts

    monkeypatch.setattr(Encoders, "_run_together", counted)
    return take


def epoch_of(rig):
    batches = rig.batches()
    return [batch.pack() for step in range(1, 7) for batch in batches.training(step)]


def test_a_first_start_loads_each_part_once(rig, monkeypatch):
    loaded = []

    def noted(model, name, *arguments):
        loaded.append(name)
        return load_frozen(model, name, *arguments)

    monkeypatch.setattr(encoders, "load_frozen", noted)
    epoch_of(rig("sd15"))
    assert sorted(loaded) == ["text_encoder", "tokenizer", "vae"]


def test_only_what_changed_is_encoded_again(rig, pictures, tiny_model, tmp_path, home, encoded):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "model")
    files = sorted(pictures.glob("*.png"))
    for number, file in enumerate(files):
        file.with_suffix(".txt").write_text(f"sunset {number}")

    def again(*assignments):
        batches = epoch_of(rig("sd15", *assignments, model=model))
        return encoded(), batches

    assert again()[0] == (10, 9)
    assert again()[0] == (0, 0)
    files[0].rename(pictures / "renamed.png")
    files[0].with_suffix(".txt").rename(pictures / "renamed.txt")
    assert again()[0] == (0, 0)
    files[1].with_suffix(".txt").write_text("another caption")
    assert again()[0] == (1, 0)
    Image.open(files[2]).rotate(180).save(files[2])
    assert again()[0] == (0, 1)
    assert again("data.resolution=64")[0] == (0, 9)
    change_weights(model / "vae", scale_all)
    assert again()[0] == (0, 9)
    change_weights(model / "text_encoder", scale_all)
    counts, from_cache = again()
    assert counts == (10, 0)
    shutil.rmtree(cache_folder())
    assert_same(again()[1], from_cache)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_entry_is_made_again(rig, home, encoded, damage):
    before = epoch_of(rig("ddpm"))
    encoded()
    entry = next(cache_folder().glob("encoded/latents/*/*"))
    entry.write_bytes(damage(entry.read_bytes()))
    assert_same(epoch_of(rig("ddpm")), before)
    assert encoded() == (0, 1)


def test_namesakes_have_their_own_entries_and_a_left_over_one_is_not_used(rig, pictures, encoded):
    def levels():
        subject = rig("ddpm", "validation.pictures=0", "train.batch_size=1")
        latents = Latents(subject.family, subject.device, subject.plan)
        subject.batches()
        return [latents.get(each, False)["latent"].mean().item() for each in subject.data.train]

    for file in pictures.iterdir():
        file.unlink()
    for name, colour in (("a.bmp", "black"), ("a.png", "white")):
        Image.new("RGB", (32, 32), colour).save(pictures / name)
    assert (levels(), encoded()) == ([-1, 1], (0, 2))
    (pictures / "a.bmp").unlink()
    assert (levels(), encoded()) == ([1], (0, 0))


def test_a_cache_that_is_cleared_during_a_run_costs_no_step(rig, home):
    def clear(event, _):
        if event.kind == "step" and event.step == 1:
            shutil.rmtree(cache_folder())

    broken = rig("ddpm", "train.steps=8")
    with pytest.raises(CacheEntryLost):
        broken.train(clear)
    assert broken.events("checkpoint")[-1].step == broken.events("step")[-1].step
    assert_same(broken.train().weights(), rig("ddpm", "train.steps=8", name="b").train().weights())


def test_an_autoencoder_that_overflows_in_fp16_is_widened(rig, tiny_model, tmp_path):
    def enlarge(weights):
        for side in ("encoder", "decoder"):
            weights[f"{side}.conv_in.weight"].sign_().mul_(30_000)

    model = shutil.copytree(tiny_model("sd15"), tmp_path / "model")
    change_weights(model / "vae", enlarge)
    narrow = rig("sd15", "train.steps=1", "sample.every=1", model=model, precision="fp16")
    autoencoder = load(narrow.model, "vae", narrow.device, narrow.dtype)
    assert not autoencoder.encode(torch.ones(1, 3, 16, 16).half()).latent_dist.mean.isfinite().all()
    (ours,), (wide,) = narrow.batches().training(1), rig("sd15", model=model).batches().training(1)
    assert_near(ours.inputs["noisy"].float(), wide.inputs["noisy"], 1e-2)
    sample = Image.open(narrow.run.samples / narrow.train().events("sample")[0].file)
    assert len(sample.getcolors(10**6)) > 100


def test_damaged_weights_are_named_and_nothing_is_cached(rig, tiny_model, tmp_path, home):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "model")
    change_weights(model / "vae", lambda weights: weights["quant_conv.bias"].fill_(torch.nan))
    with pytest.raises(ImpastoError, match="vae gives values that are not finite"):
        rig("sd15", model=model).batches()
    assert not list(cache_folder().glob("encoded/latents/*/*"))


@pytest.mark.parametrize("component", ["unet", "vae", "text_encoder"])
def test_weights_that_lack_a_layer_are_refused(rig, tiny_model, tmp_path, component):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "model")
    change_weights(model / component, lambda weights: weights.popitem())
    with pytest.raises(Refused, match=f"{component} lack some of the layers"):
        rig("sd15", model=model).train()


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_the_end_of_a_long_caption_reaches_the_model(rig, family):
    texts = rig(family).texts(LONG + " cat", LONG + " dog")
    cat, dog = texts.get(LONG + " cat")["text"], texts.get(LONG + " dog")["text"]
    assert len(cat) == 2 * 77
    assert_same(cat[:77], dog[:77])
    assert not torch.allclose(cat[77:], dog[77:])


def test_each_chunk_is_what_the_tokenizer_makes_of_its_words(rig):
    rig = rig("sd15")
    tokenizer, encoder = (
        load(rig.model, n, rig.device, rig.dtype) for n in rig.family.components.text
    )
    parts = {"tokenizer": tokenizer, "text_encoder": encoder}
    chunks = clip.encode(parts, "sun " * 75 + "red fox", 600).last_hidden_state
    stock = tokenizer(["sun " * 75, "red fox"], padding="max_length", return_tensors="pt")
    assert_same(chunks, encoder(stock.input_ids).last_hidden_state)


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_a_short_caption_trains_the_same_beside_long_ones(rig, pictures, family):
    rig_alone = rig(family, "validation.pictures=0", "train.batch_size=1").disturb_adapter()
    alone = rig_alone.batches().training(1)
    drawn = rig_alone.batches()._sampler.batch(0)[0].example.file
    other = next(file for file in sorted(pictures.glob("*.png")) if file != drawn)
    other.with_suffix(".txt").write_text(LONG)
    padded = rig(family, "validation.pictures=0", "train.batch_size=1").batches().training(1)
    assert (alone[0].inputs["text"].shape[1], padded[0].inputs["text"].shape[1]) == (77, 154)
    assert_near(rig_alone.loss_and_gradient(*padded)[1], rig_alone.loss_and_gradient(*alone)[1])


@pytest.mark.parametrize("family", ["sd15", "flux1"])
def test_a_caption_that_is_cut_is_named_before_the_first_step(rig, pictures, family):
    (pictures / "sunset-00003.txt").write_text("word " * 700)
    rig = rig(family, "train.steps=1").train()
    (cut,) = [event for event in rig.events("notice") if "too long" in event.message]
    assert "sunset-00003.png" in cut.message
    assert cut.time < rig.events("step")[0].time


def test_flip_dropout_and_shuffling_vary_what_is_drawn_from_the_cache(rig, pictures):
    for file in sorted(pictures.glob("*.png"))[1:]:
        file.unlink()
    next(pictures.glob("*.png")).with_suffix(".txt").write_text("sky, sun, sea, hills, birds")
    options = ["data.flip=true", "data.caption_dropout=0.25", "data.shuffle_tags=true"]
    rig = rig("sdxl", "validation.pictures=0", "model.prediction=v", *options)
    batches, scheduler = rig.batches(), rig.family.process._signal
    drawn = [batches.training(step)[0] for step in range(1, 201)]

    def clean(batch):
        signal = scheduler[int(batch.inputs["timestep"])]
        return signal**0.5 * batch.inputs["noisy"] - (1 - signal) ** 0.5 * batch.target

    like_the_first = sum(torch.allclose(clean(b), clean(drawn[0]), atol=1e-4) for b in drawn)
    assert 70 < like_the_first < 130
    assert 30 < sum(not batch.inputs["text"].any() for batch in drawn) < 70
    captions = rig.data.train[0].captions
    assert len({batch.inputs["text"].sum().item() for batch in drawn}) == len(captions) + 1 > 3


def test_sdxl_is_told_each_pictures_size_and_crop(rig, pictures):
    for file in pictures.glob("*"):
        file.unlink()
    Image.new("RGB", (300, 256), "red").save(pictures / "wide.png")
    (batch,) = rig("sdxl", "validation.pictures=0").batches().training(1)
    assert batch.inputs["time_ids"].tolist() == [[256, 300, 0, 11, 128, 128]]
