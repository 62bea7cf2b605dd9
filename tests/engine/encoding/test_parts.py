"""A crop or a cut is encoded exactly as a file of the same pixels is."""

import numpy as np
import pytest
import torch
from PIL import Image

from impasto.dataset.editing.save_parts import Draft, save_parts
from impasto.dataset.media.parts import Crop, Cut
from impasto.dataset.media.pictures import read_picture
from tests.support.films import plain_film
from tests.support.footage import shot
from tests.support.scans import photo, scanned

pytestmark = pytest.mark.heavy


def cached_latents(rig):
    latents = rig.inputs(data=rig.data).latents
    return {each.location.name: latents.get(each, False)["latent"] for each in rig.data.train}


def test_a_crop(rig, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    photo("coffee.png").resize((1800, 1200)).save(folder / "photo.jpg", exif=exif)
    upright, boxes = read_picture(folder / "photo.jpg"), [(101, 33, 900, 1100), (0, 600, 799, 1667)]
    drafts = [Draft(Crop(box, (1200, 1800), 90)) for box in boxes]
    save_parts([(scanned(folder).items[0], drafts)], "Crop")
    upright.crop(boxes[0]).transpose(Image.Transpose.ROTATE_270).save(folder / "saved.png")
    latents = cached_latents(rig("sd15", f"data.folders=['{folder}']", "validation.pictures=0"))
    assert torch.equal(latents["photo.jpg#1"], latents["saved.png"])
    assert not torch.equal(latents["photo.jpg#1"], latents["photo.jpg#2"])


def test_a_cut(rig, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    frames = shot("astronaut.png", 40, (0, 0), (1, 1)).astype(np.uint8)
    lossless = "libx264", "yuv420p", {"qp": "0", "g": "10"}
    plain_film(folder / "raw.mp4", frames, *lossless)
    drafts = [Draft(Cut(first / 25, (first + 14) / 25, 1.6)) for first in (13, 14)]
    save_parts([(scanned(folder).items[0], drafts)], "Cut")
    plain_film(folder / "saved.mp4", frames[13:27], *lossless)
    options = f"data.folders=['{folder}']", "validation.pictures=0", "data.frames=9"
    latents = cached_latents(rig("wan", *options))
    assert torch.equal(latents["raw.mp4#1"], latents["saved.mp4"])
    assert not torch.equal(latents["raw.mp4#1"], latents["raw.mp4#2"])
