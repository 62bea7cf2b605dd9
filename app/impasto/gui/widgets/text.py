"""Labels, cards, notices and page headers."""

import tkinter as tk
from typing import Literal

from impasto.gui import words
from impasto.gui.style import Role, background, look
from impasto.gui.toolkit import ctk
from impasto.gui.widgets.controls import Button, Buttons
from impasto.gui.widgets.layout import Box, Slot, at_left, at_right, fill, stack
from impasto_system.errors import ImpastoError
from impasto_system.text import valid_unicode

Fit = Literal["whole", "wrap", "shorten"]
Tone = Literal["note", "good", "bad"]


class Text(tk.Label):
    """A label. With `fit` "wrap" or "shorten" it requests no width, so lay it out to fill."""

    def __init__(
        self,
        parent: tk.Misc,
        text: str = "",
        role: Role = "body",
        colour: str | None = None,
        fit: Fit = "whole",
    ) -> None:
        self._text, self._role, self._fit, self._width = valid_unicode(text), role, fit, 0
        self._colour = self._usual_colour = colour or look.colours.text
        super().__init__(parent, text=self._text, font=look.font(role), fg=self._colour)
        self.configure(bg=background(parent), anchor="w", justify="left", bd=0, padx=0, pady=0)
        if fit != "whole":
            self.configure(width=1)
            self.bind("<Configure>", self._resized)

    def set(self, text: str | ImpastoError, colour: str | None = None) -> None:
        """Show `text` in `colour`, or else in the colour that the label was made with."""
        text, colour = valid_unicode(words.message(text)), colour or self._usual_colour
        if (text, colour) != (self._text, self._colour):
            self._text, self._colour = text, colour
            self._show()

    def _resized(self, event: tk.Event) -> None:
        if event.width != self._width and event.width > look.xl:
            self._width = event.width
            self._show()

    def _show(self) -> None:
        text = self._text
        if self._fit == "shorten" and self._width:
            text = look.shortened(text, self._role, self._width)
        wrap_at = self._width if self._fit == "wrap" else 0
        self.configure(text=text, fg=self._colour, wraplength=wrap_at)


def hint(parent: tk.Misc, text: str = "", role: Role = "small", fit: Fit = "wrap") -> Text:
    return Text(parent, text, role, look.colours.muted, fit)


def footnote(parent: tk.Misc, text: str = "") -> Text:
    """Pack a hint below a control."""
    return stack(hint(parent, text), look.px(6))


class Problem(Slot):
    """An error beside its field. It takes no room while there is none."""

    def set(self, error: str | ImpastoError | None) -> None:
        text = words.message(error) if error else None
        if self.renew(text) and text:
            stack(Text(self, text, "small", look.colours.bad, "wrap"), look.xs)


class Card(Box):
    """A rounded panel. Its children go into `body`."""

    def __init__(
        self,
        parent: tk.Misc,
        title: str = "",
        colour: str | None = None,
        pad: int | None = None,
        outline: str | None = None,
    ) -> None:
        super().__init__(parent)
        colour, pad = colour or look.colours.card, pad or look.l
        surface = ctk.CTkFrame(self, 1, 1, corner_radius=look.px(10), fg_color=colour)
        if outline:
            surface.configure(border_width=look.px(1), border_color=outline)
        surface.place(relwidth=1, relheight=1)
        self.body = fill(Box(self, colour), padx=pad, pady=pad)
        if title:
            stack(Text(self.body, title, "heading"), below=look.s)


class Notice(Card):
    """A tinted message. Further buttons go into `actions`."""

    def __init__(
        self,
        parent: tk.Misc,
        tone: Tone,
        headline: str,
        more: str = "",
        buttons: Buttons | None = None,
        floats: bool = False,
    ) -> None:
        colours = look.colours
        ink, paper, icon = {
            "note": (colours.accent_text, colours.accent_soft, "info"),
            "good": (colours.good, colours.good_soft, "done"),
            "bad": (colours.bad, colours.bad_soft, "error"),
        }[tone]
        super().__init__(parent, colour=paper, pad=look.m, outline=ink if floats else None)
        at_left(tk.Label(self.body, image=look.icon(icon, ink), bg=paper, bd=0), after=look.m)
        self.actions = at_right(Box(self.body))
        for title, command in (buttons or {}).items():
            at_left(Button(self.actions, title, command), look.s)
        Text(self.body, headline, "strong", ink, "wrap").pack(fill="x", expand=True)
        if more:
            stack(Text(self.body, more, fit="wrap"), look.xs)


class Header(Box):
    """A page's title and one line about it. Buttons go into `actions`."""

    def __init__(self, page: tk.Misc, title: str, line: str = "") -> None:
        super().__init__(page, height=look.control_height)
        self.pack_propagate(False)
        self.actions = at_right(Box(self), look.l)
        at_left(Text(self, title, "title"))
        self.line = hint(self, line, "body", "shorten")
        self.line.pack(side="left", fill="x", expand=True, padx=(look.l, 0), pady=(look.px(6), 0))
        stack(self, below=look.l)


class EmptyState(Box):
    """The placeholder of an empty page: an icon and an explanation. Buttons go into `actions`."""

    def __init__(self, parent: tk.Misc, icon: str, headline: str, more: str) -> None:
        super().__init__(parent)
        middle = Box(self)
        middle.place(relx=0.5, rely=0.44, anchor="center", width=look.px(460))
        picture = look.icon(icon, look.colours.accent_text, 56)
        tk.Label(middle, image=picture, bg=background(self)).pack()
        Text(middle, headline, "figure").pack(pady=(look.l, look.s))
        stack(hint(middle, more, "body")).configure(anchor="center", justify="center")
        self.actions = Box(middle)
        self.actions.pack(pady=(look.xl, 0))
