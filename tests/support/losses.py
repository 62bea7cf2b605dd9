"""A run's record of its pictures' losses, with no training."""

import math
import random

from impasto.dataset.media.digests import file_digest
from impasto.runs import events, history
from impasto.runs.folder import RunFolder
from impasto.runs.starting.provenance import Picture, write_pictures
from impasto.settings.config_file import write_config


def record_losses(folder, settings, hardness, timestep=lambda name, rng: rng.randrange(1000)):
    """`hardness` multiplies the loss of those files. Noise alone changes it fiftyfold."""
    run, rng, root = RunFolder.at(folder), random.Random(0), settings.data.folders[0].path
    pictures = [
        Picture(folder=0, path=file.name, digest=file_digest(file), caption=file.stem)
        for file in sorted(root.glob("*.png"))
    ]
    write_config(run.config, settings)
    write_pictures(run, pictures)
    for step in range(1, 101):
        rows = []
        for each in pictures:
            level = timestep(each.path, rng)
            loss = hardness.get(each.path, 1) * math.exp(-level / 250) * step**-0.2
            rows.append(events.RowLoss(events.picture_key(each.digest, each.caption), level, loss))
        log_step(run, step, rows)
    history.remember(run)
    return run


def log_step(run, step, rows):
    facts = {"loss": 1, "learning_rate": 1, "gradient_norm": 1, "epoch": 1}
    log(run, events.Step(step=step, rows=tuple(rows), **facts))


def log(run, event):
    with run.events.open("ab") as file:
        file.write(events.encode(event))
