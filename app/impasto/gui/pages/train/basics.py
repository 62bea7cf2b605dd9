"""The few choices that a first run needs."""

from __future__ import annotations

import tkinter as tk
import webbrowser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from impasto.gui import words
from impasto.gui.pages.folder_options import folder_items
from impasto.gui.pages.train.choices import METHODS, listed_model, model_items
from impasto.gui.pages.train.gpus import GpuChoice
from impasto.gui.pages.train.own_models import OwnModels
from impasto.gui.pages.train.switches import Switches
from impasto.gui.state.estimate import Estimate
from impasto.gui.state.form import FOLDERS, PURPOSE
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Button, Field, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Box, Card, Problem, Text, hint
from impasto.models import library
from impasto.models.lookup import normalise_source
from impasto.models.specs import FamilySpec, catalog_models, family_spec, spec_of_catalog_model
from impasto.runs.processes import ranks
from impasto.settings.presets import purposes

if TYPE_CHECKING:
    from impasto.gui.window import Window

_MODEL, _METHOD = "model.source", "train.method"
_FRAMES, _PICTURE = "data.frames", "sample.picture"


class Basics(Card):
    def __init__(self, parent: tk.Misc, window: Window, changed: Callable[[], None]) -> None:
        super().__init__(parent, pad=look.xl)
        self._window, self._changed = window, changed
        self.problems: dict[str, Problem] = {}
        self._fields: dict[str, Field] = {}
        self._hints: dict[str, Text] = {}
        self._rows: dict[str, tuple[Text, Box]] = {}
        # By source. What a model of the user's own is, only an estimate tells.
        self._specs: dict[str, FamilySpec] = {}
        self._downloaded: set[str] = set()
        self._media = "pictures"
        area = ScrollArea(self.body)
        area.pack(fill="both", expand=True)
        self._form = area.body
        self._form.columnconfigure(1, weight=1)
        self._build_pictures(self._row("Pictures", FOLDERS))
        self._build_model(self._row("Model", _MODEL))
        self._build_purpose(self._row("What to learn"))
        self._build_method(self._row("Method", _METHOD))
        # Its row is kept free until the cards are known.
        self._gpus: GpuChoice | None = None
        self._gpu_row = self._form.grid_size()[1]
        self._form.rowconfigure(self._gpu_row, minsize=1)
        window.jobs.run(self, lambda _: ranks.usable_gpus(), self._offer_gpus)
        trigger = "Put it in a prompt to call up what was learned. A made-up word works best."
        self._build_field("Trigger word", "data.trigger", "such as ohwx", trigger)
        self._build_field("Name", "save.name", "as the folder of pictures")
        self._switches = Switches(self._row("Training"), self._set)
        self._switches.pack(fill="x")
        self._build_field("Frames", _FRAMES, "as suits the model")
        line = self._build_field("Samples' picture", _PICTURE, "one from your data")
        Button(line, "Choose…", self._ask_picture).pack(side="left", padx=look.s)

    def fit_to(self, expected: Estimate) -> None:
        source = self._window.draft.get(_MODEL)
        self._specs[source] = family_spec(expected.family)
        (self._downloaded.add if expected.is_downloaded else self._downloaded.discard)(source)
        some = "clips" if expected.clips == expected.pictures else "pictures and clips"
        self._media = some if expected.clips else "pictures"
        self.refresh()

    def refresh(self) -> None:
        draft = self._window.draft
        for key, field in self._fields.items():
            if field.get().strip() != draft.get(key):
                field.show(draft.get(key))
        self._folders.set(", ".join(Path(f.path).name for f in draft.folders) or "None chosen yet")
        self._add.set("Add a folder" if draft.folders else "Choose a folder")
        if draft.folders:
            self._folder_button.pack(side="right", padx=(look.s, 0), after=self._add)
        else:
            self._folder_button.pack_forget()
        self._show_model(draft.get(_MODEL))
        method = draft.get(_METHOD)
        title, about = METHODS.get(method, (method, ""))
        self._method.set(title)
        self._about_method.set(about)
        self._purposes.mark(draft.get(PURPOSE))
        purpose = purposes()[draft.get(PURPOSE)]
        advice = purpose.advice.replace("pictures", self._media)
        self._about_purpose.set(f"{purpose.summary} Best with {advice}")
        self._rows[FOLDERS][0].set("Clips" if self._media == "clips" else "Pictures")
        self._hints["save.name"].set(f"For the run and its {words.result_of(method, title)} file.")
        self._show_model_rows()
        self._switches.show(draft)
        if self._gpus:
            self._gpus.show(draft)

    def _offer_gpus(self, gpus: list[ranks.UsableGpu]) -> None:
        if len(gpus) > 1:
            cell = self._row("GPUs", row=self._gpu_row)
            # Tab goes through them in the order of stacking.
            cell.lift(self._rows[_METHOD][1])
            self._gpus = GpuChoice(cell, gpus, self._changed)
            self._gpus.pack(fill="x")
            self._gpus.show(self._window.draft)

    def _show_model_rows(self) -> None:
        draft = self._window.draft
        model = listed_model(draft.get(_MODEL))
        spec = spec_of_catalog_model(model.hub_id) if model else self._specs.get(draft.get(_MODEL))
        about = {_FRAMES: "", _PICTURE: ""}
        if spec and spec.frame_step:
            about[_FRAMES] = (
                f"The most taken from a clip, {spec.recipe['data']['frames']} unless set. "
                f"Fewer need less memory. One more than a multiple of {spec.frame_step}."
            )
        if spec and spec.source and spec.source.kind == "before":
            about[_PICTURE] = "The picture that the samples edit."
        elif spec and spec.continues_first_frames(draft.get("model.image_to_video") == "yes"):
            about[_PICTURE] = "The picture that the samples set in motion."
        for key, text in about.items():
            self._hints[key].set(text)
            for widget in self._rows[key]:
                # A value left from another model stays in sight, so that it can be removed.
                if text or draft.get(key):
                    widget.grid()
                else:
                    widget.grid_remove()

    def _row(self, title: str, key: str = "", row: int | None = None) -> Box:
        row = row or self._form.grid_size()[1]
        above = (look.px(24) if row else 0, 0)
        label = Text(self._form, title, "strong")
        label.grid(row=row, column=0, sticky="nw", padx=(0, look.xl), pady=(above[0] + look.s, 0))
        cell = Box(self._form)
        cell.grid(row=row, column=1, sticky="ew", pady=above)
        if key:
            self._rows[key] = label, cell
            self.problems[key] = Problem(cell)
            self.problems[key].pack(side="bottom", fill="x")
        return cell

    def _build_pictures(self, cell: Box) -> None:
        self._add = Button(cell, "Choose a folder", self._window.add_folder)
        self._add.pack(side="right", padx=(look.s, 0))
        self._folder_button = MenuButton(cell, "Options", self._folder_menu)
        self._folders = Text(cell, fit="shorten")
        self._folders.pack(side="left", fill="x", expand=True)

    def _build_model(self, cell: Box) -> None:
        line = Box(cell)
        line.pack(fill="x")
        self._own_models = OwnModels(line, self._window, partial(self._set, _MODEL))
        self._model = MenuButton(line, "Choose a model", self._model_menu)
        self._model.pack(side="left")
        self._own_models.pack(side="left", padx=(look.s, 0))
        self._about_model = hint(cell)
        self._about_model.pack(fill="x", pady=(look.px(6), 0))
        self._access = Box(cell)
        Button(self._access, "Open its licence page", self._open_licence).pack(side="left")
        to_token = partial(self._window.show, "system")
        Button(self._access, "Enter my token", to_token).pack(side="left", padx=look.s)

    def _build_purpose(self, cell: Box) -> None:
        titles = {name: purpose.title for name, purpose in purposes().items()}
        self._purposes = Tabs(cell, titles, "", self._choose_purpose, others="plain")
        self._purposes.pack(anchor="w")
        self._about_purpose = hint(cell)
        self._about_purpose.pack(fill="x", pady=(look.px(6), 0))

    def _build_method(self, cell: Box) -> None:
        items = [(title, partial(self._set, _METHOD, name)) for name, (title, _) in METHODS.items()]
        self._method = MenuButton(cell, "LoRA", lambda: items)
        self._method.pack(side="left", anchor="n")
        self._about_method = hint(cell)
        self._about_method.pack(side="left", fill="x", expand=True, padx=(look.m, 0))

    def _build_field(self, title: str, key: str, placeholder: str, explanation: str = "") -> Box:
        """Returns the field's line."""
        cell = self._row(title, key)
        line = Box(cell)
        line.pack(fill="x")
        self._fields[key] = Field(line, placeholder, partial(self._set, key), 300)
        self._fields[key].pack(side="left")
        self._hints[key] = hint(cell, explanation)
        self._hints[key].pack(fill="x", pady=(look.px(6), 0))
        return line

    def _folder_menu(self) -> MenuItems:
        add = partial(self._window.add_folder, regularisation=True)
        return [("Add regularisation pictures…", add), *folder_items(self._window)]

    def _model_menu(self) -> MenuItems:
        known = model_items(partial(self._set, _MODEL))
        own = [
            ("A file on this computer…", self._ask_file),
            ("A folder on this computer…", self._ask_folder),
            ("By its name…", self._ask_name),
        ]
        return [*known, None, *own]

    def _show_model(self, source: str) -> None:
        model = listed_model(source)
        about = source or "Pick the one that you make pictures with: a LoRA fits only its own kind."
        is_here = source in self._downloaded
        if model:
            download = f"A download of {words.size(model.download_gib * 2**30)}, once."
            about = (
                f"{'It is on this computer.' if is_here else download} Licence: {model.licence}."
            )
        if model and model.gated and not is_here:
            about += " It is gated: accept its licence on Hugging Face, and enter your token."
            self._access.pack(fill="x", pady=(look.s, 0))
        else:
            self._access.pack_forget()
        title = model.title if model else Path(source).name or "Choose a model"
        self._model.set(look.shortened(title, "strong", look.px(300)))
        self._about_model.set(about)

    def _ask_file(self) -> None:
        if file := dialogs.ask_file(
            self, "Choose a checkpoint or a diffusion model", ".safetensors"
        ):
            self._set(_MODEL, str(file))

    def _ask_picture(self) -> None:
        if file := dialogs.ask_file(self, "Choose the samples' picture", ".png .jpg .jpeg .webp"):
            self._set(_PICTURE, str(file))

    def _ask_folder(self) -> None:
        folder = dialogs.ask_folder(self, "Choose a model's folder")
        if folder and library.holds_models(folder):
            self._own_models.add_folder(folder)
        elif folder:
            self._set(_MODEL, str(folder))

    def _ask_name(self) -> None:
        def take(text: str) -> None:
            self._set(
                _MODEL, text if not text or text in catalog_models() else normalise_source(text)
            )

        how = "A Hugging Face name such as owner/model, or the path of a model on this computer."
        dialogs.ask_text(self, "Name a model", how, "Use it", take, self._window.draft.get(_MODEL))

    def _open_licence(self) -> None:
        model = listed_model(self._window.draft.get(_MODEL))
        page = f"https://huggingface.co/{model.hub_id if model else ''}"

        def opened(did: bool) -> None:
            if not did:
                self._window.tell("No web browser was found.", f"The page is {page}", "note")

        self._window.jobs.run(self, lambda _: webbrowser.open(page), opened)

    def _choose_purpose(self, name: str) -> None:
        self._window.draft.purpose = name
        self._changed()

    def _set(self, key: str, text: str) -> None:
        self._window.draft.set(key, text)
        self._changed()
