"""Prints a run's verdict, with the command that acts on it."""

from typing import Any

from impasto.cli.terminal import out
from impasto.runs.folder import RunFolder
from impasto.runs.state import RunState

_MEASURES = ("likeness", "following", "copying", "leak")


def summarise_verdict(state: RunState) -> dict[str, Any]:
    verdict = state.verdict
    return {
        "verdict": verdict.verdict if verdict else "unknown",
        "best": state.best_step,
        "sentence": verdict and verdict.sentence,
        "strength": verdict and verdict.strength,
        "more_steps": verdict and verdict.more_steps,
        "by_colour_alone": verdict and verdict.by_colour_alone,
        "checkpoints": [
            {"step": step} | {name: getattr(judged, name) for name in _MEASURES}
            for step, judged in sorted(state.judgements.items())
            if step
        ],
    }


def print_judgements(state: RunState) -> None:
    out.print("".join(title.title().rjust(11) for title in ("step", *_MEASURES)))
    for row in summarise_verdict(state)["checkpoints"]:
        cells = ("-" if row[name] is None else f"{row[name]:.2f}" for name in _MEASURES)
        line = "".join(cell.rjust(11) for cell in (f"{row['step']:,}", *cells))
        out.print(line + "  best" * (row["step"] == state.best_step))


def print_verdict(run: RunFolder, state: RunState) -> None:
    if not (verdict := state.verdict):
        out.print("It has not been judged yet.")
        return
    out.print(verdict.sentence, style="bold")
    if verdict.strength and verdict.verdict in ("good", "overtrained"):
        out.print(f"Suggested strength: {verdict.strength:g}")
    if verdict.by_colour_alone:
        out.print("Likeness was judged by colours and shapes alone.")
    if state.is_active or (verdict.action == "train_longer" and state.status != "finished"):
        return
    steps = verdict.step + (verdict.more_steps or 0)
    commands = {
        "train_longer": f"`{run.command_line('resume')} --set train.steps={steps}` does that.",
        "keep_others": "In a new run, that is `--set prior.target=model`.",
        "lower_rate": "Try a third of its train.learning_rate.",
        "judge": f"`{run.command_line('judge')}` looks at more pictures.",
    }
    if verdict.action in commands and not (verdict.action == "judge" and state.was_judged_closely):
        out.print(commands[verdict.action])
