"""The state of an import: the other trainer's settings, and ours that were made from them."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from impasto_system.errors import Refused

# What became of a setting. One that is "idle" is off, or has no effect on this run.
Fate = Literal["attention", "changed", "left_out", "carried", "automatic", "idle"]


@dataclass(frozen=True)
class ShareOfRun:
    share: float


@dataclass
class Choice:
    """A value for one of our settings."""

    value: Any
    # The settings that it came from, by their names in the other trainer's files.
    sources: list[str] = field(default_factory=list)
    # How Impasto's behaviour differs from the other trainer's, if it does.
    note: str = ""


@dataclass
class Folder:
    # Empty for a placeholder that carries the folder options of a config with no folders.
    path: str = ""
    source: str = ""
    # The file extensions that the other trainer reads, separated by spaces.
    extensions: str = ""
    # By the keys of DataFolder.
    options: dict[str, Choice] = field(default_factory=dict)
    # The set of resolutions that it is trained at.
    sizes: Choice | None = None
    # Samples per epoch, if the config gives that instead of repeats.
    samples: Choice | None = None
    # The other trainer passes over pictures that have no caption file.
    skips_uncaptioned: bool = False

    @property
    def is_regularisation(self) -> bool:
        return "regularisation" in self.options

    def overrides(self) -> dict[str, Any]:
        return {"path": self.path} | {key: each.value for key, each in self.options.items()}


class LayerName(NamedTuple):
    diffusers: str
    original: str  # As in the publisher's single file.
    kind: str  # Such as "modulation" or "convolution". Empty for the usual layers.


LayerTest = Callable[[LayerName], bool]


@dataclass
class LayerFilter:
    """The layers that the other trainer adapts: those that pass every test."""

    tests: list[LayerTest] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    note: str = ""
    # Each gives a factor on a layer's learning rate.
    rates: list[Callable[[LayerName], float]] = field(default_factory=list)
    rate_sources: list[str] = field(default_factory=list)

    def rate(self, layer: LayerName) -> float:
        return math.prod(rate(layer) for rate in self.rates)

    def is_adapted(self, layer: LayerName) -> bool:
        return all(test(layer) for test in self.tests)


@dataclass
class Conversion:
    file: Path
    tool: str
    # The catalog model with the same architecture, which need not be the model the config names.
    like: str = ""
    # The other trainer's settings by name: those in its files, and its defaults for the rest.
    given: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    # The file that each setting came from, for those not in `file`.
    homes: dict[str, Path] = field(default_factory=dict)
    # The other files that were read: dataset configs, concepts and prompts.
    companions: list[Path] = field(default_factory=list)
    # Our settings by key.
    choices: dict[str, Choice] = field(default_factory=dict)
    folders: list[Folder] = field(default_factory=list)
    layers: LayerFilter | None = None
    # The share of the pictures that is held out for validation.
    held_out: Choice | None = None
    # What became of their settings and why, and what will be trained differently.
    fates: dict[str, tuple[Fate, str]] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)

    @property
    def folder(self) -> Folder:
        """The folder that is being read, which is the one that was added last."""
        return self.folders[-1]

    @property
    def method(self) -> str:
        return str(self.value("train.method", ""))

    @property
    def is_unet(self) -> bool:
        return self.like in ("sd15", "sdxl")

    @property
    def gpu_count(self) -> int:
        return len(self.value("device.gpus", ())) or 1

    def value(self, key: str, default: Any = None) -> Any:
        return self.choices[key].value if key in self.choices else default

    def overrides(self, *without: str) -> dict[str, Any]:
        """Return the choices as the tables of a config, leaving out the keys in `without`."""
        tables: dict[str, Any] = {}
        for key, choice in self.choices.items():
            if key not in without:
                table, name = key.split(".")
                tables.setdefault(table, {})[name] = choice.value
        if self.folders:
            tables.setdefault("data", {})["folders"] = [each.overrides() for each in self.folders]
        return tables

    def choose(self, key: str, choice: Choice) -> None:
        """Set one of our settings, or with a key like `folder.flip` an option of `folder`.

        Where folders or prompts disagree on a run-wide setting, the first value wins.
        """
        if key.startswith("folder."):
            self.folder.options[key.removeprefix("folder.")] = choice
            return
        first = self.choices.setdefault(key, choice)
        if first.value != choice.value:
            reason = f"Impasto has one {key} for the whole run, and takes the first, {first.value}."
            if key.startswith(("data.", "prior.")):
                self.differs(reason, choice.sources)
            self.mark(choice.sources, "left_out", reason)
        elif first is not choice:
            first.sources += [name for name in choice.sources if name in self.given]

    def change(self, key: str, value: Any, note: str) -> None:
        self.choices[key] = Choice(value, self.choices[key].sources, note)

    def withdraw(self, key: str, reason: str) -> None:
        if choice := self.choices.pop(key, None):
            self.mark(choice.sources, "left_out", reason)
            if key == "train.text_learning_rate" and choice.value:
                self.differs("The text encoders are not trained.")
            elif key.startswith(("data.", "prior.", "model.expert")):
                self.differs(f"{key} is left out. {reason}")

    def withdraw_rates(self, why: str) -> None:
        self.withdraw("train.learning_rate", f"{why} Impasto chooses a rate.")
        self.withdraw("train.text_learning_rate", f"{why} Set train.text_learning_rate anew.")

    def differs(self, statement: str, names: Iterable[str] = ()) -> None:
        """Record a difference in training, and flag the settings in `names` that cause it."""
        self.differences.append(statement)
        self.mark(names, "attention", statement)

    def mark(self, names: Iterable[str], fate: Fate, reason: str = "") -> None:
        """Record what became of these settings. "idle" yields to any fate; "attention" wins."""
        for name in names:
            earlier, why = self.fates.get(name, ("idle", ""))
            if earlier == "idle" or (fate == "attention" and earlier != fate):
                self.fates[name] = fate, reason
            elif fate == earlier:
                sentences = re.split(r"(?<=\.) ", f"{why} {reason}".strip())
                self.fates[name] = fate, " ".join(dict.fromkeys(sentences))

    def is_flagged(self, *names: str) -> bool:
        return any(self.fates[name][0] == "attention" for name in names if name in self.fates)

    def unsupported(self, what: str) -> Refused:
        return Refused(
            f"{self.file.name} is for {what}, which Impasto does not train.",
            "Its models and methods are in docs/models.md and docs/training.md.",
        )
