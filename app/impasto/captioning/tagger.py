"""Lists what is in pictures as tags, with a WD tagger."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from impasto.captioning.instructions import blocked_tags
from impasto.captioning.models import TAG_LIST, DamagedModel, WrongModel
from impasto.captioning.request import CaptionRequest
from impasto.captioning.runtime import Array, Runtime

_GENERAL, _CHARACTER = 0, 4
# Emoticon tags such as ^_^, which keep their underscore.
_FACE = re.compile(r"._.|\(o\)_\(o\)|<[o|]>_<[o|]>|\|\|_\|\|")


class Tagger:
    side: int
    batch_size: int

    def __init__(self, runtime: Runtime, file: Path, request: CaptionRequest) -> None:
        self._graph = runtime.load(file)
        match self._graph.picture_shape():
            case (None | 1 as batch, height, width, 3) if height == width:
                self.side, self.batch_size = height or 448, batch or 4
            case _:
                raise WrongModel(file, "tags", f"{self._graph.takes()}, not any x 448 x 448 x 3")

        tags = _read_tags(file.with_name(TAG_LIST))
        self._names = [_spelled(name) for name, _ in tags]
        thresholds = {_GENERAL: request.threshold, _CHARACTER: request.character_threshold}
        blocked = _any_of([*request.blocked, *blocked_tags(request.purpose)])
        # Ratings, like blocked tags, get a threshold that nothing reaches.
        self._thresholds = np.array(
            [
                np.inf if blocked.fullmatch(name) else thresholds.get(category, np.inf)
                for name, (_, category) in zip(self._names, tags, strict=True)
            ],
            np.float32,
        )

    def prepare(self, picture: Image.Image) -> Array:
        """Centre the picture on a white square, as BGR values from 0 to 255."""
        if max(picture.size) > 8 * self.side:  # Padded to a square, a panorama would exhaust RAM.
            picture = picture.reduce(max(picture.size) // (4 * self.side))
        longest = max(picture.size)
        square = Image.new("RGB", (longest, longest), "white")
        square.paste(picture, ((longest - picture.width) // 2, (longest - picture.height) // 2))
        square = square.resize((self.side, self.side), Image.Resampling.BICUBIC)
        return np.asarray(square, np.float32)[:, :, ::-1]

    def run(self, pictures: Sequence[Array]) -> list[str]:
        scores = self._graph.run_on(np.stack(pictures))
        if scores.shape[1:] != self._thresholds.shape:
            why = f"it scores {scores.shape[-1]:,} tags, and {TAG_LIST} lists {len(self._names):,}"
            raise WrongModel(self._graph.path, "tags", why)
        return [self._caption(row) for row in scores]

    def _caption(self, scores: Array) -> str:
        chosen = sorted(np.flatnonzero(scores >= self._thresholds), key=lambda i: -scores[i])
        return ", ".join(self._names[index] for index in chosen)


def _read_tags(path: Path) -> list[tuple[str, int]]:
    """Read tag names and categories. The model's scores follow the row order, not the tag ids."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [(row["name"], int(row["category"])) for row in csv.DictReader(file)]
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        raise DamagedModel(path) from error


def _spelled(tag: str) -> str:
    return tag if _FACE.fullmatch(tag) else tag.replace("_", " ")


def _any_of(tags: Sequence[str]) -> re.Pattern[str]:
    patterns = (re.escape(_spelled(tag.strip())).replace(r"\*", ".*") for tag in tags)
    return re.compile("|".join(patterns), re.IGNORECASE)
