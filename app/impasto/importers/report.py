"""What became of each setting of an imported config."""

import functools
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from impasto.importers.conversion import Choice, Conversion, Fate
from impasto.settings.schema import Settings
from impasto.settings.values import as_list
from impasto_resources import RESOURCES

_HEADINGS: dict[Fate, str] = {
    "attention": "Check before you train",
    "changed": "Carried over, with a difference",
    "left_out": "Left out",
    "carried": "Carried over",
    "automatic": "Left to Impasto",
    "idle": "Off, or without effect",
}
_DIFFERENCES = "What will be trained differently"
LEGEND = "Each line has the other trainer's setting, and after -> the one that Impasto gets."
_UNUSED = "Overridden, unused in this kind of run, or what Impasto does anyway:"
_SECRET = re.compile(r"secret|^cloud\.|api_?key|(huggingface|hf|auth)_token|password", re.I)
_LONGEST_VALUE = 70
_MOST_OF_A_KIND = 2


@dataclass(frozen=True)
class Entry:
    setting: str
    value: Any
    fate: Fate
    # The Impasto settings made from it, each with its value.
    became: dict[str, Any]
    reason: str
    # The setting is not in the file: `value` is the other trainer's default.
    is_default: bool


@dataclass(frozen=True)
class Part:
    fate: Fate
    heading: str
    lines: list[str]


def list_entries(conversion: Conversion) -> list[Entry]:
    """Account for every setting in the files, and for each default that made a difference."""
    choices = dict(conversion.choices)
    for number, folder in enumerate(conversion.folders, start=1):
        options = {"path": Choice(folder.path, [folder.source])} | folder.options
        choices |= {f"data.folders[{number}].{key}": each for key, each in options.items()}
    used: dict[str, dict[str, Choice]] = {}
    for key, choice in choices.items():
        for name in choice.sources:
            used.setdefault(name, {})[key] = choice
    marked = [name for name, (fate, _) in conversion.fates.items() if fate != "idle"]
    names = dict.fromkeys([*conversion.given, *used, *marked])
    entries = (_entry(conversion, name, used.get(name, {})) for name in names)
    return [entry for entry in entries if not _goes_without_saying(entry)]


def list_differences(conversion: Conversion, entries: Iterable[Entry]) -> list[str]:
    """List what the importer found to differ, and then what follows from settings left out."""
    telling = {group["reason"] for group in _rules()["groups"] if group.get("differs")}
    names: dict[str, dict[str, None]] = {}
    for entry in entries:
        if entry.reason in telling:
            names.setdefault(entry.reason, {})[entry.setting.split(".")[-1]] = None
    left_out = (f"{reason} Left out: {', '.join(each)}." for reason, each in names.items())
    return list(dict.fromkeys([*conversion.differences, *left_out]))


def _entry(conversion: Conversion, name: str, used: dict[str, Choice]) -> Entry:
    value = conversion.given.get(name, conversion.defaults.get(name))
    fate, reason = conversion.fates.get(name, ("idle", ""))
    if used and fate != "attention":
        notes = [choice.note for choice in used.values()]
        notes += [reason] if fate in ("changed", "left_out") else []
        reason = " ".join(filter(None, dict.fromkeys(notes)))
        fate = "changed" if reason else "carried"
    elif name not in conversion.fates:
        fate, reason = _fate_by_rule(conversion.tool, name, value)
    if fate == "idle":
        reason = "Zero, off or empty:" if _is_off(value) else _UNUSED
    became = {key: choice.value for key, choice in used.items()}
    shown = None if _SECRET.search(name) else value
    return Entry(name, shown, fate, became, reason, is_default=name not in conversion.given)


def _fate_by_rule(tool: str, name: str, value: Any) -> tuple[Fate, str]:
    """Classify a setting that the importer did not use, by the rules in importing.toml."""
    is_neutral = any(
        value == usual or str(value) in (str(usual), f"{usual}.0")
        for pattern, usual in _rules()["neutral"][tool].items()
        if re.search(rf"(^|\.)({pattern})$", name)
    )
    if is_neutral or _is_off(value):
        return "idle", ""
    for group in _rules()["groups"]:
        if re.search(group["names"], name, re.VERBOSE):
            return group["fate"], group["reason"]
    return "left_out", "Impasto has no such setting."


def _goes_without_saying(entry: Entry) -> bool:
    """Tell whether the entry is the other trainer's default and equals Impasto's default too."""
    if not entry.is_default or entry.fate != "carried" or entry.reason:
        return False
    if any(key.endswith("].caption_extension") for key in entry.became):
        return False
    ours = {key: value for key, value in entry.became.items() if "[" not in key}
    return all(value == attrgetter(key)(Settings()) for key, value in ours.items())


def _is_off(value: Any) -> bool:
    return not value or str(value).strip().lower() in ("", "0", "0.0", "false", "none", "no", "off")


@functools.cache
def _rules() -> dict[str, Any]:
    return tomllib.loads((RESOURCES / "importing.toml").read_text(encoding="utf-8"))


def readable(entries: Sequence[Entry], differences: Sequence[str] = ()) -> list[Part]:
    """Word the report. What matters most is first, and settings with one reason share a line."""
    parts = [Part("attention", _DIFFERENCES, list(differences))] if differences else []
    entries = [
        entry
        for entry in entries
        if entry.fate != "attention" or not any(entry.reason in each for each in differences)
    ]
    for fate, heading in _HEADINGS.items():
        if own := [entry for entry in entries if entry.fate == fate]:
            parts.append(Part(fate, f"{heading} ({len(own)})", list(_lines(own))))
    return parts


def _lines(entries: list[Entry]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        became = ", ".join(_ours(entry, key, value) for key, value in entry.became.items())
        groups.setdefault((became, entry.reason), []).append(entry)
    for (became, reason), group in groups.items():
        names = ", ".join(_names(group))
        if group[0].fate in ("automatic", "idle"):
            yield f"{reason} {names}".strip()
        else:
            line = f"{names} -> {became}" if became else names
            yield f"{line}: {reason}" if reason else line


def _ours(entry: Entry, key: str, value: Any) -> str:
    # A flagged path is already on the left of the arrow, so do not repeat it.
    is_same = str(entry.value).replace("\\", "/") in map(str, as_list(value) or ())
    return key if is_same and entry.fate == "attention" else f"{key} = {_short(value)}"


def _names(group: list[Entry]) -> Iterator[str]:
    """Word the settings. Many that differ only by index collapse into the first and a count."""
    kinds: dict[str, list[Entry]] = {}
    for entry in group:
        kinds.setdefault(re.sub(r"\[\d+]", "[]", entry.setting), []).append(entry)
    for alike in kinds.values():
        if len(alike) > _MOST_OF_A_KIND and alike[0].fate != "attention":
            yield f"{_shown(alike[0])} and {len(alike) - 1} more like it"
        else:
            yield from map(_shown, alike)


def _shown(entry: Entry) -> str:
    if entry.fate in ("automatic", "idle"):
        return entry.setting
    if entry.value is None or entry.value == []:
        return f"{entry.setting} (not set)" if entry.is_default else entry.setting
    text = f"{entry.setting} = {_short(entry.value)}"
    return f"{text} (its default)" if entry.is_default else text


def _short(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    if isinstance(value, list) and len(value) > _MOST_OF_A_KIND and len(text) > _LONGEST_VALUE:
        return f"a list of {len(value)}"
    text = text or '""'
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}...{text[-half:]}"
