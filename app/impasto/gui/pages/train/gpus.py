"""The choice of GPUs, for a machine that has several."""

import tkinter as tk
from collections.abc import Sequence
from functools import partial

from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Checkbox
from impasto.gui.widgets.layout import Box, in_grid, stack
from impasto.gui.widgets.text import hint
from impasto.runs.processes.ranks import UsableGpu
from impasto.settings.overrides import split_entries

_ONE, _SEVERAL = "device.gpu", "device.gpus"
_COLUMNS = 2


class GpuChoice(Box):
    def __init__(self, parent: tk.Misc, shell: Shell, gpus: Sequence[UsableGpu]) -> None:
        super().__init__(parent)
        self._shell, grid = shell, stack(Box(self), look.xs)
        self._boxes = {gpu: Checkbox(grid, _label(gpu), partial(self._tick, gpu)) for gpu in gpus}
        for place, box in enumerate(self._boxes.values()):
            in_grid(box, *divmod(place, _COLUMNS), "w", padx=(0, look.l), pady=look.xs)
        self._about = stack(hint(self), look.xs)
        self.refresh()

    def refresh(self) -> None:
        form = self._shell.form
        numbers = split_entries(_SEVERAL, f"{form.get(_ONE)} {form.get(_SEVERAL)}")
        for gpu, box in self._boxes.items():
            box.show(str(gpu.number) in numbers)
        can_join = len({gpu.group for gpu in self._boxes}) < len(self._boxes)
        about = "Tick several to share the run." if can_join else "A run takes one of them."
        if len(numbers) > 1:
            about = f"{len(numbers)} GPUs share the run, each with a batch of its own."
        self._about.set(about if numbers else f"Impasto picks one unless you do. {about}")

    def _tick(self, clicked: UsableGpu) -> None:
        """Store the ticked GPUs, dropping those that cannot share a run with the clicked one."""
        ticked = (gpu for gpu, box in self._boxes.items() if box.is_ticked)
        numbers = [str(gpu.number) for gpu in ticked if gpu.group == clicked.group]
        self._shell.form.set(_ONE, numbers[0] if len(numbers) == 1 else "")
        self._shell.form.set(_SEVERAL, "\n".join(numbers) if len(numbers) > 1 else "")
        self._shell.form_changed()


def _label(gpu: UsableGpu) -> str:
    name = gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ").removeprefix("AMD ")
    return f"{gpu.number}: {name}" + (f", {gpu.memory_gib:.0f} GiB" if gpu.memory_gib else "")
