"""Settings as a TOML file: a user's config, a preset, or a run's `config.toml`."""

import codecs
import re
from pathlib import Path
from typing import Any

import tomlkit
import yaml

from impasto.settings.overrides import Overrides, as_overrides, build_settings
from impasto.settings.schema import Settings
from impasto_system.documents import load_toml, require_modest
from impasto_system.errors import Refused, require_known_format
from impasto_system.files import write_atomically

FORMAT = 1
_MAX_BYTES = 16 * 2**20


def read_config(path: Path) -> Overrides:
    """The file's own values, checked, with its paths made relative to the file."""
    layer = parse_toml(read_text(path), path)
    require_known_format(layer.pop("format", FORMAT), FORMAT, path)
    settings = build_settings(layer)
    beside = path.absolute().parent
    if settings.data.folders:
        layer["data"]["folders"] = [
            folder.model_dump(exclude_none=True) | {"path": str(beside / folder.path.expanduser())}
            for folder in settings.data.folders
        ]
    for key in ("source", "vae", "tokenizer", "low_noise"):
        if named := getattr(settings.model, key):
            layer["model"][key] = _if_beside(beside, named)
    if encoders := settings.model.text_encoders:
        layer["model"]["text_encoders"] = [_if_beside(beside, named) for named in encoders]
    for table, key in (("adapter", "start"), ("sample", "picture")):
        if named := getattr(getattr(settings, table), key):
            layer[table][key] = str(beside / named.expanduser())
    return layer


def require_known_config(path: Path) -> None:
    """Only a later format is refused, and a damaged file is not."""
    try:
        layer = parse_toml(read_text(path), path)
    except Refused:
        return
    require_known_format(layer.get("format", FORMAT), FORMAT, path)


def _if_beside(folder: Path, named: str) -> str:
    """A model may also be named by a catalog name or a hub id."""
    return str(folder / named) if (folder / named).exists() else named


def write_config(path: Path, settings: Settings) -> None:
    write_atomically(path, tomlkit.dumps({"format": FORMAT} | as_overrides(settings)))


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
    """For a file that does not parse: what a web page or a chat left in it, if anything."""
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
            "Name a TOML file. Pictures go after --data, and a path with spaces goes in quotes.",
        ) from error
    if len(raw) > _MAX_BYTES:
        raise Refused(f"{path} is too large to be a config.", "Name a TOML file.")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise Refused(f"{path} is not UTF-8 text.", "Save it again as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


_MOST_KEYS = 10_000
_MOST_BYTES = 4 * 2**20


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Up to PyYAML 6.0.3, `<<` keeps doubled keys: a few lines of it can ask for billions."""
        super().flatten_mapping(node)
        if len(node.value) > _MOST_KEYS:
            raise ValueError("it is too large")


def load_yaml(text: str) -> Any:
    try:
        return require_modest(_Loader(text).get_single_data(), _MOST_BYTES)
    except yaml.YAMLError as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from error
    except RecursionError:
        raise ValueError("its lists or tables are nested too deeply") from None
    except (LookupError, AttributeError, TypeError, OverflowError) as error:
        # PyYAML does not check the text after a tag such as !!bool.
        raise ValueError("a value is not of the type that it claims") from error
