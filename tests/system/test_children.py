import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from impasto_system import bundle as frozen
from impasto_system import children

ROOT = Path(__file__).parents[2]
SHOW_VARIABLES = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """This process, as PyInstaller's loader and hooks leave it."""
    folder = tmp_path / "Impasto" / "_internal"
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "_MEIPASS", str(folder), raising=False)
    for name, entries in {
        "_PYI_ARCHIVE_FILE": [folder.parent / "Impasto.exe"],
        "_PYI_PARENT_PROCESS_LEVEL": ["0"],
        "TCL_LIBRARY": [folder / "_tcl_data"],
        "TK_LIBRARY": [folder / "_tk_data"],
        "PATH": [folder / "pywin32_system32", os.environ["PATH"], folder],
        "LD_LIBRARY_PATH": [folder, "/opt/rocm/lib"],
        "LD_LIBRARY_PATH_ORIG": ["/opt/rocm/lib"],
        "IMPASTO_BESIDE": [f"{folder}-data"],
    }.items():
        monkeypatch.setenv(name, os.pathsep.join(map(str, entries)))
    return folder


@pytest.mark.parametrize("started_by", ["us", "a library"])
def test_child_of_a_bundle_has_the_users_variables_and_none_of_the_bundles(bundle, started_by):
    if started_by == "us":
        seen = json.loads(children.child_output(SHOW_VARIABLES))
        assert "TCL_LIBRARY" in os.environ
    else:
        frozen.keep_variables_private()
        seen = json.loads(subprocess.check_output(SHOW_VARIABLES))
    assert [name for name, value in seen.items() if str(bundle.parent) in value] == [
        "IMPASTO_BESIDE"
    ]
    assert [name for name in seen if re.search("^_PYI_|_ORIG$|^T(CL|K)_LIBRARY", name)] == []
    assert seen["LD_LIBRARY_PATH"] == "/opt/rocm/lib"
    assert seen["PATH"]


def test_ordinary_python_passes_everything_on(monkeypatch):
    monkeypatch.setenv("TCL_LIBRARY", "mine")
    assert json.loads(children.child_output(SHOW_VARIABLES))["TCL_LIBRARY"] == "mine"


@pytest.mark.parametrize(("detached", "flags"), [(False, 0x8000000), (True, 0x8000200)])
def test_no_console_opens_on_windows(monkeypatch, detached, flags):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(subprocess, "CREATE_NO_WINDOW", 0x8000000, raising=False)
        patch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
        patch.setattr(subprocess, "Popen", lambda _, **options: options)
        options = children.start_child(["tool"], detached=detached)
    assert options["creationflags"] == flags


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no sessions of this kind")
@pytest.mark.parametrize("detached", [False, True])
def test_only_a_child_that_is_detached_leaves_the_terminal(detached):
    command = [sys.executable, "-c", "import os; print(os.getsid(0))"]
    session, _ = children.start_child(
        command, stdout=subprocess.PIPE, detached=detached
    ).communicate()
    assert (int(session) != os.getsid(0)) == detached


def test_child_that_is_missing_fails_or_hangs_has_no_output(tmp_path):
    assert children.child_output([tmp_path / "missing"]) is None
    assert children.child_output([sys.executable, "-c", "print(1); exit(1)"]) is None
    assert children.child_output([sys.executable, "-c", "import time; time.sleep(99)"], 0.1) is None


def test_a_program_in_the_current_folder_is_not_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tool = tmp_path / "tool.exe"
    tool.touch(0o755)
    assert children.find_program("tool", ["", ".", tmp_path / "bin"]) is None
    assert children.find_program("tool", [tmp_path / "bin", tmp_path]) == tool
    assert children.find_program(str(tool), []) == tool


def test_windowed_python_lends_its_console_twin(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "pythonw.exe"))
    assert children.own_python() == tmp_path / "python.exe"


def test_nothing_else_starts_a_child():
    starts = re.compile(r"subprocess\.(Popen|run|call|check_\w+)\(|os\.(system|popen|spawn\w+)\(")
    found = {
        file.name
        for root in ("app", "backends", "installers/impasto_installers")
        for file in (ROOT / root).rglob("*.py")
        if starts.search(file.read_text("utf-8"))
    }
    # The start scripts' children share the user's terminal on purpose.
    assert found == {"children.py", "launcher.py"}
