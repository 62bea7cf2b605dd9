"""The Basics tab: the few settings that a first run needs."""

import tkinter as tk
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import jobs
from impasto.gui.pages.folders import add_folder, folder_items
from impasto.gui.pages.train.gpus import GpuChoice
from impasto.gui.pages.train.models import ModelPicker, listed_model
from impasto.gui.shell import Shell
from impasto.gui.state.estimate import Estimate
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Checkbox, Field, MenuButton, Tabs
from impasto.gui.widgets.dialogs import ask_file
from impasto.gui.widgets.layout import (
    Box,
    at_bottom,
    at_left,
    at_right,
    fill,
    in_grid,
    show_if,
    stack,
    stretch,
)
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Problem, Text, footnote, hint
from impasto.models.specs import FamilySpec, family_spec, spec_of_catalog_model
from impasto.planning.quality import QUALITIES
from impasto.runs.processes import ranks
from impasto.settings.form import FOLDERS, PURPOSE
from impasto.settings.presets import purposes
from impasto_system.errors import ImpastoError

_MODEL, _METHOD = "model.source", "train.method"
_QUALITY, _MINUTES = "train.quality", "train.minutes"
_FRAMES, _PICTURE = "data.frames", "sample.picture"
_ABOUT_TRIGGER = "Put it in a prompt to call up what was learned. A made-up word works best."
_METHODS = {
    "lora": ("LoRA", "A small add-on that every program loads. The usual choice."),
    "dora": ("DoRA", "A LoRA that also learns each layer's strength. Slower to train."),
    "loha": ("LoHa", "An add-on that holds more than a LoRA of its size. For ComfyUI."),
    "lokr": ("LoKr", "A very small add-on. For ComfyUI."),
    "embedding": ("Embedding", "Teaches SD1.5 or SDXL a word, and leaves the model as it is."),
    "full": ("Full fine-tune", "Trains the whole model. It needs far more VRAM and disk."),
}
# Maps (setting, value when ticked) to the checkbox's label and hint.
_SWITCHES = {
    ("train.until", "good"): (
        "Train until it is good",
        "Ends when the samples stop improving, after at most four times the usual steps.",
    ),
    ("prior.target", "model"): (
        "Keep others unchanged",
        "Prior preservation: only the trigger word calls up your subject. Twice the steps.",
    ),
}


