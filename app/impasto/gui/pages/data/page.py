"""The Data page."""

from functools import partial
from pathlib import Path

from impasto.dataset.editing import CaptionChanged, save_caption, tidy
from impasto.dataset.gallery import Entry, Filter, Gallery, Request, read_gallery
from impasto.dataset.notices import counted
from impasto.gui import desktop, words
from impasto.gui.apart import call_apart
from impasto.gui.jobs import Job
from impasto.gui.pages.base import Header, Page
from impasto.gui.pages.data.grid import PictureGrid
from impasto.gui.pages.data.histogram import Histogram
from impasto.gui.pages.data.inspector import Inspector
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import Dialog, confirm
from impasto.gui.widgets.text import Box, Card, EmptyState, hint
from impasto.settings.draft import DraftFolder
from impasto_common.errors import ImpastoError
from impasto_common.progress import Reporter

_SEARCH_AFTER_MS = 150
_FILTERS: dict[Filter, str] = {"all": "All", "uncaptioned": "No caption", "skipped": "Skipped"}
_NONE_LEFT: dict[Filter, str] = {
    "all": "There are no pictures here.\nImpasto reads JPEG, PNG, WebP, HEIC, AVIF and more.",
    "uncaptioned": "Every picture has a caption.",
    "skipped": "Nothing was skipped.",
}


