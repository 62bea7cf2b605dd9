"""One picture, large, with the part that training sees and its caption."""

import tkinter as tk
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps, ImageTk

from impasto.dataset.editing.painting import veiled
from impasto.dataset.examples.buckets import Framing
from impasto.dataset.folders.masks import read_mask
from impasto.dataset.media.pictures import Size, read_picture
from impasto.gui import words
from impasto.gui.jobs import Job, Jobs
from impasto.gui.pages.data.tokens import TokenLabel
from impasto.gui.state.gallery import Entry
from impasto.gui.style import look, rounded
from impasto.gui.widgets.controls import Action, Button, Lines, MenuButton, MenuItems
from impasto.gui.widgets.pictures import resized
from impasto.gui.widgets.scrolling import Drawing
from impasto.gui.widgets.text import Box, Card, Problem, Text, hint

_BY = "\N{MULTIPLICATION SIGN}"
_Wanted = tuple[Entry, Framing | None, Size]


class Preview(Drawing):
    def __init__(self, parent: tk.Misc, jobs: Jobs) -> None:
        super().__init__(parent)
        self._jobs = jobs
        self._subject: tuple[Entry, Framing | None] | None = None
        self._loaded: _Wanted | None = None
        self._picture: ImageTk.PhotoImage | None = None
        self._job: Job | None = None

    def show(self, entry: Entry | None, framing: Framing | None) -> None:
        self._subject = (entry._replace(caption=""), framing) if entry and entry.size else None
        self.redraw()

    def draw(self) -> None:
        if self._subject is None:
            icon = look.icon("data", look.colours.line, 56)
            self.canvas.create_image(self.width // 2, self.height // 2, image=icon)
            return
        wanted = (*self._subject, (self.width, self.height))
        if self._picture:
            self.canvas.create_image(self.width // 2, self.height // 2, image=self._picture)
        # One at a time, so that a held-down arrow key does not pile up work.
        if wanted != self._loaded and not (self._job and self._job.is_going):
            self._job = self._jobs.run(
                self,
                lambda _: _render(wanted, self.paper),
                lambda picture: self._arrived(wanted, picture),
                failed=lambda _: self._arrived(wanted, None),
            )

    def _arrived(self, wanted: _Wanted, picture: Image.Image | None) -> None:
        self._loaded, self._picture = wanted, ImageTk.PhotoImage(picture) if picture else None
        self.redraw()


def _render(wanted: _Wanted, behind: str) -> Image.Image:
    entry, framing, box = wanted
    picture = resized(read_picture(entry.file, box), box, cover=False)
    if entry.mask:
        picture = veiled(picture, read_mask(entry.mask, entry.file, picture.size))
    if framing and framing.scaled != framing.bucket:
        scale = picture.width / framing.scaled[0]
        left, top = (round(edge * scale) for edge in framing.crop)
        kept = (left, top, picture.width - left, picture.height - top)
        whole, picture = picture, picture.point(lambda level: level // 3)
        picture.paste(whole.crop(kept), kept)
        ImageDraw.Draw(picture).rectangle((left, top, kept[2] - 1, kept[3] - 1), None, "white")
    if entry.before:
        _inset(picture, Path(entry.before))
    return rounded(picture, look.xs, behind)


def _inset(picture: Image.Image, before: Path) -> None:
    box = picture.width * 2 // 5 + 1, picture.height * 2 // 5 + 1
    small = resized(read_picture(before, box), box, cover=False)
    picture.paste(ImageOps.expand(small, look.px(1), "white"), (look.s, look.s))


class Inspector(Card):
    def __init__(
        self,
        parent: tk.Misc,
        jobs: Jobs,
        edited: Callable[[str], None],
        *,
        share: Action,
        paint: Action,
        leave_out: Action,
        split_menu: Callable[[], MenuItems],
    ) -> None:
        super().__init__(parent)
        body = self.body
        body.columnconfigure(0, weight=1)
        body.rowconfigure(0, weight=1)
        self._preview = Preview(body, jobs)
        self._name = Text(body, "", "strong", fit="shorten")
        self._facts = hint(body)
        self._split = Box(body)
        MenuButton(self._split, "Validation", split_menu).pack(side="right", padx=(look.s, 0))
        self._standing = hint(self._split)
        self._standing.pack(side="left", fill="x", expand=True)
        self._problem = Problem(body)
        self._editor = Box(body)
        self.caption = Lines(self._editor, 3, edited)
        self.caption.pack(fill="x")
        self.tokens = TokenLabel(self._editor, jobs)
        self.tokens.pack(side="right", padx=(look.s, 0), pady=(look.xs, 0))
        self.status = hint(self._editor, fit="shorten")
        self.status.pack(fill="x", pady=(look.xs, 0))
        self._share = Button(body, "", share)
        actions = Box(body)
        self._paint = Button(actions, "Paint mask", paint)
        self._paint.pack(side="left")
        self._leave_out = Button(actions, "Leave out", leave_out)
        self._leave_out.pack(side="right")
        parts: list[tk.Widget] = [self._preview, self._name, self._facts, self._split]
        parts += [self._problem, self._editor, self._share, actions]
        for row, (part, above) in enumerate(zip(parts, (0, 3, 1, 1, 0, 2, 2, 2), strict=True)):
            part.grid(row=row, sticky="nsew", pady=(above * look.xs, 0))
        self.show(None, None, "")
        self.show_standing(None)
        self.offer_to_share(0)

    def show(self, entry: Entry | None, framing: Framing | None, caption: str) -> None:
        self._preview.show(entry, framing)
        self._name.set(entry.path if entry else "No picture is selected")
        self._facts.set(_facts(entry, framing) if entry else "")
        is_skipped = entry and entry.problem and not entry.left_out
        self._problem.set(f"Skipped. {entry.problem}" if entry and is_skipped else None)
        self._paint.set(enabled=bool(entry and not entry.problem))
        if entry and not entry.problem:
            self._editor.grid()
            self.caption.show(words.showable(caption))
            self.say("Enter saves and goes on." if caption else _advice(entry))
        else:
            self._editor.grid_remove()

    def show_standing(self, text: str | None, is_bad: bool = False) -> None:
        """Its side of the split. None for a picture that is on neither."""
        if text:
            self._standing.set(
                words.plain(text), look.colours.bad if is_bad else look.colours.muted
            )
            self._split.grid()
        else:
            self._split.grid_remove()

    def say(self, text: str, colour: str | None = None) -> None:
        self.status.set(text, colour or look.colours.muted)

    def offer_to_leave_out(self, count: int, is_left_out: bool) -> None:
        how_many = f" {count:,}" if count > 1 else ""
        text = f"Bring{how_many} back" if is_left_out else f"Leave{how_many} out"
        self._leave_out.set(text, enabled=count > 0)

    def offer_to_share(self, count: int) -> None:
        if count:
            self._share.set(f"Copy to {count:,} selected with no caption")
            self._share.grid()
        else:
            self._share.grid_remove()


def _advice(entry: Entry) -> str:
    if entry.before:
        return "Write the edit as an instruction."
    return "Say what happens in the clip." if entry.timing else "Say what is in the picture."


def _facts(entry: Entry, framing: Framing | None) -> str:
    if entry.size is None:
        return ""
    facts = f"{entry.size[0]} {_BY} {entry.size[1]}"
    if entry.timing:
        facts += f", {entry.timing}"
    if entry.left_out:
        return f"{facts}, left out of training. Its file is untouched."
    if framing is None:
        return facts
    (width, height), (whole_width, whole_height) = framing.bucket, framing.scaled
    cut = 1 - width * height / (whole_width * whole_height)
    facts += f", trains at {width} {_BY} {height}"
    if cut >= 0.005:
        facts += f" with {words.percent(cut)} cut off"
    if entry.before:
        return f"{facts}. Inset: before the edit"
    return f"{facts}, as regularisation" if entry.is_prior else facts
