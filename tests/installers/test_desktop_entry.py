import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from impasto_installers import desktop_entry
from impasto_system.errors import Refused
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(sys.platform != "linux", reason="Desktop entries are Linux's"),
]
ODD = "my art é 画 50% a=b $HOME `id` \"q\" 'q' \\ #;&\n~"


@pytest.fixture(autouse=True)
def shared(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    monkeypatch.delenv("IMPASTO_START_SCRIPT", raising=False)
    return tmp_path / "share"


def keys():
    return dict(
        row.split("=", 1) for row in desktop_entry.entry_file().read_text().split("\n")[1:-1]
    )


def test_script_adds_it_with_its_icon_and_removes_both(impasto, shared):
    added = json.loads(impasto("setup", "--desktop-entry", "--json").stdout)
    assert added == {"desktop_entry": str(shared / "applications/impasto.desktop")}
    assert Path(keys()["Icon"]).read_bytes().startswith(b"\x89PNG")
    impasto("setup", "--remove-desktop-entry")
    assert [file for file in shared.rglob("*") if file.is_file()] == []


def test_path_is_quoted_as_the_specification_says(monkeypatch):
    monkeypatch.delenv("IMPASTO_HOME")
    monkeypatch.setenv("IMPASTO_START_SCRIPT", '/a b/$"`\\5%/start.sh')
    desktop_entry.add()
    assert keys()["Exec"] == r'/bin/sh "/a b/\\$\\"\\`\\\\5%%/start.sh"'


@pytest.mark.skipif(not shutil.which("gio"), reason="Needs GLib's gio.")
@pytest.mark.parametrize(
    ("installed_by", "arguments"), [("start.sh", ""), ("pip", "-P -m impasto")]
)
def test_desktop_starts_it_from_any_folder(tmp_path, monkeypatch, installed_by, arguments):
    program, said = tmp_path / ODD / "program", tmp_path / "said"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nprintf "%s|%s" "$IMPASTO_HOME" "$*" >"{said}"\n')
    program.chmod(0o755)
    monkeypatch.setenv("IMPASTO_HOME", str(program.parent))
    if installed_by == "pip":
        monkeypatch.setattr(sys, "executable", str(program))
    else:
        monkeypatch.setenv("IMPASTO_START_SCRIPT", str(program))
    desktop_entry.add()
    if shutil.which("desktop-file-validate"):
        assert subprocess.check_output(["desktop-file-validate", desktop_entry.entry_file()]) == b""
    bare = {"PATH": os.defpath, "DBUS_SESSION_BUS_ADDRESS": "disabled:"}
    subprocess.run(["gio", "launch", desktop_entry.entry_file()], env=bare, check=True)
    wait_for(lambda: said.exists() and said.read_bytes())
    assert said.read_bytes().decode() == f"{program.parent}|{arguments}"


def test_path_that_is_not_text_is_refused(monkeypatch, shared):
    monkeypatch.setenv("IMPASTO_START_SCRIPT", os.fsdecode(b"/caf\xe9/start.sh"))
    with pytest.raises(Refused, match="not plain UTF-8"):
        desktop_entry.add()
    assert not shared.exists()
