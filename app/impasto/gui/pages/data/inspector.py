"""The inspector: a large preview of one picture with its training crop, mask and caption."""

import tkinter as tk
from collections.abc import Callable
from dataclasses import replace

from PIL import Image, ImageDraw, ImageOps, ImageTk

from impasto.dataset.editing.painting import veiled
from impasto.dataset.editing.save_caption import tidy
from impasto.dataset.examples.buckets import Framing
from impasto.dataset.folders.masks import read_mask
from impasto.dataset.media.parts import Cut, read_part
from impasto.dataset.media.pictures import Size
from impasto.gui import words
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.data.caption_editor import CaptionEditor
from impasto.gui.pages.data.part_tools import PartTools, can_edit, edit_title
from impasto.gui.pages.data.tools import Tools
from impasto.gui.shell import Shell
from impasto.gui.state.captions import Edit
from impasto.gui.state.gallery import Entry, Gallery
from impasto.gui.style import look, rounded
from impasto.gui.widgets.controls import Button, MenuButton
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.layout import Box, at_left, at_right, in_grid, show_if, stretch
from impasto.gui.widgets.pictures import resized
from impasto.gui.widgets.text import Card, Problem, Text, hint
from impasto.settings.fields import with_labels
from impasto_system.errors import ImpastoError
from impasto_system.text import counted

_BY = "\N{MULTIPLICATION SIGN}"
_Wanted = tuple[Entry, Framing | None, Size]


class Preview(Drawing):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent)
        self._subject: tuple[Entry, Framing | None] | None = None
        self._loaded: _Wanted | None = None
        self._picture: ImageTk.PhotoImage | None = None
        self._loading = SingleJob(self)

    def show(self, entry: Entry | None, framing: Framing | None) -> None:
        self._subject = (replace(entry, caption=""), framing) if entry and entry.size else None
        self.redraw()

    def draw(self) -> None:
        if self._subject is None:
            self.paste_in_middle(look.icon("data", look.colours.line, 56))
            return
        wanted = (*self._subject, (self.width, self.height))
        if self._picture:
            self.paste_in_middle(self._picture)
        # Only one picture loads at a time, so that a held-down arrow key does not pile up work.
        if wanted != self._loaded and not self._loading.is_running:
            self._loading.run(
                lambda _: _render(*wanted, self.paper),
                lambda picture: self._arrived(wanted, picture),
                failed=lambda _: self._arrived(wanted, None),
            )

    def _arrived(self, wanted: _Wanted, picture: Image.Image | None) -> None:
        self._loaded, self._picture = wanted, ImageTk.PhotoImage(picture) if picture else None
        self.redraw()


