"""Explains an engine that died, from what its log holds."""

import contextlib
import re
import shutil
import time

from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RESCUED, RunFolder
from impasto_backends.diagnosis import diagnose, learn_from_failure
from impasto_system.actions import Action, action
from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder

_BEGIN = "--- Engine started"
_END = "--- Engine exited with code"


def log_start(run: RunFolder) -> None:
    _append(run, f"{_BEGIN} {time.strftime('%Y-%m-%d %H:%M:%S')}")


def log_exit(run: RunFolder, exit_code: int) -> None:
    _append(run, f"{_END} {exit_code}")
    if exit_code:
        with contextlib.suppress(ImpastoError):
            learn_from_failure(*_last_words(run))


def explain_crash(run: RunFolder) -> ImpastoError:
    if not run.exists():
        return ImpastoError(
            f"{run.path} was moved or deleted during the run, which then saves and ends.",
            "`impasto status` lists where it is now.",
        )
    if rescued := _rescued_from(run):
        return ImpastoError(
            f"{run.path} was copied away during the run. Its later steps are in {rescued.path}.",
            f"`{rescued.command_line('resume')}` goes on from there.",
        )
    log, exit_code = _last_words(run)
    known = diagnose(log, exit_code) or _full_drive(run)
    code = "" if exit_code is None else f" with exit code {exit_code}"
    cause = f"The engine ended unexpectedly{code}."
    if known:
        return ImpastoError(f"{cause} {known.cause}", f"{known.remedy} {how_to_go_on(run)}")
    return ImpastoError(cause, f"Its last lines are in {run.log}. {how_to_go_on(run)}")


def resume_action(run: RunFolder) -> Action:
    """Return the way to go on with a run whose engine has failed."""
    with contextlib.suppress(ImpastoError):
        if checkpoints := list_checkpoints(run):
            return action(f"go on from step {checkpoints[-1].step}", "resume", run.path)
    return action("start it again", "resume", run.path)


def how_to_go_on(run: RunFolder) -> str:
    with contextlib.suppress(ImpastoError):
        if saved := list_checkpoints(run):
            return f"`{run.command_line('resume')}` goes on from {saved[-1].path.name}."
    return f"`{run.command_line('resume')}` starts it again."


def last_log(run: RunFolder) -> str:
    """What the latest engine wrote."""
    return run.log_tail().rpartition(_BEGIN)[2]


def _rescued_from(run: RunFolder) -> RunFolder | None:
    """A move to another drive is a copy and a deletion, so the engine has made a new folder."""
    for other in map(RunFolder, (data_folder() / "runs").glob(f"*{RESCUED}*")):
        with contextlib.suppress(OSError):
            if other != run and other.events.read_bytes().startswith(run.events.read_bytes()):
                return other
    return None


def _full_drive(run: RunFolder) -> ImpastoError | None:
    """An engine with no room at all cannot say so itself."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(run.path).free < 2**20:
            return ImpastoError(f"The drive of {run.path} is full.", "Free some space on it.")
    return None


def _last_words(run: RunFolder) -> tuple[str, int | None]:
    # The lock is freed an instant before whoever started the engine notes its exit code.
    for _ in range(5):
        log = last_log(run)
        if exited := re.search(rf"{_END} (-?\d+)", log):
            return log, int(exited[1])
        time.sleep(0.02)
    return log, None


def _append(run: RunFolder, line: str) -> None:
    with contextlib.suppress(OSError), run.log.open("a", encoding="utf-8") as log:
        print(line, file=log)
