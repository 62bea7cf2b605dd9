"""Reads the values that GPU tools print. Each has its own ways to say "unknown"."""

import json
import re
from collections.abc import Iterable
from typing import Any

from impasto_system.documents import check_size_limits

MIB = 2**20
# Longer text cannot be a GPU's name or version.
_LONGEST_TEXT = 200
_NUMBER = re.compile(r"\s*\(?(-?\d{1,15}(?:\.\d+)?)(?![\d.]*[eE][-+]|\d)")


def number(value: object) -> float | None:
    """Parse 7, "84.24 W", "(500Mhz)" or {"value": 7}. "N/A" and its kin give None."""
    if isinstance(value, dict):
        value = value.get("value")
    found = _NUMBER.match(str(value))
    return float(found[1]) if found else None


def first_number(candidates: Iterable[object]) -> float | None:
    return next((found for found in map(number, candidates) if found is not None), None)


def whole(value: object, divisor: int = 1) -> int | None:
    """Parse a size, a count or an index, which is never negative."""
    found = number(value)
    return None if found is None or found < 0 else int(found // divisor)


def hex_id(value: object) -> int | None:
    found = re.search(r"0x([0-9a-fA-F]{1,8})(?![0-9a-fA-F])", str(value))
    return int(found[1], 16) if found else None


def words(value: object) -> str | None:
    """Return stripped text, or None for "N/A", a remark in brackets or a bare hex id."""
    text = value.strip() if isinstance(value, str) else ""
    if len(text) > _LONGEST_TEXT or not text.isprintable():
        return None
    return None if re.fullmatch(r"|N/A|\[.*\]|0x[0-9a-fA-F]+", text) else text


def gfx(value: object) -> str | None:
    found = re.match(r"gfx[0-9]{1,2}[0-9a-f]{2}\b", str(value))
    return found[0] if found else None


def pci_address(value: object) -> str | None:
    text = str(value).strip().lower()
    found = re.fullmatch(r"([0-9a-f]{1,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text)
    return f"{int(found[1], 16):04x}:{found[2]}" if found else None


def pci_address_of(domain: int, location: int) -> str:
    return f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"


def json_in(text: str) -> Any:
    """Parse the JSON in a tool's output, which may have warnings around it."""
    for start in re.finditer(r"^[ \t]*(?=[\[{])", text, re.MULTILINE):
        try:
            return check_size_limits(json.JSONDecoder().raw_decode(text, start.end())[0])
        except (ValueError, RecursionError):
            continue
    return None


def labelled_lines(text: str) -> dict[str, str]:
    """Map the label of each `label: value` line to its first value."""
    lines = (line.partition(":") for line in reversed(text.splitlines()))
    return {label.strip(): value.strip() for label, colon, value in lines if colon}
