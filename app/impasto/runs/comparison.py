"""Compares runs: the settings in which they differ, and their samples of the same prompts."""

import contextlib
import io
import string
import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from impasto.dataset.media.pictures import UnusablePicture, read_picture
from impasto.runs.change_log import read_changes
from impasto.runs.description import change_sentence, setting_texts
from impasto.runs.events import Sample
from impasto.runs.folder import RunFolder
from impasto.runs.starting.provenance import read_pictures
from impasto.runs.state import RunState
from impasto_system.files import write_atomically
from impasto_system.text import counted

# A sample of each run, or None where that run did not draw the prompt.
Row = list[Sample | None]

_SIDE, _GAP, _LINE = 320, 8, 24


def differences(runs: Sequence[RunFolder]) -> dict[str, list[str]]:
    """Return each run's value of the settings that differ, by key.

    `pictures` and `changes` are among the keys if those differ, as they can under equal settings.
    """
    texts = [setting_texts(run.settings()) for run in runs]
    rows = {key: [each[key] for each in texts] for key in texts[0] if key != "save.name"}
    rows["pictures"] = _picture_sets(runs)
    rows["changes"] = ["\n".join(map(change_sentence, read_changes(run))) for run in runs]
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _picture_sets(runs: Sequence[RunFolder]) -> list[str]:
    """Give runs the same letter if they had the same pictures, captions and masks."""
    letters: dict[frozenset[object], str] = {}
    names = []
    for pictures in map(read_pictures, runs):
        if pictures is None:
            names.append("not recorded")
            continue
        contents = frozenset((each.content, each.held_out) for each in pictures)
        letter = letters.setdefault(contents, string.ascii_uppercase[len(letters) % 26])
        names.append(f"set {letter}: {counted(len(pictures), 'picture')}")
    return names


def shown_step(state: RunState, wanted: int | None = None) -> int | None:
    """Return the sampled step that is nearest to `wanted`, or else to the best or the last one."""
    if wanted is None:
        wanted = state.best_or_last_step
    steps = sorted({step for step, _ in state.samples}, reverse=True)
    return min(steps, key=lambda step: abs(step - wanted), default=None)


def side_by_side(states: Sequence[RunState], step: int | None = None) -> dict[str, Row]:
    """Line up the samples of one prompt and seed, under a title. The fullest rows come first."""
    rows: dict[str, Row] = {}
    for index, state in enumerate(states):
        shown = shown_step(state, step)
        for sample in (each for each in state.samples.values() if each.step == shown):
            title = ", ".join(filter(None, [sample.prompt, f"seed {sample.seed}"]))
            rows.setdefault(sample.with_strength(title), [None] * len(states))[index] = sample
    return dict(sorted(rows.items(), key=lambda row: row[1].count(None)))


def write_sheet(path: Path, runs: Sequence[RunFolder], rows: dict[str, Row]) -> None:
    """Draw `rows` as one PNG, with a column for each run."""
    across, down = _SIDE + _GAP, _SIDE + 2 * _LINE + _GAP
    sheet = Image.new("RGB", (_GAP + across * len(runs), _GAP + down * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for row, (title, samples) in enumerate(rows.items()):
        top = _GAP + row * down
        pen.text((_GAP, top), textwrap.shorten(title, sheet.width // 8), "black", font)
        for column, (run, sample) in enumerate(zip(runs, samples, strict=True)):
            if sample is None:
                continue
            left, name = _GAP + column * across, run.path.name[-28:]
            pen.text((left, top + _LINE), f"{name}, step {sample.step}", "gray", font)
            with contextlib.suppress(UnusablePicture):
                tile = ImageOps.contain(read_picture(run.samples / sample.file), (_SIDE, _SIDE))
                sheet.paste(tile, (left, top + 2 * _LINE))
    content = io.BytesIO()
    sheet.save(content, "PNG")
    write_atomically(path, content.getvalue())
