"""The run folder: all that the engine and its front ends share."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from impasto.settings.config_file import read_config
from impasto.settings.overrides import Overrides, build_settings, require_filled
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto.settings.values import as_file_name
from impasto_system.errors import Refused
from impasto_system.paths import quoted_if_need_be

# Ends the name of the folder that an engine makes when its own is gone.
RESCUED = "-rescued"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path.expanduser().resolve())

    @classmethod
    def open(cls, path: Path) -> Self:
        run = cls.at(path)
        if not run.exists():
            raise Refused(
                f"{path} is not a run folder.",
                "Name the folder that was given as --out. `impasto status` lists your runs.",
            )
        return run

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def choices(self) -> Path:
        """Only what the user set, from which a like run can be started on another model."""
        return self.path / "choices.toml"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def log(self) -> Path:
        return self.path / "engine.log"

    @property
    def commands(self) -> Path:
        return self.path / "commands"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def kept(self) -> Path:
        """Holds an empty file for each checkpoint that outlives `save.keep`."""
        return self.path / "kept"

    @property
    def pictures(self) -> Path:
        return self.path / "pictures.json"

    @property
    def samples(self) -> Path:
        return self.path / "samples"

    @property
    def judging(self) -> Path:
        """Holds a thumbnail of each picture that was drawn to be judged."""
        return self.path / "judging"

    def adapter(self, name: str, tag: str = "") -> Path:
        return self.path / (f"{name}-{tag}.safetensors" if tag else f"{name}.safetensors")

    def exists(self) -> bool:
        """False, and no error, on a drive that is locked or does not answer."""
        return all(map(os.path.isfile, (self.config, self.events)))

    def settings(self) -> ResolvedSettings:
        return require_filled(ResolvedSettings, build_settings(self.stored()))

    def stored(self) -> Overrides:
        """Read the run's settings. Those of 0.1.0 are given what they meant then."""
        layer = read_config(self.config)
        if "revision" not in layer.setdefault("train", {}):
            layer["train"]["revision"] = 1
            # Its default, after which a run dropped its unsaved steps.
            if layer.get("save", {}).get("retry_seconds") == 60:
                del layer["save"]["retry_seconds"]
        return layer

    def engine_lock(self) -> BaseFileLock:
        """Held for as long as an engine lives. The system frees it, however the engine ends."""
        return FileLock(self.path / ".engine.lock")

    def launch_lock(self) -> BaseFileLock:
        """Held from the check that no engine lives until the new one has its own lock."""
        return FileLock(self.path / ".launch.lock")

    def is_alive(self) -> bool:
        if not self.exists():
            return False
        try:
            # A second try tells an engine from somebody else who is only asking.
            with self.engine_lock().acquire(timeout=0.01, poll_interval=0.01):
                return False
        except Timeout:
            return True
        except OSError:
            return False

    def log_tail(self, size: int = 16_000) -> str:
        try:
            with self.log.open("rb") as file:
                file.seek(max(0, self.log.stat().st_size - size))
                return file.read().decode(errors="replace")
        except OSError:
            return ""

    def command_line(self, command: str) -> str:
        """The command to type for this run, for messages."""
        return f"impasto {command} {quoted_if_need_be(self.path)}"


def file_name(text: str) -> str:
    return as_file_name(text) or "lora"


def unused_folder(parent: Path, name: str) -> RunFolder:
    name = file_name(name)
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return RunFolder.at(next(parent / name for name in names if not (parent / name).exists()))
