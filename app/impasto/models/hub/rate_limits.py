"""Takes over the waiting when Hugging Face limits a client's rate.

huggingface_hub sleeps inside some of its calls, where nobody sees it or can cancel it, and others
do not wait at all. A hook on its client hears of a busy server before either.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import huggingface_hub

from impasto_system.progress import Reporter
from impasto_system.retry_after import raise_if_busy, retry_if_busy

T = TypeVar("T")

# The client is shared with other threads and libraries, which keep its own behaviour.
_is_ours = ContextVar("is_ours", default=False)


def ask_hub(call: Callable[[], T], reporter: Reporter) -> T:
    """Make a call to huggingface_hub, again after each wait that the server asks for."""

    def attempt() -> T:
        # The library makes a new client after a failed connection.
        hooks = huggingface_hub.get_session().event_hooks["response"]
        if _notice_busy not in hooks:
            hooks.append(_notice_busy)
        return call()

    before = _is_ours.set(True)
    try:
        return retry_if_busy(attempt, reporter)
    finally:
        _is_ours.reset(before)


def _notice_busy(response: Any) -> None:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if not _is_ours.get():
        return
    headers = response.headers
    retry_after = headers.get("Retry-After")
    # The hub's own limiter names the time in a header of its own.
    if response.status_code == 429 and not retry_after:
        limit = parse_ratelimit_headers(headers)
        retry_after = str(limit.reset_in_seconds) if limit and not limit.remaining else None
    raise_if_busy(response.url.host, response.status_code, retry_after, headers.get("Date"))
