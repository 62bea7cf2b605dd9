"""What `train`, `resume`, `demo` and `bench` share: start a run, follow it, name its results."""

import os
from pathlib import Path
from typing import Any

import typer

from impasto.cli.follow import follow
from impasto.cli.setup import ensure_engine
from impasto.cli.terminal import out, print_json, reporting
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.export import adapter_name, exported_files
from impasto.runs.folder import RunFolder
from impasto.runs.full_export import diffusers_folder
from impasto.runs.phrases import duration
from impasto.runs.ranks import Torchrun
from impasto.runs.start import start_training
from impasto.runs.state import RunState
from impasto.runs.supervisor import follow_under_torchrun
from impasto.settings.layers import Layer
from impasto_installers.engines import Engine


def run_training(
    run: RunFolder,
    layer: Layer,
    resume: bool = False,
    detach: bool = False,
    cpu_will_do: bool = False,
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
        watcher = start_training(
            run,
            layer,
            resume=resume,
            owner=None if detach else os.getpid(),
            find_engine=find_engine,
            reporter=reporter,
        )
        return watcher.state if detach else follow(watcher, reporter)


def summarise(run: RunFolder, state: RunState) -> dict[str, Any]:
    name = adapter_name(run, run.settings())
    experts = next((saved.about.experts for saved in list_checkpoints(run)), ())
    last, best = (
        list(exported_files(run.adapter(name, tag), experts).values()) for tag in ("", "best")
    )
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
        "validation": [{"step": step, "loss": loss} for step, loss in state.validations.items()],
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
    if state.is_active:
        left = f"About {duration(state.seconds_left)} left. " if state.seconds_left else ""
        out.print(f"{left}`{run.command_line('pause')}` saves it and frees the card.")
    elif summary["failure"]:
        out.print(" ".join(summary["failure"].values()))
    elif state.status == "paused":
        out.print(f"`{run.command_line('resume')}` goes on.")
    has_results = state.status in ("finished", "stopped")
    kind = {"full": "Model", "embedding": "Embedding"}.get(run.settings().train.method, "Adapter")
    for path in summary["adapters"] if has_results else ():
        out.print(f"{kind}: {path}")
        if (folder := diffusers_folder(Path(path))).is_dir():
            out.print(f"For diffusers: {folder}")
    for path in summary["best_adapters"] if has_results else ():
        out.print(f"Best by validation loss, step {state.best_step}: {path}")
    if summary["grid"]:
        out.print(f"Samples: {summary['grid']}")
