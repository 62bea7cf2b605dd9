"""Every setting as a field that can be listed, searched and typed into."""

import functools
import typing
from dataclasses import dataclass
from typing import Any, Literal

from impasto.settings.schema import Settings


@dataclass(frozen=True)
class FormField:
    key: str
    explanation: str
    # As it would be typed. Empty where Impasto chooses.
    default: str
    choices: tuple[str, ...]
    has_lines: bool

    def matches(self, search: str) -> bool:
        text = f"{self.key} {self.key.replace('_', ' ')} {self.explanation}".casefold()
        return all(word in text for word in search.casefold().split())


@functools.cache
def form_fields() -> dict[str, FormField]:
    """Every setting there is, by key."""
    fields = {}
    for table, values in Settings():
        for name, info in type(values).model_fields.items():
            kinds = _kinds(info.annotation)
            choices = [str(c) for k in kinds if _is(k, Literal) for c in typing.get_args(k)]
            fields[f"{table}.{name}"] = FormField(
                key=f"{table}.{name}",
                explanation=info.description or "",
                default=as_text(info.default),
                choices=("yes", "no") if bool in kinds else tuple(choices),
                has_lines=any(_is(kind, tuple) for kind in kinds),
            )
    return fields


def offered_fields() -> dict[str, FormField]:
    """Return the settings that users choose: all but the run's own state."""
    state = ("order_shift", "extended_at", "extended_from", "revision", "ranks")
    return {key: field for key, field in form_fields().items() if not key.endswith(state)}


def as_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return "" if value is None else str(value)


def _kinds(annotation: Any) -> list[Any]:
    return [annotation, *(kind for part in typing.get_args(annotation) for kind in _kinds(part))]


def _is(annotation: Any, origin: object) -> bool:
    return typing.get_origin(annotation) is origin
