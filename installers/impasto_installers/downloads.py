"""Fetches a third party's zip file, such as ZLUDA. The caller has the user's consent."""

import hashlib
import http.client
import ssl
import tempfile
import urllib.request
import zipfile
import zlib
from pathlib import Path

from impasto_backends.base import Download
from impasto_common.errors import ImpastoError
from impasto_common.files import WriteFailed
from impasto_common.progress import Reporter
from impasto_installers.mirrors import Mirrors

_TIMEOUT_S = 30
_LARGEST_BYTES = 2 * 2**30
_BY_HAND = "Or download and unpack it yourself, and run `impasto setup --zluda FOLDER`."


def fetch(download: Download, mirrors: Mirrors, reporter: Reporter) -> None:
    parent = download.folder.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as aside:
            archive, unpacked = Path(aside, "download.zip"), Path(aside, "unpacked")
            _save(download, archive, mirrors, reporter)
            _check_hash(download, archive)
            _unpack(download, archive, unpacked)
            download.install(unpacked, download.folder)
    except OSError as error:
        raise WriteFailed(download.folder, error) from error


def _save(download: Download, archive: Path, mirrors: Mirrors, reporter: Reporter) -> None:
    stage = f"Downloading {download.name}"
    reporter.progress(stage)
    try:
        with _opener(mirrors).open(download.url, timeout=_TIMEOUT_S) as response:
            if download.url.startswith("https:") and not response.url.startswith("https:"):
                raise ValueError("it was redirected to an address without encryption")
            size = int(response.headers.get("Content-Length", 0)) or None
            with archive.open("wb") as file:
                while chunk := response.read(2**16):
                    file.write(chunk)
                    if file.tell() > _LARGEST_BYTES:
                        raise ValueError("it is far larger than expected")
                    reporter.progress(stage, file.tell(), size)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ImpastoError(
            f"Could not download {download.url}: {getattr(error, 'reason', error)}.",
            f"Check the connection, your proxy settings and the free space. {_BY_HAND}",
        ) from error


def _opener(mirrors: Mirrors) -> urllib.request.OpenerDirector:
    """With pip's proxy and certificate, where the environment names none."""
    proxies = urllib.request.getproxies()
    for scheme in ("http", "https"):
        if proxy := mirrors.variables.get(f"{scheme.upper()}_PROXY"):
            proxies[scheme] = proxy
    context = ssl.create_default_context()
    if certificate := mirrors.variables.get("SSL_CERT_FILE"):
        context.load_verify_locations(certificate)
    return urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context)
    )


def _check_hash(download: Download, archive: Path) -> None:
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if download.sha256 and found != download.sha256.lower():
        raise ImpastoError(
            f"{download.url} has the SHA-256 {found}, not {download.sha256}.",
            "It was not installed. Try again; if it happens again, the file has been replaced.",
        )


def _unpack(download: Download, archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as zipped:
            if sum(member.file_size for member in zipped.infolist()) > _LARGEST_BYTES:
                raise zipfile.BadZipFile("it is far larger than expected")
            # This drops `..` and drive letters from names, and makes no links.
            zipped.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ImpastoError(
            f"The download of {download.name} is damaged: {error}.", f"Try again. {_BY_HAND}"
        ) from error
