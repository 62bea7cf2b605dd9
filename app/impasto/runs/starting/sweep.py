"""Turns several values of a few settings into a batch of runs, one for each combination."""

import csv
import functools
import itertools
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from impasto.dataset.examples.training_set import TrainingSet
from impasto.planning.resolve import ResolvedRun
from impasto.runs.batches import is_batch, mark_batch
from impasto.runs.folder import RunFolder, file_name
from impasto.runs.processes import queue
from impasto.runs.processes.ranks import EngineFinder, Torchrun, find_ranks
from impasto.runs.starting.occupancy import check_run_folder
from impasto.runs.starting.outlook import outlook
from impasto.runs.starting.start import resolve_new, start_resolved
from impasto.settings.fields import form_fields
from impasto.settings.overrides import (
    BadSetting,
    Overrides,
    build_settings,
    merge,
    parse_assignments,
    require_unicode,
)
from impasto.settings.values import has_commas_in_numbers
from impasto_installers.engines import choose_engine
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Reporter

MOST_RUNS = 64
_LONGEST_VALUE, _LONGEST_NAME, _SHORTEST_NAME = 20, 100, 2
# Windows allows no more. It holds everywhere, since a batch's folder may be moved there.
_LONGEST_PATH = 259
# The most that follows a run's name in a path: in an export, which has the name twice...
_AFTER_TWO_NAMES = len("-best-step-000000-diffusers/transformer_2/") + len(
    "diffusion_pytorch_model-00001-of-00009.safetensors"
)
# ...and in a picture of the test bench.
_AFTER_ONE_NAME = len("/samples/bench/") + 96


@dataclass(frozen=True)
class Variant:
    """One run of a sweep."""

    run: RunFolder
    overrides: Overrides
    # Its own values as KEY=VALUE.
    assignments: list[str]


@dataclass(frozen=True)
class Sweep:
    # The batch's folder, which gets a folder for each run.
    folder: Path
    # What all the runs share.
    overrides: Overrides
    # The values to try, as they were typed, by key.
    values: Mapping[str, Sequence[str]]

    def variants(self) -> list[Variant]:
        """List the runs in their order, in which the last setting changes fastest."""
        if not self.values:
            raise Refused("No setting has values to try.", "Give one at least two.")
        if (count := math.prod(map(len, self.values.values()))) > MOST_RUNS:
            cause = f"These values make {count:,} runs, and a sweep can have {MOST_RUNS}."
            raise Refused(cause, "Try fewer values, or fewer settings at once.")
        rows = [
            dict(zip(self.values, row, strict=True))
            for row in itertools.product(*self.values.values())
        ]
        names = _names(self.folder, rows)
        variants = []
        for name, row in zip(names, rows, strict=True):
            own = [f"{key}={text}" for key, text in row.items()]
            overrides = merge(self.overrides, parse_assignments(own))
            # Each run's result takes its folder's name, which an export keeps to itself.
            if "save" in overrides:
                overrides["save"] = {k: v for k, v in overrides["save"].items() if k != "name"}
            variants.append(Variant(RunFolder.at(self.folder / name), overrides, own))
        return variants


@dataclass(frozen=True)
class SweepOutlook:
    # The seconds that each run needs, in the runs' order.
    needed: dict[RunFolder, float]
    # Why a run is not expected to fit into memory.
    too_large: dict[RunFolder, str]

    @classmethod
    def of(cls, checked: Iterable[tuple[Variant, ResolvedRun]]) -> Self:
        ahead = {variant.run: outlook(job) for variant, job in checked}
        problems = {run: why.cause for run, each in ahead.items() if (why := each.memory.problem)}
        return cls({run: each.seconds for run, each in ahead.items()}, problems)

    @property
    def runs(self) -> list[RunFolder]:
        return list(self.needed)

    @property
    def seconds(self) -> float:
        return sum(self.needed.values())


def parse_sweep(texts: Iterable[str]) -> dict[str, list[str]]:
    """Read `table.key=A,B` texts."""
    values: dict[str, list[str]] = {}
    for text in texts:
        key, equals, listed = (part.strip() for part in text.partition("="))
        if not equals:
            raise Refused(f"{text!r} has no values.", "Write it like adapter.rank=8,16,32.")
        if key in values:
            raise BadSetting(key, f"{key} is swept twice.", "List all of its values together.")
        values[key] = parse_values(key, listed)
    return values


