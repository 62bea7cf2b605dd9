from types import SimpleNamespace

import pytest

from impasto_system import retry_after
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT
from impasto_system.retry_after import raise_if_busy, retry_if_busy

NOON = "Wed, 21 Oct 2015 12:00:00 GMT"


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=0, sleep=sleep, monotonic=lambda: clock.now)
    monkeypatch.setattr(retry_after, "time", clock)
    return clock


def moments_of_tries(clock, times, *response, reporter=SILENT):
    def attempt():
        tries.append(clock.now)
        if len(tries) <= times:
            raise_if_busy("host", *response)

    tries = []
    retry_if_busy(attempt, reporter)
    return tries


@pytest.mark.parametrize(
    ("status", "header", "expected"),
    [
        (429, "60", [0, 60, 120, 180]),
        (503, " 90 ", [0, 90, 180, 270]),
        (429, "Wed, 21 Oct 2015 12:02:00 GMT", [0, 120, 240, 360]),
        (429, "Wed Oct 21 12:02:00 2015", [0, 120, 240, 360]),
        *((429, header, [0, 1, 3, 7]) for header in (None, "0", "-5", "nan", "²", "soon", NOON)),
        (503, None, [0]),
        (404, "60", [0]),
    ],
)
def test_how_long_is_waited(clock, status, header, expected):
    assert moments_of_tries(clock, 3, status, header, NOON) == expected


@pytest.mark.parametrize(("header", "most"), [("7200", 0), ("9" * 5000, 0), (None, 1800)])
def test_nobody_is_kept_waiting_for_hours(clock, header, most):
    with pytest.raises(ImpastoError, match=r"host is busy.*Try again in [\d,]+ min"):
        moments_of_tries(clock, 10**6, 429, header, None)
    assert most - 60 <= clock.now <= most


def test_the_wait_is_shown_and_can_be_cancelled(clock):
    def progress(stage, done, total):
        assert (stage, done, total) == ("Waiting 60 s for host, which is busy", int(clock.now), 60)
        if clock.now > 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moments_of_tries(clock, 1, 429, "60", None, reporter=SimpleNamespace(progress=progress))
    assert clock.now < 5.5
