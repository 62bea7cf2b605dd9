"""Reads command-line options as the configs of kohya's trainers hold them."""

import shlex
from typing import Any

from impasto.importers.conversion import Conversion
from impasto.importers.section import Section
from impasto_system.errors import Refused


def options_of(conversion: Conversion, document: dict[str, Any]) -> Section:
    """Read a config's options, whose table headings mean nothing."""
    options: dict[str, Any] = {}
    for key, value in document.items():
        options |= value if isinstance(value, dict) else {key: value}
    return Section(conversion, options)


def arguments(args: Section, key: str) -> Section:
    """Read name=value pairs, given as a list or as one string, as a section."""
    written = args.get(key, [])
    words = written if isinstance(written, list) else split_words(args, key)
    if words:
        del args.conversion.given[args.name(key)]
    pairs = (str(word).partition("=") for word in words)
    return Section(args.conversion, {name.strip(): value for name, _, value in pairs}, f"{key}.")


def split_words(args: Section, key: str) -> list[str]:
    try:
        return shlex.split(" ".join(args.text(key).replace("\\", "/").split()))
    except ValueError as error:
        cause = f"{args.name(key)} in {args.conversion.file.name} has a quote that never closes."
        raise Refused(cause, "Correct it there, and import again.") from error
