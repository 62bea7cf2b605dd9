"""The message bar: one message at a time, floating over whichever page is in front."""

import tkinter as tk
from functools import partial

from impasto.gui.jobs import Timer
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Buttons, Command
from impasto.gui.widgets.layout import Box, at_left, fill
from impasto.gui.widgets.text import Notice, Tone

GOOD_NEWS_MS = 8000
# At a scale of 100 %. The right of a page stays free: Start training is there.
_WIDEST, _FREE_AT_RIGHT, _NARROWEST = 720, 400, 320


class MessageBar(Box):
    def __init__(self, stage: tk.Widget) -> None:
        """`stage` is the frame that holds the pages."""
        super().__init__(stage.master)
        self._stage = stage
        self._message: tuple[str, str] | None = None
        self._raised_by = 0
        self._good_news = Timer(self, self.dismiss)
        stage.bind("<Configure>", lambda _: self._place(), add=True)

    def tell(self, headline: str, more: str, tone: Tone, buttons: Buttons | None) -> None:
        def press(command: Command) -> None:
            self.dismiss()
            command()

        # An error that recurs twice a second must not flicker.
        if tone == "bad" and (headline, more) == self._message:
            return
        self.dismiss()
        self._message = headline, more
        closing = {title: partial(press, command) for title, command in (buttons or {}).items()}
        notice = fill(Notice(self, tone, headline, more, closing, floats=True))
        at_left(Button(notice.actions, "", self.dismiss, "quiet", "close", "Dismiss"), look.s)
        self._place()
        if tone == "good" and not buttons:
            self._good_news.restart(GOOD_NEWS_MS)

    def withdraw(self, headline: str) -> None:
        """Dismiss the message with this headline, if it is still shown."""
        if self._message and self._message[0] == headline:
            self.dismiss()

    def dismiss(self) -> None:
        self._message = None
        self._good_news.cancel()
        self.place_forget()
        self.clear()

    def stay_above(self, widget: tk.Widget | None) -> None:
        """Keep clear of a widget at the bottom of the page, for as long as that is shown."""
        height = widget.winfo_height() + look.l if widget and widget.winfo_viewable() else 0
        if height != self._raised_by:
            self._raised_by = height
            self._place()

    def _place(self) -> None:
        if self._message:
            room = self._stage.winfo_width() - look.px(_FREE_AT_RIGHT)
            width = max(look.px(_NARROWEST), min(look.px(_WIDEST), room))
            y = look.s - self._raised_by
            self.place(in_=self._stage, x=-look.s, y=y, rely=1, anchor="sw", width=width)
