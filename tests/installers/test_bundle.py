"""Set-up from a PyInstaller bundle: no Python to lend, and uv and a wheel among its files."""

import json
import shutil
import sys

import pytest

from impasto.cli import entry
from impasto_backends.detectors import hip_query, hipinfo
from impasto_backends.host import Host
from impasto_installers import engines, uv
from impasto_installers.engines import NotSetUp, choose_engine
from impasto_installers.installation import engine_uv
from impasto_installers.mirrors import read_mirrors
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT
from tests.support.fake_wheels import write_impasto
from tests.support.setup_machines import ask, machine, set_up

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("bundle")]


def test_engine_runs_the_bundles_wheel_and_follows_an_upgrade(bundle):
    engine = set_up(machine())
    assert ask(engine, "import impasto; print(impasto.release)") == "1"
    write_impasto(bundle, release=2)
    assert choose_engine(None, None, machine()) == engine
    shutil.rmtree(bundle, ignore_errors=True)
    assert ask(engine, "import impasto; print(impasto.release)") == "2"


def test_bundle_is_never_the_engine(monkeypatch):
    monkeypatch.setattr(engines, "_trains_here", lambda _: True)
    with pytest.raises(NotSetUp):
        choose_engine(None, None, machine())


@pytest.mark.parametrize(
    ("lost", "remedy"), [("wheel/*", "Install Impasto again"), ("uv*", "antivirus")]
)
def test_file_lost_from_the_bundle_is_named(bundle, lost, remedy):
    next(bundle.glob(lost)).unlink()
    with pytest.raises(ImpastoError, match=remedy) as caught:
        set_up(machine())
    assert str(bundle) in caught.value.cause


def test_fetched_pythons_go_into_the_data_folder(home):
    lines = engine_uv(print, SILENT, read_mirrors()).run("Asking", ["python", "dir"], home)
    assert (home / lines[-1]).resolve() == (home / "pythons").resolve()


def test_with_no_python_anywhere_the_failed_download_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("UV_PYTHON_SEARCH_PATH", str(tmp_path))
    with pytest.raises(uv.UvFailed, match="Preparing Python failed"):
        set_up(machine())


@pytest.mark.parametrize("start", [entry.console, entry.window])
def test_bundle_asks_the_driver_by_starting_itself(monkeypatch, capsys, start):
    command = Host().script_command(hipinfo._QUERY_SCRIPT)
    assert command[0] == sys.executable
    monkeypatch.setenv("IMPASTO_COMMAND", "impasto-cli")
    monkeypatch.setattr(sys, "argv", [*command, "amdhip64_6.dll"])
    monkeypatch.setattr(hip_query, "main", lambda library: print(json.dumps(library)))
    with pytest.raises(SystemExit) as ended:
        start()
    assert (ended.value.code, json.loads(capsys.readouterr().out)) == (None, "amdhip64_6.dll")
