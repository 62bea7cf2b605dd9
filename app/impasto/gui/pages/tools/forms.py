"""A form for each tool, with each error beside its field."""

import tkinter as tk
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

from impasto.adapters.block_strengths import typed_strength
from impasto.adapters.convert import Recipe
from impasto.adapters.extract import USUAL_RANK, extract_adapter, usual_name
from impasto.adapters.shrink import typed_rank
from impasto.gui.pages.tools.pickers import LoraPicker, ModelButton, ask_to_place, ask_where
from impasto.gui.shell import Shell
from impasto.gui.state.tools import Work
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Checkbox, Choice, Field
from impasto.gui.widgets.layout import Box, Slot, W, at_right, show_if, stack
from impasto.gui.widgets.text import Problem, Text, footnote, hint
from impasto.models.specs import family_specs
from impasto.runs.outputs.reworking import Order, Source, merge
from impasto.settings.overrides import BadSetting

T = TypeVar("T")


class ToolForm(Box):
    # The tool's name, which is also its button's.
    verb: ClassVar[str]
    about: ClassVar[str]

    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent)
        self.shell = shell
        self._problems: dict[str, Problem] = {}
        stack(hint(self, self.about, "body"))
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def ask_for_work(self) -> Work | None:
        """Check the form, and ask where the result goes. Raises BadSetting."""
        raise NotImplementedError

    def offer(self, source: Source) -> None:
        """Take an adapter that was chosen on another page, if this tool reads any."""

    def show_problem(self, error: BadSetting | None) -> None:
        for key, problem in self._problems.items():
            problem.set(error if error and error.key == key else None)

    def add(self, key: str, label: str, make: Callable[[tk.Misc], W], note: str = "") -> W:
        stack(Text(self, label, "strong"), look.l, look.xs)
        control = make(self)
        stack(control, wide=isinstance(control, Box))
        self._problems[key] = stack(Problem(self))
        if note:
            footnote(self, note)
        return control

    def add_number(self, key: str, label: str, usual: str, note: str = "") -> Field:
        return self.add(key, label, lambda parent: Field(parent, usual, width=96), note)


class _FileOptions(Slot):
    """The questions that only some files raise: their family, and their diff tensors."""

    _family: Choice[str] | None = None
    _diffs: Checkbox | None = None

    def fit(self, pickers: list[LoraPicker]) -> None:
        facts = [each.facts for each in pickers if each.facts]
        is_unsure = bool(facts) and all(
            len(each.families) != 1 and not each.steps for each in facts
        )
        families = (facts[0].families or tuple(family_specs())) if is_unsure else ()
        has_diffs = any(each.has_diffs for each in facts)
        if not self.renew((families, has_diffs)):
            return
        self._family = self._diffs = None
        if families:
            titles = {"": "Any that fits"} | {n: family_specs()[n].title for n in families}
            stack(Text(self, "Family", "strong"), look.l, look.xs)
            self._family = stack(Choice(self, titles, ""), wide=False)
        if has_diffs:
            box = Checkbox(self, "Leave out its diff tensors, which only ComfyUI applies")
            self._diffs = stack(box, look.l, wide=False)

    def order(self, sources: list[Source], ending: str, rank: int | None) -> Order:
        recipe = Recipe(rank=rank, keeps_diffs=not (self._diffs and self._diffs.is_ticked))
        name = Path(f"{sources[0].name}-{ending}.safetensors")
        return Order(sources, name, recipe, (self._family and self._family.chosen) or None)


class _OfOneLora(ToolForm):
    def build(self) -> None:
        self._lora = self.add("lora", "LoRA", lambda p: LoraPicker(p, self.shell, self.changed))

    def offer(self, source: Source) -> None:
        self._lora.choose(source)

    def changed(self) -> None:
        self.show_problem(None)

    @property
    def source(self) -> Source:
        _require_usable([self._lora], "lora")
        return _chosen(self._lora.source, "lora", "LoRA")


class ConvertForm(_OfOneLora):
    verb = "Convert"
    about = "Rewrites another trainer's LoRA in the form that ComfyUI and diffusers both load."

    def build(self) -> None:
        super().build()
        self._file_options = stack(_FileOptions(self))

    def changed(self) -> None:
        super().changed()
        self._file_options.fit([self._lora])

    def ask_for_work(self) -> Work | None:
        return ask_to_place(self.shell, self._file_options.order([self.source], "converted", None))