def parse_values(key: str, listed: str) -> list[str]:
    """Split one setting's values at the commas, and check each. Double quotes keep a comma."""
    (cells,) = csv.reader([" ".join(listed.splitlines())], skipinitialspace=True)
    texts = [cell.strip() for cell in cells if cell.strip()]
    given = [parse_assignments([f"{key}={text}"]) for text in texts or [""]]
    if key == "save.name" or form_fields()[key].is_run_state:
        raise BadSetting(key, f"{key} cannot be swept.", "Choose another setting.")
    if len(texts) < 2:
        advice = "Put commas between them, and write decimals with a point."
        raise BadSetting(key, f"{key} needs at least two values.", advice)
    if twice := next((text for text in texts if texts.count(text) > 1), None):
        advice = "Leave one out. Decimals take a point, since commas separate the values."
        raise BadSetting(key, f"{key} has the value {twice} twice.", advice)
    if has_commas_in_numbers(listed) and all(re.fullmatch(r"[-\d.e]+", text) for text in texts):
        advice = "Write 1500 or 1.5, and put a space after each comma between the values."
        raise BadSetting(key, f"{key} has a number with a comma in it.", advice)
    for each in given:
        build_settings(each)
    return texts


def preview_sweep(sweep: Sweep, reporter: Reporter = SILENT) -> SweepOutlook:
    """Check every run of a sweep, and estimate them."""
    return SweepOutlook.of(_checked(sweep, reporter))


def start_sweep(
    sweep: Sweep, reporter: Reporter = SILENT, find_engine: EngineFinder = choose_engine
) -> SweepOutlook:
    """Queue a sweep's runs in order. Nothing is written unless all of them pass their checks."""
    find_engine, checked = functools.cache(find_engine), list(_checked(sweep, reporter))
    ahead = SweepOutlook.of(checked)
    for run, why in ahead.too_large.items():
        reporter.notice(f"{run.path.name} may not fit. {why}")
    for _, job in checked:
        find_ranks(job.settings.device, find_engine)
    mark_batch(sweep.folder)
    for done, (variant, job) in enumerate(checked):
        reporter.progress("Queueing the runs", done, len(checked))
        watcher = start_resolved(variant.run, job, variant.overrides, find_engine)
        # An engine joins the queue a moment after its start, and the next must not overtake it.
        for _ in watcher.follow():
            if queue.place_of(variant.run):
                break
    return ahead


def _checked(sweep: Sweep, reporter: Reporter) -> Iterator[tuple[Variant, ResolvedRun]]:
    if Torchrun.here():
        raise Refused("A sweep needs the queue, which torchrun bypasses.", "Start it by itself.")
    variants = sweep.variants()
    taken = (sweep.folder / "config.toml", *(variant.run.path for variant in variants))
    if is_batch(sweep.folder) or any(map(os.path.lexists, taken)):
        raise Refused(f"{sweep.folder} already holds runs.", "Give this sweep another name.")
    seen: dict[str, Variant] = {}
    # Most runs have the same pictures, and one copy of their list is enough.
    sets: list[TrainingSet] = []
    for done, variant in enumerate(variants):
        reporter.progress("Checking the runs", done, len(variants))
        job = _resolve(variant)
        twin = seen.setdefault(job.settings.model_dump_json(exclude={"save": {"name"}}), variant)
        if twin is not variant:
            pairs = zip(sweep.values, twin.assignments, variant.assignments, strict=True)
            key, one, other = next(each for each in pairs if each[1] != each[2])
            raise BadSetting(key, f"{one} and {other} make the same run.", "Leave one of them out.")
        if job.data not in sets:
            sets.append(job.data)
        yield variant, replace(job, data=sets[sets.index(job.data)])


def _resolve(variant: Variant) -> ResolvedRun:
    try:
        job = resolve_new(variant.run, variant.overrides, SILENT)
        require_unicode(job.settings)
        check_run_folder(variant.run, job, is_resumed=False)
    except ImpastoError as error:
        error.cause = f"With {', '.join(variant.assignments)}: {error.cause}"
        raise
    return job


def _names(batch: Path, rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Name each run for its batch and its values, leaving out what its paths have no room for."""
    left = _LONGEST_PATH - len(str(batch.absolute())) - 1
    room = min(_LONGEST_NAME, left - _AFTER_ONE_NAME, (left - 1 - _AFTER_TWO_NAMES) // 2)
    numbers = [str(number) for number in range(1, len(rows) + 1)]
    if room < _SHORTEST_NAME and sys.platform == "win32":
        cause = f"The paths in {batch} would be longer than Windows allows."
        raise Refused(cause, "Give the sweep a shorter name, or put it in a folder nearer the top.")
    own = [file_name(_values_text(row)) for row in rows]
    for names in ([file_name(f"{batch.name}_{text}".replace(" ", "-")) for text in own], own):
        if max(map(len, names)) <= room and len({name.casefold() for name in names}) == len(rows):
            return names
    kept = max(0, room - len(numbers[-1]) - 1)
    return [f"{text[:kept]}_{n}" if kept else n for text, n in zip(own, numbers, strict=True)]


def _values_text(row: Mapping[str, str]) -> str:
    """Return a run's own values, such as rank-16_steps-800."""
    short = [key.partition(".")[2] for key in row]
    parts = []
    for name, (key, text) in zip(short, row.items(), strict=True):
        value = Path(text).name if form_fields()[key].has_paths else text
        parts.append(f"{name if short.count(name) == 1 else key}-{value[:_LONGEST_VALUE]}")
    return "_".join(parts).replace(" ", "-")
