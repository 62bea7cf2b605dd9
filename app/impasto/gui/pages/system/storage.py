"""Impasto's folders: where they are, what they hold, and moving or clearing them."""

import tkinter as tk
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from impasto.dataset.editing import journal
from impasto.gui import desktop, words
from impasto.gui.jobs import SingleJob, jobs
from impasto.gui.shell import Shell, Task
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, MenuButton
from impasto.gui.widgets.dialogs import ask_folder, confirm
from impasto.gui.widgets.layout import Box, Slot, at_right, stack, stretch
from impasto.gui.widgets.menus import Command, Item, MenuItems
from impasto.gui.widgets.text import Card, Problem, Text, hint
from impasto.machine import cache, moving
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.phrases import size
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import free_bytes
from impasto_system.places import Movable
from impasto_system.text import counted

_MOST_PARTS = 4
_ABOUT_MOVING: dict[Movable, str] = {
    "models": "The models that Impasto uses go to {}, and your runs follow. Other programs' models "
    "stay, but a program that shares one of these will download it again.",
    "cache": "It goes to {}. Compiled code and downloaded packages cannot move: they are deleted, "
    "and made again when needed.",
}


@dataclass(frozen=True)
class Contents:
    folder: Path
    # The bytes of each thing in it, by its title.
    parts: dict[str, int] = field(default_factory=dict)
    warning: str = ""
    # None while its drive is away.
    free: int | None = None


class Storage(Card):
    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent, "Folders")
        self._shell, self._move = shell, SingleJob(self)
        # A move's progress, while it goes on.
        self.task: Task | None = None
        runs = FolderRow(self.body, "Runs", lambda: _whole(shell.runs_folder))
        if not shell.project:
            at_right(Button(runs.buttons, "Change", self._change_runs, "quiet"), look.xs)
        self._movable: dict[Movable, FolderRow] = {
            "models": FolderRow(self.body, "Models", _models),
            "cache": FolderRow(self.body, "Cache", _cache),
        }
        for what, row in self._movable.items():
            menu = MenuButton(row.buttons, "Move", partial(self._places, what), "quiet")
            at_right(menu, look.xs)
        at_right(Button(self._movable["cache"].buttons, "Clear", self._clear, "quiet"))
        undo = FolderRow(self.body, "Undo history", lambda: _whole(journal.histories_folder()))
        at_right(Button(undo.buttons, "Delete", self._forget, "quiet"), look.xs)
        self._rows = [runs, *self._movable.values(), undo]

    def measure(self, _: object = None) -> None:
        for row in self._rows:
            row.measure()

    def may_close(self) -> bool:
        if not self._move.is_running:
            return True
        kept = "Nothing is lost. The same move goes on from where this one stops."
        if is_sure := confirm(self, "Stop moving the folder?", kept, "Stop"):
            self._stop()
        return is_sure

    def _change_runs(self) -> None:
        def found(runs: list[RunFolder]) -> None:
            listed = f"Runs lists the {counted(len(runs), 'run')} in it. " if runs else ""
            self._shell.tell(f"New runs go into {folder}.", f"{listed}Others stay where they are.")

        if folder := ask_folder(self, "Choose the folder of runs"):
            self._shell.preferences.runs_folder = folder
            self._shell.remember()
            jobs.run(self, lambda _: history.add_runs_in(folder), found)
            self.measure()

    def _places(self, what: Movable) -> MenuItems:
        if self._move.is_running:
            return [Item("Stop moving", self._stop, "stop")]
        now = moving.whereabouts(what)
        finish = partial(self._start, what, None if now.is_usual else now.folder)
        back = partial(self._confirm, what, None)
        return [
            *([Item("Finish moving", finish, "refresh")] if now.left_behind else []),
            Item("To another folder or drive…", partial(self._ask, what), "folder"),
            Item("Back to the usual place", back, "undo", is_enabled=not now.is_usual),
        ]

    def _ask(self, what: Movable) -> None:
        if chosen := ask_folder(self, f"Choose where the {what} should go"):
            self._confirm(what, chosen)

    def _confirm(self, what: Movable, chosen: Path | None) -> None:
        about = _ABOUT_MOVING[what].format(words.place(moving.destination(what, chosen)))
        if confirm(self, f"Move the {what}?", about, f"Move the {what}"):
            self._start(what, chosen)

    def _start(self, what: Movable, chosen: Path | None) -> None:
        row = self._movable[what]
        notices: list[str] = []

        def show_progress(stage: str, done: int, total: int | None) -> None:
            detail = words.progress(stage, done, total)
            self.task = Task(
                f"Moving the {what}", words.percent(done / (total or 1)), done, total, "system"
            )
            row.show_progress(detail, done, total, self._stop)

        def moved(folder: Path) -> None:
            self._rest()
            self._shell.tell(f"The {what} folder is now {words.place(folder)}.", " ".join(notices))

        def failed(error: ImpastoError) -> None:
            self._rest()
            self._shell.show_error(error)

        show_progress("Starting", 0, None)
        self._move.run(
            partial(moving.move_folder, what, chosen),
            moved,
            failed=failed,
            progress=show_progress,
            notice=notices.append,
            must_finish=True,
        )

    def _stop(self) -> None:
        self._move.cancel()
        # Measure once the job has ended, since it may be past the point of stopping.
        jobs.run(self, lambda _: self._move.join(), lambda _: self._rest())

    def _rest(self) -> None:
        self.task = None
        for row in self._movable.values():
            row.hide_progress()
        self.measure()

    def _clear(self) -> None:
        what = "Your pictures, models and runs stay. The next run takes longer to begin."
        if confirm(self, "Clear the cache?", what, "Clear the cache"):
            jobs.run(self, lambda _: cache.clear_cache(), self.measure)

    def _forget(self) -> None:
        what = "Your captions and masks stay as they are. Past changes cannot be undone then."
        if confirm(self, "Delete the undo history?", what, "Delete it"):
            jobs.run(self, lambda _: journal.forget_changes(), self.measure)


