"""Captions from an OpenAI-compatible server: what is sent, where, and what comes of bad answers."""

import json
import re
import threading

import numpy as np
import pytest
from PIL import Image

from impasto.captioning import destination as destinations
from impasto.captioning import server_client
from impasto.captioning.destination import KEY_VARIABLE, Destination
from impasto.captioning.request import CaptionRequest
from impasto.captioning.server import ServerDescriber
from impasto.captioning.work import work
from impasto.captioning.writer import Writer
from impasto.dataset.editing.part_lists import PARTS_FILE, part_list_content
from impasto.dataset.media.parts import Crop, Cut
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Cancelled
from tests.support.caption_server import caption_server, completion
from tests.support.films import film

KEY = "sk-0123456789abcdef"
ALL = {"a": "a red square.", "b": "a red square.", "c": "a blue square."}


class Link:
    def __init__(self):
        self.cancelled, self.stages, self.notices, self.skipped = threading.Event(), [], [], {}

    def progress(self, stage, *_):
        self.stages.append(stage)

    def notice(self, message):
        self.notices.append(message)

    def tell(self, name, *values):
        if name == "skipped":
            self.skipped[values[0]] = values[1]


@pytest.fixture
def server():
    with caption_server() as server:
        yield server


def caption(folder, url, link=None, key=None, model="eyes", **options):
    request, link = (
        CaptionRequest(folder=folder, server=url, model=model, **options),
        link or Link(),
    )

    def load():
        describer = ServerDescriber(Destination.of(url, model), key, request.may_upload, link)
        return Writer(describer, request, link)

    work(request, load, link)
    return link


def captions(folder):
    return {file.stem: file.read_text("utf-8").rstrip("\n") for file in folder.glob("*.txt")}


def for_blue(*answer):
    return lambda asked: answer if asked.colours == ["blue"] else None


@pytest.mark.parametrize(
    ("typed", "url", "leaves"),
    [
        ("localhost:5000", "http://localhost:5000/v1", False),
        (' "HTTP://LocalHost:5000/v1/" \n', "http://localhost:5000/v1", False),
        ("http://0.0.0.0:5000/v1/chat/completions", "http://127.0.0.1:5000/v1", False),
        ("http://[::1]:5000/", "http://[::1]:5000/v1", False),
        ("192.0.2.7:5000", "http://192.0.2.7:5000/v1", True),
        ("localhost.example.com/api/v1", "https://localhost.example.com/api/v1", True),
    ],
)
def test_an_address_is_read_as_people_paste_it(typed, url, leaves):
    destination = Destination.of(typed, "eyes")
    assert (destination.url, destination.leaves_machine) == (url, leaves)
    assert ("unencrypted" in destination.line) == url.startswith("http://192")


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "file:///v1",
        "my server",
        "localhost:port",
        f"http://me:{KEY}@a.example",
        f"a.example?key={KEY}",
    ],
)
def test_a_bad_address_is_refused_without_repeating_a_key(typed):
    with pytest.raises(Refused) as refused:
        Destination.of(typed, None)
    assert KEY not in str(refused.value)


