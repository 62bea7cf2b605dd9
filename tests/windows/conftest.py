import functools
import os
import shutil

import pytest

from installers.windows.wine import TOOLS
from tests.support.checkout import copy_checkout
from tests.support.wine import running_wine


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        reason = f"needs {', '.join(missing)}; .ci/run installs them"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    with running_wine(tmp_path_factory.mktemp("wine")) as started:
        yield started


@pytest.fixture(scope="session")
def checkout(wine):
    """A copy with an awkward path, which start.bat has set up."""
    folder = copy_checkout(wine.drive_c / "My Art (2) é 画")
    first = wine.run("cmd", "/c", r".\start.bat", "setup", "--help", cwd=folder)
    assert "Setting up" in first.stderr
    assert "--dry-run" in first.stdout
    return folder


@pytest.fixture(scope="session")
def start_bat(wine, checkout):
    return functools.partial(wine.run, "cmd", "/c", r".\start.bat", cwd=checkout)
