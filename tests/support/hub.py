"""A local stand-in for Hugging Face."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import safetensors.numpy

from impasto_resources import FAMILIES

COMMIT = "c" * 40


NAME = "unet/diffusion_pytorch_model.safetensors"


WEIGHTS = safetensors.numpy.save({"w": np.random.default_rng(0).random(250_000)})


BLUEPRINT = FAMILIES / "ddpm" / "configs"
FILES = {p.relative_to(BLUEPRINT).as_posix(): p.read_bytes() for p in BLUEPRINT.rglob("*.json")}


FILES[NAME] = WEIGHTS


TOKEN = "hf_made_up_for_a_test"


FETCH = """
import json
from impasto.models.lookup import fetch_model
from impasto.settings.schema import ModelSettings
from impasto_system.errors import ImpastoError

class Reporter:
    seen, stages = [], []
    def progress(self, stage, done=0, total=None):
        self.stages += [stage]
        self.seen += [(done, total)] if total else []

try:
    model = fetch_model("owner/model", Reporter(), ModelSettings())
    print(json.dumps({"path": str(model.path), "seen": Reporter.seen, "stages": Reporter.stages}))
except ImpastoError as error:
    print(json.dumps({"error": str(error)}))
"""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if self._is_busy(getattr(hub, "hub", hub), f"{self.command} {path}"):
            return None
        if path == "/storage":
            return self._send_weights()
        hub.asked.append((path, self.headers["User-Agent"]))
        if self.headers.get("Authorization") == f"Bearer {TOKEN}_without_rights":
            return self._send(403, b"", {})
        if hub.is_gated and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        commit = next(iter(re.findall("[0-9a-f]{40}", path)), COMMIT)
        if commit != COMMIT and not hub.has_history:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
                for name, content in FILES.items()
            ]
            return self._send(200, json.dumps(listing).encode(), {})
        name = path.split("/", 5)[-1]
        if name not in FILES:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        about = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(FILES[name]).hexdigest()}
        if name != NAME:
            return self._send(200, FILES[name], about)
        about["X-Linked-Etag"] = hashlib.sha256(WEIGHTS).hexdigest()
        about |= {"X-Linked-Size": len(WEIGHTS), "Location": f"{hub.storage}/storage"}
        return self._send(302, b"", about)

    def _is_busy(self, hub, request):
        """From the first request that matches `hub.busy`, and for as long as it says."""
        pattern, seconds, status, headers = hub.busy or ("^$", 0, 0, {})
        if not re.search(pattern, request):
            return False
        hub.tries.append(time.monotonic())
        if is_busy := hub.tries[-1] < hub.tries[0] + seconds:
            self._send(status, b"", headers)
        return is_busy

    def _send_weights(self):
        hub = self.server.hub
        if self.command == "HEAD":
            return self._send(
                200, WEIGHTS, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(WEIGHTS).hexdigest()}
            )
        asked = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        start = asked if hub.knows_ranges else 0
        hub.starts.append(asked)
        hub.tokens_at_storage.append(self.headers.get("Authorization"))
        fault = hub.faults.pop(0) if hub.faults else None
        content = (b"\0" * len(WEIGHTS) if fault == "damage" else WEIGHTS)[start:]
        most = 500_000 if fault in ("cut", "stall") else None
        self._send(206 if hub.knows_ranges else 200, content, {}, most)
        if fault == "stall":
            hub.released.wait(60)
        return None

    def _send(self, status, content, headers, most=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:most])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub, storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
    storage.hub, hub.storage = hub, f"http://localhost:{storage.server_port}"
    hub.is_gated, hub.knows_ranges, hub.released = False, True, threading.Event()
    hub.faults, hub.starts, hub.tokens_at_storage, hub.asked = [], [], [], []
    hub.busy, hub.tries, hub.has_history = None, [], True
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    for server in (hub, storage):
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield hub
    hub.released.set()
    for server in (hub, storage):
        server.shutdown()
        server.server_close()


def fetch(first=""):
    return json.loads(subprocess.check_output([sys.executable, "-c", first + FETCH], timeout=120))


def is_whole(result):
    assert "error" not in result
    return Path(result["path"], NAME).read_bytes() == WEIGHTS