class ShrinkForm(ConvertForm):
    verb = "Shrink"
    about = "Makes a smaller file of a lower rank, and says how much of the LoRA it keeps."

    def build(self) -> None:
        super().build()
        self._rank = self.add_number("rank", "Rank", "half", "Half the rank is half the size.")

    def changed(self) -> None:
        super().changed()
        self._rank.suggest(self._half() or "half")

    def ask_for_work(self) -> Work | None:
        source, rank = self.source, typed_rank(self._rank.get() or self._half())
        if (facts := self._lora.facts) and rank >= facts.rank:
            raise BadSetting("rank", f"It has rank {facts.rank} already.", "Use a lower one.")
        return ask_to_place(self.shell, self._file_options.order([source], f"rank-{rank}", rank))

    def _half(self) -> str:
        return str(max(1, self._lora.facts.rank // 2)) if self._lora.facts else ""


class MergeForm(_OfOneLora):
    verb = "Merge"
    about = "Writes a copy of a model with the LoRA in its weights. It is as large as the model."

    def build(self) -> None:
        super().build()
        self._model = self.add("model", "Model", partial(ModelButton, noun="model"))
        self._strength = self.add_number("strength", "Strength", "1")

    def ask_for_work(self) -> Work | None:
        source = replace(self.source, weight=_strength_in(self._strength, "strength"))
        model = _chosen(self._model.source, "model", "model")
        to = ask_where(self.shell, f"{source.name}-merged.safetensors")
        return Work(merge, (source, model, to, True), to) if to else None


class CombineForm(ToolForm):
    verb = "Combine"
    about = "Makes one LoRA that draws as several do together, each at its own weight."

    def build(self) -> None:
        self._weights: dict[LoraPicker, Field] = {}
        self._list = self.add("loras", "LoRAs and their weights", Box)
        stack(Button(self, "Add another", self._add_line, "quiet", "plus"), wide=False)
        self._file_options = stack(_FileOptions(self))
        note = "Left empty, the result is exact, and as large as all of them together."
        self._rank = self.add_number("rank", "Rank", "exact", note)
        self._add_line()
        self._add_line()

    def offer(self, source: Source) -> None:
        if all(picker.source != source for picker in self._weights):
            empty = next((picker for picker in self._weights if not picker.source), None)
            (empty or self._add_line()).choose(source)

    def ask_for_work(self) -> Work | None:
        _require_usable(self._weights, "loras")
        sources = [
            replace(picker.source, weight=_strength_in(weight, "loras"))
            for picker, weight in self._weights.items()
            if picker.source
        ]
        if len(sources) < 2:
            raise BadSetting("loras", "There is nothing to combine.", "Choose two LoRAs or more.")
        rank = typed_rank(self._rank.get()) if self._rank.get().strip() else None
        return ask_to_place(self.shell, self._file_options.order(sources, "combined", rank))

    def _add_line(self) -> LoraPicker:
        picker = stack(LoraPicker(self._list, self.shell, self._changed), below=look.s)
        remove = partial(self._remove, picker)
        at_right(Button(picker.row, "", remove, "quiet", "close", "Take it off"), look.xs)
        self._weights[picker] = at_right(Field(picker.row, "1", width=64))
        return picker

    def _remove(self, picker: LoraPicker) -> None:
        del self._weights[picker]
        show_if(picker, False)
        self._changed()

    def _changed(self) -> None:
        self.show_problem(None)
        self._file_options.fit(list(self._weights))


class ExtractForm(ToolForm):
    verb = "Extract"
    about = (
        "Makes a LoRA of the difference between a fine-tune and the model that it was trained "
        "from, and says how much of the difference it holds. A large model takes minutes."
    )

    def build(self) -> None:
        self._tuned = self.add("tuned", "Fine-tune", partial(ModelButton, noun="fine-tune"))
        self._base = self.add("base", "Base model", partial(ModelButton, noun="base model"))
        note = "A higher rank holds more, in a larger file."
        self._rank = self.add_number("rank", "Rank", str(USUAL_RANK), note)

    def ask_for_work(self) -> Work | None:
        tuned = _chosen(self._tuned.source, "tuned", "fine-tune")
        base = _chosen(self._base.source, "base", "base model")
        rank = typed_rank(self._rank.get() or str(USUAL_RANK))
        to = ask_where(self.shell, usual_name(tuned))
        return Work(extract_adapter, (tuned, base, to, rank, True), to, model=base) if to else None


def _chosen(value: T | None, key: str, noun: str) -> T:
    if not value:
        raise BadSetting(key, f"No {noun} is chosen.", "Choose one.")
    return value


def _require_usable(pickers: Iterable[LoraPicker], key: str) -> None:
    for picker in pickers:
        if picker.source and picker.is_unusable:
            raise BadSetting(key, f"{picker.source.name} cannot be used.", "Choose another LoRA.")


def _strength_in(field: Field, key: str) -> float:
    return typed_strength(field.get().strip() or "1", key)
