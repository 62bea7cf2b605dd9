"""The editor for painting loss masks, one picture after another."""

import tkinter as tk
from functools import partial
from pathlib import Path

from PIL import Image

from impasto.dataset.editing.painting import Painting, require_place_for_mask
from impasto.dataset.media import headers
from impasto.dataset.media.parts import Crop, Cut, part_name, read_part
from impasto.dataset.media.pictures import Size
from impasto.gui import words
from impasto.gui.pages.data.easel import ZOOM_STEP, Easel, Layers, Tool
from impasto.gui.state.gallery import Entry, Key
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Command, Tabs
from impasto.gui.widgets.dialogs import Dialog, confirm
from impasto.gui.widgets.layout import Box, at_left, at_right, on_key, stack
from impasto.gui.widgets.text import hint
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_PAINT = "Paint what is to be learned; what stays hatched counts little."
_MOVE = "The wheel zooms, and the right button pans."
_ALL_CUTS = " This mask covers every cut of the clip."
# Each tool's advice. Its key is its first letter.
_TOOLS: dict[Tool, str] = {
    "brush": f"{_PAINT} {_MOVE}",
    "eraser": f"{_PAINT} {_MOVE}",
    "fill": f"Click inside an outline to fill it, or on paint to clear it. {_MOVE}",
    "subject": "Click a subject to keep only it, or with Shift to drop it. "
    "If it touches another, draw a box around it.",
}


def can_be_painted(entry: Entry) -> bool:
    return not entry.problem or entry.has_damaged_mask


def load(entry: Entry) -> Layers:
    """Load the picture and its mask. This is too slow to call on the Tk thread."""
    require_place_for_mask(entry.file)
    assert entry.source_size
    painting = Painting.of(entry.file, entry.source_size, entry.mask, entry.part)
    size = painting.mask.size
    picture = read_part(entry.file, entry.part, size)
    return Layers(painting, picture.resize(size, Image.Resampling.LANCZOS))


def canvas_key(entry: Entry) -> Key:
    """Identify what is painted at a time: a crop, or else a file, whose cuts have one mask."""
    return entry.key if isinstance(entry.part, Crop) else (entry.root, entry.path)


