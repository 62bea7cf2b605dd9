"""`impasto caption` and `impasto mask`, with downloads from a stand-in for Hugging Face."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from tests.support.random_captioners import IMAGENET_SUBJECT, save_masker, subject_on_dark

pytestmark = pytest.mark.slow


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.forbids and hub.forbids in f"{self.command} {self.path}":
            return self._send(403, b"")
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
                for name, content in hub.files.items()
            ]
            return self._send(200, json.dumps(listing).encode())
        content = hub.files[self.path.split("/", 5)[-1]]
        revision = self.path.split("/")[4]
        commit = "c" * 40 if revision == "main" else revision
        about = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if self.command == "HEAD":
            return self._send(200, content, about)
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        hub.starts.append(start)
        if hub.is_cut and start:
            return self._send(400, b"")
        return self._send(206, content[start:], about, 100 if hub.is_cut else None)

    def _send(self, status, content, headers=(), most=None):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:most])


@pytest.fixture
def hub(tagger, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files = {n: (tagger / n).read_bytes() for n in ("model.onnx", "selected_tags.csv")}
        hub.is_cut, hub.requests, hub.starts, hub.forbids = False, [], [], None
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.shutdown()


def test_a_cut_off_download_is_explained_and_goes_on(impasto, hub, pictures, tmp_path):
    command = ("caption", pictures, "--captioner", "tags")
    hub.is_cut = True
    said = impasto(*command, status=1).stderr
    assert "Could not download SmilingWolf/wd-vit-tagger-v3" in said
    assert not list(pictures.glob("*.txt"))

    hub.is_cut, hub.starts = False, []
    assert "Wrote 3 captions" in impasto(*command).stdout
    assert hub.starts[0] == 100

    # Damaged in the cache: found with no network, and thrown away.
    hub.requests = []
    graph = next((tmp_path / "hf").rglob("model.onnx"))
    graph.write_bytes(hub.files["model.onnx"][:200])
    assert "cut off or damaged" in impasto(*command, "--overwrite", status=1).stderr
    assert hub.requests == []
    assert "Wrote 3 captions" in impasto(*command, "--overwrite", "--trigger", "ohwx").stdout


@pytest.mark.parametrize("request_line", ["GET /api/", "GET /SmilingWolf/"])
def test_a_refused_download_says_what_to_do(impasto, hub, pictures, request_line):
    hub.forbids = request_line
    said = impasto("caption", pictures, "--captioner", "tags", status=2).stderr
    for part in ("Access to SmilingWolf/wd-vit-tagger-v3 was refused", "read token", "yourself"):
        assert part in said
    assert "gated" not in said


def test_caption_reports_what_it_really_wrote(impasto, pictures, tagger):
    (pictures / "a.txt").write_text("mine")
    (pictures / "bad.jpg").write_text("no picture")
    (pictures / "c.png").rename(pictures / "猫 [1].v2.PNG")
    options = ("--captioner", "tags", "--model", tagger, "--block", "red theme, x", "--json")
    result = json.loads(impasto("caption", pictures, *options).stdout)
    assert (result["done"], result["written"], result["kept"]) == (1, ["猫 [1].v2.PNG"], 1)
    assert [skipped["path"] for skipped in result["skipped"]] == ["bad.jpg", "b.png"]
    assert "ExecutionProvider" in result["provider"]
    assert sorted(file.name for file in pictures.glob("*.txt")) == ["a.txt", "猫 [1].v2.txt"]


def test_mask_lies_over_the_upright_picture_and_spares_painted_ones(impasto, hub, tmp_path):
    hub.files = {"onnx/model.onnx": save_masker(tmp_path / "m.onnx", IMAGENET_SUBJECT).read_bytes()}
    folder, picture = tmp_path / "data", subject_on_dark()
    folder.mkdir()
    sideways = Image.Exif()
    sideways[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(folder / "phone.png", exif=sideways)
    picture.save(folder / "painted.png")
    Image.new("L", picture.size, 77).save(folder / "painted-masklabel.png")

    assert "Wrote 1 mask, left 1 unchanged" in impasto("mask", folder).stdout
    mask = np.asarray(Image.open(folder / "phone-masklabel.png"))
    assert np.mean((mask > 128) == (np.asarray(picture)[:, :, 0] > 100)) > 0.96
    assert Image.open(folder / "painted-masklabel.png").getextrema() == (77, 77)

    impasto("mask", folder, folder / "painted.png", "--overwrite")
    assert np.array_equal(Image.open(folder / "painted-masklabel.png"), mask)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--overwrite", "--append"], "exclude each other"),
        (["--threshold", "0.5"], "--threshold has no effect on prose"),
        (["--captioner", "tags", "--threshold", "35"], "--threshold cannot be used"),
        (["--purpose", "cats"], "It is one of character, style, object, motion."),
        (["--model", "nonsense"], "There is no model nonsense"),
        (["--model", "wd-vit"], "wd-vit is not a SmolVLM, Qwen-VL or LLaVA model"),
        (
            ["--model", "TAGGER"],
            "is not a SmolVLM, Qwen-VL or LLaVA model: it has no model.safetensors",
        ),
    ],
)
def test_bad_options_are_refused(impasto, pictures, tagger, options, said):
    options = [tagger if option == "TAGGER" else option for option in options]
    assert said in impasto("caption", pictures, *options, status=2).stderr
