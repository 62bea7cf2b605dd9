"""Beside the grid: the picture, the tag counts or the health check, which narrow the grid."""

from __future__ import annotations

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from impasto.dataset.folders.health import Kind
from impasto.dataset.folders.notices import counted
from impasto.gui import words
from impasto.gui.jobs import Job, Jobs
from impasto.gui.state.gallery import Concern, Gallery
from impasto.gui.style import look
from impasto.gui.widgets.controls import Action, Button, Field, Tabs
from impasto.gui.widgets.scrolling import LongDrawing
from impasto.gui.widgets.text import Box, Card, Text, hint

if TYPE_CHECKING:
    from impasto.gui.pages.data.tools import Tools

Panel = Literal["picture", "tags", "health"]
_TITLES: dict[Panel, str] = {"picture": "Picture", "tags": "Tags", "health": "Health"}


class TagList(LongDrawing):
    def __init__(self, parent: tk.Misc, picked: Callable[[str], None]) -> None:
        super().__init__(parent)
        self._tags: list[tuple[str, int]] = []
        self._chosen: str | None = None
        self._picked, self._pitch = picked, look.px(28)
        self.canvas.configure(cursor="hand2")
        self.canvas.bind("<Button-1>", self._click)

    def show(self, tags: list[tuple[str, int]], chosen: str | None) -> None:
        self._tags, self._chosen = tags, chosen
        self.redraw()

    def draw(self) -> None:
        colours, pitch = look.colours, self._pitch
        self.set_extent(self.width, len(self._tags) * pitch)
        first = self.top // pitch
        for row, (tag, count) in enumerate(self._tags[first : first + self.height // pitch + 2]):
            top, ink = (first + row) * pitch - self.top, colours.text
            if tag == self._chosen:
                plate = look.plate((self.width, pitch), colours.accent_soft, self.paper)
                self.canvas.create_image(0, top, image=plate, anchor="nw")
                ink = colours.accent_text
            label = look.shortened(words.showable(tag), "body", self.width - look.px(72))
            self.write(look.s, top + pitch / 2, label, anchor="w", fill=ink, font=look.font("body"))
            self.write(self.width - look.s, top + pitch / 2, f"{count:,}", anchor="e")
        if not self._tags:
            self.write(look.s, look.s, "No tags. A tag is what lies between a caption's commas.")

    def _click(self, event: tk.Event[Any]) -> None:
        if (row := (event.y + self.top) // self._pitch) < len(self._tags):
            self._picked(self._tags[row][0])


class ConcernList(LongDrawing):
    def __init__(self, parent: tk.Misc, picked: Callable[[Kind], None]) -> None:
        super().__init__(parent)
        self._gallery, self._picked = Gallery(), picked
        self._chosen: Kind | None = None
        self._bottoms: dict[Kind, int] = {}
        self.canvas.configure(cursor="hand2")
        self.canvas.bind("<Button-1>", self._click)

    def show(self, gallery: Gallery, chosen: Kind | None) -> None:
        self._gallery, self._chosen = gallery, chosen
        self.redraw()

    def draw(self) -> None:
        self._bottoms, top = {}, 0
        for kind, concern in self._gallery.concerns.items():
            top = self._bottoms[kind] = self._draw_one(concern, top, kind == self._chosen)
        if not self._bottoms and self._gallery.buckets:
            fine = "No duplicates, no blur, and nothing amiss with sizes or captions."
            style = {"font": look.font("body"), "fill": look.colours.good}
            self.write(look.s, look.s, fine, width=self.width - look.l, **style)
        # Only now is the height of the wrapped text known.
        self.set_extent(self.width, top)
        self.canvas.move("all", 0, -self.top)

    def _draw_one(self, concern: Concern, top: int, is_chosen: bool) -> int:
        colours, width = look.colours, self.width - look.l
        style = {"font": look.font("strong"), "fill": colours.text}
        if is_chosen:
            style["fill"] = colours.accent_text
        item = self.write(look.s, top + look.s, words.plain(concern.problem), width=width, **style)
        below = self.canvas.bbox(item)[3] + look.xs
        item = self.write(look.s, below, words.plain(concern.remedy), width=width)
        bottom: int = self.canvas.bbox(item)[3] + look.s
        if is_chosen:
            plate = look.plate((self.width, bottom - top), colours.accent_soft, self.paper)
            self.canvas.tag_lower(self.canvas.create_image(0, top, image=plate, anchor="nw"))
        return bottom + look.xs

    def _click(self, event: tk.Event[Any]) -> None:
        below = (kind for kind, bottom in self._bottoms.items() if event.y + self.top < bottom)
        if kind := next(below, None):
            self._picked(kind)


class Panels(Box):
    """Above the grid, in row 1 of `parent`, it says what the grid is narrowed to."""

    def __init__(
        self, parent: tk.Misc, jobs: Jobs, tools: Tools, narrowed: Action, looked_at: Action
    ) -> None:
        super().__init__(parent)
        self._jobs, self._tools, self._narrowed, self._looked_at = jobs, tools, narrowed, looked_at
        # Indices into the gallery. None is all of it.
        self.pictures: list[int] | None = None
        self.copies: dict[int, int] = {}
        self._gallery = Gallery()
        self._tag: str | None = None
        self._kind: Kind | None = None
        self._finding: Job | None = None
        self._banner: Box | None = None
        self._cards: dict[Panel, Card] = {}
        self._tabs: Tabs[Panel] = Tabs(self, _TITLES, "picture", self._switch)
        self._tabs.pack(fill="x", pady=(0, look.m))
        self.pack_propagate(False)

    def begin_with(self, inspector: Card) -> None:
        self._cards["picture"] = inspector
        self._switch("picture")

    def open(self, panel: Panel) -> None:
        if panel != self._tabs.chosen:
            self._tabs.choose(panel)

    def show(self, gallery: Gallery) -> None:
        before, self._gallery = self._gallery.entries, gallery
        were_shown = {before[index][:2] for index in self.pictures or ()}
        count = f"  {len(gallery.concerns)}" if gallery.entries else ""
        self._tabs.buttons["health"].set(f"Health{count}")
        tag = self._tag if any(self._tag == each for each, _ in gallery.tags) else None
        self._narrow(tag, self._kind if self._kind in gallery.concerns else None)
        if tag is not None:  # Until the search for it has ended.
            self.pictures = [i for i, e in enumerate(gallery.entries) if e[:2] in were_shown]

    def _switch(self, panel: Panel) -> None:
        if panel not in self._cards:
            self._cards[panel] = self._build_tags() if panel == "tags" else self._build_health()
        for card in self._cards.values():
            card.pack_forget()
        self._cards[panel].pack(fill="both", expand=True)
        if panel != "picture":
            self._list()
            self._looked_at()

    def _build_tags(self) -> Card:
        card = Card(self, pad=look.m)
        self._search = Field(card.body, "Find a tag", lambda _: self._list())
        self._search.pack(fill="x", pady=(0, look.s))
        self._tag_list = TagList(card.body, lambda tag: self._pick(tag, None))
        self._tag_list.pack(fill="both", expand=True)
        return card

    def _build_health(self) -> Card:
        card = Card(self, pad=look.m)
        advice = "Click a finding to see its pictures. None is left out unless you say so."
        hint(card.body, advice).pack(side="bottom", fill="x", padx=look.s, pady=(look.s, 0))
        self._concern_list = ConcernList(card.body, partial(self._pick, None))
        self._concern_list.pack(fill="both", expand=True)
        return card

    def _list(self) -> None:
        if "tags" in self._cards:
            tags, search = self._gallery.tags, self._search.get().strip().lower()
            found = [each for each in tags if search in each[0].lower()] if search else tags
            self._tag_list.show(found, self._tag)
        if "health" in self._cards:
            self._concern_list.show(self._gallery, self._kind)

    def _pick(self, tag: str | None, kind: Kind | None) -> None:
        """A second click lets go."""
        self._narrow(*((None, None) if (tag, kind) == (self._tag, self._kind) else (tag, kind)))
        if self._tag is None:
            self._narrowed()

    def _narrow(self, tag: str | None, kind: Kind | None) -> None:
        is_the_same = (tag, kind) == (self._tag, self._kind)
        self._tag, self._kind, gallery = tag, kind, self._gallery
        concern = gallery.concerns[kind] if kind else None
        self.pictures, self.copies = (concern.pictures, concern.copies) if concern else (None, {})
        if self._finding:
            self._finding.cancel()
        if tag is not None:
            self._finding = self._jobs.run(self, lambda _: gallery.with_tag(tag), self._found)
        self._list()
        if concern:
            action = f"Leave out {counted(len(concern.copies), 'extra')}", self._leave_copies_out
            self._say(concern.problem, [action] if concern.copies else [])
        elif tag is None:
            self._say(None, [])
        elif not is_the_same:
            rename, remove = self._tools.rename_tag, self._tools.remove_tag
            actions = [("Rename…", partial(rename, tag)), ("Remove…", partial(remove, tag))]
            self._say(f'With the tag "{tag}"', [*actions])

    def _found(self, pictures: list[int]) -> None:
        if pictures != self.pictures:
            self.pictures = pictures
            self._narrowed()

    def _leave_copies_out(self) -> None:
        self._tools.set_left_out([self._gallery.entries[index] for index in self.copies], True)

    def _say(self, text: str | None, actions: list[tuple[str, Action]]) -> None:
        if self._banner is not None:
            # Later, since one of its own buttons may be what was pressed.
            self._banner.grid_forget()
            self.after_idle(self._banner.destroy)
        self._banner = None
        if text is None:
            return
        self._banner = banner = Box(self.master)
        banner.grid(row=1, column=0, sticky="ew", padx=(look.xs, look.l), pady=(0, look.s))
        Button(banner, "Show all", partial(self._pick, None, None), "quiet").pack(side="right")
        for title, action in reversed(actions):
            Button(banner, title, action).pack(side="right", padx=(0, look.xs))
        label = Text(banner, words.plain(text), "strong", look.colours.accent_text, "shorten")
        label.pack(side="left", fill="x", expand=True, padx=(0, look.s))
