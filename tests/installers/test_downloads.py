import hashlib
import http.server
import shutil
import ssl
import subprocess
import threading
import time
import zipfile

import pytest

from impasto_backends.host import Host
from impasto_backends.tables import load_tables
from impasto_installers import downloads
from impasto_installers.installation import propose
from impasto_installers.mirrors import Mirrors
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT
from tests.support.setup_machines import amd_on_windows, set_up, torch_of, write_zluda


@pytest.fixture
def amd(site, tmp_path):
    return amd_on_windows(tmp_path)


def test_nothing_is_fetched_without_consent(amd, site):
    with pytest.raises(Refused, match=r"github.com.*MIT.*--backend zluda --yes"):
        set_up(amd, "zluda")
    assert site.requests == []


def test_with_consent_it_is_fetched_once(amd, site, home):
    assert torch_of(set_up(amd, "zluda", consent=True)) == "2.7.1+cu118"
    [folder] = (home / "zluda").iterdir()
    assert (folder / "cublas64_11.dll").read_text() == "cublas.dll"
    assert propose(amd, "zluda")[0].download_mib == 0
    set_up(amd, "zluda")
    assert site.requests.count("/zluda.zip") == 1


def test_own_copy_needs_no_download(amd, site, tmp_path):
    with pytest.raises(Refused, match="not a ZLUDA release"):
        set_up(amd, "zluda", own_copy=tmp_path / "mine")
    zipfile.ZipFile(site.folder / "zluda.zip").extractall(tmp_path / "mine")
    set_up(amd, "zluda", own_copy=tmp_path / "mine")
    assert not propose(amd, "zluda")[0].needs_consent
    assert "/zluda.zip" not in site.requests


@pytest.mark.parametrize(("content", "message"), [(None, "Could not download"), (b"PK", "damaged")])
def test_bad_download_leaves_nothing(amd, site, home, content, message):
    (site.folder / "zluda.zip").unlink()
    if content:
        (site.folder / "zluda.zip").write_bytes(content)
    with pytest.raises(ImpastoError, match=f"{message}.*--zluda FOLDER"):
        set_up(amd, "zluda", consent=True)
    assert list((home / "zluda").iterdir()) == []


def test_pinned_hash_is_checked(amd, site, home):
    with (home / "hardware.toml").open("a") as table:
        right = hashlib.sha256((site.folder / "zluda.zip").read_bytes()).hexdigest()
        table.write(f'sha256 = "{right}"\n')
    write_zluda(site.folder / "zluda.zip", "another.dll")
    with pytest.raises(ImpastoError, match=f"not {right}"):
        set_up(amd, "zluda", consent=True)


def test_archive_cannot_write_outside_its_folder(amd, site, home):
    write_zluda(site.folder / "zluda.zip", "../../../../escaped")
    set_up(amd, "zluda", consent=True)
    assert list(home.rglob("escaped")) == []


def test_every_address_that_ships_has_tls():
    tables = load_tables(Host())
    indexes = [wheel.index for wheel in tables.wheels.values() if wheel.index]
    addresses = [*indexes, *(build.url for build in tables.zluda.builds.values())]
    assert {address.partition(":")[0] for address in addresses} == {"https"}


def test_address_without_tls_is_refused_before_anything_is_sent(site, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_THIS_MACHINE", ())
    with pytest.raises(ImpastoError, match="must begin with https"):
        downloads.save(f"{site.url}/zluda.zip", None, tmp_path / "f", trusting(), SILENT, "")
    assert site.requests == []


def trusting(certificate=None):
    return Mirrors({"SSL_CERT_FILE": str(certificate)} if certificate else {}, (), False)


@pytest.fixture
def secure(site, tmp_path):
    """A server with a certificate of its own making. It redirects /plain to the plain site."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if self.path == "/plain" else 200)
            self.send_header("Location", f"{site.url}/zluda.zip")
            self.send_header("Content-Length", "9" if self.path == "/short" else "4")
            self.end_headers()
            self.wfile.write(b"data")

    if not shutil.which("openssl"):
        pytest.skip("Needs openssl.")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "-x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_tls_is_verified_and_kept_through_a_redirection(secure, site, tmp_path):
    (url, certificate), target = secure, tmp_path / "saved"
    for path, trusted, cause in [
        ("file", None, "certificate verify failed|not trusted"),
        ("plain", certificate, "redirected to an address without encryption"),
        ("short", certificate, "ended early"),
    ]:
        with pytest.raises(ImpastoError, match=cause):
            downloads.save(f"{url}/{path}", None, target, trusting(trusted), SILENT, "")
        assert not target.exists()
    assert site.requests == []
    downloads.save(f"{url}/file", None, target, trusting(certificate), SILENT, "")
    assert target.read_bytes() == b"data"


def test_a_busy_server_is_waited_for(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tries.append(time.monotonic())
            self.send_response(429 if len(tries) == 1 else 200)
            self.send_header("Retry-After", "2")
            self.end_headers()
            self.wfile.write(b"later" if len(tries) == 1 else b"data")

    tries, target = [], tmp_path / "saved"
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/file"
        downloads.save(url, hashlib.sha256(b"data").hexdigest(), target, trusting(), SILENT, "")
        server.shutdown()
    assert target.read_bytes() == b"data"
    assert tries[1] - tries[0] >= 2


@pytest.mark.parametrize("escaped", ["..%2F..%2Fa.whl", "..%5Ca.whl", "C%3Aa.whl", "a.whl#x"])
def test_address_names_no_path(escaped):
    assert downloads.file_name(f"https://127.0.0.1/{escaped}") == "a.whl"
