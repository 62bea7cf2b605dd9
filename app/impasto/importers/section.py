"""One table of another trainer's file, read so that no setting goes unaccounted for."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from impasto.importers.conversion import Choice, Conversion, Fate, LayerFilter, LayerName, LayerTest
from impasto.importers.files import find, tidy_path
from impasto.settings.values import Number, Whole
from impasto_system.errors import Refused

N = TypeVar("N", bound=float)
_TYPES: dict[type, tuple[TypeAdapter[Any], str]] = {
    float: (TypeAdapter(Number), "a number"),
    int: (TypeAdapter(Whole), "a whole number"),
    bool: (TypeAdapter(bool), "true or false"),
}
# Large enough for any seed, and small enough that products of a few such numbers stay finite.
_LARGEST = 2**64


class Section:
    """A config table. Dotted keys reach inner tables, and missing keys come from `parent`.

    A `key` is always the other trainer's, and `ours` is a key of Impasto's settings.
    `aliases` maps a key to other names that it may have in this table, which take precedence.
    `file` is where the table is, if not in the main config.
    """

    def __init__(
        self,
        conversion: Conversion,
        table: object,
        prefix: str = "",
        parent: "Section | None" = None,
        aliases: Mapping[str, tuple[str, ...]] | None = None,
        file: Path | None = None,
    ) -> None:
        if not isinstance(table, dict):
            name = prefix.rstrip(". ") or "The content"
            raise _wrong(file or conversion.file, name, table, "a table")
        self.conversion, self.prefix, self._parent = conversion, prefix, parent
        self._table, self._aliases = table, aliases or {}
        self._values = _flat(table, prefix)
        conversion.given |= self._values
        if file:
            conversion.homes |= dict.fromkeys(self._values, file)

    def has(self, key: str) -> bool:
        """Tell whether the key is there, even if it is blank."""
        return bool(self._holders(key))

    def name(self, key: str) -> str:
        """Return the full name of the setting that decides `key`."""
        names = self._holders(key)
        filled = [name for name in names if not _is_blank(self.conversion.given[name])]
        absent = self._parent.name(key) if self._parent else self.prefix + key
        return next(iter(filled or names), absent)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.conversion.given.get(self.name(key))
        if _is_blank(value):
            self.conversion.defaults[self.name(key)] = default
            return default
        return value.strip() if isinstance(value, str) else value

    def text(self, key: str, default: str = "") -> str:
        if isinstance(value := self.get(key, default), list):
            raise self.wrong(key, "text", value)
        return str(value)

    def exact_text(self, key: str, default: str = "") -> str:
        """Read text without stripping it. An empty string overrides the parent with `default`."""
        text = self.text(key, default)
        values = (self.conversion.given[name] for name in self._holders(key))
        innermost = next((value for value in values if value is not None), None)
        return (innermost or default) if isinstance(innermost, str) else text

    def number(self, key: str, default: float = 0) -> float:
        return self.parse(key, self.get(key, default), float)

    def whole(self, key: str, default: int = 0) -> int:
        return self.parse(key, self.get(key, default), int)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.parse(key, self.get(key, default), bool)

    def read(self, key: str, default: float | str) -> Any:
        """Read a setting as the type of its default."""
        if isinstance(default, str):
            return self.text(key, default)
        return self.parse(key, self.get(key, default), type(default))

    def parse(self, key: str, value: Any, kind: type[N]) -> N:
        """Convert a setting's value, or a part of it, to a float, an int or a bool."""
        adapter, words = _TYPES[kind]
        try:
            parsed = kind(adapter.validate_python(value))
        except ValidationError:
            raise self.wrong(key, words, value) from None
        if not abs(parsed) < _LARGEST:
            raise self.wrong(key, f"{words} of ordinary size", value)
        return parsed

    def pattern(self, key: str, written: str) -> re.Pattern[str]:
        try:
            return re.compile(written)
        except (re.error, OverflowError, RecursionError):
            raise self.wrong(key, "a regular expression", written) from None

    def wrong(self, key: str, expected: str, value: Any) -> Refused:
        name = self.name(key)
        file = self.conversion.homes.get(name, self.conversion.file)
        return _wrong(file, name, self.get(key) if value is None else value, expected)

    def take(self, key: str) -> list[Any]:
        """Return a list whose entries the caller accounts for, each as a section of its own."""
        if not isinstance(value := self.get(key, []), list):
            raise self.wrong(key, "a list", value)
        if value:
            del self.conversion.given[self.name(key)]
        return value

    def spread(self, key: str) -> tuple["Section", list[str]]:
        """Return a section and its keys, one for each value of a setting that may be a list."""
        if not isinstance(self.get(key), list):
            return self, [key]
        values = {f"{key}.{number}": each for number, each in enumerate(self.get(key), start=1)}
        self.mark("carried", "", key)
        return Section(self.conversion, values, self.prefix), list(values)

    def copy_paths(self, keys: list[str], first: str, further: str) -> None:
        """Copy the first path that is filled in to our `first`, and the others to `further`."""
        key, *others = list(filter(self.text, keys)) or keys[:1]
        self.copy_path(key, first)
        if others:
            self.put(further, list(map(self.path, others)), *others)

    def table(self, key: str) -> "Section":
        """Return an inner table as a section of its own."""
        table: Any = self._table
        for name in key.split("."):
            table = (table.get(name) or {}) if isinstance(table, dict) else table
        return Section(self.conversion, table, f"{key}.")

    def path(self, key: str) -> str:
        """Resolve a path on this machine. If it is missing, flag it and return it as written."""
        if not (written := self.text(key)):
            return ""
        if found := find(written, self.conversion.file):
            return str(found)
        self.mark("attention", "Not found on this machine. Correct the path.", key)
        return tidy_path(written)

    def companion(self, key: str, default: str = "", is_data: bool = True) -> Path | None:
        """Find a file that the config refers to: at its path, or else beside the config."""
        if not (written := self.text(key, default)):
            return None
        config = self.conversion.file
        beside = config.absolute().parent / Path(tidy_path(written)).name
        for path in (find(written, config), find(str(beside), config)):
            if path and path.is_file():
                self.mark("carried", "That file was read too.", key)
                self.conversion.companions.append(path)
                return path
        cause = f"{beside.name} was not found, so what it holds is missing."
        reason = f"{cause} Put it beside the config, and import again."
        self.mark("attention", reason, key)
        if is_data:
            self.differs(reason)
        return None

    def sources(self, *keys: str) -> list[str]:
        """Name the settings that a value came from: those that are filled in, or else the first."""
        self.idle(*keys)
        names = [self.name(key) for key in keys]
        return [n for n in names if not _is_blank(self.conversion.given.get(n))] or names[:1]

    def put(self, ours: str, value: Any, *keys: str, note: str = "") -> None:
        """Set one of our settings to a value that was made from `keys`."""
        self.conversion.choose(ours, Choice(value, self.sources(*keys), note))

    def copy(self, key: str, ours: str, default: float | str) -> None:
        """Copy their `key` to our setting `ours`, converted to the type of `default`."""
        self.put(ours, self.read(key, default), key)

    def carry(self, key: str, ours: str, default: float | str) -> None:
        """Copy a setting, unless both it and its default are zero, off or empty."""
        self.idle(key)
        if self.read(key, default) or default:
            self.copy(key, ours, default)

    def copy_path(self, key: str, ours: str) -> None:
        if path := self.path(key):
            self.put(ours, path, key)

    def keep_layers(self, test: LayerTest, *keys: str, note: str = "") -> None:
        """Adapt only the layers that pass `test`, which was made from `keys`."""
        layers = self.conversion.layers = self.conversion.layers or LayerFilter()
        layers.tests.append(test)
        layers.sources += self.sources(*keys)
        layers.note = layers.note or note

    def rate_layers(self, rate: Callable[[LayerName], float], key: str) -> None:
        """Multiply each layer's learning rate by `rate`, which was made from `key`."""
        layers = self.conversion.layers = self.conversion.layers or LayerFilter()
        layers.rates.append(rate)
        layers.rate_sources += self.sources(key)

    def mark(self, fate: Fate, reason: str, *keys: str) -> None:
        self.idle(*keys)
        self.conversion.mark(map(self.name, keys), fate, reason)

    def differs(self, statement: str, *keys: str) -> None:
        """Say what will be trained differently, because of these settings."""
        self.idle(*keys)
        self.conversion.differs(statement, map(self.name, keys))

    def idle(self, *keys: str) -> None:
        """Report these settings as having no effect, unless a later call uses them."""
        self.conversion.mark((name for key in keys for name in self._holders(key)), "idle")

    def leave_all(self, fate: Fate, reason: str = "") -> None:
        self.conversion.mark(self._values, fate, reason)

    def _holders(self, key: str) -> list[str]:
        own = (self.prefix + name for name in (*self._aliases.get(key, ()), key))
        names = [name for name in own if name in self.conversion.given]
        return names + (self._parent._holders(key) if self._parent else [])


def numbered(
    conversion: Conversion,
    name: str,
    tables: Iterable[object],
    parent: Section | None = None,
    file: Path | None = None,
) -> Iterator[Section]:
    """Yield the tables of a list as the sections `name[1]`, `name[2]` and so on."""
    for number, table in enumerate(tables, start=1):
        yield Section(conversion, table, f"{name}[{number}].", parent, file=file)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _flat(table: dict[Any, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = f"{prefix}{key}"
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return flat


def _wrong(file: Path, name: str, value: object, expected: str) -> Refused:
    cause = f"{name} in {file.name} is {value!r:.60}, and should be {expected}."
    return Refused(cause, "Correct it there, and import again.")
