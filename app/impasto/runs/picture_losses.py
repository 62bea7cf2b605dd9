"""Ranks a run's pictures by their loss. The worst often have wrong captions."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.starting.provenance import Picture, read_pictures
from impasto_system.errors import Refused

# The usual loss is a polynomial in the timestep plus one in the step, of at most these degrees.
_DEGREES = 8, 2
_ROWS_PER_DEGREE = 20
# A row weighs its timestep to this power. Under little noise the model sees the picture itself,
# and its loss tells of texture. Under much, it has only the caption to go by.
_NOISE_POWER = 4
_LEAST_LOSS = 1e-12


class PictureLoss(NamedTuple):
    root: str
    picture: Picture
    # Relative to the run's usual loss at the same noise levels and steps, which is 1.
    loss: float
    # How many times it was trained on with its caption.
    seen: int


def picture_losses(run: RunFolder) -> list[PictureLoss]:
    """List the pictures that were trained on, the worst first. Refuse a run with no record."""
    by_key = defaultdict(list)
    for picture in read_pictures(run) or ():
        if not (picture.held_out or picture.regularisation):
            by_key[events.picture_key(picture.content_digest, picture.caption)].append(picture)
    rows = [
        (step, *row) for step, own in _rows(run).items() for row in own if row.picture in by_key
    ]
    if not rows:
        raise Refused(
            f"{run.path.name} has recorded no picture's loss.",
            "Let it train for a while. Impasto 0.1.0 did not record them.",
        )
    steps, keys, timesteps, losses = map(np.array, zip(*rows, strict=True))
    names, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    excess = _above_usual(np.log(losses.clip(_LEAST_LOSS)), timesteps, steps)
    weights = (timesteps + 1.0) ** _NOISE_POWER
    # Each picture starts with one usual row, so that a single bad draw does not top the list.
    means = np.bincount(places, weights * excess) / (np.bincount(places, weights) + weights.mean())
    roots = [str(folder.path) for folder in run.settings().data.folders]
    ranked = (
        PictureLoss(roots[picture.folder], picture, round(float(np.exp(mean)), 3), int(count))
        for name, mean, count in zip(names, means, counts, strict=True)
        for picture in by_key[name]
        if picture.folder < len(roots)
    )
    return sorted(ranked, key=lambda each: (-each.loss, each.picture.name))


def _rows(run: RunFolder) -> dict[int, list[events.RowLoss]]:
    """Read each step's rows, less those of steps that a resume has voided."""
    rows: dict[int, list[events.RowLoss]] = {}
    for event in events.EventReader(run.events).read():
        if isinstance(event, events.TrainingBegan):
            rows = {step: own for step, own in rows.items() if step <= event.step}
        elif isinstance(event, events.Step) and event.step > 0:
            rows[event.step] = [r for r in event.rows if r.timestep >= 0 and 0 <= r.loss < np.inf]
    return rows


def _above_usual(losses: np.ndarray, timesteps: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Subtract what the noise level and the progress of training explain."""
    terms = []
    for values, degree in zip((timesteps, np.log(steps)), _DEGREES, strict=True):
        scaled = 2 * (values - values.min()) / (np.ptp(values) or 1) - 1
        terms.append(legvander(scaled, min(degree, len(losses) // _ROWS_PER_DEGREE)))
    basis = np.hstack(terms)
    excess: np.ndarray = losses - basis @ np.linalg.lstsq(basis, losses, rcond=None)[0]
    return excess
