"""The Data page."""

import tkinter as tk
from functools import partial
from pathlib import Path

from impasto.dataset.folders.health import Kind
from impasto.dataset.media.formats import counted_media, is_clip
from impasto.gui import words
from impasto.gui.jobs import SingleJob, Timer
from impasto.gui.pages.data.activity import Activity
from impasto.gui.pages.data.caption_list import CaptionList
from impasto.gui.pages.data.grid import Histogram, PictureGrid
from impasto.gui.pages.data.inspector import Inspector
from impasto.gui.pages.data.large_view import LargeView
from impasto.gui.pages.data.loss_reader import LossReader
from impasto.gui.pages.data.news import DataNews
from impasto.gui.pages.data.panels import Panels
from impasto.gui.pages.data.part_tools import PartTools
from impasto.gui.pages.data.tools import Tools
from impasto.gui.pages.data.zips import add_zip
from impasto.gui.pages.folders import add_folder, folder_items
from impasto.gui.shell import Page, Shell
from impasto.gui.state.captions import Edit
from impasto.gui.state.gallery import Entry, Filter, Gallery, Request, read_gallery
from impasto.gui.state.window_state import Order, window_state
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import confirm
from impasto.gui.widgets.layout import (
    Box,
    Slot,
    at_left,
    fill,
    in_grid,
    on_key,
    show_if,
    stack,
)
from impasto.gui.widgets.menus import Item, on_right_click
from impasto.gui.widgets.text import Card, EmptyState, Header, hint
from impasto.gui.worker import call_in_worker
from impasto.settings.fields import with_labels
from impasto_system.text import counted

_SEARCH_AFTER_MS = 150
_HEIGHT_FOR_BUCKETS = 480
_WELCOME = (
    "Choose a folder of the person, style or object that you want to teach, or drop it here. "
    "Twenty good pictures are enough. Impasto never changes them."
)
# Each filter's title, and what is said when it leaves nothing.
_FILTERS: dict[Filter, tuple[str, str]] = {
    "all": (
        "All",
        "There are no pictures here.\nImpasto reads JPEG, PNG, WebP, HEIC, AVIF and more.",
    ),
    "uncaptioned": ("No caption", "Every picture has a caption."),
    "skipped": ("Skipped", "Nothing was skipped."),
    "left_out": ("Left out", "Nothing is left out."),
    "held_out": ("Held out", "Nothing is held out."),
}
_ABOUT_UNDO = "Take back the last change to captions, masks, crops or cuts"
_SIZES = {
    88: "Small thumbnails",
    128: "Medium thumbnails",
    200: "Large thumbnails",
    320: "Very large thumbnails",
}
_ORDERS: dict[Order, str] = {
    "name": "By name",
    "resolution": "Lowest resolution first",
    "crop": "Most cropped first",
    "shape": "From tall to wide",
    "caption": "Shortest caption first",
    "loss": "Highest loss first",
}
_ONLY_IF_ANY: tuple[Filter, ...] = ("left_out", "held_out")


class DataPage(Page):
    icon = "data"

    def build(self) -> None:
        self._header = Header(self, "Data")
        self._empty = fill(EmptyState(self, "data", "Begin with your pictures", _WELCOME))
        choose = partial(add_folder, self.shell)
        at_left(Button(self._empty.actions, "Choose a folder", choose, "primary", "folder"))
        at_left(Button(self._empty.actions, "Open a zip", partial(add_zip, self.shell)), look.s)
        self._browser: PictureBrowser | None = None

    def shown(self) -> None:
        folders = self.shell.form.folders
        show_if(self._empty, not folders)
        show_if(self._header.actions, folders)
        if folders and not self._browser:
            self._browser = fill(PictureBrowser(self, self.shell, self._header))
        if self._browser:
            show_if(self._browser, folders)
            self._browser.follow_form()
            if self.shell.asks_for_long_clips:
                self._browser.show_finding("long_clips")
        self.shell.asks_for_long_clips = False

    def footer(self) -> tk.Widget | None:
        return self._browser.activity if self._browser else None

    def may_close(self) -> bool:
        return self._browser is None or self._browser.may_close()


