"""A copy of a run's events for TensorBoard. `events.jsonl` stays the record."""

import contextlib
import io
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from PIL import Image

from impasto.runs import events
from impasto.runs.events import EventReader
from impasto.runs.folder import RunFolder

FOLDER = "tensorboard"
_FILES = "events.out.tfevents.{}.impasto"
_SECONDS_BETWEEN_FLUSHES = 10
# The library sums every byte in Python, while training waits.
_PICTURE_SIDE = 512

Plotted = events.Step | events.Validation | events.Sample


class TensorBoardLog:
    """Hears each event once it is recorded. It never raises."""

    def __init__(self, run: RunFolder, notice: Callable[[str], None]) -> None:
        self._run, self._notice = run, notice
        self._file: _EventFile | None = None

    def hear(self, event: events.Event) -> None:
        try:
            if isinstance(event, events.TrainingBegan):
                self._begin()
            elif self._file and isinstance(event, Plotted):
                self._file.add(event)
        except Exception as error:
            traceback.print_exc()
            self.close()
            self._notice(
                f"The TensorBoard log could not be written ({error}). Training goes on, and the "
                "log is made whole when the run is next resumed."
            )
        if isinstance(event, events.Ended):
            self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def _begin(self) -> None:
        """Start over from the record, since only some readers honour a mark that voids steps."""
        self.close()
        if not self._run.settings().log.tensorboard:
            return
        folder = self._run.path / FOLDER
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob(_FILES.format("*")):
            earlier.unlink()
        # A TensorBoard that is open only moves on to a file whose name sorts later.
        self._file = _EventFile(self._run, _FILES.format(time.time_ns()))
        for event in _standing(EventReader(self._run.events).read()):
            self._file.add(event)


def _standing(recorded: Iterable[events.Event]) -> list[Plotted]:
    """Without the steps that were lost and redone."""
    kept: list[Plotted] = []
    for event in recorded:
        if isinstance(event, events.TrainingBegan):
            kept = [each for each in kept if each.step <= (event.step or -1)]
        elif isinstance(event, Plotted):
            kept.append(event)
    return sorted(kept, key=lambda event: event.step)


class _EventFile:
    """Not a SummaryWriter: when its thread dies on a full disk, its callers block for ever."""

    def __init__(self, run: RunFolder, name: str) -> None:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

        self._samples, self._message = run.samples, Event
        self._records = RecordWriter(str(run.path / FOLDER / name))
        self._last_steps: dict[str, int] = {}
        self._flushed = time.monotonic()
        self._write(wall_time=time.time(), file_version="brain.Event:2")

    def add(self, event: Plotted) -> None:
        values = [
            value | {"tag": tag}
            for tag, value in self._values(event).items()
            if event.step > self._last_steps.get(tag, -1)
        ]
        self._last_steps |= {value["tag"]: event.step for value in values}
        self._write(wall_time=event.time, step=event.step, summary={"value": values})
        if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
            self._records.flush()
            self._flushed = time.monotonic()

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(self._message(**fields).SerializeToString())

    def _values(self, event: Plotted) -> dict[str, dict[str, Any]]:
        if isinstance(event, events.Sample):
            picture = self._picture(event.file)
            return {f"samples/{event.column}": {"image": picture}} if picture else {}
        numbers = {"loss/validation": event.loss}
        if isinstance(event, events.Step):
            numbers = {
                "loss/train": event.loss,
                "optimizer/learning_rate": event.learning_rate,
                "optimizer/gradient_norm": event.gradient_norm,
            }
        return {tag: {"simple_value": n} for tag, n in numbers.items() if n is not None}

    def _picture(self, name: str) -> dict[str, Any] | None:
        """None if the user has deleted it."""
        content = io.BytesIO()
        try:
            with Image.open(self._samples / name) as picture:
                picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
                picture.convert("RGB").save(content, "JPEG", quality=90)
                size = {"width": picture.width, "height": picture.height}
        except OSError:
            return None
        return size | {"colorspace": 3, "encoded_image_string": content.getvalue()}
