import json

import pytest

from tests.support.checkout import copy_checkout

pytestmark = [pytest.mark.wine, pytest.mark.xdist_group("wine")]


def test_second_start_installs_nothing(start_bat):
    result = start_bat("setup", "--dry-run", "--json", PIP_FIND_LINKS="")
    assert "Setting up" not in result.stderr
    assert json.loads(result.stdout)["backend"] == "cpu"


def test_exit_status_and_arguments_come_through(start_bat):
    assert "'no such card'" in start_bat("setup", "--backend", "no such card", status=2).stderr


def test_failed_install_says_why_and_keeps_a_double_clicked_window_open(wine):
    copy_checkout(wine.drive_c / "no wheels")
    result = wine.run("cmd", "/c", r"C:\no wheels\start.bat", status=1, PIP_FIND_LINKS="")
    assert "could not download uv" in result.stderr
    assert "Press any key" in result.stdout


def test_no_python_and_no_download_says_what_to_install(wine):
    copy_checkout(wine.drive_c / "no python")
    nowhere = {"WINEPATH": "", "UV_INSTALLER_GITHUB_BASE_URL": "file:///C:/nowhere"}
    result = wine.run("cmd", "/c", r"C:\no python\start.bat", "demo", status=1, **nowhere)
    assert "install Python 3.12" in result.stderr
