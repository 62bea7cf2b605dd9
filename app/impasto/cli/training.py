"""What `train`, `resume`, `demo` and `bench` share: start a run, follow it, name its results."""

import functools
import os
import time
from pathlib import Path
from typing import Any

import typer

from impasto.cli.follow import follow
from impasto.cli.setup import ensure_engine
from impasto.cli.terminal import can_prompt, out, print_json, reporting
from impasto.cli.verdict import print_verdict, summarise_verdict
from impasto.runs import events
from impasto.runs.checkpoints import kept_steps, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.export import adapter_name
from impasto.runs.outputs.full_export import diffusers_folder
from impasto.runs.outputs.results import result_files
from impasto.runs.phrases import duration
from impasto.runs.processes.launch import how_to_end_the_wait
from impasto.runs.processes.ranks import Torchrun
from impasto.runs.processes.supervisor import follow_under_torchrun
from impasto.runs.starting.provenance import PicturesMissing
from impasto.runs.starting.start import start_training
from impasto.runs.state import RunState, RunWatcher
from impasto.settings.overrides import Overrides
from impasto_installers.engines import Engine
from impasto_system.progress import Reporter


def run_training(
    run: RunFolder,
    layer: Overrides,
    resume: bool = False,
    detach: bool = False,
    cpu_will_do: bool = False,
    allow_missing: bool = False,
) -> RunState:
    with reporting() as reporter:

        def find_engine(backend: str | None, gpu: int | None) -> Engine:
            # Set-up may ask questions, and has bars of its own.
            with reporter.hidden():
                return ensure_engine(backend, gpu, cpu_will_do)

        if (torchrun := Torchrun.here()) and torchrun.number:
            follow_under_torchrun(run, layer, find_engine, reporter)
            # The first rank reports.
            raise typer.Exit
        start = functools.partial(
            start_training,
            run,
            layer,
            resume=resume,
            owner=None if detach else os.getpid(),
            find_engine=find_engine,
            reporter=reporter,
        )
        try:
            watcher = start(allow_missing=allow_missing)
        except PicturesMissing as error:
            with reporter.hidden():
                question = f"{error.cause} Go on without the missing ones?"
                if not (can_prompt() and typer.confirm(question, err=True)):
                    raise
            watcher = start(allow_missing=True)
        return _once_placed(watcher, reporter) if detach else follow(watcher, reporter)


def _once_placed(watcher: RunWatcher, reporter: Reporter) -> RunState:
    """Wait until the engine says whether it has the device or a place in the queue."""
    state = watcher.state
    while state.is_active and not (state.progress or state.waiting):
        time.sleep(0.05)
        if any(isinstance(event, events.TrainingBegan) for event in watcher.poll()):
            break
    for notice in state.notices:
        reporter.notice(notice)
    return state


def summarise(run: RunFolder, state: RunState) -> dict[str, Any]:
    name = adapter_name(run, run.settings())
    experts = next((saved.about.experts for saved in list_checkpoints(run)), ())
    last, best = (result_files(run, name, tag, experts) for tag in ("", "best"))
    files = {
        "adapter": last[0],
        "best_adapter": best[0],
        "grid": run.samples / "grid.png",
    }
    failure = state.ended if state.ended and state.ended.outcome == "failed" else None
    return {
        "run": str(run.path),
        "status": state.status,
        "stage": state.progress.stage if state.progress else None,
        "step": state.step,
        "steps": state.total,
        "seconds_left": state.seconds_left,
        "saved_step": state.saved_step,
        "best_step": state.best_step,
        "judged": summarise_verdict(state),
        "validation": [
            {"step": step, "loss": loss, "bands": state.losses_by_band[step]}
            for step, loss in state.validations.items()
        ],
        "validation_breaks": [{"step": step, "changes": why} for step, why in state.breaks.items()],
        "held_out": state.held_out,
        "kept_steps": sorted(kept_steps(run)),
        "waiting": state.waiting,
        # A model with experts has a file for each.
        "adapters": [str(path) for path in last if path.exists()],
        "best_adapters": [str(path) for path in best if path.exists()],
        "failure": failure and {"cause": failure.cause, "remedy": failure.remedy},
    } | {key: str(path) if path.exists() else None for key, path in files.items()}


def report(run: RunFolder, state: RunState, as_json: bool) -> None:
    summary = summarise(run, state)
    if as_json:
        print_json(summary)
        return
    step = f" at step {state.step} of {state.total}" if state.total else ""
    out.print(f"{run.path}: {state.status}{step}")
    if state.waiting:
        out.print(f"{state.waiting} {how_to_end_the_wait(run)}")
    elif state.is_active:
        left = f"About {duration(state.seconds_left)} left. " if state.seconds_left else ""
        out.print(f"{left}`{run.command_line('pause')}` saves it and frees the card.")
    elif summary["failure"]:
        out.print(" ".join(summary["failure"].values()))
    elif state.status == "paused":
        out.print(f"`{run.command_line('resume')}` goes on.")
    if state.status in ("finished", "stopped"):
        _print_results(run, summary)
    if summary["grid"]:
        out.print(f"Samples: {summary['grid']}")
    if state.verdict:
        print_verdict(run, state)


def _print_results(run: RunFolder, summary: dict[str, Any]) -> None:
    kind = {"full": "Model", "embedding": "Embedding"}.get(run.settings().train.method, "Adapter")
    for path in summary["adapters"]:
        out.print(f"{kind}: {path}")
        if (folder := diffusers_folder(Path(path))).is_dir():
            out.print(f"For diffusers: {folder}")
    for path in summary["best_adapters"]:
        out.print(f"Best, step {summary['best_step']}: {path}")