class DataPage(Page):
    def build(self) -> None:
        self._header = Header(self, "Data")
        self._gallery = Gallery()
        self._request: Request | None = None
        self._reading: Job | None = None
        # What was typed and is not in its file yet, with the entry as it was when typing began.
        self._unsaved: dict[Path, tuple[Entry, str]] = {}
        self._in_editor: Entry | None = None
        self._browser: Box | None = None
        self._empty = EmptyState(
            self,
            "data",
            "Begin with your pictures",
            "Choose a folder of the person, style or object that you want to teach. "
            "Twenty good pictures are enough. Impasto never changes them.",
        )
        Button(self._empty.actions, "Choose a folder", self.window.add_folder, "primary").pack()

    def shown(self) -> None:
        if not self.window.draft.folders:
            if self._browser is not None:
                self._browser.pack_forget()
            self._header.actions.pack_forget()
            self._header.line.set("")
            if self._reading:
                self._reading.cancel()
            self._request = None
            self._empty.pack(fill="both", expand=True)
            return
        self._empty.pack_forget()
        self._header.actions.pack(side="right", before=self._header.line, padx=(look.l, 0))
        self._browser = self._browser or self._build_browser()
        self._browser.pack(fill="both", expand=True)
        if Request.of(self.window.draft) != self._request:
            self._read()

    def may_close(self) -> bool:
        self._save_all()
        return not self._unsaved or confirm(
            self,
            f"{counted(len(self._unsaved), 'caption')} could not be saved",
            "If you go on, what you typed there is lost.",
            "Discard",
        )

    def _build_browser(self) -> Box:
        actions, browser = self._header.actions, Box(self)
        MenuButton(actions, "Folders", self._folder_menu).pack(side="left", padx=look.s)
        Button(actions, "Next: Train", lambda: self.window.show("train"), "primary").pack()
        browser.columnconfigure(0, weight=5, uniform="part")
        browser.columnconfigure(1, weight=3, uniform="part")
        browser.rowconfigure(1, weight=1)
        tools = Box(browser)
        tools.grid(row=0, column=0, sticky="ew", padx=(0, look.l), pady=(0, look.m))
        self._filter: Tabs[Filter] = Tabs(tools, _FILTERS, "all", lambda _: self._apply_filter())
        self._filter.pack(side="left")
        self._search = Field(tools, "Search names and captions", self._search_soon, 40)
        self._search.pack(side="left", fill="x", expand=True, padx=(look.s, 0))
        self._grid = PictureGrid(browser, self.window.jobs, self._selected)
        self._grid.grid(row=1, column=0, sticky="nsew", padx=(0, look.xs))
        sizes = Card(browser, pad=look.m)
        sizes.grid(row=2, column=0, sticky="ew", padx=(0, look.l), pady=(look.m, 0))
        self._sizes_title = hint(sizes.body, fit="shorten")
        self._sizes_title.pack(fill="x")
        self._histogram = Histogram(sizes.body)
        self._histogram.pack(fill="x", pady=(look.xs, 0))
        self._inspector = Inspector(browser, self.window.jobs, self._edited, self._share)
        self._inspector.grid(row=0, column=1, rowspan=3, sticky="nsew")
        editor = self._inspector.caption.text
        self._grid.canvas.bind("<Return>", lambda _: editor.focus_set())
        editor.bind("<Escape>", lambda _: self._grid.canvas.focus_set())
        editor.bind("<Return>", self._save_and_go_on)
        editor.bind("<Shift-Return>", lambda _: None)
        for event in ("<FocusOut>", "<Control-s>"):
            editor.bind(event, lambda _: self._save_current(), add=True)
        return browser

    def _folder_menu(self) -> MenuItems:
        menu: MenuItems = [("Add a folder…", self.window.add_folder), ("Read again", self._read)]
        for folder in self.window.draft.folders:
            path = Path(folder.path)
            show = (f"Show {path.name} in the file manager", partial(desktop.show_folder, path))
            leave_out = (f"Stop using {path.name}", partial(self._leave_out, folder))
            menu = [*menu, None, show, leave_out]
        return menu

    def _leave_out(self, folder: DraftFolder) -> None:
        self.window.draft.folders.remove(folder)
        self.window.remember()
        self.shown()

    def _read(self) -> None:
        self._save_all()
        if self._reading:
            self._reading.cancel()
        self._request = request = Request.of(self.window.draft)
        # Nothing can be edited meanwhile, or the new list would come with the old caption.
        self._gallery = Gallery()
        self._grid.show(self._gallery, [], "Reading your pictures…")
        self._reading = self.window.jobs.run(
            self,
            partial(call_apart, read_gallery, (request,)),
            self._arrived,
            failed=lambda error: self._arrived(Gallery(notices=[str(error)])),
            progress=self._show_progress,
        )

    def _show_progress(self, stage: str, done: int, total: int | None) -> None:
        self._header.line.set(f"{stage}: {done:,}" + (f" of {total:,}" if total else ""))

    def _arrived(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._histogram.show(gallery.buckets)
        self._sizes_title.set(f"Pictures by training size, at {gallery.resolution} px")
        self._count()
        self._apply_filter()
        if gallery.notices:
            self.window.tell("Not everything could be read.", " ".join(gallery.notices), "bad")
        if self.winfo_ismapped() and str(self.tk.call("focus")) in (str(self), "."):
            self._grid.canvas.focus_set()

    def _count(self) -> None:
        counts = {kind: len(self._gallery.matching(kind)) for kind in _FILTERS}
        for kind, title in _FILTERS.items():
            self._filter.buttons[kind].set(f"{title}  {counts[kind]:,}")
        names = ", ".join(Path(folder.path).name for folder in self.window.draft.folders)
        usable = counts["all"] - counts["skipped"]
        self._header.line.set(f"{counted(usable, 'picture')} in {words.showable(names)}")

    def _search_soon(self, text: str) -> None:
        def search() -> None:
            if self.winfo_exists() and self._search.get() == text:
                self._apply_filter()

        self.window.after(_SEARCH_AFTER_MS, search)

    def _apply_filter(self) -> None:
        if self._reading and self._reading.is_going:
            return
        kind, search = self._filter.chosen, self._search.get()
        while_empty = "Nothing matches your search." if search.strip() else _NONE_LEFT[kind]
        self._grid.show(self._gallery, self._gallery.matching(kind, search), while_empty)

    def _current(self) -> Entry | None:
        return None if self._grid.current is None else self._gallery.entries[self._grid.current]

    def _selected(self) -> None:
        self._save_all()
        self._in_editor = entry = self._current()
        if entry is None:
            self._inspector.show(None, None, "")
        else:
            framing = self._gallery.framings.get(entry.size) if entry.size else None
            _, text = self._unsaved.get(entry.caption_file, (entry, entry.caption))
            self._inspector.show(entry, None if entry.problem else framing, text)
        self._inspector.offer_to_share(len(self._to_share_with()))

    def _edited(self, text: str) -> None:
        if entry := self._in_editor:
            before, _ = self._unsaved.get(entry.caption_file, (entry, ""))
            self._unsaved[entry.caption_file] = before, text
            self._inspector.say("Enter saves. Shift+Enter begins a new line.")

    def _save_and_go_on(self, _: object) -> str:
        if self._save_current():
            self._grid.move_by(1)
        return "break"

    def _save_current(self) -> bool:
        self._inspector.caption.flush()
        had_changes = bool(self._unsaved)
        self._save_all()
        entry = self._current()
        if entry and entry.caption_file in self._unsaved:
            self._inspector.say("Not saved. Your text is kept here.", look.colours.bad)
            return False
        if had_changes:
            self._inspector.say("Saved.", look.colours.good)
        return True

    def _save_all(self) -> None:
        if self._browser is not None:
            self._inspector.caption.flush()
        # Taken out first: a question below takes the focus, which asks for a save again.
        waiting, self._unsaved = self._unsaved, {}
        for file, (entry, text) in waiting.items():
            try:
                kept = self._save(entry, tidy(text))
            except ImpastoError as error:
                kept = None
                self.window.complain(error)
            if kept is None:
                self._unsaved[file] = entry, text
            elif kept != entry.caption:
                self._gallery.note_caption(entry, kept)
                self._count()
                self._grid.redraw()
                if self._in_editor and self._in_editor.caption_file == file:
                    self._in_editor = self._in_editor._replace(caption=kept, caption_name=file.name)
                    if kept != tidy(text):
                        self._inspector.caption.show(kept)

    def _save(self, entry: Entry, text: str) -> str | None:
        """The caption that the picture now has, or None if the user has not decided."""
        if text == entry.caption:
            return text
        try:
            save_caption(entry.caption_file, text, was=entry.written)
        except CaptionChanged as change:
            both = f"It now says:\n{change.theirs[:400]}\n\nYou wrote:\n{text[:400]}"
            answer = Dialog(self, change.cause, both).wait(["Keep mine", "Keep theirs"])
            if answer != "Keep mine":
                return answer and change.theirs
            save_caption(entry.caption_file, text, was=change.theirs)
        return text

    def _to_share_with(self) -> list[Entry]:
        current = self._current()
        if current is None or current.problem:
            return []
        entries = (self._gallery.entries[index] for index in self._grid.chosen)
        return [e for e in entries if not e.caption and not e.problem and e is not current]

    def _share(self) -> None:
        if not self._save_current():
            return
        text, entries = tidy(self._inspector.caption.get()), self._to_share_with()
        if not text:
            self._inspector.say("Write the caption here first.", look.colours.bad)
            return

        def write(reporter: Reporter) -> None:
            for done, entry in enumerate(entries):
                reporter.progress("Writing captions", done, len(entries))
                save_caption(entry.caption_file, text, was="")

        def ended(error: ImpastoError | None) -> None:
            if error:
                self.window.complain(error)
            else:
                self.window.tell(f"Wrote {counted(len(entries), 'caption')}.")
            self._read()

        self.window.jobs.run(self, write, ended, failed=ended, progress=self._show_progress)