class MaskEditor(Dialog):
    """Edits the masks of `entries`, from the one at `index`. Leaving a picture saves its mask."""

    def __init__(
        self, parent: tk.Misc, entries: list[Entry], index: int, layers: Layers, model: str | None
    ) -> None:
        super().__init__(parent, "Masks")
        self._entries, self._model, self._room = entries, model, _room_in(parent.winfo_toplevel())
        # `_wanted` runs ahead of `index`, past any picture that fails to load.
        self.index = self._wanted = index
        # The masks that were saved, by their pictures' files.
        self.saved: dict[Path, Path] = {}
        # Whether the easel's work is a search or a load, which may be given up.
        self._is_waiting = False
        self._status = stack(hint(self.body, "", "body"), look.s, look.xs)
        bar = stack(Box(self.body), below=look.m)
        self._easel = easel = stack(Easel(self.body, layers, self._room, self._find))
        titles = {tool: tool.title() for tool in _TOOLS}
        tools: Tabs[Tool] = at_left(Tabs(bar, titles, "brush", self._take, "plain"))
        keys: dict[str, Command] = {tool[0]: partial(tools.choose, tool) for tool in _TOOLS}
        for title, pair in {
            "Size": (partial(easel.resize_brush, -1), partial(easel.resize_brush, 1)),
            "Zoom": (partial(easel.zoom, ZOOM_STEP**-2), partial(easel.zoom, ZOOM_STEP**2)),
        }.items():
            at_left(hint(bar, title, "body", "whole"), look.m, look.s)
            for sign, command in zip("\N{MINUS SIGN}+", pair, strict=True):
                at_left(Button(bar, sign, command), after=look.xs)
            names = ("bracketleft", "bracketright") if title == "Size" else ("minus", "plus")
            keys |= zip(names, pair, strict=True)
        at_right(Button(bar, "Undo", easel.undo, "quiet"), look.xs)
        at_right(Button(bar, "Invert", easel.invert, "quiet"))
        keys |= {"equal": keys["plus"], "Key-0": partial(easel.zoom, 0), "Control-z": easel.undo}
        steps = Box(self.body)
        steps.place(relx=1, anchor="ne")
        self._name = at_left(hint(steps, "", "body", "whole"), after=look.s)
        for key, title, distance in (("Left", "Previous", -1), ("Right", "Next", 1)):
            keys[key], tip = partial(self._go, distance), f"Saves this mask ({key})"
            at_left(Button(steps, title, keys[key], tip=tip), look.xs)
        for key, bound in keys.items():
            on_key(self, f"<{key}>", bound)
        self._show_state()

    def edit(self) -> None:
        """Show the editor. It stays open if saving fails."""
        self.wait({"Save mask": self._save_and_close})

    def cancel(self) -> None:
        question = "Discard what you painted?", "This picture's mask stays as it was.", "Discard"
        if self._is_waiting:
            self._settle()
            self._wanted = self.index
        elif not self._easel.painting.is_changed or confirm(self, *question):
            self.destroy()

    def _take(self, tool: Tool) -> None:
        self._easel.take(tool)
        self._show_state()

    def _show_state(self) -> None:
        entry = self._entries[self.index]
        name = look.shortened(part_name(entry.file.name, entry.part), "body", look.px(300))
        self._name.set(f"{name}  ({self.index + 1:,} of {len(self._entries):,})")
        self._status.set(_TOOLS[self._easel.tool] + _ALL_CUTS * isinstance(entry.part, Cut))

    def _failed(self, error: ImpastoError) -> None:
        self._is_waiting = False
        self._status.set(error, look.colours.bad)

    def _settle(self) -> None:
        """Give up a search or a load, and wait for any change to the mask."""
        if self._is_waiting:
            self._easel.work.cancel()
            self._is_waiting = False
            self._show_state()
        elif self._easel.work.is_running:
            self._easel.work.join()

    def _save(self) -> None:
        entry, painting = self._entries[self.index], self._easel.painting
        self.saved[entry.file] = file = painting.save(entry.folder.path, entry.file)
        for index, each in enumerate(self._entries):
            if each.path == entry.path and each.root == entry.root:
                self._entries[index] = each.with_painted_mask(file)

    def _save_and_close(self) -> None:
        self._settle()
        # A picture that was only looked at after others needs no mask.
        if self._easel.painting.is_changed or not self.saved:
            self._save()

    def _go(self, distance: int) -> None:
        def arrived(layers: Layers) -> None:
            self.index, self._is_waiting = wanted, False
            self._easel.show(layers, self._room)
            self._show_state()

        if not 0 <= (wanted := self._wanted + distance) < len(self._entries):
            return
        self._settle()
        try:
            if self._easel.painting.is_changed:
                self._save()
        except ImpastoError as error:
            self._failed(error)
            return
        self._wanted, self._is_waiting, entry = wanted, True, self._entries[wanted]
        self._easel.work.run(lambda _: load(entry), arrived, failed=self._failed)

    def _find(self, box: headers.Box) -> None:
        def find(reporter: Reporter) -> Image.Image:
            from impasto.captioning.boxed_subject import subject_in  # Lazy, for a fast start.

            return subject_in(picture, box, self._model, reporter)

        def found(mask: Image.Image) -> None:
            self._is_waiting = False
            self._easel.painting.replace(mask)
            self._easel.redraw()
            self._show_state()

        def progress(stage: str, done: int, total: int | None) -> None:
            self._status.set(f"{words.progress(stage, done, total)}  Escape stops it.")

        picture, self._is_waiting = self._easel.picture, True
        self._easel.work.run(find, found, failed=self._failed, progress=progress)


def _room_in(window: tk.Misc) -> Size:
    """Return the size left for the picture after the editor's controls."""
    width = min(window.winfo_width() - look.px(120), look.px(1200))
    return width, max(look.px(200), window.winfo_height() - look.px(250))
