"""The choice of graphics cards, for a machine that has several."""

import tkinter as tk
from collections.abc import Callable, Sequence
from functools import partial

from impasto.gui.state.form import SettingsForm
from impasto.gui.style import look
from impasto.gui.widgets.controls import checkbox
from impasto.gui.widgets.text import Box, hint
from impasto.runs.processes.ranks import UsableGpu
from impasto.settings.overrides import split_entries

_ONE, _SEVERAL = "device.gpu", "device.gpus"
_COLUMNS = 2


class GpuChoice(Box):
    def __init__(
        self, parent: tk.Misc, gpus: Sequence[UsableGpu], changed: Callable[[], None]
    ) -> None:
        super().__init__(parent)
        self._changed, self._draft = changed, SettingsForm()
        cards = Box(self)
        cards.pack(fill="x", pady=(look.xs, 0))
        self._boxes = {gpu: checkbox(cards, _label(gpu), partial(self._tick, gpu)) for gpu in gpus}
        for place, box in enumerate(self._boxes.values()):
            row, column = divmod(place, _COLUMNS)
            box.grid(row=row, column=column, sticky="w", padx=(0, look.l), pady=look.xs)
        self._about = hint(self)
        self._about.pack(fill="x", pady=(look.xs, 0))

    def show(self, draft: SettingsForm) -> None:
        self._draft = draft
        numbers = split_entries(_SEVERAL, f"{draft.get(_ONE)} {draft.get(_SEVERAL)}")
        for gpu, box in self._boxes.items():
            (box.select if str(gpu.number) in numbers else box.deselect)()
        can_join = len({gpu.team for gpu in self._boxes}) < len(self._boxes)
        about = "Tick several to share the run." if can_join else "A run takes one of them."
        if len(numbers) > 1:
            about = f"{len(numbers)} cards share the run, each with a batch of its own."
        self._about.set(about if numbers else f"Impasto picks one unless you do. {about}")

    def _tick(self, ticked: UsableGpu) -> None:
        """Those that cannot work with it give way."""
        chosen = (gpu for gpu, box in self._boxes.items() if box.get() and gpu.team == ticked.team)
        numbers = [str(gpu.number) for gpu in chosen]
        self._draft.set(_ONE, numbers[0] if len(numbers) == 1 else "")
        self._draft.set(_SEVERAL, "\n".join(numbers) if len(numbers) > 1 else "")
        self._changed()


def _label(gpu: UsableGpu) -> str:
    name = gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ").removeprefix("AMD ")
    return f"{gpu.number}: {name}" + (f", {gpu.memory_gib:.0f} GiB" if gpu.memory_gib else "")
