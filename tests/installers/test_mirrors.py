import os

import pytest

from impasto_installers import mirrors

pytestmark = pytest.mark.heavy

MIRROR = "https://mirror.example/simple"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The mirrors for these settings alone, whatever this machine has."""

    def read(pip="", uv="", **variables):
        (tmp_path / "pip.conf").write_text(pip, encoding="utf-8")
        (tmp_path / "uv.toml").write_text(uv, encoding="utf-8")
        monkeypatch.setattr(mirrors, "_pip_files", lambda _: [tmp_path / "pip.conf"])
        return mirrors.read_mirrors({"UV_CONFIG_FILE": str(tmp_path / "uv.toml"), **variables})

    return read


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        (f"index-url = {MIRROR}", "UV_DEFAULT_INDEX", MIRROR),
        (f"index_url = {MIRROR}", "UV_DEFAULT_INDEX", MIRROR),
        (f"extra-index-url =\n  {MIRROR}\n  {MIRROR}2", "UV_INDEX", f"{MIRROR} {MIRROR}2"),
        ("proxy = http://me:1%40@proxy.example", "HTTPS_PROXY", "http://me:1%40@proxy.example"),
        ("cert = /etc/company.pem", "SSL_CERT_FILE", "/etc/company.pem"),
        ("trusted-host =\n  a.example\n  b.example", "UV_INSECURE_HOST", "a.example b.example"),
        ("timeout = 60.5", "UV_HTTP_TIMEOUT", "60"),
    ],
)
def test_pip_settings_reach_uv(read, line, name, value):
    assert read(pip=f"[global]\n{line}").variables[name] == value


def test_pip_variable_wins_over_its_file(read):
    found = read(pip="[global]\nindex-url = https://old.example", PIP_INDEX_URL=MIRROR)
    assert found.variables["UV_DEFAULT_INDEX"] == MIRROR


@pytest.mark.parametrize(
    "own", [{"uv": f'index-url = "{MIRROR}"'}, {"UV_INDEX_URL": MIRROR}], ids=["file", "variable"]
)
def test_uv_settings_win_over_pips(read, own):
    assert "UV_DEFAULT_INDEX" not in read(PIP_INDEX_URL="https://pip.example", **own).variables


def test_proxy_variable_of_either_case_is_left_alone(read):
    found = read(PIP_PROXY="http://pip.example", https_proxy="http://own.example")
    assert "HTTPS_PROXY" not in found.variables


def test_wheel_folders_may_have_spaces_or_be_gone(read, tmp_path):
    folder = tmp_path / "my wheels, é"
    folder.mkdir()
    found = read(pip=f"[install]\nfind-links =\n  {folder}\n  {tmp_path / 'gone'}")
    assert found.wheel_folders == (folder,)
    assert found.variables["UV_FIND_LINKS"] == folder.as_uri()


def test_unreadable_settings_are_passed_over(read):
    assert read(pip="no section", uv="= broken", PIP_NO_INDEX="1").no_index


def test_chosen_pip_file_is_read_and_devnull_turns_files_off(tmp_path):
    file = tmp_path / "chosen.conf"
    file.write_text("[global]\nclient-cert = mine.pem")
    assert mirrors.read_mirrors({"PIP_CONFIG_FILE": str(file)}).variables["SSL_CLIENT_CERT"]
    nothing = {"PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    assert set(mirrors.read_mirrors(nothing).variables) <= {"UV_SYSTEM_CERTS"}
