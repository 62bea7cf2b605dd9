"""Watches and disturbs a training run."""

import errno
import os

from safetensors.torch import load_file, save_file


def steps_of(events):
    return [event.step for event in events]


class Disk:
    def __init__(self, monkeypatch):
        self.is_full, fsync = False, os.fsync

        def failing(descriptor):
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", failing)


def change_weights(folder, change):
    (path,) = folder.glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(weights)
    save_file(weights, path, {"format": "pt"})


def scale_all(weights):
    for tensor in weights.values():
        tensor.mul_(1.01)
