"""The dialog for a LoRA's strengths by block: a bar to drag for each, and the same as text."""

import contextlib
import itertools
import tkinter as tk
from collections.abc import Callable, Sequence

from impasto.adapters.block_strengths import Block, as_text, spans_of, strengths_of
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field
from impasto.gui.widgets.dialogs import Dialog
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.layout import Box, at_right, stack, stretch
from impasto.gui.widgets.text import footnote
from impasto.settings.overrides import BadSetting

_ABOUT = (
    "Drag across the bars, or type below. When you like a picture, right-click it to save the "
    "LoRA at those strengths."
)
# What a bar can be dragged to. Any other strength can be typed.
_HIGHEST, _NOTCH = 2, 0.1


def ask_for_blocks(parent: tk.Misc, name: str, blocks: Sequence[Block], text: str) -> str | None:
    """Return the new rules, or None on Cancel."""

    def typed(rules: str) -> None:
        # What is wrong with them is told on Apply.
        with contextlib.suppress(BadSetting):
            bars.show(strengths_of(blocks, rules))

    def reset() -> None:
        field.show("")
        typed("")

    title = f"Strengths by block: {look.shortened(name, 'heading', look.px(260))}"
    dialog = Dialog(parent, title, _ABOUT)
    bars = stack(_Bars(dialog.body, blocks, lambda values: field.show(as_text(values))), look.s)
    row = stack(Box(dialog.body), look.m)
    at_right(Button(row, "All at 1", reset, "quiet"), look.s)
    field = stretch(Field(row, f"Like {spans_of(blocks)[0]}=0.5", typed))
    footnote(dialog.body, f"It has {', '.join(spans_of(blocks))}.")
    field.show(text)
    typed(text)
    return dialog.wait({"Apply": lambda: as_text(strengths_of(blocks, field.get()))}, field)


class _Bars(Drawing):
    def __init__(
        self,
        parent: tk.Misc,
        blocks: Sequence[Block],
        changed: Callable[[dict[Block, float]], None],
    ) -> None:
        super().__init__(parent, look.px(200))
        self.canvas.configure(width=look.px(720))
        self._strengths, self._changed = dict.fromkeys(blocks, 1.0), changed
        self._top, self._bottom = look.px(24), look.px(176)
        # Each bar's left and right edge in the last drawing.
        self._edges: dict[Block, tuple[int, int]] = {}
        self._pointed: Block | None = None
        self._last_x = 0
        self.canvas.bind("<B1-Motion>", self._drag)
        self.canvas.bind("<Motion>", lambda event: self._point_at(event.x))

    def show(self, strengths: dict[Block, float]) -> None:
        self._strengths = strengths
        self.redraw()

    def draw(self) -> None:
        groups = {n: [*own] for n, own in itertools.groupby(self._strengths, lambda b: b.group)}
        # Each group has room for its name, and the bars share what is left.
        least = {name: look.width_of(name, "small") for name in groups}
        left = float(look.xl)
        spare = (self.width - left - sum(least.values()) - look.m * len(groups)) / len(
            self._strengths
        )
        for strength in range(_HIGHEST + 1):
            self.write(0, self._height_of(strength), str(strength), anchor="w")
        for name, blocks in groups.items():
            pitch = least[name] / len(blocks) + spare
            self.write(left, self._bottom + look.xs, name)
            for block in blocks:
                self._draw_bar(block, round(left), round(left + pitch) - look.px(2))
                left += pitch
            left += look.m
        if pointed := self._pointed:
            told = f"{pointed} = {self._strengths[pointed]:g}"
            self.write(look.xl, 0, told, "strong", fill=look.colours.text)

    def on_click(self, event: tk.Event) -> None:
        self._last_x = event.x
        self._drag(event)

    def _draw_bar(self, block: Block, left: int, right: int) -> None:
        colours, strength = look.colours, self._strengths[block]
        self._edges[block] = left, right
        track = colours.hover if block == self._pointed else colours.raised
        self.block(left, self._top, right, self._bottom, track)
        ink = colours.bad if strength < 0 else colours.faint if strength == 1 else colours.accent
        top = min(self._height_of(min(abs(strength), _HIGHEST)), self._bottom - look.px(2))
        self.block(left, top, right, self._bottom, ink)

    def _height_of(self, strength: float) -> int:
        return round(self._bottom - (self._bottom - self._top) * strength / _HIGHEST)

    def _between(self, start: int, end: int) -> list[Block]:
        return [b for b, (left, right) in self._edges.items() if start <= right + 1 and left <= end]

    def _point_at(self, x: int) -> None:
        self._pointed = next(iter(self._between(x, x)), None)
        self.redraw()

    def _drag(self, event: tk.Event) -> None:
        share = min(max((self._bottom - event.y) / (self._bottom - self._top), 0), 1)
        strength = round(round(_HIGHEST * share / _NOTCH) * _NOTCH, 1)
        # A quick drag skips bars between two events.
        passed = self._between(*sorted((self._last_x, event.x)))
        self._strengths |= dict.fromkeys(passed, strength)
        self._last_x = event.x
        self._point_at(event.x)
        self._changed(self._strengths)
