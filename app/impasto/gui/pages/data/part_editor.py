"""What the crop editor and the cut editor share: a list of parts, and the current one's caption."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import Literal

from impasto.dataset.media.pictures import Size
from impasto.gui.jobs import SingleJob
from impasto.gui.state.part_drafts import PartDrafts
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Command, Lines
from impasto.gui.widgets.dialogs import Dialog, confirm
from impasto.gui.widgets.drawing import Drawing, RowList
from impasto.gui.widgets.layout import Box, at_bottom, at_right, fill, in_grid, on_key, stack
from impasto.gui.widgets.text import Text, hint
from impasto_system.errors import ImpastoError

Answer = Literal["saved", "next"]
_SIDE_WIDTH = 280
_REFITTED = "This file has been replaced since. Check that these still fit it, and save."


def room_in(window: tk.Misc) -> Size:
    """Return the size that an editor has for its picture."""
    width = min(window.winfo_width() - look.px(_SIDE_WIDTH + 130), look.px(1200))
    return max(look.px(560), width), max(look.px(260), window.winfo_height() - look.px(230))


class PartList(RowList[int]):
    def __init__(self, parent: tk.Misc, drafts: PartDrafts, clicked: Callable[[int], None]) -> None:
        super().__init__(parent, clicked)
        self._drafts, self.pitch = drafts, look.px(44)

    def draw_row(self, row: int, middle: int) -> None:
        part, room = self._drafts.drafts[row].part, self.width - look.l
        ink = look.colours.bad if self._drafts.source.misfit(part) else look.colours.text
        self.write(look.s, middle + 1, f"{row + 1}. {part}", "body", room, anchor="sw", fill=ink)
        caption = " ".join(self._drafts.caption(row).split())
        self.write(look.s, middle + 1, caption or "The file's caption", room=room)


class PartEditor(Dialog):
    """A subclass fills `stage` and `bar`, and calls `changed` after each change to `drafts`."""

    def __init__(self, parent: tk.Misc, drafts: PartDrafts, noun: str, while_empty: str) -> None:
        name = look.shortened(drafts.source.file.name, "heading", look.px(320))
        super().__init__(parent, f"{noun.capitalize()} {name}")
        self.drafts, self._noun, self._while_empty = drafts, noun, while_empty
        self._saving = SingleJob(self)
        self._resting_place: tk.Misc = self
        columns = stack(Box(self.body))
        columns.columnconfigure(1, minsize=look.px(_SIDE_WIDTH))
        self.bar = in_grid(Box(columns), 0, pady=(0, look.m))
        self.stage = in_grid(Box(columns), 1)
        self._tools = in_grid(Box(columns), 0, 1, padx=(look.l, 0), pady=(0, look.m))
        side = in_grid(Box(columns), 1, 1, padx=(look.l, 0))
        side.pack_propagate(False)
        at_right(Button(self._tools, "", self._undo, "quiet", "undo", "Undo (Ctrl+Z)"))
        self._remove = at_right(Button(self._tools, "Remove", self.remove), after=look.xs)
        self.note = at_bottom(hint(side), look.s)
        self._lines = at_bottom(Lines(side, 3, self._typed), look.xs)
        self._caption_title = at_bottom(Text(side, "", "strong"), look.s)
        self._list = fill(PartList(side, drafts, self.select))

    def add_tool(self, title: str, command: Command, tip: str) -> None:
        at_right(Button(self._tools, title, command, icon="plus", tip=tip), after=look.xs)

    def take_keys(self, drawing: Drawing, keys: dict[str, Command]) -> None:
        """Make keys work anywhere but in the caption. `drawing` is where the focus rests."""

        def press(command: Command, event: tk.Event) -> None:
            widget = event.widget
            presses_a_button = event.keysym == "space" and isinstance(widget.master, Button)
            if not isinstance(widget, tk.Text) and not (
                presses_a_button and isinstance(widget, tk.Canvas)
            ):
                command()

        self._resting_place = drawing.canvas
        on_key(drawing.canvas, "<Return>", self._lines.text.focus_set)
        for key, command in (keys | {"<Delete>": self.remove, "<Control-z>": self._undo}).items():
            self.bind(key, partial(press, command))

    def edit(self, has_next: bool) -> Answer | None:
        """Show the editor until it is saved or cancelled. It stays open if saving fails."""
        self.changed()
        answers = {"Save": partial(self._save, "saved")}
        if has_next:
            answers["Save and next"] = partial(self._save, "next")
        answer: Answer | None = self.wait(answers, self._resting_place)
        return answer

    def leave_caption(self) -> None:
        """Take in what was typed, before another part may become the current one."""
        self._lines.flush()
        self._resting_place.focus_set()

    def select(self, index: int) -> None:
        self.leave_caption()
        self.drafts.current = index
        self.changed()

    def remove(self) -> None:
        self.leave_caption()
        self.drafts.begin_step()
        self.drafts.remove()
        self.changed()

    def changed(self) -> None:
        drafts, at = self.drafts, self.drafts.current
        self._list.show(range(len(drafts.drafts)), at, self._while_empty)
        self._list.keep_in_view((at or 0) * self._list.pitch, self._list.pitch)
        self._lines.show("" if at is None else drafts.caption(at))
        self._lines.text.configure(state="disabled" if at is None else "normal")
        self._caption_title.set("Caption" if at is None else f"Caption of {self._noun} {at + 1}")
        self._remove.set(enabled=at is not None)
        if problem := drafts.part and drafts.source.misfit(drafts.part):
            self.note.set(problem, look.colours.bad)
        elif drafts.were_refitted:
            self.note.set(_REFITTED, look.colours.accent_text)
        else:
            self.note.set("With none of its own, it has the file's caption.")

    def cancel(self) -> None:
        self.leave_caption()
        question = f"Discard these {self._noun}s?", "The file keeps what it had.", "Discard"
        if not self._saving.is_running and (not self.drafts.is_changed or confirm(self, *question)):
            self.destroy()

    def _typed(self, text: str) -> None:
        self.drafts.type(text)
        self._list.redraw()

    def _undo(self) -> None:
        self.leave_caption()
        self.drafts.undo()
        self.changed()

    def _save(self, answer: Answer) -> Literal[False]:
        def fail(error: ImpastoError) -> None:
            self.note.set(error, look.colours.bad)

        self.leave_caption()
        parts = self.drafts.parts
        if unfit := [at for at, part in enumerate(parts) if self.drafts.source.misfit(part)]:
            self.select(unfit[0])
        elif not self._saving.is_running:
            done = partial(self.answer, lambda: answer)
            save = self.drafts.save
            self._saving.run(lambda _: save(), lambda _: done(), failed=fail, must_finish=True)
        return False
