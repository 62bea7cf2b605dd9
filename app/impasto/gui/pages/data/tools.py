"""What the Data page does to many pictures at once. One thing at a time, and all can be undone."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from impasto.dataset.editing import bulk
from impasto.dataset.editing.picture_lists import SplitChoice
from impasto.dataset.folders.notices import counted
from impasto.gui import words
from impasto.gui.pages.data import forms, mask_editor
from impasto.gui.pages.data.activity import Activity
from impasto.gui.state import gallery as gallery_split
from impasto.gui.state.gallery import (
    Entry,
    Key,
    by_folder,
    caption_extensions,
    marked,
    own_masks,
    with_new_captions,
)
from impasto.gui.widgets.controls import Action, MenuItems
from impasto.gui.widgets.dialogs import confirm
from impasto.gui.worker import call_in_worker
from impasto_system.errors import Refused

if TYPE_CHECKING:
    from impasto.captioning.request import Request
    from impasto.gui.jobs import Job
    from impasto.gui.pages.data.page import DataPage

_FIRST_USE = "The model is downloaded once. Your pictures stay on this computer."


class Tools:
    def __init__(self, page: DataPage, activity: Activity) -> None:
        self._page, self._window, self._activity = page, page.window, activity
        # While something is going on: what stops it.
        self._stop: Action | None = None
        self._opening: Job | None = None
        self._last_requests: dict[str, Request] = {}

    def caption_menu(self) -> MenuItems:
        return [
            ("Write captions automatically…", partial(self._automate, "captions")),
            None,
            ("Add a tag…", partial(self._edit, "add")),
            ("Remove a tag…", partial(self._edit, "remove")),
            ("Rename a tag…", partial(self._edit, "rename")),
            ("Find and replace…", partial(self._edit, "replace")),
        ]

    def mask_menu(self) -> MenuItems:
        return [
            ("Make masks automatically…", partial(self._automate, "masks")),
            ("Paint this picture's mask…", self.paint),
            ("Remove the selected pictures' masks…", self._remove_masks),
        ]

    def split_menu(self) -> MenuItems:
        entries = [entry for entry in self._page.chosen() if entry.can_be_held_out]
        many = f" {len(entries):,} pictures" if len(entries) > 1 else ""
        return [
            (f"Hold out{many}", partial(self._choose_split, entries, "hold_out")),
            (f"Always train on{many}", partial(self._choose_split, entries, "always_train")),
            ("Automatic", partial(self._choose_split, entries, None)),
        ]

    def may_close(self) -> bool:
        if (stop := self._stop) is None:
            return True
        more = "What it has written stays, and can be undone."
        if agreed := confirm(self._page, "Stop the work on your pictures?", more, "Stop it"):
            stop()
        return agreed

    def forget_outcome(self) -> None:
        """Take down the report of the last work, which was on other folders."""
        if self._stop is None:
            self._activity.dismiss()

    def rename_tag(self, tag: str) -> None:
        self._edit("rename", tag)

    def remove_tag(self, tag: str) -> None:
        self._edit("remove", tag)

    def share(self, text: str, entries: list[Entry]) -> None:
        self._require_idle()
        self._apply(partial(bulk.fill_in, text), entries)

    def to_leave_out_or_bring_back(self) -> list[Entry]:
        """Of the selected pictures, those that are as the current one is."""
        current = self._page.current()
        is_left_out = bool(current and current.left_out)
        return [e for e in self._page.chosen() if (e.left_out if is_left_out else not e.problem)]

    def leave_out_or_bring_back(self) -> None:
        if entries := self.to_leave_out_or_bring_back():
            self.set_left_out(entries, not entries[0].left_out)

    def set_left_out(self, entries: list[Entry], left_out: bool) -> None:
        def work(_: object) -> list[Entry]:
            bulk.set_left_out(by_folder(entries), left_out)
            return marked(entries, left_out)

        if self._page.save_current() and not self._is_opening():
            self._opening = self._window.jobs.run(self._page, work, self._changed)

    def _choose_split(self, entries: list[Entry], choice: SplitChoice | None) -> None:
        gallery = self._page.gallery
        self._open(lambda _: gallery_split.choose(gallery, entries, choice), self._changed)

    def undo(self) -> None:
        self._require_idle()
        roots = [Path(folder.path) for folder in self._window.draft.folders]
        self._open(lambda _: bulk.last_change(roots), self._ask_to_undo)

    def paint(self) -> None:
        self._require_mask_files()
        entry, room = self._page.current(), mask_editor.room_in(self._window)
        if entry is None or (entry.problem and not entry.damaged_mask):
            raise Refused("No picture that is trained on is selected.", "Click one first.")
        self._open(lambda _: mask_editor.load(entry, room), partial(self._paint, entry))

    def _paint(self, entry: Entry, layers: mask_editor.Layers) -> None:
        def save() -> None:
            file = layers[0].save(Path(entry.root), entry.file)
            mended = entry._replace(damaged_mask=None, problem=None)
            self._changed([mended._replace(mask_place=(str(file), "grey", str(time.time())))])

        mask_editor.MaskEditor(self._page, self._window.jobs, entry.file.name, layers).edit(save)

    def _remove_masks(self) -> None:
        self._require_idle()
        masks = own_masks(entry for entry in self._page.chosen() if not entry.left_out)
        if not masks:
            raise Refused("No selected picture has a mask file beside it.", "Select one that has.")
        count = counted(sum(map(len, masks.values())), "mask")
        more = "Those pictures then count whole. Undo brings the masks back."
        if confirm(self._page, f"Remove {count}?", more, "Remove"):
            self._run(
                "Removing masks",
                bulk.remove_masks,
                (masks,),
                lambda n: f"Removed {counted(n, 'mask')}.",
            )

    def _changed(self, entries: list[Entry]) -> None:
        self._page.note(entries)
        self._page.read_again()

    def _is_opening(self) -> bool:
        return bool(self._opening and self._opening.is_going)

    def _open(self, prepare: Callable[[Any], Any], show: Callable[[Any], None]) -> None:
        """A double click opens one dialog."""
        if self._page.save_current() and not self._is_opening():
            self._opening = self._window.jobs.run(self._page, prepare, show)

    def _ask_to_undo(self, last: bulk.LastChange | None) -> None:
        if last is None:
            self._window.tell("There is nothing to undo.")
            return
        label, files = last.change.label, counted(last.change.files, "file")
        more = f"It changed {files} in {last.root.name} ({words.when(last.change.time)}). "
        more += "What you have edited since stays as it is."
        if confirm(self._page, f"Undo: {label[:200]}", more, "Undo it"):
            self._run(
                "Undoing", bulk.take_back, (last,), lambda n: f"Put back {counted(n, 'file')}."
            )

    def _edit(self, kind: forms.EditKind, tag: str = "") -> None:
        everything, chosen = self._pictures()
        if answer := forms.ask_edit(self._page, kind, tag, everything, chosen):
            make, entries = answer
            self._apply(make, [entry for entry in entries if not entry.problem])

    def _apply(self, make: forms.MakeEdit, entries: list[Entry]) -> None:
        def summary(count: int) -> str:
            return f"{make().label[:120]}: changed {counted(count, 'caption')}."

        work = partial(bulk.edit_all, extensions=caption_extensions(entries))
        self._run("Editing captions", work, (make, by_folder(entries)), summary)

    def _run(
        self,
        stage: str,
        work: Callable[..., bulk.Tally],
        arguments: tuple[Any, ...],
        summary: Callable[[int], str],
    ) -> None:
        def end(headline: str, is_bad: bool = False) -> None:
            self._activity.end(headline, is_bad)
            self._ended()

        def done(tally: bulk.Tally) -> None:
            self._activity.report(tally.note, tally.skipped)
            end(summary(tally.changed))

        def stop() -> None:
            job.cancel()
            end("Stopped. Undo takes back what it had changed.")

        job = self._window.jobs.run(
            self._page,
            partial(call_in_worker, work, arguments),
            done,
            failed=lambda error: end(str(error), is_bad=True),
            progress=self._activity.progress,
        )
        self._stop = stop
        self._activity.begin(stage, None if work is bulk.take_back else stop)

    def _automate(self, what: str) -> None:
        from impasto.gui.pages.data import automatic  # The window starts without it.

        pictures, last = self._pictures(), self._last_requests.get(what)
        if what == "masks":
            self._require_mask_files()
            text = f"It finds the subject, so that the background counts little. {_FIRST_USE}"
            form = forms.Form(self._page, "Automatic masks", text, *pictures)
            requests = automatic.ask_masks(form, last, self._window.draft.folders)
        else:
            form = forms.Form(self._page, "Automatic captions", _FIRST_USE, *pictures)
            requests = automatic.ask_captions(form, last, self._window.draft.get("data.trigger"))
        if requests:
            self._last_requests[what] = requests[0]
            wrote = self._show_captions if what == "captions" else lambda _: None
            follower = automatic.Follower(self._page, self._activity, requests, wrote, self._ended)
            self._stop = follower.cancel

    def _show_captions(self, written: set[Key]) -> None:
        entries = [entry for entry in self._page.gallery.entries if entry[:2] in written]
        self._window.jobs.run(self._page, lambda _: [*with_new_captions(entries)], self._page.note)

    def _ended(self) -> None:
        self._stop = None
        # Not at once: it may have been stopped because the window is closing.
        self._page.after_idle(self._page.read_again)

    def _pictures(self) -> tuple[list[Entry], list[Entry]]:
        """All, and the selected ones. Those that are left out stay out of this too."""
        self._require_idle()
        if not self._page.save_current():
            raise Refused("The caption that you typed is not saved.", "Save or restore it first.")
        everything = [entry for entry in self._page.gallery.entries if not entry.left_out]
        if all(entry.problem for entry in everything):
            raise Refused("There are no pictures to work on.", "Wait for them, or add a folder.")
        return everything, [entry for entry in self._page.chosen() if not entry.problem]

    def _require_idle(self) -> None:
        if self._stop is not None:
            raise Refused("Work on your pictures is going on.", "Wait for it, or cancel it.")

    def _require_mask_files(self) -> None:
        if (source := self._window.draft.get("data.masks")) != "auto":
            raise Refused(
                f"Mask files are not used while data.masks is {source}.",
                "Set it to auto on the Train page, under Advanced.",
            )
