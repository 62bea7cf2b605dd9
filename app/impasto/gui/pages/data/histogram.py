"""How many pictures train at each size."""

import tkinter as tk

from impasto.dataset.media.pictures import Size
from impasto.gui.style import look
from impasto.gui.widgets.scrolling import Drawing


class Histogram(Drawing):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent, look.px(64))
        self._buckets: dict[Size, int] = {}

    def show(self, buckets: dict[Size, int]) -> None:
        self._buckets = buckets
        self.redraw()

    def draw(self) -> None:
        if not self._buckets:
            return
        pitch = min(look.px(80), self.width // len(self._buckets))
        is_tight = pitch < look.px(72)
        line = look.px(15)
        floor = self.height - line * (2 if is_tight else 1) - look.px(2)
        most, half = max(self._buckets.values()), min(look.px(22), pitch // 2 - look.px(2))
        for index, ((width, height), count) in enumerate(self._buckets.items()):
            x = index * pitch + pitch // 2
            top = floor - max(look.px(2), (floor - line) * count // most)
            self.canvas.create_rectangle(
                x - half, top, x + half, floor, fill=look.colours.accent, width=0
            )
            self.write(x, top, f"{count:,}", anchor="s", fill=look.colours.text)
            if pitch >= look.px(30) or index % 2 == 0:
                between = "\n" if is_tight else " \N{MULTIPLICATION SIGN} "
                self.write(x, self.height, f"{width}{between}{height}", anchor="s")
