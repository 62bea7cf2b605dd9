"""Reads other trainers' files, and finds what their paths point to."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from impasto.settings.config_file import parse_toml, pasting_advice, read_text
from impasto_system.documents import load_json
from impasto_system.errors import Refused
from impasto_system.paths import can_be_path
from impasto_system.text import valid_unicode
from impasto_system.yaml_text import load_yaml

# Relative paths start at the trainer's own folder, which is at most this far above its config.
_LEVELS_UP = 3
_MEND = (
    "Mend that line. Look for a missing quote, a comma too many, a comment in JSON, a tab in "
    "YAML, or a Windows path with single backslashes in double quotes."
)


def read_document(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".json", ".yaml", ".yml"):
        raise Refused(f"{path} is not a .toml, .json or .yaml file.", "Name the trainer's config.")
    if not (text := read_text(path)).strip():
        raise Refused(f"{path} is empty.", "Save or copy it again.")
    try:
        load = load_json if suffix == ".json" else load_yaml
        content = parse_toml(text, path) if suffix == ".toml" else load(text)
        # Round-trip through JSON: dates become text, and a lone surrogate becomes a question mark.
        plain = json.dumps(content, default=str, ensure_ascii=False)
        return json.loads(valid_unicode(plain))
    except (ValueError, TypeError) as error:
        fault = " ".join(str(error).split())
        cause = f"{path} is not valid {suffix[1:].upper()}: {fault}."
        raise Refused(cause, pasting_advice(text) or _MEND) from error


def tidy_path(written: str) -> str:
    """Expand ${VARIABLES} and use forward slashes, which work on any OS and in TOML strings."""
    # ai-toolkit's paths may hold environment variables.
    expanded = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), written)
    return expanded.strip('"').replace("\\", "/")


def is_here(path: str) -> bool:
    return Path(path).is_absolute() and os.path.exists(path)  # noqa: PTH110 (it never raises)


def find(written: str, config: Path) -> Path | None:
    """Find what a path in `config` points to on this machine."""
    if not can_be_path(tidy := tidy_path(written)):
        return None
    path = Path(tidy).expanduser()
    if PureWindowsPath(written).drive and not path.is_absolute():
        return None
    starts = *config.absolute().parents[:_LEVELS_UP], Path.cwd()
    return next((start / path for start in starts if is_here(str(start / path))), None)
