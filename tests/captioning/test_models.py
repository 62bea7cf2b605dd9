"""What goes into the tagger and the mask models, and what is made of their answers."""

import numpy as np
import pytest
from PIL import Image

from impasto.captioning.masker import Masker
from impasto.captioning.models import DamagedModel, WrongModel
from impasto.captioning.request import CaptionRequest
from impasto.captioning.routing import CPU, Route
from impasto.captioning.runtime import Runtime
from impasto.captioning.tagger import Tagger
from tests.support import random_captioners
from tests.support.random_captioners import save_masker, save_tagger, subject_on_dark


def tags_of(folder, colour, size=(100, 100), **options):
    request = CaptionRequest(folder=folder, captioner="tags", **options)
    model = Tagger(Runtime(Route(CPU, "")), folder / "model.onnx", request)
    return model.run([model.prepare(Image.new("RGB", size, colour))])[0]


def test_the_tags_that_name_what_is_learned_are_left_out(tmp_path):
    folder = save_tagger(
        tmp_path, tags=[(n.replace("red_theme", "red_hair"), k) for n, k in random_captioners.TAGS]
    )
    assert tags_of(folder, (120, 0, 100), purpose="style") == "red hair, blue theme"
    assert tags_of(folder, (120, 0, 100), purpose="character") == "blue theme"


def mask_of(file, picture):
    model = Masker(Runtime(Route(CPU, "")), file)
    return model.run([model.prepare(picture)])[0]


@pytest.mark.parametrize(
    ("colour", "size", "options", "expected"),
    [
        ((200, 0, 0), (100, 100), {}, "red theme"),
        ((0, 0, 200), (100, 100), {}, "blue theme"),
        # 0.35 of 255 is 89.25.
        ((90, 0, 89), (100, 100), {}, "red theme"),
        ((100, 0, 140), (100, 100), {}, "blue theme, red theme"),
        ((100, 0, 140), (100, 100), {"threshold": 0.5}, "blue theme"),
        ((200, 0, 0), (300, 100), {}, "white corner, red theme"),
        ((200, 0, 0), (40, 20_000), {"threshold": 0.999}, "white corner"),
        ((0, 200, 0), (100, 100), {}, "green theme, ^_^"),
        ((0, 0, 250), (100, 100), {}, "blue theme, hatsune miku (cosplay)"),
        ((0, 0, 250), (100, 100), {"character_threshold": 0.9}, "blue theme"),
        ((0, 0, 250), (100, 100), {"blocked": (" Blue_Theme",)}, "hatsune miku (cosplay)"),
        ((0, 0, 250), (100, 100), {"blocked": ("* (cosplay)", "blue", "")}, "blue theme"),
    ],
)
def test_tags(tagger, colour, size, options, expected):
    assert tags_of(tagger, colour, size, **options) == expected


def test_a_tag_list_of_another_model_is_refused(tmp_path):
    save_tagger(tmp_path, tags=random_captioners.TAGS[:-1])
    with pytest.raises(WrongModel, match=r"scores 7 tags, and selected_tags\.csv lists 6"):
        tags_of(tmp_path, "red")


def test_models_with_other_inputs_are_refused(tmp_path, tagger):
    with pytest.raises(WrongModel, match=r"takes input \(float32, any x 448 x 448 x 3\)"):
        mask_of(tagger / "model.onnx", subject_on_dark())
    save_masker(tmp_path / "model.onnx")
    with pytest.raises(WrongModel, match=r"not a WD tagger.*1 x 3 x 64 x 64"):
        tags_of(tmp_path, "red")


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_off_graph_is_named(tmp_path, share):
    file = save_tagger(tmp_path) / "model.onnx"
    whole = file.read_bytes()
    file.write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(DamagedModel, match="cut off or damaged"):
        tags_of(tmp_path, "red")


@pytest.mark.parametrize(
    ("name", "around", "logits"),
    [
        ("model.onnx", random_captioners.IMAGENET_SUBJECT, True),
        ("u2netp.onnx", ((1 - 0.485) / 0.229, (0.2 - 0.406) / 0.225), False),
        ("isnet-general-use.onnx", (0.5, -0.3), False),
        ("isnet-anime.onnx", (1 - 0.485, 0.2 - 0.406), False),
        ("isnetis.onnx", (200 / 255, 40 / 255), False),
    ],
)
def test_each_mask_model_gets_its_own_pixels(tmp_path, name, around, logits):
    # A blurred edge would ring, and raise the brightest value that some are divided by.
    size = (128, 64) if name == "isnetis.onnx" else (64, 64)
    mask = mask_of(save_masker(tmp_path / name, around, logits), subject_on_dark(size))
    assert mask.size == (64, 64 * size[1] // size[0])
    expected = np.asarray(subject_on_dark(mask.size))[:, :, 0] > 100
    assert np.mean((np.asarray(mask) > 250) == expected) > 0.95
    assert np.mean((np.asarray(mask) < 5) != expected) > 0.95


def test_a_flat_answer_is_not_stretched_into_noise(tmp_path):
    file = save_masker(tmp_path / "model.onnx", random_captioners.IMAGENET_SUBJECT)
    assert mask_of(file, Image.new("RGB", (64, 64), "black")) is None
    assert mask_of(file, Image.new("RGB", (64, 64), random_captioners.SUBJECT)).getextrema() == (
        255,
        255,
    )