class Basics(Card):
    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent, pad=look.xl)
        self._shell, self._media = shell, "pictures"
        # The error label of each setting that has a row, by key.
        self.problems: dict[str, Problem] = {}
        self._rows: dict[str, tuple[Text, Box]] = {}
        self._fields: dict[str, Field] = {}
        self._choice: str | None = None
        self._hints: dict[str, Text] = {}
        # The last estimate for each model.source. Only it gives a non-catalog model's family.
        self._estimates: dict[str, Estimate] = {}
        self._table = fill(ScrollArea(self.body)).body
        self._table.columnconfigure(1, weight=1)
        self._build_pictures(self._row("Pictures", FOLDERS))
        cell = self._row("Model", _MODEL)
        self._model = stack(ModelPicker(cell, shell, partial(self._set, _MODEL)))
        self._build_purpose(self._row("What to learn", PURPOSE))
        self._build_quality(self._row("Quality", _QUALITY))
        self._build_method(self._row("Method", _METHOD))
        self._gpus: GpuChoice | None = None
        self._row("GPUs", "device.gpus")
        self._show_row("device.gpus", False)
        del self.problems["device.gpus"]  # An error in a hidden row would not be seen.
        jobs.run(self, lambda _: ranks.usable_gpus(), self._offer_gpus)
        self._build_field("Trigger word", "data.trigger", "such as ohwx", _ABOUT_TRIGGER)
        self._build_field("Name", "save.name", "as the folder of pictures")
        self._build_switches(stack(Box(self._row("Training", "train.until"))))
        self._build_field("Frames", _FRAMES, "as suits the model")
        line = self._build_field("Samples' picture", _PICTURE, "one from your data")
        at_left(Button(line, "Choose…", self._ask_picture), look.s)

    def show_choice(self, expected: Estimate | None) -> None:
        """Say what the quality and the time came to, or with None what the quality means."""
        self._choice = expected.outlook.choice if expected and expected.outlook else None

    def fit_to(self, expected: Estimate) -> None:
        self._estimates[self._shell.form.get(_MODEL)] = expected
        some = "clips" if expected.clips == expected.pictures else "pictures and clips"
        self._media = some if expected.clips else "pictures"

    def refresh(self, problems: Mapping[str, ImpastoError]) -> None:
        form = self._shell.form
        for key, field in self._fields.items():
            if field.get().strip() != form.get(key):
                field.show(form.get(key))
        for key, place in self.problems.items():
            place.set(problems.get(key))
        for (key, value), box in self._switches.items():
            box.show(form.get(key) == value)
        self._folders.set(", ".join(Path(f.path).name for f in form.folders) or "None chosen yet")
        self._add.set("Add a folder" if form.folders else "Choose a folder")
        show_if(self._folder_options, form.folders)
        label, _ = self._rows[FOLDERS]
        label.set("Clips" if self._media == "clips" else "Pictures")
        method = form.get(_METHOD)
        title, about = _METHODS.get(method, (method, ""))
        self._method.set(title)
        self._hints[_METHOD].set(about)
        self._hints["save.name"].set(f"For the run and its {words.result_of(method, title)} file.")
        self._purposes.mark(form.get(PURPOSE))
        purpose = purposes()[form.get(PURPOSE)]
        advice = purpose.advice.replace("pictures", self._media)
        self._hints[PURPOSE].set(f"{purpose.summary} Best with {advice}")
        self._qualities.mark(form.get(_QUALITY))
        level = next((each for name, each in QUALITIES.items() if name == form.get(_QUALITY)), None)
        self._hints[_QUALITY].set(self._choice or (level.summary if level else ""))
        self._show_model(form.get(_MODEL))
        if self._gpus:
            self._gpus.refresh()

    def _show_model(self, source: str) -> None:
        form, model, known = self._shell.form, listed_model(source), self._estimates.get(source)
        self._model.show(source, is_downloaded=bool(known and known.is_downloaded))
        spec = family_spec(known.family) if known else None
        spec = spec_of_catalog_model(model.hub_id) if model else spec
        about = _model_hints(spec, form.get("model.image_to_video") == "yes") if spec else {}
        for key in (_FRAMES, _PICTURE):
            self._hints[key].set(about.get(key, ""))
            # A value left from another model stays in sight, so that it can be removed.
            self._show_row(key, key in about or form.get(key))

    def _offer_gpus(self, gpus: list[ranks.UsableGpu]) -> None:
        if len(gpus) > 1:
            _, cell = self._rows["device.gpus"]
            self._gpus = stack(GpuChoice(cell, self._shell, gpus))
            self._show_row("device.gpus", True)

    def _row(self, title: str, key: str) -> Box:
        """Add a labelled row with a place for its problem, and return its cell."""
        row, table = len(self._rows), self._table
        above = look.l if row else 0
        label = Text(table, title, "strong")
        in_grid(label, row, 0, "nw", padx=(0, look.xl), pady=(above + look.s, 0))
        cell = in_grid(Box(table), row, 1, "ew", pady=(above, 0))
        self._rows[key], self.problems[key] = (label, cell), at_bottom(Problem(cell))
        return cell

    def _show_row(self, key: str, condition: object) -> None:
        for widget in self._rows[key]:
            show_if(widget, condition)

    def _build_pictures(self, cell: Box) -> None:
        self._add = at_right(Button(cell, "", partial(add_folder, self._shell)), look.s)
        options = MenuButton(cell, "Options", partial(folder_items, self._shell))
        self._folder_options = at_right(options, look.s)
        self._folders = stretch(Text(cell, fit="shorten"))

    def _build_purpose(self, cell: Box) -> None:
        titles = {name: purpose.title for name, purpose in purposes().items()}
        self._purposes = stack(Tabs(cell, titles, "", partial(self._set, PURPOSE), "plain"))
        self._hints[PURPOSE] = footnote(cell)

    def _build_quality(self, cell: Box) -> None:
        line = stack(Box(cell))
        titles: dict[str, str] = {name: level.title for name, level in QUALITIES.items()}
        self._qualities = at_left(Tabs(line, titles, "", partial(self._set, _QUALITY), "plain"))
        at_left(Text(line, "Ready in"), look.l, look.s)
        self._fields[_MINUTES] = at_left(Field(line, "any", partial(self._set, _MINUTES), 64))
        at_left(Text(line, "minutes"), look.s)
        self._hints[_QUALITY] = footnote(cell)
        self.problems[_MINUTES] = at_bottom(Problem(cell))

    def _build_method(self, cell: Box) -> None:
        items = [(title, partial(self._set, _METHOD, key)) for key, (title, _) in _METHODS.items()]
        self._method = MenuButton(cell, "LoRA", lambda: items)
        self._method.pack(side="left", anchor="n")
        self._hints[_METHOD] = stretch(hint(cell), look.m)

    def _build_switches(self, box: Box) -> None:
        box.share_width(1, 1)
        self._switches: dict[tuple[str, str], Checkbox] = {}
        for column, (setting, (label, about)) in enumerate(_SWITCHES.items()):
            switch = Checkbox(box, label, partial(self._toggle, *setting))
            self._switches[setting] = in_grid(switch, 0, column, "w", pady=(look.s, look.px(6)))
            in_grid(hint(box, about), 1, column, "new", padx=(0, look.m))

    def _build_field(self, title: str, key: str, placeholder: str, explanation: str = "") -> Box:
        """Add a row with a field, and return the field's line."""
        cell = self._row(title, key)
        line = stack(Box(cell))
        self._fields[key] = at_left(Field(line, placeholder, partial(self._set, key), 300))
        self._hints[key] = footnote(cell, explanation)
        return line

    def _ask_picture(self) -> None:
        if file := ask_file(self, "Choose the samples' picture", ".png", ".jpg", ".jpeg", ".webp"):
            self._set(_PICTURE, str(file))

    def _toggle(self, key: str, value: str) -> None:
        self._set(key, value if self._switches[key, value].is_ticked else "")

    def _set(self, key: str, text: str) -> None:
        self._shell.form.set(key, text)
        self._shell.form_changed()


def _model_hints(spec: FamilySpec, is_image_to_video: bool) -> dict[str, str]:
    """Return hints, by key, for the rows that only some models have."""
    about = {}
    if step := spec.frame_step:
        usual = spec.recipe["data"]["frames"]
        fewer = sorted({(usual - 1) * fifths // 5 // step * step + 1 for fifths in (2, 3)})
        about[_FRAMES] = (
            f"The most taken from a clip: {', '.join(map(str, fewer))} or the usual {usual}, "
            f"for example. It goes in steps of {step}. Fewer need less VRAM."
        )
    if spec.source and spec.source.kind == "before":
        about[_PICTURE] = "The picture that the samples edit."
    elif spec.continues_first_frames(is_image_to_video):
        about[_PICTURE] = "The picture that the samples set in motion."
    return about
