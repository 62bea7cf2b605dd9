import os
import shutil

import pytest

from tests.installers.checkout import copy_checkout
from tests.windows.wine import TOOLS, running_wine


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
def start_bat(wine):
    """Runs start.bat in a checkout with an awkward path. The first call sets it up."""
    copy_checkout(wine.drive_c / "My Art (2) é 画")

    def run(*arguments, **options):
        return wine.run("cmd", "/c", "call", r"C:\My Art (2) é 画\start.bat", *arguments, **options)

    return run
