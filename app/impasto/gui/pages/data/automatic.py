"""Automatic captions and masks: the options dialogs, and the progress of their jobs."""

import re
import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from impasto.captioning.job import Status, start_job
from impasto.captioning.models import Kind, known_models
from impasto.captioning.request import (
    INSTRUCTIONS,
    Captioner,
    CaptionRequest,
    Length,
    MaskRequest,
    Mode,
    Request,
)
from impasto.dataset.editing.journal import new_group
from impasto.gui import words
from impasto.gui.jobs import Timer
from impasto.gui.pages.data.activity import Activity
from impasto.gui.pages.data.forms import Form
from impasto.gui.state.gallery import Key, paths_by_folder
from impasto.gui.style import look
from impasto.gui.widgets.controls import Choice, Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import Rows, ask_file, ask_folder
from impasto.gui.widgets.layout import Box, at_left, show_if
from impasto.gui.widgets.text import hint
from impasto.runs.phrases import size
from impasto_system.errors import Refused
from impasto_system.text import counted

_POLL_MS = 300
# onnxruntime's names for devices, such as CPUExecutionProvider, mean nothing to an artist.
_PROVIDER = re.compile(r" \(\w+ExecutionProvider\)|ExecutionProvider")
_CAPTIONERS: dict[Captioner, str] = {"prose": "Sentences", "tags": "Tags"}
_LENGTHS: dict[Length, str] = {"short": "Short", "detailed": "Detailed"}
_MODES: dict[Mode, str] = {
    "missing": "Keep them, and fill in the missing",
    "replace": "Replace them",
    "prepend": "Put the new text before them",
    "append": "Put the new text after them",
}


class ModelChoice(MenuButton):
    def __init__(self, parent: tk.Misc, kind: Kind, chosen: str | None) -> None:
        self._model_kind, self._known = kind, known_models(kind)
        super().__init__(parent, "", self._items)
        self._choose(chosen or next(iter(self._known)))

    def _items(self) -> MenuItems:
        known = [
            (f"{model.title}  ({size(model.download_mib * 2**20)})", partial(self._choose, name))
            for name, model in self._known.items()
        ]
        own = [("From a folder…", lambda: self._choose(ask_folder(self, "Choose its folder")))]
        if self._model_kind == "mask":
            ask = partial(ask_file, self, "Choose the model", ".onnx")
            own.append(("From a file…", lambda: self._choose(ask())))
        return [*known, None, *own]

    def _choose(self, model: str | Path | None) -> None:
        if model:
            self.chosen = str(model)
            known = self._known.get(self.chosen)
            name = known.title if known else Path(model).name
            self.set(look.shortened(name, "strong", look.px(300)))


class CaptionQuestions:
    def __init__(self, form: Form, last: CaptionRequest) -> None:
        self._last, rows = last, form.rows
        kinds = Tabs(rows, _CAPTIONERS, last.captioner, self._switch, "plain")
        self._captioner = rows.add("Write", kinds)
        self._sections = {kind: rows.section() for kind in _CAPTIONERS}
        self._readers: dict[Captioner, Callable[[], dict[str, Any]]] = {}
        self._mode = rows.add("Existing captions", Choice(rows, _MODES, last.mode), wide=False)
        self._trigger = rows.field("Trigger word", last.trigger, "Optional. It goes in front")
        self._switch(last.captioner)

    def answer(self) -> CaptionRequest:
        kind = self._captioner.chosen
        common = {"captioner": kind, "mode": self._mode.chosen, "trigger": self._trigger.get()}
        return self._last.model_copy(update=common | self._readers[kind]())

    def _switch(self, kind: Captioner) -> None:
        if kind not in self._readers:
            rows, last = self._sections[kind], self._last
            model = ModelChoice(rows, kind, last.model if last.captioner == kind else None)
            rows.add("Model", model, wide=False)
            read = self._ask_prose(rows) if kind == "prose" else self._ask_tags(rows)
            self._readers[kind] = lambda: read() | {"model": model.chosen}
        for each, section in self._sections.items():
            show_if(section, each == kind)

    def _ask_prose(self, rows: Rows) -> Callable[[], dict[str, Any]]:
        def suggest(length: Length) -> None:
            if instruction.get().strip() in ("", *INSTRUCTIONS.values()):
                instruction.show(INSTRUCTIONS[length])

        length = rows.add("Length", Tabs(rows, _LENGTHS, self._last.length, suggest, "plain"))
        instruction = rows.field("Instruction", self._last.instruction_in_use)

        def read() -> dict[str, Any]:
            if len(instruction.get()) > 2000:
                raise Refused("The instruction is over 2,000 characters.", "Shorten it.")
            return {"length": length.chosen, "instruction": instruction.get()}

        return read

    def _ask_tags(self, rows: Rows) -> Callable[[], dict[str, Any]]:
        line, fields = rows.add("Threshold", Box(rows)), {}
        for name, title in (("threshold", "for tags"), ("character_threshold", "for characters")):
            fields[name] = at_left(Field(line, width=64))
            fields[name].show(str(getattr(self._last, name)))
            at_left(hint(line, title, "body", "whole"), look.s, look.l)
        example = "Such as: solo, * hair"
        blocked = rows.field("Never write", ", ".join(self._last.blocked), example)

        def read() -> dict[str, Any]:
            tags = tuple(tag.strip() for tag in blocked.get().split(",") if tag.strip())
            return {name: _score(field.get()) for name, field in fields.items()} | {"blocked": tags}

        return read


