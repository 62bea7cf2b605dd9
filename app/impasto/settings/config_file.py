"""Reads and writes config files: a user's, a preset, a run's `config.toml`, another program's."""

import re
from pathlib import Path

import tomlkit

from impasto.settings.overrides import Overrides, build_settings, require_unicode
from impasto.settings.paths import map_paths, with_absolute_paths
from impasto.settings.project_paths import anchored, portable, project_of
from impasto.settings.schema import Settings
from impasto_system.actions import action
from impasto_system.documents import load_toml
from impasto_system.errors import Refused, require_known_format
from impasto_system.files import write_atomically
from impasto_system.home import places
from impasto_system.paths import can_be_path
from impasto_system.text import decode_text, valid_unicode

FORMAT = 1
_MAX_BYTES = 16 * 2**20


def read_config(path: Path) -> Overrides:
    """Return the file's own values, validated. Its relative paths begin at its folder."""
    overrides = read_tables(path)
    require_known_format(overrides.pop("format", FORMAT), FORMAT, path)
    if folders := build_settings(overrides).data.folders:
        overrides["data"]["folders"] = [folder.model_dump(exclude_none=True) for folder in folders]
    return with_absolute_paths(overrides, path.parent)


def write_config(path: Path, settings: Settings, only_given: bool = False) -> None:
    require_unicode(settings)
    tables = settings.model_dump(mode="json", exclude_none=True, exclude_unset=only_given)
    write_tables(path, {"format": FORMAT} | tables, project_of(path))


def read_tables(path: Path) -> Overrides:
    """Read one of our own files, with its paths following a project or the models that moved."""
    tables = read_toml(path)
    # A run that was taken out of its project still finds its pictures there.
    left = tables.pop("project") if can_be_path(tables.get("project")) else None
    if root := project_of(path) or left:
        tables = map_paths(tables, lambda text, _: anchored(text, Path(root)))
    return map_paths(tables, lambda text, _: places().followed(text))


def write_tables(path: Path, tables: Overrides, project: Path | None) -> None:
    """Write what `read_tables` reads. Paths within `project` are stored relative to it."""
    if project and (relative := map_paths(tables, lambda t, _: portable(t, project))) != tables:
        tables = {"project": valid_unicode(str(project))} | relative
    write_atomically(path, tomlkit.dumps(tables))


def require_known_config(path: Path) -> None:
    """Refuse a config of a later release, but not a damaged one."""
    try:
        overrides = read_toml(path)
    except Refused:
        return
    require_known_format(overrides.get("format", FORMAT), FORMAT, path)


def read_toml(path: Path) -> Overrides:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: Path) -> Overrides:
    try:
        return load_toml(text)
    except ValueError as error:
        raise Refused(
            f"{path} is not valid TOML: {error}.",
            pasting_advice(text)
            or "Mend that line. Text goes in straight quotes, a Windows path in single ones, "
            "and decimals take a point. Type the line again if it was pasted from a web page.",
        ) from error


def pasting_advice(text: str) -> str:
    """Return advice on a pasted code fence or no-break space, or "" if the text has neither."""
    for number, line in enumerate(text.split("\n"), start=1):
        if line.startswith("```"):
            return f"Remove line {number} and any other line of backticks: they frame a code block."
        if re.match(r"[^\"'#]*\xa0", line):
            return f"Line {number} has a no-break space, which looks like a space. Type it again."
    return ""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Refused(
            f"Could not read the config {path}: {error.strerror}.",
            "Check its name. A path with spaces goes in quotes.",
            action("name a folder of pictures", "option", "--data"),
        ) from error
    if len(raw) > _MAX_BYTES:
        raise Refused(f"{path} is too large to be a config.", "Name the right file.")
    try:
        text, guessed_encoding = decode_text(raw)
    except UnicodeError as error:
        raise Refused(f"{path} is not UTF-8 text.", "Save it again as UTF-8.") from error
    if guessed_encoding:
        # A wrong guess would silently change a trigger word or a path.
        raise Refused(f"{path} seems to be in {guessed_encoding}.", "Save it again as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
