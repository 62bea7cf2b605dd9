"""The settings as a form: its fields, and what has been typed into them so far."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from impasto.settings.data import SEPARATORS, DataFolder
from impasto.settings.fields import as_text, form_fields
from impasto.settings.overrides import (
    BadSetting,
    Overrides,
    as_overrides,
    build_settings,
    merge,
    split_entries,
)
from impasto.settings.presets import defaults_for, purposes
from impasto.settings.schema import ALTERNATIVES

FOLDERS, PURPOSE = "data.folders", "train.purpose"
FOLDER_OPTIONS = tuple(name for name in DataFolder.model_fields if name != "path")
# The defaults of other fields depend on these.
_DECIDING = ("train.method", "train.optimizer")


class FolderForm(BaseModel):
    path: str
    # Those of FOLDER_OPTIONS that were typed.
    options: dict[str, str] = {}

    @classmethod
    def of(cls, folder: DataFolder) -> Self:
        given = folder.model_dump(exclude_defaults=True, exclude={"path"})
        return cls(path=str(folder.path), options={k: as_text(v) for k, v in given.items()})

    def _texts(self) -> dict[str, str]:
        """Return the path, and the options that are not blank."""
        typed = {name: _tidied(name, self.options.get(name, "")) for name in FOLDER_OPTIONS}
        return {"path": self.path} | {name: text for name, text in typed.items() if text}

    def overrides(self) -> Overrides:
        return {name: _as_value(name, text) for name, text in self._texts().items()}

    @property
    def is_regularisation(self) -> bool:
        return self.options.get("regularisation") == "yes"

    def set_options(self, typed: dict[str, str]) -> None:
        """Change these options and keep the others, or raise BadSetting and change nothing."""
        given = {name: kept for name, text in typed.items() if (kept := _tidied(name, text))}
        # The others are not checked: a fault in one must not keep these from being corrected.
        alone = FolderForm(path=self.path, options=given)
        build_settings({"data": {"folders": [alone.overrides()]}})
        self.options = {name: text for name, text in self.options.items() if name not in typed}
        self.options |= given

    def summary(self, without: Collection[str] = ()) -> str:
        """Summarize the options in one line."""
        texts = {name: text for name, text in self._texts().items() if name not in without}
        for name in {"masks", "before", "references"} & texts.keys():
            texts[name] = " and ".join(Path(line).name for line in _lines(texts[name]))
        labels = {name: DataFolder.model_fields[name].title for name in FOLDER_OPTIONS}
        parts = [f"{label}: {texts[name]}" for name, label in labels.items() if name in texts]
        return ", ".join(parts)


class SettingsForm(BaseModel):
    """A run's settings as typed: text, so that a wrong value can be shown beside its error."""

    model_config = ConfigDict(extra="allow")

    purpose: str | None = "character"
    folders: list[FolderForm] = []
    values: dict[str, str] = {}

    @classmethod
    def of(cls, overrides: Overrides) -> Self:
        """Make the form that gives the same settings as `overrides`."""
        train = build_settings(overrides).train
        usual = merge(
            defaults_for(train.method, train.optimizer), purposes()[train.purpose].settings
        )
        settings = build_settings(usual, overrides)
        texts = _flat(as_overrides(settings))
        form = cls(purpose=train.purpose, folders=list(map(FolderForm.of, settings.data.folders)))
        for key in (*_DECIDING, *texts):
            if key in texts and key != FOLDERS:
                form.set(key, texts[key])
        return form

    @property
    def needs_pictures(self) -> bool:
        return self.get("train.method") != "slider"

    def usual(self, key: str) -> str:
        """Return a field's default, given the purpose, the method and the optimizer."""
        if key == "train.optimizer" and self.values.get("train.method") == "full":
            return build_settings({"train": {"method": "full"}}).train.optimizer
        purpose = purposes().get(self.purpose or "")
        usual = purpose.settings if purpose else {}
        if key not in _DECIDING:
            usual = merge(defaults_for(*map(self.get, _DECIDING)), usual)
        return _flat(usual).get(key, form_fields()[key].default)

    def get(self, key: str) -> str:
        if key == PURPOSE and self.purpose and self.purpose in purposes():
            return self.purpose
        return self.values.get(key, self.usual(key))

    def set(self, key: str, text: str) -> None:
        """Change a field. Steps, epochs and other ALTERNATIVES replace each other."""
        if key == PURPOSE:
            self.purpose = text.strip() or self.usual(key)
        elif text.strip() in ("", self.usual(key)):
            self.values.pop(key, None)
        else:
            rivals = {other for pair in ALTERNATIVES if key in pair for other in pair} - {key}
            self.values = {k: typed for k, typed in self.values.items() if k not in rivals}
            self.values[key] = text.strip()

    def add_folder(self, path: Path, regularisation: bool = False) -> None:
        """Add a folder, unless it is inside one of the same kind: folders are read recursively."""
        path = path.absolute()
        alike = [each for each in self.folders if each.is_regularisation == regularisation]
        if not any(path.is_relative_to(folder.path) for folder in alike):
            within = [each for each in alike if Path(each.path).is_relative_to(path)]
            others = [
                each for each in self.folders if each not in within and each.path != str(path)
            ]
            options = {"regularisation": "yes"} if regularisation else {}
            self.folders = [*others, FolderForm(path=str(path), options=options)]

    def overrides(self, without: Collection[str] = ()) -> Overrides:
        """Return what is typed. Without the keys of `problems()`, it is valid."""
        typed = self._overrides_of([key for key in self.values if key not in without])
        if self.folders and FOLDERS not in without:
            typed = merge(typed, self._overrides_of([FOLDERS]))
        is_usual = self.get(PURPOSE) == self.usual(PURPOSE)
        return typed if is_usual else merge({"train": {"purpose": self.purpose}}, typed)

    def problems(self) -> dict[str, BadSetting]:
        """Check every field, as far as that needs neither the model nor the pictures."""
        found: dict[str, BadSetting] = {}
        fine: list[str] = []
        for key in [FOLDERS, *self.values]:
            try:
                build_settings(self._overrides_of([*fine, key]))
                fine.append(key)
            except BadSetting as problem:
                found[key] = problem
        return found

    def _overrides_of(self, keys: list[str]) -> Overrides:
        overrides: Overrides = {}
        # Keys that only another release of Impasto knows are skipped.
        for key in (key for key in keys if key in form_fields()):
            value: Any = self.values.get(key, "")
            if key == FOLDERS:
                value = [folder.overrides() for folder in self.folders]
            elif form_fields()[key].has_lines:
                value = split_entries(key, value)
            table, name = key.split(".")
            overrides.setdefault(table, {})[name] = value
        return overrides


def _as_value(option: str, text: str) -> str | list[str]:
    return _lines(text) if option == "references" else text


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _tidied(option: str, text: str) -> str:
    return text if option in SEPARATORS else text.strip()


def _flat(tables: Overrides) -> dict[str, str]:
    return {f"{t}.{name}": as_text(v) for t, values in tables.items() for name, v in values.items()}
