"""The Basics tab: the settings that most runs change."""

import tkinter as tk
from functools import partial

from impasto.gui import words
from impasto.gui.jobs import jobs
from impasto.gui.pages.train.explained import Explained
from impasto.gui.pages.train.folder_list import FolderList
from impasto.gui.pages.train.gpus import GpuChoice
from impasto.gui.pages.train.models import ModelPicker
from impasto.gui.pages.train.prompts import PromptBox
from impasto.gui.pages.train.setting_row import browse_button
from impasto.gui.shell import Shell
from impasto.gui.state.guidance import Guidance
from impasto.gui.style import look
from impasto.gui.widgets.controls import Checkbox, Field, Item, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.layout import (
    Box,
    at_bottom,
    at_left,
    fill,
    in_grid,
    show_if,
    stack,
    stretch,
)
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Problem, Text, hint
from impasto.gui.widgets.tooltips import Tooltip
from impasto.models.specs import FamilySpec
from impasto.planning.quality import QUALITIES
from impasto.runs.processes import ranks
from impasto.settings.fields import offered_fields
from impasto.settings.form import FOLDERS, PURPOSE
from impasto.settings.presets import purposes

_MODEL, _METHOD, _QUALITY = "model.source", "train.method", "train.quality"
_TRIGGER, _NAME, _PROMPTS = "data.trigger", "save.name", "sample.prompts"
_FRAMES, _PICTURE, _GPUS = "data.frames", "sample.picture", "device.gpus"
_SLIDER, _USUAL_NAME = "slider", "as the folder of pictures"
_ENDS = {"slider.less": "such as a young person", "slider.more": "such as an old person"}
_ABOUT_SLIDERS = "A LoRA whose strength, from below 0 to above, turns one quality down or up."
_ABOUT_ENDS = "Two prompts that differ in one thing. No pictures are needed."
_LENGTHS = {"train.steps": "Steps", "train.epochs": "or epochs", "train.minutes": "or minutes"}
_NUMBERS = ("adapter.rank", "train.learning_rate", "data.resolution")
_METHODS = {
    "lora": ("LoRA", ""),
    "dora": ("DoRA", "A LoRA that also learns each layer's strength. Slower to train."),
    "loha": ("LoHa", "An add-on that holds more than a LoRA of its size. For ComfyUI."),
    "lokr": ("LoKr", "A very small add-on. For ComfyUI."),
    _SLIDER: ("Slider", ""),
    "embedding": ("Embedding", "Teaches SD1.5 or SDXL a word, and leaves the model as it is."),
    "full": ("Full fine-tune", "Trains the whole model. It needs far more VRAM and disk."),
}
# Each checkbox's setting, with its value when ticked, its label and its hint.
_SWITCHES = {
    "train.until": ("good", "Train until it is good", "Ends when the samples stop improving."),
    "prior.target": ("model", "Keep others unchanged", "Prior preservation. Twice the steps."),
}


