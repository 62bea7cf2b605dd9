"""A copy of a run's events for TensorBoard. `events.jsonl` stays the record."""

import contextlib
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from impasto.runs import events
from impasto.runs.folder import RunFolder

# tensorboardX checksums every byte in Python, so images are kept small.
_PICTURE_SIDE = 512


class TensorBoardLog:
    """Logs the steps after `start`, and purges what earlier engines logged for those steps."""

    def __init__(self, run: RunFolder, start: int) -> None:
        from tensorboardX import SummaryWriter

        self._samples = run.samples
        self._writer: Any = SummaryWriter(
            str(run.path / "tensorboard"),
            purge_step=start + 1 if start else 0,
            # No bound: a full disk ends the writer's thread, and a full queue would then block.
            max_queue=0,
            flush_secs=10,
            # The default file name is unique only to the second.
            filename_suffix=f".{time.time_ns()}",
        )

    def add(self, event: events.Event) -> None:
        """Log an event, if it has anything to plot. Raises OSError once the log is broken."""
        if not self._writer.file_writer.event_writer._worker.is_alive():
            raise OSError("its drive may be full")
        match event:
            case events.Step(step=step):
                self._add_scalar("loss/train", event.loss, step)
                self._add_scalar("optimizer/learning_rate", event.learning_rate, step)
                self._add_scalar("optimizer/gradient_norm", event.gradient_norm, step)
            case events.Validation(step=step):
                self._add_scalar("loss/validation", event.loss, step)
            case events.Sample(step=step):
                self._add_picture(f"samples/{event.column}", self._samples / event.file, step)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()

    def _add_scalar(self, tag: str, value: float | None, step: int) -> None:
        if value is not None:
            self._writer.add_scalar(tag, value, step)

    def _add_picture(self, tag: str, file: Path, step: int) -> None:
        with Image.open(file) as picture:
            picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
            self._writer.add_image(tag, np.array(picture.convert("RGB")), step, dataformats="HWC")
