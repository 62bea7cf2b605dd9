"""Builds settings from overrides: nested tables from a recipe, a file or the command line."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from impasto.settings.data import DataFolder
from impasto.settings.fields import form_fields
from impasto.settings.schema import ALTERNATIVES, Settings
from impasto_system.actions import Action
from impasto_system.documents import load_toml
from impasto_system.errors import Refused

Overrides = dict[str, Any]
S = TypeVar("S", bound=Settings)

# A regex or file name may start with "[" ([0-9]+), so these keys' lists need quoted entries.
_QUOTED_LIST_KEYS = (
    "adapter.include",
    "adapter.exclude",
    "adapter.block_rates",
    "model.text_encoders",
    "model.loras",
)
_QUOTED_LIST = re.compile(r"""\[\s*['"\]]""")
_LIST = re.compile(r"\[(?!trigger\])")
# Plain wording for pydantic's commonest errors.
_PLAINER = {
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
}


class BadSetting(Refused):
    """A refusal that names its field, so that a form can show it in place."""

    def __init__(self, key: str, cause: str, advice: str, *actions: Action) -> None:
        super().__init__(cause, advice, *actions)
        self.key = key


def build_settings(*overrides: Mapping[str, Any]) -> Settings:
    """Merge the overrides, later over earlier, and validate them. Raises BadSetting."""
    return _validate(Settings, merge(*overrides))


def require_filled(kind: type[S], settings: Settings) -> S:
    """Return the settings as `kind`. Raises BadSetting if a value that it needs is unset."""
    return _validate(kind, settings.model_dump(exclude_none=True))


def changed(settings: S, changes: Overrides) -> S:
    """Return a validated copy of the settings with these changes."""
    return _validate(type(settings), merge(settings.model_dump(exclude_none=True), changes))


def merge(*overrides: Mapping[str, Any]) -> Overrides:
    """Merge overrides, later over earlier. Setting one of ALTERNATIVES drops the other."""
    merged: Overrides = {}
    for tables in overrides:
        for table, values in tables.items():
            earlier = merged.get(table)
            if isinstance(values, Mapping) and isinstance(earlier, Mapping):
                keys = {f"{table}.{name}" for name in values}
                replaced = {key for pair in ALTERNATIVES if keys & set(pair) for key in pair}
                kept = {name: v for name, v in earlier.items() if f"{table}.{name}" not in replaced}
                values = kept | dict(values)
            merged[table] = values
    return merged


def from_keys(values: Mapping[str, Any]) -> Overrides:
    """Nest values that are given by `table.key`, and leave out those that are None."""
    overrides: Overrides = {}
    for key, value in values.items():
        if value is not None:
            table, name = key.split(".")
            overrides.setdefault(table, {})[name] = value
    return overrides


def as_overrides(settings: Settings) -> Overrides:
    """Return the settings as plain JSON types, without the unset (None) values."""
    require_unicode(settings)
    return settings.model_dump(mode="json", exclude_none=True)


def known_keys() -> list[str]:
    return list(form_fields())


def require_unicode(settings: Settings) -> None:
    """Refuse what TOML cannot hold: on Linux, a file's name can be any bytes."""
    for table, values in settings.model_dump().items():
        for name, value in values.items():
            if re.search(r"[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
                raise BadSetting(
                    f"{table}.{name}",
                    f"{table}.{name} holds a letter that is not valid Unicode, as names from an "
                    "old archive can.",
                    "Rename that file or folder, or type the text again.",
                )


def parse_assignments(assignments: Iterable[str]) -> Overrides:
    """Read `table.key=value` texts. Values stay text until the setting's own type reads them."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise Refused(f"{assignment!r} has no value.", "Write it like train.steps=1000.")
        if key not in form_fields():
            raise _unknown_key(key, form_fields())
        values[key] = _parse_value(key, text)
    return from_keys(values)


def split_entries(key: str, text: str) -> list[str]:
    """Split a list typed as one entry per line. Integers may also share a line."""
    are_numbers = form_fields()[key].has_integers
    entries = re.split(r"[][,'\"\s]", text) if are_numbers else text.splitlines()
    return [entry.strip() for entry in entries if entry.strip()]


def _parse_value(key: str, text: str) -> Any:
    field = form_fields()[key]
    if field.has_lines and field.has_integers and text != "auto":
        return split_entries(key, text)
    is_list = field.has_lines and (_QUOTED_LIST if key in _QUOTED_LIST_KEYS else _LIST).match(text)
    if not (is_list or text.startswith(("'", '"'))):
        return text
    try:
        return load_toml(f"value = {text}")["value"]
    except ValueError as error:
        if not is_list:
            return text
        advice = "Quote each entry, like ['first', 'second']."
        raise BadSetting(key, f"{key} is not a valid list.", advice) from error


def _validate(kind: type[S], values: Overrides) -> S:
    try:
        settings = kind.model_validate(values)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None
    for first, second in ALTERNATIVES:
        if None not in attrgetter(first, second)(settings):
            cause = f"{first} and {second} are both set; keep one."
            raise BadSetting(first, cause, "Remove the other, or set it to auto.")
    return settings


def _explain(problem: ErrorDetails) -> BadSetting:
    names = [part for part in problem["loc"] if isinstance(part, str)]
    key, given = ".".join(names), problem["input"]
    if problem["type"] == "extra_forbidden":
        if isinstance(given, dict) and given:
            key += f".{next(iter(given))}"
        folder_keys = [f"data.folders.{name}" for name in DataFolder.model_fields]
        return _unknown_key(key, folder_keys if len(names) > 2 else form_fields())
    if problem["type"] == "missing":
        return BadSetting(key, f"{key} is missing.", "Add it.")
    if problem["type"] == "model_type":
        return BadSetting(key, f"{key} should be a table.", f"Put its settings under [{key}].")
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    rule = _PLAINER.get(problem["type"], message)
    return BadSetting(key, f"{key} cannot be {given!r}.", f"It {rule}.")


def _unknown_key(key: str, known: Collection[str]) -> BadSetting:
    name = key.rpartition(".")[2]
    same_name = [candidate for candidate in known if candidate.endswith(f".{name}")]
    (nearest,) = difflib.get_close_matches(key, same_name or known, n=1, cutoff=0)
    return BadSetting(key, f"There is no setting {key}.", f"Did you mean {nearest}?")
