"""A short real run on Toyland, and the judge that reads what its pictures show."""

import functools
import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from benchmarks.toyland import world
from benchmarks.toyland.trial import MODEL, write_photos
from impasto.runs import events, history
from impasto.runs.folder import RunFolder
from tests.support.rig import Rig

# The first has no trigger word.
PROMPTS = [
    "a large toy on the left with white background",
    "[trigger], a large toy on the middle with forest background",
    "[trigger], a large toy on the right with night background",
]


def train_toy(folder):
    """It has checkpoints at steps 2 and 4, and samples of `PROMPTS` at 0, 2 and 4."""
    photos = write_photos(folder / "secret album", subject=1, count=4)
    quick = ["data.resolution=64", "data.trigger=ohwx", "device.backend=cpu", "save.name=toy"]
    quick += ["train.steps=4", "train.batch_size=1", "save.every=2", "validation.every=0"]
    quick += [f"sample.prompts={PROMPTS}", "sample.every=2", "sample.steps=3", "sample.guidance=1"]
    run = Rig(folder / "toy", MODEL, photos, quick).train().run
    with run.events.open("ab") as log:
        log.write(events.encode(events.Ended(outcome="stopped")))
    return run


def copy_of(run, folder):
    history.remember(copy := RunFolder.at(shutil.copytree(run.path, folder)))
    return copy


def scene_at(window, middle, side):
    """Read a picture off the screen."""
    left, top = middle.x - side // 2, middle.y - side // 2
    return scene_of(window.screenshot().crop((left, top, left + side, top + side)))


def scene_of(picture):
    """Say where the toy is and what is behind it, such as "left white", in a file or an image."""
    image = picture if isinstance(picture, Image.Image) else Image.open(picture)
    pixels = torch.tensor(np.array(image.convert("RGB").resize((world.SIDE, world.SIDE))))
    (facts,) = _reader().read(pixels.permute(2, 0, 1)[None] / 127.5 - 1)
    return f"{world.PLACES[facts[world.PLACE]]} {[*world.BACKGROUNDS][facts[world.BACKGROUND]]}"


@functools.cache
def _reader():
    reader = world.FactReader()
    reader.load_state_dict(load_file(MODEL.with_name("judge.safetensors")))
    return reader
