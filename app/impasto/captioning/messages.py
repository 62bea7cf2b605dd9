"""What a job's process is told, and what it answers: one line of JSON at a time."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from impasto.captioning.request import CaptionRequest, MaskRequest
from impasto_system.errors import ImpastoError, Refused
from impasto_system.home import data_folder

Outcome = Literal["finished", "cancelled", "failed"]


class Cancelled(Exception):
    """The job was asked to stop."""


class JobRequest(BaseModel):
    caption: CaptionRequest | None = None
    mask: MaskRequest | None = None
    backend: str
    gpu: int | None = None
    # Why the card is not to be used, going on from "because".
    cpu_because: str | None = None
    # The job stops when this process ends, or this file appears.
    owner: int
    cancel_file: Path


class Message(BaseModel):
    """Each has only the fields that it is about."""

    progress: tuple[str, int, int | None] | None = None
    notice: str | None = None
    provider: str | None = None
    provider_line: str | None = None
    # Pictures, as in `Item.path`.
    written: str | None = None
    skipped: tuple[str, str] | None = None
    kept: int = 0
    outcome: Outcome | None = None
    error: tuple[str, str] | None = None
    refused: bool = False

    @classmethod
    def of_failure(cls, error: Exception) -> Self:
        if not isinstance(error, ImpastoError):
            summary = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
            error = ImpastoError(f"The job failed with {summary}.", f"See {log_file()}.")
        refused = isinstance(error, Refused)
        return cls(outcome="failed", error=(error.cause, error.remedy), refused=refused)


def log_file() -> Path:
    """Whatever else the process prints."""
    return data_folder() / "captioning" / "jobs.log"
