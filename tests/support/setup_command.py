"""Runs `impasto setup` on a described machine."""

import pytest
from typer.testing import CliRunner

from impasto.cli.main import build_app
from impasto_installers.machine import Machine
from tests.support.setup_machines import fails


@pytest.fixture
def on(site, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)

    def use(chosen, *, failing=(), terminal=False):
        monkeypatch.setattr(Machine, "detect", lambda *_: chosen)
        monkeypatch.setattr("impasto.cli.guided_setup.can_prompt", lambda: terminal)
        monkeypatch.setattr("impasto.cli.setup.can_prompt", lambda: terminal)
        monkeypatch.setattr(
            "impasto.machine.guided_setup.self_test",
            lambda _, name, *__: name in failing and fails(),
        )
        return chosen

    return use


def run(*arguments, answers=""):
    return CliRunner().invoke(build_app(["setup"]), ["setup", *arguments], input=answers)