class FolderRow(Box):
    """One of Impasto's folders, with its size and its largest parts. Add to `buttons`."""

    def __init__(self, parent: tk.Misc, title: str, read: Callable[[], Contents]) -> None:
        super().__init__(parent)
        self._title, self._read, self._job = title, read, SingleJob(self)
        self._contents: Contents | None = None
        stack(Box(self, look.colours.line, height=look.px(1)), below=look.s)
        head = stack(Box(self))
        self.buttons = at_right(Box(head), look.s)
        at_right(Button(self.buttons, "Open", self._open, "quiet"), look.xs)
        self._heading = stack(Text(head, title, "strong", fit="shorten"))
        self._place = stack(hint(head, fit="shorten"))
        self._problem, self._parts = stack(Problem(self)), stack(Slot(self))
        self._progress = stack(Slot(self))
        stack(self, look.s)

    def measure(self) -> None:
        self._job.run(lambda _: self._read(), self._show, failed=self._problem.set)

    def show_progress(self, text: str, done: int, total: int | None, stop: Command) -> None:
        if self._progress.renew(True):
            line = stack(Box(self._progress), look.s)
            at_right(Button(line, "Stop", stop, "quiet"), look.m)
            self._status = stack(hint(line, fit="shorten"), below=look.xs)
            self._bar = stack(Bar(line))
        self._status.set(text)
        self._bar.show(done, total)

    def hide_progress(self) -> None:
        self._progress.renew(None)

    def _show(self, contents: Contents) -> None:
        self._contents, parts = contents, contents.parts
        self._heading.set(f"{self._title}: {size(sum(parts.values()))}")
        free = "" if contents.free is None else f"{size(contents.free)} free{words.DOT}"
        self._place.set(free + words.place(contents.folder))
        self._problem.set(contents.warning)
        largest = sorted((p for p in parts if p and parts[p]), key=parts.__getitem__, reverse=True)
        lines = {title: parts[title] for title in largest[:_MOST_PARTS]}
        if others := largest[_MOST_PARTS:]:
            lines[f"{len(others)} more"] = sum(parts[title] for title in others)
        if self._parts.renew(lines):
            for title, count in lines.items():
                line = stack(Box(self._parts), look.xs)
                at_right(hint(line, size(count), fit="whole"), look.s)
                stretch(hint(line, title, fit="shorten"), look.m)

    def _open(self) -> None:
        if contents := self._contents:
            # `desktop.show_folder` would make a missing folder again.
            if contents.free is None:
                raise Refused(f"{contents.folder} is not there.", "Connect its drive.")
            desktop.show_folder(contents.folder)


def _whole(folder: Path) -> Contents:
    return Contents(folder, {"": cache.folder_bytes(folder)}, free=_room(folder))


def _models() -> Contents:
    now = moving.whereabouts("models")
    free = None if now.is_missing else _room(now.folder)
    return Contents(now.folder, moving.model_sizes(), now.warning, free)


def _cache() -> Contents:
    now, parts = moving.whereabouts("cache"), cache.PARTS.values()
    free = None if now.is_missing else _room(now.folder)
    return Contents(now.folder, {part.holds: part.size() for part in parts}, now.warning, free)


def _room(folder: Path) -> int | None:
    try:
        return free_bytes(folder)
    except OSError:
        return None
