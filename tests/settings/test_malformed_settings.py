"""Malformed settings are refused in a few words."""

import pytest

from impasto.settings.config_file import read_config
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from impasto_system.errors import Refused
from tests.support.malformed import DEEP, DIGITS, cases, put


@cases(
    ("text", "words"),
    (f"train.steps = {DIGITS}", "not valid TOML"),
    (f"train.steps = 0x{DIGITS}", "hundreds of digits"),
    (f"train.steps = {10**30}", "smaller number"),
    (f"data.folders = {DEEP}", "nested too deeply"),
    ("data.folders = ['~nobody-at-all/x']", "no ~name"),
    (f"model.source = '{'x' * 5000}'", "ordinary length"),
    ("adapter.include = 'a{99999999999}'", "regular expression"),
)
def test_our_config(tmp_path, text, words):
    with pytest.raises(Refused, match=words) as refusal:
        read_config(put(tmp_path / "a.toml", text))
    assert len(str(refusal.value)) < 1000


def test_lists_on_the_command_line():
    layer = parse_assignments(["model.text_encoders=['clip', 't5']"])
    assert build_settings(layer).model.text_encoders == ("clip", "t5")
    with pytest.raises(BadSetting, match="not a valid list"):
        parse_assignments([f"sample.prompts={DEEP}"])
