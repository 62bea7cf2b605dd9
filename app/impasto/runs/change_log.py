"""The record of the settings that were changed in the course of a run."""

from collections.abc import Sequence

from pydantic import BaseModel

from impasto.runs.folder import RunFolder
from impasto_system.store import Store


class Change(BaseModel):
    # The last step with the old value.
    step: int
    key: str
    # Both as they would be typed.
    before: str
    after: str


def read_changes(run: RunFolder) -> list[Change]:
    """Return the changes, oldest first."""
    return Store(run.changes).read_or_refuse(lambda it: [Change(**c) for c in it["changes"]]) or []


def record_changes(run: RunFolder, changes: Sequence[Change]) -> None:
    entries = [change.model_dump() for change in (*read_changes(run), *changes)]
    Store(run.changes).write({"changes": entries})
