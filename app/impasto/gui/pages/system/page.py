"""The System page."""

import tkinter as tk
from functools import partial

from impasto import __version__
from impasto.gui import desktop
from impasto.gui.jobs import SingleJob, Timer
from impasto.gui.pages.system.health import Health
from impasto.gui.pages.system.storage import Storage
from impasto.gui.shell import Page, Task
from impasto.gui.state.preferences import Theme
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import confirm
from impasto.gui.widgets.layout import (
    Box,
    at_left,
    at_right,
    fill,
    in_grid,
    on_key,
    show_if,
    stack,
    stretch,
)
from impasto.gui.widgets.menus import Item
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Header, Text, footnote, hint
from impasto.models.hub import token
from impasto_backends.monitor import Monitor, Snapshot
from impasto_system.errors import ImpastoError

_THEMES: dict[Theme, str] = {"system": "As the desktop", "dark": "Dark", "light": "Light"}
_SCALES = (100, 125, 150, 175, 200, 250, 300)
_TICKS_PER_READING, _GAUGES_IN_A_ROW = 3, 4
_DRAWN_AFTER_MS = 250
_ABOUT_TOKEN = (
    "Only gated models need one. Make a read token at huggingface.co/settings/tokens. "
    "It is kept for you alone, and never goes into a run, a preset or a report."
)


class SystemPage(Page):
    icon = "system"

    def build(self) -> None:
        Header(self, "System", f"Impasto {__version__}")
        body = fill(ScrollArea(self)).body
        self._gauges, columns = stack(Gauges(body)), stack(Box(body))
        columns.share_width(1, 1)
        left = in_grid(Box(columns), 0, 0, "new", padx=(0, look.px(6)))
        right = in_grid(Box(columns), 0, 1, "new", padx=(look.px(6), 0))
        self._health = stack(Health(left, self.shell), below=look.m)
        self._storage = stack(Storage(right, self.shell), below=look.m)
        preferences = self.shell.preferences
        appearance = stack(Card(left, "Appearance"), below=look.m).body
        self._themes: Tabs[Theme] = at_left(
            Tabs(appearance, _THEMES, preferences.theme, self._set_theme, "plain")
        )
        percent = preferences.scale_percent
        title = f"Scale: {percent} %" if percent else "Scale: as the desktop"
        at_right(MenuButton(appearance, title, self._scales))
        stack(TokenCard(left))
        self._looking = Timer(self, self._look)

    def shown(self) -> None:
        # The page is drawn first, or each call into Tk would have to win the GIL from five threads.
        self._looking.restart(_DRAWN_AFTER_MS)

    def tick(self) -> None:
        self._gauges.tick()

    def current_task(self) -> Task | None:
        return self._health.task or self._storage.task

    def may_close(self) -> bool:
        return self._health.may_close() and self._storage.may_close()

    def _look(self) -> None:
        self._health.examine()
        self._storage.measure()

    def _scales(self) -> MenuItems:
        fitting = [percent for percent in _SCALES if percent <= 100 * desktop.largest_scale(self)]
        titles = {None: "As the desktop"} | {percent: f"{percent} %" for percent in fitting}
        now = self.shell.preferences.scale_percent
        return [
            Item(t, partial(self._set_scale, p), is_checked=p == now) for p, t in titles.items()
        ]

    def _set_theme(self, theme: Theme) -> None:
        preferences = self.shell.preferences
        if not self.shell.restyle(theme, preferences.scale_percent):
            self._themes.mark(preferences.theme)

    def _set_scale(self, percent: int | None) -> None:
        self.shell.restyle(self.shell.preferences.theme, percent)


class TokenCard(Card):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent, "Hugging Face token")
        stack(hint(self.body, _ABOUT_TOKEN))
        row = stack(Box(self.body), look.m)
        self._forget_button = at_right(Button(row, "Forget", self._forget, "quiet"), look.xs)
        at_right(Button(row, "Save", self._keep), look.s)
        self._field = stretch(Field(row, "Paste your token", width=40, secret=True))
        on_key(self._field, "<Return>", self._keep)
        self._status = footnote(self.body)
        self._show()

    def _show(self) -> None:
        show_if(self._forget_button, is_stored := bool(token.stored_token()))
        if is_stored:
            self._status.set("A token is stored.", look.colours.good)
        else:
            self._status.set("No token is stored.")

    def _keep(self) -> None:
        try:
            token.store_token(self._field.get())
        except ImpastoError as error:
            self._status.set(error, look.colours.bad)
            return
        self._field.show("")
        self._show()

    def _forget(self) -> None:
        why = "Gated models that are not downloaded yet will need it again."
        if confirm(self, "Forget your token?", why, "Forget it"):
            token.forget_token()
            self._show()


class Gauge(Card):
    def __init__(self, parent: tk.Misc, title: str) -> None:
        super().__init__(parent)
        stack(hint(self.body, title, fit="shorten"))
        self._value = stack(Text(self.body, " ", "figure", fit="shorten"), look.xs, look.s)
        self._bar = stack(Bar(self.body))

    def show_load(self, percent: float | None, degrees: float | None = None) -> None:
        heat = "" if degrees is None else f" at {degrees:.0f} °C"
        self._value.set("unknown" if percent is None else f"{percent:.0f} %{heat}")
        self._bar.show(percent, 100)

    def show_memory(self, used_mib: int | None, total_mib: int | None) -> None:
        known = f"{(used_mib or 0) / 1024:.1f} of {(total_mib or 0) / 1024:.0f} GiB"
        self._value.set("unknown" if used_mib is None or not total_mib else known)
        self._bar.show(used_mib, total_mib)


class Gauges(Box):
    """The load and the memory of the CPU and of each GPU."""

    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent)
        self._cpu, self._ram = self._add("CPU"), self._add("RAM")
        self._gpus: list[tuple[Gauge, Gauge]] = []
        self._ticks, self._reading = 0, SingleJob(self)
        self._monitor: Monitor | None = None
        self._reading.run(lambda _: Monitor(), self._found_gpus)

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % _TICKS_PER_READING == 0:
            self._read()

    def _add(self, title: str) -> Gauge:
        row, place = divmod(len(self.children), _GAUGES_IN_A_ROW)
        # Every other column is a gap, so that the gauges are of one width.
        self.columnconfigure(2 * place, weight=1, uniform="gauge")
        if place:
            self.columnconfigure(2 * place - 1, minsize=look.m)
        return in_grid(Gauge(self, title), row, 2 * place, pady=(0, look.m))

    def _found_gpus(self, monitor: Monitor) -> None:
        self._monitor = monitor
        labels = (gpu.label for gpu in monitor.gpus)
        self._gpus = [(self._add(f"Load: {each}"), self._add(f"VRAM: {each}")) for each in labels]
        self._read()

    def _read(self) -> None:
        if (monitor := self._monitor) and not self._reading.is_running:
            self._reading.run(lambda _: monitor.read(), self._show)

    def _show(self, live: Snapshot) -> None:
        if live.cpu_percent is not None:
            self._cpu.show_load(live.cpu_percent)
        self._ram.show_memory(live.ram_used_mib, live.ram_total_mib)
        for reading, (load, vram) in zip(live.gpus, self._gpus, strict=True):
            load.show_load(reading.load_percent, reading.temperature_c)
            vram.show_memory(reading.memory_used_mib, reading.memory_total_mib)
