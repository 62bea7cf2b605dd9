"""What became of each setting of an imported config."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Fate = Literal["attention", "changed", "left_out", "carried", "automatic", "idle"]

_HEADINGS: dict[Fate, str] = {
    "attention": "Check before you train",
    "changed": "Carried over, with a difference",
    "left_out": "Left out",
    "carried": "Carried over",
    "automatic": "Left to Impasto",
    "idle": "Off, or without effect",
}
_LONGEST_VALUE = 70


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


def readable(entries: Sequence[Entry]) -> list[Part]:
    """What matters most comes first, and settings that share a reason share a line."""
    parts = []
    for fate, heading in _HEADINGS.items():
        if own := [entry for entry in entries if entry.fate == fate]:
            parts.append(Part(fate, f"{heading} ({len(own)})", list(_lines(own))))
    return parts


def _lines(entries: list[Entry]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        became = ", ".join(f"{key} = {_short(value)}" for key, value in entry.became.items())
        groups.setdefault((became, entry.reason), []).append(entry)
    for (became, reason), group in groups.items():
        names = ", ".join(map(_shown, group))
        if group[0].fate in ("automatic", "idle"):
            yield f"{reason} {names}".strip()
        else:
            yield names + f" -> {became}" * bool(became) + f": {reason}" * bool(reason)


def _shown(entry: Entry) -> str:
    if entry.fate in ("automatic", "idle") or entry.value is None:
        return entry.setting
    return f"{entry.setting} = {_short(entry.value)}" + " (its default)" * entry.is_default


def _short(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())
    text = text or '""'
    half = _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}...{text[-half:]}"
