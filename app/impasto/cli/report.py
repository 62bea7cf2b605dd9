"""Prints a run's status, files and verdict, and suggests the next command."""

from pathlib import Path
from typing import Any

from impasto.cli.terminal import out, print_json
from impasto.runs.checkpoints import kept_steps, last_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.export import adapter_name
from impasto.runs.outputs.full_export import diffusers_folder
from impasto.runs.outputs.results import result_files
from impasto.runs.phrases import duration
from impasto.runs.processes.commands import WaitingToSave
from impasto.runs.state import RunState
from impasto_system.actions import action

_MEASURES = ("likeness", "following", "copying", "leak")


def print_run(run: RunFolder, state: RunState, as_json: bool) -> None:
    if as_json:
        print_json(run_as_json(run, state))
        return
    step = f" at step {state.step} of {state.total}" if state.total else ""
    out.print(f"{run.path}: {state.status}{step}")
    if state.waiting:
        out.print(str(WaitingToSave(run, state.waiting)))
    elif state.is_active:
        left = f"About {duration(state.seconds_left)} left. " if state.seconds_left else ""
        out.print(f"{left}{action('save it and free the GPU', 'pause', run.path)}")
    elif state.failure:
        out.print(str(state.failure))
    elif state.status == "paused":
        out.print(str(action("go on", "resume", run.path)))
    if state.status in ("finished", "stopped"):
        _print_results(run, state)
    if run.grid.exists():
        out.print(f"Samples: {run.grid}")
    if state.verdict:
        print_verdict(run, state)


def run_as_json(run: RunFolder, state: RunState) -> dict[str, Any]:
    last, best = _results(run, ""), _results(run, "best")
    return {
        "run": run.path,
        "status": state.status,
        "stage": state.progress and state.progress.stage,
        "step": state.step,
        "steps": state.total,
        "seconds_left": state.seconds_left,
        "saved_step": state.saved_step,
        "best_step": state.best_step,
        "judged": verdict_as_json(state),
        "validation": [
            {"step": step, "loss": loss, "bands": state.losses_by_band[step]}
            for step, loss in state.validations.items()
        ],
        "validation_breaks": [{"step": step, "changes": why} for step, why in state.breaks.items()],
        "held_out": state.held_out,
        "kept_steps": sorted(kept_steps(run)),
        "waiting": state.waiting,
        "adapters": last,
        "best_adapters": best,
        "failure": state.failure,
        "adapter": next(iter(last), None),
        "best_adapter": next(iter(best), None),
        "grid": run.grid if run.grid.exists() else None,
    }


def verdict_as_json(state: RunState) -> dict[str, Any]:
    verdict = state.verdict
    details = ("sentence", "strength", "more_steps", "by_colour_alone")
    return {
        "verdict": verdict.verdict if verdict else "unknown",
        "best": state.best_step,
        **{name: verdict and getattr(verdict, name) for name in details},
        "checkpoints": [
            {"step": step} | {name: getattr(judged, name) for name in _MEASURES}
            for step, judged in sorted(state.judgements.items())
            if step
        ],
    }


def print_judgements(state: RunState) -> None:
    out.print("".join(title.title().rjust(11) for title in ("step", *_MEASURES)))
    for row in verdict_as_json(state)["checkpoints"]:
        cells = ("-" if row[name] is None else f"{row[name]:.2f}" for name in _MEASURES)
        line = "".join(cell.rjust(11) for cell in (f"{row['step']:,}", *cells))
        out.print(f"{line}  best" if row["step"] == state.best_step else line)


def print_verdict(run: RunFolder, state: RunState) -> None:
    if not (verdict := state.verdict):
        out.print("It has not been judged yet.")
        return
    out.print(verdict.sentence, style="bold")
    if verdict.strength and verdict.verdict in ("good", "overtrained"):
        out.print(f"Suggested strength: {verdict.strength:g}")
    if verdict.by_colour_alone:
        out.print("Likeness was judged by colours and shapes alone.")
    if state.is_active:
        return
    match verdict.action:
        case "train_longer" if state.status == "finished":
            longer = f"train.steps={verdict.step + (verdict.more_steps or 0)}"
            out.print(str(action("do that", "resume", run.path, "--set", longer)))
        case "keep_others":
            out.print("In a new run, that is `--set prior.target=model`.")
        case "lower_rate":
            out.print("Try a third of its train.learning_rate.")
        case "judge" if not state.was_judged_closely:
            out.print(str(action("look at more pictures", "judge", run.path)))


def _results(run: RunFolder, tag: str) -> list[Path]:
    """Return the exported files that exist. A model with experts has one file per expert."""
    experts = last.metadata.experts if (last := last_checkpoint(run)) else ()
    files = result_files(run, adapter_name(run, run.settings()), tag, experts)
    return [file for file in files if file.exists()]


def _print_results(run: RunFolder, state: RunState) -> None:
    kind = {"full": "Model", "embedding": "Embedding"}.get(run.settings().train.method, "Adapter")
    for path in _results(run, ""):
        out.print(f"{kind}: {path}")
        if (folder := diffusers_folder(path)).is_dir():
            out.print(f"For diffusers: {folder}")
    for path in _results(run, "best"):
        out.print(f"Best, step {state.best_step}: {path}")
