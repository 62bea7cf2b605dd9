"""The window: its pages, its messages, and what they all share."""

import contextlib
import locale
import sys
import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from impasto.gui import desktop
from impasto.gui.faults import explained
from impasto.gui.jobs import Job, Jobs
from impasto.gui.pages.base import Page
from impasto.gui.pages.data.page import DataPage
from impasto.gui.pages.runs.page import RunsPage
from impasto.gui.pages.setup import SetupPage
from impasto.gui.pages.system import SystemPage
from impasto.gui.pages.train.page import TrainPage
from impasto.gui.sidebar import PAGES, Sidebar
from impasto.gui.state.form import SettingsForm
from impasto.gui.state.preferences import load_preferences, save_preferences
from impasto.gui.style import look
from impasto.gui.toolkit import ctk
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Button, offer_clipboard
from impasto.gui.widgets.scrolling import reveal, route_wheel
from impasto.gui.widgets.text import Box, Notice, Tone
from impasto.machine.full_check import is_part_of_a_check
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.summary import RunSummary, summarise_runs
from impasto_resources import RESOURCES
from impasto_system.errors import ImpastoError, Refused

# At a scale of 100 %. Every control can be reached in the smallest size.
SMALLEST, _USUAL, _ROOM_FOR_NAMES = (900, 500), (1366, 860), 1180
_PAGES: dict[str, type[Page]] = {
    "setup": SetupPage,
    "data": DataPage,
    "train": TrainPage,
    "runs": RunsPage,
    "system": SystemPage,
}
_TICK_MS, _SAVE_AFTER_MS, _GOOD_NEWS_MS = 500, 1000, 8000


