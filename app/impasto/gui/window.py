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
from impasto.gui.pages import projects
from impasto.gui.pages.data.page import DataPage
from impasto.gui.pages.runs.page import RunsPage
from impasto.gui.pages.setup import SetupPage
from impasto.gui.pages.system.page import SystemPage
from impasto.gui.pages.testbench.page import BenchPage
from impasto.gui.pages.tools.page import ToolsPage
from impasto.gui.pages.train.page import TrainPage
from impasto.gui.placement import Placement
from impasto.gui.shell import Page, Shell
from impasto.gui.sidebar import Sidebar, training_task
from impasto.gui.state.preferences import Theme
from impasto.gui.state.workspace import Workspace
from impasto.gui.style import look
from impasto.gui.toolkit import ctk, new_root
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Buttons, offer_clipboard
from impasto.gui.widgets.layout import Box, fill, on_key
from impasto.gui.widgets.scrolling import reveal, route_wheel
from impasto.gui.widgets.text import Tone
from impasto.projects.project import Project
from impasto.runs import history
from impasto_resources import RESOURCES
from impasto_system.errors import ImpastoError
from impasto_system.text import valid_unicode

# In the order of the sidebar, and of the keys Ctrl+1 and so on.
PAGES: dict[str, type[Page]] = {
    "data": DataPage,
    "train": TrainPage,
    "runs": RunsPage,
    "test": BenchPage,
    "tools": ToolsPage,
    "system": SystemPage,
    "setup": SetupPage,
}
_TICK_MS = 500
_ICONS = {name: page.icon for name, page in PAGES.items() if page.icon}
_ABOUT_SECOND = (
    "So that the two do not overwrite each other, this one saves neither the default project "
    "nor the appearance. A project that you make or open here is saved."
)
# At a scale of 100 %.
_ROOM_FOR_NAMES = 1180


class Window(Shell):
    def __init__(self) -> None:
        workspace = Workspace()
        preferences = workspace.preferences
        desktop.claim_real_pixels()
        super().__init__(root := new_root(), workspace)
        # Tk formats numbers with a decimal point, but parses them according to the locale.
        locale.setlocale(locale.LC_NUMERIC, "C")
        jobs.serve(root, self.show_error)
        root.report_callback_exception = lambda _kind, error, _trace: self._report(error)
        root.protocol("WM_DELETE_WINDOW", self.close)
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
        self._greet()
        folder, project = preferences.folder_for_runs(), self.project
        jobs.run(root, lambda _: history.add_runs_in(folder, forgotten_too=False))
        if project:
            jobs.run(root, lambda _: project.remember())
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
        if not self._pages_may_close():
            return False
        # A page that was rebuilt would not hear how its job ended.
        if any(job.owner is not self.root for job in jobs.to_wait_for()):
            self.tell("Impasto is at work.", "Change its appearance when that is done.", "note")
            return False
        self.preferences.theme, self.preferences.scale_percent = theme, scale_percent
        self.remember()
        self.root.after_idle(self._rebuild)
        return True

    def open_project(
        self, project: Project | None, instead_of: Project | None = None, page: str = ""
    ) -> None:
        def look_at(_: object) -> None:
            if project:
                project.read()
                project.remember()
            if instead_of and instead_of != project:
                instead_of.forget()

        def change(_: object) -> None:
            # A dialog would go on to change the wrong project.
            if dialogs.Dialog.waiting:
                self.root.after(_TICK_MS, change, None)
            elif project == self.project:
                self._greet()
                self.remember()
            else:
                self._change_project(project, bool(instead_of and instead_of == self.project), page)

        jobs.run(
            self.root, look_at, change, failed=partial(projects.explain_failure, self, project)
        )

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
        if not self._pages_may_close():
            return
        if unfinished := jobs.to_wait_for():
            self.tell("Impasto closes as soon as its work is done.", tone="note")
            self._close_after(unfinished)
            return
        if not self._save_now("Close"):
            return
        if not self.workspace.is_second:
            self._placement.remember(self.page_name)
        for timer in root.tk.splitlist(root.tk.call("after", "info")):
            root.tk.call("after", "cancel", timer)
        root.destroy()

    def _change_project(self, project: Project | None, has_moved: bool, page: str) -> None:
        if not self._pages_may_close():
            return
        if jobs.to_wait_for():
            self.tell("Impasto is at work.", "Change the project when that is done.", "note")
            return
        if project and has_moved:
            self._saving.join()
            self.workspace.follow(project)
        elif self._save_now("Go on"):
            self.workspace.open(project)
        else:
            return
        jobs.cancel_optional()
        self.all_runs, self.chosen_run, self.shows_all_runs = None, None, False
        self.page_name = page or self.page_name
        self._build()
        self._greet()
        self.remember()
        self._read_runs()

    def _greet(self) -> None:
        """Say what the user must know about the window and the project that have just opened."""
        workspace = self.workspace
        if workspace.is_second and not self.project:
            self.tell("Impasto is open in another window.", _ABOUT_SECOND, "note")
        elif workspace.problem:
            self.tell(workspace.problem, tone="note")
        elif workspace.failure:
            projects.explain_failure(self, *workspace.failure)
        else:
            projects.offer_to_locate_pictures(self)
        workspace.problem = workspace.failure = None

    def _pages_may_close(self) -> bool:
        return all(page.may_close() for page in self._pages.values())

    def _save_now(self, verb: str) -> bool:
        """Save, or else ask whether to go on without."""
        self._saving.join()
        try:
            self.workspace.saver()()
        except ImpastoError as error:
            return dialogs.confirm(self.root, "Your settings were not saved", error, verb)
        return True

    def _not_saved(self, error: ImpastoError) -> None:
        projects.explain_failure(self, self.project, error)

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

    def _rebuild(self) -> None:
        """Build the window anew. Hidden pages go one by one first: all at once would freeze it."""
        if hidden := self._pages.keys() - {self.page_name}:
            self._pages.pop(hidden.pop()).destroy()
            self.root.after(1, self._rebuild)
        else:
            self._build()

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
        name, is_second = self.workspace.name, self.workspace.is_second
        title = f"{valid_unicode(name)} - Impasto" if self.project else "Impasto"
        root.title(f"{title} (second window)" if is_second else title)
        menu = partial(projects.project_menu, self)
        self._sidebar = Sidebar(self._frame, _ICONS, self.show, name, menu)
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
        for key, ask in (("n", projects.ask_for_new), ("o", projects.ask_to_open)):
            on_key(root, f"<Control-{key}>", partial(ask, self))
        # In a text box, Ctrl+O would also break the line.
        root.unbind_class("Text", "<Control-o>")
        # This one works in dialogs too, which `close` cancels.
        root.bind_all("<Control-q>", lambda _: root.after_idle(self.close))

    def _tick(self) -> None:
        self.root.after(_TICK_MS, self._tick)
        jobs.collect_garbage()
        if self.all_runs is not None and self.root.state() == "iconic":
            return
        self._read_runs()
        tasks = [
            page.current_task() for name, page in self._pages.items() if name != self.page_name
        ]
        tasks.append(training_task((self.all_runs or {}).values(), self.title_of))
        self._sidebar.show_task(next(filter(None, tasks), None))
        page = self._pages[self.page_name]
        self._messages.stay_above(page.footer())
        page.tick()
