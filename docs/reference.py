"""Writes commands.md and settings.md from the code: `python docs/reference.py`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

from impasto.cli.main import COMMANDS, build_app
from impasto.settings.data import DataFolder
from impasto.settings.fields import section_titles
from impasto.settings.schema import Settings

_GENERATED = "<!-- Written by reference.py from the code. Change the code, then run it. -->"
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
# pydantic leaves its own names on a value that may also be None.
_BOUNDS |= {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_TYPES = {"boolean": "true, false", "integer": "whole number", "string": "text", "object": "table"}


def pages() -> dict[str, str]:
    return {"commands.md": _page(_commands()), "settings.md": _page(_settings())}


def _page(paragraphs: Iterable[str]) -> str:
    return "\n\n".join([_GENERATED, *paragraphs]) + "\n"


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [heads, ("---",) * len(heads), *rows]
    escaped = ((cell.replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in escaped)


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`impasto` stands for `./start.sh`, `start.bat` or `impasto-cli.exe`, whichever you have.\n"
        "Alone, it opens the window. `impasto COMMAND --help` prints a command's part of this page."
    )
    yield (
        "The exit status is 0 when done, 2 for refused input, 1 for a failure and 130 after\n"
        "Ctrl-C. With `--json`, standard output is one JSON object. Without a terminal nothing is\n"
        "asked."
    )
    root: Any = typer.main.get_command(build_app(COMMANDS))
    commands = {name: root.commands[name] for name in COMMANDS}
    rows = [(f"[{name}](#{name})", _help(each)[0]) for name, each in commands.items()]
    yield _table(("Command", "Does"), rows)
    for command in commands.values():
        yield from _command([], command)


def _command(above: list[str], command: Any, usage: str = "impasto") -> Iterator[str]:
    context, path = command.context_class(command), [*above, command.name]
    shown = {_typed(each, context): each for each in command.params if not each.hidden}
    arguments = [
        typed if each.required else f"[{typed}]"
        for typed, each in shown.items()
        if each.param_type_name == "argument"
    ]
    usage = " ".join([usage, command.name, *arguments])
    yield f"{'#' * (len(path) + 1)} {' '.join(path)}"
    yield f"`{usage}`"
    yield from _help(command)
    if shown:
        rows = [(f"`{typed}`", _meaning(each)) for typed, each in shown.items()]
        yield _table(("Argument", "Meaning"), rows)
    for each in getattr(command, "commands", {}).values():
        yield from _command(path, each, usage)


def _typed(parameter: Any, context: Any) -> str:
    """Write a parameter as it is typed. typer's own line differs from version to version."""
    choices = re.search(r"[\w-]+(\|[\w-]+)+", (parameter.get_help_record(context) or [""])[0])
    value = parameter.metavar or (choices[0] if choices else parameter.name.upper())
    if parameter.param_type_name == "argument":
        return f"{value}..." if parameter.nargs < 0 else value
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {value}"


def _meaning(parameter: Any) -> str:
    usual = f" Default: `{parameter.default}`." if parameter.default else ""
    is_needed = parameter.required and parameter.param_type_name == "option"
    return f"{parameter.help or ''}{usual}{' Required.' if is_needed else ''}".strip()


def _help(command: Any) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in command.help.split("\n\n")]


def _settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Give them in a [TOML file](training.md#settings), with `--set table.key=value`, or under\n"
        "**Advanced** in the window. Where the default is `auto`, Impasto chooses for the model,\n"
        "the pictures and the card, and the run's `config.toml` holds what it chose."
    )
    tables = {table: _properties(f"{table}.", type(values)) for table, values in Settings()}
    for table, properties in tables.items():
        yield f"## {table}"
        yield f"In Advanced: **{section_titles()[table]}**."
        yield _keys({key: each for key, each in properties.items() if not each.get("run_state")})
        if table == "data":
            yield "Each of `data.folders` is a path, or a table of these:"
            yield _keys(_properties("", DataFolder))
    yield "## A run's own state"
    yield "Impasto writes these into a run's `config.toml`. There is no need to set them."
    properties = {key: each for table in tables.values() for key, each in table.items()}
    yield _keys({key: each for key, each in properties.items() if each.get("run_state")})


def _properties(prefix: str, model: type[BaseModel]) -> dict[str, Any]:
    return {prefix + name: each for name, each in model.model_json_schema()["properties"].items()}


def _keys(properties: dict[str, Any]) -> str:
    rows = [
        (f"`{key}`", each["title"], _values(each), _default(each), _explanation(each))
        for key, each in properties.items()
    ]
    return _table(("Key", "Label", "Takes", "Default", "Meaning"), rows)


def _explanation(schema: dict[str, Any]) -> str:
    return schema["description"] + (" Cannot change on resuming." if schema.get("fixed") else "")


def _values(schema: dict[str, Any]) -> str:
    schema = schema | schema.get("anyOf", [{}])[0]
    kind = schema.get("type", "object")
    if "enum" in schema:
        return ", ".join(schema["enum"])
    if kind == "array":
        return f"list: {_values(schema['items'])}"
    bounds = [f"{sign} {schema[name]:g}" for name, sign in _BOUNDS.items() if name in schema]
    name = "path" if schema.get("format") == "path" else _TYPES.get(kind, kind)
    return f"{name} {', '.join(bounds)}".strip()


def _default(schema: dict[str, Any]) -> str:
    default = schema.get("default", "")
    if default in ("", []):
        return ""
    return f"`{'auto' if default is None else str(default).lower()}`"


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8", newline="\n")
