"""Writes a run's samples: pictures, clips with their previews, and a grid of them all."""

import bisect
import contextlib
import io
import itertools
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps, ImageSequence
from PIL.PngImagePlugin import PngInfo

from impasto.adapters.metadata import holds_any
from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.dataset.media.pictures import UnusablePicture, read_picture
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.export import adapter_name, private_names
from impasto.runs.state import RunState
from impasto.settings.schema import Settings
from impasto_system.files import write_atomically
from impasto_system.text import valid_unicode

_PREVIEW_SIDE = 640
_USUAL_FPS = 16
_MOST_ROWS = 24
_GAP, _LEFT, _TOP = 6, 104, 48
_PAPER, _INK, _ACCENT = "#1c1b1f", "#e6e1e5", "#ffb454"
# Caches the last grid's tiles by (file, time, side), since the next grid reuses most of them.
_tiles: dict[tuple[Path, float, int], Image.Image] = {}


@dataclass(frozen=True)
class SampleFiles:
    """Names in the samples' folder."""

    picture: str
    video: str | None = None


@dataclass(frozen=True)
class Preview:
    """A clip's frames, small enough to play in a window."""

    frames: list[Image.Image]
    ends: list[float]  # The second at which each frame gives way to the next.

    def at(self, seconds: float) -> Image.Image:
        """Return the frame that shows at this time, when the clip plays in a loop."""
        return self.frames[bisect.bisect(self.ends, seconds % self.ends[-1])]


def write_sample(
    folder: Path,
    stem: str,
    frames: NDArray[np.uint8],
    fps: float | None = None,
    parameters: str = "",
) -> SampleFiles:
    """Write `T, H, W, 3` frames. The PNG is written last, so it marks a complete sample."""
    video = f"{stem}.mp4" if len(frames) > 1 else None
    if video:
        from impasto.dataset.media.video import encode_mp4

        write_atomically(folder / video, encode_mp4(frames, fps or _USUAL_FPS))
        write_atomically(folder / f"{stem}.webp", _preview(frames, fps or _USUAL_FPS))
    content = io.BytesIO()
    Image.fromarray(frames[0]).save(content, "PNG", compress_level=3, pnginfo=_png_text(parameters))
    write_atomically(folder / f"{stem}.png", content.getvalue())
    return SampleFiles(f"{stem}.png", video)


def shareable_name(run: RunFolder, settings: Settings, step: int) -> str:
    """Name a step's adapter in a sample's parameters, or return "" if no adapter drew it.

    A run's own name may be that of a private folder, so it is used only where an export's is.
    """
    if not step or settings.train.kind not in ADAPTER_METHODS:
        return ""
    name = adapter_name(run, settings)
    return f"{'lora' if holds_any(name, private_names(run, settings)) else name}-step-{step:06}"


def _png_text(parameters: str) -> PngInfo:
    chunks = PngInfo()
    if parameters:
        # Pillow would put Latin-1 in a tEXt chunk, which ComfyUI decodes as UTF-8.
        add = chunks.add_text if parameters.isascii() else chunks.add_itxt
        add("parameters", valid_unicode(parameters))
    return chunks


def read_preview(video: Path) -> Preview | None:
    """Read the preview beside a clip, or return None if it is gone or damaged."""
    try:
        with Image.open(video.with_suffix(".webp"), formats=["WEBP"]) as file:
            frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(file)]
    except (OSError, EOFError):
        return None
    # WebP merges identical frames into one longer frame, so the durations vary.
    lengths = (max(1, frame.info.get("duration", 0)) / 1000 for frame in frames)
    return Preview(frames, list(itertools.accumulate(lengths)))


def _preview(frames: NDArray[np.uint8], fps: float) -> bytes:
    first, *rest = pictures = [Image.fromarray(frame) for frame in frames]
    for picture in pictures:
        picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    content = io.BytesIO()
    first.save(content, "WEBP", save_all=True, append_images=rest, duration=1000 / fps, quality=85)
    return content.getvalue()


def write_grid(
    run: RunFolder, state: RunState, path: Path, steps: Collection[int] | None = None
) -> None:
    """Draw a row for each step and a column for each prompt, with a gap for a deleted sample."""
    rows = sorted(steps or _spread({step for step, _ in state.samples}, state.best_step))
    shown = [sample for sample in state.samples.values() if sample.step in rows]
    prompts = {sample.column: sample.title for sample in shown}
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
        with contextlib.suppress(UnusablePicture):
            if key not in _tiles:
                _tiles[key] = _tile(run.samples / sample.file, side)
            sheet.paste(_tiles[key], (lefts[sample.column], tops[sample.step]))
    content = io.BytesIO()
    sheet.save(content, "PNG", compress_level=1)
    write_atomically(path, content.getvalue(), durable=False)


def _spread(steps: set[int], best: int | None) -> set[int]:
    """Thin the steps by halving, so that a dropped row never returns. Keep the last and best."""
    ordered = rows = sorted(steps)
    while len(rows) > _MOST_ROWS:
        rows = rows[::2]
    return {*rows, *ordered[-1:]} | steps & {best}


def _tile(path: Path, side: int) -> Image.Image:
    picture = read_picture(path, (side, side))
    is_small = max(picture.size) < side
    method = Image.Resampling.NEAREST if is_small else Image.Resampling.LANCZOS
    return ImageOps.pad(picture, (side, side), method, _PAPER)
