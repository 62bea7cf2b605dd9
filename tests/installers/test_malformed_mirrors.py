"""Malformed settings of pip and uv do not stop a set-up."""

import os

from impasto_installers import mirrors
from tests.support.malformed import cases, put


@cases(
    ("name", "content"),
    ("pip.conf", "[global]\ntimeout = 5".encode("utf-16")),
    ("pip.conf", b"[global]\ntimeout = 5\n\xd0\n"),
    ("pip.conf", "[global]\ntimeout = 5\0"),
    ("pip.conf", "[global]\nfind-links = file://[ ~nobody-at-all/x"),
    ("pip.conf", f"[global]\nx{' ' * 200_000}y"),
    ("uv.toml", "pip = 'x'\nfind-links = 7"),
    ("uv.toml", "find-links = [0.5]"),
)
def test_unusable_settings_of_pip_and_uv_change_nothing(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(mirrors, "_pip_files", lambda _: [tmp_path / "pip.conf"])
    environ = {"UV_CONFIG_FILE": str(tmp_path / "uv.toml")}
    without = mirrors.read_mirrors(environ)
    put(tmp_path / name, content)
    assert mirrors.read_mirrors(environ) == without


def test_a_relative_file_address_in_pips_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wheels").mkdir()
    found = mirrors.read_mirrors({"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "file:wheels"})
    assert found.variables["UV_FIND_LINKS"] == (tmp_path / "wheels").as_uri()
