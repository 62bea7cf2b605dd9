"""Automatic captions and masks: what to ask of the model, and following its job."""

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
from impasto.dataset.folders.notices import counted
from impasto.gui import words
from impasto.gui.pages.data.activity import Activity
from impasto.gui.pages.data.forms import Form
from impasto.gui.state.form import FolderForm
from impasto.gui.state.gallery import Key, by_folder, caption_extensions
from impasto.gui.style import look
from impasto.gui.widgets.controls import Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import ask_file, ask_folder
from impasto.gui.widgets.forms import Choice, Rows
from impasto.gui.widgets.text import Box, hint
from impasto_system.errors import Refused

_POLL_MS = 300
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
        self.chosen = chosen or next(iter(self._known))
        super().__init__(parent, self._title(), self._items)

    def _title(self) -> str:
        known = self._known.get(self.chosen)
        name = known.title if known else Path(self.chosen).name
        return look.shortened(name, "strong", look.px(300))

    def _items(self) -> MenuItems:
        known = [
            (f"{m.title}  ({words.size(m.download_mib * 2**20)})", partial(self._choose, name))
            for name, m in self._known.items()
        ]
        own = [("From a folder…", lambda: self._browse(ask_folder(self, "Choose its folder")))]
        if self._model_kind == "mask":
            ask = partial(ask_file, self, "Choose the model", ".onnx")
            own.append(("From a file…", lambda: self._browse(ask())))
        return [*known, None, *own]

    def _browse(self, path: Path | None) -> None:
        if path:
            self._choose(str(path))

    def _choose(self, model: str) -> None:
        self.chosen = model
        self.set(self._title())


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
            (section.grid if each == kind else section.grid_remove)()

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
        line, fields = rows.add("Least score", Box(rows)), {}
        for name, title in (("threshold", "for tags"), ("character_threshold", "for characters")):
            fields[name] = field = Field(line, width=64)
            field.show(str(getattr(self._last, name)))
            field.pack(side="left")
            hint(line, title, "body", "whole").pack(side="left", padx=(look.s, look.l))
        example = "Such as: solo, * hair"
        blocked = rows.field("Never write", ", ".join(self._last.blocked), example)

        def read() -> dict[str, Any]:
            tags = tuple(tag.strip() for tag in blocked.get().split(",") if tag.strip())
            return {name: _score(field.get()) for name, field in fields.items()} | {"blocked": tags}

        return read


def _score(text: str) -> float:
    try:
        if 0 < (score := float(text.replace(",", "."))) <= 1:
            return score
    except ValueError:
        pass
    raise Refused(f"'{text}' is not a score.", "Give a number above 0 and up to 1, such as 0.35.")


def ask_captions(form: Form, last: Request | None, trigger: str) -> list[Request]:
    if not isinstance(last, CaptionRequest):
        last = CaptionRequest(folder=Path(), trigger=trigger)
    return _requests(form, "Write captions", CaptionQuestions(form, last).answer)


def ask_masks(form: Form, last: Request | None, folders: list[FolderForm]) -> list[Request]:
    rows, usual = form.rows, last or MaskRequest(folder=Path())
    model = rows.add("Model", ModelChoice(rows, "mask", usual.model), wide=False)
    modes = {mode: _MODES[mode] for mode in _MODES if mode in ("missing", "replace")}
    mode = rows.add("Existing masks", Choice(rows, modes, usual.mode), wide=False)

    def answer() -> Request:
        return usual.model_copy(update={"model": model.chosen, "mode": mode.chosen})

    typed = ((Path(folder.path), folder.layer().get("masks")) for folder in folders)
    masks = {root.expanduser().absolute(): Path(text) for root, text in typed if text}
    requests = _requests(form, "Make masks", answer)
    return [each.model_copy(update={"masks": masks.get(each.folder)}) for each in requests]


def _requests(form: Form, verb: str, answer: Callable[[], Request]) -> list[Request]:
    """One for each folder, and none after Cancel."""
    answers: list[Request] = []
    if not form.wait([verb], lambda _: answers.append(answer())):
        return []
    extensions = caption_extensions(form.entries)
    return [
        answers[0].model_copy(
            update={
                "folder": Path(root),
                "files": tuple(paths),
                "caption_extension": extensions.get(root),
            }
        )
        for root, paths in by_folder(form.entries).items()
    ]


class Follower:
    """Runs the requests one after the other, and shows how it goes."""

    def __init__(
        self,
        owner: tk.Misc,
        activity: Activity,
        requests: list[Request],
        wrote: Callable[[set[Key]], None],
        ended: Callable[[], None],
    ) -> None:
        self._owner, self._activity, self._wrote, self._ended = owner, activity, wrote, ended
        self._noun = "mask" if requests[0].kind == "mask" else "caption"
        self._job, self._waiting = start_job(requests[0]), requests[1:]
        self._finished: list[Status] = []
        self._told, self._is_cancelled = 0, False
        activity.begin("Starting", self.cancel)
        owner.after(_POLL_MS, self._poll)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._job.cancel()
        self._activity.progress("Stopping", 0, None)

    def _poll(self) -> None:
        status = self._job.poll()
        if not self._owner.winfo_exists():
            return
        if written := status.written[self._told :]:
            self._told, root = len(status.written), str(self._job.request.folder)
            self._wrote({(root, path) for path in written})
        so_far = [*self._finished, status]
        skipped = [f"Skipped {path}: {why}" for s in so_far for path, why in s.skipped.items()]
        lines = [each.provider_line for each in so_far if each.provider_line]
        known = {*skipped, *lines[-1:]}
        notes = [note for each in so_far for note in each.notices if note not in known]
        self._activity.report(lines[-1] if lines else "", skipped, notes)
        if status.outcome == "finished" and self._waiting and not self._is_cancelled:
            self._finished, self._told = so_far, 0
            self._job = start_job(self._waiting.pop(0))
        elif status.outcome:
            self._activity.end(self._summary(so_far), is_bad=status.error is not None)
            self._ended()
            return
        elif not self._is_cancelled:
            self._activity.progress(status.stage, status.done, status.total)
        self._owner.after(_POLL_MS, self._poll)

    def _summary(self, statuses: list[Status]) -> str:
        last, count = statuses[-1], sum(len(each.written) for each in statuses)
        written, kept = counted(count, self._noun), sum(each.kept for each in statuses)
        if last.error:
            return f"{last.error} It had written {written}." if count else str(last.error)
        if last.outcome == "cancelled" or self._waiting:
            return f"Stopped after {written}. Start it again to go on from there."
        return f"Wrote {written}, and kept {kept:,}." if kept else f"Wrote {written}."
