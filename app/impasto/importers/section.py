"""One table of another trainer's file, read so that no setting goes unaccounted for."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from impasto.importers.conversion import Choice, Conversion
from impasto.importers.files import find, tidy_path
from impasto.importers.report import Fate
from impasto.settings.values import Number, Whole
from impasto_system.errors import Refused

_KINDS = {"a number": Number, "a whole number": Whole, "true or false": bool}
# A seed may come near it. Products of a few such numbers are still finite.
_LARGEST = 2**64


class Section:
    """Inner tables are reached with dots. What it lacks comes from `parent`.

    `aliases` gives, for a key that is asked for, other names that it may have here, which win.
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
        self.conversion, self._prefix, self._parent = conversion, prefix, parent
        self._aliases = aliases or {}
        self._values = _flat(table)
        conversion.given |= {prefix + key: value for key, value in self._values.items()}
        conversion.homes |= {prefix + key: file for key in self._values if file}

    def has(self, key: str) -> bool:
        """Even if it is blank."""
        return bool(self._holders(key))

    def name(self, key: str) -> str:
        """Of the setting that decides `key`."""
        names = self._holders(key)
        filled = [name for name in names if not _is_blank(self.conversion.given[name])]
        absent = self._parent.name(key) if self._parent else self._prefix + key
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
        """Keeps its spaces. An empty one overrides the parent's, and stands for `default`."""
        text = self.text(key, default)
        values = (self.conversion.given[name] for name in self._holders(key))
        innermost = next((value for value in values if value is not None), None)
        return (innermost or default) if isinstance(innermost, str) else text

    def number(self, key: str, default: float = 0) -> float:
        return float(self.as_kind(key, self.get(key, default), "a number"))

    def whole(self, key: str, default: int = 0) -> int:
        return int(self.as_kind(key, self.get(key, default), "a whole number"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.as_kind(key, self.get(key, default), "true or false"))

    def as_kind(self, key: str, value: Any, kind: str) -> Any:
        try:
            read = _adapter(kind).validate_python(value)
        except ValidationError:
            raise self.wrong(key, kind, value) from None
        if not abs(read) < _LARGEST:
            raise self.wrong(key, f"{kind} of ordinary size", value)
        return read

    def pattern(self, key: str, written: str) -> re.Pattern[str]:
        try:
            return re.compile(written)
        except (re.error, OverflowError, RecursionError):
            raise self.wrong(key, "a regular expression", written) from None

    def wrong(self, key: str, kind: str, value: Any = None) -> Refused:
        name = self.name(key)
        file = self.conversion.homes.get(name, self.conversion.file)
        return _wrong(file, name, self.get(key) if value is None else value, kind)

    def take(self, key: str) -> list[Any]:
        """A list whose entries the caller accounts for, each as a section of its own."""
        if not isinstance(value := self.get(key, []), list):
            raise self.wrong(key, "a list", value)
        if value:
            del self.conversion.given[self.name(key)]
        return value

    def path(self, key: str, default: str = "") -> str:
        """Where it is on this machine; else as written, and flagged."""
        written = self.text(key, default)
        if found := written and find(written, self.conversion.file):
            return str(found)
        if written:
            self.mark("attention", "Not found on this machine. Correct the path.", key)
        return tidy_path(written)

    def companion(self, key: str, default: str = "", is_data: bool = True) -> Path | None:
        """A file of further settings, which may have been copied here along with the config."""
        written, config = self.text(key, default), self.conversion.file
        beside = config.absolute().parent / Path(tidy_path(written)).name
        for path in (find(written, config), find(str(beside), config)) if written else ():
            if path and path.is_file():
                self.mark("carried", "That file was read too.", key)
                self.conversion.companions.append(path)
                return path
        if written:
            cause = f"{beside.name} was not found, so what it holds is missing."
            reason = f"{cause} Put it beside the config, and import again."
            self.mark("attention", reason, key)
            if is_data:
                self.differs(reason)
        return None

    def choice(self, value: Any, *keys: str, note: str = "") -> Choice:
        self.idle(*keys)
        names = [self.name(key) for key in keys]
        given = [name for name in names if not _is_blank(self.conversion.given.get(name))]
        return Choice(value, given or names[:1], note)

    def put(self, ours: str, value: Any, *keys: str, note: str = "") -> None:
        self.conversion.choose(ours, self.choice(value, *keys, note=note))

    def carry(self, key: str, ours: str, default: bool | int | float | str) -> None:
        """Read as the type of its `default`. Where both are zero or off, nothing is put."""
        read: dict[type, Any] = {bool: self.flag, int: self.whole, float: self.number}
        value = read.get(type(default), self.text)(key, default)
        if value or (default and not _is_blank(value)):
            self.put(ours, value, key)
        self.idle(key)

    def mark(self, fate: Fate, reason: str, *keys: str) -> None:
        self.idle(*keys)
        self.conversion.mark(map(self.name, keys), fate, reason)

    def differs(self, statement: str, *keys: str) -> None:
        """Says what will be trained differently, because of these settings."""
        self.idle(*keys)
        self.conversion.differs(statement, map(self.name, keys))

    def idle(self, *keys: str) -> None:
        """Of no effect here, unless something is made of them after all."""
        self.conversion.mark((name for key in keys for name in self._holders(key)), "idle")

    def leave_all(self, fate: Fate, reason: str = "") -> None:
        self.conversion.mark((self._prefix + key for key in self._values), fate, reason)

    def _holders(self, key: str) -> list[str]:
        own = (self._prefix + name for name in (*self._aliases.get(key, ()), key))
        names = [name for name in own if name in self.conversion.given]
        return names + (self._parent._holders(key) if self._parent else [])


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _flat(table: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = f"{prefix}{key}"
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return flat


@functools.cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[kind])


def _wrong(file: Path, name: str, value: object, kind: str) -> Refused:
    cause = f"{name} in {file.name} is {value!r:.60}, and should be {kind}."
    return Refused(cause, "Correct it there, and import again.")
