"""The box of sample prompts, which shows the automatic ones while it is empty."""

import tkinter as tk
from collections.abc import Callable

from impasto.gui.state.guidance import Guidance
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.layout import Box, in_grid, show_if
from impasto.gui.widgets.suggesting_lines import SuggestingLines
from impasto.gui.widgets.text import hint
from impasto.planning.judge_prompts import PromptKind
from impasto.settings.prompts import KEY

_LINES = 3
_HOW = "One to a line. [trigger] is your trigger word, and --n begins a negative prompt."
_UNTIL_KNOWN = "Chosen from your captions, unless you type some."
_FOR_SLIDERS = "One to a line. Each is drawn at strengths from below 0 to above."
_SLIDERS_SUBJECT = "The slider's subject, unless you type some."
_KINDS: dict[PromptKind, str] = {
    "subject": "a caption",
    "scene": "a new scene",
    "stranger": "no trigger word",
}


class PromptBox(Box):
    def __init__(self, parent: tk.Misc, changed: Callable[[str], None]) -> None:
        super().__init__(parent)
        self._changed, self._automatic = changed, ""
        self.columnconfigure(0, weight=1)
        self._lines = in_grid(SuggestingLines(self, _LINES, changed), 0)
        self._edit = in_grid(Button(self, "Edit these", self._take_over, "quiet"), 0, 1, "n")
        self._edit.grid_configure(padx=(look.s, 0))
        self._about = in_grid(hint(self), 1, columnspan=2, pady=(look.xs, 0))

    def refresh(self, typed: str, guidance: Guidance, is_slider: bool) -> None:
        if self._lines.get().strip() != typed:
            self._lines.show(typed)
        self._automatic = guidance.chosen.get(KEY, "")
        unknown = _SLIDERS_SUBJECT if is_slider else _UNTIL_KNOWN
        self._lines.suggest(self._automatic.splitlines() or [unknown])
        show_if(self._edit, self._automatic and not typed)
        kinds = guidance.expected.prompt_kinds if guidance.expected and not typed else []
        tried = ", ".join(_KINDS[kind] for kind in kinds)
        why = f"Automatic: {tried}. If all come to look like your pictures, it is overfitting."
        self._about.set(why if "scene" in kinds else _FOR_SLIDERS if is_slider else _HOW)

    def _take_over(self) -> None:
        self._lines.text.focus_set()
        self._changed(self._automatic)
