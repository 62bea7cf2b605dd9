"""Builds settings from layers of nested tables: a recipe, a file, the command line."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from impasto.settings.data import DataFolder
from impasto.settings.schema import Settings
from impasto_system.actions import Action
from impasto_system.documents import load_toml
from impasto_system.errors import Refused

Overrides = dict[str, Any]
S = TypeVar("S", bound=Settings)

# Two ways to say one thing: a later layer's choice replaces an earlier layer's other one.
_ALTERNATIVES = ({"steps", "epochs"}, {"memory_gib", "memory_fraction"}, {"gpu", "gpus"})
_LIST_KEYS = (
    "data.folders",
    "sample.prompts",
    "judge.subject_prompts",
    "judge.scene_prompts",
    "judge.stranger_prompts",
)
_NUMBER_LIST_KEYS = ("data.extra_resolutions", "device.gpus")
# A single pattern or file name may begin with a bracket too, as [0-9]+ does.
_QUOTED_LIST_KEYS = ("adapter.include", "adapter.exclude", "model.text_encoders")
_QUOTED_LIST = re.compile(r"""\[\s*['"\]]""")


# For what is typed most often, pydantic's words are a programmer's.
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


def known_keys() -> list[str]:
    return [f"{table}.{key}" for table, values in Settings().model_dump().items() for key in values]


def as_overrides(settings: Settings) -> Overrides:
    """What is set, in plain types. All that is left to Impasto is left out."""
    require_unicode(settings)
    return settings.model_dump(mode="json", exclude_none=True)


def require_unicode(settings: Settings) -> None:
    """A name on Linux can be any bytes, but TOML holds only text."""
    for table, values in settings.model_dump().items():
        for name, value in values.items():
            if re.search(r"[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
                raise BadSetting(
                    f"{table}.{name}",
                    f"{table}.{name} holds a letter that is not valid Unicode, as names from an "
                    "old archive can.",
                    "Rename that file or folder, or type the text again.",
                )


def merge(*layers: Mapping[str, Any]) -> Overrides:
    merged: Overrides = {}
    for layer in layers:
        for name, values in layer.items():
            earlier = merged.get(name)
            if isinstance(values, Mapping) and isinstance(earlier, Mapping):
                replaced = {key for keys in _ALTERNATIVES if keys & set(values) for key in keys}
                values = {k: v for k, v in earlier.items() if k not in replaced} | dict(values)
            merged[name] = values
    return merged


def parse_assignments(assignments: Iterable[str]) -> Overrides:
    """Read `table.key=value` texts. Values stay text until the setting's own type reads them."""
    layer: Overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise Refused(f"{assignment!r} has no value.", "Write it like train.steps=1000.")
        if key not in known_keys():
            raise _unknown_key(key, known_keys())
        table, name = key.split(".")
        layer.setdefault(table, {})[name] = _parse_value(key, text)
    return layer


def split_entries(key: str, text: str) -> list[str]:
    """A list that was typed an entry to a line. Numbers may also share one."""
    entries = re.split(r"[][,'\"\s]", text) if key in _NUMBER_LIST_KEYS else text.splitlines()
    return [entry.strip() for entry in entries if entry.strip()]


def _parse_value(key: str, text: str) -> Any:
    if key in _NUMBER_LIST_KEYS and text != "auto":
        return split_entries(key, text)
    is_list = key in _LIST_KEYS and text.startswith("[") and not text.startswith("[trigger]")
    is_list |= key in _QUOTED_LIST_KEYS and bool(_QUOTED_LIST.match(text))
    if is_list or text.startswith(("'", '"')):
        try:
            return load_toml(f"value = {text}")["value"]
        except ValueError as error:
            if is_list:
                remedy = """Quote each entry, like ['first', 'second']."""
                raise BadSetting(key, f"{key} is not a valid list.", remedy) from error
    return text


def build_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge the layers, later over earlier, and validate them. Raises BadSetting."""
    return _validate(Settings, merge(*layers))


def require_filled(kind: type[S], settings: Settings) -> S:
    """Return the settings as `kind`. Raises BadSetting if a value that it needs is unset."""
    return _validate(kind, settings.model_dump(exclude_none=True))


def changed(settings: S, changes: Overrides) -> S:
    """Return a validated copy of the settings with these changes."""
    return require_filled(type(settings), build_settings(as_overrides(settings), changes))


def _validate(kind: type[S], values: Overrides) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def _explain(problem: ErrorDetails) -> BadSetting:
    names = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join(names)
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], dict) and problem["input"]:
            key += f".{next(iter(problem['input']))}"
        folder_keys = [f"data.folders.{name}" for name in DataFolder.model_fields]
        return _unknown_key(key, folder_keys if len(names) > 2 else known_keys())
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    message = _PLAINER.get(problem["type"], message)
    if problem["type"] == "missing":
        return BadSetting(key, f"{key} is missing.", "Add it.")
    if problem["type"] == "model_type":
        return BadSetting(key, f"{key} should be a table.", f"Put its settings under [{key}].")
    if len(names) == 1:
        return BadSetting(key, f"{message}.", "Remove the other, or set it to auto.")
    return BadSetting(key, f"{key} cannot be {problem['input']!r}.", f"It {message}.")


def _unknown_key(key: str, known: list[str]) -> BadSetting:
    name = key.rpartition(".")[2]
    same_name = [candidate for candidate in known if candidate.endswith(f".{name}")]
    (nearest,) = difflib.get_close_matches(key, same_name or known, n=1, cutoff=0)
    return BadSetting(key, f"There is no setting {key}.", f"Did you mean {nearest}?")
