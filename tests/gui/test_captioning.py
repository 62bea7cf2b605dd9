"""Captions from a server in the real window, on the first day and the second."""

import pytest

from impasto.captioning.request import CaptionRequest
from impasto.gui.state.captioners import remember_choice
from tests.support.caption_server import caption_server
from tests.support.random_captioners import save_pictures

pytestmark = pytest.mark.heavy


def test_a_server_is_chosen_asked_about_and_remembered_without_its_key(
    open_window, remember, home, tmp_path
):
    folder = save_pictures(tmp_path / "data", a="red", b="blue")
    remember(folder, {"model.source": "flux1-dev"})
    remember_choice(CaptionRequest(folder=folder, model="smolvlm-256m"))
    window = open_window()
    window.see("2 pictures in data")
    with caption_server() as server:
        server.models = ["eyes", "eyes:cloud"]
        window.choose("Captions", "Write captions automatically…")
        window.see("Write a caption for this image.")
        window.click("SmolVLM 256M")
        window.see("On a server…")
        window.click("On a server…")
        window.see("A model on a server")
        window.type(f"127.0.0.1:{server.server_port}")
        window.press("Tab")
        window.type("my-secret-key")
        window.choose("List", "eyes:cloud")
        window.click("Use it")
        window.see("The pictures leave this computer: .*")
        window.see(".*one paragraph.*Do not describe the face.*")
        window.choose("The person or character to be learned", "The style to be learned")
        window.click(".*Do not name or describe the style.*")
        window.press("ctrl+End")
        window.type(" Use British spelling.")
        window.click("Write captions")
        window.see("Send the pictures\\?")
        window.press("Escape")
        window.click("Write captions")
        assert server.asked == []
        window.click("Send them")
        window.see("Wrote 2 captions.")
        assert (folder / "b.txt").read_text() == "a blue square.\n"
        assert server.asked[-1].text.endswith("caption alone. Use British spelling.")
        assert set(server.keys) == {"Bearer my-secret-key"}
    with caption_server() as other:
        other.models = ["another"]
        window.choose("Captions", "Write captions automatically…")
        window.click("eyes:cloud, on a server")
        window.see("On a server…")
        window.click("On a server…")
        window.see("A model on a server")
        window.press("End", *["BackSpace"] * len(f"{server.server_port}/v1"))
        window.type(str(other.server_port))
        window.choose("List", "another")
        assert set(other.keys) == {None}
        window.press("Escape", "Escape")
    window.close()
    files = filter(lambda file: file.is_file(), home.rglob("*"))
    assert b"my-secret-key" not in b"".join(file.read_bytes() for file in files)

    window = open_window()
    window.see("a blue square.")
    window.choose("Captions", "Write captions automatically…")
    window.see("eyes:cloud, on a server")
    window.click("Write captions")
    window.see("Send the pictures\\?")