def test_only_reduced_pixels_and_the_instruction_are_sent(server, tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "my secret name"
    Image.new("RGB", (3000, 1500), "blue").save(
        tmp_path / "secret.jpg", exif=exif, comment="secret"
    )
    Image.new("RGB", (64, 64), "red").save(tmp_path / "small.jpg", comment="secret")
    caption(tmp_path, server.url, purpose="style", base_model="sdxl", trigger="ohwx")
    assert captions(tmp_path) == {"secret": "ohwx, a blue square.", "small": "ohwx, a red square."}
    large, small = server.asked[2:]
    assert large.pictures[0].size == (512, 1024)
    assert b"secret" not in large.files[0] + small.files[0] + json.dumps(large.body).encode()
    assert "short phrases" in large.text
    assert "Do not name or describe the style" in large.text
    assert set(server.keys) == {None}


def test_nothing_goes_to_another_machine_without_consent(server, pictures, monkeypatch):
    server.models = ["eyes:235b-cloud"]
    for model in ("eyes:cloud", None):
        with pytest.raises(Refused, match=r"leave this computer: Ollama runs eyes.* on ollama.com"):
            caption(pictures, server.url, model=model)
    monkeypatch.setattr(destinations, "_is_loopback", lambda _: False)
    with pytest.raises(Refused, match=r"leave this computer, and go to 127.*unencrypted"):
        caption(pictures, server.url)
    assert (server.asked, captions(pictures)) == ([], {})
    caption(pictures, server.url, may_upload=True)
    assert captions(pictures) == ALL


def test_neither_a_proxy_nor_a_redirect_takes_pictures_elsewhere(server, pictures, monkeypatch):
    with caption_server() as elsewhere:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, elsewhere.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        caption(pictures, server.url)
        assert captions(pictures) == ALL
        for status in (302, 307):
            server.answer = for_blue(status, b"", {"Location": f"{elsewhere.url}/chat/completions"})
            with pytest.raises(Refused, match="redirects, which is not followed"):
                caption(pictures, server.url, key=KEY, mode="replace")
        assert elsewhere.keys == []


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((200, b"<!doctype html><title>Router</title>"), "it answered with a web page"),
        ((200, b""), "it answered with no JSON"),
        ((404, b"404 page not found"), "it answered with HTTP 404"),
        ((200, {"choices": []}), "not a chat completion"),
        ((200, b'{"choi', {"Content-Length": 99}), "no JSON|connection to .* failed"),
        ((502, b"<html>Bad Gateway</html>"), "answered: HTTP 502"),
        ((401, {"error": {"message": "Invalid API Key"}}), "asks for a key"),
        (
            (404, {"error": {"message": "model 'x' not found"}}),
            "not found.*one of its models: eyes",
        ),
        ((500, {"error": {"message": "image input is not supported"}}), "Choose a vision model"),
        ((200, {"error": "Vision add-on is not loaded"}), "Choose a vision model"),
        (completion("Blue."), 'does not see pictures.*green picture, it answered "Blue."'),
        (completion(None), "does not see pictures.*gave no answer"),
    ],
)
def test_a_wrong_server_or_model_is_explained_before_any_picture_goes(
    server, pictures, answer, said
):
    (pictures / "a.txt").write_text("mine")
    server.answer = lambda _: answer
    with pytest.raises(ImpastoError) as failure:
        caption(pictures, server.url, mode="replace")
    assert re.search(said, str(failure.value))
    assert captions(pictures) == {"a": "mine"}
    assert all(asked.is_test for asked in server.asked)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (completion(""), "had nothing to say"),
        (completion("!!!!!!!!"), "had nothing to say"),
        (completion("I'm sorry, but I can't help with that."), "declined to describe it"),
        (completion(None, refusal="No."), "declined to describe it"),
        (completion("A blue", "content_filter"), "declined to describe it"),
        (completion("A blue squ", "length"), "cut off before its first sentence ended"),
        (completion("<think>Hm. Blue", "length"), "still reasoning"),
        ((400, {"error": {"message": f"Too large for {KEY}"}}), "answered: Too large for [key]."),
    ],
)
def test_a_bad_answer_costs_only_its_picture_which_keeps_its_caption(
    server, pictures, answer, said
):
    (pictures / "c.txt").write_text("mine")
    (pictures / "a.png").rename(pictures / "d.png")
    server.answer = for_blue(*answer)
    link = caption(pictures, server.url, key=KEY, mode="replace")
    assert captions(pictures) == {"b": "a red square.", "c": "mine", "d": "a red square."}
    assert said in link.skipped["c.png"]


