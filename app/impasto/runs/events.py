"""The lines of a run's `events.jsonl`, and how they are appended and followed."""

import contextlib
import functools
import hashlib
import json
import math
import os
import statistics
import tempfile
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import time as now
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

from pydantic import TypeAdapter

from impasto_system.actions import Action
from impasto_system.errors import ImpastoError, Refused, require_known_format

FORMAT = 1
Task = Literal["train", "sample", "judge"]
Outcome = Literal["finished", "paused", "stopped", "failed"]

# Disk space reserved for when the drive fills up: about 1,000 more lines.
_BALLAST_BYTES = 2**18
# More that is reserved for the last line, which says why the engine ended.
_LAST_LINE_BYTES = 2**14
_KINDS: dict[str, type["Event"]] = {}


@dataclass_transform(kw_only_default=True)
@dataclass(kw_only=True)
class Event:
    """A line of the log. A subclass is a dataclass, whose `kind` is stored as the `type`."""

    kind: ClassVar[str]
    time: float = field(default_factory=now)

    def __init_subclass__(cls, kind: str) -> None:
        dataclass(kw_only=True)(cls)
        cls.kind, _KINDS[kind] = kind, cls


class Started(Event, kind="started"):
    task: Task
    pid: int
    # The terminal's process, if the run is to pause when that ends.
    owner: int | None
    backend: str
    device: str
    format: int = FORMAT


class Queued(Event, kind="queued"):
    ahead: int


class Progress(Event, kind="progress"):
    stage: str
    done: int = 0
    total: int | None = None


class Slowdown(str):
    """A notice's text that is marked as a slowdown. It is a str, so any `Reporter` accepts it."""


class Notice(Event, kind="notice"):
    message: str
    is_slowdown: bool = False

    def __post_init__(self) -> None:
        self.is_slowdown |= isinstance(self.message, Slowdown)


class TrainingBegan(Event, kind="training"):
    """The loop begins at `step`. What was recorded of later steps is about to be redone."""

    step: int
    total: int
    plan: dict[str, Any]
    # The changes at this resume that make later validation losses incomparable with earlier ones.
    changes: tuple[str, ...] = ()
    # False if the validation loss is measured on pictures that are trained on.
    held_out: bool = True


class Waiting(Event, kind="waiting"):
    """Training is paused until a save succeeds. Its unsaved steps are held in memory."""

    cause: str


class RowLoss(NamedTuple):
    """The loss of one row of a step, before any weight."""

    # From `picture_key`.
    picture: str
    timestep: int
    loss: float


def picture_key(digest: str, caption: str) -> str:
    """Name a picture with its caption, so that a corrected caption starts a new record."""
    return hashlib.blake2s(ascii((digest, caption)).encode(), digest_size=6).hexdigest()


class Step(Event, kind="step"):
    step: int
    loss: float | None
    learning_rate: float
    gradient_norm: float | None
    epoch: int
    skipped: bool = False
    rows: tuple[RowLoss, ...] = ()


class Validation(Event, kind="validation"):
    step: int
    loss: float | None
    # The loss in each of `noise_mix.BANDS`. Empty if the loss is not measured by band.
    bands: tuple[float, ...] = ()


class Sample(Event, kind="sample"):
    step: int
    # The same for every picture of one prompt, seed and size.
    column: str
    prompt: str
    seed: int
    file: str
    # A clip's playable file. `file` is then its first frame.
    video: str | None = None
    # Set for a slider, which is drawn at several.
    strength: float | None = None

    @property
    def title(self) -> str:
        """What tells its column from the others."""
        return self.with_strength(self.prompt or f"seed {self.seed}")

    def with_strength(self, text: str) -> str:
        if self.strength is None:
            return text
        return f"{self.strength:+g}: {text}" if self.strength else f"0: {text}"


class Judgement(Event, kind="judgement"):
    """The judge's scores for one step's pictures. A judgement of step 0 starts a new series."""

    step: int
    # Each picture's likeness: 0 before training, 1 if as like the photos as they are each other.
    gains: tuple[float, ...]
    # Prompt adherence: the share of the `scenes` pictures that still show their scene.
    following: float | None
    scenes: int
    # The share of the pictures from captions that are near-copies of a photo.
    copying: float
    # The share of the likeness that shows without the trigger word too.
    leak: float | None

    @property
    def likeness(self) -> float:
        return statistics.fmean(self.gains or [0])


class Verdict(Event, kind="verdict"):
    """The conclusion drawn from the judgements up to `step`."""

    step: int
    verdict: Literal["undertrained", "good", "overtrained", "unknown"]
    best: int
    sentence: str
    action: Literal["train_longer", "export", "keep_others", "lower_rate", "judge"]
    more_steps: int | None = None
    # The LoRA strength at which the best checkpoint follows prompts without copying, if any.
    strength: float | None = None
    by_colour_alone: bool = False


