"""Messages name the command that this user can type."""

import json
import sys

import pytest

from impasto.cli.terminal import out, print_json
from impasto_installers import launcher

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def started_by_script(monkeypatch):
    monkeypatch.setenv("IMPASTO_COMMAND", r".\start.bat")


def test_errors_name_the_start_script(impasto):
    result = impasto("setup", "--gpu", "99", "--json", status=2)
    assert r"`.\start.bat doctor`" in result.stderr
    assert r"`.\start.bat doctor`" in json.loads(result.stdout)["error"]["remedy"]


def test_only_commands_are_renamed(capsys):
    out.print('/art/impasto demo, style: impasto oil. To take it back: impasto captions "a" undo')
    print_json({"caption": "`impasto scan`"})
    said = capsys.readouterr().out
    assert r"/art/impasto demo, style: impasto oil. To take it back: .\start.bat captions" in said
    assert "`impasto scan`" in said


@pytest.mark.skipif(sys.platform == "win32", reason="the quoting is the shell's")
def test_script_is_named_as_seen_from_the_current_folder(tmp_path, monkeypatch):
    root = tmp_path / "my art"
    root.mkdir()
    assert launcher._start_script(root) == f"'{root}/start.sh'"
    monkeypatch.chdir(root)
    assert launcher._start_script(root) == "./start.sh"
