"""The bench's form, with each error beside its field."""

import random
import tkinter as tk
from functools import partial

from impasto.gui.jobs import Timer
from impasto.gui.pages.testbench.entries import Entries
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Checkbox, Command, Field
from impasto.gui.widgets.layout import Box, in_grid, on_key, stack
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.suggesting_lines import SuggestingLines
from impasto.gui.widgets.text import Problem, Text, footnote, hint
from impasto.runs.folder import RunFolder
from impasto.settings.overrides import BadSetting

_ABOUT_PROMPTS = "One to a line. [trigger] is the trigger word. A line may end in its own options:"
# Shown in the fixed-width font, since in the other two hyphens look like one dash.
_OPTIONS = "--n negative  --w width  --h height\n--d seed      --l CFG    --s steps"
_SEEDS, _REST_AFTER_MS = 1_000_000, 20


class Panel(ScrollArea):
    def __init__(self, parent: tk.Misc, shell: Shell, draw: Command) -> None:
        super().__init__(parent, width=look.px(304))
        self._shell, self._form, self._draw = shell, shell.bench, draw
        self._fields: dict[str, Field] = {}
        self._problems: dict[str, Problem] = {}
        stack(Text(self.body, "Runs and LoRAs", "strong"))
        self._entries = stack(Entries(self.body, shell, self._changed))
        self._add_problem("entries", "model")
        stack(Text(self.body, "Prompts", "strong"), look.m, look.xs)
        self._prompts = stack(SuggestingLines(self.body, 4, self._take_prompts))
        self._prompts.show("\n".join(self._form.prompts))
        on_key(self._prompts.text, "<Control-Return>", self._draw_from_prompts)
        self._add_problem("prompts")
        footnote(self.body, _ABOUT_PROMPTS)
        stack(hint(self.body, _OPTIONS, "mono"), look.xs)
        # Fields are slow to make, so the rest comes once the page has been drawn.
        Timer(self, self._add_settings).ensure(_REST_AFTER_MS)

    def _add_settings(self) -> None:
        self._add_fields(negative="Negative prompt")
        row = self._add_fields(strengths="Strengths", seeds="Seeds")
        dice = Button(row, "", self._roll_seed, "quiet", "refresh", "Generate with a random seed")
        in_grid(dice, 1, 2, padx=(look.xs, 0))
        self._add_fields(width="Width", height="Height", steps="Steps", guidance="CFG")
        self._base = Checkbox(self.body, "Base model and a photo, to compare", self._take_base)
        stack(self._base, look.l, wide=False).show(self._form.shows_base)
        self.refresh()

    def refresh(self) -> None:
        """Show the entries, and the first run's values in the fields that are empty."""
        self._entries.refresh()
        summaries = self._shell.runs or {}
        known = (summaries.get(RunFolder(entry.path)) for entry in self._form.entries)
        settings = next((each.settings for each in known if each and each.settings), None)
        sample = settings.sample if settings else None
        self._prompts.suggest((sample and sample.prompts) or ())
        for name in self._fields.keys() & {"seeds", "width", "height", "steps", "guidance"}:
            value = getattr(sample, "seed" if name == "seeds" else name, None)
            usual = f"{value:g}" if isinstance(value, float) else str(value)
            self._fields[name].suggest("auto" if value is None else usual)
        if field := self._fields.get("strengths"):
            strengths = (
                ", ".join(f"{each:g}" for each in settings.sample_strengths) if settings else "1"
            )
            field.suggest("1, or 0.6, 0.8, 1" if strengths == "1" else strengths)

    def flush(self) -> None:
        self._prompts.flush()

    def show_problem(self, error: BadSetting | None) -> bool:
        """Show an error beside its field, or none. Return whether it has a field here."""
        own = self._problems.get(error.key) if error else None
        for problem in self._problems.values():
            problem.set(error if problem is own else None)
        if own:
            self.reveal(own)
        return own is not None

    def _add_fields(self, **titles: str) -> Box:
        row = stack(Box(self.body), look.s)
        row.share_width(*[1] * len(titles))
        for column, (name, title) in enumerate(titles.items()):
            gap = look.s if column else 0, 0
            in_grid(hint(row, title, fit="whole"), 0, column, "w", padx=gap, pady=(0, look.px(2)))
            field = Field(
                row, "none" if name == "negative" else "auto", partial(self._take, name), 40
            )
            self._fields[name] = in_grid(field, 1, column, "ew", padx=gap)
            field.show(getattr(self._form, name))
            on_key(field, "<Return>", self._draw)
        self._add_problem(*titles)
        return row

    def _add_problem(self, *names: str) -> None:
        self._problems |= dict.fromkeys(names, stack(Problem(self.body)))

    def _roll_seed(self) -> None:
        seed = str(random.randrange(_SEEDS))
        self._fields["seeds"].show(seed)
        self._take("seeds", seed)
        self._draw()

    def _draw_from_prompts(self) -> str:
        self._draw()
        return "break"

    def _take(self, name: str, text: str) -> None:
        setattr(self._form, name, text)
        self._changed()

    def _take_prompts(self, text: str) -> None:
        self._form.prompts = text.splitlines()
        self._changed()

    def _take_base(self) -> None:
        self._form.shows_base = self._base.is_ticked
        self._changed()

    def _changed(self) -> None:
        self.show_problem(None)
        self._shell.remember()
        self.refresh()
