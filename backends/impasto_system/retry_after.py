"""Waits for as long as a busy server asks, showing the wait, and then tries again."""

import email.utils
import itertools
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

T = TypeVar("T")

_MOST_SECONDS_IN_ALL = 30 * 60
_LONGEST_BACKOFF_SECONDS = 60
_SECONDS_BETWEEN_REPORTS = 0.25


class ServerBusy(Exception):
    def __init__(self, host: str, seconds: float) -> None:
        super().__init__(f"{host} is busy")
        self.host = host
        self.seconds = seconds


def raise_if_busy(host: str, status: int, retry_after: str | None, date: str | None) -> None:
    """Raise `ServerBusy` for HTTP 429, or for 503 with a Retry-After header."""
    seconds = _seconds_in(retry_after or "", date or "")
    if status == 429 or (status == 503 and seconds is not None):
        raise ServerBusy(host, seconds or 0)


def retry_if_busy(attempt: Callable[[], T], reporter: Reporter) -> T:
    """Repeat `attempt` until it does not raise `ServerBusy`. The reporter may cancel a wait."""
    waited, backoffs = 0, (min(2**n, _LONGEST_BACKOFF_SECONDS) for n in itertools.count())
    while True:
        try:
            return attempt()
        except ServerBusy as busy:
            # The backoff is for a server that names no time, or too short a one again and again.
            host, seconds = busy.host, math.ceil(max(busy.seconds, next(backoffs)))
        waited += seconds
        if waited > _MOST_SECONDS_IN_ALL:
            raise ImpastoError(
                f"{host} is busy, or limits how much one address may download.",
                f"Try again in {math.ceil(seconds / 60):,} min or later. "
                "What has been downloaded is kept.",
            )
        _wait(f"Waiting {seconds} s for {host}, which is busy", seconds, reporter)


def _wait(stage: str, seconds: int, reporter: Reporter) -> None:
    began = time.monotonic()
    while (passed := time.monotonic() - began) < seconds:
        reporter.progress(stage, int(passed), seconds)
        time.sleep(min(_SECONDS_BETWEEN_REPORTS, seconds - passed))


def _seconds_in(retry_after: str, date: str) -> float | None:
    """Parse a Retry-After header: a number of seconds, or a date by the server's clock."""
    if (text := retry_after.strip()).isascii() and text.isdigit():
        return min(float(text), 10**9)
    if (then := _moment(text)) is None:
        return None
    return max(0, (then - (_moment(date) or datetime.now(UTC))).total_seconds())


def _moment(text: str) -> datetime | None:
    try:
        moment = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
