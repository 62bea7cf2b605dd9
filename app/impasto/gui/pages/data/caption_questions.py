"""The rows of the dialog that asks how captions are to be written."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic import SecretStr

from impasto.captioning.choosing import Offer
from impasto.captioning.destination import Destination
from impasto.captioning.instructions import Length, known_purposes, usual_instruction, usual_length
from impasto.captioning.request import LONGEST_INSTRUCTION, Captioner, CaptionRequest, Mode
from impasto.gui import words
from impasto.gui.pages.data.forms import Form
from impasto.gui.pages.data.model_choice import ModelChoice
from impasto.gui.pages.data.server_dialog import Server, ask_server
from impasto.gui.state.captioners import Captioners
from impasto.gui.style import look
from impasto.gui.widgets.controls import Choice, Field, Lines, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import Rows, ask_folder, confirm
from impasto.gui.widgets.layout import Box, at_left, show_if
from impasto.gui.widgets.text import hint
from impasto.settings.presets import purposes
from impasto_system.errors import ImpastoError, Refused

MODES: dict[Mode, str] = {
    "missing": "Keep them, and fill in the missing",
    "replace": "Replace them",
    "prepend": "Put the new text before them",
    "append": "Put the new text after them",
}
_CAPTIONERS: dict[Captioner, str] = {"prose": "Sentences", "tags": "Tags"}
_LENGTHS: dict[Length, str] = {"short": "Short", "detailed": "Detailed"}


class CaptionQuestions:
    def __init__(self, form: Form, last: CaptionRequest, captioners: Captioners) -> None:
        self._form, self._last, self._captioners, rows = form, last, captioners, form.rows
        kinds = Tabs(rows, _CAPTIONERS, last.captioner, self._switch, "plain")
        self._captioner = rows.add("Write", kinds)
        self._purpose = rows.add(
            "Leave out", _PurposeChoice(rows, last.purpose, self._suggest), False
        )
        self._sections = {kind: rows.section() for kind in _CAPTIONERS}
        self._prose: _ProseQuestions | None = None
        self._readers: dict[Captioner, Callable[[], dict[str, Any]]] = {}
        self._mode = rows.add("Existing captions", Choice(rows, MODES, last.mode), wide=False)
        self._trigger = rows.field("Trigger word", last.trigger, "Optional. It goes in front")
        self._switch(last.captioner)

    def answer(self) -> CaptionRequest | Literal[False]:
        """Return the request, or False if the user will not send the pictures away after all."""
        kind = self._captioner.chosen
        common = {"captioner": kind, "mode": self._mode.chosen, "trigger": self._trigger.get()}
        common |= {"purpose": self._purpose.chosen or None, "server": None, "may_upload": False}
        request = self._last.model_copy(update=common | self._readers[kind]())
        if (
            request.server
            and (place := Destination.of(request.server, request.model)).leaves_machine
        ):
            text = f"{place.line} They go as reduced copies, with no EXIF data and no file names."
            if not confirm(self._form, "Send the pictures?", text, "Send them"):
                return False
            return request.model_copy(update={"may_upload": True})
        return request

    def _suggest(self) -> None:
        if self._prose:
            self._prose.suggest()

    def _switch(self, kind: Captioner) -> None:
        if kind not in self._readers:
            rows, last = self._sections[kind], self._last
            if last.captioner != kind:
                last = last.model_copy(update={"model": None})
            if kind == "prose":
                self._prose = _ProseQuestions(rows, last, self._captioners, self._purpose)
                self._readers[kind] = self._prose.read
            else:
                self._readers[kind] = _ask_tags(rows, last)
        for each, section in self._sections.items():
            show_if(section, each == kind)


class _PurposeChoice(Choice[str]):
    def __init__(self, parent: tk.Misc, chosen: str | None, changed: Callable[[], None]) -> None:
        named = {name: purposes()[name].title for name in known_purposes() if name in purposes()}
        titles = {name: f"The {title.lower()} to be learned" for name, title in named.items()}
        super().__init__(parent, titles | {"": "Nothing"}, chosen or "")
        self._changed = changed

    def _choose(self, key: str) -> None:
        super()._choose(key)
        self._changed()


class _ProseQuestions:
    def __init__(
        self, rows: Rows, last: CaptionRequest, captioners: Captioners, purpose: Choice[str]
    ) -> None:
        self._captioners, self._purpose, self._rows = captioners, purpose, rows
        # With neither a server nor a name, the job takes the best model, and may fall back.
        self._name: str | None = None
        self._offer, self._suggested = captioners.best, ""
        self._server: Server | None = None
        self._last_server: Server | None = None
        self._model = rows.add("Model", MenuButton(rows, "", self._models), wide=False)
        self._about = rows.add("", hint(rows))
        self._own_length = last.length
        self._length = rows.add("Length", Tabs(rows, _LENGTHS, "short", self._set_length, "plain"))
        self._instruction = rows.add("Instruction", Lines(rows, 6, lambda _: None, "small"))
        self._instruction.show(last.instruction or "")
        if last.server:
            key = last.key.get_secret_value() if last.key else ""
            self._use_server(Server(Destination.of(last.server, last.model), key))
        else:
            self._use(last.model)

    def read(self) -> dict[str, Any]:
        if len(text := self._instruction.get().strip()) > LONGEST_INSTRUCTION:
            cause = f"The instruction is over {LONGEST_INSTRUCTION:,} characters."
            raise Refused(cause, "Shorten it.")
        own = {"length": self._own_length, "instruction": None if text == self._suggested else text}
        if self._server is None:
            return own | {"model": self._name}
        (destination, key) = self._server
        return own | {"server": destination.url, "model": destination.model, "key": SecretStr(key)}

    def suggest(self) -> None:
        """Show the usual instruction for what is chosen now, unless the user has changed it."""
        form = self._captioners.form
        is_small = (self._server.destination if self._server else self._offer).is_small
        length = self._own_length or usual_length(form, is_small)
        self._length.mark(length)
        usual = usual_instruction(self._purpose.chosen, form, length, is_small)
        self._instruction.flush()
        if self._instruction.get().strip() in ("", self._suggested):
            self._instruction.show(usual)
        self._suggested = usual

    def _set_length(self, length: Length) -> None:
        self._own_length = length
        self.suggest()

    def _models(self) -> MenuItems:
        offers = [(_title(each), partial(self._use, each.name)) for each in self._captioners.offers]
        return [
            (
                f"The best for this computer: {self._captioners.best.title}",
                partial(self._use, None),
            ),
            None,
            *offers,
            None,
            ("From a folder…", self._use_folder),
            ("On a server…", lambda: self._use_server(ask_server(self._rows, self._last_server))),
        ]

    def _use_folder(self) -> None:
        if folder := ask_folder(self._rows, "Choose its folder"):
            self._use(str(folder))

    def _use(self, name: str | None) -> None:
        try:
            offer = self._captioners.offer(name)
        except ImpastoError as error:
            self._show(self._offer.title, words.message(error))
            return
        self._name, self._offer, self._server = name, offer, None
        about = [f"It is downloaded once, which is {offer.download}."] if offer.download else []
        about.append("Your pictures stay on this computer.")
        if offer.is_small:
            about.append("So small a model gets details wrong, and cannot leave things out.")
        if name is None and (because := self._captioners.cpu_because):
            about.append(f"It was chosen because {because}.")
        self._show(offer.title, " ".join(about))

    def _use_server(self, server: Server | None) -> None:
        if server:
            self._server = self._last_server = server
            self._show(f"{server.destination.model}, on a server", server.destination.line)

    def _show(self, title: str, about: str) -> None:
        self._model.set(look.shortened(title, "strong", look.px(300)))
        self._about.set(about)
        self.suggest()


def _title(offer: Offer) -> str:
    return f"{offer.title}  ({offer.download or 'on this computer'})"


def _ask_tags(rows: Rows, last: CaptionRequest) -> Callable[[], dict[str, Any]]:
    model = rows.add("Model", ModelChoice(rows, "tags", last.model), wide=False)
    rows.explain("It is downloaded once. Your pictures stay on this computer.")
    line, fields = rows.add("Threshold", Box(rows)), {}
    for name, title in (("threshold", "for tags"), ("character_threshold", "for characters")):
        fields[name] = at_left(Field(line, width=64))
        fields[name].show(str(getattr(last, name)))
        at_left(hint(line, title, "body", "whole"), look.s, look.l)
    blocked = rows.field("Never write", ", ".join(last.blocked), "Such as: solo, * hair")

    def read() -> dict[str, Any]:
        tags = tuple(tag.strip() for tag in blocked.get().split(",") if tag.strip())
        scores = {name: _score(field.get()) for name, field in fields.items()}
        return scores | {"blocked": tags, "model": model.chosen}

    return read


def _score(text: str) -> float:
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        score = 0
    if 0 < score <= 1:
        return score
    raise Refused(f"'{text}' is not a score.", "Give a number above 0 and up to 1, such as 0.35.")
