"""The main window: the sidebar, the current page, and the message bar."""

import contextlib
import locale
import sys
import tkinter as tk
from functools import partial

from impasto.gui import desktop
from impasto.gui.dropping import accept_drops
from impasto.gui.jobs import Job, jobs
from impasto.gui.messages import MessageBar
from impasto.gui.pages.data.page import DataPage
from impasto.gui.pages.runs.page import RunsPage
from impasto.gui.pages.setup import SetupPage
from impasto.gui.pages.system.page import SystemPage
from impasto.gui.pages.testbench.page import BenchPage
from impasto.gui.pages.train.page import TrainPage
from impasto.gui.placement import Placement
from impasto.gui.shell import Page, Shell
from impasto.gui.sidebar import Sidebar, training_task
from impasto.gui.state.preferences import Theme, load_preferences, save_preferences
from impasto.gui.style import look
from impasto.gui.toolkit import ctk, new_root
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Buttons, offer_clipboard
from impasto.gui.widgets.layout import Box, fill, on_key
from impasto.gui.widgets.scrolling import reveal, route_wheel
from impasto.gui.widgets.text import Tone
from impasto.runs import history
from impasto_resources import RESOURCES
from impasto_system.errors import ImpastoError

# In the order of the sidebar, and of the keys Ctrl+1 and so on.
PAGES: dict[str, type[Page]] = {
    "data": DataPage,
    "train": TrainPage,
    "runs": RunsPage,
    "test": BenchPage,
    "system": SystemPage,
    "setup": SetupPage,
}
_TICK_MS = 500
_ICONS = {name: page.icon for name, page in PAGES.items() if page.icon}
# At a scale of 100 %.
_ROOM_FOR_NAMES = 1180