class Inspector(Card):
    def __init__(
        self,
        parent: tk.Misc,
        shell: Shell,
        tools: Tools,
        parts: PartTools,
        saved: Callable[[Edit], None],
    ) -> None:
        super().__init__(parent)
        self._tools, body, gap = tools, self.body, (look.s, 0)
        body.columnconfigure(0, weight=1)
        body.rowconfigure(0, weight=1)
        self.preview = in_grid(Preview(body), 0)
        self._title = in_grid(Text(body, "", "strong", fit="shorten"), 1, pady=(look.m, 0))
        self._facts = in_grid(hint(body), 2, pady=(look.xs, 0))
        self._split = in_grid(Box(body), 3, pady=(look.xs, 0))
        at_right(MenuButton(self._split, "Validation", tools.split_menu), look.s)
        self._standing = stretch(hint(self._split))
        self._problem = in_grid(Problem(body), 4)
        self.editor = in_grid(CaptionEditor(body, shell, saved), 5, pady=gap)
        self._share_button = in_grid(Button(body, "", self._share), 6, pady=gap)
        row = in_grid(Box(body), 7, pady=gap)
        self._edit = at_left(Button(row, "Crop", parts.edit, icon="crop"), after=look.xs)
        self._paint = at_left(Button(row, "Paint mask", tools.paint, icon="mask"))
        self._leave_out = at_right(Button(row, "Leave out", tools.leave_out_or_bring_back))

    def show(self, gallery: Gallery, entry: Entry | None) -> None:
        usable = entry if entry and not entry.problem else None
        framing = gallery.framings.of(usable) if usable else None
        self.preview.show(entry, framing)
        self._title.set(entry.name if entry else "No picture is selected")
        facts = [facts_of(entry, framing), gallery.losses.sentence(entry)] if entry else []
        facts[1:1] = [_place_in_clip(entry, gallery)] if entry else []
        self._facts.set("\n".join(filter(None, facts)))
        self._problem.set(_why_skipped(entry) if entry else None)
        self._edit.set(edit_title(entry), enabled=can_edit(entry))
        self._paint.set(enabled=usable is not None)
        self.editor.show(gallery, entry)
        show_if(self.editor, usable)
        side = gallery.describe_split(entry) if entry and entry.can_be_held_out else ""
        self._standing.set(
            with_labels(words.message(side)), look.colours.bad if gallery.split_problem else None
        )
        show_if(self._split, side)
        self._leave_out.set(self._tools.leave_out_title(), enabled=self._tools.can_leave_out())
        count = len(self._tools.to_share_with())
        self._share_button.set(f"Copy to {count:,} selected with no caption")
        show_if(self._share_button, count)

    def _share(self) -> None:
        if not self.editor.save_current():
            return
        if text := tidy(self.editor.lines.get()):
            self._tools.share(text)
        else:
            self.editor.status.set("Write the caption here first.", look.colours.bad)


def _render(entry: Entry, framing: Framing | None, box: Size, behind: str) -> Image.Image:
    """Draw a picture with its mask, its crop and, for an edit, its references inset."""
    picture = resized(entry.read(box), box, cover=False)
    if entry.mask:
        picture = veiled(picture, read_mask(entry.mask, entry.file, picture.size, entry.part))
    if framing and framing.scaled != framing.bucket:
        scale = picture.width / framing.scaled[0]
        left, top = (round(edge * scale) for edge in framing.crop)
        right, bottom = picture.width - left, picture.height - top
        whole, picture = picture, picture.point(lambda level: level // 3)
        picture.paste(whole.crop((left, top, right, bottom)), (left, top))
        ImageDraw.Draw(picture).rectangle((left, top, right - 1, bottom - 1), None, "white")
    if entry.before:
        sources = [(entry.before, entry.part), *((file, None) for file in entry.references)]
        width = min(picture.width * 2 // 5, (picture.width - look.s) // len(sources) - look.s)
        inset, left = (max(0, width) + 1, picture.height * 2 // 5 + 1), look.s
        for file, part in sources:
            small = resized(read_part(file, part, inset), inset, cover=False)
            picture.paste(ImageOps.expand(small, look.px(1), "white"), (left, look.s))
            left += small.width + look.s
    return rounded(picture, look.xs, behind)


def _why_skipped(entry: Entry) -> ImpastoError | None:
    if not entry.problem or entry.left_out:
        return None
    return ImpastoError(f"Skipped. {entry.problem}", "", *entry.actions)


def _place_in_clip(entry: Entry, gallery: Gallery) -> str:
    """Say where a cut lies, and how much of a clip or a cut is trained on."""
    sentences = [f"From {entry.part}."] if isinstance(entry.part, Cut) else []
    if entry.timing and not entry.problem and (use := gallery.clips.get(entry.location)):
        sentences.append(f"{str(use).capitalize()}.")
    return " ".join(sentences)


def facts_of(entry: Entry, framing: Framing | None) -> str:
    if entry.size is None:
        return ""
    facts = f" {_BY} ".join(map(str, entry.size))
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
        facts += f" with {words.percent(cut)} cropped"
    if entry.references:
        further = counted(len(entry.references), "further reference")
        return f"{facts}. Insets: before the edit, and {further}"
    if entry.before:
        return f"{facts}. Inset: before the edit"
    return f"{facts}, as regularisation" if entry.is_prior else facts
