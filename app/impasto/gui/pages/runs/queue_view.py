"""The waiting runs: a line above the Runs page, their list, and the dialog that edits one."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from impasto.gui import words
from impasto.gui.jobs import SingleJob, Timer, jobs
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.dialogs import Dialog
from impasto.gui.widgets.drawing import RowList
from impasto.gui.widgets.layout import Box, Slot, at_left, at_right, fill, show_if, stack, stretch
from impasto.gui.widgets.menus import Item, MenuItems, on_right_click
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.setting_rows import SettingRows
from impasto.gui.widgets.text import Card, Problem, Text, hint
from impasto.gui.worker import call_in_worker
from impasto.runs.batches import batch_of
from impasto.runs.folder import RunFolder
from impasto.runs.phrases import duration
from impasto.runs.processes import commands, queue, sleepers
from impasto.runs.processes.queue import Place
from impasto.runs.starting.timetable import (
    Seconds,
    clock_time,
    last_done,
    seconds_needed,
    seconds_until_done,
)
from impasto.runs.starting.waiting import chosen_values, edit_waiting, release_queue
from impasto.settings.fields import as_text, offered_fields
from impasto.settings.form import FOLDERS
from impasto.settings.overrides import Overrides, from_keys, split_entries
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_TICK_MS = 500
_ALWAYS_SHOWN = ("train.steps", "train.learning_rate", "adapter.rank")


class Timetable:
    """The queue and its times, which are read in the background."""

    def __init__(self, owner: tk.Misc, shell: Shell) -> None:
        self._shell, self._reading, self._timing = shell, SingleJob(owner), SingleJob(owner)
        # One for each run, in order.
        self.places: list[Place] = []
        self.batches: dict[RunFolder, str | None] = {}
        self.done: Seconds = {}
        self._line: list[Place] = []
        self._needed: Seconds = {}
        self._timed: object = None

    def refresh(self) -> None:
        if not self._reading.is_running:
            self._reading.run(partial(_read_queue, self._line), self._take)

    def summary(self) -> str:
        waiting = [place for place in self.places if place.is_waiting]
        held, seconds = sum(p.is_held for p in waiting), last_done(self.done, self.done)
        if held:
            takes = "" if seconds is None else f" The queue needs about {duration(seconds)}."
            return f"{_runs_are(held)} on hold.{takes}"
        end = "" if seconds is None else f" All done at about {clock_time(seconds)}."
        return f"{_runs_are(len(waiting))} waiting.{end}" if waiting else ""

    def _take(self, found: tuple[list[Place], dict[RunFolder, str | None]]) -> None:
        self._line, self.batches = found
        self.places = list({place.run: place for place in self._line}.values())
        known = {
            run: each for run, each in (self._shell.all_runs or {}).items() if run in self.batches
        }
        subject = {run: each.settings for run, each in known.items()}
        is_needed = any(place.is_waiting for place in self.places)
        if is_needed and subject != self._timed and not self._timing.is_running:
            self._timed = subject
            work = partial(call_in_worker, seconds_needed, (list(self.batches),))
            self._timing.run(work, self._take_times)
        measured = {run: s for run, each in known.items() if (s := each.state.seconds_left)}
        self.done = seconds_until_done(self._line, {**self._needed, **measured})

    def _take_times(self, needed: Seconds) -> None:
        self._needed = needed


class QueueBar(Slot):
    """One line about the waiting runs. It takes no room while there are none."""

    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent)
        self._shell, self._timetable, self._is_releasing = shell, Timetable(self, shell), False

    def tick(self) -> None:
        self._timetable.refresh()
        summary = self._timetable.summary()
        if self.renew(bool(summary)) and summary:
            body = stack(Card(self, pad=look.s), below=look.m).body
            at_right(Button(body, "Show the queue", self._show, icon="clock"), look.s)
            resume = Button(body, "Resume the queue", self._release, "primary", "play")
            self._go_on = at_right(resume, look.s)
            self._text = stretch(Text(body, "", "strong", fit="shorten"), look.s)
        if summary:
            self._text.set(summary)
            self._go_on.set(enabled=not self._is_releasing)
            show_if(self._go_on, any(place.is_held for place in self._timetable.places))

    def _show(self) -> None:
        _QueueDialog(self._shell, self._timetable).wait({}, dismiss="Close")

    def _release(self) -> None:
        def ended(outcome: object) -> None:
            self._is_releasing = False
            if isinstance(outcome, ImpastoError):
                self._shell.show_error(outcome)

        if not self._is_releasing:
            self._is_releasing = True
            jobs.run(self._shell.root, release_queue, ended, failed=ended, must_finish=True)


class _Line(NamedTuple):
    run: RunFolder
    status: str
    end: str


class _QueueList(RowList[_Line]):
    def draw_row(self, row: _Line, middle: int) -> None:
        name, room = row.run.path.name, self.width - look.px(230)
        self.write(look.m, middle, row.status, anchor="w")
        self.write(look.px(84), middle, name, "strong", room, anchor="w", fill=look.colours.text)
        self.write(self.width - look.m, middle, row.end, anchor="e")


class _QueueDialog(Dialog):
    def __init__(self, shell: Shell, timetable: Timetable) -> None:
        super().__init__(shell.root, "The queue", "Click a waiting run to edit or move it.")
        self._shell, self._timetable, self._ticking = shell, timetable, Timer(self, self._tick)
        height = min(look.px(272), shell.root.winfo_height() * 2 // 5)
        frame = stack(Box(self.body, width=look.px(680), height=height))
        frame.pack_propagate(False)
        self._list = fill(_QueueList(frame, self._choose))
        self._run = next((place.run for place in timetable.places if place.is_waiting), None)
        self._times = stack(hint(self.body, role="body"), look.s)
        row = stack(Box(self.body), look.m)
        self._buttons = [
            at_left(Button(row, each.title, each.command, icon=each.icon), after=look.s)
            for each in self._items()
        ]
        on_right_click(self._list.canvas, self._menu)
        self._refusal = stack(Problem(self.body))
        self._tick()

    def _tick(self) -> None:
        self._ticking.restart(_TICK_MS)
        table = self._timetable
        rows = [_Line(place.run, _status(place), self._end(place)) for place in table.places]
        self._list.show(rows, next((row for row in rows if row.run == self._run), None), "")
        lines = [table.summary() or "No run is waiting."]
        for batch in filter(None, dict.fromkeys(table.batches.values())):
            places = [place for place in table.places if table.batches[place.run] == batch]
            seconds = last_done(table.done, (place.run for place in places))
            is_all = len(places) == len(table.places)
            if not (seconds is None or is_all or any(place.is_held for place in places)):
                lines.append(f"The sweep {batch} is done at about {clock_time(seconds)}.")
        self._times.set(" ".join(lines))
        for button in self._buttons:
            button.set(enabled=self._chosen() is not None)

    def _choose(self, row: _Line) -> None:
        self._run = row.run
        self._tick()

    def _end(self, place: Place) -> str:
        seconds = self._timetable.done.get(place.run)
        return "" if seconds is None or place.is_held else f"until {clock_time(seconds)}"

    def _chosen(self) -> Place | None:
        waiting = (place for place in self._timetable.places if place.is_waiting)
        return next((place for place in waiting if place.run == self._run), None)

    def _items(self) -> list[Item]:
        """Return what can be done with whichever waiting run is chosen."""

        def item(title: str, icon: str, command: Callable[[Place], Any]) -> Item:
            return Item(title, lambda: (place := self._chosen()) and command(place), icon)

        return [
            item("Edit…", "edit", lambda place: ask_to_edit(self._shell, place.run, self)),
            item("Move up", "", lambda place: self._move(place, -1)),
            item("Move down", "", lambda place: self._move(place, 1)),
            item("Take out", "close", lambda place: self._do(commands.send, place.run, "pause")),
        ]

    def _menu(self, event: tk.Event) -> MenuItems:
        if (row := self._list.row_at(event)) is None:
            return []
        self._choose(row)
        show = Item("Show the run", partial(self._show_run, row.run), "runs")
        if not self._chosen():
            return [show]
        edit, *others = self._items()
        first = Item("Train it next", partial(self._do, queue.move, row.run, 0), "play")
        return [edit, first, *others, None, show]

    def _move(self, place: Place, distance: int) -> None:
        self._do(queue.move, place.run, place.ahead + distance)

    def _show_run(self, run: RunFolder) -> None:
        self._shell.show_run(run)
        self.cancel()

    def _do(self, function: Callable[..., None], *arguments: object) -> None:
        self._refusal.set(None)
        jobs.run(self, lambda _: function(*arguments), failed=self._refusal.set, must_finish=True)


def ask_to_edit(shell: Shell, run: RunFolder, over: tk.Misc | None = None) -> None:
    """Show a waiting run's settings, and let the user change them."""

    def show(found: tuple[dict[str, str], ResolvedSettings]) -> None:
        dialog = _EditDialog(over or shell.root, run, *found)
        if dialog.wait({"Save": dialog.save}):
            shell.tell(f"{run.path.name} has its new settings, and keeps its place.")

    jobs.run(over or shell.root, lambda _: (chosen_values(run), run.settings()), show)


