"""How the window words figures and errors."""

from typing import get_args

import pytest

from impasto.gui import words
from impasto_system.actions import Kind, action
from impasto_system.errors import ImpastoError


def test_progress_in_bytes_is_given_as_a_size():
    assert words.progress("Downloading", 2**29, 2**31) == "Downloading: 512 MiB of 2.0 GiB"
    assert words.progress("Reading", 9, 30_000) == "Reading: 9 of 30,000"


@pytest.mark.parametrize("kind", get_args(Kind))
def test_no_kind_of_action_is_worded_as_a_command(kind):
    error = ImpastoError("It broke.", "Wait.", action("mend it", kind, "--flag"))
    text = words.message(error)
    assert text.startswith("It broke. Wait.")
    assert not any(sign in text for sign in ("`", "impasto "))
    assert ("To mend it, " in text) == (kind != "option")


def test_an_action_names_its_place_or_the_control_at_hand():
    resume, lower = action("go on", "resume", "run"), action("fit", "set", "data.resolution=512")
    error = ImpastoError("It broke.", "", resume, lower)
    assert words.advice(error, {"resume": "press Resume"}) == (
        "To go on, press Resume. To fit, set Resolution to 512 under Train, Advanced."
    )
    assert words.advice(error).startswith("To go on, use Resume on the Runs page.")


def test_an_option_without_a_control_is_given_as_its_command():
    error = ImpastoError("It is unknown.", "", action("name it", "setup", "--arch", "gfx1100"))
    expected = "To name it, run `impasto setup --arch gfx1100` in a terminal."
    assert words.advice(error, {"setup": "press Set up"}) == expected


def test_a_shortened_name_keeps_its_end_and_a_sentence_its_start():
    assert words.elided("my-photos-sweep_rank-16", 12) == "my-p…_rank-16"
    assert words.elided("a well-lit room", 11) == "a well-lit…"
    assert words.elided("a-b", 0) == "…"


def test_an_action_for_each_of_several_folders_is_worded_once():
    actions = [action("have them written", "caption", folder) for folder in ("a", "b")]
    said = words.advice(ImpastoError("No captions.", "", *actions))
    assert said == "To have them written, use Captions on the Data page."
