"""Reads other trainers' files, and finds what their paths point to."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from impasto.settings.config_file import parse_toml, pasting_advice, read_text
from impasto_common.errors import Refused

# A trainer's relative paths start at its own folder, in which its configs lie this deep at most.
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
        if suffix == ".json":
            return json.loads(text)
        content = parse_toml(text, path) if suffix == ".toml" else yaml.safe_load(text)
        # Dates become text, and a YAML table that holds itself is refused.
        return json.loads(json.dumps(content, default=str))
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        fault = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        cause = f"{path} is not valid {suffix[1:].upper()}: {fault}."
        raise Refused(cause, pasting_advice(text) or _MEND) from error


def tidy_path(written: str) -> str:
    """With forward slashes, which every system and TOML's double quotes take."""
    # ai-toolkit's paths may name variables of the environment.
    expanded = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), written)
    return expanded.strip('"').replace("\\", "/")


def find(written: str, config: Path) -> Path | None:
    path = Path(os.path.expanduser(tidy_path(written)))  # noqa: PTH111 (it never raises)
    if PureWindowsPath(written).drive and not path.is_absolute():
        return None
    for start in (*config.absolute().parents[:_LEVELS_UP], Path.cwd()):
        if os.path.exists(start / path):  # noqa: PTH110 (likewise)
            return start / path
    return None
