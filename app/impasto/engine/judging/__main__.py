"""The process that describes a data set's pictures with the likeness model, on the CPU."""

import os
from pathlib import Path

from PIL import Image

from impasto.engine.imports import hide_unused_packages
from impasto.models.hub.pinned import fetch_judge_model
from impasto_backends.activation import activate
from impasto_system.errors import Refused
from impasto_system.worker import Caller, serve, summarize


class _Server:
    def start(self, model: str, backend: str, gpu: int | None, caller: Caller) -> None:
        folder = fetch_judge_model(model, caller)
        caller.progress("Loading the model")
        # The GPU is left alone, but ZLUDA's torch can be imported only once that is active.
        activate(backend, gpu)
        from impasto.engine.judging.measures import Describer

        try:
            self._describer = Describer(folder)
        except (OSError, ValueError) as error:
            cause = f"{Path(model).name} cannot be loaded as a DINOv2. {summarize(error)}."
            raise Refused(cause, "Choose another judge.model.") from error

    def describe(self, size: tuple[int, int], pixels: bytes, _: Caller) -> list[float]:
        from impasto.engine.judging.measures import pooled

        return pooled(self._describer(Image.frombytes("RGB", size, pixels))).tolist()


if __name__ == "__main__":
    hide_unused_packages()
    server = _Server()
    serve(start=server.start, describe=server.describe)
    os._exit(0)  # Teardown takes seconds, and nothing is left to save.
