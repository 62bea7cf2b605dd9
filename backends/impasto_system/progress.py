"""How long jobs tell a terminal, a window or a run's events what they are doing."""

from typing import Protocol


class Reporter(Protocol):
    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        """`stage` is a short phrase for people. May raise to cancel the job."""

    def notice(self, message: str) -> None:
        """Something that the user should know, in whole sentences."""


class Silent:
    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        pass

    def notice(self, message: str) -> None:
        pass


SILENT: Reporter = Silent()


class Noted(Silent):
    """Keeps the notices, for a caller that shows them its own way."""

    def __init__(self) -> None:
        self.notices: list[str] = []

    def notice(self, message: str) -> None:
        self.notices.append(message)
