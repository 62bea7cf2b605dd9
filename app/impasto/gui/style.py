"""Colours, sizes, fonts and icons. Every length in the window goes through `look`.

customtkinter's own themes and scaling are not used: they poll, and they redraw widget by widget.
A change of theme or scale builds the page anew instead.
"""

import math
import sys
import tkinter as tk
import tomllib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from tkinter import font as tkfont
from typing import Literal

from PIL import Image, ImageDraw, ImageTk

from impasto.gui.words import elided
from impasto_resources import RESOURCES
from impasto_system.text import valid_unicode

Role = Literal["title", "figure", "heading", "strong", "body", "small", "mono"]

_THEME = tomllib.loads((RESOURCES / "theme.toml").read_text(encoding="utf-8"))
_REGULAR, _MEDIUM, _MONO = {
    "win32": ("Segoe UI", "Segoe UI Semibold", "Consolas"),
    "darwin": ("Helvetica Neue", "Helvetica Neue Medium", "Menlo"),
}.get(sys.platform, ("Roboto", "Roboto Medium", "DejaVu Sans Mono"))
_FONTS: dict[Role, tuple[str, int]] = {
    "title": (_MEDIUM, 24),
    "figure": (_MEDIUM, 20),
    "heading": (_MEDIUM, 16),
    "strong": (_MEDIUM, 14),
    "body": (_REGULAR, 14),
    "small": (_REGULAR, 12),
    "mono": (_MONO, 12),
}
# Pillow draws without smoothing, so shapes are drawn this much larger and then reduced.
_OVERSIZE = 4


@dataclass(frozen=True)
class Colours:
    sidebar: str
    page: str
    card: str
    field: str
    raised: str
    hover: str
    line: str
    text: str
    muted: str
    faint: str
    accent: str
    accent_hover: str
    accent_text: str
    accent_soft: str
    on_accent: str
    good: str
    good_soft: str
    bad: str
    bad_soft: str
    others: list[str]


def _cached(draw: Callable[..., Image.Image]) -> Callable[..., ImageTk.PhotoImage]:
    """Convert a Look method's image to a PhotoImage, cached until the theme or scale changes."""

    def get(look: "Look", *arguments: Hashable) -> ImageTk.PhotoImage:
        if (key := (draw, *arguments)) not in look.images:
            look.images[key] = ImageTk.PhotoImage(draw(look, *arguments))
        return look.images[key]

    return get


class Look:
    """The present theme and scale."""

    def __init__(self) -> None:
        self._has_thin_roboto: bool | None = None
        self.choose(is_light=False, scale=1)

    def choose(self, *, is_light: bool, scale: float) -> None:
        self.colours, self.scale = Colours(**_THEME["light" if is_light else "dark"]), scale
        # All padding and gaps use these five sizes.
        self.xs, self.s, self.m, self.l, self.xl = (self.px(n) for n in (4, 8, 12, 16, 24))
        self.control_height, self.radius = 2 * self.px(17), self.px(8)
        self._measures: dict[Role, tk.Label] = {}
        self.images: dict[Hashable, ImageTk.PhotoImage] = {}

    def px(self, length: float) -> int:
        return max(1, round(length * self.scale))

    def named_font(self, role: Role) -> tuple[str, int]:
        """Return a font in the only form that customtkinter takes."""
        family, size = _FONTS[role]
        return family, -self.px(size)

    def font(self, role: Role) -> tuple[str, int] | str:
        family, size = self.named_font(role)
        if self._has_thin_roboto is None:
            self._has_thin_roboto = "Roboto Light" in tkfont.families()
        if family == "Roboto" and not self._has_thin_roboto:
            # Tk asks fontconfig for "medium" when it means normal, and gets the headings' font.
            return f"-*-roboto-light-r-normal--{-size}-*-*-*-*-*-*-*"
        return family, size

    def width_of(self, text: str, role: Role) -> int:
        if role not in self._measures:
            # This hidden label keeps the font loaded, or Tk would reload it for each measurement.
            self._measures[role] = tk.Label(font=self.font(role))
        return int(self._measures[role].tk.call("font", "measure", self.font(role), text))

    def shortened(self, text: str, role: Role, width: int) -> str:
        """Cut `text` to one line of `width` pixels."""
        shown = text = " ".join(valid_unicode(text[:400]).split())
        length = len(text)
        while length and (found := self.width_of(shown, role)) > width:
            length = min(length - 1, length * max(0, width) // found)
            shown = elided(text, length)
        return shown

    @_cached
    def icon(self, name: str, colour: str, side: int = 20) -> Image.Image:
        size = self.px(side) * _OVERSIZE
        mask, unit = Image.new("L", (size, size)), size / 24
        pen, reach = ImageDraw.Draw(mask), unit * 0.95
        for stroke in _THEME["icons"][name]:
            points = [(x * unit, y * unit) for x, y in _points(stroke)]
            pen.line(points, 255, round(2 * reach))
            for x, y in points:
                pen.ellipse((x - reach, y - reach, x + reach, y + reach), 255)
        return _inked(mask, colour)

    @_cached
    def logo(self, side: int) -> Image.Image:
        with Image.open(RESOURCES / "icon.png") as icon:
            return icon.resize((self.px(side),) * 2, Image.Resampling.LANCZOS)

    @_cached
    def plate(self, size: tuple[int, int], colour: str, behind: str) -> Image.Image:
        """Draw a rounded rectangle for a canvas, whose own shapes have jagged edges."""
        return rounded(Image.new("RGB", size, colour), self.radius, behind)

    @_cached
    def ring(self, side: int, radius: int) -> Image.Image:
        """Draw the frame around a selected picture."""
        mask, end = Image.new("L", (side * _OVERSIZE,) * 2), side * _OVERSIZE - 1
        ImageDraw.Draw(mask).rounded_rectangle(
            (0, 0, end, end), radius * _OVERSIZE, None, 255, self.px(3) * _OVERSIZE
        )
        return _inked(mask, self.colours.accent)


def _points(stroke: list[float] | dict[str, list[float]]) -> list[tuple[float, float]]:
    """Return the points of one of an icon's strokes, which theme.toml explains."""
    if isinstance(stroke, list):
        return list(zip(stroke[::2], stroke[1::2], strict=True))
    x, y, radius, first, last = stroke["arc"]
    angles = (math.radians(first + (last - first) * part / 32) for part in range(33))
    return [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]


def _inked(oversized_mask: Image.Image, colour: str) -> Image.Image:
    mask = oversized_mask.reduce(_OVERSIZE)
    picture = Image.new("RGBA", mask.size, colour)
    picture.putalpha(mask)
    return picture


def rounded(picture: Image.Image, radius: int, behind: str) -> Image.Image:
    """Round the corners by painting the colour `behind` over them: Tk draws transparency slowly."""
    radius = max(1, min(radius, min(picture.size) // 2))
    side = radius * _OVERSIZE
    corner = Image.new("L", (side, side), 255)
    ImageDraw.Draw(corner).ellipse((0, 0, 2 * side, 2 * side), 0)
    corner = corner.reduce(_OVERSIZE)
    right, bottom = picture.width - radius, picture.height - radius
    for turn, place in enumerate(((0, 0), (0, bottom), (right, bottom), (right, 0))):
        picture.paste(behind, place, corner.rotate(90 * turn))
    return picture


def background(widget: tk.Misc) -> str:
    return str(tk.Misc.cget(widget, "bg"))


look = Look()
