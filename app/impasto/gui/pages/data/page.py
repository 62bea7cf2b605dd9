"""The Data page."""

from functools import partial
from pathlib import Path

from impasto.dataset.captions.text import with_trigger
from impasto.dataset.editing.save_caption import CaptionChanged, save_caption, tidy
from impasto.dataset.folders.notices import counted, counted_media, media_plural
from impasto.gui import words
from impasto.gui.jobs import Job
from impasto.gui.pages.base import Header, Page
from impasto.gui.pages.data.activity import Activity
from impasto.gui.pages.data.grid import PictureGrid
from impasto.gui.pages.data.histogram import Histogram
from impasto.gui.pages.data.inspector import Inspector
from impasto.gui.pages.data.panels import Panels
from impasto.gui.pages.data.tools import Tools
from impasto.gui.pages.folder_options import folder_items
from impasto.gui.state.gallery import Entry, Filter, Gallery, Request, read_gallery, standing
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import Dialog, confirm
from impasto.gui.widgets.text import Box, Card, EmptyState, hint
from impasto.gui.worker import call_in_worker
from impasto_system.errors import ImpastoError

_SEARCH_AFTER_MS = 150
_FILTERS: dict[Filter, str] = {
    "all": "All",
    "uncaptioned": "No caption",
    "skipped": "Skipped",
    "left_out": "Left out",
    "held_out": "Held out",
}
_ONLY_IF_ANY: tuple[Filter, ...] = ("left_out", "held_out")
_NONE_LEFT: dict[Filter, str] = {
    "all": "There are no pictures here.\nImpasto reads JPEG, PNG, WebP, HEIC, AVIF and more.",
    "uncaptioned": "Every picture has a caption.",
    "skipped": "Nothing was skipped.",
    "left_out": "Nothing is left out.",
    "held_out": "Nothing is held out.",
}


