"""What the test bench shows: its columns, their photos, and which pictures are there."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from impasto.dataset.media.parts import Part, read_part
from impasto.dataset.media.pictures import Size, UnusablePicture
from impasto.runs.checkpoints import kept_steps
from impasto.runs.folder import RunFolder
from impasto.runs.testbench.form import BenchForm
from impasto.runs.testbench.grid import Column, lay_out
from impasto.runs.testbench.photos import Photo, photos_beside
from impasto.runs.testbench.variants import Variant


class Spot(NamedTuple):
    """A place in the grid. A training photo's has no variant."""

    file: Path
    size: Size
    variant: Variant | None
    caption: str
    clip: Path | None = None
    prompt: str = ""
    part: Part | None = None


@dataclass
class Sheet:
    columns: list[Column]
    rows: list[list[Spot]]
    # The files that can be shown.
    present: set[Path]
    # The runs and steps of the checkpoints that are kept for good.
    kept: set[tuple[Path | None, int | None]]

    @classmethod
    def of(cls, form: BenchForm) -> Self:
        """Lay out a form. This reads files, so it is no work for the Tk thread."""
        columns = lay_out(form)
        rows = [[_spot(column, row) for column in columns] for row in range(len(columns[0].cells))]
        if form.shows_base:
            size_of = functools.cache(_size_of)
            for row, photo in zip(rows, photos_beside(columns), strict=False):
                spot = Spot(photo.file, size_of(photo), None, row[0].caption, part=photo.part)
                row.insert(0, spot)
        present = {spot.file for row in rows for spot in row if spot.file.is_file()}
        return cls(columns, rows, present, kept_of(columns))

    def missing(self) -> int:
        return sum(c.file not in self.present for column in self.columns for c in column.cells)

    def is_kept(self, variant: Variant) -> bool:
        return (variant.run, variant.step) in self.kept


def kept_of(columns: list[Column]) -> set[tuple[Path | None, int | None]]:
    runs = {run for column in columns if (run := column.variant.run)}
    return {(run, step) for run in runs for step in kept_steps(RunFolder(run))}


def heading(variant: Variant | None) -> tuple[str, str]:
    """Return the two lines above a column."""
    if variant is None:
        return "Training photo", ""
    parts = [f"Step {variant.step:,}"] if variant.run else []
    if variant.file and variant.is_adapter:
        parts.append(f"strength {variant.strength:g}")
    if variant.blocks:
        parts.append(variant.blocks)
    return variant.title, " · ".join(parts).capitalize()


def _spot(column: Column, row: int) -> Spot:
    cell = column.cells[row]
    caption = " · ".join(filter(None, [cell.prompt, f"seed {cell.seed}"]))
    clip = cell.result if cell.frames > 1 else None
    return Spot(cell.file, cell.size, column.variant, caption, clip, cell.prompt)


def _size_of(photo: Photo) -> Size:
    with contextlib.suppress(UnusablePicture):
        return read_part(*photo, (256, 256)).size
    return 1, 1
