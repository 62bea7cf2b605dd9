"""Automatic captions and masks: the options dialogs, and the progress of their jobs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from impasto.captioning.instructions import known_purposes
from impasto.captioning.job import Status, start_job
from impasto.captioning.request import (
    CaptionRequest,
    MaskRequest,
    Request,
)
from impasto.dataset.editing.journal import new_group
from impasto.dataset.editing.subjects import Which
from impasto.gui import words
from impasto.gui.jobs import Timer
from impasto.gui.pages.data.activity import Activity
from impasto.gui.pages.data.caption_questions import MODES, CaptionQuestions
from impasto.gui.pages.data.forms import Form
from impasto.gui.pages.data.model_choice import ModelChoice
from impasto.gui.state.captioners import Captioners, remember_choice, remembered_choice
from impasto.gui.state.gallery import Key, paths_by_folder
from impasto.gui.widgets.controls import Choice
from impasto.settings.form import PURPOSE, SettingsForm
from impasto_system.text import counted

_POLL_MS = 300
# onnxruntime's names for devices, such as CPUExecutionProvider, mean nothing to an artist.
_PROVIDER = re.compile(r" \(\w+ExecutionProvider\)|ExecutionProvider")


def ask_captions(
    form: Form, last: CaptionRequest | None, train: SettingsForm, captioners: Captioners
) -> list[Request]:
    if last is None:
        tags = CaptionRequest(folder=Path(), captioner="tags")
        last = tags if captioners.form == "tags" else remembered_choice()
    purpose = train.get(PURPOSE)
    given = {
        "trigger": train.get("data.trigger"),
        "purpose": purpose if purpose in known_purposes() else None,
        "base_model": captioners.base_model,
    }
    last = last.model_copy(update=given)
    requests = _requests(form, "Write captions", CaptionQuestions(form, last, captioners).answer)
    if requests and isinstance(first := requests[0], CaptionRequest) and first.kind == "prose":
        remember_choice(first)
    return requests


def ask_masks(form: Form, last: MaskRequest | None) -> list[Request]:
    rows, usual = form.rows, last or MaskRequest(folder=Path())
    model = rows.add("Model", ModelChoice(rows, "mask", usual.model), wide=False)
    subjects: dict[Which, str] = {
        "all": "All of them",
        "largest": "The largest",
        "left": "The one on the left",
        "centre": "The one in the centre",
        "right": "The one on the right",
    }
    subject = rows.add("Subjects", Choice(rows, subjects, usual.subject), wide=False)
    rows.explain("Those who touch count as one. Paint mask can part them.")
    modes = {mode: MODES[mode] for mode in MODES if mode in ("missing", "replace")}
    mode = rows.add("Existing masks", Choice(rows, modes, usual.mode), wide=False)

    def answer() -> Request:
        chosen = {"model": model.chosen, "subject": subject.chosen, "mode": mode.chosen}
        return usual.model_copy(update=chosen)

    return _requests(form, "Make masks", answer)


def _requests(
    form: Form, verb: str, answer: Callable[[], Request | Literal[False]]
) -> list[Request]:
    """Wait for the dialog, and return a request for each folder, or an empty list on Cancel."""
    if (request := form.wait({verb: answer})) is None:
        return []
    requests, request = [], request.model_copy(update={"undo_group": new_group()})
    for folder, paths in paths_by_folder(form.entries).items():
        own = {"files": tuple(paths), "caption_extension": folder.caption_extension}
        more = (
            {"masks": folder.masks}
            if request.kind == "mask"
            else {"holds_edits": bool(folder.before)}
        )
        requests.append(request.model_copy(update={"folder": folder.path, **own, **more}))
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
