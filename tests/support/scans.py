"""Scans folders and draws epochs, for tests of data sets."""

import os
import time
from pathlib import Path

import skimage.data

from impasto.dataset.examples.buckets import Framing
from impasto.dataset.examples.frames import read_frames
from impasto.dataset.examples.training_set import Example
from impasto.dataset.folders.reading import DatasetPreview
from impasto.dataset.folders.scan import list_folder, scan_folder
from impasto.dataset.media.pictures import read_picture
from impasto.settings.data import DataFolder, DataSettings
from impasto_system.progress import SILENT
from tests.support.pictures import (
    build,
)


def trained_on(folder, frames=33, fps=16, **data):
    (example,) = build([folder], frames=frames, fps=fps, **data).train
    return read_frames(example)


def scanned(root, reporter=SILENT):
    return scan_folder(DataFolder(path=root), reporter)


def listing(root):
    return list_folder(DataFolder(path=root))


def items(root):
    return {item.path: item for item in scanned(root).items}


def settled(path, age=100):
    """As if written a while ago: a file of this very moment is never remembered."""
    os.utime(path, (time.time() - age,) * 2)
    return path


def photo(name):
    return read_picture(Path(skimage.data.data_dir, name))


def health(folder, **data):
    survey = DatasetPreview.for_model("", DataSettings(folders=folder, resolution=256, **data))
    _, findings = survey.assess([survey.read(each, SILENT) for each in survey.data.folders])
    found = {}
    for finding in findings:
        found.setdefault(finding.kind, []).append([file.name for file in finding.files])
    return found


def examples_of(sides_and_repeats):
    return [
        Example(Path(f"{n}.png"), str(n), Framing((side, 64), (side, 64), (0, 0)), repeats, ("",))
        for n, (side, repeats) in enumerate(sides_and_repeats)
    ]


def epoch_of(order, epoch):
    first = epoch * order.batches_per_epoch
    return [order.batch(first + n) for n in range(order.batches_per_epoch)]
