"""The Data page's bulk operations. They run one at a time, and all can be undone."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from impasto.dataset.editing import bulk, tags
from impasto.dataset.editing.picture_lists import SplitChoice
from impasto.gui import desktop, words
from impasto.gui.jobs import SingleJob, Timer, jobs
from impasto.gui.pages.data import mask_editor
from impasto.gui.pages.data.activity import Activity
from impasto.gui.pages.data.easel import Layers
from impasto.gui.pages.data.forms import EDITS, Form, MakeEdit, ask_edit
from impasto.gui.pages.data.grid import PictureGrid
from impasto.gui.pages.data.news import DataNews
from impasto.gui.shell import Shell
from impasto.gui.state.gallery import (
    Entry,
    Key,
    marked,
    own_masks,
    paths_by_folder,
    with_new_captions,
)
from impasto.gui.widgets.dialogs import confirm
from impasto.gui.widgets.menus import Command, Item, MenuItems, Submenu
from impasto.gui.worker import call_in_worker
from impasto.settings.fields import with_labels
from impasto_system.errors import ImpastoError, Refused
from impasto_system.text import counted, listed

T = TypeVar("T")
_ICONS = {"Add": "plus", "Remove": "minus", "Rename": "tag", "Replace": "search"}
_FIRST_USE = "The model is downloaded once. Your pictures stay on this computer."


class Browser(Protocol):
    def save_current(self) -> bool: ...
    def note(self, changed: list[Entry]) -> None: ...
    def read_again(self) -> None: ...


class Tools:
    def __init__(self, shell: Shell, page: Browser, grid: PictureGrid, activity: Activity) -> None:
        self._shell, self._page, self._grid, self._activity = shell, page, grid, activity
        self._is_busy = False
        # Cancels the running operation. It is None while idle, and for one that must finish.
        self._stop: Command | None = None
        self._preparing, self._news = SingleJob(grid), DataNews(shell)
        # The last request of each kind ("caption", "mask"), which prefills the next dialog.
        self._last_requests: dict[str, Any] = {}

    def caption_menu(self) -> MenuItems:
        write = Item("Write captions automatically…", self._write_captions, "train")
        edits = (
            Item(f"{title}…", partial(self.edit, verb), _ICONS[verb])
            for verb, (title, _) in EDITS.items()
        )
        return [write, None, *edits]

    def mask_menu(self) -> MenuItems:
        return [
            Item("Make masks automatically…", self._make_masks, "train"),
            Item("Paint this picture's mask…", self.paint, "edit"),
            Item("Remove the selected pictures' masks…", self._remove_masks, "trash"),
        ]

    def picture_menu(self, entry: Entry) -> MenuItems:
        """Return what can be done with the selection, whose current picture is `entry`."""
        copy = partial(desktop.copy_text, self._grid)
        title, icon = self.leave_out_title(), "undo" if entry.left_out else "exclude"
        leave_out = Item(title, self.leave_out_or_bring_back, icon, keys="Delete")
        return [
            Item("Paint its mask…", self.paint, "mask", is_enabled=not entry.problem),
            leave_out._replace(is_enabled=self.can_leave_out()),
            Submenu("Validation", self.split_menu() if entry.can_be_held_out else [], "runs"),
            None,
            Item(
                "Copy the caption", partial(copy, entry.caption), "copy", False, bool(entry.caption)
            ),
            Item("Copy the path", partial(copy, str(entry.file)), "copy"),
            Item("Show in the file manager", partial(desktop.show_file, entry.file), "folder"),
        ]

    def split_menu(self) -> MenuItems:
        def store(choice: SplitChoice | None) -> None:
            save = partial(self._grid.gallery.store_split_choice, entries, choice)
            self.prepare(save, self._changed, must_finish=True)

        entries = [entry for entry in self._grid.chosen if entry.can_be_held_out]
        many = f" {len(entries):,} pictures" if len(entries) > 1 else ""
        titles: dict[SplitChoice | None, str] = {
            "hold_out": f"Hold out{many}",
            "always_train": f"Always train on{many}",
            None: "Automatic",
        }
        chosen = {entry.split_choice for entry in entries}
        return [
            Item(title, partial(store, choice), is_checked=chosen == {choice})
            for choice, title in titles.items()
        ]

    def may_close(self) -> bool:
        if (stop := self._stop) is None:
            return True
        more = "What it has written stays, and can be undone."
        if agreed := confirm(self._grid, "Stop the work on your pictures?", more, "Stop it"):
            stop()
        return agreed

    def forget_outcome(self) -> None:
        """Dismiss the last operation's report, which no longer applies once folders change."""
        if not self._is_busy:
            self._activity.dismiss()

    def edit(self, verb: str, tag: str = "") -> None:
        title, _ = EDITS[verb]
        form = self.form(title, "Undo takes it back, also after a restart.")
        if make := ask_edit(form, verb, tag):
            self._apply(make, [entry for entry in form.entries if not entry.problem])

    def to_share_with(self) -> list[Entry]:
        """Return the selected pictures that could take the current one's caption."""
        if (current := self._grid.current) is None or current.problem:
            return []
        return [e for e in self._grid.chosen if not (e.caption or e.problem or e is current)]

    def share(self, text: str) -> None:
        self.require_idle()
        self._apply(partial(tags.fill_in, text), self.to_share_with())

    def to_leave_out_or_bring_back(self) -> list[Entry]:
        """Return the selected pictures whose left-out state matches the current picture's."""
        is_left_out = bool(self._grid.current and self._grid.current.left_out)
        return [e for e in self._grid.chosen if (e.left_out if is_left_out else not e.problem)]

    def can_leave_out(self) -> bool:
        return bool(self.to_leave_out_or_bring_back())

    def leave_out_title(self) -> str:
        count, current = len(self.to_leave_out_or_bring_back()), self._grid.current
        many = f" {count:,}" if count > 1 else ""
        return f"Bring{many} back" if current and current.left_out else f"Leave{many} out"

    def leave_out_or_bring_back(self) -> None:
        if entries := self.to_leave_out_or_bring_back():
            self.set_left_out(entries, not entries[0].left_out)

    def set_left_out(self, entries: list[Entry], left_out: bool) -> None:
        store = partial(bulk.set_left_out, paths_by_folder(entries), left_out)
        self.prepare(store, lambda _: self._changed(marked(entries, left_out)), must_finish=True)

    def undo(self) -> None:
        self.require_idle()
        roots = [Path(folder.path) for folder in self._shell.form.folders]
        self.prepare(partial(bulk.last_change, roots), self._ask_to_undo)

    def paint(self) -> None:
        self._require_mask_files()
        if (entry := self._grid.current) is None or not mask_editor.can_be_painted(entry):
            raise Refused("No picture that is trained on is selected.", "Click one first.")
        self.prepare(partial(mask_editor.load, entry), partial(self._paint, entry))

    def _paint(self, first: Entry, layers: Layers) -> None:
        """Open the editor on the pictures that are shown."""
        grid, last = self._grid, self._last_requests.get("mask")
        shown = filter(mask_editor.can_be_painted, (grid.gallery.entries[i] for i in grid.shown))
        files = {mask_editor.canvas_key(entry): entry for entry in shown}
        files[key := mask_editor.canvas_key(first)] = first
        entries, start = list(files.values()), list(files).index(key)
        editor = mask_editor.MaskEditor(grid, entries, start, layers, last and last.model)
        editor.edit()
        if editor.index != start:
            grid.go_to(entries[editor.index].key)
        if masks := editor.saved:
            names = tuple(file.name for file in masks)
            likely = (e for e in grid.gallery.entries if e.path.endswith(names) and not e.left_out)
            self._changed([e.with_painted_mask(masks[e.file]) for e in likely if e.file in masks])

    def _remove_masks(self) -> None:
        self.require_idle()
        masks = own_masks(entry for entry in self._grid.chosen if not entry.left_out)
        if not masks:
            raise Refused("No selected picture has a mask file beside it.", "Select one that has.")
        count = counted(sum(map(len, masks.values())), "mask")
        more = "Those pictures are then trained whole. Undo brings the masks back."
        if confirm(self._grid, f"Remove {count}?", more, "Remove"):
            self.run("Removing masks", partial(bulk.remove_masks, masks), "Removed", "mask")

    def _changed(self, entries: list[Entry]) -> None:
        self._page.note(entries)
        self._page.read_again()

    def prepare(
        self, work: Callable[[], T], done: Callable[[T], None], must_finish: bool = False
    ) -> None:
        """Save the caption, then run a short job. A double click runs it only once."""
        if self._page.save_current() and not self._preparing.is_running:
            self._preparing.run(lambda _: work(), done, must_finish=must_finish)

    def _ask_to_undo(self, last: bulk.LastChange | None) -> None:
        if last is None:
            self._shell.tell("There is nothing to undo.")
            return
        folders = listed([root.name for root in sorted(set(last.roots))])
        more = f"It changed {counted(last.files, 'file')} in {folders} ({words.when(last.time)}). "
        more += "What you have edited since stays as it is."
        if confirm(self._grid, f"Undo: {last.label[:200]}", more, "Undo it"):
            self.run("Undoing", partial(bulk.take_back, last), "Put back", "file", can_stop=False)

    def _apply(self, make: MakeEdit, entries: list[Entry]) -> None:
        work = partial(bulk.edit_all, make, paths_by_folder(entries))
        self.run("Editing captions", work, f"{make().label[:120]}: changed", "caption")

    def run(
        self,
        stage: str,
        work: Callable[..., bulk.Tally],
        did: str,
        noun: str,
        can_stop: bool = True,
    ) -> None:
        """Run `work` in a worker process, and report its result as "<did> <count> <noun>s"."""

        def done(tally: bulk.Tally) -> None:
            self._activity.report(tally.note, tally.skipped)
            self._end(f"{did} {counted(tally.changed, noun)}.")

        def stop() -> None:
            job.cancel()
            self._end("Stopped. Undo takes back what it had changed.")

        job = jobs.run(
            self._grid,
            partial(call_in_worker, work, ()),
            done,
            failed=partial(self._end, is_bad=True),
            progress=self._activity.progress,
            must_finish=not can_stop,
        )
        self._is_busy, self._stop = True, stop if can_stop else None
        self._activity.begin(stage, self._stop)

    def _make_masks(self) -> None:
        from impasto.gui.pages.data import automatic  # Lazy, for a fast start.

        self._require_mask_files()
        text = f"It finds the subject, so that the background counts little. {_FIRST_USE}"
        last = self._last_requests.get("mask")
        self._automate("mask", automatic.ask_masks(self.form("Automatic masks", text), last))

    def _write_captions(self) -> None:
        # Lazy, for a fast start.
        from impasto.captioning.request import CaptionRequest
        from impasto.gui.pages.data import automatic
        from impasto.gui.state.captioners import Captioners

        def ask(captioners: Captioners) -> None:
            form, last = self.form("Automatic captions", ""), self._last_requests.get("caption")
            requests = automatic.ask_captions(form, last, self._shell.form, captioners)
            if requests and isinstance(request := requests[0], CaptionRequest):
                self._pass_trigger_on(request.trigger.strip())
            self._automate("caption", requests)

        self.prepare(partial(Captioners.find, self._shell.form.get("model.source")), ask)

    def _automate(self, kind: str, requests: list[Any]) -> None:
        from impasto.gui.pages.data.automatic import Follower

        if requests:
            self._last_requests[kind] = requests[0]
            wrote = self._show_captions if kind == "caption" else lambda _: None
            follower = Follower(self._activity, requests, wrote, self._end)
            self._is_busy, self._stop = True, follower.cancel

    def _pass_trigger_on(self, typed: str) -> None:
        """Give the Train page the captions' trigger word. One that it has already is kept."""

        def use() -> None:
            form.set("data.trigger", typed)
            self._shell.remember()

        def use_now() -> None:
            use()
            self._shell.refresh_page()

        form = self._shell.form
        if not (present := form.get("data.trigger")):
            use()
        elif typed and typed != present:
            more = f'The captions get "{typed}", and training adds "{present}" too.'
            buttons = {"Use the new one": use_now}
            self._news.tell("The Train page has another trigger word.", more, "note", buttons)

    def _show_captions(self, written: set[Key]) -> None:
        entries = [entry for entry in self._grid.gallery.entries if entry.key in written]
        jobs.run(self._grid, lambda _: [*with_new_captions(entries)], self._page.note)

    def _end(self, headline: str | ImpastoError, is_bad: bool = False) -> None:
        self._activity.end(headline, is_bad)
        self._is_busy, self._stop = False, None
        # The rescan is deferred, since the job may have stopped because the window is closing.
        Timer(self._grid, self._page.read_again).ensure("idle")

    def form(
        self,
        title: str,
        text: str,
        suits: Callable[[Entry], bool] = lambda _: True,
        chosen: list[Entry] | None = None,
    ) -> Form:
        """Create the dialog for a bulk operation on the entries that it `suits`, unless left out.

        `chosen` takes the place of the grid's selection.
        """
        self.require_idle()
        if not self._page.save_current():
            raise Refused("The caption that you typed is not saved.", "Save or restore it first.")
        everything = [e for e in self._grid.gallery.entries if not e.left_out and suits(e)]
        if all(entry.problem for entry in everything):
            raise Refused("There are no pictures to work on.", "Wait for them, or add a folder.")
        chosen = [e for e in chosen or self._grid.chosen if not e.problem and suits(e)]
        return Form(self._grid, title, text, everything, chosen)

    def require_idle(self) -> None:
        if self._is_busy:
            raise Refused(
                "Another job is changing your pictures or captions.", "Wait for it, or cancel it."
            )

    def _require_mask_files(self) -> None:
        if (source := self._shell.form.get("data.masks")) != "auto":
            cause = with_labels(f"Mask files are not used while data.masks is set to {source}.")
            raise Refused(cause, "Set it to auto on the Train page, under Advanced.")
