"""Exports a run's final adapters into its folder. An earlier result is renamed, not replaced."""

import os
from collections.abc import Sequence
from pathlib import Path

from impasto.adapters.writing import exported_files
from impasto.models.tensors import read_header
from impasto.runs.checkpoints import keep, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import adapter_name, export_checkpoint
from impasto.runs.outputs.full_export import diffusers_folder
from impasto.runs.state import read_state
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed, rename
from impasto_system.progress import Reporter
from impasto_system.text import numbered


def result_files(run: RunFolder, name: str, tag: str, experts: Sequence[str]) -> list[Path]:
    """Return the files of the last result, or with the tag `best`, of the best one."""
    return list(exported_files(run.adapter(name, tag), experts).values())


def export_results(
    run: RunFolder, settings: Settings, reporter: Reporter, which: Sequence[str] = ("last", "best")
) -> None:
    """Export the last checkpoint and the best one into the run folder, and keep them for good."""
    name = adapter_name(run, settings)
    if not list_checkpoints(run):
        return
    for each in which:
        checkpoint, tag = find_checkpoint(run, each), "" if each == "last" else each
        keep(run, checkpoint.step)
        try:
            export_checkpoint(checkpoint, settings, run.adapter(name, tag))
        except Refused:
            # The name is taken. Any other refusal is raised again by the second try.
            if moved := _set_aside(run, name, tag, checkpoint.metadata.experts):
                reporter.notice(f"The earlier result is kept as {', '.join(moved)}.")
            export_checkpoint(checkpoint, settings, run.adapter(name, tag))


def keep_earlier_results(run: RunFolder) -> None:
    """Protect the final checkpoints of an Impasto 0.1.0 run from pruning. It marked none itself."""
    if not run.kept.exists():
        for step in read_state(run).result_steps:
            keep(run, step)


def _set_aside(run: RunFolder, name: str, tag: str, experts: Sequence[str]) -> list[str]:
    """Rename a result's files after their step, and return the new names."""

    def paths(tag: str) -> list[Path]:
        return [*result_files(run, name, tag, experts), diffusers_folder(run.adapter(name, tag))]

    if not (present := list(filter(os.path.lexists, paths(tag)))):
        return []
    stem = "-".join(filter(None, [tag, _step_in(present[0])]))
    free = next(each for each in map(paths, numbered(stem)) if not any(map(os.path.lexists, each)))
    moves = {old: new for old, new in zip(paths(tag), free, strict=True) if old in present}
    for old, new in moves.items():
        try:
            rename(old, new)
        except OSError as error:
            raise WriteFailed(new, error) from error
    return [new.name for new in moves.values()]


def _step_in(file: Path) -> str:
    try:
        return f"step-{int(read_header(file).metadata['ss_steps']):06}"
    except (Refused, KeyError, ValueError):
        return "earlier"