class DataPage(Page):
    def build(self) -> None:
        self._header = Header(self, "Data")
        self._gallery = Gallery()
        self._request: Request | None = None
        self._folders: list[str] = []
        self._reading: Job | None = None
        # What was typed and is not in its file yet, with the entry as it was when typing began.
        self._unsaved: dict[Path, tuple[Entry, str]] = {}
        self._in_editor: Entry | None = None
        # Saved since the last reading began, which may therefore have missed it.
        self._saved_since: list[tuple[Entry, str]] = []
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
        folders = [folder.path for folder in self.window.draft.folders]
        if folders != self._folders:
            self._folders = folders
            self._tools.forget_outcome()
        if Request.of(self.window.draft) != self._request:
            self._read()

    def may_close(self) -> bool:
        self._save_all()
        if self._browser is not None and not self._tools.may_close():
            return False
        return not self._unsaved or confirm(
            self,
            f"{counted(len(self._unsaved), 'caption')} could not be saved",
            "If you go on, what you typed there is lost.",
            "Discard",
        )

    @property
    def gallery(self) -> Gallery:
        return self._gallery

    def chosen(self) -> list[Entry]:
        return [self._gallery.entries[index] for index in self._grid.chosen]

    def note(self, changed: list[Entry]) -> None:
        """Show these at once, ahead of the next reading."""
        self._inspector.caption.flush()
        self._gallery.note(changed)
        self._count()
        self._grid.redraw()
        self._show_current()

    def read_again(self) -> None:
        """The pictures stay in view meanwhile, and stay selected."""
        self._save_all()
        if self._reading:
            self._reading.cancel()
        if not self.window.draft.folders:
            return
        self._request = request = Request.of(self.window.draft)
        self._saved_since = []
        self._reading = self.window.jobs.run(
            self,
            partial(call_in_worker, read_gallery, (request,)),
            self._arrived,
            failed=lambda error: self._arrived(Gallery(notices=[str(error)])),
            progress=self._show_progress,
        )

    def _build_browser(self) -> Box:
        actions, browser = self._header.actions, Box(self)
        activity = Activity(browser, row=3)
        self._tools = work = Tools(self, activity)
        Button(actions, "Undo", work.undo, "quiet").pack(side="left", padx=(0, look.s))
        menus = {"Captions": work.caption_menu, "Masks": work.mask_menu}
        for title, items in (menus | {"Folders": self._folder_menu}).items():
            MenuButton(actions, title, items).pack(side="left", padx=(0, look.s))
        Button(actions, "Next: Train", lambda: self.window.show("train"), "primary").pack()
        browser.columnconfigure(0, weight=5, uniform="part")
        browser.columnconfigure(1, weight=3, uniform="part")
        browser.rowconfigure(2, weight=1)
        tools = Box(browser)
        tools.grid(row=0, column=0, sticky="ew", padx=(0, look.l), pady=(0, look.m))
        self._filter: Tabs[Filter] = Tabs(tools, _FILTERS, "all", lambda _: self._apply_filter())
        self._filter.grid(sticky="w")
        for kind in _ONLY_IF_ANY:
            self._filter.buttons[kind].pack_forget()
        self._search = Field(tools, "Name or caption", self._search_soon, 40)
        tools.columnconfigure(1, weight=1)
        for part in (tools, self._filter):
            part.bind("<Configure>", lambda _: self._place_search(tools.winfo_width()))
        self._grid = PictureGrid(browser, self.window.jobs, self._selected)
        self._grid.grid(row=2, column=0, sticky="nsew", padx=(0, look.xs))
        sizes = Card(browser, pad=look.m)
        sizes.grid(row=3, column=0, sticky="ew", padx=(0, look.l), pady=(look.m, 0))
        activity.covers = sizes
        self._sizes_title = hint(sizes.body, fit="shorten")
        self._sizes_title.pack(fill="x")
        self._histogram = Histogram(sizes.body)
        self._histogram.pack(fill="x", pady=(look.xs, 0))
        self._panels = Panels(browser, self.window.jobs, work, self._apply_filter, self._catch_up)
        self._panels.grid(row=0, column=1, rowspan=4, sticky="nsew")
        self._inspector = Inspector(
            self._panels,
            self.window.jobs,
            self._edited,
            share=self._share,
            paint=work.paint,
            leave_out=work.leave_out_or_bring_back,
            split_menu=work.split_menu,
        )
        self._panels.begin_with(self._inspector)
        editor = self._inspector.caption.text
        self._grid.canvas.bind("<Return>", lambda _: self._edit_caption())
        self._grid.canvas.bind("<Double-Button-1>", lambda _: self._panels.open("picture"))
        self._grid.canvas.bind("<Delete>", lambda _: work.leave_out_or_bring_back())
        editor.bind("<Escape>", lambda _: self._grid.canvas.focus_set())
        editor.bind("<Return>", self._save_and_go_on)
        editor.bind("<Shift-Return>", lambda _: None)
        for event in ("<FocusOut>", "<Control-s>"):
            editor.bind(event, lambda _: self.save_current(), add=True)
        return browser

    def _place_search(self, room: int) -> None:
        """Below the filters, where they leave it too little."""
        if room - self._filter.winfo_reqwidth() >= look.px(110):
            self._search.grid(row=0, column=1, columnspan=1, sticky="ew", padx=(look.s, 0), pady=0)
        else:
            self._search.grid(row=1, column=0, columnspan=2, sticky="ew", padx=0, pady=(look.s, 0))

    def _edit_caption(self) -> None:
        self._panels.open("picture")
        self._inspector.caption.text.focus_set()

    def _catch_up(self) -> None:
        """Tags and health do not follow what is typed, until they are looked at."""
        self._save_all()
        if self._saved_since:
            self.read_again()

    def _folder_menu(self) -> MenuItems:
        return [
            ("Add a folder…", self.window.add_folder),
            ("Add regularisation pictures…", partial(self.window.add_folder, regularisation=True)),
            ("Read again", self._read),
            *folder_items(self.window),
        ]

    def _read(self) -> None:
        self.read_again()
        self._gallery = Gallery()
        self._panels.show(self._gallery)
        self._histogram.show({})
        self._sizes_title.set("Pictures by training size")
        self._grid.show(self._gallery, [], "Reading your pictures…")

    def _show_progress(self, stage: str, done: int, total: int | None) -> None:
        self._header.line.set(words.progress(stage, done, total))

    def _arrived(self, gallery: Gallery) -> None:
        for entry, text in self._saved_since:
            gallery.note_caption(entry, text)
        self._gallery = gallery
        self._panels.show(gallery)
        self._histogram.show(gallery.buckets)
        media = media_plural(entry.path for entry in gallery.entries if not entry.problem)
        self._sizes_title.set(f"{media.capitalize()} by training size, at {gallery.resolution} px")
        self._count()
        self._apply_filter(may_move=str(self.tk.call("focus")) != str(self._inspector.caption.text))
        if gallery.notices and gallery.entries:
            self.window.tell("Not everything could be read.", " ".join(gallery.notices), "bad")
        if self.winfo_ismapped() and str(self.tk.call("focus")) in (str(self), "."):
            self._grid.canvas.focus_set()

    def _count(self) -> None:
        counts = {kind: len(self._gallery.matching(kind)) for kind in _FILTERS}
        for kind, title in _FILTERS.items():
            self._filter.buttons[kind].set(f"{title}  {counts[kind]:,}")
        for kind in _ONLY_IF_ANY:
            if counts[kind] or self._filter.chosen == kind:
                self._filter.buttons[kind].pack(side="left", padx=(0, look.xs))
            else:
                self._filter.buttons[kind].pack_forget()
        names = ", ".join(Path(folder.path).name for folder in self.window.draft.folders)
        usable = counted_media([e.timing for e in self._gallery.entries if not e.problem])
        self._header.line.set(f"{usable} in {words.showable(names)}")

    def _search_soon(self, text: str) -> None:
        def search() -> None:
            if self.winfo_exists() and self._search.get() == text:
                self._apply_filter()

        self.window.after(_SEARCH_AFTER_MS, search)

    def _apply_filter(self, may_move: bool = True) -> None:
        if self._reading and self._reading.is_going and not self._gallery.entries:
            return
        kind, search = self._filter.chosen, self._search.get()
        while_empty = "Nothing matches your search." if search.strip() else _NONE_LEFT[kind]
        among, copies = self._panels.pictures, self._panels.copies
        if among is not None and not search.strip():
            while_empty = "There are no such pictures."
        if self._gallery.notices and not self._gallery.entries:
            while_empty = words.plain("\n".join(self._gallery.notices))
        shown = self._gallery.matching(kind, search, among)
        if not may_move and self._in_editor:
            # Or the rest of what is being typed would go into another picture's caption.
            index = self._gallery.index_of(self._in_editor.key)
            if index is not None and index not in shown:
                shown.insert(0, index)
        self._grid.show(self._gallery, shown, while_empty, copies)

    def current(self) -> Entry | None:
        return None if self._grid.current is None else self._gallery.entries[self._grid.current]

    def _selected(self) -> None:
        self._inspector.caption.flush()
        entry, before = self.current(), self._in_editor
        if not (entry and before and entry.key == before.key):
            self._save_all()
        self._show_current()

    def _show_current(self) -> None:
        self._in_editor = entry = self.current()
        if entry is None:
            self._inspector.show(None, None, "")
        else:
            framing = self._gallery.framings.get(entry.size) if entry.size else None
            _, text = self._unsaved.get(entry.caption_file, (entry, entry.caption))
            self._inspector.show(entry, None if entry.problem else framing, text)
            self._count_tokens(entry, text)
        side = standing(self._gallery, entry) if entry and entry.can_be_held_out else None
        self._inspector.show_standing(side, is_bad=bool(self._gallery.split_problem))
        alike = self._tools.to_leave_out_or_bring_back()
        self._inspector.offer_to_leave_out(len(alike), bool(entry and entry.left_out))
        self._inspector.offer_to_share(len(self._to_share_with()))

    def _count_tokens(self, entry: Entry, text: str) -> None:
        trained_on = with_trigger(text, self._gallery.triggers.get(entry.root, ""))
        self._inspector.tokens.count(trained_on, self._gallery.family)

    def _edited(self, text: str) -> None:
        if entry := self._in_editor:
            before, _ = self._unsaved.get(entry.caption_file, (entry, ""))
            self._unsaved[entry.caption_file] = before, text
            self._inspector.say("Enter saves. Shift+Enter: new line.")
            self._count_tokens(entry, text)

    def _save_and_go_on(self, _: object) -> str:
        if self.save_current():
            self._grid.move_by(1)
        return "break"

    def save_current(self) -> bool:
        self._inspector.caption.flush()
        had_changes = bool(self._unsaved)
        self._save_all()
        entry = self.current()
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
        try:
            for file, (entry, text) in list(waiting.items()):
                try:
                    kept = self._save(entry, tidy(text))
                except ImpastoError as error:
                    self.window.complain(error)
                    continue
                if kept is not None:
                    del waiting[file]
                    self._note_saved(file, entry, text, kept)
        finally:
            self._unsaved = waiting | self._unsaved

    def _note_saved(self, file: Path, entry: Entry, typed: str, kept: str) -> None:
        if kept == entry.caption:
            return
        self._gallery.note_caption(entry, kept)
        self._saved_since.append((entry, kept))
        self._count()
        self._grid.redraw()
        if self._in_editor and self._in_editor.caption_file == file:
            self._in_editor = self._in_editor._replace(caption=kept, caption_name=file.name)
            if kept != tidy(typed):
                self._inspector.caption.show(kept)

    def _save(self, entry: Entry, text: str) -> str | None:
        """The caption that the picture now has, or None if the user has not decided."""
        if text == entry.caption:
            return text
        try:
            save_caption(entry.caption_file, text, was=entry.caption)
        except CaptionChanged as change:
            both = f"It now says:\n{change.theirs[:400]}\n\nYou wrote:\n{text[:400]}"
            answer = Dialog(self, change.cause, both).wait(["Keep mine", "Keep theirs"])
            if answer != "Keep mine":
                return answer and change.theirs
            save_caption(entry.caption_file, text, was=change.theirs)
        return text

    def _to_share_with(self) -> list[Entry]:
        current = self.current()
        if current is None or current.problem:
            return []
        entries = (self._gallery.entries[index] for index in self._grid.chosen)
        return [e for e in entries if not e.caption and not e.problem and e is not current]

    def _share(self) -> None:
        if not self.save_current():
            return
        text, entries = tidy(self._inspector.caption.get()), self._to_share_with()
        if not text:
            self._inspector.say("Write the caption here first.", look.colours.bad)
            return
        self._tools.share(text, entries)
