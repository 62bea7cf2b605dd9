"""Terminal output for all commands. Results go to stdout; progress and messages go to stderr."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from impasto_system.errors import ImpastoError

# The exit status after Ctrl-C.
INTERRUPTED = 130
# Matches `impasto` only as a command, since the word is also common in captions and paths.
_PROGRAM = re.compile(r"""(?<=`)impasto(?=[ `])|(?<=: )impasto(?= \w+ ["'])""")
# Control characters are escaped, so that a file name or metadata cannot inject terminal codes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def program() -> str:
    """Return the command that starts Impasto. A start script puts no `impasto` on the PATH."""
    return os.environ.get("IMPASTO_COMMAND") or "impasto"


def as_typed(message: str) -> str:
    """Replace `impasto` in a message's commands with what this user types to start it."""
    return _PROGRAM.sub(lambda _: program(), message)


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        shown = _CONTROL.sub(lambda found: rf"\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))
        return super().render_str(as_typed(shown), **options)


# Paths and captions hold brackets and colons, which rich would otherwise interpret.
out = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_json(result: dict[str, Any]) -> None:
    """Print a command's result, which may hold paths and errors."""
    print(json.dumps(_as_json(result), indent=1))


def _as_json(value: Any, key: str = "") -> Any:
    match value:
        case ImpastoError():
            return _as_json({"cause": value.cause, "remedy": value.remedy})
        case dict():
            return {name: _as_json(item, name) for name, item in value.items()}
        case list() | tuple():
            return [_as_json(item, key) for item in value]
        case str() if key in ("remedy", "notes"):
            return as_typed(value)
    return str(value) if isinstance(value, Path) else value


def can_prompt() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and err.is_terminal


class TerminalReporter:
    """Shows a progress bar on a terminal, and otherwise prints one line for each stage."""

    def __init__(self, bar: bars.Progress) -> None:
        self._bar = bar
        self._stage = ""
        self._announced: set[str] = set()
        self._task: bars.TaskID | None = None

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self._task is None or stage != self._stage:
            if self._task is not None:
                self._bar.remove_task(self._task)
            self._task = self._bar.add_task(stage, total=total, completed=done, detail="")
            self._stage = stage
            if not err.is_terminal and stage not in self._announced:
                self._announced.add(stage)
                err.print(f"{stage}...")
        self._bar.update(self._task, completed=done, total=total)

    def detail(self, text: str) -> None:
        if self._task is not None:
            self._bar.update(self._task, detail=text)

    def notice(self, message: str) -> None:
        err.print(message)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Hide the progress bar temporarily, such as while a question is asked."""
        self._bar.stop()
        try:
            yield
        finally:
            self._bar.start()


@contextmanager
def reporting() -> Iterator[TerminalReporter]:
    with bars.Progress(
        bars.SpinnerColumn("line"),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=24),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=err,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not err.is_terminal,
    ) as bar:
        yield TerminalReporter(bar)
