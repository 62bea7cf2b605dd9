"""The tabs beside the grid: the picture, and the tags and health findings that filter it."""

import tkinter as tk
from collections.abc import Callable
from functools import partial

from impasto.dataset.folders.health import Kind
from impasto.gui import words
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.data.completion import TagList
from impasto.gui.pages.data.outlier_check import OutlierCheck
from impasto.gui.pages.data.part_tools import PartTools
from impasto.gui.pages.data.tools import Tools
from impasto.gui.shell import Shell
from impasto.gui.state.gallery import Concern, Gallery
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Buttons, Command, Field, Tabs
from impasto.gui.widgets.drawing import ScrollingCanvas
from impasto.gui.widgets.layout import Box, Slot, at_right, fill, show_if, stack, stretch
from impasto.gui.widgets.text import Card, Text, hint
from impasto_system.text import counted

_TITLES = {"picture": "Picture", "tags": "Tags", "health": "Health"}
_NO_TAGS = "No tags. Tags are the comma-separated parts of captions."
_ALL_WELL = "No duplicates, no blur, and no problems with sizes or captions."
_ABOUT_HEALTH = "Click a finding to see its pictures. None is left out unless you say so."


class ConcernList(ScrollingCanvas):
    def __init__(self, parent: tk.Misc, picked: Callable[[Kind], None]) -> None:
        super().__init__(parent)
        self._picked = picked
        self._bottoms: dict[Kind, int] = {}
        self.show(Gallery(), None)

    def show(self, gallery: Gallery, chosen: Kind | None) -> None:
        self._gallery, self._chosen = gallery, chosen
        self.redraw()

    def draw(self) -> None:
        self._bottoms, top = {}, 0
        for kind, concern in self._gallery.concerns.items():
            top = self._bottoms[kind] = self._draw_one(concern, top, kind == self._chosen)
        if not self._bottoms and self._gallery.buckets:
            width = self.width - look.l
            self.write(look.s, look.s, _ALL_WELL, "body", width=width, fill=look.colours.good)
        # Only now is the height of the wrapped text known.
        self.set_extent(self.width, top)
        self.canvas.move("all", 0, -self.top)

    def on_click(self, event: tk.Event) -> None:
        below = (kind for kind, bottom in self._bottoms.items() if event.y + self.top < bottom)
        if kind := next(below, None):
            self._picked(kind)

    def _draw_one(self, concern: Concern, top: int, is_chosen: bool) -> int:
        """Draw a finding, and return where the next one begins."""
        colours, x = look.colours, look.px(36)
        icon, ink = {
            "problem": ("error", colours.bad),
            "warning": ("warning", colours.accent_text),
            "note": ("info", colours.muted),
        }[concern.severity]
        self.paste(look.s, top + look.s, look.icon(icon, ink, 18))
        width = self.width - x - look.s
        item = self.write(x, top + look.s, concern.problem, "strong", width=width, fill=ink)
        *_, bottom = self.canvas.bbox(item)
        item = self.write(x, bottom + look.xs, words.advice(concern), width=width)
        *_, bottom = self.canvas.bbox(item)
        if is_chosen:
            self.highlight(top, bottom + look.s - top, colours.raised)
        return bottom + look.m