class Window(Shell):
    def __init__(self) -> None:
        preferences, problem = load_preferences()
        desktop.claim_real_pixels()
        super().__init__(root := new_root(), preferences)
        # Tk formats numbers with a decimal point, but parses them according to the locale.
        locale.setlocale(locale.LC_NUMERIC, "C")
        jobs.serve(root, self.show_error)
        root.report_callback_exception = lambda _kind, error, _trace: self._report(error)
        root.protocol("WM_DELETE_WINDOW", self.close)
        root.title("Impasto")
        self._frame: Box | None = None
        self._placement = Placement(root)
        if preferences.welcomed and (page := self._placement.last_page) in _ICONS:
            self.page_name = page
        self._build()
        if sys.platform == "win32":
            root.iconbitmap(default=str(RESOURCES / "icon.ico"))
        else:
            root.iconphoto(True, str(look.logo(64)))
        self._bind_keys()
        accept_drops(self)
        if problem:
            self.tell(problem, tone="note")
        folder = preferences.folder_for_runs()
        jobs.run(root, lambda _: history.add_runs_in(folder, forgotten_too=False))
        self._tick()

    def show(self, name: str) -> None:
        if name != "setup" and not self.preferences.welcomed:
            self.preferences.welcomed = True
            self.remember()
        if name not in self._pages:
            self._pages[name] = PAGES[name](self._stage, self)
        for other in self._pages.keys() - {name}:
            self._pages[other].place_forget()
        self.page_name, page = name, self._pages[name]
        page.place(relwidth=1, relheight=1)
        page.focus_set()
        self._sidebar.mark(name)
        page.shown()

    def refresh_page(self) -> None:
        self._pages[self.page_name].shown()

    def restyle(self, theme: Theme, scale_percent: int | None) -> bool:
        if not all(page.may_close() for page in self._pages.values()):
            return False
        # A page that was rebuilt would not hear how its job ended.
        if any(job.owner is not self.root for job in jobs.to_wait_for()):
            self.tell("Impasto is at work.", "Change its appearance when that is done.", "note")
            return False
        self.preferences.theme, self.preferences.scale_percent = theme, scale_percent
        self.remember()
        self.root.after_idle(self._build)
        return True

    def tell(
        self, headline: str, more: str = "", tone: Tone = "good", buttons: Buttons | None = None
    ) -> None:
        self._messages.tell(headline, more, tone, buttons)

    def withdraw(self, headline: str) -> None:
        self._messages.withdraw(headline)

    def close(self) -> None:
        """Cancel any dialogs and close, unless the user chooses to keep unsaved work."""
        root = self.root
        if dialogs.Dialog.waiting:
            dialog = dialogs.Dialog.waiting[-1]
            dialog.cancel()
            if not dialog.winfo_exists():
                # The code that waits for the dialog must return before the window goes.
                root.after(0, self.close)
            return
        if not all(page.may_close() for page in self._pages.values()):
            return
        if unfinished := jobs.to_wait_for():
            self.tell("Impasto closes as soon as its work is done.", tone="note")
            self._close_after(unfinished)
            return
        self._saving.join()
        try:
            save_preferences(self.preferences)
        except ImpastoError as error:
            if not dialogs.confirm(root, "Your settings were not saved", error, "Close"):
                return
        self._placement.remember(self.page_name)
        for timer in root.tk.splitlist(root.tk.call("after", "info")):
            root.tk.call("after", "cancel", timer)
        root.destroy()

    def _close_after(self, awaited: list[Job]) -> None:
        """Close once these jobs have ended. If one failed, stay open and show its error."""
        if any(job.is_running for job in awaited):
            self.root.after(_TICK_MS, self._close_after, awaited)
        elif failure := next((job.failure for job in awaited if job.failure), None):
            self.show_error(failure)
        else:
            self.close()

    def _report(self, error: BaseException) -> None:
        with contextlib.suppress(tk.TclError):  # The window is gone; the error is in the log.
            self.show_error(error)

    def _build(self) -> None:
        root, theme, percent = self.root, self.preferences.theme, self.preferences.scale_percent
        is_light = desktop.prefers_light() if theme == "system" else theme == "light"
        scale = percent / 100 if percent else desktop.desktop_scale(root)
        scale = min(scale, desktop.largest_scale(root))
        is_new_scale = self._frame is None or scale != look.scale
        if self._frame is not None:
            self._frame.destroy()
        look.choose(is_light=is_light, scale=scale)
        ctk.set_appearance_mode("light" if is_light else "dark")
        ctk.CTk.configure(root, fg_color=look.colours.page)
        width = self._placement.apply() if is_new_scale else root.winfo_width()
        self._frame = fill(Box(root, look.colours.page))
        self._sidebar = Sidebar(self._frame, _ICONS, self.show)
        self._sidebar.pack(side="left", fill="y")
        self._sidebar.fit(is_narrow=width < look.px(_ROOM_FOR_NAMES))
        self._frame.bind(
            "<Configure>", lambda event: self._sidebar.fit(event.width < look.px(_ROOM_FOR_NAMES))
        )
        self._stage = fill(Box(self._frame), padx=look.xl, pady=look.px(20))
        self._messages = MessageBar(self._stage)
        self._pages: dict[str, Page] = {}
        self.show(self.page_name)

    def _bind_keys(self) -> None:
        root = self.root
        route_wheel(root)
        offer_clipboard(root)
        root.bind_all("<<TraverseIn>>", lambda event: reveal(event.widget), add=True)
        # On Linux it would otherwise move to the start of the line.
        root.event_delete("<<LineStart>>", "<Control-a>")
        root.event_add("<<SelectAll>>", "<Control-a>")
        for number, name in enumerate(_ICONS, start=1):
            on_key(root, f"<Control-Key-{number}>", partial(self.show, name))
        on_key(root, "<Control-q>", partial(root.after_idle, self.close))

    def _tick(self) -> None:
        self.root.after(_TICK_MS, self._tick)
        jobs.collect_garbage()
        if self.runs is not None and self.root.state() == "iconic":
            return
        self._read_runs()
        tasks = [
            page.current_task() for name, page in self._pages.items() if name != self.page_name
        ]
        tasks.append(training_task((self.runs or {}).values()))
        self._sidebar.show_task(next(filter(None, tasks), None))
        self._pages[self.page_name].tick()