class Basics(Card):
    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent)
        self._shell = shell
        # The error label of each setting that is here, by key.
        self.problems: dict[str, Problem] = {}
        self._titles: dict[str, Text] = {}
        # What to hide while a setting does not apply.
        self._parts: dict[str, tuple[tk.Widget, ...]] = {}
        # A row of several settings is hidden when all of them are.
        self._shared_rows: dict[tuple[str, ...], tuple[tk.Widget, ...]] = {}
        self._fields: dict[str, Field] = {}
        self._hints: dict[str, Text] = {}
        self._gpus: GpuChoice | None = None
        area = fill(ScrollArea(self.body), padx=(look.s, 0))
        self._table = area.body
        self._table.columnconfigure(1, weight=1)
        self._folders = stack(FolderList(self._row("Pictures", FOLDERS), shell, area))
        cell = self._row("Model", _MODEL)
        self._model = stack(ModelPicker(cell, shell, partial(self._set, _MODEL)))
        self._build_purpose(self._row("What to learn", PURPOSE))
        self._build_ends(self._row("Two ends", *_ENDS, has_captions=True))
        self._build_names(self._row("Trigger word", _TRIGGER, _NAME))
        self._build_quality(self._row("Quality", _QUALITY))
        self._build_length(self._row("Length", *_LENGTHS, has_captions=True))
        self._build_training(self._row("Training", _METHOD, *_NUMBERS, has_captions=True))
        self._build_switches(stack(Box(self._row("", *_SWITCHES))))
        self._build_field(self._row("Frames", _FRAMES), _FRAMES)
        cell = self._row("Sample prompts", _PROMPTS)
        self._prompts = stack(PromptBox(cell, partial(self._set, _PROMPTS)))
        line = self._build_field(self._row("Start picture", _PICTURE), _PICTURE)
        at_left(browse_button(line, _PICTURE, partial(self._set, _PICTURE)), look.s)
        jobs.run(self, lambda _: ranks.usable_gpus(), self._offer_gpus)

    @property
    def keys_shown(self) -> list[str]:
        return [*self.problems, *(["device.gpu"] if self._gpus else [])]

    @property
    def _is_slider(self) -> bool:
        return self._shell.form.get(_METHOD) == _SLIDER

    def refresh(self, guidance: Guidance) -> None:
        form = self._shell.form
        self._hide_unused(guidance)
        for key, place in self.problems.items():
            place.set(guidance.problems.get(key))
        for key, field in self._fields.items():
            if field.get().strip() != form.get(key):
                field.show(form.get(key))
            if key not in (_TRIGGER, _NAME, *_ENDS):
                field.suggest(guidance.automatic(key))
        for key, (value, *_) in _SWITCHES.items():
            self._switches[key].show(form.get(key) == value)
        self._purposes.mark(_SLIDER if self._is_slider else form.get(PURPOSE))
        may_move = guidance.spec and guidance.spec.frame_step
        show_if(self._purposes.buttons["motion"], may_move or form.get(PURPOSE) == "motion")
        self._qualities.mark(form.get(_QUALITY))
        self._folders.refresh(guidance)
        self._model.show(form.get(_MODEL), guidance.expected)
        self._prompts.refresh(form.get(_PROMPTS), guidance, self._is_slider)
        self._explain(guidance)
        if self._gpus:
            self._gpus.refresh()

    def _hide_unused(self, guidance: Guidance) -> None:
        form, hidden = self._shell.form, guidance.hidden(self._shell.form)
        if guidance.spec is None:
            hidden |= {_FRAMES, _PICTURE} - form.values.keys()
        # The row of purposes is also the way back from a slider.
        hidden.discard(PURPOSE)
        for key, parts in self._parts.items():
            for part in parts:
                show_if(part, key not in hidden)
        for keys, parts in self._shared_rows.items():
            for part in parts:
                show_if(part, set(keys) - hidden)
        self._titles[_TRIGGER].set("Name" if _TRIGGER in hidden else "Trigger word")
        self._names.share_width(_TRIGGER not in hidden, 0, 1)
        is_unnamed = not (form.needs_pictures or form.folders)
        self._fields[_NAME].suggest(_SLIDER if is_unnamed else _USUAL_NAME)

    def _explain(self, guidance: Guidance) -> None:
        form, expected, media = self._shell.form, guidance.expected, "pictures"
        if expected and expected.clips:
            media = "clips" if expected.clips == expected.pictures else "pictures and clips"
        self._titles[FOLDERS].set("Clips" if media == "clips" else "Pictures")
        method, purpose = form.get(_METHOD), purposes()[form.get(PURPOSE)]
        title, about = _METHODS.get(method, (method, ""))
        self._method.set(title)
        level = next((each for name, each in QUALITIES.items() if name == form.get(_QUALITY)), None)
        choice = expected and expected.outlook and expected.outlook.choice
        hints = {
            PURPOSE: f"{purpose.summary} Best with {purpose.advice.replace('pictures', media)}",
            _NAME: f"For the run and its {words.result_of(method, title)} file.",
            _QUALITY: choice or (level.summary if level else ""),
            _METHOD: about,
        } | _model_hints(guidance.spec)
        if self._is_slider:
            hints |= {PURPOSE: _ABOUT_SLIDERS, _NAME: "For the run and its LoRA file."}
        for key, label in self._hints.items():
            label.set(hints.get(key) or guidance.unused.get(key, ""))
        show_if(self._hints[_METHOD], about)

    def _offer_gpus(self, gpus: list[ranks.UsableGpu]) -> None:
        if len(gpus) > 1:
            self._gpus = stack(GpuChoice(self._row("GPUs", _GPUS), self._shell, gpus))

    def _row(self, title: str, *keys: str, has_captions: bool = False) -> Box:
        """Add a titled row with a place for each setting's problem, and return its cell."""
        row = len(self._titles)
        above = look.m if row else 0
        label = self._titles[keys[0]] = Text(self._table, title, "strong")
        down = above + look.px(26 if has_captions else 8)
        in_grid(label, row, 0, "nw", padx=(0, look.l), pady=(down, 0))
        cell = in_grid(Box(self._table), row, 1, "new", pady=(above, 0))
        for key in reversed(keys):
            self.problems[key] = at_bottom(Problem(cell))
        if len(keys) == 1:
            self._parts[keys[0]] = label, cell
        else:
            self._shared_rows[keys] = label, cell
        return cell

    def _field(self, parent: tk.Misc, key: str, placeholder: str = "auto", width: int = 1) -> Field:
        self._fields[key] = Field(parent, placeholder, partial(self._set, key), width)
        return self._fields[key]

    def _captioned(self, line: Box, column: int, key: str, caption: str = "") -> Box:
        """Add a column to a row of several settings, and return the box for its control."""
        setting = offered_fields()[key]
        box = in_grid(Box(line), 0, column, padx=(look.s if column else 0, 0))
        label = stack(hint(box, caption or setting.label, fit="shorten"), below=look.px(3))
        Tooltip(label, setting.explanation)
        self._parts[key] = (box,)
        return box

    def _build_purpose(self, cell: Box) -> None:
        titles = {name: purpose.title for name, purpose in purposes().items()}
        self._purposes = self._choices(cell, PURPOSE, titles | {_SLIDER: "Slider"})

    def _build_ends(self, cell: Box) -> None:
        line = stack(Box(cell))
        line.share_width(1, 1)
        for column, (key, example) in enumerate(_ENDS.items()):
            stack(self._field(self._captioned(line, column, key), key, example))
        stack(hint(cell, _ABOUT_ENDS), look.xs)

    def _build_names(self, cell: Box) -> None:
        line = self._names = stack(Box(cell))
        line.share_width(1, 0, 1)
        self._parts[_TRIGGER] = (
            in_grid(self._field(line, _TRIGGER, "such as ohwx"), 0),
            in_grid(hint(line, "A made-up word, to put in your prompts."), 1, pady=(look.xs, 0)),
            in_grid(Text(line, "Name", "strong"), 0, 1, padx=look.l),
        )
        in_grid(self._field(line, _NAME, _USUAL_NAME), 0, 2)
        self._hints[_NAME] = in_grid(hint(line), 1, 2, "new", pady=(look.xs, 0))

    def _build_quality(self, cell: Box) -> None:
        titles: dict[str, str] = {name: level.title for name, level in QUALITIES.items()}
        self._qualities = self._choices(cell, _QUALITY, titles)

    def _choices(self, cell: Box, key: str, titles: dict[str, str]) -> Tabs[str]:
        line = stack(Explained(cell))
        self._hints[key] = line.about
        return line.hold(Tabs(line, titles, "", partial(self._set, key), "plain"))

    def _build_length(self, cell: Box) -> None:
        line = stack(Box(cell))
        line.share_width(1, 1, 1)
        for column, (key, caption) in enumerate(_LENGTHS.items()):
            stack(self._field(self._captioned(line, column, key, caption), key))

    def _build_training(self, cell: Box) -> None:
        line = stack(Box(cell))
        line.share_width(0, 1, 1, 1)
        self._method = stack(MenuButton(self._captioned(line, 0, _METHOD), "LoRA", self._methods))
        for column, key in enumerate(_NUMBERS, start=1):
            stack(self._field(self._captioned(line, column, key), key))
        self._hints[_METHOD] = stack(hint(cell), look.xs)

    def _methods(self) -> MenuItems:
        chosen = self._shell.form.get(_METHOD)
        return [
            Item(title, partial(self._set, _METHOD, name), is_checked=name == chosen)
            for name, (title, _) in _METHODS.items()
        ]

    def _build_switches(self, line: Box) -> None:
        line.share_width(1, 1)
        self._switches: dict[str, Checkbox] = {}
        for column, (key, (_, label, about)) in enumerate(_SWITCHES.items()):
            box = in_grid(Box(line), 0, column)
            switch = Checkbox(box, label, partial(self._toggle, key))
            self._switches[key] = stack(switch, wide=False)
            stack(hint(box, about), look.xs)
            self._parts[key] = (box,)

    def _build_field(self, cell: Box, key: str) -> Box:
        """Fill a row with one field, and return the field's line."""
        line = stack(Box(cell))
        stretch(self._field(line, key))
        self._hints[key] = stack(hint(cell), look.xs)
        return line

    def _toggle(self, key: str) -> None:
        value, *_ = _SWITCHES[key]
        self._set(key, value if self._switches[key].is_ticked else "")

    def _set(self, key: str, text: str) -> None:
        form = self._shell.form
        # A slider is offered among the purposes too, and has no other.
        if key in (PURPOSE, _METHOD) and text == _SLIDER:
            form.set(PURPOSE, "")
            key = _METHOD
        elif key == PURPOSE and self._is_slider:
            form.set(_METHOD, "")
        form.set(key, text)
        self._shell.form_changed()


def _model_hints(spec: FamilySpec | None) -> dict[str, str]:
    """Return hints, by key, for the rows that only some models have."""
    about = {}
    if spec and (step := spec.frame_step):
        usual = spec.recipe["data"]["frames"]
        shares = ((usual - 1) * fifths // 5 + 1 for fifths in (2, 3))
        fewer = sorted(set(map(spec.clip_lengths.at_most, shares)))
        about[_FRAMES] = (
            f"Trained at a time: {', '.join(map(str, fewer))} or the usual {usual}, "
            f"for example. It goes in steps of {step}. Fewer need less VRAM."
        )
    if spec and spec.source:
        verb = "edit" if spec.source.kind == "before" else "set in motion"
        about[_PICTURE] = f"The picture that the samples {verb}. One from your data, unless set."
    return about