def test_each_crop_and_cut_is_captioned_from_its_own_pixels(server, tmp_path):
    halves = Image.new("RGB", (128, 64), "red")
    halves.paste("blue", (64, 0, 128, 64))
    for name in ("two", "one"):
        halves.save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.txt").write_text("mine")
    colours = ["red"] * 16 + ["green"] * 8 + ["blue"] * 8
    film(tmp_path / "clip.mp4", [np.asarray(Image.new("RGB", (64, 64), each)) for each in colours])
    left, right = (Crop((x, 0, x + 64, 64), (128, 64), 0, n) for n, x in ((1, 0), (2, 64)))
    parts = {"two.png": [left, right], "one.png": [right], "clip.mp4": [Cut(1, 2, 2, 1)]}
    (tmp_path / PARTS_FILE).write_bytes(part_list_content(parts))

    caption(tmp_path, server.url, files=("two.png", "one.png#2", "clip.mp4#1"))
    assert captions(tmp_path) == {
        "one": "mine",
        "two": "mine",
        "two.png#1": "a red square.",
        "two.png#2": "a blue square.",
        "clip.mp4#1": "a green and green and blue and blue square.",
    }
    assert server.asked[-1].text.startswith("These are 4 frames of one video")

    error = {"error": {"message": "this model only supports one image while more than one"}}
    server.answer = lambda asked: (500, error) if asked.pictures[1:] else None
    caption(tmp_path, server.url, files=("clip.mp4",), mode="replace")
    assert captions(tmp_path)["clip.mp4#1"] == "a green square."
    assert "frames" not in server.asked[-1].text


def test_a_model_that_reasons_is_given_room_to(server, pictures):
    def answer(asked):
        if asked.body["max_tokens"] < 1000:
            return completion("", "length", reasoning="Let me")
        return completion(
            [{"type": "text", "text": f"a {asked.colours[0]} square."}], reasoning="Hm"
        )

    server.answer = answer
    assert caption(pictures, server.url).notices == [
        "eyes reasons before it answers, which is slow."
    ]
    assert (captions(pictures), len(server.asked)) == (ALL, 6)


def test_a_server_that_is_loading_its_model_is_waited_for(server, pictures):
    loading = 503, {"error": {"code": 503, "message": "Loading model"}}
    server.answer = lambda _: None if server.asked[1:] else loading
    assert any(stage.startswith("Waiting 1 s") for stage in caption(pictures, server.url).stages)
    assert captions(pictures) == ALL


def test_a_slow_or_stopped_server_loses_nothing(pictures, monkeypatch):
    monkeypatch.setattr(server_client, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(server_client, "SLOW_SECONDS", 0)
    link, released = Link(), threading.Event()

    def hang(asked):
        if asked.colours == ["blue"]:
            before_hanging()
            released.wait(60)

    with caption_server() as server:
        server.answer, before_hanging = hang, link.cancelled.set
        with pytest.raises(Cancelled):
            caption(pictures, server.url, link, mode="append")
        with monkeypatch.context() as patch:
            patch.setattr(server_client, "ANSWER_SECONDS", 1)
            with pytest.raises(ImpastoError, match="gave no answer in 1 s"):
                caption(pictures, server.url, link := Link(), mode="append")
        assert link.stages[-1].endswith("which is slow")
        assert captions(pictures).keys() == {"a", "b"}
        released.set()
        server.asked.clear()
        caption(pictures, server.url, mode="append")
        assert (captions(pictures), len(server.asked)) == (ALL, 3)
    with pytest.raises(ImpastoError, match="No server is running at 127"):
        caption(pictures, server.url, mode="replace")
    assert captions(pictures) == ALL


@pytest.mark.slow
def test_the_command_keeps_the_key_out_of_all_that_it_writes(
    impasto, server, pictures, home, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    command = "caption", pictures, "--server", server.url
    said = impasto(*command, "--model", "eyes:cloud", status=2).stderr
    assert "None has been sent. To allow that, use --allow-upload." in said
    assert server.keys == []

    server.answer = for_blue(401, {"error": {"message": f"Incorrect key: {KEY}"}})
    result = impasto(*command, "--model", "eyes:cloud", "--allow-upload", status=2)
    assert "refused the key" in result.stderr
    assert (captions(pictures).keys(), set(server.keys)) == ({"a", "b"}, {f"Bearer {KEY}"})
    files = [file for top in (home, pictures) for file in top.rglob("*") if file.is_file()]
    assert KEY.encode() not in b"".join(file.read_bytes() for file in files)
    assert KEY not in result.stdout + result.stderr
    request = CaptionRequest(folder=pictures, key=KEY)
    assert KEY not in f"{request!r} {request.model_dump()}"
