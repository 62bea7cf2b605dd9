"""What became of each setting of an imported config."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from impasto.settings.values import listed

Fate = Literal["attention", "changed", "left_out", "carried", "automatic", "idle"]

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
_LONGEST_VALUE = 70
_MOST_OF_A_KIND = 2


@dataclass(frozen=True)
class Entry:
    setting: str
    value: Any
    fate: Fate
    # Our keys that it went into, each with its value.
    became: dict[str, Any]
    reason: str
    # The file does not hold it: this is what the other trainer would have used.
    is_default: bool


@dataclass(frozen=True)
class Part:
    fate: Fate
    heading: str
    lines: list[str]


def readable(entries: Sequence[Entry], differences: Sequence[str] = ()) -> list[Part]:
    """What matters most comes first, and settings that share a reason share a line."""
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
            yield names + f" -> {became}" * bool(became) + f": {reason}" * bool(reason)


def _ours(entry: Entry, key: str, value: Any) -> str:
    """A path that is flagged is not said twice."""
    is_same = entry.fate == "attention" and str(entry.value).replace("\\", "/") in _texts(value)
    return key if is_same else f"{key} = {_short(value)}"


def _texts(value: Any) -> list[str]:
    return [str(each) for each in listed(value) or ()]


def _names(group: list[Entry]) -> Iterator[str]:
    """Of many that differ only in their numbers, such as prompts, the first stands for all."""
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
        return entry.setting + " (not set)" * entry.is_default
    return f"{entry.setting} = {_short(entry.value)}" + " (its default)" * entry.is_default


def _short(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    if isinstance(value, list) and len(value) > _MOST_OF_A_KIND and len(text) > _LONGEST_VALUE:
        return f"a list of {len(value)}"
    text = text or '""'
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}...{text[-half:]}"
