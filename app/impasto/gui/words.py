"""Formats numbers, errors and their suggested actions as text for the window."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from impasto.runs.phrases import size
from impasto.runs.state import Status
from impasto.settings.fields import with_labels
from impasto_system.actions import Action, Kind
from impasto_system.errors import ImpastoError

DOT = "  ·  "
STATUS: dict[Status, str] = {
    "new": "Not started",
    "queued": "Waiting",
    "running": "Training",
    "paused": "Paused",
    "stopped": "Stopped",
    "finished": "Finished",
    "failed": "Failed",
}
# A progress total above this is taken for bytes, since no count of items is as large.
_FEWEST_BYTES = 2**20


class Way(NamedTuple):
    """How an action is done in the window."""

    # Completes "To go on from step 100, ...". It may hold the action's first argument.
    instruction: str
    # The title of the button that a message may show, and the page that it opens.
    button: str = ""
    page: str = ""


WAYS: dict[Kind, Way] = {
    "cache clear": Way("use Clear on the System page"),
    "caption": Way("use Captions on the Data page"),
    "convert": Way("use Convert on the Tools page"),
    "crop": Way("use Crop and cut on the Data page"),
    "cut": Way("use Crop and cut on the Data page"),
    "doctor": Way("look at the System page", "Open System", "system"),
    "export": Way("use Export on the Runs page"),
    "import": Way("use Import on the Train page"),
    "judge": Way("use More, Judge closely on the Runs page"),
    "log": Way("open Log on the Runs page"),
    "models": Way("open the list of models on the Train page"),
    "models add": Way("use My folders in the Train page's list of models"),
    "models fetch": Way("start training, which downloads it"),
    "pause": Way("use Pause on the Runs page"),
    "queue": Way("look at the Runs page", "Open Runs", "runs"),
    "relink": Way("use More, Locate moved files on the Runs page"),
    "resume": Way("use Resume on the Runs page"),
    "scan": Way("look at the Data page", "Open Data", "data"),
    "set": Way("set {} under Train, Advanced"),
    "setup": Way("use Set up on the System page", "Set up", "setup"),
    "status": Way("look at the Runs page", "Open Runs", "runs"),
    "stop": Way("use Stop on the Runs page"),
    "train": Way("open it under Presets on the Train page"),
}
# The instruction for an action whose first argument is one of these options, whatever its kind.
# Other actions of the kind "option" are not shown in the window.
_OPTIONS = {
    "--model": "pick one from the list",
    "--data": "use Choose a folder",
    "--full": "use Full check on the System page",
}
# These `setup` options have no control in the window, so it shows the terminal command instead.
_ONLY_IN_A_TERMINAL = ("--arch", "--download", "--hip-sdk", "--zluda")


class Advised(Protocol):
    """Anything with advice and actions, such as an error or a health finding."""

    @property
    def advice(self) -> str: ...
    @property
    def actions(self) -> tuple[Action, ...]: ...


def advice(problem: Advised, at_hand: Mapping[Kind, str] | None = None) -> str:
    """Format a problem's advice and actions. `at_hand` overrides the instructions in WAYS."""
    sentences = [problem.advice]
    for action in problem.actions:
        first, *_ = action.arguments or ("",)
        if needs_terminal(action):
            sentences.append(f"{str(action).removesuffix('.')} in a terminal.")
        elif first in _OPTIONS:
            sentences.append(action.sentence(_OPTIONS[first]))
        elif way := WAYS.get(action.kind):
            usual = way.instruction.format(with_labels(first.replace("=", " to ", 1)))
            sentences.append(action.sentence((at_hand or {}).get(action.kind, usual)))
    return " ".join(dict.fromkeys(sentences)).strip()


def needs_terminal(action: Action) -> bool:
    return action.kind == "setup" and any(each in action.arguments for each in _ONLY_IN_A_TERMINAL)


def message(told: str | ImpastoError, at_hand: Mapping[Kind, str] | None = None) -> str:
    """Format an error as one paragraph. A string is returned unchanged."""
    return told if isinstance(told, str) else f"{told.cause} {advice(told, at_hand)}".strip()


def percent(share: float) -> str:
    return f"{100 * share:.0f} %"


def progress(stage: str, done: int, total: int | None) -> str:
    if total and total > _FEWEST_BYTES:
        return f"{stage}: {size(done)} of {size(total)}"
    if total:
        return f"{stage}: {done:,} of {total:,}"
    return f"{stage}: {done:,}" if done else f"{stage}…"


def result_of(method: str, adapter: str = "LoRA") -> str:
    """Return the noun for a run's output. ComfyUI loads every kind of adapter as a LoRA."""
    return {"embedding": "embedding", "full": "model"}.get(method, adapter)


def when(moment: float) -> str:
    """Format a timestamp as a time if it is today, and otherwise as a date."""
    local = time.localtime(moment)
    if time.strftime("%x", local) == time.strftime("%x"):
        return time.strftime("%H:%M", local)
    return f"{local.tm_mday} {time.strftime('%b', local)}"


def place(path: Path) -> str:
    """Format a path with ~ for the home folder."""
    is_at_home = path.is_relative_to(Path.home())
    return str(Path("~", path.relative_to(Path.home())) if is_at_home else path)


def elided(text: str, length: int) -> str:
    """Keep `length` characters. A path or a name keeps its end, where a sweep's runs differ."""
    is_a_name = " " not in text and any(mark in text for mark in "-_/\\")
    head = length // 3 if is_a_name else length
    return f"{text[:head].rstrip()}…{text[len(text) - length + head :]}"
