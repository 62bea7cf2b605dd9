"""A line chart of values by step."""

import tkinter as tk
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image, ImageColor, ImageDraw, ImageTk

from impasto.gui.state.curves import Points, round_ticks, stretches
from impasto.gui.style import look
from impasto.gui.widgets.drawing import Drawing

_Place = Callable[[float, float], tuple[float, float]]


@dataclass(frozen=True)
class Line:
    points: Points
    colour: str
    is_faint: bool = False
    has_dots: bool = False
    best_step: int | None = None
    # The steps after which the values are no longer comparable with earlier ones.
    breaks: tuple[int, ...] = ()


class Chart(Drawing):
    def __init__(self, parent: tk.Misc, while_empty: str, scale: Sequence[float]) -> None:
        """Create a chart whose y axis always includes the values in `scale`."""
        super().__init__(parent)
        self._scale, self._while_empty, self._last_step = scale, while_empty, 1
        self._lines: list[Line] = []
        self._place: _Place | None = None
        self.canvas.bind("<Motion>", self._point_at)
        self.canvas.bind("<Leave>", lambda _: self.canvas.delete("reading"))

    def show(self, lines: Sequence[Line], last_step: int | None) -> None:
        """Draw these lines. Hovering shows the values of the last one."""
        drawn = [line for line in lines if line.points]
        last = int(max([1, last_step or 0, *(line.points[-1][0] for line in drawn)]))
        if (drawn, last) != (self._lines, self._last_step):
            self._lines, self._last_step = drawn, last
            self.redraw()

    def draw(self) -> None:
        self._place = None
        if not self._lines:
            self.write_in_middle(self._while_empty)
            return
        values = [*self._scale, *(loss for line in self._lines for _, loss in line.points)]
        margin = (max(values) - min(values)) * 0.1 or abs(values[0]) * 0.1 or 1
        low, high = min(values) - margin, max(values) + margin
        ticks = round_ticks(low, high, max(5, self.height // look.px(36)))
        left = max(look.width_of(f"{tick:g}", "small") for tick in [0, *ticks]) + look.m
        right, bottom = self.width - look.l, self.height - look.px(20)

        def place(step: float, loss: float) -> tuple[float, float]:
            x = left + (right - left) * step / self._last_step
            return x, bottom - (bottom - look.xs) * (loss - low) / (high - low)

        self._place = place
        self._picture = ImageTk.PhotoImage(self._paint(place, ticks))
        self.paste(0, 0, self._picture)
        for tick in ticks:
            self.write(left - look.s, place(0, tick)[1], f"{tick:g}", anchor="e")
        for x in (place(at, low)[0] for at in self._lines[-1].breaks):
            self.canvas.create_line(x, 0, x, bottom, fill=look.colours.muted, dash=(3, 3))
        most = min(self._last_step, max(2, self.width // look.px(80)))
        for step in round_ticks(0, self._last_step, most):
            label = f"{step / 1000:g}k" if step >= 10_000 else f"{step:.0f}"
            self.write(place(step, low)[0], self.height, label, anchor="s")

    def _paint(self, place: _Place, ticks: list[float]) -> Image.Image:
        """Draw the grid and the lines with Pillow, since Tk's own are jagged."""
        over = 3 if look.scale < 1.5 else 2
        picture = Image.new("RGB", (self.width * over, self.height * over), self.paper)
        pen = ImageDraw.Draw(picture)

        def at(step: float, loss: float) -> tuple[float, float]:
            x, y = place(step, loss)
            return x * over, y * over

        def dot(point: tuple[float, float], radius: float, colour: str) -> None:
            pen.circle(at(*point), radius * look.scale * over, colour)

        for tick in ticks:
            pen.line([at(0, tick), at(self._last_step, tick)], look.colours.line, over)
        for line in self._lines:
            colour = _faded(line.colour, self.paper) if line.is_faint else line.colour
            width = look.px(1 if line.is_faint else 2) * over
            for stretch in stretches(line.points, line.breaks):
                pen.line([at(*point) for point in stretch], colour, width)
                if len(stretch) == 1 or (line.has_dots and len(line.points) <= 60):
                    for point in stretch:
                        dot(point, 3, colour)
            if best := next((p for p in line.points if p[0] == line.best_step), None):
                dot(best, 7, look.colours.good)
                dot(best, 4.5, self.paper)
        return picture.reduce(over)

    def _point_at(self, event: tk.Event) -> None:
        self.canvas.delete("reading")
        if (place := self._place) is None:
            return
        step, loss = min(self._lines[-1].points, key=lambda p: abs(place(*p)[0] - event.x))
        x, colours = round(place(step, loss)[0]), look.colours
        self.canvas.create_line(
            x, 0, x, self.height - look.px(20), fill=colours.muted, tags="reading"
        )
        anchor, shift = ("ne", -look.s) if x > self.width / 2 else ("nw", look.s)
        text = f" step {step:,.0f}: {loss:.4g} "
        label = self.write(x + shift, 0, text, anchor=anchor, fill=colours.text, tags="reading")
        self.canvas.create_rectangle(
            self.canvas.bbox(label), fill=colours.raised, width=0, tags="reading"
        )
        self.canvas.tag_raise(label)


def _faded(colour: str, paper: str) -> str:
    pairs = zip(ImageColor.getrgb(colour), ImageColor.getrgb(paper), strict=True)
    return "#" + "".join(f"{round(0.3 * ink + 0.7 * behind):02x}" for ink, behind in pairs)
