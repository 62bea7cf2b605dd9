"""Refuses a run folder in which a run would overwrite or hide what is not its own."""

import os
from pathlib import Path

from impasto.planning.resolve import ResolvedRun
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.export import adapter_name
from impasto.runs.outputs.full_export import diffusers_folder
from impasto.runs.outputs.results import result_files
from impasto.runs.state import read_state
from impasto_system.actions import Action, action
from impasto_system.errors import Refused

_ELSEWHERE = "Choose another output folder."


def check_run_folder(run: RunFolder, job: ResolvedRun, is_resumed: bool) -> None:
    if is_resumed:
        _check_name_is_free(run, job)
        return
    _check_holds_no_data(run, job)
    taken = [*run.checkpoints.glob("step-*.weights"), *_results(run, job)]
    if not run.exists():
        taken += [run.config, run.choices, run.pictures, run.grid]
        # An interrupted start leaves an empty events file, which does not count.
        taken += [run.events] if run.events.is_file() and run.events.stat().st_size else []
    resume = [action("continue that run", "resume", run.path)] if run.exists() else []
    _refuse_any(run, taken, _ELSEWHERE, *resume)
    # A run that failed before its first save may restart with other settings. A paused run may not.
    is_set_aside = run.exists() and read_state(run).status in ("paused", "stopped")
    if is_set_aside and run.settings() != job.settings:
        raise Refused(f"{run.path} holds a paused run with other settings.", _ELSEWHERE, *resume)


def planned_results(run: RunFolder, job: ResolvedRun, tag: str) -> list[Path]:
    """Return the files that the run will export: its last result, or its best if `tag` says so."""
    experts = list(job.model.spec.components.experts)
    return result_files(run, adapter_name(run, job.settings), tag, experts)


def _check_holds_no_data(run: RunFolder, job: ResolvedRun) -> None:
    files = {example.file for example in (*job.data.train, *job.data.withheld)}
    holders = {folder.resolve() for folder in {file.parent for file in files}}
    for root in (folder.path.resolve() for folder in job.settings.data.folders):
        is_among_them = run.path.is_relative_to(root) and any(
            holder.is_relative_to(run.path) for holder in holders
        )
        if is_among_them or any(map(root.is_relative_to, (run.samples, run.checkpoints))):
            raise Refused(f"{run.path} is a folder of pictures to train on.", _ELSEWHERE)


def _check_name_is_free(run: RunFolder, job: ResolvedRun) -> None:
    """Refuse to resume over files with the result's name, unless this run exported them."""
    is_renamed = adapter_name(run, job.settings) != adapter_name(run, run.settings())
    state = read_state(run)
    # An engine may have exported its result, and died before it could say that it had finished.
    if is_renamed or not (state.result_steps or state.saved_step == (state.total or -1)):
        _refuse_any(run, _results(run, job), "Move that file, or choose another save.name.")


def _results(run: RunFolder, job: ResolvedRun) -> list[Path]:
    files = [*planned_results(run, job, ""), *planned_results(run, job, "best")]
    return [*files, *map(diffusers_folder, files)]


def _refuse_any(run: RunFolder, paths: list[Path], advice: str, *actions: Action) -> None:
    if taken := next(filter(os.path.lexists, paths), None):
        name = taken.relative_to(run.path)
        cause = f"{run.path} already holds {name}, and Impasto will not overwrite it."
        raise Refused(cause, advice, *actions)
