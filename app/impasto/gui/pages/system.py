"""The System page."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto import __version__
from impasto.dataset.editing import journal
from impasto.dataset.folders.notices import counted
from impasto.gui import desktop, words
from impasto.gui.jobs import Job
from impasto.gui.pages.base import Header, Page
from impasto.gui.pages.full_check import FullCheckButton
from impasto.gui.sidebar import Work
from impasto.gui.state.preferences import Theme
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Bar, Button, Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Box, Card, Problem, Text, hint
from impasto.machine import cache, doctor
from impasto.models.hub import download, token
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto_backends.host import Host
from impasto_backends.monitor import Monitor, Snapshot
from impasto_backends.registry import get_backend
from impasto_system.errors import ImpastoError
from impasto_system.home import cache_folder

_THEMES: dict[Theme, str] = {"system": "As the desktop", "dark": "Dark", "light": "Light"}
_SCALES = (100, 125, 150, 175, 200, 250, 300)
_TICKS_PER_READING = 3


class Gauge(Card):
    def __init__(self, parent: tk.Misc, name: str) -> None:
        super().__init__(parent)
        hint(self.body, name, fit="shorten").pack(fill="x")
        self._value, self._bar = Text(self.body, " ", "figure", fit="shorten"), Bar(self.body)
        self._value.pack(fill="x", pady=(look.xs, look.s))
        self._bar.pack(fill="x")

    def show_load(self, percent: float | None, degrees: float | None = None) -> None:
        heat = "" if degrees is None else f" at {degrees:.0f} °C"
        self._value.set("unknown" if percent is None else f"{percent:.0f} %{heat}")
        self._bar.show(percent, 100)

    def show_memory(self, used_mib: int | None, total_mib: int | None) -> None:
        known = f"{(used_mib or 0) / 1024:.1f} of {(total_mib or 0) / 1024:.0f} GiB"
        self._value.set("unknown" if used_mib is None or not total_mib else known)
        self._bar.show(used_mib, total_mib)


class SystemPage(Page):
    def build(self) -> None:
        Header(self, "System", f"Impasto {__version__}")
        area = ScrollArea(self)
        area.pack(fill="both", expand=True)
        self._gauge_row, columns = Box(area.body), Box(area.body)
        self._gauge_row.pack(fill="x")
        columns.pack(fill="x")
        self._gauges: list[Gauge] = []
        self._add_gauges(["Processor", "Memory (RAM)"])
        self._monitor: Monitor | None = None
        self._ticks = 0
        self._reading: Job = self.window.jobs.run(self, lambda _: Monitor(), self._found_gpus)
        columns.columnconfigure((0, 1), weight=1, uniform="half")
        left, right = Box(columns), Box(columns)
        left.grid(row=0, column=0, sticky="new", padx=(0, look.px(6)))
        right.grid(row=0, column=1, sticky="new", padx=(look.px(6), 0))
        self._build_health(self._card(left, "Training"))
        self._build_folders(self._card(left, "Folders"))
        self._build_token(self._card(right, "Hugging Face token"))
        self._build_appearance(self._card(right, "Appearance"))

    def shown(self) -> None:
        self.window.jobs.run(self, lambda _: doctor.examine(Host()), self._examined)
        self._measure()

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % _TICKS_PER_READING == 0:
            self._read()

    def going_on(self) -> Work | None:
        return self._full_check.work

    def may_close(self) -> bool:
        return self._full_check.may_close()

    def _card(self, column: Box, title: str) -> Box:
        card = Card(column, title)
        card.pack(fill="x", pady=(0, look.m))
        return card.body

    def _add_gauges(self, names: list[str]) -> None:
        for name in names:
            row, column = divmod(len(self._gauges), 4)
            self._gauges.append(Gauge(self._gauge_row, name))
            self._gauges[-1].grid(row=row, column=2 * column, sticky="nsew", pady=(0, look.m))
            self._gauge_row.columnconfigure(2 * column, weight=1, uniform="gauge")
            if column:
                self._gauge_row.columnconfigure(2 * column - 1, minsize=look.m)

    def _found_gpus(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._add_gauges([f"{p}: {gpu.label}" for gpu in monitor.gpus for p in ("Load", "Memory")])
        self._read()

    def _read(self) -> None:
        if (monitor := self._monitor) and not self._reading.is_going:
            self._reading = self.window.jobs.run(self, lambda _: monitor.read(), self._show_live)

    def _show_live(self, live: Snapshot) -> None:
        processor, ram, *cards = self._gauges
        if live.cpu_percent is not None:
            processor.show_load(live.cpu_percent)
        ram.show_memory(live.ram_used_mib, live.ram_total_mib)
        for reading, load, memory in zip(live.gpus, cards[::2], cards[1::2], strict=True):
            load.show_load(reading.load_percent, reading.temperature_c)
            memory.show_memory(reading.memory_used_mib, reading.memory_total_mib)

    def _build_health(self, body: Box) -> None:
        self._verdict = Text(body, "Checking…", "strong", fit="wrap")
        self._verdict.pack(fill="x")
        self._findings, self._problems = hint(body), Problem(body)
        self._findings.pack(fill="x", pady=(look.xs, 0))
        self._problems.pack(fill="x")
        buttons = _button_row(body)
        self._set_up = Button(buttons, "Switch or repair", partial(self.window.show, "setup"))
        self._set_up.pack(side="left")
        Button(buttons, "Save a report", self._save_report).pack(side="left", padx=look.s)
        status = Box(body)
        status.pack(fill="x")
        self._full_check = FullCheckButton(buttons, self.window, status)
        self._full_check.pack(side="left")

    def _examined(self, findings: doctor.Findings) -> None:
        if findings.engine:
            title = get_backend(findings.engine[0]).title
            self._verdict.set(f"Ready to train: {title}", look.colours.good)
            self._set_up.set("Switch or repair", "plain")
        else:
            self._verdict.set("Not ready to train yet", look.colours.bad)
            self._set_up.set("Set up", "primary")
        cards = [
            ", ".join(filter(None, [label, gpu.arch, gpu.driver and f"driver {gpu.driver}"]))
            for label, gpu in zip(findings.labels, findings.gpus, strict=True)
        ]
        lines = [findings.system, *(cards or ["No graphics card was found."])]
        lines += [f"{each.backend}: PyTorch {each.version}" for each in findings.environments]
        self._findings.set(words.plain("\n".join([*lines, *findings.notes])))
        problems = words.plain("\n".join(map(str, findings.problems)))
        self._problems.set(problems.replace("on the System page", "below") or None)

    def _save_report(self) -> None:
        if path := dialogs.ask_new_file(self, "Save a report", doctor.REPORT_NAME):
            host, advice = Host(), "It has no user names and no token. Read it before you post it."
            self.window.jobs.run(
                self,
                lambda _: doctor.write_report(host, doctor.examine(host), path, overwrite=True),
                lambda _: self.window.tell(f"Saved {path}.", advice),
                must_finish=True,
            )

    def _build_folders(self, body: Box) -> None:
        self._folders: list[tuple[str, Callable[[], Path], Text, Text]] = []
        for name, locate, other in (
            ("Runs", self.window.preferences.folder_for_runs, ("Change", self._move_runs)),
            ("Models", download.models_folder, None),
            ("Cache", cache_folder, ("Clear", self._clear_cache)),
            ("Undo history", journal.histories_folder, ("Delete", self._forget_changes)),
        ):
            row = Box(body)
            row.pack(fill="x", pady=look.xs)
            Button(row, "Open", partial(_show_folder, locate)).pack(side="right")
            if other:
                Button(row, *other, "quiet").pack(side="right", padx=look.xs)
            title, place = Text(row, name, fit="shorten"), hint(row, fit="shorten")
            title.pack(fill="x")
            place.pack(fill="x")
            self._folders.append((name, locate, title, place))

    def _measure(self) -> None:
        def show(sizes: list[int]) -> None:
            for (name, locate, title, place), size in zip(self._folders, sizes, strict=True):
                title.set(f"{name}: {words.size(size)}")
                place.set(words.place(locate()))

        folders = [locate for _, locate, _, _ in self._folders]
        self.window.jobs.run(self, lambda _: list(map(_bytes_in, folders)), show)

    def _move_runs(self) -> None:
        if folder := dialogs.ask_folder(self, "Choose the folder of runs"):
            self.window.preferences.runs_folder = folder
            self.window.remember()
            self.window.jobs.run(
                self, lambda _: history.add_runs_in(folder), partial(self._found_runs, folder)
            )
            self._measure()

    def _found_runs(self, folder: Path, runs: list[RunFolder]) -> None:
        found = f"Runs lists the {counted(len(runs), 'run')} in it. " if runs else ""
        self.window.tell(f"New runs go into {folder}.", f"{found}Others stay where they are.")

    def _clear_cache(self) -> None:
        what = "Your pictures, models and runs stay. The next run takes longer to begin."
        if dialogs.confirm(self, "Clear the cache?", what, "Clear the cache"):
            self.window.jobs.run(self, lambda _: cache.clear_cache(), lambda _: self._measure())

    def _forget_changes(self) -> None:
        what = "Your captions and masks stay as they are. Past changes cannot be undone then."
        if dialogs.confirm(self, "Delete the undo history?", what, "Delete it"):
            self.window.jobs.run(
                self, lambda _: journal.forget_changes(), lambda _: self._measure()
            )

    def _build_token(self, body: Box) -> None:
        about = (
            "Only gated models need one. Make a read token at huggingface.co/settings/tokens. "
            "It is kept for you alone, and never goes into a run, a preset or a report."
        )
        hint(body, about).pack(fill="x")
        row = _button_row(body)
        self._forget = Button(row, "Forget", self._forget_token, "quiet")
        self._keep = Button(row, "Keep", self._keep_token)
        self._keep.pack(side="right", padx=(look.s, 0))
        self._token = Field(row, "Paste your token", width=40, secret=True)
        self._token.pack(side="left", fill="x", expand=True)
        self._token.bind("<Return>", lambda _: self._keep_token())
        self._token_state = hint(body)
        self._token_state.pack(fill="x", pady=(look.px(6), 0))
        self._show_token()

    def _show_token(self) -> None:
        if token.stored_token():
            self._token_state.set("A token is stored.", look.colours.good)
            self._forget.pack(side="right", before=self._keep, padx=(look.xs, 0))
        else:
            self._token_state.set("No token is stored.", look.colours.muted)
            self._forget.pack_forget()

    def _keep_token(self) -> None:
        try:
            token.store_token(self._token.get())
        except ImpastoError as error:
            self._token_state.set(str(error), look.colours.bad)
            return
        self._token.show("")
        self._show_token()

    def _forget_token(self) -> None:
        why = "Gated models that are not downloaded yet will need it again."
        if dialogs.confirm(self, "Forget your token?", why, "Forget it"):
            token.forget_token()
            self._show_token()

    def _build_appearance(self, body: Box) -> None:
        preferences = self.window.preferences
        Tabs(body, _THEMES, preferences.theme, self._set_theme, others="plain").pack(anchor="w")
        percent = preferences.scale_percent
        title = f"Scale: {percent} %" if percent else "Scale: as the desktop"
        MenuButton(_button_row(body), title, self._scales).pack(side="left")

    def _scales(self) -> MenuItems:
        fitting = [percent for percent in _SCALES if percent <= 100 * self.window.largest_scale()]
        return [
            ("As the desktop", partial(self._set_scale, None)),
            *((f"{percent} %", partial(self._set_scale, percent)) for percent in fitting),
        ]

    def _set_theme(self, theme: Theme) -> None:
        self.window.preferences.theme = theme
        self.window.restyle()

    def _set_scale(self, percent: int | None) -> None:
        self.window.preferences.scale_percent = percent
        self.window.restyle()


def _button_row(body: Box) -> Box:
    row = Box(body)
    row.pack(fill="x", pady=(look.m, 0))
    return row


def _bytes_in(locate: Callable[[], Path]) -> int:
    return cache.cache_bytes() if locate is cache_folder else cache.folder_bytes(locate())


def _show_folder(locate: Callable[[], Path]) -> None:
    desktop.show_folder(locate())
