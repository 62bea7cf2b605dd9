"""The `Reporter` protocol, by which long jobs report to a terminal, the window or an event log."""

import time
from typing import Protocol


class Cancelled(BaseException):
    """The job was cancelled. As a BaseException, it passes a library's `except Exception`."""


class Reporter(Protocol):
    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        """Report the progress of `stage`, a short phrase for the user. May raise to cancel."""

    def notice(self, message: str) -> None:
        """Tell the user something, in whole sentences."""


class Silent:
    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        pass

    def notice(self, message: str) -> None:
        pass


SILENT: Reporter = Silent()


class Noted(Silent):
    """A reporter that keeps the notices, for a caller that shows them its own way."""

    def __init__(self) -> None:
        self.notices: list[str] = []

    def notice(self, message: str) -> None:
        self.notices.append(message)


class Throttle:
    """Thins out progress reports to a few a second, but lets a stage's start and end through."""

    def __init__(self, interval_s: float = 0.25) -> None:
        self._interval_s = interval_s
        self._stage, self._done, self._time = "", 0, 0.0

    def is_due(self, stage: str, done: int, total: int | None) -> bool:
        now = time.monotonic()
        is_start = stage != self._stage or done < self._done
        has_moved_on = done != self._done and now - self._time > self._interval_s
        if is_due := is_start or has_moved_on or done == total:
            self._stage, self._done, self._time = stage, done, now
        return is_due