class CheckpointSaved(Event, kind="checkpoint"):
    step: int
    best_step: int | None


class Ended(Event, kind="ended"):
    outcome: Outcome
    cause: str = ""
    remedy: str = ""
    # The remedy's parts, for a front end that words actions in its own way.
    advice: str = ""
    actions: tuple[Action, ...] = ()
    refused: bool = False
    peak_gib: float | None = None

    @classmethod
    def failed(cls, error: ImpastoError) -> Self:
        return cls(
            outcome="failed",
            cause=error.cause,
            remedy=error.remedy,
            advice=error.advice,
            actions=error.actions,
            refused=isinstance(error, Refused),
        )

    @property
    def error(self) -> ImpastoError:
        """The failure that ended the engine."""
        kind = Refused if self.refused else ImpastoError
        return kind(self.cause, self.advice if self.actions else self.remedy, *self.actions)


def encode(event: Event) -> bytes:
    """Return the event's line, in strict JSON: NaN and infinity become null."""
    values = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in vars(event).items()
    }
    return json.dumps({"type": event.kind} | values, default=asdict).encode() + b"\n"


@functools.cache
def _checker(kind: str) -> TypeAdapter[Event]:
    return TypeAdapter(_KINDS[kind])


def _is_sound(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return not isinstance(value, int) or abs(value) < 2**64


def decode(line: bytes) -> Event | None:
    """Parse a line. Return None if it is damaged, or of a type that a later release added."""
    try:
        values = json.loads(line)
        kind = values["type"]
        if kind == Started.kind and isinstance(values["format"], int):
            require_known_format(values["format"], FORMAT, "This run's events.jsonl")
        event = _checker(kind).validate_python(values)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return event if all(map(_is_sound, vars(event).values())) else None


class EventWriter:
    """Appends events. Only the holder of the run's engine lock may have one.

    A full drive must not end the run, so lines are buffered until there is room. Reporting the
    full drive takes a line too, so temporary files reserve some space from the start.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._lock = threading.Lock()
        self._unwritten = b""
        self._drop_unfinished_line()
        self._spare_for_the_end = _reserve(path.parent, _LAST_LINE_BYTES)
        self._spare = _reserve(path.parent, _BALLAST_BYTES)

    def write(self, event: Event) -> None:
        with self._lock:
            self._unwritten += encode(event)
            if not self._flush():
                self._spare.close()
                if not self._flush() and isinstance(event, Ended):
                    self._write_last(event)

    def close(self) -> None:
        self._file.close()
        self._spare.close()
        self._spare_for_the_end.close()

    def _write_last(self, event: Ended) -> None:
        """Finish the line that may be half written, and drop the other waiting ones for `event`."""
        lines = self._unwritten.splitlines(keepends=True)
        self._unwritten = lines[0] + (encode(event) if lines[1:] else b"")
        self._spare_for_the_end.close()
        self._flush()

    def _flush(self) -> bool:
        """Write as much as fits, and return whether that was all."""
        with contextlib.suppress(OSError):
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]
        return not self._unwritten

    def _drop_unfinished_line(self) -> None:
        self._file.seek(0)
        self._file.truncate(self._file.readall().rfind(b"\n") + 1)


def _reserve(folder: Path, size: int) -> contextlib.ExitStack:
    """Take up space on the folder's drive, if it has any, until the result is closed."""
    held = contextlib.ExitStack()
    with contextlib.suppress(OSError):
        ballast = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        # A drive may compress zeros to nothing.
        held.enter_context(ballast).write(os.urandom(size))
    return held


class EventReader:
    """Follows a log as it grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._first_line = b""
        self.is_behind = False
        # Whether the last read found that the file had been replaced, and restarted from the top.
        self.is_anew = False

    def read(self, most_bytes: int | None = None) -> list[Event]:
        """Return the events that are new since the last call, or about `most_bytes` of them."""
        self.is_anew = False
        try:
            with self._path.open("rb") as file:
                if file.read(len(self._first_line)) != self._first_line:
                    self._offset, self._first_line, self.is_anew = 0, b"", True
                file.seek(self._offset)
                lines = file.readlines(most_bytes or -1)
                self.is_behind = bool(most_bytes and file.read(1))
        except OSError:
            lines, self.is_behind = [], False
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        self._first_line = self._first_line or b"".join(lines[:1])
        self._offset += sum(map(len, lines))
        return [event for event in map(decode, lines) if event]
