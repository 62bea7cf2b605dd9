"""Parses untrusted JSON and TOML. Every fault is a ValueError.

Nesting and integers are bounded, so that the result is safe to print, copy and compute with.
"""

import json
import math
import sys
import tomllib
from typing import Any

_DEEPEST = 50
# The bytes that each item of a container counts as, in addition to its text.
_VALUE_SIZE = 32
_TOO_DEEP = "its lists or tables are nested too deeply"


def load_json(content: bytes | str) -> Any:
    try:
        return check_size_limits(json.loads(content))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def load_toml(text: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    check_size_limits(document)
    return document


def check_size_limits(document: Any, most_bytes: float = math.inf) -> Any:
    """Return a document unless it is too deep or large. A YAML anchor counts at each use."""
    level, size = [document], 0
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict | list | tuple | set):
                below += [*value, *value.values()] if isinstance(value, dict) else value
                size += _VALUE_SIZE * len(value)
            elif isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, int) and abs(value) > sys.float_info.max:
                raise ValueError("it holds a number with hundreds of digits")
            if size > most_bytes:
                raise ValueError("it is too large")
        if not (level := below):
            return document
    raise ValueError(_TOO_DEEP)
