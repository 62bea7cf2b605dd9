"""The run folder: all that the engine and its front ends share."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from impasto.settings.config_file import read_config
from impasto.settings.overrides import Overrides, build_settings, require_filled
from impasto.settings.resolved import ResolvedSettings
from impasto.settings.values import as_file_name
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.text import numbered

# Ends the name of the folder that an engine makes when its own is gone.
RESCUED = "-rescued"
_LOG_TAIL_BYTES = 16_000
# What Impasto 0.1.0 took files for, whose names now tell of a variant that it lacked.
_FIRST_VARIANTS = {"kontext": "flux1", r"(qwen|image).?edit.?plus": "qwen-image/edit"}


@dataclass
class _Entry:
    """An attribute that gives the path of a file or folder in the run folder."""

    name: str

    def __set_name__(self, _: type, attribute: str) -> None:
        self._attribute = attribute

    def __get__(self, run: "RunFolder", _: type) -> Path:
        # Kept on the run: the window polls every run's files, and a new path costs more than that.
        path = vars(run)[self._attribute] = run.path / self.name
        return path


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config = _Entry("config.toml")
    # Only what the user set, so that a similar run can be started on another model.
    choices = _Entry("choices.toml")
    pictures = _Entry("pictures.json")
    notes = _Entry("notes.json")
    # The settings that were changed in the course of the run.
    changes = _Entry("changes.json")
    events = _Entry("events.jsonl")
    log = _Entry("engine.log")
    commands = _Entry("commands")
    checkpoints = _Entry("checkpoints")
    # An empty file for each checkpoint that outlives `save.keep`.
    kept = _Entry("kept")
    samples = _Entry("samples")
    grid = _Entry("samples/grid.png")
    # The pictures that the test bench drew.
    bench = _Entry("samples/bench")
    # A thumbnail of each picture that was drawn to be judged.
    judging = _Entry("judging")

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path.expanduser().resolve())

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return the run at `path`, and refuse a folder that holds none."""
        run = cls.at(path)
        if not run.exists():
            raise Refused(f"{path} is not a run folder.", "", action("list your runs", "status"))
        return run

    def adapter(self, name: str, tag: str = "") -> Path:
        return self.path / (f"{name}-{tag}.safetensors" if tag else f"{name}.safetensors")

    def exists(self) -> bool:
        # Unlike pathlib, this raises nothing on a drive that is locked or does not answer.
        return all(map(os.path.isfile, (self.config, self.events)))

    def settings(self) -> ResolvedSettings:
        return require_filled(ResolvedSettings, build_settings(self.stored()))

    def stored(self) -> Overrides:
        """Read the run's config, migrating one from Impasto 0.1.0 so that it means the same."""
        stored = read_config(self.config)
        if "revision" not in stored.setdefault("train", {}):
            stored["train"]["revision"] = 1
            # 60 was 0.1.0's default, after which a run dropped its unsaved steps.
            if stored.get("save", {}).get("retry_seconds") == 60:
                del stored["save"]["retry_seconds"]
            _keep_first_variant(stored.get("model", {}))
        return stored

    def engine_lock(self) -> BaseFileLock:
        """Return the lock that a running engine holds. The OS frees it however the engine ends."""
        return FileLock(self.path / ".engine.lock")

    def launch_lock(self) -> BaseFileLock:
        """Return the lock held from checking for an engine until the new one has `engine_lock`."""
        return FileLock(self.path / ".launch.lock")

    def is_alive(self) -> bool:
        """Tell whether an engine is working in this folder."""
        if not self.exists():
            return False
        try:
            # Try twice, since another caller of `is_alive` may hold the lock for an instant.
            with self.engine_lock().acquire(timeout=0.01, poll_interval=0.01):
                return False
        except Timeout:
            return True
        except OSError:
            return False

    def log_tail(self) -> str:
        try:
            with self.log.open("rb") as file:
                file.seek(max(0, self.log.stat().st_size - _LOG_TAIL_BYTES))
                return file.read().decode(errors="replace")
        except OSError:
            return ""


def file_name(text: str) -> str:
    """Turn any text into a name for a run or its adapter."""
    return as_file_name(text) or "lora"


def unused_folder(parent: Path, name: str) -> RunFolder:
    """Return NAME in `parent`, or if that is taken NAME-2, NAME-3 and so on."""
    folders = (parent / each for each in numbered(file_name(name)))
    return RunFolder.at(next(folder for folder in folders if not folder.exists()))


def _keep_first_variant(model: Overrides) -> None:
    """Hold a run of Impasto 0.1.0 to the variant that it was trained as."""
    for pattern, variant in _FIRST_VARIANTS.items():
        if re.search(rf"(?i){pattern}[^/\\]*\.(safetensors|sft)$", str(model.get("source"))):
            model.setdefault("variant", variant)
