"""What the schema says of each setting, by key, for listing, searching, parsing and forms."""

import functools
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic.fields import FieldInfo

from impasto.settings.schema import Settings
from impasto.settings.values import FIXED, PATH_CHECK, RUN_STATE


@dataclass(frozen=True, kw_only=True)
class FormField:
    key: str
    explanation: str
    # The default as it would be typed. Empty where Impasto chooses.
    default: str
    choices: tuple[str, ...]
    # The setting is a list, which a form takes as one entry per line.
    has_lines: bool
    has_integers: bool
    has_paths: bool
    is_fixed: bool
    is_run_state: bool

    def matches(self, search: str) -> bool:
        text = f"{self.key} {self.key.replace('_', ' ')} {self.explanation}".casefold()
        return all(word in text for word in search.casefold().split())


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


def describe_field(key: str, info: FieldInfo) -> FormField:
    parts = [*info.metadata, *_parts_of(info.annotation)]
    literals = [part for part in parts if typing.get_origin(part) is Literal]
    choices = tuple(choice for literal in literals for choice in typing.get_args(literal))
    return FormField(
        key=key,
        explanation=info.description or "",
        default=as_text(info.default),
        choices=("yes", "no") if bool in parts else choices,
        has_lines=any(typing.get_origin(part) is tuple for part in parts),
        has_integers=int in parts,
        has_paths=PATH_CHECK in parts,
        is_fixed=info.json_schema_extra == FIXED,
        is_run_state=info.json_schema_extra == RUN_STATE,
    )


def as_text(value: object) -> str:
    """Write a value as it would be typed into a form."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return "" if value is None else str(value)


def _parts_of(annotation: Any) -> Iterator[Any]:
    """Yield a type, and all the types and validators within it."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts_of(argument)
