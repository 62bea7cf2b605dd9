"""What the schema says of each setting, by key, for listing, searching, parsing and forms."""

import functools
import re
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic.fields import FieldInfo

from impasto.settings.data import DataFolder
from impasto.settings.schema import Settings
from impasto.settings.values import PATH_CHECK

_KEY = re.compile(r"(?<![^\s(])[a-z]+(\.\w+)+(?![\w/\\])")


@dataclass(frozen=True, kw_only=True)
class FormField:
    key: str
    label: str
    explanation: str
    # What other trainers call it.
    aliases: str
    # The default as it would be typed. Empty where Impasto chooses.
    default: str
    choices: tuple[str, ...]
    # The setting is a list, which a form takes as one entry per line.
    has_lines: bool
    has_integers: bool
    has_paths: bool
    is_fixed: bool
    is_run_state: bool

    @property
    def table(self) -> str:
        return self.key.partition(".")[0]

    @property
    def names(self) -> str:
        return f"{self.key} {self.label} {self.aliases} {' '.join(self.choices)}"

    def matches(self, search: str) -> bool:
        return _has_words(f"{self.names} {self.explanation}", search)


@functools.cache
def form_fields() -> dict[str, FormField]:
    """Return every setting there is, by key."""
    return {
        f"{table}.{name}": describe_field(f"{table}.{name}", info)
        for table, values in Settings()
        for name, info in type(values).model_fields.items()
    }


def offered_fields() -> dict[str, FormField]:
    """Return the settings that users choose: all but the run's own state."""
    return {key: field for key, field in form_fields().items() if not field.is_run_state}


def section_titles() -> dict[str, str]:
    """Return the title of each table of settings."""
    return {table: str(info.title) for table, info in Settings.model_fields.items()}


def search_fields(search: str) -> list[FormField]:
    """Find settings, the best matches first. A whole key finds only its own."""
    fields = offered_fields()
    if exact := fields.get(search.strip()):
        return [exact]

    def closeness(field: FormField) -> tuple[bool, bool]:
        is_a_name = _words(search) in map(_words, [field.label, *field.aliases.split()])
        return is_a_name, _has_words(field.names, search)

    return sorted((f for f in fields.values() if f.matches(search)), key=closeness, reverse=True)


def search_folder_options(search: str) -> list[FormField]:
    """Find the options that each of data.folders can have. Their keys are their bare names."""
    options = [describe_field(name, info) for name, info in DataFolder.model_fields.items()]
    return [each for each in options if search.strip() == "data.folders" or each.matches(search)]


def with_labels(message: str) -> str:
    """Put each setting's label in place of its key. Paths and quoted values are left alone."""
    labels = {key: field.label for key, field in form_fields().items()}
    labels |= {f"data.folders.{n}": str(info.title) for n, info in DataFolder.model_fields.items()}
    return _KEY.sub(lambda found: labels.get(found[0], found[0]), message)


def describe_field(key: str, info: FieldInfo) -> FormField:
    parts = [*info.metadata, *_parts_of(info.annotation)]
    literals = [part for part in parts if typing.get_origin(part) is Literal]
    choices = tuple(choice for literal in literals for choice in typing.get_args(literal))
    marks = info.json_schema_extra if isinstance(info.json_schema_extra, dict) else {}
    return FormField(
        key=key,
        label=str(info.title),
        aliases=str(marks.get("aliases", "")),
        explanation=info.description or "",
        default=as_text(info.default),
        choices=("yes", "no") if bool in parts else choices,
        has_lines=any(typing.get_origin(part) is tuple for part in parts),
        has_integers=int in parts,
        has_paths=PATH_CHECK in parts,
        is_fixed="fixed" in marks,
        is_run_state="run_state" in marks,
    )


def as_text(value: object) -> str:
    """Write a value as it would be typed into a form."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return "" if value is None else str(value)


def _has_words(text: str, search: str) -> bool:
    """Tell whether each word of `search` begins a word of `text`, so "lr" is not in "already"."""
    words = _words(text)
    return all(any(word.startswith(typed) for word in words) for typed in _words(search))


def _words(text: str) -> list[str]:
    # With s for z, "quantise" finds "quantize", and "regularization" finds "regularisation".
    return re.findall(r"[^\W_]+", text.casefold().replace("z", "s"))


def _parts_of(annotation: Any) -> Iterator[Any]:
    """Yield a type, and all the types and validators within it."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts_of(argument)
