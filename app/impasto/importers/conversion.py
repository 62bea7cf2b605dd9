"""An import under way: what the file holds, what has been made of it, and what is left."""

import functools
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from impasto.importers.report import Entry, Fate
from impasto.settings.schema import Settings
from impasto_resources import RESOURCES

_UNUSED = "Overridden, unused in this kind of run, or what Impasto does anyway:"
_SECRET = re.compile(r"secret|^cloud\.|api_?key|(huggingface|hf|auth)_token|password", re.I)


@dataclass(frozen=True)
class Epochs:
    """An interval that can only be put in steps once the pictures are counted."""

    count: float


@dataclass(frozen=True)
class ShareOfRun:
    share: float


@dataclass
class Choice:
    value: Any
    # Names in the other trainer's files.
    sources: list[str]
    # How ours differs, if it does.
    note: str = ""


@dataclass
class Folder:
    path: str
    source: str
    # The endings of the files that the other trainer reads.
    extensions: str
    # By the keys of DataFolder.
    options: dict[str, Choice] = field(default_factory=dict)
    # The set of resolutions that it is trained at.
    sizes: Choice | None = None
    # How many of its pictures an epoch shows, where that is given in place of repeats.
    samples: Choice | None = None

    def layer(self) -> dict[str, Any]:
        return {"path": self.path} | {key: each.value for key, each in self.options.items()}


class LayerName(NamedTuple):
    diffusers: str
    original: str  # As in the publisher's single file.
    kind: str  # Empty for a layer that Impasto can adapt.


@dataclass
class LayerFilter:
    """Tells which layers the other trainer adapts."""

    is_adapted: Callable[[LayerName], bool]
    sources: list[str] = field(default_factory=list)
    note: str = ""


class Here(Protocol):
    """What this machine has."""

    def model_file(self, name: str) -> Path | None:
        """The library's file or folder of that name, if there is just one."""

    def gpus(self) -> list[int]:
        """The most that can train one run together."""