class Window(ctk.CTk):  # type: ignore[misc]
    def __init__(self) -> None:
        self.preferences, problem = load_preferences()
        _stop_customtkinter_polling()
        desktop.claim_real_pixels()
        super().__init__(className="impasto")
        # Tk writes its numbers with a point, and then reads them by the locale.
        locale.setlocale(locale.LC_NUMERIC, "C")
        self.jobs = Jobs(self, self.complain)
        self.glances: list[RunSummary] | None = None
        self.chosen_run: RunFolder | None = None
        self.page_name = "data" if self.preferences.welcomed else "setup"
        self._watching: Job | None = None
        self._writing: Job | None = None
        self._saving: str | None = None
        self._last_complaint = ""
        self._frame: Box | None = None
        self._notice: Notice | None = None
        self.title("Impasto")
        self._build()
        self._set_icon()
        self._bind_keys()
        self.protocol("WM_DELETE_WINDOW", self.close)
        if problem:
            self.tell(problem, tone="note")
        folder = self.preferences.folder_for_runs()
        self.jobs.run(
            self, lambda _: history.add_runs_in(folder, forgotten_too=False), lambda _: None
        )
        self._tick()

    @property
    def draft(self) -> SettingsForm:
        return self.preferences.draft

    def show(self, name: str) -> None:
        if name != "setup" and not self.preferences.welcomed:
            self.preferences.welcomed = True
            self.remember()
        if name not in self._pages:
            self._pages[name] = _PAGES[name](self._stage, self)
        for other, page in self._pages.items():
            if other != name:
                page.place_forget()
        self.page_name, page = name, self._pages[name]
        page.place(relwidth=1, relheight=1)
        page.focus_set()
        self._sidebar.mark(name)
        page.shown()

    def show_run(self, run: RunFolder) -> None:
        self.chosen_run = run
        self.show("runs")

    def open_runs(self) -> None:
        """Ask for a run's folder, or a folder of runs, and list what is there."""

        def found(runs: list[RunFolder]) -> None:
            if not runs:
                raise Refused(f"There is no run in {folder}.", "Choose a run, or a folder of runs.")
            self.show_run(runs[0])

        if folder := dialogs.ask_folder(self, "Choose a run, or a folder of runs"):
            self.jobs.run(self, lambda _: history.add_runs_in(folder), found)

    def forget_run(self, run: RunFolder) -> None:
        history.forget(run)
        if self._watching:
            self._watching.cancel()
        self.glances = [seen for seen in self.glances or [] if seen.run != run]
        self.chosen_run = None

    def take_draft(self, draft: SettingsForm) -> None:
        """Put other settings on the Train page, with a way back."""
        before = self.draft

        def use(chosen: SettingsForm) -> None:
            self.preferences.draft = chosen
            self.show("train")

        use(draft)
        self.tell("The settings were replaced.", tone="note", action=("Undo", lambda: use(before)))

    def add_folder(self, regularisation: bool = False) -> None:
        last = Path(self.draft.folders[-1].path).parent if self.draft.folders else None
        title = f"Choose a folder of {'regularisation ' * regularisation}pictures"
        if folder := dialogs.ask_folder(self, title, last):
            self.draft.add_folder(folder, regularisation)
            self.draft_changed()

    def draft_changed(self) -> None:
        self.remember()
        self.refresh_page()

    def refresh_page(self) -> None:
        self._pages[self.page_name].shown()

    def remember(self) -> None:
        """The preferences have changed."""
        self._saving = self._saving or self.after(_SAVE_AFTER_MS, self._save)

    def tell(
        self,
        headline: str,
        more: str = "",
        tone: Tone = "good",
        action: tuple[str, Callable[[], Any]] | None = None,
    ) -> None:
        """At the foot of the window. Only good news without a button leaves by itself."""
        self._dismiss(self._notice)
        self._notice = notice = Notice(self._main, tone, headline, more)
        notice.pack(side="bottom", fill="x", before=self._stage, padx=look.xl, pady=(0, look.l))
        Button(notice.actions, "", partial(self._dismiss, notice), "quiet", "close").pack(
            side="right"
        )
        if action:
            act = partial(self._take_up, notice, action[1])
            Button(notice.actions, action[0], act).pack(side="right", padx=look.s)
        if tone == "good" and not action:
            self.after(_GOOD_NEWS_MS, self._dismiss, notice)

    def complain(self, error: BaseException) -> None:
        known = explained(error)
        if self._notice is None or str(known) != self._last_complaint:
            self.tell(known.cause, known.remedy, "bad")
            self._last_complaint = str(known)

    def report_callback_exception(self, _: object, error: BaseException, __: object) -> None:
        with contextlib.suppress(tk.TclError):  # The window is gone, and the log has it.
            self.complain(error)

    def largest_scale(self) -> float:
        width, height = self.winfo_screenwidth(), self.winfo_screenheight()
        return float(max(1, min(width / SMALLEST[0], height / SMALLEST[1])))

    def restyle(self) -> None:
        """The theme or the scale was changed."""
        self.remember()
        if all(page.may_close() for page in self._pages.values()):
            self.after_idle(self._build)

    def close(self) -> None:
        is_asking = self.tk.call("grab", "current")
        if is_asking or not all(page.may_close() for page in self._pages.values()):
            return
        if unfinished := self.jobs.to_wait_for():
            self.tell("Impasto closes as soon as its work is done.", tone="note")
            self._close_after(unfinished)
            return
        if self._writing:
            self._writing.thread.join()
        try:
            save_preferences(self.preferences)
        except ImpastoError as error:
            if not dialogs.confirm(self, "Your settings were not saved", str(error), "Close"):
                return
        for timer in self.tk.splitlist(self.tk.call("after", "info")):
            self.tk.call("after", "cancel", timer)
        self.destroy()

    def _close_after(self, jobs: list[Job]) -> None:
        """After a failure the window stays, to say so."""
        if any(job.is_going for job in jobs):
            self.after(_TICK_MS, self._close_after, jobs)
        elif failure := next((job.failure for job in jobs if job.failure), None):
            self.complain(failure)
        else:
            self.close()

    def _dismiss(self, notice: Notice | None) -> None:
        if notice is not None and notice is self._notice:
            self._notice, self._last_complaint = None, ""
            notice.destroy()

    def _take_up(self, notice: Notice, action: Callable[[], Any]) -> None:
        self._dismiss(notice)
        action()

    def _build(self) -> None:
        theme, percent = self.preferences.theme, self.preferences.scale_percent
        is_light = desktop.prefers_light() if theme == "system" else theme == "light"
        scale = min(percent / 100 if percent else desktop.desktop_scale(self), self.largest_scale())
        is_new_scale = self._frame is None or scale != look.scale
        if self._frame is not None:
            self._frame.destroy()
        look.choose(is_light=is_light, scale=scale)
        ctk.set_appearance_mode("light" if is_light else "dark")
        self.configure(fg_color=look.colours.page)
        width = self._take_usual_size() if is_new_scale else self.winfo_width()
        self._frame = Box(self, look.colours.page)
        self._frame.pack(fill="both", expand=True)
        self._sidebar = Sidebar(self._frame, self.show, width < look.px(_ROOM_FOR_NAMES))
        self._sidebar.pack(side="left", fill="y")
        self._main = Box(self._frame)
        self._main.pack(side="right", fill="both", expand=True)
        self._stage = Box(self._main)
        self._stage.pack(fill="both", expand=True, padx=look.xl, pady=look.px(20))
        self._frame.bind("<Configure>", lambda event: self._fit_sidebar(event.width))
        self._pages: dict[str, Page] = {}
        self._notice = None
        self.show(self.page_name)

    def _take_usual_size(self) -> int:
        screen = self.winfo_screenwidth(), self.winfo_screenheight()
        smallest = [min(side, look.px(n)) for side, n in zip(screen, SMALLEST, strict=True)]
        width = min(look.px(_USUAL[0]), screen[0])
        # The title bar and the task bar need room too.
        height = max(smallest[1], min(look.px(_USUAL[1]), screen[1] - look.px(72)))
        self.minsize(*smallest)
        self.geometry(f"{width}x{height}")
        return int(width)

    def _fit_sidebar(self, width: int) -> None:
        is_narrow = width < look.px(_ROOM_FOR_NAMES)
        if self._frame is not None and is_narrow != self._sidebar.is_narrow:
            self._sidebar.destroy()
            self._sidebar = Sidebar(self._frame, self.show, is_narrow)
            self._sidebar.pack(side="left", fill="y", before=self._main)
            self._sidebar.mark(self.page_name)

    def _set_icon(self) -> None:
        if sys.platform == "win32":
            self.iconbitmap(default=str(RESOURCES / "icon.ico"))
        else:
            self.iconphoto(True, look.logo(64))

    def _bind_keys(self) -> None:
        route_wheel(self)
        offer_clipboard(self)
        self.bind_all("<<TraverseIn>>", self._reveal_focus, add=True)
        # On Linux it would otherwise move to the start of the line.
        self.event_delete("<<LineStart>>", "<Control-a>")
        self.event_add("<<SelectAll>>", "<Control-a>")
        for number, name in enumerate(PAGES, start=1):
            self.bind(f"<Control-Key-{number}>", lambda _, name=name: self.show(name))
        self.bind("<Control-q>", lambda _: self.after_idle(self.close))

    def _reveal_focus(self, event: "tk.Event[Any]") -> None:
        if isinstance(event.widget, tk.Misc):
            reveal(event.widget)

    def _save(self) -> None:
        self._saving = None
        copy = self.preferences.model_copy(deep=True)
        if self._writing and self._writing.is_going:
            self.remember()
        else:
            self._writing = self.jobs.run(self, lambda _: save_preferences(copy), lambda _: None)

    def _tick(self) -> None:
        self.after(_TICK_MS, self._tick)
        self.jobs.collect_garbage()
        if self.glances is not None and self.state() == "iconic":
            return
        if not (self._watching and self._watching.is_going):
            self._watching = self.jobs.run(self, lambda _: summarise_runs(), self._saw_runs)
        self._pages[self.page_name].tick()

    def _saw_runs(self, glances: list[RunSummary]) -> None:
        glances = [seen for seen in glances if not is_part_of_a_check(seen.run)]
        before, self.glances = self.glances, glances
        behind = (page for name, page in self._pages.items() if name != self.page_name)
        self._sidebar.show_activity(
            glances, next(filter(None, (p.going_on() for p in behind)), None)
        )
        if before is None and self.page_name == "data" and any(g.is_active for g in glances):
            self.show("runs")
        if self.chosen_run in {seen.run for seen in before or ()} - {seen.run for seen in glances}:
            self.chosen_run = None
        were_active = {seen.run for seen in before or () if seen.is_active}
        for seen in glances:
            is_in_view = self.page_name == "runs" and seen.run == self.chosen_run
            if seen.run in were_active and not is_in_view:
                self._announce(seen)

    def _announce(self, seen: RunSummary) -> None:
        name, action = seen.run.path.name, ("Show", lambda: self.show_run(seen.run))
        if seen.status == "finished":
            self.tell(f"{name} has finished.", tone="note", action=action)
        elif seen.status == "failed":
            self.tell(f"{name} has failed.", tone="bad", action=action)


def _stop_customtkinter_polling() -> None:
    """On Linux it starts a process 30 times a second to ask for the desktop's theme."""
    ctk.deactivate_automatic_dpi_awareness()
    ctk.set_appearance_mode("dark")
    ctk.AppearanceModeTracker.update_loop_running = True
    ctk.ScalingTracker.update_loop_running = True
