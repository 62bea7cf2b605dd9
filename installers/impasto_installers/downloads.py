"""Fetches files over TLS and checks them. For ZLUDA, the caller has the user's consent."""

import hashlib
import http.client
import ssl
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import truststore

from impasto_backends.base import Download
from impasto_installers import archives
from impasto_installers.mirrors import Mirrors
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed, replacing
from impasto_system.progress import Reporter
from impasto_system.retry_after import raise_if_busy, retry_if_busy

_TIMEOUT_S = 30
_LARGEST_BYTES = 8 * 2**30
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_BY_HAND = "Or download and unpack it yourself, and run `impasto setup --zluda FOLDER`."


def file_name(url: str) -> str:
    """Never a path, whatever the address has escaped."""
    return unquote(urlsplit(url).path).replace("\\", "/").replace(":", "/").rpartition("/")[2]


def fetch(download: Download, mirrors: Mirrors, reporter: Reporter) -> None:
    def get(scratch: Path) -> Path:
        archive, stage = scratch / "download.zip", f"Downloading {download.name}"
        try:
            save(download.url, download.sha256, archive, mirrors, reporter, stage)
        except ImpastoError as error:
            raise ImpastoError(error.cause, f"{error.remedy} {_BY_HAND}") from error
        return archive

    _install(download, get)


def take_from(folder: Path, download: Download) -> None:
    """From a folder of wheels, which holds it under the name that it is published with."""
    archive = folder / file_name(download.url)
    if not archive.is_file():
        raise Refused(
            f"{folder} lacks {archive.name}.",
            f"Download it from {download.url} and put it there.",
        )
    _require_hash(archive, sha256_of(archive), download.sha256)
    _install(download, lambda _: archive)


def save(
    url: str, sha256: str | None, target: Path, mirrors: Mirrors, reporter: Reporter, stage: str
) -> None:
    """`target` appears only if all is well."""

    def attempt() -> None:
        reporter.progress(stage)
        digest = hashlib.sha256()
        with replacing(target) as file:
            for chunk, size in _chunks(url, mirrors):
                file.write(chunk)
                digest.update(chunk)
                reporter.progress(stage, file.tell(), size)
            _require_hash(url, digest.hexdigest(), sha256)

    retry_if_busy(attempt, reporter)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _chunks(url: str, mirrors: Mirrors) -> Iterator[tuple[bytes, int | None]]:
    try:
        with _opener(mirrors).open(url, timeout=_TIMEOUT_S) as response:
            size, received = int(response.headers.get("Content-Length", 0)) or None, 0
            while chunk := response.read(2**18):
                received += len(chunk)
                if received > _LARGEST_BYTES:
                    raise ValueError("it is far larger than expected")
                yield chunk, size
            if size and received < size:
                raise ValueError("the connection ended early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            host, headers = urlsplit(error.url).hostname or url, error.headers
            raise_if_busy(host, error.code, headers["Retry-After"], headers["Date"])
        raise ImpastoError(
            f"Could not download {url}: {getattr(error, 'reason', error)}.",
            "Check the address, the connection and your proxy settings.",
        ) from error


class _EncryptedOnly(urllib.request.BaseHandler):
    """Sees each request before it is sent, those that follow a redirection too."""

    def __init__(self) -> None:
        self._was_encrypted = False

    def https_request(self, request: urllib.request.Request) -> urllib.request.Request:
        self._was_encrypted = True
        return request

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if self._was_encrypted:
            raise ValueError("it was redirected to an address without encryption")
        if urlsplit(request.full_url).hostname not in _THIS_MACHINE:
            raise ValueError("the address has no encryption, and must begin with https://")
        return request

    ftp_request = http_request


def _opener(mirrors: Mirrors) -> urllib.request.OpenerDirector:
    """With pip's proxy and certificate, where the environment names none."""
    proxies = urllib.request.getproxies()
    for scheme in ("http", "https"):
        if proxy := mirrors.variables.get(f"{scheme.upper()}_PROXY"):
            proxies[scheme] = proxy
    # Windows fetches a root certificate when it is first needed, but only for its own verifier.
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_default_verify_paths()  # SSL_CERT_FILE, among them.
    if certificate := mirrors.variables.get("SSL_CERT_FILE"):
        context.load_verify_locations(certificate)
    return urllib.request.build_opener(
        _EncryptedOnly(),
        urllib.request.ProxyHandler(proxies),
        urllib.request.HTTPSHandler(context=context),
    )


def _require_hash(source: object, found: str, wanted: str | None) -> None:
    if wanted and found != wanted.lower():
        raise ImpastoError(
            f"{source} has the SHA-256 {found}, not {wanted}.",
            "It was not used. Try again; if it happens again, the file has been replaced.",
        )


def _install(download: Download, get_archive: Callable[[Path], Path]) -> None:
    parent = download.folder.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as scratch:
            unpacked = Path(scratch, "unpacked")
            archives.unpack(get_archive(Path(scratch)), unpacked)
            download.install(unpacked, download.folder)
    except archives.BadArchive as error:
        raise ImpastoError(
            f"The download of {download.name} is damaged: {error}.", f"Try again. {_BY_HAND}"
        ) from error
    except OSError as error:
        raise WriteFailed(download.folder, error) from error
