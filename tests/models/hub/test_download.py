"""Downloads, against a stand-in for Hugging Face on this machine."""

import re
import shutil
import ssl
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from impasto.models.hub import token
from impasto_system.errors import Refused
from tests.support.hub import COMMIT, FETCH, NAME, TOKEN, WEIGHTS, fetch, is_whole

pytestmark = pytest.mark.heavy


def test_a_killed_download_continues_where_it_stopped(hub, tmp_path):
    hub.faults = ["stall"]
    with subprocess.Popen([sys.executable, "-c", FETCH]) as first:
        deadline = time.monotonic() + 60
        while sum(p.stat().st_size for p in tmp_path.rglob("*.impasto.incomplete")) < 400_000:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        first.kill()
    result = fetch()
    assert is_whole(result)
    assert hub.starts[0] == 0
    assert 400_000 <= hub.starts[1] <= 500_000
    assert not list(tmp_path.rglob("*.incomplete"))
    done = [done for done, _ in result["seen"]]
    assert done == sorted(done)
    assert done[-1] == result["seen"][-1][1]

    hub.shutdown()
    hub.server_close()
    assert is_whole(fetch())


def test_a_connection_that_keeps_breaking(hub):
    hub.faults = ["cut"] * 3
    assert is_whole(fetch())
    assert hub.starts == [0, 500_000, 1_000_000, 1_500_000]


@pytest.mark.parametrize(
    ("pattern", "status", "headers"),
    [
        ("/tree/", 429, {"Retry-After": "2"}),
        (f"HEAD .*{NAME}", 503, {"Retry-After": "2"}),
        ("GET /storage", 429, {"RateLimit": '"resolvers";r=0;t=2'}),
    ],
)
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(hub, pattern, status, headers):
    hub.busy = (pattern, 2, status, headers)
    result = fetch()
    assert is_whole(result)
    assert hub.tries[1] - hub.tries[0] >= 2
    assert any(re.fullmatch(r"Waiting 2 s for \S+, which is busy", s) for s in result["stages"])


def test_so_it_is_before_the_weights_are_asked_for(hub):
    hub.busy = ("GET .*model_index.json", 2, 429, {"Retry-After": "2"})
    assert is_whole(fetch())
    assert hub.tries[1] - hub.tries[0] >= 2


def test_a_server_without_ranges_starts_over(hub):
    hub.faults, hub.knows_ranges = ["cut"], False
    assert is_whole(fetch())


def test_a_damaged_file_is_never_kept(hub):
    hub.faults = ["damage"]
    assert "arrived damaged" in fetch()["error"]
    assert is_whole(fetch())
    assert hub.starts == [0, 0]


def test_without_links_the_weights_are_stored_once(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    assert is_whole(fetch())
    assert [p.name for p in tmp_path.rglob("*") if p.lstat().st_size == len(WEIGHTS)] == [
        Path(NAME).name
    ]


def test_a_gated_model_says_how_to_get_access_and_then_takes_the_token(hub):
    hub.is_gated = True
    message = fetch()["error"]
    assert "https://huggingface.co/owner/model" in message
    assert token.TOKENS_PAGE in message
    token.store_token(f"{TOKEN}_without_rights")
    assert token.TOKENS_PAGE in fetch()["error"]
    token.store_token(f" {TOKEN}\n")
    assert is_whole(fetch())
    assert hub.tokens_at_storage == [None]


def test_the_hub_is_asked_for_the_model_and_told_nothing_else(hub, impasto, monkeypatch):
    for name in ("DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    impasto("models", "fetch", "owner/model")
    paths, agents = zip(*hub.asked, strict=True)
    assert all("/owner/model/" in path for path in paths)
    assert all(re.fullmatch(r"unknown/None; hf_hub/\S+; python/\S+", agent) for agent in agents)
    # The bytes are of the very revision whose checksum they are held against.
    assert f"/owner/model/resolve/{COMMIT}/{NAME}" in paths


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_server_with_an_unknown_certificate_is_told_nothing(hub, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -nodes -newkey rsa:2048 -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, capture_output=True, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    hub.socket = context.wrap_socket(hub.socket, server_side=True)
    monkeypatch.setenv("HF_ENDPOINT", f"https://127.0.0.1:{hub.server_port}")
    assert "SSL_CERT_FILE" in fetch("import time; time.sleep = lambda _: None")["error"]
    assert hub.asked == []
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert is_whole(fetch())


def test_the_token_is_for_its_owner_alone(monkeypatch):
    token.store_token(TOKEN)
    if sys.platform != "win32":
        assert stat.S_IMODE(token.token_file().stat().st_mode) == 0o600
    with pytest.raises(Refused) as refusal:
        token.store_token("my secret password")
    assert "secret" not in str(refusal.value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    assert token.token_for_downloads() == TOKEN
    monkeypatch.setenv("HF_TOKEN", "hf_from_the_environment")
    assert token.token_for_downloads() is None
    token.forget_token()
    assert token.stored_token() is None


def test_a_moved_folder_takes_the_downloads(hub, impasto, tmp_path):
    impasto("folders", "move", "models", tmp_path)
    result = fetch()
    assert Path(result["path"]).is_relative_to(tmp_path / "impasto-models")
    (tmp_path / "second").mkdir()
    impasto("folders", "move", "models", tmp_path / "second")
    hub.shutdown()
    hub.server_close()
    assert is_whole(result := fetch())
    assert Path(result["path"]).is_relative_to(tmp_path / "second")