class _EditDialog(Dialog):
    def __init__(
        self, parent: tk.Misc, run: RunFolder, chosen: dict[str, str], settings: ResolvedSettings
    ) -> None:
        folders = ", ".join(folder.path.name for folder in settings.data.folders)
        about = f"{Path(settings.model.source).name} on {folders}. It keeps its place in the queue."
        super().__init__(parent, run.path.name, about)
        self._run, self._saving = run, SingleJob(self)
        now = {f"{t}.{name}": as_text(value) for t, table in settings for name, value in table}
        fixed = [FOLDERS, *(key for key in offered_fields() if key.startswith("device."))]
        self._chosen = {k: t for k, t in chosen.items() if k in offered_fields() and k not in fixed}
        area = stack(ScrollArea(self.body, width=look.px(580), height=look.px(300)))
        self._rows = stack(
            SettingRows(area.body, lambda key: now[key], takes_lists=True, without=fixed)
        )
        for key in dict.fromkeys([*_ALWAYS_SHOWN, *self._chosen]):
            self._rows.add(key, self._chosen.get(key, ""))
        self._status = stack(hint(self.body), look.s)

    def save(self) -> Literal[False]:
        """Store the changes in the background. The dialog closes once they are stored."""
        if not self._saving.is_running:
            self._rows.show_problem(None)
            self._saving.run(
                partial(call_in_worker, _edit, (self._run, *self._changes())),
                lambda _: self.answer(lambda: True),
                failed=self._refused,
                progress=lambda *report: self._status.set(words.progress(*report)),
                must_finish=True,
            )
        return False

    def _changes(self) -> tuple[Overrides, set[str]]:
        """Return the new values, and the keys whose fields were emptied."""
        typed = self._rows.texts()
        values = {
            key: split_entries(key, text) if offered_fields()[key].has_lines else text
            for key, text in typed.items()
            if text != self._chosen.get(key)
        }
        return from_keys(values), self._chosen.keys() - typed.keys()

    def _refused(self, error: ImpastoError) -> None:
        self._status.set("")
        self._rows.show_problem(error)


def _edit(run: RunFolder, changes: Overrides, unset: set[str], reporter: Reporter) -> None:
    edit_waiting(run, changes, reporter, unset)


def _read_queue(
    before: list[Place], _: Reporter
) -> tuple[list[Place], dict[RunFolder, str | None]]:
    if (line := queue.places()) != before:
        sleepers.record_places()
    return line, {place.run: batch_of(place.run) for place in line}


def _status(place: Place) -> str:
    return "On hold" if place.is_held else "Waiting" if place.is_waiting else "Training"


def _runs_are(count: int) -> str:
    return "1 run is" if count == 1 else f"{count} runs are"