class PictureBrowser(Box):
    """The Data page's content once folders are chosen: filters, grid, buckets and panels."""

    def __init__(self, parent: tk.Misc, shell: Shell, header: Header) -> None:
        super().__init__(parent)
        self._shell, self._line, self._reading = shell, header.line, SingleJob(self)
        self._gallery = Gallery()
        self._request: Request | None = None
        self._folders: list[str] = []
        self._large: LargeView | None = None
        self._finding: Kind | None = None
        self._news, self._losses = DataNews(shell), LossReader(self, self._show_losses)
        self.share_width(5, 3)
        self.rowconfigure(2, weight=1)
        self._build_filters(in_grid(Box(self), 0, padx=(0, look.l), pady=(0, look.m)))
        banner = in_grid(Slot(self), 1, padx=(look.xs, look.l), pady=(0, look.s))
        self._grid = grid = in_grid(PictureGrid(self, self._selected), 2, padx=(0, look.xs))
        below = in_grid(Box(self), 3, padx=(0, look.l))
        buckets = stack(Card(below, pad=look.m), look.m)
        self.bind("<Configure>", partial(_show_if_room, buckets))
        self._buckets_title = stack(hint(buckets.body, fit="shorten"))
        self._histogram = stack(Histogram(buckets.body), look.xs)
        self.activity = in_grid(Activity(self, below), 3, padx=(0, look.l), pady=(look.m, 0))
        self._tools = tools = Tools(shell, self, grid, self.activity)
        self._parts = parts = PartTools(self, grid, tools)
        panels = Panels(self, shell, banner, tools, parts, self._apply_filter, self._catch_up)
        self._panels = in_grid(panels, 0, 1, rowspan=4)
        self._inspector = fill(Inspector(panels.picture, shell, tools, parts, self._saved))
        self._editor = self._inspector.editor
        self._list = in_grid(CaptionList(self, grid, self._editor), 2, padx=(0, look.xs))
        self._show_as(window_state().lists_captions)
        at_left(
            Button(header.actions, "Undo", tools.undo, "quiet", "undo", _ABOUT_UNDO), after=look.s
        )
        menus = {"Crop and cut": parts.menu, "Captions": tools.caption_menu}
        menus |= {"Masks": tools.mask_menu, "Folders": self._menu}
        for title, items in menus.items():
            at_left(MenuButton(header.actions, title, items), after=look.s)
        at_left(
            Button(header.actions, "Next: Train", partial(shell.show, "train"), "primary", "train")
        )
        on_key(grid.canvas, "<Return>", self._edit_caption)
        on_key(grid.canvas, "<space>", self._enlarge)
        on_key(grid.canvas, "<c>", parts.edit)
        grid.canvas.bind("<Double-Button-1>", self._double_clicked)
        for view in (grid, self._list):
            on_right_click(view.canvas, partial(self._menu_at, view))
        on_key(self._inspector.preview.canvas, "<Double-Button-1>", self._enlarge)
        on_right_click(self._inspector.preview.canvas, lambda _: self._picture_menu())
        on_key(grid.canvas, "<Delete>", tools.leave_out_or_bring_back)
        on_key(self._editor.lines.text, "<Escape>", self._focus_pictures)
        for text in (self._editor.lines.text, self._list.lines.text):
            on_key(text, "<Return>", self._save_and_go_on)
            on_key(text, "<Shift-Return>", lambda: None)

    def follow_form(self) -> None:
        """Rescan the folders if a setting that affects the gallery has changed."""
        folders = [folder.path for folder in self._shell.form.folders]
        self._losses.look_for(folders)
        if folders != self._folders:
            self._folders = folders
            self._tools.forget_outcome()
            if self._large:
                self._large.destroy()
        if not folders:
            self._reading.cancel()
            self._request = None
            self._line.set("")
        elif Request.of(self._shell.form) != self._request:
            self._read_afresh()

    def may_close(self) -> bool:
        self._editor.save_all()
        if not self._tools.may_close():
            return False
        count, lost = len(self._editor.edits.unsaved), "If you go on, what you typed there is lost."
        title = f"{counted(count, 'caption')} could not be saved"
        return not count or confirm(self, title, lost, "Discard")

    def show_finding(self, kind: Kind) -> None:
        """Narrow the grid to a finding's pictures, as soon as the folders have been read."""
        self._finding = kind
        if not self._reading.is_running:
            self._open_finding()

    def save_current(self) -> bool:
        return self._editor.save_current()

    def note(self, changed: list[Entry]) -> None:
        """Show these changed entries at once, without waiting for a rescan."""
        self._editor.flush()
        self._gallery.note(changed)
        self._count()
        self._show_current()

    def read_again(self) -> None:
        """Rescan the folders in the background, keeping the grid and its selection."""
        self._editor.save_all()
        if self._shell.form.folders:
            self._request = Request.of(self._shell.form)
            self._editor.edits.saved.clear()
            self._reading.run(
                partial(call_in_worker, read_gallery, (self._request,)),
                self._arrived,
                failed=lambda error: self._arrived(Gallery(notices=[error])),
                progress=lambda *progress: self._line.set(words.progress(*progress)),
            )

    def _build_filters(self, row: Box) -> None:
        def place_search(_: object) -> None:
            # The search field moves below the filters if it does not fit beside them.
            taken = self._filter.winfo_reqwidth() + view.winfo_reqwidth()
            if row.winfo_width() - taken >= look.px(130):
                in_grid(self._filter, 0, 0, "w", columnspan=1)
                in_grid(view, 0, 2, padx=(look.s, 0), pady=0)
                in_grid(self._search, 0, 1, "ew", columnspan=1, padx=(look.s, 0), pady=0)
            else:
                in_grid(self._search, 1, 0, "ew", columnspan=2, padx=0, pady=(look.s, 0))
                in_grid(self._filter, 0, 0, "w", columnspan=3)
                in_grid(view, 1, 2, padx=(look.s, 0), pady=(look.s, 0))

        titles = {kind: title for kind, (title, _) in _FILTERS.items()}
        self._filter: Tabs[Filter] = Tabs(row, titles, "all", lambda _: self._apply_filter())
        in_grid(self._filter, 0, 0, "w")
        for kind in _ONLY_IF_ANY:
            show_if(self._filter.buttons[kind], False)
        pause = Timer(self, self._apply_filter)
        self._search = Field(row, "Name or caption", lambda _: pause.restart(_SEARCH_AFTER_MS), 40)
        view = MenuButton(row, "View", self._view_menu, "quiet")
        row.columnconfigure(1, weight=1)
        for part in (row, self._filter):
            part.bind("<Configure>", place_search)

    def _menu(self) -> MenuItems:
        add = Item("Add a folder…", partial(add_folder, self._shell), "plus")
        return [Item("Read again", self._read_afresh, "refresh"), add, *folder_items(self._shell)]

    def _view_menu(self) -> MenuItems:
        def sort(order: Order) -> None:
            state.picture_order = order
            self._apply_filter()
            self._grid.scroll_to(0)
            # The worst pictures are what is asked for, wherever the current one went.
            if order == "loss" and self._grid.shown:
                self._grid.select(0)
            self.after_idle(self._focus_pictures)

        def resize(size: int) -> None:
            self._show_as(False)
            self._grid.resize_cells(size)

        state = window_state()
        checked = None if state.lists_captions else state.thumbnail_size
        listing = Item("List with captions", partial(self._show_as, True), is_checked=not checked)
        sizes = (
            Item(title, partial(resize, size), is_checked=size == checked)
            for size, title in _SIZES.items()
        )
        orders = (
            Item(title, partial(sort, order), is_checked=order == state.picture_order)
            for order, title in _ORDERS.items()
            if order != "loss" or self._losses.losses.run
        )
        return [*sizes, listing, None, *orders]

    def _show_as(self, lists_captions: bool) -> None:
        window_state().lists_captions = lists_captions
        show_if(self._grid, not lists_captions)
        show_if(self._list, lists_captions)
        if self.winfo_viewable():
            self.after_idle(self._focus_pictures)

    def _focus_pictures(self) -> None:
        (self._list.lines.text if window_state().lists_captions else self._grid.canvas).focus_set()

    def _show_losses(self) -> None:
        self._gallery.losses = self._losses.losses
        if window_state().picture_order == "loss":
            self._apply_filter(may_move=not self._editor.is_in_use)
        else:
            self._show_current()

    def _menu_at(self, view: PictureGrid | CaptionList, event: tk.Event) -> MenuItems:
        return self._picture_menu() if self._grid.select_for_menu(view.position_at(event)) else ()

    def _picture_menu(self) -> MenuItems:
        if (entry := self._grid.current) is None:
            return ()
        large = Item("View large", self._enlarge, "enlarge", keys="Space")
        edit = Item("Edit the caption", self._edit_caption, "edit", keys="Enter")
        return [
            *([] if is_clip(entry.path) else [large]),
            edit._replace(is_enabled=not entry.problem),
            self._parts.edit_item(),
            *self._tools.picture_menu(entry),
        ]

    def _double_clicked(self, event: tk.Event) -> None:
        if self._grid.position_at(event) is not None:
            self._enlarge()

    def _enlarge(self) -> None:
        entry = self._grid.current
        if entry and entry.size and is_clip(entry.path):
            self._parts.edit()  # Its editor plays it.
        elif entry and not (self._large and self._large.winfo_exists()):
            self._large = LargeView(self.master, self._grid, self._tools, self._focus_pictures)
            self._large.follow_grid()

    def _edit_caption(self) -> None:
        self._panels.tabs.choose("picture")
        self._editor.lines.text.focus_set()

    def _catch_up(self) -> None:
        """Rescan if captions were edited. Tags and Health update only when their tab opens."""
        self._editor.save_all()
        if self._editor.edits.saved:
            self.read_again()

    def _read_afresh(self) -> None:
        self.read_again()
        self._show_gallery(Gallery(), "Buckets")
        self._grid.show(self._gallery, [], "Reading your pictures…", {})

    def _show_gallery(self, gallery: Gallery, buckets_title: str) -> None:
        self._gallery, gallery.losses = gallery, self._losses.losses
        self._panels.show(gallery)
        self._histogram.show(gallery.buckets)
        self._buckets_title.set(buckets_title)

    def _arrived(self, gallery: Gallery) -> None:
        for edit in self._editor.edits.saved:
            gallery.update_caption(edit.entry, edit.text)
        resolutions = " and ".join(map(str, gallery.resolutions))
        self._show_gallery(
            gallery, f"Buckets at {resolutions} px: how many {gallery.media} train at each size"
        )
        self._count()
        self._apply_filter(may_move=not self._editor.is_in_use)
        if gallery.notices and gallery.entries:
            notices = " ".join(map(words.message, gallery.notices))
            self._news.tell("Not everything could be read.", with_labels(notices), "bad")
        else:
            self._news.withdraw()
        if self.winfo_viewable() and str(self.tk.call("focus")) in (str(self.master), "."):
            self._focus_pictures()
        self._open_finding()

    def _open_finding(self) -> None:
        kind, self._finding = self._finding, None
        if kind in self._gallery.concerns:
            self._panels.show_finding(kind)

    def _count(self) -> None:
        for kind, (title, _) in _FILTERS.items():
            count, button = len(self._gallery.matching(kind)), self._filter.buttons[kind]
            button.set(f"{title}  {count:,}")
            show_if(button, count or kind not in _ONLY_IF_ANY or kind == self._filter.chosen)
        usable = counted_media([e.timing for e in self._gallery.entries if not e.problem])
        names = ", ".join(Path(path).name for path in self._folders)
        # "2 clips in clips" would be a riddle.
        is_unclear = names.lower() in ("clips", "pictures")
        self._line.set(f"{usable} in the folder {names}" if is_unclear else f"{usable} in {names}")
        self._grid.redraw()
        self._list.redraw()

    def _apply_filter(self, may_move: bool = True) -> None:
        gallery, kind, search = self._gallery, self._filter.chosen, self._search.get().strip()
        if self._reading.is_running and not gallery.entries:
            return
        _, while_empty = _FILTERS[kind]
        if gallery.notices and not gallery.entries:
            while_empty = "\n".join(map(words.message, gallery.notices))
        elif search:
            while_empty = "Nothing matches your search."
        elif self._panels.pictures is not None:
            while_empty = "There are no such pictures."
        shown = gallery.matching(kind, search, self._panels.pictures)
        if not self._panels.copies:  # Copies stay beside their originals.
            shown = gallery.in_order(shown, window_state().picture_order)
        if not may_move and self._editor.entry:
            # The picture being captioned stays, or further typing would go to another caption.
            index = gallery.index_of(self._editor.entry.key)
            if index is not None and index not in shown:
                shown.insert(0, index)
        self._grid.show(gallery, shown, while_empty, self._panels.copies)

    def _selected(self) -> None:
        self._editor.flush()
        entry, before = self._grid.current, self._editor.entry
        if not (entry and before and entry.key == before.key):
            self._editor.save_all()
        self._show_current()

    def _show_current(self) -> None:
        self._inspector.show(self._gallery, self._grid.current)
        self._list.follow_grid()
        if self._large and self._large.winfo_exists():
            self._large.follow_grid()

    def _saved(self, edit: Edit) -> None:
        self._gallery.update_caption(edit.entry, edit.text)
        self._count()

    def _save_and_go_on(self) -> str:
        if self.save_current():
            self._grid.move_by(1)
        return "break"


def _show_if_room(buckets: Card, page: tk.Event) -> None:
    """On a low page, the grid needs the room more than the buckets do."""
    has_room = page.height >= look.px(_HEIGHT_FOR_BUCKETS)
    show_if(buckets, has_room)
    if not has_room:
        buckets.master["height"] = 1  # An emptied frame would keep its size.
