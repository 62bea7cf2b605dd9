"""Runs programs under Wine, on a machine with no network whose pip takes wheels from a folder."""

import contextlib
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from installers.windows.toolchain import CACHE, PYTHON, ROOT, fetch_wheels
from installers.windows.wine import new_prefix, windows_path

WHEELS = CACHE / "wheels"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


@dataclass
class Wine:
    drive_c: Path
    variables: dict[str, str]

    def run(self, *command, cwd=None, status=0, timeout=300, **variables):
        result = subprocess.run(
            ["wine", *map(str, command)],
            env=self.variables | variables,
            cwd=cwd or self.drive_c,
            input="",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result


@contextlib.contextmanager
def running_wine(prefix):
    building = [*PYPROJECT["build-system"]["requires"], "editables"]
    fetch_wheels(WHEELS.name, *PYPROJECT["project"]["dependencies"], *building)
    offline = {
        "WINEPATH": windows_path(PYTHON),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": windows_path(WHEELS),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    with new_prefix(prefix) as variables:
        yield Wine(prefix / "drive_c", variables | offline)