class Panels(Box):
    """Holds the Picture, Tags and Health tabs, and shows their active filter in `banner`."""

    def __init__(
        self,
        parent: tk.Misc,
        shell: Shell,
        banner: Slot,
        tools: Tools,
        parts: PartTools,
        narrowed: Command,
        looked_at: Command,
    ) -> None:
        super().__init__(parent)
        self.pack_propagate(False)
        self._banner, self._tools, self._parts = banner, tools, parts
        self._narrowed, self._looked_at = narrowed, looked_at
        self._gallery, self._finding = Gallery(), SingleJob(self)
        # The gallery indices that pass the filter, or None if there is no filter.
        self.pictures: list[int] | None = None
        self.copies: dict[int, int] = {}
        self._tag: str | None = None
        self._kind: Kind | None = None
        self.tabs = stack(Tabs(self, _TITLES, "picture", self._switch), below=look.m)
        self.picture = fill(Box(self))
        tags, health = fill(Card(self, pad=look.m)), fill(Card(self, pad=look.m))
        self._panels = {"picture": self.picture, "tags": tags, "health": health}
        self._search = stack(Field(tags.body, "Find a tag", self._list), below=look.s)
        self._tag_list = fill(TagList(tags.body, lambda row: self._pick(row[0], None)))
        advice = hint(health.body, _ABOUT_HEALTH)
        advice.pack(side="bottom", fill="x", padx=look.s, pady=(look.s, 0))
        self._outliers = OutlierCheck(health.body, shell, self._found_outliers)
        self._outliers.pack(side="bottom", fill="x", padx=look.s, pady=(look.s, 0))
        self._concern_list = fill(ConcernList(health.body, partial(self._pick, None)))
        for drawing in (self._tag_list, self._concern_list):
            drawing.canvas.configure(cursor="hand2")
        self._switch("picture")

    def show(self, gallery: Gallery) -> None:
        self._outliers.follow(gallery)
        self._show(gallery)

    def show_finding(self, kind: Kind) -> None:
        self.tabs.choose("health")
        self._narrow(None, kind)
        self._narrowed()

    def _found_outliers(self) -> None:
        was_narrowed = self._kind == "outlier"
        self._show(self._gallery)
        if was_narrowed:
            self._narrowed()

    def _show(self, gallery: Gallery) -> None:
        before, self._gallery = self._gallery.entries, gallery
        were_shown = {before[index].key for index in self.pictures or ()}
        count = f"  {len(gallery.concerns)}" if gallery.entries else ""
        self.tabs.buttons["health"].set(f"Health{count}")
        tag = self._tag if any(self._tag == each for each, _ in gallery.tags) else None
        self._narrow(tag, self._kind if self._kind in gallery.concerns else None)
        if tag is not None:  # Keep showing the same pictures until the tag search finishes.
            self.pictures = [i for i, e in enumerate(gallery.entries) if e.key in were_shown]

    def _switch(self, chosen: str) -> None:
        for name, panel in self._panels.items():
            show_if(panel, name == chosen)
        if chosen != "picture":
            self._list()
            self._looked_at()

    def _list(self, _: object = None) -> None:
        if self.tabs.chosen == "tags":
            search = self._search.get().strip().lower()
            found = [(tag, count) for tag, count in self._gallery.tags if search in tag.lower()]
            current = next(((tag, count) for tag, count in found if tag == self._tag), None)
            self._tag_list.show(found, current, _NO_TAGS)
        self._concern_list.show(self._gallery, self._kind)

    def _pick(self, tag: str | None, kind: Kind | None) -> None:
        """Filter the grid by a tag or a finding. A second click clears the filter."""
        if (tag, kind) == (self._tag, self._kind):
            tag = kind = None
        self._narrow(tag, kind)
        if tag is None:
            self._narrowed()

    def _narrow(self, tag: str | None, kind: Kind | None) -> None:
        self._tag, self._kind, gallery = tag, kind, self._gallery
        concern = gallery.concerns[kind] if kind else None
        self.pictures, self.copies = (concern.pictures, concern.copies) if concern else (None, {})
        self._finding.cancel()
        self._list()
        if concern:
            extras = {f"Leave out {counted(len(self.copies), 'extra')}": self._leave_copies_out}
            self._say(concern.problem, extras if self.copies else self._remedies(kind))
        elif tag is not None:
            self._finding.run(lambda _: gallery.with_tag(tag), self._found)
            edits = {f"{v}…": partial(self._tools.edit, v, tag) for v in ("Rename", "Remove")}
            self._say(f'With the tag "{tag}"', edits)
        else:
            self._say("", {})

    def _remedies(self, kind: Kind | None) -> Buttons:
        def split() -> None:
            self._parts.automate("scenes", [self._gallery.entries[i] for i in self.pictures or ()])

        if kind == "long_clips":
            return {"Cut…": self._parts.edit, "Split by scene…": split}
        return {"Crop…": self._parts.edit} if kind == "heavy_crop" else {}

    def _found(self, pictures: list[int]) -> None:
        if pictures != self.pictures:
            self.pictures = pictures
            self._narrowed()

    def _leave_copies_out(self) -> None:
        self._tools.set_left_out([self._gallery.entries[index] for index in self.copies], True)

    def _say(self, text: str, buttons: Buttons) -> None:
        show_if(banner := self._banner, text)
        if banner.renew((text, list(buttons))) and text:
            at_right(Button(banner, "Show all", partial(self._pick, None, None), "quiet"))
            for title in reversed(list(buttons)):
                at_right(Button(banner, title, buttons[title]), after=look.xs)
            stretch(Text(banner, text, "strong", look.colours.accent_text, "shorten"), after=look.s)
