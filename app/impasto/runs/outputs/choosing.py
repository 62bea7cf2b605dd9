"""Chooses among a run's checkpoints: the last, the best, or one by its step."""

from collections.abc import Sequence

from impasto.runs.checkpoints import Checkpoint, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.state import read_state
from impasto_system.errors import Refused


def best_of(checkpoints: Sequence[Checkpoint], best_step: int | None) -> Checkpoint:
    """Return the checkpoint of the run's `best_step`, or the last if there is none."""
    return next((each for each in checkpoints if each.step == best_step), checkpoints[-1])


def find_checkpoint(run: RunFolder, which: str = "last") -> Checkpoint:
    """Find the checkpoint that `which` names: `last`, `best` or a step."""
    checkpoints = list_checkpoints(run)
    if not checkpoints:
        raise Refused(f"{run.path} has no checkpoint yet.", "Let it train until its first save.")
    if which == "best":
        return best_of(checkpoints, read_state(run).best_step)
    choices = {str(each.step): each for each in checkpoints} | {"last": checkpoints[-1]}
    if chosen := choices.get(which.removeprefix("step-").lstrip("0")):
        return chosen
    known = ", ".join([*choices, "best"])
    raise Refused(f"{run.path} has no checkpoint {which!r}.", f"Use one of {known}.")
