"""What a run was: its model, pictures and settings, in the same words for window and terminal."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from impasto.models.specs import family_spec
from impasto.runs.change_log import Change, read_changes
from impasto.runs.checkpoints import Checkpoint, last_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.notes import read_notes
from impasto.runs.starting.provenance import Picture, read_pictures
from impasto.settings.data import DataFolder
from impasto.settings.fields import as_text, offered_fields
from impasto.settings.resolved import ResolvedSettings
from impasto.settings.schema import Settings
from impasto_system.errors import ImpastoError
from impasto_system.text import counted

T = TypeVar("T")

_METHODS = {
    "lora": "LoRA",
    "dora": "DoRA",
    "loha": "LoHa",
    "lokr": "LoKr",
    "slider": "Slider LoRA",
    "embedding": "Embedding",
    "full": "Full fine-tune",
}


@dataclass(frozen=True)
class UsedPicture:
    record: Picture
    # None if it is no longer where the run found it.
    file: Path | None


@dataclass(frozen=True, kw_only=True)
class Description:
    # The few things that tell one run from another, by their titles.
    facts: dict[str, str]
    # Every setting that the run stored, by key.
    settings: dict[str, str]
    # None for a run of Impasto 0.1.0, which kept no list.
    pictures: list[UsedPicture] | None
    notes: str
    changes: list[Change]
    # The files that could not be read. They hide nothing else.
    problems: list[ImpastoError]


def describe(run: RunFolder) -> Description:
    """Read all that a run has recorded of itself. It needs neither its model nor its pictures."""
    problems: list[ImpastoError] = []

    def attempt(read: Callable[[RunFolder], T]) -> T | None:
        try:
            return read(run)
        except ImpastoError as error:
            problems.append(error)
            return None

    settings, stored, pictures = run.settings(), run.stored(), attempt(read_pictures)
    own_keys = {f"{table}.{name}" for table, values in stored.items() for name in values}
    return Description(
        facts=_facts(settings, pictures, attempt(last_checkpoint)),
        settings={key: text for key, text in setting_texts(settings).items() if key in own_keys},
        pictures=None if pictures is None else [_located(each, settings) for each in pictures],
        notes=attempt(read_notes) or "",
        changes=attempt(read_changes) or [],
        problems=problems,
    )


def setting_texts(settings: Settings) -> dict[str, str]:
    """Return every setting as it would be typed, by key."""
    texts = {f"{table}.{name}": _value_text(v) for table, values in settings for name, v in values}
    texts["data.folders"] = "\n".join(map(_folder_text, settings.data.folders))
    return {key: texts[key] for key in offered_fields()}


def _value_text(value: object) -> str:
    return as_text(value).removesuffix(".0") if isinstance(value, float) else as_text(value)


def title_of(key: str) -> str:
    """Return a setting's label, or for any other row of a table its key as a title."""
    return field.label if (field := offered_fields().get(key)) else key.capitalize()


def one_line(text: str) -> str:
    """Show a setting's text, which has a line for each entry of a list."""
    return " | ".join(text.splitlines()) or "none"


def change_sentence(change: Change) -> str:
    values = f"from {one_line(change.before)} to {one_line(change.after)}"
    return f"After step {change.step:,}: {title_of(change.key)} {values}"


def recipe(settings: ResolvedSettings) -> str:
    """Name the two settings that most often tell variants apart."""
    method = settings.train.method
    size = method if method in ("embedding", "full") else f"rank {settings.adapter.rank}"
    return f"{size} · LR {settings.train.learning_rate:g}"


def _facts(
    settings: ResolvedSettings, pictures: list[Picture] | None, last: Checkpoint | None
) -> dict[str, str]:
    train, adapter, data = settings.train, settings.adapter, settings.data
    # PureWindowsPath accepts both separators, and the run may come from another OS.
    model = PureWindowsPath(settings.model.source).name
    with contextlib.suppress(ImpastoError, KeyError):
        model += f" ({family_spec(last.metadata.family).title})" if last else ""
    kind = _METHODS[train.method]
    if train.method not in ("embedding", "full"):
        kind += f", rank {adapter.rank}, alpha {adapter.alpha:g}"
    triggers = dict.fromkeys(filter(None, [data.trigger, *(each.trigger for each in data.folders)]))
    facts = {
        "Model": model,
        "Kind": kind,
        "Less": settings.slider.less,
        "More": settings.slider.more,
        "Trigger word": ", ".join(triggers),
        "Trained on": _count(pictures, last) if data.folders else "The base model's own pictures",
        "Folders": "\n".join(map(_folder_text, data.folders)),
        "Resolution": f"{data.resolution} px" + (f", {data.frames} frames" if data.frames else ""),
        "Length": f"{counted(train.steps, 'step')}, batch size {train.batch_size}",
        "Learning rate": f"{train.learning_rate:g}, {train.schedule}, {train.optimizer}",
    }
    return {title: text for title, text in facts.items() if text}


def _count(pictures: list[Picture] | None, last: Checkpoint | None) -> str:
    if pictures is None:
        return counted(last.metadata.pictures, "picture") if last else ""
    others = {
        "held out": sum(each.held_out for each in pictures),
        "for regularisation": sum(each.regularisation for each in pictures),
    }
    own = counted(len(pictures) - sum(others.values()), "picture")
    return ", ".join([own, *(f"{count:,} more {role}" for role, count in others.items() if count)])


def _folder_text(folder: DataFolder) -> str:
    options = folder.model_dump(exclude_defaults=True, exclude={"path"})
    listed = ", ".join(f"{name.replace('_', ' ')} {as_text(v)}" for name, v in options.items())
    return f"{folder.path} ({listed})" if listed else str(folder.path)


def _located(picture: Picture, settings: Settings) -> UsedPicture:
    folders = dict(enumerate(settings.data.folders))
    file = folders[picture.folder].path / picture.path if picture.folder in folders else None
    return UsedPicture(picture, file if file and os.path.isfile(file) else None)  # noqa: PTH113
