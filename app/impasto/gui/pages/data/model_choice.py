"""The menu of the taggers, the mask models or the face detectors."""

import tkinter as tk
from functools import partial
from pathlib import Path

from impasto.captioning.models import Kind, known_models
from impasto.gui.style import look
from impasto.gui.widgets.controls import MenuButton, MenuItems
from impasto.gui.widgets.dialogs import ask_file, ask_folder
from impasto.runs.phrases import size


class ModelChoice(MenuButton):
    def __init__(self, parent: tk.Misc, kind: Kind, chosen: str | None) -> None:
        self._model_kind, self._known = kind, known_models(kind)
        super().__init__(parent, "", self._items)
        self._choose(chosen or next(iter(self._known)))

    def _items(self) -> MenuItems:
        known = [
            (f"{model.title}  ({size(model.download_mib * 2**20)})", partial(self._choose, name))
            for name, model in self._known.items()
        ]
        own = [("From a folder…", lambda: self._choose(ask_folder(self, "Choose its folder")))]
        if self._model_kind in ("mask", "faces"):
            ask = partial(ask_file, self, "Choose the model", ".onnx")
            own.append(("From a file…", lambda: self._choose(ask())))
        return [*known, None, *own]

    def _choose(self, model: str | Path | None) -> None:
        if model:
            self.chosen = str(model)
            known = self._known.get(self.chosen)
            name = known.title if known else Path(model).name
            self.set(look.shortened(name, "strong", look.px(300)))