@dataclass
class Conversion:
    file: Path
    # The catalog's model of the same kind as a hub id or a path, if that can be told.
    identify: Callable[[str], str | None]
    tool: str = ""
    # The catalog's model of the config's kind, which need not be the model that it names.
    like: str = ""
    given: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    choices: dict[str, Choice] = field(default_factory=dict)
    folders: list[Folder] = field(default_factory=list)
    layers: LayerFilter | None = None
    # The share of the pictures that is held out for validation.
    held_out: Choice | None = None
    # By a setting's name, the file that it is in, unless that is `file`.
    homes: dict[str, Path] = field(default_factory=dict)
    # All that were read along with `file`.
    companions: list[Path] = field(default_factory=list)
    _differences: list[str] = field(default_factory=list)
    _fates: dict[str, tuple[Fate, str]] = field(default_factory=dict)
    here: Here | None = None

    def choose(self, key: str, choice: Choice) -> None:
        """Where folders or prompts disagree, the first has its way."""
        first = self.choices.setdefault(key, choice)
        if first.value != choice.value:
            reason = f"Impasto has one {key} for the whole run, and takes the first, {first.value}."
            if key.startswith(("data.", "prior.")):
                self.differs(reason, choice.sources)
            self.mark(choice.sources, "left_out", reason)
        elif first is not choice:
            first.sources += [name for name in choice.sources if name in self.given]

    def value(self, key: str, default: Any = None) -> Any:
        return self.choices[key].value if key in self.choices else default

    @property
    def gpu_count(self) -> int:
        return len(self.value("device.gpus", ())) or 1

    def change(self, key: str, value: Any, note: str) -> None:
        self.choices[key] = Choice(value, self.choices[key].sources, note)

    def withdraw(self, key: str, reason: str) -> None:
        if choice := self.choices.pop(key, None):
            self.mark(choice.sources, "left_out", reason)
            if key == "train.text_learning_rate" and choice.value:
                self.differs("The text encoders are not trained.")
            elif key.startswith(("data.", "prior.", "model.expert")):
                self.differs(f"{key} is left out. {reason}")

    def differs(self, statement: str, names: Iterable[str] = ()) -> None:
        """Says what will be trained differently, because of the settings of these names."""
        self._differences.append(statement)
        self.mark(names, "attention", statement)

    def differences(self, entries: Iterable[Entry]) -> list[str]:
        """Returns what `differs` was told, and then what follows from settings left out."""
        telling = {group["reason"] for group in rules()["groups"] if group.get("differs")}
        names: dict[str, dict[str, None]] = {}
        for entry in (entry for entry in entries if entry.reason in telling):
            names.setdefault(entry.reason, {})[entry.setting.rpartition(".")[2]] = None
        said = (f"{reason} Left out: {', '.join(each)}." for reason, each in names.items())
        return list(dict.fromkeys([*self._differences, *said]))

    def mark(self, names: Iterable[str], fate: Fate, reason: str = "") -> None:
        for name in names:
            earlier, why = self._fates.get(name, ("idle", ""))
            if earlier == "idle" or (fate == "attention" and earlier != fate):
                self._fates[name] = fate, reason
            elif fate == earlier:
                sentences = re.split(r"(?<=\.) ", f"{why} {reason}".strip())
                self._fates[name] = fate, " ".join(dict.fromkeys(sentences))

    def is_flagged(self, names: Iterable[str]) -> bool:
        return any(self._fates.get(name, ("",))[0] == "attention" for name in names)

    def entries(self) -> list[Entry]:
        """One for every setting in the files, and for each default that made a difference."""
        used: dict[str, dict[str, Choice]] = {}
        for key, choice in self._every_choice():
            for name in choice.sources:
                used.setdefault(name, {})[key] = choice
        telling = [name for name, (fate, _) in self._fates.items() if fate != "idle"]
        names = dict.fromkeys([*self.given, *used, *telling])
        entries = (self._entry(name, used.get(name, {})) for name in names)
        return [entry for entry in entries if not _goes_without_saying(entry)]

    def _every_choice(self) -> Iterable[tuple[str, Choice]]:
        yield from self.choices.items()
        for number, folder in enumerate(self.folders, start=1):
            options = {"path": Choice(folder.path, [folder.source])} | folder.options
            yield from ((f"data.folders[{number}].{key}", each) for key, each in options.items())

    def _entry(self, name: str, used: dict[str, Choice]) -> Entry:
        value = self.given.get(name, self.defaults.get(name))
        fate, reason = self._fates.get(name) or self._by_rule(name, value)
        if used and not self.is_flagged([name]):
            notes = [choice.note for choice in used.values()]
            notes += [reason] if name in self._fates and fate in ("changed", "left_out") else []
            reason = " ".join(note for note in dict.fromkeys(notes) if note)
            fate = "changed" if reason else "carried"
        if fate == "idle":
            reason = "Zero, off or empty:" if _is_off(value) else _UNUSED
        became = {key: choice.value for key, choice in used.items()}
        shown = None if _SECRET.search(name) else value
        return Entry(name, shown, fate, became, reason, name not in self.given)

    def _by_rule(self, name: str, value: Any) -> tuple[Fate, str]:
        neutral = rules()["neutral"][self.tool]
        if _is_off(value) or any(
            re.search(rf"(^|\.)({pattern})$", name) and _same(value, usual)
            for pattern, usual in neutral.items()
        ):
            return "idle", ""
        for group in rules()["groups"]:
            if re.search(group["names"], name, re.VERBOSE):
                return group["fate"], group["reason"]
        return "left_out", "Impasto has no such setting."


def _goes_without_saying(entry: Entry) -> bool:
    """Their default, and ours too."""
    if not entry.is_default or entry.fate != "carried" or entry.reason:
        return False
    if any(key.endswith("].caption_extension") for key in entry.became):
        return False
    return all(
        value == attrgetter(key)(Settings())
        for key, value in entry.became.items()
        if "[" not in key
    )


def _is_off(value: Any) -> bool:
    return not value or str(value).strip().lower() in ("", "0", "0.0", "false", "none", "no", "off")


def _same(value: Any, usual: Any) -> bool:
    return bool(value == usual or str(value) in (str(usual), f"{usual}.0"))


@functools.cache
def rules() -> dict[str, Any]:
    return tomllib.loads((RESOURCES / "importing.toml").read_text(encoding="utf-8"))
