"""One picture of a run's samples: a row for each step, a column for each prompt and seed."""

import contextlib
import io
import textwrap
from collections.abc import Collection
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from impasto.dataset.pictures import UnusablePicture, read_picture
from impasto.runs.folder import RunFolder
from impasto.runs.state import RunState
from impasto_common.files import write_atomically

_MOST_ROWS = 24
_GAP, _LEFT, _TOP = 6, 104, 48
_PAPER, _INK, _ACCENT = "#1c1b1f", "#e6e1e5", "#ffb454"
# Those of the last grid, by file, time of writing and side. The next one has mostly the same.
_tiles: dict[tuple[Path, float, int], Image.Image] = {}


def write_grid(
    run: RunFolder, state: RunState, path: Path, steps: Collection[int] | None = None
) -> None:
    rows = sorted(steps or _spread({step for step, _ in state.samples}, state.best_step))
    shown = [sample for sample in state.samples.values() if sample.step in rows]
    prompts = {sample.column: sample.prompt or f"seed {sample.seed}" for sample in shown}
    side = 256 if len(prompts) <= 4 else 160
    pitch = side + _GAP
    sheet = Image.new("RGB", (_LEFT + pitch * len(prompts), _TOP + pitch * len(rows)), _PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    lefts = {column: _LEFT + pitch * index for index, column in enumerate(prompts)}
    tops = {step: _TOP + pitch * index for index, step in enumerate(rows)}
    for column, prompt in prompts.items():
        lines = textwrap.fill(prompt, side // 8, max_lines=2, placeholder="...")
        pen.text((lefts[column], _GAP), lines, _INK, font)
    for step, top in tops.items():
        is_best = state.verdict and step == state.best_step
        label = [f"step {step}"]
        if step and (judged := state.judgements.get(step)):
            label.append(f"likeness {judged.likeness:.2f}")
        label += ["best"] if is_best else []
        pen.text((2 * _GAP, top + _GAP), "\n".join(label), _ACCENT if is_best else _INK, font)
    keys = [(run.samples / sample.file, sample.time, side) for sample in shown]
    for gone in _tiles.keys() - set(keys):
        del _tiles[gone]
    for sample, key in zip(shown, keys, strict=True):
        # A sample that its owner deleted leaves a gap.
        with contextlib.suppress(UnusablePicture):
            if key not in _tiles:
                _tiles[key] = _tile(run.samples / sample.file, side)
            sheet.paste(_tiles[key], (lefts[sample.column], tops[sample.step]))
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=1)
    write_atomically(path, content.getvalue(), durable=False)


def _spread(steps: set[int], best: int | None) -> set[int]:
    """Every second, fourth and so on, so that a row which has left the grid never comes back."""
    ordered = rows = sorted(steps)
    while len(rows) > _MOST_ROWS:
        rows = rows[::2]
    return {*rows, *ordered[-1:]} | steps & {best}


def _tile(path: Path, side: int) -> Image.Image:
    picture = read_picture(path, (side, side))
    is_small = max(picture.size) < side
    method = Image.Resampling.NEAREST if is_small else Image.Resampling.LANCZOS
    return ImageOps.pad(picture, (side, side), method, _PAPER)
