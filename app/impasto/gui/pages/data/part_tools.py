"""The Data page's ways to crop pictures and to cut clips, one at a time or many at once."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from impasto.dataset.editing import auto_parts, bulk
from impasto.dataset.editing.auto_parts import Mode, Outcome
from impasto.dataset.media.formats import is_clip
from impasto.gui.pages.data import crop_editor, cut_editor
from impasto.gui.pages.data.grid import PictureGrid
from impasto.gui.pages.data.model_choice import ModelChoice
from impasto.gui.pages.data.part_editor import Answer, room_in
from impasto.gui.pages.data.tools import Browser, Tools
from impasto.gui.state.gallery import Entry
from impasto.gui.state.part_drafts import PartDrafts
from impasto.gui.widgets.controls import Tabs
from impasto.gui.widgets.dialogs import confirm
from impasto.gui.widgets.menus import Item, MenuItems
from impasto_system.errors import Refused
from impasto_system.progress import Reporter
from impasto_system.text import counted

Way = Literal["faces", "mask", "scenes"]
# Each way's title, and what its dialog says.
_WAYS: dict[Way, tuple[str, str]] = {
    "faces": (
        "Crop to faces",
        "Every face gets a square crop of head and shoulders. Leave out those of other people "
        "afterwards. A small model is downloaded once.",
    ),
    "mask": ("Crop to masks", "Each picture is cropped to what its mask covers, with a margin."),
    "scenes": ("Split by scene", "Every scene becomes a cut. Fades and dissolves are left out."),
}
_MODES: dict[Mode, str] = {"missing": "Skip", "add": "Add to them", "replace": "Replace them"}


def can_edit(entry: Entry | None) -> bool:
    """Tell whether a file has been decoded. One whose parts do not fit it can be mended."""
    return bool(entry and entry.source_size)


def edit_title(entry: Entry | None) -> str:
    return "Cut" if entry and is_clip(entry.path) else "Crop"


class PartTools:
    def __init__(self, page: Browser, grid: PictureGrid, tools: Tools) -> None:
        self._page, self._grid, self._tools = page, grid, tools
        self._detector: str | None = None

    def menu(self) -> MenuItems:
        kinds = {is_clip(entry.path) for entry in self._grid.gallery.entries if can_edit(entry)}
        ways = (
            Item(
                f"{title}…",
                partial(self.automate, way),
                "train",
                is_enabled=(way == "scenes") in kinds,
            )
            for way, (title, _) in _WAYS.items()
        )
        has_parts = any(entry.part for entry in self._grid.chosen)
        whole = Item("Use the selected files whole…", self._remove, "trash", is_enabled=has_parts)
        return [self.edit_item(), None, *ways, None, whole]

    def edit_item(self) -> Item:
        entry = self._grid.current
        title, icon = ("Crop and rotate…", "crop")
        if entry and is_clip(entry.path):
            title, icon = "Play and cut…", "cut"
        return Item(title, self.edit, icon, keys="C", is_enabled=can_edit(entry))

    def edit(self) -> None:
        """Open the current picture's or clip's editor."""
        self._tools.require_idle()
        entry, room = self._grid.current, room_in(self._grid.winfo_toplevel())
        if entry is None or not can_edit(entry):
            raise Refused("No picture or clip that can be read is selected.", "Click one first.")
        gallery, has_next = self._grid.gallery, self._grid.next_file(can_edit) is not None

        def cut(drafts: PartDrafts) -> None:
            editor = cut_editor.CutEditor(self._grid, drafts, room, gallery.window_seconds)
            self._edited(editor.edit(has_next))

        def crop(loaded: crop_editor.Loaded) -> None:
            self._edited(crop_editor.CropEditor(self._grid, loaded, gallery.shapes).edit(has_next))

        if is_clip(entry.path):
            self._tools.prepare(partial(PartDrafts.load, entry), cut)
        else:
            self._tools.prepare(partial(crop_editor.load, entry, room), crop)

    def automate(self, way: Way, among: list[Entry] | None = None) -> None:
        """Ask which files to crop or cut in this way, and do it. `among` replaces the selection."""

        def suits(entry: Entry) -> bool:
            return can_edit(entry) and is_clip(entry.path) == (way == "scenes")

        title, text = _WAYS[way]
        noun = "cut" if way == "scenes" else "crop"
        form = self._tools.form(title, f"{text} Undo takes it back.", suits, among)
        modes: Tabs[Mode] = Tabs(form.rows, _MODES, "missing", others="plain")
        if any(entry.part and suits(entry) for entry in self._grid.gallery.entries):
            form.rows.add(f"If it has {noun}s", modes)
        model = None
        if way == "faces":
            model = form.rows.add("Model", ModelChoice(form.rows, way, self._detector), wide=False)
        if form.wait({title.split()[0]: lambda: True}):
            self._detector = model.chosen if model else self._detector
            work = partial(_automate, way, form.entries, modes.chosen, self._detector)
            self._tools.run(title, work, "Made", noun)

    def _edited(self, answer: Answer | None) -> None:
        if answer:
            self._page.read_again()
        if answer == "next" and (position := self._grid.next_file(can_edit)) is not None:
            self._grid.select(position)
            self.edit()

    def _remove(self) -> None:
        self._tools.require_idle()
        entries = [entry for entry in self._grid.chosen if entry.part]
        files = counted(len({entry.file for entry in entries}), "file")
        more = "All their crops and cuts are removed, with their captions. Undo brings them back."
        if confirm(self._grid, f"Use {files} whole?", more, "Remove"):
            self._tools.run("Removing crops and cuts", partial(_remove, entries), "Removed", "part")


def _automate(
    way: Way, entries: list[Entry], mode: Mode, detector: str | None, reporter: Reporter
) -> bulk.Tally:
    from impasto.captioning.faces import crop_to_faces  # Lazy, for a fast start.

    masks = {entry.file: entry.mask for entry in entries if entry.mask}
    ways: dict[Way, Callable[[], Outcome]] = {
        "faces": partial(crop_to_faces, entries, detector, mode, reporter),
        "mask": partial(auto_parts.crop_to_masks, entries, masks, mode, reporter),
        "scenes": partial(auto_parts.split_by_scene, entries, mode, reporter),
    }
    outcome = ways[way]()
    skipped = [f"Skipped {file.name}: {problem}" for file, problem in outcome.skipped.items()]
    notes = [f"Left {counted(outcome.kept, 'file')} as before."] if outcome.kept else []
    if whole := sum(not parts for parts in outcome.saved.values()):
        notes.append(f"Found only one scene in {counted(whole, 'clip')}.")
    return bulk.Tally(outcome.made, skipped, " ".join(notes))


def _remove(entries: list[Entry], reporter: Reporter) -> bulk.Tally:
    outcome = auto_parts.set_parts(
        entries, lambda _: (), "Remove crops and cuts", "replace", reporter
    )
    return bulk.Tally(outcome.dropped, [])
