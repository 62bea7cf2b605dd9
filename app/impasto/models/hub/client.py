"""Downloads files from Hugging Face into its cache, and explains why that failed.

This module is slow to import, and local models do not need it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from impasto.models.hub import resumable
from impasto.models.hub.storage import models_folder, pinned_revisions, require_connected
from impasto.models.hub.token import TOKENS_PAGE, token_for_downloads
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import free_bytes
from impasto_system.progress import Reporter
from impasto_system.retry_after import raise_if_busy, retry_if_busy

T = TypeVar("T")
# Given the names of a repository's files, returns those that are wanted, in the order to fetch.
FileChooser = Callable[[Collection[str]], Sequence[str]]

STAGE = "Downloading the model"
_GIVE_TOKEN = "give it to Impasto, on its System page or in the HF_TOKEN variable"
# Other threads and libraries share the HTTP client, so our hook must skip their requests.
_is_our_request = ContextVar("is_our_request", default=False)


def download(
    hub_id: str,
    choose: FileChooser,
    reporter: Reporter,
    stage: str = STAGE,
    revision: str | None = None,
) -> None:
    """Download the chosen files, going on from wherever an earlier attempt stopped."""

    def list_sizes() -> dict[str, int]:
        tree = huggingface_hub.list_repo_tree(
            hub_id, recursive=True, revision=revision, token=token_for_downloads()
        )
        return {each.path: each.size for each in tree if isinstance(each, huggingface_hub.RepoFile)}

    def report(of_this_file: int) -> None:
        reporter.progress(stage, done + of_this_file, sum(wanted.values()))

    reporter.progress(stage)
    sizes = ask_hub(list_sizes, reporter)
    done, wanted = 0, {name: sizes[name] for name in choose(sizes)}
    _check_space(hub_id, wanted, revision)
    for name, size in wanted.items():
        ask_hub(functools.partial(resumable.download, hub_id, name, report, revision), reporter)
        report(size)
        done += size


def download_first(hub_id: str, usual: str, other: str) -> Path:
    """Download a small file by its `usual` name, or by `other` if the repository lacks that."""
    try:
        return resumable.download_whole(hub_id, usual)
    except (errors.RemoteEntryNotFoundError, errors.LocalEntryNotFoundError):
        # A mirror's plain 404 arrives as LocalEntryNotFoundError.
        return resumable.download_whole(hub_id, other)


def ask_hub(call: Callable[[], T], reporter: Reporter) -> T:
    """Call huggingface_hub, and retry after each wait that the server asks for.

    The library sleeps inside some calls, where nobody sees it or can cancel it, and in others does
    not wait at all. A response hook on its client catches a busy server first.
    """

    def attempt() -> T:
        # The library makes a new client after a failed connection.
        hooks = huggingface_hub.get_session().event_hooks["response"]
        if _notice_busy not in hooks:
            hooks.append(_notice_busy)
        return call()

    before = _is_our_request.set(True)
    try:
        return retry_if_busy(attempt, reporter)
    finally:
        _is_our_request.reset(before)


@contextlib.contextmanager
def explaining_failures(hub_id: str, kind: str, instead: str) -> Iterator[None]:
    """Reword the hub's errors. `kind` is what was expected, and `instead` a way to work offline."""
    require_connected()
    try:
        yield
    except ImpastoError:
        raise
    except errors.GatedRepoError as error:
        raise Refused(
            f"{hub_id} is gated: its publisher asks you to accept a licence first.",
            f"Accept it at https://huggingface.co/{hub_id}, make a read token at {TOKENS_PAGE}, "
            f"and {_GIVE_TOKEN}.",
        ) from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise Refused(
            f"{hub_id} is neither a folder here nor {kind} on Hugging Face.",
            f"Check the spelling. A private model needs your token: {_GIVE_TOKEN}.",
        ) from error
    except Exception as error:  # The hub's transports share no base class.
        raise _transport_failure(hub_id, error, instead) from error


def _transport_failure(hub_id: str, error: Exception, instead: str) -> ImpastoError:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    if any(getattr(response, "status_code", None) in (401, 403) for response in responses):
        # As with a token that has expired, or that may not read gated models.
        advice = (
            f"If it is gated, accept its licence at https://huggingface.co/{hub_id}. "
            f"Then make a read token at {TOKENS_PAGE}, and {_GIVE_TOKEN}. "
            "If it is not, a proxy or mirror may block it."
        )
        if hub_id in pinned_revisions():  # None of these is gated.
            advice = "A proxy or mirror may block it, or your read token has expired."
        return Refused(f"Access to {hub_id} was refused.", f"{advice} {instead}")
    reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    advice = "Check the name and your connection, then try again: it goes on where it stopped."
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        reason = "the server's certificate is not trusted"
        advice = (
            "Check this computer's date. Behind a proxy that inspects traffic, put its "
            "certificate's file in the SSL_CERT_FILE variable."
        )
    return ImpastoError(f"Could not download {hub_id}: {reason}.", f"{advice} {instead}")


def _notice_busy(response: Any) -> None:
    if not _is_our_request.get():
        return
    headers = response.headers
    retry_after = headers.get("Retry-After")
    # The hub's rate limiter gives the wait in a header of its own.
    if response.status_code == 429 and not retry_after:
        limit = parse_ratelimit_headers(headers)
        retry_after = str(limit.reset_in_seconds) if limit and not limit.remaining else None
    raise_if_busy(response.url.host, response.status_code, retry_after, headers.get("Date"))


def _check_space(hub_id: str, sizes: dict[str, int], revision: str | None) -> None:
    cache = models_folder()
    cached = functools.partial(
        huggingface_hub.try_to_load_from_cache, hub_id, cache_dir=cache, revision=revision
    )
    missing = [size for name, size in sizes.items() if not isinstance(cached(name), str)]
    # Without symbolic links, each file is copied into place.
    copy = max(missing, default=0) if sys.platform == "win32" else 0
    needed = sum(missing) + copy - resumable.partial_bytes(hub_id)
    free = free_bytes(cache)
    if needed > free:
        raise Refused(
            f"The model needs {needed / 2**30:.1f} GiB, and {cache} has {free / 2**30:.1f} free.",
            "Free some space, or move the models folder to another drive.",
        )
