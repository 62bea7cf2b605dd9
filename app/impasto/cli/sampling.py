"""The two ways in which `impasto sample` draws: into a run's own samples, or on the test bench."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from impasto.cli.follow import follow
from impasto.cli.terminal import reporting
from impasto.runs.folder import RunFolder
from impasto.runs.history import find_run
from impasto.runs.processes import commands
from impasto.runs.starting.start import start_sampling
from impasto.runs.testbench.client import Bench
from impasto.runs.testbench.form import BenchForm, Entry
from impasto.runs.testbench.grid import lay_out
from impasto.runs.testbench.photos import photos_beside
from impasto.settings.prompts import without_options
from impasto.settings.values import split_list
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused


@dataclass(frozen=True)
class Picture:
    file: Path
    # None for an adapter file and for the base model.
    step: int | None
    strength: float
    prompt: str
    seed: int
    # The run's folder or the adapter file. None for the base model.
    source: Path | None
    # On the test bench, the first run's training photo whose caption is nearest.
    photo: Path | None = None
    blocks: str = ""


def entries_of(sources: Sequence[Path], steps: str, blocks: Sequence[str]) -> list[Entry]:
    if not split_list(steps):
        raise Refused("--step names no checkpoint.", "Use last, best, all or step numbers.")
    entries = [
        Entry(path=source, steps=split_list(steps), blocks=rules)
        for source in sources
        for rules in blocks or [""]
    ]
    for entry in entries:
        entry.path = entry.path.absolute() if entry.is_file else find_run(entry.path).path
    if steps != "last" and all(entry.is_file for entry in entries):
        raise Refused("--step applies only to a run.", "Leave it out.")
    return entries


def is_plain(form: BenchForm) -> bool:
    """Tell whether the form names one checkpoint of one run, and its prompts set nothing."""
    entry, *others = form.entries
    is_one = not (others or entry.is_file or entry.steps[1:] or entry.steps == ["all"])
    return is_one and all(prompt == without_options(prompt) for prompt in form.prompts)


def draw_into_run(form: BenchForm) -> list[Picture]:
    """Add to a run's samples. One that is training is only asked to, so there are none yet."""
    run, (step,) = RunFolder(form.entries[0].path), form.entries[0].steps
    if run.is_alive():
        if form.prompts or step != "last":
            raise Refused(
                "A running run can only draw its own prompts, at its present step.",
                "Leave out --prompt and --step.",
                action("pause it first", "pause", run.path),
            )
        commands.send(run, "sample")
        return []
    with reporting() as reporter:
        watcher = start_sampling(run, step, tuple(form.prompts), owner=os.getpid())
        before = dict(watcher.state.samples)
        state = follow(watcher, reporter)
    if not (drawn := [each for key, each in state.samples.items() if before.get(key) != each]):
        raise ImpastoError("No sample was drawn.", " ".join(state.notices[-1:]) or "Try again.")
    return [
        Picture(run.samples / (e.video or e.file), e.step, strength, e.prompt, e.seed, run.path)
        for e in drawn
        for strength in [1.0 if e.strength is None else e.strength]
    ]


def draw_grid(form: BenchForm, folder: Path | None) -> list[Picture]:
    if form.model and not all(entry.is_file for entry in form.entries):
        raise Refused("--model has no use beside a run: its model is used.", "Leave it out.")
    folder = folder and folder.expanduser().absolute()
    if folder and folder.exists() and not folder.is_dir():
        raise Refused(f"{folder} is a file.", "Name a folder for the pictures.")
    columns = lay_out(form, folder)
    with reporting() as reporter, contextlib.closing(Bench()) as bench:
        bench.draw(columns, reporter)
    photos = [photo.file for photo in photos_beside(columns)]
    return [
        Picture(cell.result, by.step, by.strength, cell.prompt, cell.seed, source, photo, by.blocks)
        for column in columns
        for by, source in [(column.variant, column.variant.run or column.variant.file)]
        for cell, photo in itertools.zip_longest(column.cells, photos)
    ]