def _score(text: str) -> float:
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        score = 0
    if 0 < score <= 1:
        return score
    raise Refused(f"'{text}' is not a score.", "Give a number above 0 and up to 1, such as 0.35.")


def ask_captions(form: Form, last: CaptionRequest | None, trigger: str) -> list[Request]:
    last = (last or CaptionRequest(folder=Path())).model_copy(update={"trigger": trigger})
    return _requests(form, "Write captions", CaptionQuestions(form, last).answer)


def ask_masks(form: Form, last: MaskRequest | None) -> list[Request]:
    rows, usual = form.rows, last or MaskRequest(folder=Path())
    model = rows.add("Model", ModelChoice(rows, "mask", usual.model), wide=False)
    modes = {mode: _MODES[mode] for mode in _MODES if mode in ("missing", "replace")}
    mode = rows.add("Existing masks", Choice(rows, modes, usual.mode), wide=False)

    def answer() -> Request:
        return usual.model_copy(update={"model": model.chosen, "mode": mode.chosen})

    return _requests(form, "Make masks", answer)


def _requests(form: Form, verb: str, answer: Callable[[], Request]) -> list[Request]:
    """Wait for the dialog, and return a request for each folder, or an empty list on Cancel."""
    if (request := form.wait({verb: answer})) is None:
        return []
    requests, request = [], request.model_copy(update={"undo_group": new_group()})
    for folder, paths in paths_by_folder(form.entries).items():
        own = {"files": tuple(paths), "caption_extension": folder.caption_extension}
        masks = {"masks": folder.masks} if request.kind == "mask" else {}
        requests.append(request.model_copy(update={"folder": folder.path, **own, **masks}))
    return requests


class Follower:
    """Runs caption or mask requests in sequence, and shows their progress."""

    def __init__(
        self,
        activity: Activity,
        requests: list[Request],
        wrote: Callable[[set[Key]], None],
        ended: Callable[[str, bool], None],
    ) -> None:
        self._activity, self._wrote, self._ended = activity, wrote, ended
        self._noun = "mask" if requests[0].kind == "mask" else "caption"
        self._job, self._waiting = start_job(requests[0]), requests[1:]
        self._finished: list[Status] = []
        self._told, self._is_cancelled, self._timer = 0, False, Timer(activity, self._poll)
        activity.begin("Starting", self.cancel)
        self._timer.restart(_POLL_MS)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._job.cancel()
        self._activity.progress("Stopping", 0, None)

    def _poll(self) -> None:
        status = self._job.poll()
        if written := status.written[self._told :]:
            self._told, root = len(status.written), str(self._job.request.folder)
            self._wrote({(root, path) for path in written})
        so_far = [*self._finished, status]
        skipped = [f"Skipped {path}: {why}" for s in so_far for path, why in s.skipped.items()]
        lines = [each.provider_line for each in so_far if each.provider_line]
        known = {*skipped, *lines[-1:]}
        notes = [note for each in so_far for note in each.notices if note not in known]
        line, *notes = (_PROVIDER.sub("", text) for text in (lines[-1] if lines else "", *notes))
        self._activity.report(line, skipped, notes)
        if status.outcome == "finished" and self._waiting and not self._is_cancelled:
            self._finished, self._told = so_far, 0
            self._job = start_job(self._waiting.pop(0))
        elif status.outcome:
            self._ended(self._summary(so_far), status.error is not None)
            return
        elif not self._is_cancelled:
            self._activity.progress(status.stage, status.done, status.total)
        self._timer.restart(_POLL_MS)

    def _summary(self, statuses: list[Status]) -> str:
        last, count = statuses[-1], sum(len(each.written) for each in statuses)
        written, kept = counted(count, self._noun), sum(each.kept for each in statuses)
        if last.error:
            failure = words.message(last.error)
            return f"{failure} It had written {written}." if count else failure
        if last.outcome == "cancelled" or self._waiting:
            return f"Stopped after {written}. Start it again to go on from there."
        return f"Wrote {written}, and kept {kept:,}." if kept else f"Wrote {written}."
